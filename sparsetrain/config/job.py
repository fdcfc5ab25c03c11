"""One run, from its composed config."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import nn

from sparsetrain.analysis.runs_report import conclude_run
from sparsetrain.config.binding import Section, bind, bind_target, check_type
from sparsetrain.data.dataset import Dataset
from sparsetrain.errors import UsageError, suggest
from sparsetrain.experiments.instability import Instability, InstabilitySettings
from sparsetrain.experiments.intervals import Intervals
from sparsetrain.experiments.lottery import NOT_ONE_SHOT, Lottery, LotterySettings
from sparsetrain.experiments.single_run import SingleRun
from sparsetrain.experiments.stages import Experiment, StageRunner
from sparsetrain.experiments.starting_point import StartSettings, load_start
from sparsetrain.experiments.workbench import MaskSelection, Workbench
from sparsetrain.models.weights import fitted, read_weights
from sparsetrain.records import identity, provenance
from sparsetrain.records.recorder import Recorder
from sparsetrain.records.run_folder import RunFolder
from sparsetrain.records.wandb_mirror import WandbSettings
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.narrowing import Narrowing
from sparsetrain.training import hardware
from sparsetrain.training.checkpoints import CheckpointSettings
from sparsetrain.training.settings import TrainSettings
from sparsetrain.training.trainer import Recipe

DEFAULT_PARENT = Path("results/runs")
_SECTIONS = (
    *("data", "model", "method", "masks", "optim", "schedule"),
    *("train", "start", "checkpoint", "wandb"),
)
#: A config with one of these sections is that experiment, and with none a single run.
_EXPERIMENTS: dict[str, tuple[Callable[..., Experiment], type]] = {
    "lottery": (Lottery, LotterySettings),
    "instability": (Instability, InstabilitySettings),
}
_SCALARS = {"seed": int, "out": str | None, "device": str, "threads": int | None}
# Keys that the job acts on itself, and that the section's target never sees.
_DATA_KEYS = {"validation": (float, 0)}
_MODEL_KEYS = {"weights": (str | None, None), "new_classifier": (bool, False)}
_MODEL_ARGUMENTS = ("input_shape", "classes")
#: What makes a first trainer quick to build on any machine, and hides no mistake in the config.
_REHEARSAL: dict[str, Any] = {
    **{"precision": "fp32", "compile": False, "channels_last": False, "fused": False},
    **{"backend": "masked", "score_examples": 2},
}


class Job:
    """Making one checks all that can be checked without the data and the device."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config = copy.deepcopy(dict(config))
        _check_top_level(config)
        for name, keys in (("data", _DATA_KEYS), ("model", _MODEL_KEYS)):
            for key, (hint, default) in keys.items():
                check_type(f"{name}.{key}", config[name].setdefault(key, default), hint)
        self._load_data = bind_target("data", config["data"], _DATA_KEYS)
        self._architecture = bind_model(config["model"])
        self.recipe = Recipe(
            bind(TrainSettings, "train", config["train"])(),
            bind_target("optim", config["optim"])(),
            bind_target("schedule", config["schedule"])(),
        )
        self.selection = bind(MaskSelection, "masks", config["masks"])()
        self._start = bind(StartSettings, "start", config["start"])()
        _check_starting_point(config["model"], self._start)
        self._checkpoint = bind(CheckpointSettings, "checkpoint", config["checkpoint"])()
        self._wandb = bind(WandbSettings, "wandb", config["wandb"])()
        self._kind = next((kind for kind in _EXPERIMENTS if kind in config), "train")
        self._experiment: Callable[..., Experiment] = SingleRun
        if self._kind in _EXPERIMENTS:
            experiment, settings = _EXPERIMENTS[self._kind]
            bound = bind(settings, self._kind, config[self._kind])
            self._experiment = partial(experiment, settings=bound())
        self.method = _method(config["method"], in_lottery=self._kind == "lottery")

    @cached_property
    def device(self) -> torch.device:
        return hardware.choose_device(self.config["device"])

    def run(self, console: Console) -> None:
        """Run or resume, in `out`, or in a folder that is named for the config."""
        with hardware.configured(self.device, self.recipe.settings, self.config["threads"]):
            hardware.join_ranks(self.device)
            bench = self.workbench()
            experiment = self._experiment(bench, self.method)
            config = {**self.config, "inputs": bench.inputs()}
            out = config["out"] or DEFAULT_PARENT / self._folder_name(config)
            folder = RunFolder(Path(out).expanduser())
            config |= {"out": str(folder.path), "environment": provenance.environment(self.device)}
            if bench.data.note:
                console.print(bench.data.note)
            recorder = Recorder(folder, config, self._wandb, console)
            with recorder.recording(experiment.stage_lengths(), conclude_run):
                experiment.run(StageRunner(recorder, self._checkpoint))

    def rehearse(self, data: Dataset, thoroughly: bool) -> tuple[str, list[str]]:
        """Set up on the CPU without training. Returns the folder's name and those of the stages."""
        bench = self._workbench(data, torch.device("cpu")).with_settings(**_REHEARSAL)
        experiment = self._experiment(bench, self.method)
        if thoroughly:
            Intervals(self.recipe.settings, self._checkpoint, bench.timeline)
            experiment.first_trainer()
        name = self._folder_name({**self.config, "inputs": bench.inputs()})
        return name, list(experiment.stage_lengths())

    def load_data(self) -> Dataset:
        data = self._load_data()
        if not isinstance(data, Dataset):
            raise UsageError(f"data._target_ must return a Dataset, not {type(data).__name__}.")
        return data.holding_out(self.config["data"]["validation"])

    def workbench(self) -> Workbench:
        return self._workbench(self.load_data().to(self.device), self.device)

    def _workbench(self, data: Dataset, device: torch.device) -> Workbench:
        architecture = fitted_to(self._architecture, data.test.input_shape, data.classes)
        seed, model = self.config["seed"], self.config["model"]
        bench = Workbench(data, architecture, self.recipe, self.selection, device, seed)
        bench.check_model()
        if self._start.run is not None:
            start = load_start(self._start, seed, architecture(), model["new_classifier"])
            return replace(
                bench, given_weights=start.weights, given_masks=start.masks, origin=start.origin
            )
        if model["weights"] is not None:
            weights = read_weights(model["weights"], model.get("name"))
            weights = fitted(weights, architecture(), model["new_classifier"])
            return replace(bench, given_weights=weights)
        return bench

    def _folder_name(self, config: Mapping[str, Any]) -> str:
        choices = "-".join(identity.choice(config, group) for group in ("data", "model", "method"))
        return f"{self._kind}-{choices}-seed{config['seed']}-{identity.digest(config)}"


