"""One run, with every section of its config checked and bound."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from sparsetrain.base import ranks
from sparsetrain.data.dataset import Dataset
from sparsetrain.experiments.intervals import Intervals
from sparsetrain.experiments.kinds import ExperimentSettings, Kind
from sparsetrain.experiments.stages import StageRunner
from sparsetrain.experiments.workbench import Workbench
from sparsetrain.job.idle_keys import idle_keys
from sparsetrain.job.workbench_builder import WorkbenchBuilder
from sparsetrain.records import provenance
from sparsetrain.records.claim import Claim
from sparsetrain.records.identity import Identity, choice
from sparsetrain.records.recorder import Presenter, Recorder
from sparsetrain.records.run_folder import DEFAULT_PARENT, RunFolder
from sparsetrain.records.sources import Sources, choose_folder
from sparsetrain.records.user_code import code_digests
from sparsetrain.records.wandb_mirror import WandbSettings
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.training import hardware
from sparsetrain.training.checkpoints import CheckpointSettings
from sparsetrain.training.process_group import join_ranks
from sparsetrain.training.trainer import Recipe

#: What makes a first trainer quick to build on any machine, and hides no mistake in the config.
_REHEARSAL: dict[str, Any] = {
    **{"precision": "fp32", "compile": False, "channels_last": False, "fused": False},
    **{"backend": "masked", "score_examples": 2, "calibration_examples": 2},
}


@dataclass(frozen=True, eq=False)
class Job:
    """One run. `bind_job` makes it from a config, and `run` loads the data and trains."""

    config: dict[str, Any]
    kind: Kind
    settings: ExperimentSettings
    method: Method
    builder: WorkbenchBuilder
    checkpoint: CheckpointSettings
    wandb: WandbSettings
    repeated_inputs: dict[str, Any] | None = None
    """If this job repeats a run from its config.yaml, the inputs that that run recorded."""

    @property
    def recipe(self) -> Recipe:
        return self.builder.recipe

    @cached_property
    def device(self) -> torch.device:
        return hardware.choose_device(self.config["device"])

    @property
    def idle_keys(self) -> list[str]:
        """A sentence for each key that is set and has no effect."""
        return idle_keys(self.config, self.method)

    def run(self, console: Console, present: Presenter | None = None) -> RunFolder:
        """Run or resume, in `out`, or in a folder that is named for the config."""
        with hardware.configured(self.device, self.recipe.settings, self.config["threads"]):
            data = self.load_data()  # Listing ImageNet takes minutes, longer on some nodes.
            join_ranks(self.device, self.config["rank_timeout"])
            bench = self.builder.workbench(data.to(self.device), self.device)
            experiment = self.kind.experiment(bench, self.method, self.settings)
            claim = self._claim(bench, None if self.config["out"] else DEFAULT_PARENT)
            environment = provenance.environment(self.device, self.recipe.settings)
            for line in (*bench.data.description(), *bench.notes, provenance.describe(environment)):
                console.print(line)
            for sentence in self.idle_keys:
                warnings.warn(sentence, stacklevel=1)
            recorded = {
                "out": str(claim.folder.path),
                "working_directory": str(Path.cwd()),
                "environment": environment,
                "measures": [asdict(measure) for measure in claim.measures],
            }
            recorder = Recorder(claim, {**claim.identity.config, **recorded}, self.wandb, console)
            with recorder.recording(experiment.stage_lengths(), present):
                experiment.run(StageRunner(recorder, self.checkpoint))
        return claim.folder

    def rehearse(self, data: Dataset, parent: Path, thoroughly: bool) -> tuple[Claim, list[str]]:
        """Set up on the CPU, without training. Returns a claim in `parent`, and stage names."""
        bench = self.builder.workbench(data, torch.device("cpu")).with_settings(**_REHEARSAL)
        bench = replace(bench, recipe=replace(bench.recipe, is_rehearsal=True))
        with _cheapened(self.method) as method:
            experiment = self.kind.experiment(bench, method, self.settings)
            if thoroughly:
                timeline = experiment.first_trainer().timeline
                Intervals(self.recipe.settings, self.checkpoint, timeline)
        return self._claim(bench, parent), list(experiment.stage_lengths())

    def load_data(self) -> Dataset:
        return self.builder.whole_data().holding_out(self.config["data"]["validation"])

    def workbench(self) -> Workbench:
        return self.builder.workbench(self.load_data().to(self.device), self.device)

    def _claim(self, bench: Workbench, parent: Path | None) -> Claim:
        """Choose the run's folder: one in `parent` that is named for the config, or else `out`."""
        config = {**self.config, "inputs": bench.inputs()}
        if self.builder.task.is_usual_for(bench.data):  # Naming it makes no other run.
            config["task"] = config["task"] | {"_target_": None}
        identity = Identity(config)
        earlier = self.repeated_inputs or config["inputs"]
        if changed := [key for key in earlier if earlier[key] != config["inputs"].get(key)]:
            warnings.warn(
                f"This is no exact repeat, since these inputs have changed: {', '.join(changed)}.",
                stacklevel=1,
            )
        on_change, data = self.config["on_code_change"], bench.data
        code, inherited = code_digests(identity.values.values()), bench.history.code
        if edited := [name for name in code if inherited.get(name, code[name]) != code[name]]:
            warnings.warn(
                f"{', '.join(edited)} changed since start.run={config['start']['run']} was made.",
                stacklevel=1,
            )
        contents = data.fingerprint()
        is_in_identity = contents == identity.config["inputs"]["data"]
        sources = Sources(code, inherited, None if is_in_identity else contents)
        if parent is None:
            folder = RunFolder(Path(self.config["out"]).expanduser())
        else:
            choices = "-".join(choice(self.config, group) for group in ("data", "model", "method"))
            usual = parent / f"{self.kind.name}-{choices}-seed{bench.seed}-{identity.digest}"
            folder = ranks.on_main(lambda: choose_folder(usual, sources, on_change))
        return Claim(
            folder,
            identity,
            sources,
            on_change,
            bench.history,
            data.class_names,
            bench.task.measures,
        )


@contextmanager
def _cheapened(method: Method) -> Iterator[Method]:
    """The method to rehearse with, so that only the job itself pays for masks such as SynFlow's."""
    if (cheap := method.in_one_iteration()) is method:
        yield method
        return
    with warnings.catch_warnings():  # A single iteration empties layers that the real ones keep.
        warnings.filterwarnings("ignore", message="No weight is left")
        yield cheap
