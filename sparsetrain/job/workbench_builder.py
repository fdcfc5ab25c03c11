"""From a config's bound sections and its data to a workbench."""

import inspect
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from sparsetrain import models
from sparsetrain.base import accelerators
from sparsetrain.base.preprocessing import Preprocessing
from sparsetrain.base.seeds import derive_seed, seeded
from sparsetrain.config.consent import needing_consent
from sparsetrain.data.dataset import Dataset
from sparsetrain.data.images.transforms import StrongerAugmentation
from sparsetrain.errors import UsageError, warn
from sparsetrain.experiments.workbench import MaskSelection, Workbench, model_inputs
from sparsetrain.job import expected_inputs, pretrained
from sparsetrain.job.ancestors import Ancestor, ancestors_of
from sparsetrain.job.architectures import fitted_to
from sparsetrain.job.class_matching import (
    classes_of_weights,
    imagenet_classes_of_file,
    in_classes_of_pretrained,
    in_classes_of_run,
    in_order_of_data,
)
from sparsetrain.job.data_check import check_values, suited_to_task
from sparsetrain.job.export_lineage import ExportedRun
from sparsetrain.job.fit_check import check_fit
from sparsetrain.job.fixed_masks import FixedMasks, share_of_pruned_weights
from sparsetrain.job.memory_check import check_model_fits
from sparsetrain.job.model_dtype import HALF, DtypeChoice
from sparsetrain.job.model_source import ModelSource
from sparsetrain.job.padding import with_agreed_padding
from sparsetrain.job.probes import check_sound
from sparsetrain.job.sections import loaded_data
from sparsetrain.job.start_settings import StartSettings
from sparsetrain.job.starting_point import Ordering, from_run, from_weights
from sparsetrain.job.task_choice import TaskChoice
from sparsetrain.job.teachers import Teacher
from sparsetrain.job.text_fit import check_takes_labels, check_texts_fit
from sparsetrain.models import hf_models, hf_source, timm_models
from sparsetrain.models.hf_options import dtype_option
from sparsetrain.records.identity import is_ours
from sparsetrain.records.run_folder import RunFolder
from sparsetrain.records.sources import edited_architecture
from sparsetrain.sparsity.backends.registry import AUTO, MASKED, SPARSE, check_backend
from sparsetrain.tasks.classification import Classification
from sparsetrain.tasks.distillation import DistillSettings
from sparsetrain.training.batching import timeline_of
from sparsetrain.training.trainer import Recipe

_TEXT = ("tokens", "sentences")


