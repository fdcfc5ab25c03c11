"""One run, from its composed config."""

import copy
import inspect
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from torch import Tensor, nn

from sparsetrain import files
from sparsetrain.config.building import Section, bind, bind_target, check_type
from sparsetrain.data.dataset import Dataset
from sparsetrain.errors import UsageError, suggest
from sparsetrain.experiments import identity, provenance
from sparsetrain.experiments.lottery import NOT_ONE_SHOT, Lottery, LotterySettings
from sparsetrain.experiments.recorder import Recorder
from sparsetrain.experiments.run_folder import RunFolder
from sparsetrain.experiments.single import SingleRun
from sparsetrain.experiments.stages import StageRunner
from sparsetrain.experiments.wandb_mirror import WandbSettings
from sparsetrain.experiments.workbench import MaskSelection, Workbench
from sparsetrain.models.weights import fitted, read_weights
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.narrowing import Narrowing
from sparsetrain.training import hardware
from sparsetrain.training.checkpoints import CheckpointSettings
from sparsetrain.training.settings import TrainSettings
from sparsetrain.training.trainer import Recipe

DEFAULT_PARENT = Path("results/runs")
_SECTIONS = (
    "data",
    "model",
    "method",
    "masks",
    "optim",
    "schedule",
    "train",
    "checkpoint",
    "wandb",
)
_SCALARS = {"seed": int, "out": str | None, "device": str, "threads": int | None}
# Keys that the job acts on itself, and that the section's target never sees.
_DATA_KEYS = {"validation": (float, 0)}
MODEL_KEYS = {"weights": (str | None, None), "new_classifier": (bool, False)}
MODEL_ARGUMENTS = ("input_shape", "classes")


class Job:
    """Making one checks all that can be checked without the data."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config = copy.deepcopy(dict(config))
        _check_top_level(config)
        for name, keys in (("data", _DATA_KEYS), ("model", MODEL_KEYS)):
            for key, (hint, default) in keys.items():
                check_type(f"{name}.{key}", config[name].setdefault(key, default), hint)
        if config["model"]["new_classifier"] and config["model"]["weights"] is None:
            raise UsageError("model.new_classifier does nothing without model.weights.")
        self._load_data = bind_target("data", config["data"], _DATA_KEYS)
        self._architecture = bind_target("model", config["model"], MODEL_KEYS, MODEL_ARGUMENTS)
        self._recipe = Recipe(
            bind(TrainSettings, "train", config["train"])(),
            bind_target("optim", config["optim"])(),
            bind_target("schedule", config["schedule"])(),
        )
        self._selection = bind(MaskSelection, "masks", config["masks"])()
        self._checkpoint = bind(CheckpointSettings, "checkpoint", config["checkpoint"])()
        self._wandb = bind(WandbSettings, "wandb", config["wandb"])()
        self._lottery = None
        if "lottery" in config:
            self._lottery = bind(LotterySettings, "lottery", config["lottery"])()
        self.method = _method(config["method"], in_lottery=self._lottery is not None)
        self.device = hardware.choose_device(config["device"])

    def run(self, console: Console, parent: Path | None = None) -> Path:
        """Run or resume, in `out`, or in a folder under `parent` that is named for the config."""
        with hardware.configured(self.device, self._recipe.settings, self.config["threads"]):
            hardware.join_ranks(self.device)
            bench = self.workbench()
            if self._lottery is None:
                experiment: SingleRun | Lottery = SingleRun(bench, self.method)
            else:
                experiment = Lottery(bench, self.method, self._lottery)
            config = self._completed(bench, parent)
            if bench.data.note:
                console.print(bench.data.note)
            recorder = Recorder(RunFolder(Path(config["out"])), config, self._wandb, console)
            with recorder.recording(experiment.stage_lengths()):
                experiment.run(StageRunner(recorder, self._checkpoint))
        return recorder.folder.path

    def workbench(self) -> Workbench:
        data = self._load_data()
        if not isinstance(data, Dataset):
            raise UsageError(f"data._target_ must return a Dataset, not {type(data).__name__}.")
        data = data.holding_out(self.config["data"]["validation"])
        takes = inspect.signature(self._architecture).parameters
        known = dict(zip(MODEL_ARGUMENTS, (data.test.input_shape, data.classes), strict=True))
        architecture = partial(self._architecture, **{k: v for k, v in known.items() if k in takes})
        bench = Workbench(
            data.to(self.device),
            architecture,
            self._recipe,
            self._selection,
            self.device,
            self.config["seed"],
            self._given_weights(architecture),
        )
        bench.check_model()
        return bench

    def _given_weights(self, architecture: "partial[nn.Module]") -> dict[str, Tensor] | None:
        section = self.config["model"]
        if section["weights"] is None:
            return None
        weights = read_weights(section["weights"], section.get("name"))
        return fitted(weights, architecture(), section["new_classifier"])

    def _completed(self, bench: Workbench, parent: Path | None) -> dict[str, Any]:
        """The config as it is saved: with checksums of its inputs, its folder and its hardware."""
        weights = bench.given_weights
        inputs = {
            "data": bench.data.fingerprint(),
            "input_shape": list(bench.data.test.input_shape),
            "classes": bench.data.classes,
            "weights": weights and files.tensors_checksum(weights),
        }
        config = {**self.config, "inputs": inputs}
        if parent is not None or config["out"] is None:
            config["out"] = (parent or DEFAULT_PARENT) / _folder_name(config)
        config["out"] = str(Path(config["out"]).expanduser())
        config["environment"] = provenance.environment(self.device)
        return config


def _check_top_level(config: dict[str, Any]) -> None:
    known = [*_SECTIONS, "lottery", *_SCALARS]
    if "exp" in config:
        raise UsageError(
            "The experiment file's keys landed under 'exp', where they would do nothing. Make "
            "'# @package _global_' its first line."
        )
    for key in config:
        if key not in known:
            raise UsageError(f"There is no key {key!r}. {suggest(str(key), known)}")
    for key in known:
        if key not in config and key != "lottery":
            raise UsageError(f"The config needs {key!r}.")
        check_type(key, config.get(key, {}), _SCALARS.get(key, dict[Any, Any]))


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


def _folder_name(config: Mapping[str, Any]) -> str:
    data, model, method = (
        config[k]["_target_"].rpartition(".")[2] for k in ("data", "model", "method")
    )
    model = config["model"].get("name") or f"{model}{config['model'].get('depth', '')}"
    kind = "lottery" if "lottery" in config else "train"
    return f"{kind}-{data}-{model}-{method}-seed{config['seed']}-{identity.digest(config)}"
