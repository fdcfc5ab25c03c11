"""Freeing the disk of stages' weights, and emptying runs so that they train again.

Each is planned first, so that the user can see the plan. Only files that a run wrote are removed.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from sparsetrain.errors import UsageError
from sparsetrain.records.dependents import Dependents
from sparsetrain.records.listing import Entry, read_entry
from sparsetrain.records.own_files import OwnFiles


@dataclass(frozen=True)
class Removal:
    entry: Entry
    files: Sequence[Path] = ()
    kept: Sequence[str] = ()
    """A sentence for each thing that stays, and that the user may have expected to go."""

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files)


def plan_freeing(entry: Entry, dependents: Dependents, final_too: bool) -> Removal:
    """Find the weights that nothing needs. Masks, results and the rewind point always stay."""
    if entry.state != "finished":
        return Removal(entry, kept=[f"It is {entry.state}, and not finished."])
    # A lottery is extended from its last stage, and new controls start from its first.
    main_line = [
        result["name"] for result in entry.run.stages.values() if result["control"] is None
    ]
    ends = () if final_too else (*main_line[:1], *main_line[-1:])
    needed, files, kept = dependents.by_stage(entry), [], []
    for stage in (
        result["name"] for result in entry.run.stages.values() if result["name"] not in ends
    ):
        path = entry.run.folder.stage(stage) / "weights.safetensors"
        if stage in needed:
            kept.append(f"{needed[stage][0].run.path} needs {stage}.")
        elif path in entry.run.folder.own_files_of(stage):
            files.append(path)
    return Removal(entry, files, kept)


def free(removal: Removal) -> None:
    folder = removal.entry.run.folder
    with folder.held():
        if read_entry(folder).run.config != removal.entry.run.config:
            raise UsageError(f"{folder.path} has just been extended, and was left as it is.")
        for path in removal.files:
            folder.free_weights(path.parent.name)


def plan_redoing(entry: Entry, dependents: Dependents, together: Collection[Entry]) -> Removal:
    """Plan to empty a run, unless one that is not being redone `together` with it needs it."""
    if entry.state == "running":
        return Removal(entry, kept=["It is running."])
    if not entry.run.config:
        return Removal(entry, kept=["Its config.yaml cannot be read, so it may be no run of ours."])
    for stage, users in dependents.by_stage(entry).items():
        if others := [user for user in users if user not in together]:
            reason = f"{others[0].run.path} needs {stage}. Redo that run together with it."
            return Removal(entry, kept=[reason])
    return Removal(entry, entry.run.folder.own_records())


def redo(removal: Removal) -> None:
    folder = removal.entry.run.folder
    with folder.held():
        folder.remove_records()
        OwnFiles(folder.path).remove(("report.html", "curve.png"))
