"""Freeing the disk of stages' weights, and emptying runs so that they train again.

Each is planned first, so that the user can see the plan. Only files that a run wrote are removed,
and none that another run needs.
"""

import csv
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sparsetrain.base import files
from sparsetrain.errors import UsageError
from sparsetrain.records.dependents import Dependent, Dependents, notes_in, runs_near
from sparsetrain.records.listing import Entry
from sparsetrain.records.own_files import OwnFiles
from sparsetrain.records.run_folder import DEFAULT_PARENT, FREED, RECORD_FILES, RunFolder
from sparsetrain.records.saved_run import Run


@dataclass(frozen=True)
class Removal:
    folder: Path
    files: Sequence[Path] = ()
    description: str = ""
    kept: Sequence[str] = ()
    """A sentence for each thing that stays, and that the user may have expected to go."""
    is_of_a_run: bool = True

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files)


class Tidying:
    """Plans what to remove from the `chosen` runs, and removes it.

    Args:
        chosen: The runs to free or to redo.
        found: All the runs in the `given` folders, of which a filter may have chosen only some.
        given: The folders that the user named.
        ignores_missing: Whether a dependent that cannot be found is taken to be deleted.
    """

    def __init__(
        self,
        chosen: Sequence[Entry],
        found: Sequence[Entry],
        given: Sequence[Path],
        ignores_missing: bool,
    ) -> None:
        self._chosen = {entry.run.path: entry for entry in chosen}
        self._given = given
        self._notes = {entry: notes_in(entry.run.folder) for entry in chosen}
        homes = [home for entry in chosen for home in _working_directories(entry.run)]
        nearby = [DEFAULT_PARENT, Path(), *homes, *(path.resolve().parent for path in given)]
        dependents = Dependents([*(entry.run.folder for entry in found), *runs_near(nearby)])
        self._obstacles: dict[Entry, str] = {}
        self._dependents: dict[Entry, list[Dependent]] = {}
        for entry in chosen:
            if obstacle := self._obstacle(entry):
                self._obstacles[entry] = obstacle
                continue
            try:
                all_of_them = dependents.of(entry.run.folder)
            except files.DamagedFileError as error:
                self._obstacles[entry] = f"It is not known which runs need it: {error}"
                continue
            self._dependents[entry] = [
                dependent
                for dependent in all_of_them
                if not (ignores_missing and dependent.is_missing)
            ]

    def plan_freeing(self, final_too: bool) -> list[Removal]:
        """Find the weights that nothing needs. Masks, results and the rewind point always stay."""
        return [self._freeing(entry, final_too) for entry in self._chosen.values()]

    def free(self, removal: Removal) -> None:
        with self._held(self._chosen[removal.folder]):
            for path in removal.files:
                path.with_name(FREED).touch()
                path.unlink()

    def plan_redoing(self) -> list[Removal]:
        """Plan to empty the runs, and to remove the reports that show their present results."""
        kept = dict(self._obstacles)
        for entry in self._dependents:
            if linked := _linked_records(entry.run.folder):
                kept[entry] = f"{linked[0]} is a link, and what it leads to may be another run's."
        # A run that stays holds on to its source, which holds on to its own, and so on.
        while newly_kept := self._still_needed(kept):
            kept |= newly_kept
        removals = [
            Removal(path, kept=[kept[entry]]) if entry in kept else _emptying(entry.run.folder)
            for path, entry in self._chosen.items()
        ]
        emptied = [removal.folder for removal in removals if removal.files]
        return [*removals, *self._outdated_reports(emptied)]

    def redo(self, removal: Removal) -> None:
        """Leave only the config, so that the run's command trains it from the start."""
        if not removal.is_of_a_run:
            _remove(removal)
            return
        with self._held(entry := self._chosen[removal.folder]):
            _remove(removal)
            # The runs that left these notes are emptied too, and leave new ones when they train.
            _remove(Removal(removal.folder, self._notes[entry]))
            afresh = {"skipped_stages": [], "concluded": False, "failure": None}
            entry.run.folder.write_config(entry.run.config | afresh)

    def may_lack_notes(self, removal: Removal) -> bool:
        """Whether the run is of an unknown release, whose dependents need not have left notes."""
        if not removal.is_of_a_run:
            return False
        sources = self._chosen[removal.folder].run.config["sources"]
        return sources is None or sources["version"] is None

    def _obstacle(self, entry: Entry) -> str | None:
        """Why a run is left alone as a whole."""
        path, real = entry.run.path, entry.run.path.resolve()
        named = [given for given in self._given if RunFolder(given).holds_a_run()]
        parents = [given.resolve() for given in self._given if given not in named]
        is_named = any(real == given.resolve() and not given.is_symlink() for given in named)
        if not (is_named or any(map(real.is_relative_to, parents))):
            if any(given.resolve() in real.parents for given in named):
                return "It only lies inside the run that was named. To include it, name it too."
            return f"It is reached through a link. To include it, name {real}."
        if entry.state == "running":
            return "It is running."
        if not entry.run.config:
            return "Its config.yaml cannot be read, so it may be no run of ours."
        if not os.access(path, os.W_OK):
            return "It is read-only."
        return None

    def _freeing(self, entry: Entry, final_too: bool) -> Removal:
        run = entry.run
        if entry in self._obstacles:
            return Removal(run.path, kept=[self._obstacles[entry]])
        if entry.state != "finished":
            return Removal(run.path, kept=[f"It is {entry.state}, and not finished."])
        # A lottery is extended from its last stage, and new controls start from its first.
        ends = () if final_too else (*run.main_line[:1], *run.main_line[-1:])
        paths, kept = [], []
        for stage in (name for name, result in run.stages.items() if result not in ends):
            name = f"stages/{stage}/weights.safetensors"
            if run.path / name not in run.folder.own_files_of(stage):
                continue
            if users := [user for user in self._dependents[entry] if name in user.needs]:
                kept.append(_need(users, stage))
            else:
                paths.append(run.path / name)
        stages = ", ".join(path.parent.name for path in paths)
        return Removal(run.path, paths, f"weights of {stages}" if paths else "", kept)

    def _still_needed(self, kept: dict[Entry, str]) -> dict[Entry, str]:
        """The runs, beyond those that are `kept`, on which some result would still rest."""
        redone = [entry for entry in self._dependents if entry not in kept]
        emptied = {entry.run.path.resolve() for entry in redone}
        needed = {}
        for entry in redone:
            users = [
                user
                for user in self._dependents[entry]
                if user.is_missing or (user.folder.path not in emptied and _has_begun(user.folder))
            ]
            if users:
                needed[entry] = _need(users, remedy=" Redo that run together with it.")
        return needed

    def _outdated_reports(self, emptied: Sequence[Path]) -> Iterator[Removal]:
        """The reports, in the folders above these runs, that have one of them in their tables."""
        tops = [given.absolute() for given in self._given]
        names: dict[Path, set[str]] = {}
        for run in map(Path.absolute, emptied):
            for folder in run.parents:
                if folder == run.parent or any(map(folder.is_relative_to, tops)):
                    names.setdefault(folder, set()).add(run.name)
        for folder in sorted(names.keys() - set(map(Path.absolute, emptied))):
            is_outdated = names[folder] & _runs_in_report(folder)
            if is_outdated and os.access(folder, os.W_OK) and (paths := _own_reports(folder)):
                yield Removal(folder, paths, "the report of these runs", is_of_a_run=False)

    @contextmanager
    def _held(self, entry: Entry) -> Iterator[None]:
        folder = entry.run.folder
        with folder.held():
            if folder.config() != entry.run.config or notes_in(folder) != self._notes[entry]:
                raise UsageError(
                    f"{folder.path} has just been extended, or another run has begun to use it, "
                    "so it was left as it is."
                )
            yield


