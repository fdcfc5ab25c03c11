"""The one trainer. It runs from one step to another, and knows nothing of rounds or files."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsetrain.base import graphs, ranks
from sparsetrain.base.planned_numbers import PlannedNumbers
from sparsetrain.base.seeds import derive_seed
from sparsetrain.base.torch_internals import batch_norms
from sparsetrain.data.dataset import Batch, Dataset, Split
from sparsetrain.errors import UsageError, refuse_in_new_runs, warn
from sparsetrain.models.weights import load_weights
from sparsetrain.sparsity.inspection.flops import weight_uses
from sparsetrain.sparsity.inspection.layer_report import Report, build_report
from sparsetrain.sparsity.layers.names import named_tensors
from sparsetrain.sparsity.layers.targets import Globs
from sparsetrain.sparsity.masking.baking import bake
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.replay.replayer import Replayer
from sparsetrain.sparsity.replay.watching import python_values
from sparsetrain.sparsity.sparsifier import engine_of, sparsify
from sparsetrain.tasks.classification import Classification
from sparsetrain.tasks.protocol import Task
from sparsetrain.training import batching, compiling, wrapping
from sparsetrain.training.any_optimizer import AnyOptimizer
from sparsetrain.training.averaging import WeightAverage
from sparsetrain.training.callback_list import CallbackList, MakeCallback
from sparsetrain.training.evaluation import Evaluation, evaluate
from sparsetrain.training.hardware import choose_backend, seed_global_generators, uses_channels_last
from sparsetrain.training.learning_rates import RateSchedule
from sparsetrain.training.meters import EverActive, FlopsMeter, LossMeter
from sparsetrain.training.objective import Objective
from sparsetrain.training.optimizers import OptimizerRecipe
from sparsetrain.training.replaying import StepParts, note_of
from sparsetrain.training.scoring import Scoring
from sparsetrain.training.settings import TrainSettings
from sparsetrain.training.updater import Updater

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
    """How to train: the settings, the optimizer, the learning-rate schedule and the callbacks."""

    settings: TrainSettings
    optimizer: OptimizerRecipe | AnyOptimizer
    rates: RateSchedule
    callbacks: Sequence[MakeCallback] = ()
    runs_foreign_code: bool = False
    """Whether the model or loss is not ours, and so may draw from NumPy or leave layers unused."""
    is_rehearsal: bool = False
    """Whether the trainer is made only to check the setup, so that calibration is cut short."""


class _StepForm(NamedTuple):
    """What the host has decided of a step. Steps of one form can share a graph."""

    examples: int
    are_plans: bool
    moves_masks: bool
    averages: bool


Number = int | Tensor
#: The batches or their plans; the step's numbers, if the device takes them as a tensor; and the
#: count that the loss is divided by, if the batches are ready and were counted.
_StepInputs = tuple[list[Any], Tensor | None, Number | None]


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
        self.model = model.to(device).train()
        if channels_last:
            model.to(memory_format=torch.channels_last)
        self._uses = weight_uses(model, task.example())
        sizes = {name: tensor.numel() for name, tensor in named_tensors(model).items()}

        self._updater = Updater(model, recipe.optimizer, settings, device)
        self.optimizer, self.scaler = self._updater.optimizers[0], self._updater.scaler
        self.scoring = Scoring(data, task, settings, seed)
        self.is_calibrated = method.needs_calibration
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
            backend=choose_backend(device, settings),
            **self.scoring.options_for(method, is_rehearsal=recipe.is_rehearsal),
        )
        self._engine = engine_of(self.sparsifier)
        self._updater.note_parameters()
        groups = [group for built in self._updater.optimizers for group in built.param_groups]
        has_decay = any(group.get("weight_decay") for group in groups)
        if method.rule.needs_weight_decay and self.end > start and not has_decay:
            refuse_in_new_runs(
                "Top-KAST explores through weight decay, and this optimizer has none. Set "
                "optim.weight_decay, such as 1e-4, or method.explore=false."
            )
        self._factor = recipe.rates(self.timeline)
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
        self.window = LossMeter(device)
        extra_flops = getattr(task, "extra_flops", 0)
        self.flops = FlopsMeter(self._engine, self._uses, sizes, extra_flops, device)
        self.ever_active = EverActive(self._engine)
        self.callbacks = CallbackList(recipe.callbacks, model, data, self._engine)
        augmented = getattr(task, "augmented", None)
        is_mixing = getattr(augmented, "__func__", None) is Classification.augmented
        #: The task whose mixing is part of the device's work. Any other `augmented` runs before.
        self._classifier: Classification | None = augmented.__self__ if is_mixing else None
        self._own_augmented = None if is_mixing else augmented
        self.passes = 0
        """The forward and backward passes of the latest step. SAM and LBFGS take several."""
        self.details: dict[str, list[Any]] = {}
        """The latest test scores that are lists, such as the accuracy of each class."""
        self._objective = Objective(model, task, device, settings.precision, channels_last)
        self._parallel = None
        if ranks.world_size() > 1 and self.end:
            self._parallel = wrapping.data_parallel(
                self._objective, device, settings, self._is_foreign
            )
        self.replay_note: str | None = None
        """On a device with graphs, a line that says whether steps are replayed, or why not."""
        self._replayer: Replayer | None = None
        self._changeable: list[object] = []
        if settings.replay and self.end > start and not recipe.is_rehearsal:
            self._set_up_replay(method)
        # Eager steps read these tensors too, so that they give the same bits as replayed ones.
        self._numbers = None
        is_alone = ranks.world_size() == 1
        if graphs.has_graphs(device) and is_alone and self._updater.replay_obstacle() is None:
            self._numbers = PlannedNumbers(self._numbers_of, self.end)
        self.forward = compiling.compiled(
            model, self._engine.mask_set, settings, is_replayed=self._replayer is not None
        )

    def _set_up_replay(self, method: Method) -> None:
        assert self.data.train is not None
        parts = StepParts(
            self.model,
            self.task,
            self.data.train,
            method,
            self._engine,
            self._updater,
            self.callbacks,
        )
        if (obstacle := parts.obstacle(self.device)) is not None:
            note = note_of(obstacle, is_required=self.settings.replay is True)
            self.replay_note = note if graphs.has_graphs(self.device) else None
            return
        self.replay_note = "Ordinary steps are replayed as one CUDA graph."
        is_foreign = any(parts.foreign())
        self._changeable = parts.changeable() if is_foreign else []
        self._replayer = Replayer(
            self.model,
            self._updater.optimizers,
            [self._engine],
            self.device,
            more_state=self._sums,
            on_obstacle=lambda found: warn(note_of(found, self.settings.replay is True)),
            is_foreign=is_foreign,
        )

    @property
    def replayed_steps(self) -> int:
        """How many of this trainer's steps a graph has taken."""
        return 0 if self._replayer is None else self._replayer.replayed_steps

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
        for data in source:
            self.take_step(data)
            if self.step % _LOSS_CHECK_INTERVAL == 0:
                self.check_loss()
            yield self.step
        self._drop_graph()

    def check_loss(self) -> None:
        if not self.window.is_finite():
            raise DivergedError(self.step)

    def evaluate(self, only: Collection[str] = ("test", "validation")) -> dict[str, float]:
        """Scores on the test split and, if there is one, the validation split."""
        if self._replayer is not None:
            self._replayer.note_disturbance()
        needs_copy = self._average or self.settings.bn_batches or self._updater.has_own_weights
        model = self.result() if needs_copy else wrapping.with_buffers_of_main(self.model)
        scores: dict[str, float] = {}
        for name, split in (("test", self.data.test), ("validation", self.data.validation)):
            if split is not None and name in only:
                evaluation = self.evaluate_on(model, split)
                scores |= {f"{name}_{key}": value for key, value in evaluation.scores.items()}
                if name == "test":
                    self.details = {f"test_{k}": value for k, value in evaluation.details.items()}
        if "test" in only:
            self.callbacks.see_scores(self.step, model.eval(), scores)
            model.train()
        return scores

    def evaluate_on(self, model: nn.Module, split: Split, may_diverge: bool = False) -> Evaluation:
        self._seed_generators("evaluation")
        sums = partial(self._objective.sums, model.eval())
        try:
            evaluation = evaluate(self.task, sums, split, self.settings.eval_batch_size)
        finally:
            model.train()
        if evaluation.has_diverged and not may_diverge:
            raise DivergedError(self.step)
        return evaluation

    def report(self) -> Report:
        """Count weights and FLOPs under the present masks. Connectivity is left out, for speed."""
        masks = {name: tensor.mask for name, tensor in self._engine.tensors.items()}
        return build_report(self.model, masks, self._engine.targets, self._uses, {})

    def result(self) -> nn.Module:
        """Return a baked copy of the model as it is scored.

        If the settings ask, it has the averaged weights and fresh BatchNorm statistics.
        """
        with self._updater.weights_to_evaluate():
            plain = bake(self.model)
        if self._average is not None:
            self._average.write_to(plain, self.sparsifier.masks)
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
        self._drop_graph()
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
        """Apply one step on `data`: plan it, have the device do its work, and count it."""
        step, pieces, count = self.step, data.pieces, None
        # A batch that is ready is counted now, since that waits for the device if it is padded.
        if self._own_augmented is not None or not isinstance(pieces[0], Tensor):
            pieces, count = self._counted_batches(pieces, data.are_plans)
        if self._own_augmented is not None:
            self._seed_generators("augmentation", step)
            pieces = [self._own_augmented(batch, self.data_seed, step) for batch in pieces]
        self._updater.set_rates(self._updater.rates(self._factor(step)))
        numbers = None if self._numbers is None else self._numbers.at(step, self.device)
        # Such a step also prices itself and notes its masks, so that a graph can hold all of it.
        moves_masks = self._replayer is not None and self._engine.scheduling.next_step_moves_masks()
        if not moves_masks:
            self.flops.note_next_step()
        averages = self._average is not None and step >= self._average_start
        form = _StepForm(data.examples, data.are_plans, moves_masks, averages)
        divisor: Number | None = None if count is None else max(count, 1)
        if count is not None and numbers is not None:
            divisor = numbers.new_full((), max(count, 1))
        self._seed_generators("step", step)
        try:
            counted = self._run_step(form, (pieces, numbers, divisor))
        except UsageError:  # A mask update cannot rank the weights of a diverged run.
            if not all(parameter.isfinite().all() for parameter in self.model.parameters()):
                raise DivergedError(self.step) from None
            raise
        self.window.count_step(counted if count is None else count, self._engine)
        if moves_masks:
            self.ever_active.note_included()
        else:
            self.flops.add(data.examples * self.passes)
            self.ever_active.update()
        if self._average is not None and averages:
            self._average.count()
        self.callbacks.see_masks(self.step)

    def _run_step(self, form: _StepForm, inputs: _StepInputs) -> int:
        work = partial(self._work, form)
        if self._replayer is None:
            return work(inputs)
        begins_average = form.averages and self._average is not None and not self._average.has_begun
        is_eager = begins_average or self.callbacks.need_step(self.step + 1)
        kind = None if is_eager else (form, python_values(self._changeable))
        # The last step may be a short batch, so the one before it is checked too.
        count: int = self._replayer.step(work, inputs, kind, wants_check=self.end - self.step <= 2)
        return count

    def _work(self, form: _StepForm, inputs: _StepInputs) -> int:
        """Do the device's part of a step, and return the batches' count if they had none.

        A graph may stand in for this, so what varies must come from `inputs`, and nothing may be
        left on the host. In fp16 a step can take several tries.
        """
        step, (batches, numbers, divisor), count = self.step, inputs, 0
        if divisor is None:
            batches, count = self._counted_batches(batches, form.are_plans)
            divisor = max(count, 1)
        groups = len(self._updater.rates(1))
        if (classifier := self._classifier) is not None:
            draws = (
                classifier.mixing(self.data_seed, step)
                if numbers is None
                else numbers[groups + 1 :]
            )
            batches = [classifier.mixed(batch, draws) for batch in batches]
        cost = self.flops.cost_per_example() if form.moves_masks else 0
        backward = partial(self._backward, batches, divisor)

        def recompute() -> Tensor:
            self._seed_generators("step", step)
            return ranks.summed([backward()])[0] / divisor

        self.passes = 1
        with nullcontext() if numbers is None else self._updater.rates_from(numbers[:groups]):
            while self.step == step:
                summed_loss = backward()
                self._updater.unscale()
                self.callbacks.see_gradients(step + 1, may_overflow=self.scaler is not None)
                self.passes += self._updater.apply(recompute)
                self._check_step_was_taken(step)
                if self.step == step:
                    self._seed_generators("step", step)
        self.window.summed_loss += summed_loss
        if form.moves_masks:
            self.flops.on_device += cost * form.examples
            self.ever_active.include_present()
        if self._average is not None and form.averages:
            self._average.move(None if numbers is None else numbers[groups])
        return count

    def _numbers_of(self, step: int) -> list[float]:
        """List what varies with the step: learning rates, the average's share, and mixing."""
        updates = step + 1 - max(self._average_start, self.start)
        share = 0 if self._average is None else self._average.share_of_update(updates)
        mixing = [] if self._classifier is None else self._classifier.mixing(self.data_seed, step)
        return [*self._updater.rates(self._factor(step)), share, *mixing]

    def _counted_batches(self, pieces: list[Any], are_plans: bool) -> tuple[list[Batch], int]:
        assert self.data.train is not None
        batches = list(map(self.data.train.assembled, pieces)) if are_plans else pieces
        return batches, ranks.total(sum(map(self.task.count, batches)))

    def _sums(self) -> list[Tensor]:
        """List the tensors in which a step adds things up."""
        averaged = [] if self._average is None else self._average.tensors()
        ever_active = (self.ever_active.masks or {}).values()
        return [self.window.summed_loss, self.flops.on_device, *ever_active, *averaged]

    def _drop_graph(self) -> None:
        if self._replayer is not None:
            self._replayer.drop_graph()

    def _backward(self, batches: Sequence[Batch], count: Number) -> Tensor:
        """Compute the gradient of the whole batch's mean loss. Return this rank's summed loss."""
        self._updater.zero_grad()
        if self._replayer is None:
            compiling.begin_step(self.settings)
        summed_loss_of = self._objective.forward if self._parallel is None else self._parallel
        sums = []
        for index, batch in enumerate(batches, 1):
            is_last = index == len(batches)
            with nullcontext() if is_last or self._parallel is None else self._parallel.no_sync():
                loss = summed_loss_of(self.forward, batch)
                # DDP takes the mean over ranks, whose shares of the count may differ.
                self._updater.backward(loss, ranks.world_size() / count)
            sums.append(loss.detach().float())
        return sums[0] if len(sums) == 1 else torch.stack(sums).sum()

    def _check_step_was_taken(self, step: int) -> None:
        """Check that the clock moved on by one step, or that a GradScaler may still retry it."""
        if self.scaler is None and self.step != step + 1:
            raise UsageError(
                f"One call of {type(self.optimizer).__name__}.step made {self.step - step} steps "
                "of the optimizer inside it. The masks' schedule needs exactly one."
            )
        if self.scaler is not None and self.sparsifier.step == 0:
            # Fused SGD leaves uninitialised momentum behind when it skips its first step.
            self.optimizer.state.clear()
        if self.scaler is not None and self.scaler.get_scale() < _SMALLEST_LOSS_SCALE:
            raise DivergedError(self.step)

    def _seed_generators(self, *stream: object) -> None:
        seed = derive_seed(self._seed, *stream, ranks.rank())
        seed_global_generators(seed, self.device, every_library=self._is_foreign)
