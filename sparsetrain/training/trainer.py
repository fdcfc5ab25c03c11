"""The one trainer. It runs from one step to another, and knows nothing of rounds or files."""

import math
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from sparsetrain import ranks
from sparsetrain.data.dataset import Dataset, Split
from sparsetrain.errors import UsageError, suggest
from sparsetrain.seeds import derive_seed
from sparsetrain.sparsity.inspection.flops import weight_uses
from sparsetrain.sparsity.inspection.layer_report import Report, build_report
from sparsetrain.sparsity.layers.names import named_tensors
from sparsetrain.sparsity.layers.targets import Globs
from sparsetrain.sparsity.masking.baking import bake
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.sparsifier import engine_of, sparsify
from sparsetrain.sparsity.stepping.state_names import load_named_state, named_state
from sparsetrain.torch_internals import (
    batch_norms,
)
from sparsetrain.training import batching
from sparsetrain.training.averaging import WeightAverage
from sparsetrain.training.evaluation import Evaluation, evaluate
from sparsetrain.training.hardware import choose_backend, seed_global_generators, uses_channels_last
from sparsetrain.training.learning_rates import RateSchedule
from sparsetrain.training.meters import EverActive, FlopsMeter, Window
from sparsetrain.training.optimizers import OptimizerRecipe
from sparsetrain.training.scoring import example_input, scoring_loss
from sparsetrain.training.settings import TrainSettings

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_LOSS_CHECK_INTERVAL = 100
_SMALLEST_LOSS_SCALE = 1e-4


class DivergedError(UsageError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"The loss became non-finite (NaN or inf) by step {step}, so training stopped. Try a "
            "lower optim.lr, a schedule.warmup or train.clip_norm."
        )


@dataclass(frozen=True)
class Recipe:
    settings: TrainSettings
    optimizer: OptimizerRecipe
    rates: RateSchedule


