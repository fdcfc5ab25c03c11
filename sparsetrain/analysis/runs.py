"""Run folders as they are now, finished or not. Loading one reads no tensors."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from sparsetrain.errors import UsageError
from sparsetrain.experiments.kinds import ExperimentSettings, Kind, kind_of
from sparsetrain.records.metrics_log import Row, read_rows
from sparsetrain.records.run_folder import Result, RunFolder, run_folders


@dataclass(frozen=True, eq=False)
class Run:
    path: Path
    config: dict[str, Any] = field(repr=False)
    stages: dict[str, Result] = field(repr=False)
    """The finished stages' entries, by name."""

    @property
    def seed(self) -> int:
        return int(self.config["seed"])

    @property
    def finished(self) -> bool:
        # The earliest configs do not list their stages.
        planned = self.config.get("stages") or self.experiment.stage_names()
        return all(stage in self.stages for stage in planned)

    @property
    def kind(self) -> Kind:
        return kind_of(self.config)

    @cached_property
    def experiment(self) -> ExperimentSettings:
        return self.kind.settings_in(self.config)

    def rows(self, stage: str | None = None) -> list[Row]:
        """The logged rows, of one stage or of all."""
        return [r for r in read_rows(self.path / "metrics.jsonl") if stage in (None, r["stage"])]

    def masks(self, stage: str | None = None) -> dict[str, Tensor]:
        """By default those of the main line's last finished stage."""
        return self._tensors(stage, "masks")

    def weights(self, stage: str | None = None) -> dict[str, Tensor]:
        return self._tensors(stage, "weights")

    def _tensors(self, stage: str | None, kind: str) -> dict[str, Tensor]:
        folder = RunFolder(self.path)
        return folder.load_tensors(folder.finished_stage(stage)["name"], kind)


def load_run(folder: RunFolder) -> Run:
    return Run(folder.path, folder.config(), {each["name"]: each for each in folder.summary()})


def load_runs(*paths: str | os.PathLike[str]) -> list[Run]:
    """Every run at or below the given folders, once."""
    folders: dict[Path, RunFolder] = {}
    for path in paths:
        if not (found := run_folders(Path(path).expanduser())):
            raise UsageError(f"There is no run folder at or below {path}.")
        for folder in found:
            folders.setdefault(folder.path.resolve(), folder)
    return [load_run(folder) for folder in folders.values()]