def bind_model(section: Section) -> "partial[nn.Module]":
    return bind_target("model", section, _MODEL_KEYS, _MODEL_ARGUMENTS)


def fitted_to(
    architecture: "partial[nn.Module]", input_shape: object, classes: int
) -> "partial[nn.Module]":
    """`architecture` with the data's shape and classes, if it asks for them."""
    takes = inspect.signature(architecture).parameters
    known = dict(zip(_MODEL_ARGUMENTS, (input_shape, classes), strict=True))
    return partial(architecture, **{key: value for key, value in known.items() if key in takes})


def _check_top_level(config: dict[str, Any]) -> None:
    known = [*_SECTIONS, *_EXPERIMENTS, *_SCALARS]
    if "exp" in config:
        raise UsageError(
            "The experiment file's keys landed under 'exp', where they would do nothing. Make "
            "'# @package _global_' its first line."
        )
    for key in config:
        if key not in known:
            raise UsageError(f"There is no key {key!r}. {suggest(str(key), known)}")
    for key in known:
        if key not in config and key not in _EXPERIMENTS:
            raise UsageError(f"The config needs {key!r}.")
        check_type(key, config.get(key, {}), _SCALARS.get(key, dict[Any, Any]))
    if _EXPERIMENTS.keys() <= config.keys():
        raise UsageError(
            "A run is a lottery or an instability analysis, not both. For a ticket's instability, "
            "set start.run to the lottery's folder and start.take=ticket."
        )


def _check_starting_point(model: Section, start: StartSettings) -> None:
    if model["weights"] is not None and start.run is not None:
        raise UsageError("model.weights and start.run both say where to start. Give one of them.")
    if model["new_classifier"] and model["weights"] is None and start.run is None:
        raise UsageError("model.new_classifier does nothing without model.weights or start.run.")


def _method(section: Section, in_lottery: bool) -> Method | Narrowing:
    if in_lottery:
        if section.get("sparsity") is not None:
            raise UsageError(
                f"method.sparsity={section['sparsity']} would do nothing in the lottery. Its "
                "sparsity follows from lottery.rate, a fraction such as 0.2, and lottery.rounds."
            )
        create = bind_target("method", section, own=["sparsity"])
        if "sparsity" not in inspect.signature(create).parameters:
            raise UsageError(NOT_ONE_SHOT)
        method = create(sparsity=0.5)  # Only its parts are used.
    else:
        method = bind_target("method", section)()
    if not isinstance(method, Method | Narrowing):
        raise UsageError(f"method._target_ must return a Method, not {type(method).__name__}.")
    return method