class Trainer:
    """Trains `model` under `method`.

    The rate, the data order, augmentation, dropout and random masks are functions of a seed and
    the step, so a checkpoint needs no generator state. Only applied steps count: a batch that
    overflows in fp16 is tried again at a lower loss scale.
    """

    def __init__(
        self,
        model: nn.Module,
        method: Method,
        data: Dataset,
        recipe: Recipe,
        device: torch.device,
        *,
        seed: int,
        start: int = 0,
        stop: int | None = None,
        include: Globs | None = None,
        exclude: Globs = (),
    ) -> None:
        self.settings = settings = recipe.settings
        self.data, self.device, self.start = data, device, start
        self.timeline = batching.timeline_of(data.train, settings)
        self.end = (self.timeline.total_steps or 0) if stop is None else stop
        self._seed = seed
        self.data_seed = seed if settings.data_seed is None else settings.data_seed
        self._channels_last = uses_channels_last(model, device, settings.channels_last)
        self.model = model.to(device).train()
        if self._channels_last:
            model.to(memory_format=torch.channels_last)
        example = example_input(data)
        self._uses = weight_uses(model, example)
        sizes = {name: tensor.numel() for name, tensor in named_tensors(model).items()}

        fused = device.type == "cuda" if settings.fused is None else settings.fused
        self.optimizer = recipe.optimizer.build(model, fused)
        self.scaler = GradScaler(device.type) if settings.precision == "fp16" else None
        self.sparsifier = sparsify(
            model,
            self.optimizer,
            method,
            total_steps=self.end - start,
            steps_per_epoch=self.timeline.steps_per_epoch,
            include=include,
            exclude=exclude,
            seed=seed,
            scaler=self.scaler,
            loss=scoring_loss(data, settings, seed),
            example=example,
            backend=choose_backend(device, settings),
        )
        self._engine = engine_of(self.sparsifier)
        self._lr, self._factor = recipe.optimizer.lr, recipe.rates(self.timeline)
        self._base_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._average_start = self.timeline.steps(settings.average_start, "train.average_start")
        self._average = None
        if settings.weight_average is not None:
            if self._average_start >= self.end:
                raise UsageError("train.average_start is not before the end of the run.")
            self._average = WeightAverage(model, settings.weight_average)
        if settings.bn_batches and (data.train is None or not batch_norms(model)):
            raise UsageError("train.bn_batches needs a training split and a model with BatchNorm.")
        if settings.validate_every is not None and data.validation is None:
            raise UsageError("train.validate_every needs a validation split. Set data.validation.")
        self.window = Window(device)
        self.flops = FlopsMeter(self._engine, self._uses, sizes)
        self.ever_active = EverActive(self._engine)
        self.class_accuracy: dict[str, list[float | None]] = {}
        """By split, from its latest evaluation."""
        self._parallel = self._data_parallel() if ranks.world_size() > 1 and self.end else None
        self.forward = self._compiled(model if self._parallel is None else self._parallel)

    @property
    def step(self) -> int:
        return self.start + self.sparsifier.step

    @property
    def rate(self) -> float:
        """The learning rate of the latest step."""
        return self._lr * self._factor(max(self.step - 1, 0))

    def steps(self) -> Iterator[int]:
        """Train to the end, pausing after every applied step."""
        if self.data.train is None:
            return
        source = batching.training_data(
            self.data.train, self.settings, self.data_seed, self.step, self.end
        )
        for data in source:
            self.take_step(data)
            if self.step % _LOSS_CHECK_INTERVAL == 0:
                self.check_loss()
            yield self.step

    def check_loss(self) -> None:
        if not math.isfinite(self.window.state_dict()["loss"]):
            raise DivergedError(self.step)

    def evaluate(self, only: Collection[str] = ("test", "validation")) -> dict[str, float]:
        """Scores on the test split and, if there is one, the validation split."""
        needs_copy = self._average is not None or self.settings.bn_batches
        model = self.result() if needs_copy else _with_buffers_of_main(self.model)
        splits = {"test": self.data.test, "validation": self.data.validation}
        scores: dict[str, float] = {}
        for name, split in splits.items():
            if split is not None and name in only:
                evaluation = self.evaluate_on(model, split)
                self.class_accuracy[name] = evaluation.class_accuracy
                scores |= {f"{name}_{key}": value for key, value in evaluation.scores.items()}
        if not all(map(math.isfinite, scores.values())):
            raise DivergedError(self.step)
        return scores

    def evaluate_on(self, model: nn.Module, split: Split) -> Evaluation:
        predict, size = partial(self._predict, model), self.settings.eval_batch_size
        model.eval()
        try:
            return evaluate(predict, split, self.data.classes, size, self.device)
        finally:
            model.train()

    def report(self) -> Report:
        """Counts and FLOPs from the present masks, quickly: connectivity is left out."""
        masks = {name: tensor.mask for name, tensor in self._engine.tensors.items()}
        return build_report(self.model, masks, self._engine.targets, self._uses, {})

    def result(self) -> nn.Module:
        """The stock model that `evaluate` scores: averaged, with fresh BatchNorm statistics."""
        plain = bake(self.model)
        if self._average is not None:
            self._average.write_to(plain, self.sparsifier.masks)
        self.settle_batch_norm(plain)
        return plain

    @torch.no_grad()
    def settle_batch_norm(self, plain: nn.Module) -> None:
        """Re-estimate a stock model's statistics if the settings ask, and take rank 0's."""
        if count := self.settings.bn_batches:
            assert self.data.train is not None
            for norm in batch_norms(plain.eval()):
                norm.train().reset_running_stats()
                norm.momentum = None  # A plain mean over the batches.
            seed = derive_seed(self.data_seed, "batch norm")
            for data in batching.training_data(self.data.train, self.settings, seed, 0, count):
                for inputs, _ in data.pieces:
                    self._predict(plain, inputs)
        _with_buffers_of_main(plain)

    def state_dict(self) -> dict[str, Any]:
        self.check_loss()
        return {
            "model": self.model.state_dict(),
            "optimizer": named_state(self.optimizer, named_tensors(self.model)),
            "flops": self.flops.total(),
            "ever_active": self.ever_active.masks,
            **{name: part.state_dict() for name, part in self._stateful().items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        load_named_state(self.optimizer, named_tensors(self.model), state["optimizer"])
        self.flops.restore(state["flops"])
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])
        self.ever_active.masks = state.get("ever_active")

    def _stateful(self) -> dict[str, Any]:
        parts = {
            "sparsifier": self.sparsifier,
            "window": self.window,
            "scaler": self.scaler,
            "average": self._average,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def take_step(self, data: batching.StepData) -> None:
        """Apply one step on `data`. In fp16 that can take several tries."""
        step, factor = self.step, self._factor(self.step)
        for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * factor
        flops = self.flops.count_next_step(data.examples)
        while self.step == step:
            seed_global_generators(derive_seed(self._seed, "step", step, ranks.rank()), self.device)
            summed_loss = self._backward(data)
            try:
                self._apply_gradients()
            except UsageError:  # A mask update cannot rank the weights of a diverged run.
                if not all(parameter.isfinite().all() for parameter in self.model.parameters()):
                    raise DivergedError(self.step) from None
                raise
        self.window.add(summed_loss, data.examples, self._engine)
        self.flops.add(flops)
        self.ever_active.update()
        if self._average is not None and self.step > self._average_start:
            self._average.update()

    def _backward(self, data: batching.StepData) -> Tensor:
        """Leave the gradient of the whole batch's mean loss. Returns this rank's summed loss."""
        self.optimizer.zero_grad()
        sums = []
        for index, (inputs, labels) in enumerate(data.pieces, 1):
            last = index == len(data.pieces)
            with nullcontext() if last or self._parallel is None else self._parallel.no_sync():
                loss = self._loss(inputs, labels)
                # DDP takes the mean over ranks, whose shares of the batch may differ.
                share = len(labels) * ranks.world_size() / data.examples
                weighted = loss if share == 1 else loss * share
                (weighted if self.scaler is None else self.scaler.scale(weighted)).backward()
            sums.append(loss.detach() * len(labels))
        return sums[0] if len(sums) == 1 else torch.stack(sums).sum()

    def _loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        alpha, smoothing = self.settings.mixup, self.settings.label_smoothing
        if not alpha:
            logits = self._predict(self.forward, inputs).float()
            return functional.cross_entropy(logits, labels, label_smoothing=smoothing)
        own = random.Random(derive_seed(self.data_seed, "mixup", self.step)).betavariate(
            alpha, alpha
        )
        logits = self._predict(self.forward, inputs.roll(1, 0).lerp(inputs, own)).float()
        first, second = (
            functional.cross_entropy(logits, each, label_smoothing=smoothing)
            for each in (labels, labels.roll(1, 0))
        )
        return own * first + (1 - own) * second

    def _apply_gradients(self) -> None:
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizer)
        if self.settings.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.clip_norm)
        if self.scaler is None:
            self.optimizer.step()
            return
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.sparsifier.step == 0:
            # Fused SGD leaves uninitialised momentum behind when it skips its first step.
            self.optimizer.state.clear()
        if self.scaler.get_scale() < _SMALLEST_LOSS_SCALE:
            raise DivergedError(self.step)

    def _predict(self, model: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        if self._channels_last:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        with self._autocast():
            return model(inputs)

    def _autocast(self) -> AbstractContextManager[Any]:
        dtype = _AUTOCAST.get(self.settings.precision)
        return nullcontext() if dtype is None else torch.autocast(self.device.type, dtype)

    def _data_parallel(self) -> DistributedDataParallel:
        # DDP regroups its buckets after the first step, which reorders sums over more than two
        # ranks and would make a resumed run differ. Looking for unused parameters stops that.
        exact = self.device.type == "cpu" or self.settings.deterministic
        return DistributedDataParallel(
            self.model,
            device_ids=[self.device] if self.device.type == "cuda" else None,
            find_unused_parameters=exact and ranks.world_size() > 2,
        )

    def _compiled(self, model: nn.Module) -> Callable[[Tensor], Tensor]:
        if not self.settings.compile:
            return model
        backend = "inductor" if self.settings.compile is True else self.settings.compile
        if backend not in (known := torch.compiler.list_backends(exclude_tags=())):
            raise UsageError(f"train.compile has no backend {backend!r}. {suggest(backend, known)}")
        # Earlier stages' models would use up the recompile limit and leave this one uncompiled.
        torch.compiler.reset()
        return torch.compile(model, backend=backend, dynamic=False)


def _with_buffers_of_main(model: nn.Module) -> nn.Module:
    """Each rank has its own BatchNorm statistics, and rank 0's are the ones that are saved."""
    if ranks.world_size() > 1:
        buffers = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
        for buffer, value in zip(buffers, ranks.tensors_from_main(buffers), strict=True):
            buffer.copy_(value)
    return model
