"""What is known of each run without loading it: its state, progress, result and size."""

import functools
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sparsetrain.cli.table_formats import Column, Table
from sparsetrain.errors import UsageError
from sparsetrain.records import benchmark_scores
from sparsetrain.records.filters import Filter
from sparsetrain.records.run_folder import Result, RunFolder
from sparsetrain.records.saved_run import Run, load_run
from sparsetrain.records.settings import (
    Settings,
    describe,
    run_labels,
    sort_key,
    typed_settings,
)

STATES = ("finished", "running", "stopped", "failed", "empty", "damaged")


@dataclass(frozen=True, eq=False)
class Entry:
    """A row of the listing. Of a damaged run, `run` has only the config, if that can be read."""

    run: Run
    fault: str | None = None
    """What is wrong with a damaged run."""
    progress: str = ""

    @functools.cached_property
    def state(self) -> str:
        if self.fault is not None:
            return "damaged"
        if self.run.folder.is_held():
            return "running"
        if self.run.finished:
            return "finished"
        if self.run.failure is not None:
            return "failed"
        return "stopped" if self.run.folder.has_records() else "empty"

    @property
    def has_diverged(self) -> bool:
        return self.state == "failed" and self.run.diverged

    @functools.cached_property
    def size(self) -> int:
        return size_of(self.run.path)

    @property
    def last_result(self) -> Result:
        """The result of the main line's last finished stage, which is empty if there is none."""
        return self.run.result() if self.run.main_line else {}

    @functools.cached_property
    def settings(self) -> Settings:
        return typed_settings(self.run.config) if self.run.config else {}

    def facts(self) -> Settings:
        """All that a filter can ask about."""
        numbers = {k: v for k, v in self.last_result.items() if isinstance(v, int | float)}
        if "sparsity" in numbers:
            numbers["sparsity"] = round(numbers["sparsity"], 4)
        own = {"state": self.state, "diverged": self.has_diverged, "size": self.size}
        return {**self.settings, **numbers, **own}


def read_entry(folder: RunFolder) -> Entry:
    try:
        run = load_run(folder)
        return Entry(run, progress=_progress(run))
    except (UsageError, OSError) as error:
        config = {}
        with suppress(UsageError, OSError):
            config = folder.config()
        return Entry(Run(folder.path, config, {}), fault=str(error))


def matching(entries: Sequence[Entry], where: Iterable[str]) -> list[Entry]:
    filters, facts = list(map(Filter.parse, where)), [entry.facts() for entry in entries]
    choices = {"state": STATES, "diverged": ("true", "false")}
    for condition in filters:
        condition.check(facts, also_valid=choices.get(condition.key, ()))
    pairs = zip(entries, facts, strict=True)
    return [entry for entry, own in pairs if all(test.matches(own) for test in filters)]


def entries_table(entries: Sequence[Entry], root: Path) -> Table:
    """One row for each run, which goes by its path below `root`."""
    labels = run_labels([entry.run.config for entry in entries])
    columns, rows = {}, []
    for entry, label in sorted(zip(entries, labels, strict=True), key=lambda p: sort_key(p[1])):
        result = entry.last_result
        row = {
            "run": name_below(root, entry.run.path),
            "state": "failed, diverged" if entry.has_diverged else entry.state,
            "stages": entry.progress,
            "settings": describe(label),
            "sparsity": result.get("sparsity"),
            "size": size_text(entry.size),
        }
        shown = [entry.run.measures[0].on(split) for split in ("validation", "test") if result]
        if benchmarked := benchmark_scores.keys_of(result):
            shown += [m.on("test") for m in entry.run.measures if f"test_{m.key}" in benchmarked]
        for measure in shown:
            columns[measure.key] = Column(measure.key, measure.title, measure.format)
            row[measure.key] = result.get(measure.key)
        rows.append(row)
    texts = [Column(key, key) for key in ("run", "state", "stages", "settings")]
    numbers = [Column("sparsity", "sparsity (%)", ".2%"), *columns.values()]
    return Table("Runs", [*texts, *numbers, Column("size", "size", "d")], rows)


def name_below(root: Path, folder: Path) -> str:
    path = folder.absolute()
    return path.name if path == root else os.path.relpath(path, root)


def size_of(folder: Path) -> int:
    """The bytes in a run's files. A link counts as itself, and a run inside it has its own row."""
    total = 0
    for parent, below, names in os.walk(folder):
        below[:] = [name for name in below if not RunFolder(Path(parent, name)).holds_a_run()]
        for name in names:
            with suppress(OSError):  # A running job may have removed it since it was listed.
                total += Path(parent, name).lstat().st_size
    return total


def size_text(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _progress(run: Run) -> str:
    planned = [name for name in run.config["stages"] if name not in run.config["skipped_stages"]]
    progress = f"{len(planned) - len(run.missing(planned))} of {len(planned)}"
    for row in () if run.finished else run.rows()[-1:]:
        if row["stage"] not in run.stages:
            progress += f", and step {row['step']:,} of {row['stage']}"
    return progress
