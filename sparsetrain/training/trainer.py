"""The one trainer. It runs from one step to another, and knows nothing of rounds or files."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from sparsetrain.base import ranks
from sparsetrain.base.seeds import derive_seed
from sparsetrain.base.torch_internals.modules import batch_norms
from sparsetrain.data.dataset import Dataset, Split
from sparsetrain.errors import UsageError, refuse_in_new_runs
from sparsetrain.models.weights import load_weights
from sparsetrain.sparsity.backends.registry import AUTO, MASKED
from sparsetrain.sparsity.calibration.streaming import streamed
from sparsetrain.sparsity.inspection.flops import weight_uses
from sparsetrain.sparsity.inspection.layer_report import Report, build_report
from sparsetrain.sparsity.layers.names import Masks, named_tensors
from sparsetrain.sparsity.layers.targets import Globs
from sparsetrain.sparsity.masking.baking import bake, stock_view
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.sparsifier import engine_of, sparsify
from sparsetrain.tasks.protocol import Task
from sparsetrain.training import batching, wrapping
from sparsetrain.training.any_optimizer import AnyOptimizer
from sparsetrain.training.averaging import WeightAverage
from sparsetrain.training.callback_list import CallbackList, MakeCallback
from sparsetrain.training.evaluation import Evaluation, evaluate
from sparsetrain.training.hardware import (
    kernels_obstacle,
    seed_global_generators,
    uses_channels_last,
)
from sparsetrain.training.learning_rates import RateSchedule
from sparsetrain.training.meters import EverActive, FlopsMeter, LossMeter
from sparsetrain.training.objective import Objective
from sparsetrain.training.optimizers import OptimizerRecipe
from sparsetrain.training.placement import streams_blocks
from sparsetrain.training.replaying import StepParts
from sparsetrain.training.scoring import Scoring
from sparsetrain.training.settings import TrainSettings
from sparsetrain.training.stepper import Course, Meters, Stepper
from sparsetrain.training.stepper import DivergedError as DivergedError
from sparsetrain.training.updater import Updater

_LOSS_CHECK_INTERVAL = 100


@dataclass(frozen=True)
class Recipe:
    """How to train: the settings, the optimizer, the learning-rate schedule and the callbacks."""

    settings: TrainSettings
    optimizer: OptimizerRecipe | AnyOptimizer
    rates: RateSchedule
    callbacks: Sequence[MakeCallback] = ()
    runs_foreign_code: bool = False
    """Whether a step runs code that is not ours, which may draw from NumPy."""
    may_skip_layers: bool = False
    """Whether the model or loss is not ours, and so may leave layers unused."""
    is_rehearsal: bool = False
    """Whether the trainer is made only to check the setup, so that calibration is cut short."""


class Trainer:
    """Trains `model` for `task` under `method`, from step `start` to step `stop` of a run.

    The learning rate, the data order, augmentation, dropout and random masks are functions of a
    seed and the step, so a checkpoint needs no generator state. Only applied steps count: a batch
    that overflows in fp16 is tried again at a lower loss scale.
    """

    def __init__(
        self,
        model: nn.Module,
        method: Method,
        data: Dataset,
        recipe: Recipe,
        device: torch.device,
        *,
        task: Task,
        seed: int,
        start: int = 0,
        stop: int | None = None,
        include: Globs | None = None,
        exclude: Globs = (),
    ) -> None:
        self.settings = settings = recipe.settings
        self.data, self.task, self.device, self.start = data, task, device, start
        self.timeline = batching.timeline_of(data.train, settings)
        self.end = (self.timeline.total_steps or 0) if stop is None else stop
        self._seed, self._is_foreign = seed, recipe.runs_foreign_code
        self.data_seed = seed if settings.data_seed is None else settings.data_seed
        channels_last = uses_channels_last(model, device, settings.channels_last)
        self.streams = streams_blocks(model, device, settings, takes_steps=self.end > start)
        """Whether the model stays on the CPU, and goes to the device one block at a time."""
        self.model = (model if self.streams else model.to(device)).train()
        if channels_last:
            model.to(memory_format=torch.channels_last)
        self._uses = weight_uses(model, task.example())
        sizes = {name: tensor.numel() for name, tensor in named_tensors(model).items()}

        self._updater = Updater(model, recipe.optimizer, settings, device)
        self.optimizer, self.scaler = self._updater.optimizers[0], self._updater.scaler
        self.scoring = Scoring(data, task, settings, seed, device if self.streams else None)
        self.is_calibrated = method.needs_calibration
        declined = self._why_no_kernels(method)
        self.sparsifier = sparsify(
            model,
            self._updater.optimizers,
            method,
            total_steps=self.end - start,
            steps_per_epoch=self.timeline.steps_per_epoch,
            include=include,
            exclude=exclude,
            seed=seed,
            scaler=self.scaler,
            backend=MASKED if declined else settings.backend,
            **self.scoring.options_for(method, is_rehearsal=recipe.is_rehearsal),
        )
        self._engine = engine_of(self.sparsifier)
        if declined:
            for tensor in self._engine.targets.values():
                tensor.parametrization.declined = declined
        self._updater.note_parameters()
        groups = [group for built in self._updater.optimizers for group in built.param_groups]
        has_decay = any(group.get("weight_decay") for group in groups)
        if method.rule.needs_weight_decay and self.end > start and not has_decay:
            refuse_in_new_runs(
                "Top-KAST explores through weight decay, and this optimizer has none. Set "
                "optim.weight_decay, such as 1e-4, or method.explore=false."
            )
        self._factor = recipe.rates(self.timeline)
        average_start = self.timeline.steps(settings.average_start, "train.average_start")
        self._average = None
        if settings.weight_average is not None:
            if average_start >= self.end:
                raise UsageError("train.average_start is not before the end of the run.")
            self._average = WeightAverage(model, settings.weight_average)
        if settings.bn_batches and (data.train is None or not batch_norms(model)):
            raise UsageError("train.bn_batches needs a training split and a model with BatchNorm.")
        if settings.validate_every is not None and data.validation is None:
            raise UsageError("train.validate_every needs a validation split. Set data.validation.")
        self.window = LossMeter(device)
        extra_flops = getattr(task, "extra_flops", 0)
        self.flops = FlopsMeter(self._engine, self._uses, sizes, extra_flops, device)
        self.ever_active = EverActive(self._engine, takes_steps=self.end > start)
        self.callbacks = CallbackList(recipe.callbacks, model, data, self._engine, seed)
        self.details: dict[str, list[Any]] = {}
        """The latest test scores that are lists, such as the accuracy of each class."""
        self._objective = Objective(model, task, device, settings.precision, channels_last)
        parts = StepParts(
            model, task, data.train, method, self._engine, self._updater, self.callbacks
        )
        self._stepper = Stepper(
            parts,
            Meters(self.window, self.flops, self.ever_active, self._average),
            Course(
                start, self.end, self._factor, average_start, self.data_seed, self._seed_generators
            ),
            self._objective,
            settings,
            device,
            may_skip_layers=recipe.may_skip_layers,
            may_replay=not recipe.is_rehearsal,
        )
        self.forward, self.replay_note = self._stepper.forward, self._stepper.replay_note

    def _why_no_kernels(self, method: Method) -> str | None:
        """Say why `auto` should offer no layer to the device's kernels, and so not load them."""
        if self.settings.backend != AUTO:
            return None
        if self.streams and self.device.type != "cpu":
            return "the model is streamed to the device one block at a time"
        dtypes = (parameter.dtype for parameter in self.model.parameters() if parameter.dim() > 1)
        return kernels_obstacle(self.device, self.settings, method, next(dtypes, torch.float32))

    @property
    def replayed_steps(self) -> int:
        """How many of this trainer's steps a graph has taken."""
        return 0 if self._stepper.replayer is None else self._stepper.replayer.replayed_steps

    @property
    def passes(self) -> int:
        """The forward and backward passes of the latest step. SAM and LBFGS take several."""
        return self._stepper.passes

    @property
    def step(self) -> int:
        return self.start + self.sparsifier.step

    @property
    def rate(self) -> float:
        """The learning rate of the latest step."""
        return self._updater.lr * self._factor(max(self.step - 1, 0))

    def steps(self) -> Iterator[int]:
        """Train to the end, pausing after every applied step."""
        if self.data.train is None:
            return
        source = batching.training_data(
            self.data.train, self.settings, self.data_seed, self.step, self.end, as_plans=True
        )
        try:
            for data in source:
                self.take_step(data)
                if self.step % _LOSS_CHECK_INTERVAL == 0:
                    self.check_loss()
                yield self.step
        finally:  # Freed at some later time, it would spoil the next graph on this stream.
            self._stepper.drop_graph()

    def is_vouched_for(self) -> bool:
        """Whether all steps so far are known to be right. If not, the next one finds out."""
        return self._stepper.replayer is None or self._stepper.replayer.is_vouched_for()

    def check_loss(self) -> None:
        if not self.window.is_finite():
            raise DivergedError(self.step)

    def evaluate(self, only: Collection[str] = ("test", "validation")) -> dict[str, float]:
        """Scores on the test split and, if there is one, the validation split."""
        if self._stepper.replayer is not None:
            self._stepper.replayer.note_disturbance()
        needs_copy = self._average or self.settings.bn_batches or self._updater.has_own_weights
        model = self.scored_model() if needs_copy else wrapping.with_buffers_of_main(self.model)
        scores: dict[str, float] = {}
        for name, split in (("test", self.data.test), ("validation", self.data.validation)):
            if split is not None and name in only:
                evaluation = self.evaluate_on(model, split)
                scores |= {f"{name}_{key}": value for key, value in evaluation.scores.items()}
                if name == "test":
                    self.details = {f"test_{k}": value for k, value in evaluation.details.items()}
        if "test" in only:
            with self.on_device(model):
                self.callbacks.see_scores(self.step, model.eval(), scores)
            model.train()
        return scores

    def evaluate_on(self, model: nn.Module, split: Split, may_diverge: bool = False) -> Evaluation:
        self._seed_generators("evaluation")
        sums = partial(self._objective.sums, model.eval())
        try:
            with self.on_device(model):
                evaluation = evaluate(self.task, sums, split, self.settings.eval_batch_size)
        finally:
            model.train()
        if evaluation.has_diverged and not may_diverge:
            raise DivergedError(self.step)
        return evaluation

    def on_device(self, model: nn.Module) -> AbstractContextManager[None]:
        """A block in which this form of the model runs on the trainer's device, to be scored."""
        return streamed(model, self.device) if self.streams else nullcontext()

    def report(self) -> Report:
        """Count weights and FLOPs under the present masks. Connectivity is left out, for speed."""
        masks = {name: tensor.mask for name, tensor in self._engine.tensors.items()}
        report = build_report(self.model, masks, self._engine.targets, self._uses, {})
        return self._engine.mask_set.with_groups(report)

    @property
    def masks(self) -> Masks:
        """The masks themselves, which must not be written to. The sparsifier gives copies."""
        now = self._engine.mask_set.present_names()
        return {now.get(name, name): tensor.mask for name, tensor in self._engine.tensors.items()}

    def scored_model(self) -> nn.Module:
        """As `result`, but on the memory of the model's own matrices wherever they are the same."""
        if self._average is not None or self._updater.has_own_weights:
            return self.result()
        self.settle_batch_norm(plain := stock_view(self.model))
        return plain

    def result(self) -> nn.Module:
        """Return a baked copy of the model as it is scored.

        If the settings ask, it has the averaged weights and fresh BatchNorm statistics.
        """
        with self._updater.weights_to_evaluate():
            plain = bake(self.model)
        if self._average is not None:
            self._average.write_to(plain, self.masks)
        self.settle_batch_norm(plain)
        return plain

    @torch.no_grad()
    def settle_batch_norm(self, plain: nn.Module) -> None:
        """Re-estimate a stock model's statistics if the settings ask, then copy rank 0's to all."""
        if count := self.settings.bn_batches:
            assert self.data.train is not None
            for norm in batch_norms(plain.eval()):
                norm.train().reset_running_stats()
                norm.momentum = None  # A plain mean over the batches.
            seed, evaluator = derive_seed(self.data_seed, "batch norm"), self.task.evaluator()
            for data in batching.training_data(self.data.train, self.settings, seed, 0, count):
                for batch in data.pieces:
                    self._objective.sums(plain, evaluator, batch)
        wrapping.with_buffers_of_main(plain)

    def state_dict(self) -> dict[str, Any]:
        self.check_loss()
        return {
            "model": self.model.state_dict(),
            "flops": self.flops.total(),
            "ever_active": self.ever_active.masks,
            **{name: part.state_dict() for name, part in self._stateful().items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stepper.drop_graph()
        load_weights(self.model, state["model"])
        self.flops.restore(state["flops"])
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])
        self.ever_active.restore(state["ever_active"])

    def _stateful(self) -> dict[str, Any]:
        parts = {
            "optimizer": self._updater,
            "sparsifier": self.sparsifier,
            "window": self.window,
            "scaler": self.scaler,
            "average": self._average,
            "callbacks": self.callbacks or None,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def take_step(self, data: batching.StepData) -> None:
        self._stepper.take(data)

    def _seed_generators(self, *stream: object) -> None:
        seed = derive_seed(self._seed, *stream, ranks.rank())
        seed_global_generators(seed, self.device, every_library=self._is_foreign)
