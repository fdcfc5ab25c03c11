"""One run, with every section of its config checked and bound."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import nn

from sparsetrain.data.dataset import Dataset
from sparsetrain.errors import UsageError
from sparsetrain.experiments.architectures import fitted_to
from sparsetrain.experiments.config_keys import identity_of
from sparsetrain.experiments.intervals import Intervals
from sparsetrain.experiments.kinds import ExperimentSettings, Kind
from sparsetrain.experiments.stages import StageRunner
from sparsetrain.experiments.start_settings import StartSettings
from sparsetrain.experiments.starting_point import load_start
from sparsetrain.experiments.workbench import MaskSelection, Workbench
from sparsetrain.models.weights import fitted, read_weights
from sparsetrain.records import provenance
from sparsetrain.records.identity import choice
from sparsetrain.records.recorder import Presenter, Recorder
from sparsetrain.records.run_folder import RunFolder
from sparsetrain.records.wandb_mirror import WandbSettings
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.narrowing import Narrowing
from sparsetrain.training import hardware
from sparsetrain.training.checkpoints import CheckpointSettings
from sparsetrain.training.trainer import Recipe

DEFAULT_PARENT = Path("results/runs")
#: What makes a first trainer quick to build on any machine, and hides no mistake in the config.
_REHEARSAL: dict[str, Any] = {
    **{"precision": "fp32", "compile": False, "channels_last": False, "fused": False},
    **{"backend": "masked", "score_examples": 2},
}


@dataclass(frozen=True, eq=False)
class Job:
    """`config.job_binding.bind_job` makes one, and `run` loads the data and trains."""

    config: dict[str, Any]
    kind: Kind
    settings: ExperimentSettings
    data_source: Callable[[], object]
    architecture: "partial[nn.Module]"
    method: Method | Narrowing
    recipe: Recipe
    selection: MaskSelection
    start: StartSettings
    checkpoint: CheckpointSettings
    wandb: WandbSettings

    @cached_property
    def device(self) -> torch.device:
        return hardware.choose_device(self.config["device"])

    def run(self, console: Console, present: Presenter | None = None) -> None:
        """Run or resume, in `out`, or in a folder that is named for the config."""
        with hardware.configured(self.device, self.recipe.settings, self.config["threads"]):
            hardware.join_ranks(self.device)
            bench = self.workbench()
            experiment = self.kind.experiment(bench, self.method, self.settings)
            config = {**self.config, "inputs": bench.inputs()}
            out = config["out"] or DEFAULT_PARENT / self._folder_name(config)
            folder = RunFolder(Path(out).expanduser())
            config |= {"out": str(folder.path), "environment": provenance.environment(self.device)}
            if bench.data.note:
                console.print(bench.data.note)
            recorder = Recorder(folder, identity_of(config), self.wandb, console)
            with recorder.recording(experiment.stage_lengths(), present):
                experiment.run(StageRunner(recorder, self.checkpoint))

    def rehearse(self, data: Dataset, thoroughly: bool) -> tuple[str, list[str]]:
        """Set up on the CPU without training. Returns the folder's name and those of the stages."""
        bench = self._workbench(data, torch.device("cpu")).with_settings(**_REHEARSAL)
        experiment = self.kind.experiment(bench, self.method, self.settings)
        if thoroughly:
            Intervals(self.recipe.settings, self.checkpoint, bench.timeline)
            experiment.first_trainer()
        name = self._folder_name({**self.config, "inputs": bench.inputs()})
        return name, list(experiment.stage_lengths())

    def load_data(self) -> Dataset:
        data = self.data_source()
        if not isinstance(data, Dataset):
            raise UsageError(f"data._target_ must return a Dataset, not {type(data).__name__}.")
        return data.holding_out(self.config["data"]["validation"])

    def workbench(self) -> Workbench:
        return self._workbench(self.load_data().to(self.device), self.device)

    def _workbench(self, data: Dataset, device: torch.device) -> Workbench:
        architecture = fitted_to(self.architecture, data.test.input_shape, data.classes)
        seed, model = self.config["seed"], self.config["model"]
        bench = Workbench(data, architecture, self.recipe, self.selection, device, seed)
        bench.check_model()
        if self.start.run is not None:
            start = load_start(self.start, seed, architecture(), model["new_classifier"])
            return replace(
                bench, given_weights=start.weights, given_masks=start.masks, origin=start.origin
            )
        if model["weights"] is not None:
            weights = read_weights(model["weights"], model.get("name"))
            weights = fitted(weights, architecture(), model["new_classifier"])
            return replace(bench, given_weights=weights)
        return bench

    def _folder_name(self, config: Mapping[str, Any]) -> str:
        choices = "-".join(choice(config, group) for group in ("data", "model", "method"))
        return f"{self.kind.name}-{choices}-seed{config['seed']}-{identity_of(config).digest}"
