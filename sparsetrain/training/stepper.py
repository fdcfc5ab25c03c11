"""Taking one step: the host plans it, the device does its work, and the host counts it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsetrain.base import graphs, ranks
from sparsetrain.base.planned_numbers import PlannedNumbers
from sparsetrain.data.dataset import Batch
from sparsetrain.errors import UsageError, warn
from sparsetrain.sparsity.replay.replayer import Replayer
from sparsetrain.tasks.classification import Classification
from sparsetrain.training import compiling, wrapping
from sparsetrain.training.averaging import WeightAverage
from sparsetrain.training.batching import StepData
from sparsetrain.training.meters import EverActive, FlopsMeter, LossMeter
from sparsetrain.training.objective import Objective
from sparsetrain.training.replaying import StepParts, note_of
from sparsetrain.training.settings import TrainSettings

_SMALLEST_LOSS_SCALE = 1e-4
#: From this share on, eager steps take about as much of a small network's time as all the others.
_NOTABLE_SHARE = 0.1


class DivergedError(UsageError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"The loss became non-finite (NaN or inf) by step {step}, so training stopped. Try a "
            "lower optim.lr, a schedule.warmup or train.clip_norm."
        )


@dataclass(frozen=True)
class Course:
    """What follows from the number of a step."""

    start: int
    end: int
    rate_factor: Callable[[int], float]
    average_start: int
    data_seed: int
    seed_generators: Callable[[str, int], None]


@dataclass(frozen=True)
class Meters:
    """What a step adds to."""

    window: LossMeter
    flops: FlopsMeter
    ever_active: EverActive
    average: WeightAverage | None

    def tensors(self) -> list[Tensor]:
        averaged = [] if self.average is None else self.average.tensors()
        ever_active = (self.ever_active.masks or {}).values()
        return [self.window.summed_loss, self.flops.on_device, *ever_active, *averaged]


class _Form(NamedTuple):
    """What the host has decided of a step. Steps of one form can share a graph."""

    examples: int
    are_plans: bool
    moves_masks: bool
    """Such a step prices itself and notes its masks, so that a graph can hold all of that too."""
    averages: bool


class _Inputs(NamedTuple):
    """What differs between steps of one form."""

    pieces: list[Any]
    """The micro-batches, or the plans that they are assembled from."""
    numbers: Tensor | None
    """Those of `_numbers_of`, on a device with graphs."""
    divisor: int | Tensor | None
    """The count that the summed loss is divided by, if the batches are ready and were counted."""


class Stepper:
    """Takes a trainer's steps, and has ordinary ones replayed as a graph where that is safe."""

    def __init__(
        self,
        parts: StepParts,
        meters: Meters,
        course: Course,
        objective: Objective,
        settings: TrainSettings,
        device: torch.device,
        *,
        may_skip_layers: bool,
        may_replay: bool,
    ) -> None:
        self._parts, self._meters, self._course = parts, meters, course
        self._engine, self._updater = parts.engine, parts.updater
        self._objective, self._settings, self._device = objective, settings, device
        augmented: Any = getattr(parts.task, "augmented", None)
        is_mixing = getattr(augmented, "__func__", None) is Classification.augmented
        #: The task whose mixing is part of the device's work. Any other `augmented` runs before.
        self._classifier: Classification | None = augmented.__self__ if is_mixing else None
        self._own_augmented = None if is_mixing else augmented
        self.passes = 0
        self._parallel = None
        if ranks.world_size() > 1 and course.end:
            self._parallel = wrapping.data_parallel(objective, device, settings, may_skip_layers)
        self.replay_note: str | None = None
        """On a device with graphs, a line that says whether steps are replayed, or why not."""
        self.replayer: Replayer | None = None
        if may_replay and settings.replay and course.end > course.start:
            self._set_up_replay()
        # Eager steps read these tensors too, so that they give the same bits as replayed ones.
        self._numbers = None
        is_alone = ranks.world_size() == 1
        if graphs.has_graphs(device) and is_alone and self._updater.replay_obstacle() is None:
            self._numbers = PlannedNumbers(self._numbers_of, course.end)
        self.forward = compiling.compiled(
            parts.model, self._engine.mask_set, settings, is_replayed=self.replayer is not None
        )

    def _set_up_replay(self) -> None:
        parts, is_required = self._parts, self._settings.replay is True
        if (obstacle := parts.obstacle(self._device)) is not None:
            note = note_of(obstacle, is_required)
            self.replay_note = note if graphs.has_graphs(self._device) else None
            return
        self.replay_note = "Ordinary steps are replayed as one CUDA graph."
        if (share := self._engine.scheduling.eager_share()) >= _NOTABLE_SHARE:
            self.replay_note += (
                f" About {share:.0%} of the steps update the masks, and run eagerly."
            )
        self.replayer = Replayer(
            parts.model,
            self._updater.optimizers,
            [self._engine],
            self._device,
            more_state=self._meters.tensors,
            on_obstacle=lambda found: warn(note_of(found, is_required)),
            python_state=parts.python_state if any(parts.foreign()) else None,
            has_own_stream=True,
        )

    @property
    def step(self) -> int:
        return self._course.start + self._engine.step

    def drop_graph(self) -> None:
        if self.replayer is not None:
            self.replayer.drop_graph()

    def take(self, data: StepData) -> None:
        step, course, meters = self.step, self._course, self._meters
        pieces, count = data.pieces, None
        # A batch that is ready is counted now, since that waits for the device if it is padded.
        if self._own_augmented is not None or not isinstance(pieces[0], Tensor):
            pieces, count = self._counted_batches(pieces, data.are_plans)
        if self._own_augmented is not None:
            course.seed_generators("augmentation", step)
            pieces = [self._own_augmented(batch, course.data_seed, step) for batch in pieces]
        self._updater.set_rates(self._updater.rates(course.rate_factor(step)))
        numbers = None if self._numbers is None else self._numbers.at(step, self._device)
        divisor: int | Tensor | None = None
        if count is not None:
            divisor = max(count, 1) if numbers is None else numbers.new_full((), max(count, 1))
        moves_masks = self.replayer is not None and self._engine.scheduling.next_step_moves_masks()
        averages = meters.average is not None and step >= course.average_start
        if not moves_masks:
            meters.flops.note_next_step()
        course.seed_generators("step", step)

        form = _Form(data.examples, data.are_plans, moves_masks, averages)
        try:
            counted = self._run(form, _Inputs(pieces, numbers, divisor))
        except UsageError:  # A mask update cannot rank the weights of a diverged run.
            if not all(weight.isfinite().all() for weight in self._parts.model.parameters()):
                raise DivergedError(self.step) from None
            raise

        meters.window.count_step(counted if count is None else count, self._engine)
        if moves_masks:
            meters.ever_active.note_included()
        else:
            meters.flops.add(data.examples * self.passes)
            meters.ever_active.update()
        if meters.average is not None and averages:
            meters.average.count()
        self._parts.callbacks.see_masks(self.step)

    def _run(self, form: _Form, inputs: _Inputs) -> int:
        work, average = partial(self._work, form), self._meters.average
        if self.replayer is None:
            return work(inputs)
        begins_average = form.averages and average is not None and not average.has_begun
        is_eager = begins_average or self._parts.callbacks.need_step(self.step + 1)
        kind = None if is_eager else form
        # The last step may be a short batch, so the one before it is checked too.
        is_ending = self._course.end - self.step <= 2
        count: int = self.replayer.step(work, inputs, kind, wants_check=is_ending)
        return count

    def _work(self, form: _Form, inputs: _Inputs) -> int:
        """Do the device's part of a step, and return the batches' count if they had none.

        A graph may stand in for this, so what varies must come from `inputs`, and nothing may be
        left on the host.
        """
        (batches, numbers, divisor), meters, count = inputs, self._meters, 0
        if divisor is None:
            batches, count = self._counted_batches(batches, form.are_plans)
            divisor = max(count, 1)
        rates = share = mixing = None
        if numbers is not None:
            groups = len(self._updater.rates(1))
            rates, share, mixing = numbers[:groups], numbers[groups], numbers[groups + 1 :]
        if self._classifier is not None:
            draws = self._mixing_of(self.step) if mixing is None else mixing
            batches = [self._classifier.mixed(batch, draws) for batch in batches]
        cost = meters.flops.cost_per_example() if form.moves_masks else 0
        with nullcontext() if rates is None else self._updater.rates_from(rates):
            meters.window.summed_loss += self._update(batches, divisor)
        if form.moves_masks:
            meters.flops.on_device += cost * form.examples
            meters.ever_active.include_present()
        if meters.average is not None and form.averages:
            meters.average.move(share)
        return count

    def _update(self, batches: Sequence[Batch], divisor: int | Tensor) -> Tensor:
        """Step the optimizers, and return the summed loss. In fp16 that can take several tries."""
        step, updater = self.step, self._updater

        def backward_again() -> Tensor:
            self._course.seed_generators("step", step)
            return self._backward(batches, divisor)

        self.passes, summed_loss = 1, self._backward(batches, divisor)
        while True:
            updater.unscale()
            self._parts.callbacks.see_gradients(step + 1, may_overflow=updater.scaler is not None)
            self.passes += updater.apply(lambda: ranks.summed([backward_again()])[0] / divisor)
            self._check_step_was_taken(step)
            if self.step != step:
                return summed_loss
            summed_loss = backward_again()

    def _backward(self, batches: Sequence[Batch], divisor: int | Tensor) -> Tensor:
        """Compute the gradient of the whole batch's mean loss. Return this rank's summed loss."""
        self._updater.zero_grad()
        if self.replayer is None:
            compiling.begin_step(self._settings)
        summed_loss_of = self._objective.forward if self._parallel is None else self._parallel
        sums = []
        for index, batch in enumerate(batches, 1):
            is_last = index == len(batches)
            with nullcontext() if is_last or self._parallel is None else self._parallel.no_sync():
                loss = summed_loss_of(self.forward, batch)
                # DDP takes the mean over ranks, whose shares of the count may differ.
                self._updater.backward(loss, ranks.world_size() / divisor)
            sums.append(loss.detach().float())
        return sums[0] if len(sums) == 1 else torch.stack(sums).sum()

    def _check_step_was_taken(self, step: int) -> None:
        """Check that the clock moved on by one step, or that a GradScaler may still retry it."""
        optimizer, scaler = self._updater.optimizers[0], self._updater.scaler
        if scaler is None and self.step != step + 1:
            raise UsageError(
                f"One call of {type(optimizer).__name__}.step made {self.step - step} steps "
                "of the optimizer inside it. The masks' schedule needs exactly one."
            )
        if scaler is not None and self._engine.step == 0:
            # Fused SGD leaves uninitialised momentum behind when it skips its first step.
            optimizer.state.clear()
        if scaler is not None and scaler.get_scale() < _SMALLEST_LOSS_SCALE:
            raise DivergedError(self.step)

    def _numbers_of(self, step: int) -> list[float]:
        """List what varies with the step: learning rates, the average's share, and mixing."""
        course, average = self._course, self._meters.average
        updates = step + 1 - max(course.average_start, course.start)
        share = 0 if average is None else average.share_of_update(updates)
        return [*self._updater.rates(course.rate_factor(step)), share, *self._mixing_of(step)]

    def _mixing_of(self, step: int) -> list[float]:
        classifier = self._classifier
        return [] if classifier is None else classifier.mixing(self._course.data_seed, step)

    def _counted_batches(self, pieces: list[Any], are_plans: bool) -> tuple[list[Batch], int]:
        split, task = self._parts.split, self._parts.task
        batches = list(map(split.assembled, pieces)) if split is not None and are_plans else pieces
        return batches, ranks.total(sum(map(task.count, batches)))
