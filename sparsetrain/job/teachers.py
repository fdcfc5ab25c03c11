"""Loading the teacher of a distilled run, and checking that it is for the student's data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from sparsetrain.base import files
from sparsetrain.config.consent import needing_consent
from sparsetrain.data.dataset import Dataset
from sparsetrain.errors import UsageError, refuse_in_new_runs
from sparsetrain.experiments.workbench import Workbench
from sparsetrain.job import expected_inputs, pretrained
from sparsetrain.job.ancestors import Ancestor, is_pretrained_folder
from sparsetrain.job.class_matching import classes_of_weights, in_order_of_data
from sparsetrain.job.padding import with_agreed_padding
from sparsetrain.job.probes import check_sound
from sparsetrain.job.saved_stages import Consent, rebuilt
from sparsetrain.models.weights import Weights, fitted, has_added_biases, read_weights
from sparsetrain.records.identity import Config, Identity, choice
from sparsetrain.records.run_folder import Result, RunFolder
from sparsetrain.records.saved_run import load_run
from sparsetrain.sparsity.inspection.flops import weight_uses
from sparsetrain.sparsity.layers.blocks import block_names
from sparsetrain.sparsity.layers.names import named_tensors
from sparsetrain.tasks.distillation import Distilled, DistillSettings
from sparsetrain.tasks.regression import Regression

_STAGE_WEIGHTS = "stages/*/weights.safetensors"


@dataclass(frozen=True)
class Teacher:
    settings: DistillSettings
    run: Ancestor | None
    """The run or export that it comes from, if it is no file or folder from elsewhere."""

    @property
    def path(self) -> Path:
        return Path(self.settings.teacher or "").expanduser()

    def teaching(
        self, bench: Workbench, config: Config, whole_data: Callable[[], Dataset]
    ) -> Workbench:
        """`bench` with a task that learns from this teacher too."""
        is_of_stage = not self.path.is_dir() and self.path.resolve().match(_STAGE_WEIGHTS)
        is_run = self.path.is_dir() and not is_pretrained_folder(self.path)
        folder = self.run if isinstance(self.run, RunFolder) and (is_run or is_of_stage) else None
        if self.settings.stage is not None and not is_run:
            raise UsageError("distill.stage needs a run folder as distill.teacher.")
        if folder is None:
            load = self._from_pretrained if self.path.is_dir() else self._from_file
            model, weights = load(bench.at_full_size(), config["model"])
            uses, tensors = weight_uses(model, bench.task.example()), named_tensors(model)
            flops = sum(2 * round(count) * tensors[name].numel() for name, count in uses.items())
            origin: dict[str, Any] = {"weights": files.tensors_checksum(weights)}
        else:
            saved, stage = folder.config(), self._stage(folder)
            self._check_data(folder, config, bench, whole_data)
            theirs, ours = (needing_consent({"model": run["model"]}) for run in (saved, config))
            is_same_code = all(entry in ours for entry in theirs)
            remedies = ("set distill.allow_import=true", "set on_code_change=keep")
            is_trusted = is_same_code or self.settings.allow_import
            consent = Consent(is_trusted, config["on_code_change"], *remedies)
            model = rebuilt(load_run(folder), stage["name"], consent)[0]
            flops = stage["inference_flops"]
            origin = {
                "model": choice(saved, "model"),
                "experiment": Identity(saved).experiment,
                "stage": stage["name"],
                # In a folder of runs each seed has its own teacher, and they are still repeats.
                "seed": None if self.path.is_dir() and folder.path != self.path else saved["seed"],
                "checksum": files.tensors_checksum(model.state_dict()),
            }
        has_floats = bench.data.test.input_kind not in ("tokens", "sentences")
        if has_floats and hasattr(model, "save_pretrained"):  # Both models get the same tensors.
            model.to(next(bench.inspected_model().parameters()).dtype)
        if config["model"]["probe"]:
            check_sound(model, bench.task, bench.data, "The teacher")
        settings, blocks = self.settings, []
        if settings.outputs == "auto":
            is_regression = isinstance(bench.task, Regression) or bench.data.task == "regression"
            settings = replace(settings, outputs="values" if is_regression else "logits")
        if settings.squarehead_weight:
            blocks = self._blocks(bench, model)
        task: Any = Distilled(bench.task, model, settings, blocks, flops)
        note = f"Teacher: {self.path if folder is None else folder.stage(origin['stage'])}"
        return replace(bench, task=task).noting(note, teacher=origin)

    def _from_file(self, bench: Workbench, section: Config) -> tuple[nn.Module, Weights]:
        """A file holds weights for the run's own architecture."""
        source = str(self.settings.teacher)
        if ":" not in source and not self.path.exists():
            raise UsageError(
                f"distill.teacher={source} does not exist. Give a run, a weights file, or a folder "
                "that save_pretrained wrote."
            )
        weights = read_weights(source, section.get("name"))
        network = bench.inspected_model()
        adds_biases = has_added_biases(source)
        weights = fitted(weights, network, key="distill.teacher", adds_biases=adds_biases)
        if section["match_classes"]:
            known = self.run.class_names() if self.run else classes_of_weights(source, section)
            weights = in_order_of_data(weights, network, source, known, bench.data)
        return bench.apart().model_with(weights), weights

    def _from_pretrained(self, bench: Workbench, section: Config) -> tuple[nn.Module, Weights]:
        """A folder of transformers' brings its own architecture."""
        folder, key = str(self.path), f"distill.teacher={self.path}"
        if section["_target_"] != "sparsetrain.models.hf":
            raise UsageError(
                f"{key} is a model of transformers, and both models get the same arguments, so the "
                "student needs model=hf. Or make a run of it, with train.epochs=0, and name that."
            )
        if not self.settings.other_data and not expected_inputs.takes_same_inputs(
            folder, section["name"], bench.data
        ):
            raise UsageError(
                f"{key} has another tokenizer or image processor than {section['name']}, or none, "
                "and both models get the same batch. If that suits it, set distill.other_data=true."
            )
        architecture = partial(bench.architecture, name=folder, options=None)
        if section["match_inputs"] and (told := with_agreed_padding(architecture, bench.data)[1]):
            architecture = partial(architecture, options={"pad_token_id": told["padding"]})
        model, drawn = pretrained.loaded(replace(bench.apart(), architecture=architecture))
        if drawn:
            raise UsageError(f"{key} has no {min(drawn)} that fits this data, so it cannot teach.")
        return model, dict(model.state_dict())

    def _stage(self, folder: RunFolder) -> Result:
        """The stage that teaches: by default the last dense one, such as a lottery's round 0."""
        name = self.settings.stage if self.path.is_dir() else self.path.resolve().parent.name
        dense = [r for r in folder.results() if r["control"] is None and not r["sparsity"]]
        return dense[-1] if name is None and dense else load_run(folder).result(name)

    def _check_data(
        self, folder: RunFolder, config: Config, bench: Workbench, whole_data: Callable[[], Dataset]
    ) -> None:
        saved = folder.config()
        theirs, ours = saved["inputs"], bench.inputs()
        other = f"distill.teacher={self.path} was trained on other data"
        for key, noun in (("input_shape", "inputs of shape"), ("classes", "outputs that number")):
            if theirs[key] != ours[key] and ours.get("input_kind") != "sentences":
                raise UsageError(f"{other}: it has {noun} {theirs[key]}, and this run {ours[key]}.")
        # A crop that lies one pixel further makes no other image to a teacher.
        one, two = ({**own.get("preprocessing", {}), "crop": None} for own in (theirs, ours))
        if one != two:
            raise UsageError(
                f"{other}: its images were preprocessed for other pretrained weights, and both "
                "models get the same batch. Train it with preprocessing=data, and this too."
            )
        known, wanted = folder.class_names() or [], list(bench.data.class_names or ())
        if moved := [
            old for old, new in zip(known, wanted, strict=False) if old != new and old in wanted
        ]:
            refuse_in_new_runs(f"{other}: the class {moved[0]!r} has another number there.")
        if theirs["data"] == ours["data"] or self.settings.other_data:
            return
        held_out = saved["data"]["validation"]
        is_divided_otherwise = held_out != config["data"]["validation"]
        if is_divided_otherwise:
            data = whole_data().holding_out(held_out)
            if (preprocessing := expected_inputs.saved_preprocessing(saved)) is not None:
                data = data.each_split(lambda split: split.preprocessed(preprocessing))
            is_divided_otherwise = data.fingerprint_by_name() == theirs["data"]
        if not is_divided_otherwise:
            raise UsageError(
                f"{other} ({choice(saved, 'data')}). If its outputs mean the same for this data, "
                "set distill.other_data=true."
            )

    def _blocks(self, bench: Workbench, teacher: nn.Module) -> list[str]:
        if bench.recipe.settings.compile:
            raise UsageError("SquareHead reads the blocks' outputs, which train.compile hides.")
        names = block_names(bench.inspected_model(), self.settings.blocks)
        if lacking := set(names) - {name for name, _ in teacher.named_modules()}:
            raise UsageError(
                f"The teacher has no block {min(lacking)!r}. Name those that both models have in "
                "distill.blocks."
            )
        return names