def _working_directories(run: Run) -> Iterator[Path]:
    """Where the run's command was typed, since those of its dependents often were too."""
    if run.config.get("working_directory"):
        yield Path(run.config["working_directory"])
    out = Path(run.config.get("out") or "")
    if out.parts and not out.is_absolute():
        yield from list(run.path.resolve().parents)[len(out.parts) - 1 :][:1]


def _has_begun(folder: RunFolder) -> bool:
    return folder.has_records() or folder.is_held()


def _need(users: Sequence[Dependent], stage: str | None = None, remedy: str = "") -> str:
    user = min(users, key=lambda dependent: dependent.is_missing)
    top, name, *_ = min(user.needs).split("/")
    what = stage or (name if top == "stages" else f"{top}/{name}")
    if user.is_missing:
        return (
            f"{user.folder.path} needs {what}. That run is not there now, and may have been moved. "
            "If it was deleted, add --ignore-missing."
        )
    return f"{user.folder.path} needs {what}.{remedy}"


def _emptying(folder: RunFolder) -> Removal:
    stages = _own_stages(folder)
    paths = [path for stage in stages for path in folder.own_files_of(stage)]
    paths += [folder.path / name for name in RECORD_FILES if folder.is_own(folder.path / name)]
    paths += _own_reports(folder.path)
    return Removal(folder.path, paths, ", ".join([*stages, "logs and reports"]) if paths else "")


def _own_stages(folder: RunFolder) -> list[str]:
    """The stages that have a folder. A copy that the user made of one is none of them."""
    planned, stages = folder.config()["stages"], []
    for name in sorted(path.name for path in folder.path.glob("stages/*/")):
        with suppress(files.DamagedFileError):
            if name in planned or (folder.result(name) or {}).get("name") == name:
                stages.append(name)
    return stages


def _linked_records(folder: RunFolder) -> list[Path]:
    """The links that would keep a stage finished, or its log alive, after the rest had gone."""
    stages = [folder.stage(name) for name in _own_stages(folder)]
    results = [stage / "result.json" for stage in stages]
    paths = [folder.path / "stages", *stages, *results, folder.path / "metrics.jsonl"]
    return [path for path in paths if path.is_symlink()]


def _own_reports(folder: Path) -> list[Path]:
    tables = [] if (folder / "report").is_symlink() else sorted(folder.glob("report/*"))
    names = ["report.html", "curve.png", *(f"report/{path.name}" for path in tables)]
    with suppress(files.DamagedFileError):  # Without the ledger, none is known to be ours.
        return [folder / name for name in OwnFiles(folder).unchanged(names)]
    return []


def _runs_in_report(folder: Path) -> set[str]:
    with suppress(OSError, UsageError, csv.Error):
        rows = csv.DictReader(io.StringIO(files.read_text(folder / "report/seeds.csv")))
        return {Path(row.get("run") or "").name for row in rows}
    return set()


def _remove(removal: Removal) -> None:
    # The results go first, so that after a crash no stage counts as finished without its files.
    for path in sorted(removal.files, key=lambda path: path.name != "result.json"):
        path.unlink()
        if path.parent != removal.folder and not any(path.parent.iterdir()):
            path.parent.rmdir()
