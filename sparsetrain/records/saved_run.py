"""A run as its folder has it now, finished or not. Loading one needs no PyTorch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from sparsetrain.base.files import DamagedFileError
from sparsetrain.base.measures import Measure
from sparsetrain.errors import UsageError, suggest, warn
from sparsetrain.records.metrics_log import Row, read_rows
from sparsetrain.records.run_folder import Result, RunFolder, find_runs

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True, eq=False)
class Run:
    """A run folder as it was when it was loaded.

    Attributes:
        path: The folder.
        config: The resolved config, with what the run recorded of its inputs and hardware.
        stages: The finished stages' entries, by name.
    """

    path: Path
    config: dict[str, Any] = field(repr=False)
    stages: dict[str, Result] = field(repr=False)
    #: Whether this process ran it, and so has run the code that it names already.
    is_trusted: bool = field(default=False, repr=False)

    @property
    def seed(self) -> int:
        """The config's seed."""
        return int(self.config["seed"])

    @property
    def finished(self) -> bool:
        """Whether every planned stage has its result."""
        return not self.missing(self.config["stages"])

    @property
    def failure(self) -> str | None:
        """Why the run's latest attempt ended early, unless it was only interrupted."""
        failure = self.config["failure"]
        return None if failure is None or self.finished else str(failure["reason"])

    @property
    def diverged(self) -> bool:
        """Whether it failed because its loss was not finite."""
        return self.failure is not None and bool(self.config["failure"]["diverged"])

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.path)

    def missing(self, stages: Iterable[str]) -> list[str]:
        # A lottery skips its last rounds once nothing is left to prune.
        done = {*self.stages, *self.config["skipped_stages"]}
        return [stage for stage in stages if stage not in done]

    @property
    def main_line(self) -> list[Result]:
        return [result for result in self.stages.values() if result["control"] is None]

    def result(self, stage: str | None = None) -> Result:
        """A stage's entry: by default that of the main line's last finished stage."""
        if not self.main_line:
            raise UsageError(f"{self.path} has no finished stage yet.")
        if stage is not None and stage not in self.stages:
            advice = suggest(stage, self.stages)
            raise UsageError(f"{self.path} has no finished stage {stage!r}. {advice}")
        return self.main_line[-1] if stage is None else self.stages[stage]

    @cached_property
    def measures(self) -> Sequence[Measure]:
        """The measures of the run's task. Tables and figures go by the first."""
        return tuple(Measure(**entry) for entry in self.config["measures"])

    @cached_property
    def class_names(self) -> list[str] | None:
        """The classes' names by index, or None if the run has saved none."""
        return self.folder.class_names()

    def readable_rows(self, stage: str | None = None) -> list[Row]:
        """Like `rows`, but a damaged log gives a warning and no rows, so that a report goes on."""
        try:
            return self.rows(stage)
        except (UsageError, OSError) as error:
            warn(f"{error} The curves of this run are left out.")
            return []

    def rows(self, stage: str | None = None) -> list[Row]:
        """The logged rows, of one stage or of all."""
        return [r for r in read_rows(self.path / "metrics.jsonl") if stage in (None, r["stage"])]

    def masks(self, stage: str | None = None) -> dict[str, Tensor]:
        """Load a stage's masks: by default those of the main line's last finished stage."""
        return self._tensors(stage, "masks")

    def weights(self, stage: str | None = None) -> dict[str, Tensor]:
        """Load a stage's state dict, with zeros where it is pruned. The default is as for masks."""
        return self._tensors(stage, "weights")

    def model(
        self,
        stage: str | None = None,
        *,
        allow_import: bool = False,
        on_code_change: Literal["stop", "keep"] | None = None,
    ) -> nn.Module:
        """A stage's network as a stock module, on the CPU and in eval mode.

        Args:
            stage: By default, the main line's last finished stage.
            allow_import: Whether to run the code that the run names, if its model is not ours.
            on_code_change: If the model's code has been edited since: `stop` with an error, or
                `keep` going. By default, the run's own setting.
        """
        from sparsetrain.job.saved_stages import Consent, rebuilt  # It loads PyTorch.

        remedies = ("pass allow_import=True", "pass on_code_change='keep'")
        consent = Consent(allow_import or self.is_trusted, on_code_change, *remedies)
        return rebuilt(self, self.result(stage)["name"], consent)[0]

    def _tensors(self, stage: str | None, kind: str) -> dict[str, Tensor]:
        return self.folder.load_tensors(self.result(stage)["name"], kind)


def load_run(folder: RunFolder) -> Run:
    config = folder.config()
    # People copy a run's small files without its stages, and summary.json has the same entries.
    results = folder.results() if (folder.path / "stages").exists() else folder.summary()
    run = Run(folder.path, config, {result["name"]: result for result in results})
    try:
        _ = run.measures
    except UsageError as error:
        raise DamagedFileError(f"{folder.path / 'config.yaml'} is damaged: {error}") from None
    return run


def load_runs(*paths: str | os.PathLike[str]) -> list[Run]:
    """Load every run at or below the given folders, finished or not, without reading its tensors.

    Args:
        paths: Runs, or folders of runs. A damaged run is left out, with a warning.

    Examples:
        >>> from sparsetrain import analysis
        >>> from sparsetrain.run import run
        >>> quick = ("+exp=train", "train.steps=5", "wandb.mode=disabled")
        >>> _ = run(*quick, "out=mine/first")
        Data: ...
        >>> [(saved.path.name, saved.finished) for saved in analysis.load_runs("mine")]
        [('first', True)]
    """
    return load_sound_runs(find_runs(paths))[0]


def load_sound_runs(folders: Iterable[RunFolder]) -> tuple[list[Run], list[str]]:
    """The runs that can be read, and a line for each that cannot. If none can, that is an error."""
    runs, faults = [], {}
    for folder in folders:
        try:
            runs.append(load_run(folder))
        except (UsageError, OSError) as error:
            faults[folder.path] = str(error)
    if faults and not runs:
        raise DamagedFileError("\n".join(faults.values()))
    left_out = [f"The run {path} is left out. {fault}" for path, fault in faults.items()]
    for line in left_out:
        warn(line)
    return runs, left_out
