"""From a config's bound sections and its data to a workbench."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparsetrain import models
from sparsetrain.base.preprocessing import Preprocessing
from sparsetrain.base.seeds import seeded
from sparsetrain.data.dataset import Dataset
from sparsetrain.data.holding_out import holding_out_by
from sparsetrain.data.images.transforms import stronger_augmentation
from sparsetrain.data.torch_datasets import as_dataset
from sparsetrain.errors import UsageError
from sparsetrain.experiments.workbench import MaskSelection, Workbench, model_inputs
from sparsetrain.job import pretrained
from sparsetrain.job.architectures import fitted_to
from sparsetrain.job.fit_check import check_fit
from sparsetrain.job.fixed_masks import FixedMasks, warn_of_zeros
from sparsetrain.job.start_settings import StartSettings
from sparsetrain.job.starting_point import from_run, from_weights, run_with_seed
from sparsetrain.job.task_choice import TaskChoice, softening_in
from sparsetrain.job.teachers import Teacher
from sparsetrain.records.identity import is_ours
from sparsetrain.tasks.classification import Classification, Softening
from sparsetrain.training.trainer import Recipe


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
    teacher: Teacher | None

    def whole_data(self) -> Dataset:
        """Load the data with nothing held out. A loader's random draws are always the same."""
        with seeded(0), holding_out_by(self.config["data"]["hold_out_by"]):
            return as_dataset(self.data_source())

    def workbench(self, data: Dataset, device: torch.device) -> Workbench:
        target, model = self.architecture.func, self.config["model"]
        inputs, note = pretrained.config_checksum(target, model), None
        if (preprocessing := self._preprocessing(data)) is not None:
            data, recorded, note = pretrained.preprocessed(data, preprocessing, self.data_source)
            inputs |= recorded
        data = self._augmented(data)
        architecture = fitted_to(self.architecture, model_inputs(data) | inputs, data.class_names)
        task = self.task.made_for(data, self.recipe.settings)
        if (
            not isinstance(task, Classification)
            and softening_in(self.recipe.settings) != Softening()
        ):
            warnings.warn(
                "train.label_smoothing, mixup and cutmix do nothing outside task=classification.",
                stacklevel=1,
            )
        seed = self.config["seed"]
        bench = Workbench(data, task, architecture, self._recipe(), self.selection, device, seed)
        check_fit(task, bench.drawn_model(), data.test, self.task.is_own)
        bench = self._with_masks(self._with_weights(bench.noting(note, **inputs)))
        if self.teacher is not None:
            bench = self.teacher.teaching(bench, self.config, self.whole_data)
        bench = replace(bench, task=self.task.penalised(bench.task))
        if bench.task is not task:
            check_fit(bench.task, bench.drawn_model(), data.test, is_own_task=False)
        return bench

    def _preprocessing(self, data: Dataset) -> Preprocessing | None:
        """The preprocessing that the starting weights expect or, failing that, the teacher."""
        model, choice = self.config["model"], self.config["preprocessing"]
        if choice == "data":
            return None
        if self.start.run is not None and self.start.take != "masks":
            path = Path(self.start.run).expanduser()
            source = run_with_seed(path, self.config["seed"], "start.run")
            return pretrained.saved_preprocessing(source.config())
        found = pretrained.own_preprocessing(
            self.architecture.func, model, data, choice == "weights"
        )
        if found is None and self.teacher is not None and self.teacher.run is not None:
            return pretrained.saved_preprocessing(self.teacher.run.config())
        if found is None and choice == "weights":
            raise UsageError("preprocessing=weights, but these weights bring none.")
        return found

    def _augmented(self, data: Dataset) -> Dataset:
        settings = self.recipe.settings
        if data.train is None or (settings.rand_augment is None and not settings.random_erasing):
            return data
        channels = data.train.input_shape[0] if data.train.input_kind == "images" else 3
        transform = stronger_augmentation(settings.rand_augment, settings.random_erasing, channels)
        return replace(data, train=data.train.transformed(transform))

    def _recipe(self) -> Recipe:
        is_from_hub = self.architecture.func in models.FROM_ELSEWHERE
        has_own_loss = self.task.is_own or self.task.penalty is not None
        is_foreign = has_own_loss or is_from_hub or not is_ours(self.config["model"]["_target_"])
        return replace(self.recipe, runs_foreign_code=is_foreign)

    def _with_weights(self, bench: Workbench) -> Workbench:
        model = self.config["model"]
        if self.start.run is not None:
            return from_run(bench, self.start, model["new_classifier"])
        if model["weights"] is not None:
            return from_weights(bench, model)
        if pretrained.is_pretrained(self.architecture.func, model):
            return pretrained.with_pretrained_weights(bench, model)
        return bench

    def _with_masks(self, bench: Workbench) -> Workbench:
        if self.fixed_masks is None:
            # A run's zeros come with their masks, unless the user has asked to leave those behind.
            if not bench.given_masks and self.start.take == "trained":
                warn_of_zeros(bench.initial_model())
        elif not bench.given_masks:
            masks = self.fixed_masks.masks_for(bench.initial_model(), self.selection)
            return replace(bench, given_masks=masks)
        elif self.fixed_masks.masks is not None:
            raise UsageError("start.run and method.masks both bring masks. Set start.take=weights.")
        return bench