@dataclass(frozen=True, eq=False)
class WorkbenchBuilder:
    config: dict[str, Any]
    data_source: "partial[object]"
    architecture: "partial[nn.Module]"
    task: TaskChoice
    fixed_masks: FixedMasks | None
    recipe: Recipe
    selection: MaskSelection
    start: StartSettings
    distill: DistillSettings
    prunes: bool
    dtype_choice: DtypeChoice
    typed: Collection[str]
    """The keys that the user has set."""

    @cached_property
    def ancestors(self) -> dict[str, Ancestor]:
        return ancestors_of(self.config)

    @cached_property
    def model_source(self) -> ModelSource:
        return ModelSource(self.config, self.ancestors)

    def whole_data(self) -> Dataset:
        """Load the data with nothing held out. A loader's random draws are always the same."""
        source = self.model_source.data_source(self.data_source)
        return loaded_data(source, self.config["data"]["hold_out_by"])

    def workbench(self, data: Dataset, device: torch.device) -> Workbench:
        target, model = self.architecture.func, self.config["model"]
        sets_outputs = "classes" in inspect.signature(self.architecture).parameters
        data = suited_to_task(data, self.task, sets_outputs)
        if not self.task.is_own:
            check_takes_labels(target, data)
        architecture, note = self.model_source.architecture(self.architecture), None
        inputs: dict[str, Any] = self.model_source.inputs(target)
        if model["match_inputs"]:
            data, padding = with_agreed_padding(architecture, data)
            inputs |= padding
        if (preprocessing := self._preprocessing(data)) is not None:
            typed = self.config.get("typed_preprocessing", ())
            data, recorded, note = expected_inputs.preprocessed(
                data, preprocessing, self.data_source, typed
            )
            inputs |= recorded
        data = self._in_classifiers_classes(self._augmented(data))
        architecture = fitted_to(architecture, model_inputs(data) | inputs, data.class_names)
        if target is models.hf:
            architecture = partial(architecture, dtype=self.dtype(data))
            on_cpu = self.config["device"] == "cpu" or accelerators.registered() is None
            trains_on_cpu = on_cpu and self.dtype_choice.changes_weights
            check_model_fits(architecture, model["name"], self.prunes, trains_on_cpu)
        seed = self.config["seed"]
        with seeded(derive_seed(seed, "task"), device):
            task = self.task.made_for(data, self.recipe.settings)
            bench = Workbench(
                data, task, architecture, self._recipe(), self.selection, device, seed
            )
        bench = replace(bench, check_source=self.model_source.guard(target))
        bench = self._with_weights(self._with_backend(bench).noting(note, **inputs))
        with seeded(derive_seed(seed, "task", "checks"), device):
            self._refuse_idle_keys(bench)
            check_texts_fit(bench.inspected_model(), data)
            check_fit(task, bench.inspected_model(), data.test, self.task.is_own)
            check_values(data, task, bench.inspected_model)
            if model["probe"]:
                check_sound(bench.inspected_model(), task, data)
        if bench.start is not None and bench.start.warning is not None:
            warn(bench.start.warning)
        bench = self._with_masks(bench)
        if self.distill.teacher is not None:
            teacher = Teacher(self.distill, self.ancestors.get("distill.teacher"))
            if isinstance(teacher.run, ExportedRun):  # Its weights run in this run's model.
                self._check_architecture(teacher.run)
            bench = teacher.teaching(bench, self.config, self.whole_data)
        bench = replace(bench, task=self.task.penalised(bench.task))
        if bench.task is not task:
            check_fit(bench.task, bench.inspected_model(), data.test, is_own_task=False)
        return bench

    def dtype(self, data: Dataset) -> str:
        """That of the weights, with `auto` settled."""
        if self.architecture.func is not models.hf:
            return "float32"
        asked = self.config["model"]["dtype"] or "auto"
        if asked == "auto":
            asked = dtype_option(self.config["model"]["options"]) or asked
            self.dtype_choice.check(asked)
        # A task of the user's gives the model its inputs itself, which are float32 if not tokens.
        if asked == "auto" and self.task.is_own and data.test.input_kind not in _TEXT:
            return "float32"
        return self.dtype_choice.settled(asked, lambda: self._stored_dtype)

    @cached_property
    def _stored_dtype(self) -> str:
        model = self.config["model"]
        source = self.ancestors.get("start.run") or self.ancestors.get("model.weights")
        if source is not None and self.start.take != "masks":
            return str(source.config()["model"].get("dtype"))
        if source is not None or model["weights"] is not None or not model["pretrained"]:
            return "float32"
        return str(hf_source.checkpoint_dtype(model["name"])).removeprefix("torch.")

    def _with_backend(self, bench: Workbench) -> Workbench:
        """The CPU kernels need float32, and their indices are a large model's size again."""
        # By now the user's modules are imported, and have registered any backends of their own.
        check_backend(backend := self.recipe.settings.backend)
        is_from_hub = self.architecture.func in models.FROM_ELSEWHERE
        is_half_on_cpu = self.dtype(bench.data) in HALF and bench.device.type == "cpu"
        if is_half_on_cpu and backend == SPARSE:
            raise UsageError("On the CPU, train.backend=sparse needs model.dtype=float32.")
        if backend == AUTO and is_from_hub and bench.timeline.total_steps == 0:
            return bench.with_settings(backend=MASKED)
        return bench

    def _refuse_idle_keys(self, bench: Workbench) -> None:
        """Refuse those that only the task or the model shows to be idle."""
        train = self.config["train"]
        typed = [name for name in train if f"train.{name}" in self.typed and train[name]]
        softening = [name for name in typed if name in ("label_smoothing", "mixup", "cutmix")]
        if softening and not isinstance(bench.task, Classification):
            raise UsageError(f"train.{softening[0]} does nothing outside task=classification.")
        if "bn_batches" in typed and not any(
            hasattr(module, "running_mean") for module in bench.inspected_model().modules()
        ):
            raise UsageError("train.bn_batches does nothing in a model without BatchNorm.")

    def _preprocessing(self, data: Dataset) -> Preprocessing | None:
        """The preprocessing that the starting weights expect or, failing that, the teacher."""
        model, choice = self.config["model"], self.config["preprocessing"]
        if choice == "data":
            return None
        source = self.ancestors.get("start.run") or self.ancestors.get("model.weights")
        if source is not None and self.start.take != "masks":
            return expected_inputs.saved_preprocessing(source.config())
        found = expected_inputs.own_preprocessing(self.architecture.func, model, data)
        if found is None and (teacher := self.ancestors.get("distill.teacher")):
            return expected_inputs.saved_preprocessing(teacher.config())
        if found is None and self.distill.teacher is not None:
            as_teacher = {**model, "weights": self.distill.teacher}
            found = expected_inputs.own_preprocessing(self.architecture.func, as_teacher, data)
        if found is None and choice == "weights":
            raise UsageError("preprocessing=weights, but these weights bring none.")
        return found

    def _in_classifiers_classes(self, data: Dataset) -> Dataset:
        model = self.config["model"]
        if model["new_classifier"] or self.start.take == "masks":
            return data
        trains = timeline_of(data.train, self.recipe.settings).total_steps != 0
        if source := self.ancestors.get("start.run") or self.ancestors.get("model.weights"):
            return in_classes_of_run(data, source.class_names(), trains)
        if trains or data.task != "classification":
            return data
        known = self._pretrained_classes
        if known is None and model["match_classes"]:
            known = imagenet_classes_of_file(model["weights"], data)
        return in_classes_of_pretrained(data, self._weights_name, known)

    @property
    def _weights_name(self) -> str:
        return str(self.config["model"]["weights"] or self.config["model"].get("name"))

    @cached_property
    def _pretrained_classes(self) -> list[str] | None:
        """What the outputs stand for, if the starting weights are from no run and say so."""
        target, model = self.architecture.func, self.config["model"]
        if model["new_classifier"] or not model["match_classes"]:
            return None
        if model["weights"] is not None:
            return classes_of_weights(model["weights"], model)
        if not expected_inputs.is_pretrained(target, model):
            return None
        library = hf_models if target is models.hf else timm_models
        known: list[str] | None = library.classifier_classes(model["name"], model["options"])
        return known

    def _augmented(self, data: Dataset) -> Dataset:
        settings = self.recipe.settings
        if data.train is None or (settings.rand_augment is None and not settings.random_erasing):
            return data
        transform = StrongerAugmentation(settings.rand_augment, settings.random_erasing)
        return replace(data, train=data.train.transformed(transform))

    def _recipe(self) -> Recipe:
        is_from_hub = self.architecture.func in models.FROM_ELSEWHERE
        has_own_loss = self.task.is_own or self.task.penalty is not None
        is_foreign = has_own_loss or is_from_hub or not is_ours(self.config["model"]["_target_"])
        # A user's score or optimizer may draw from NumPy in any step, as a model may.
        in_steps = {name: self.config[name] for name in ("method", "optim")}
        may_draw = is_foreign or bool(needing_consent(in_steps))
        return replace(self.recipe, runs_foreign_code=may_draw, may_skip_layers=is_foreign)

    def _with_weights(self, bench: Workbench) -> Workbench:
        model = self.config["model"]
        source = self.ancestors.get("start.run") or self.ancestors.get("model.weights")
        if source is not None and self.start.take != "masks":
            self._check_architecture(source)
        if isinstance(source, RunFolder) and self.start.run is not None:
            return from_run(bench, source, self.start, model["new_classifier"])
        if model["weights"] is not None:
            return from_weights(bench, model, source, None if source else self._ordering(bench))
        if not expected_inputs.is_pretrained(self.architecture.func, model):
            return bench
        # `models.hf` orders the outputs as it loads them, since its config names them too.
        ordering = None if self.architecture.func is models.hf else self._ordering(bench)
        return pretrained.with_pretrained_weights(bench, model, ordering)

    def _ordering(self, bench: Workbench) -> Ordering | None:
        if (known := self._pretrained_classes) is None:
            return None
        name = self._weights_name
        return lambda weights, model: in_order_of_data(weights, model, name, known, bench.data)

    def _check_architecture(self, source: Ancestor) -> None:
        edited = edited_architecture(source.config(), self.config["model"])
        if edited and self.config["on_code_change"] == "stop":
            raise UsageError(
                f"{', '.join(edited)} changed since {source.path} was trained, so its weights may "
                "compute something else now. To use them anyway, add on_code_change=new."
            )

    def _with_masks(self, bench: Workbench) -> Workbench:
        wanted = self.fixed_masks
        if wanted is None and not bench.given_masks and self._keeps_zeros(bench):
            wanted = FixedMasks()
        if wanted is not None and not bench.given_masks:
            masks = wanted.masks_for(bench.inspected_model(), self.selection)
            return replace(bench, given_masks=masks)
        if wanted is not None and wanted.masks is not None:
            raise UsageError("start.run and method.masks both bring masks. Set start.take=weights.")
        if bench.given_masks and self.start.zeros == "fill" and "start.zeros" in self.typed:
            raise UsageError("start.run brings its masks. To leave them, set start.take=weights.")
        return bench

    def _keeps_zeros(self, bench: Workbench) -> bool:
        """Whether the zeros of starting weights that bring no masks become masks."""
        if self.start.zeros is not None:
            return self.start.zeros == "keep"
        if bench.given_weights is None or self.start.take != "trained":
            return False
        if not (share := share_of_pruned_weights(bench.inspected_model())):
            return False
        if not self.prunes and bench.timeline.total_steps == 0:
            return True  # The scores are the same either way, and the sparsity is then true.
        raise UsageError(
            f"{share:.2%} of the starting weights are zeros. To keep them "
            "pruned, set start.zeros=keep (or use method=fixed). To treat them as ordinary "
            "weights, which training fills in, set start.zeros=fill."
        )
