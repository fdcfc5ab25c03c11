"""Loading the teacher of a distilled run, and checking that it is for the student's data."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from sparsetrain.base import files
from sparsetrain.data.dataset import Dataset
from sparsetrain.errors import UsageError
from sparsetrain.experiments.workbench import Workbench
from sparsetrain.job.saved_stages import stock_model
from sparsetrain.job.starting_point import run_with_seed
from sparsetrain.models.weights import fitted, read_weights
from sparsetrain.records.identity import Config, Identity, choice
from sparsetrain.records.run_folder import Result, RunFolder
from sparsetrain.records.saved_run import load_run
from sparsetrain.sparsity.inspection.flops import weight_uses
from sparsetrain.sparsity.layers.blocks import block_names
from sparsetrain.sparsity.layers.names import named_tensors
from sparsetrain.tasks.distillation import Distilled, DistillSettings
from sparsetrain.tasks.regression import Regression


@dataclass(frozen=True)
class Teacher:
    settings: DistillSettings
    seed: int

    @property
    def path(self) -> Path:
        return Path(self.settings.teacher or "").expanduser()

    @cached_property
    def run(self) -> RunFolder | None:
        """The teacher's run folder, or None for a weights file that lies in no run."""
        if self.path.is_dir():
            return run_with_seed(self.path, self.seed, "distill.teacher")
        if self.settings.stage is not None:
            raise UsageError("distill.stage needs a run folder as distill.teacher.")
        path = self.path.absolute()
        if path.match("stages/*/weights.safetensors") and RunFolder(path.parents[2]).is_run():
            return RunFolder(path.parents[2])
        return None

    def teaching(
        self, bench: Workbench, config: Config, whole_data: Callable[[], Dataset]
    ) -> Workbench:
        """`bench` with a task that learns from this teacher too."""
        if (folder := self.run) is None:
            model, flops, origin = self._from_file(bench, config["model"])
        else:
            saved, stage = folder.config(), self._stage(folder)
            self._check_data(saved, config, bench, whole_data)
            is_same_code = _targets_in(saved["model"]) <= _targets_in(config["model"])
            is_trusted = is_same_code or self.settings.allow_import
            model = stock_model(
                load_run(folder), stage["name"], is_trusted, "set distill.allow_import=true"
            )
            flops = stage["inference_flops"]
            origin = {
                "model": choice(saved, "model"),
                "experiment": Identity(saved).experiment,
                "stage": stage["name"],
                # In a folder of runs each seed has its own teacher, and they are still repeats.
                "seed": None if self.path.is_dir() and folder.path != self.path else saved["seed"],
                "checksum": files.tensors_checksum(model.state_dict()),
            }
        settings, blocks = self.settings, []
        if settings.outputs == "auto":
            is_regression = isinstance(bench.task, Regression) or bench.data.task == "regression"
            settings = replace(settings, outputs="values" if is_regression else "logits")
        if settings.squarehead_weight:
            blocks = self._blocks(bench, model)
        task: Any = Distilled(bench.task, model, settings, blocks, flops)
        note = f"Teacher: {self.path if folder is None else folder.stage(origin['stage'])}"
        return replace(bench, task=task).noting(note, teacher=origin)

    def _from_file(
        self, bench: Workbench, section: Config
    ) -> tuple[nn.Module, int, dict[str, Any]]:
        """A file holds weights for the run's own architecture."""
        source = str(self.settings.teacher)
        if ":" not in source and not self.path.exists():
            raise UsageError(
                f"distill.teacher={source} does not exist. Give a run or a weights file."
            )
        weights = read_weights(source, section.get("name"))
        weights = fitted(weights, bench.drawn_model(), key="distill.teacher")
        model = bench.model_with(weights)
        uses, tensors = weight_uses(model, bench.task.example()), named_tensors(model)
        flops = sum(2 * round(count) * tensors[name].numel() for name, count in uses.items())
        return model, flops, {"weights": files.tensors_checksum(weights)}

    def _stage(self, folder: RunFolder) -> Result:
        """The stage that teaches: by default the last dense one, such as a lottery's round 0."""
        name = self.settings.stage if self.path.is_dir() else self.path.absolute().parent.name
        dense = [r for r in folder.results() if r["control"] is None and not r["sparsity"]]
        return dense[-1] if name is None and dense else load_run(folder).result(name)

    def _check_data(
        self, saved: Config, config: Config, bench: Workbench, whole_data: Callable[[], Dataset]
    ) -> None:
        theirs, ours = saved["inputs"], bench.inputs()
        other = f"distill.teacher={self.path} was trained on other data"
        for key, noun in (("input_shape", "inputs of shape"), ("classes", "outputs that number")):
            if theirs[key] != ours[key] and ours.get("input_kind") != "sentences":
                raise UsageError(f"{other}: it has {noun} {theirs[key]}, and this run {ours[key]}.")
        if theirs.get("preprocessing") != ours.get("preprocessing"):
            raise UsageError(
                f"{other}: its images were preprocessed for other pretrained weights, and both "
                "models get the same batch. Train it with preprocessing=data, and this too."
            )
        if theirs["data"] == ours["data"] or self.settings.other_data:
            return
        held_out = saved["data"].get("validation", 0)
        is_divided_otherwise = held_out != config["data"]["validation"] and (
            whole_data().holding_out(held_out).fingerprint_by_name() == theirs["data"]
        )
        if not is_divided_otherwise:
            raise UsageError(
                f"{other} ({choice(saved, 'data')}). If its outputs mean the same for this data, "
                "set distill.other_data=true."
            )
        if bench.data.validation is not None:
            warnings.warn(
                "The teacher had another data.validation, so it may have trained on this run's "
                "validation examples.",
                stacklevel=1,
            )

    def _blocks(self, bench: Workbench, teacher: nn.Module) -> list[str]:
        if bench.recipe.settings.compile:
            raise UsageError("SquareHead reads the blocks' outputs, which train.compile hides.")
        names = block_names(bench.drawn_model(), self.settings.blocks)
        if lacking := set(names) - {name for name, _ in teacher.named_modules()}:
            raise UsageError(
                f"The teacher has no block {min(lacking)!r}. Name those that both models have in "
                "distill.blocks."
            )
        return names


def _targets_in(section: Config) -> set[str]:
    values = Identity({"model": section}).values
    return {value for key, value in values.items() if key.endswith("._target_")}
