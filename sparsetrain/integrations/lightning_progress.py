"""Working out how much is left of a fit in Lightning, from its limits and from how it has gone.

Lightning's own `estimated_stepping_batches` assumes one step for a fixed number of batches, and
epochs that are all as long as the first.
"""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    StochasticWeightAveraging,
    Timer,
)

from sparsetrain.integrations.progress import Outlook

#: A time limit beside another limit counts only once this share of it has passed. A slow start
#: must not change a run that will end in good time.
_SETTLED_SHARE = 0.1


def callbacks_of(trainer: Trainer, kind: Any) -> list[Any]:
    return [callback for callback in vars(trainer)["callbacks"] if isinstance(callback, kind)]


def timer_of(trainer: Trainer) -> Timer | None:
    timers = callbacks_of(trainer, Timer)
    return next((timer for timer in timers if timer.time_remaining() is not None), None)


def last_epoch(trainer: Trainer) -> float:
    """Return the index of the last epoch that trains. SWA adds one, for batch norm alone."""
    ends = [swa.swa_end for swa in callbacks_of(trainer, StochasticWeightAveraging)]
    epochs = trainer.max_epochs
    return float(min([math.inf if epochs in (None, -1) else max(epochs or 0, 1) - 1, *ends]))


@dataclass
class Pace:
    """What has been seen of a fit. `seen` is saved with the clock, so it holds only JSON."""

    trainer: Trainer
    seen: dict[str, Any] = field(default_factory=dict)

    def note_batch(self, step: int) -> None:
        """Count a batch, after which the clock stands at `step`."""
        if self.trainer.lightning_module.automatic_optimization:
            return
        batches = self.seen["batches"] = self.seen.get("batches", 0) + 1
        if step > self.seen.setdefault("step", step):
            self.seen["step"] = step
            self.seen["latest"] = [batches, step, self.trainer.global_step]
            self.seen.setdefault("first", self.seen["latest"])

    def note_epoch(self, batches: int) -> None:
        """See an epoch end. A stream may be shorter than Lightning takes it to be."""
        self.seen["epoch"] = [self._declared_batches(), batches]

    def outlook(
        self, epoch: int, done: int, global_step: int, step: int, is_over: bool = False
    ) -> Outlook:
        """Look ahead from the point where `done` batches of an epoch are over, or all of it."""
        trainer = self.trainer
        declared, seen = self.seen.get("epoch", (None, None))
        batches = self._declared_batches()
        if seen is not None and declared == batches and (done < seen or is_over):
            batches = min(seen, batches or seen)
        is_over = is_over or (batches is not None and done >= batches)
        epochs_left = last_epoch(trainer) - epoch
        steps_left = math.inf if trainer.max_steps == -1 else trainer.max_steps - global_step
        left_in_epoch, length, lengths = None, None, []
        if trainer.lightning_module.automatic_optimization:
            if batches is not None:
                now, *later = self._accumulations(epoch, has_begun=done > 0)
                left_in_epoch = 0 if is_over else math.ceil(batches / now) - done // now
                *lengths, length = [math.ceil(batches / count) for count in later]
                listed = lengths[: int(min(epochs_left, len(lengths)))]
                others = (epochs_left - len(listed)) * max(length, 1)
                steps_left = min(steps_left, left_in_epoch + sum(listed) + others)
        else:
            per_batch, counted_per_batch, head_start = self._manual_rates()
            batches_left = steps_left
            if steps_left < math.inf:
                batches_left = math.ceil(steps_left / counted_per_batch)
            if batches is not None:
                in_epoch = 0 if is_over else batches - done
                left_in_epoch = math.floor((in_epoch + head_start) * per_batch)
                length = round(batches * per_batch)
                batches_left = min(batches_left, in_epoch + epochs_left * max(batches, 1))
            if batches_left < math.inf:
                steps_left = math.floor((int(batches_left) + head_start) * per_batch)
        steps_left = min(steps_left, self._steps_in_time(step, steps_left < math.inf))
        known = None if steps_left == math.inf else max(int(steps_left), 0)
        return Outlook(known, epoch, left_in_epoch, length, lengths)

    def _declared_batches(self) -> int | None:
        batches = self.trainer.num_training_batches
        return int(batches) if batches < math.inf else None

    def _accumulations(self, epoch: int, has_begun: bool) -> list[int]:
        """List the batches in a step, for this epoch and the next ones, up to the last change."""
        now = self.trainer.accumulate_grad_batches
        for scheduler in callbacks_of(self.trainer, GradientAccumulationScheduler):
            epochs = range(epoch, max(*scheduler.epochs, epoch + 1) + 1)
            planned, *later = map(scheduler.get_accumulate_grad_batches, epochs)
            return [now if has_begun else planned, *later]
        return [now, now]

    def _manual_rates(self) -> tuple[Fraction, Fraction, Fraction]:
        """Measure the pace of manual optimization, or at first take all to step in each batch.

        Returns the clock's steps in a batch, those of `global_step`, which counts every
        optimizer's, and how many batches of the clock's next step are over.
        """
        first, latest = self.seen.get("first"), self.seen.get("latest")
        if first is None or latest is None or first == latest:
            return Fraction(1), Fraction(max(len(self.trainer.optimizers), 1)), Fraction(0)
        batches, steps, counted = (now - then for now, then in zip(latest, first, strict=True))
        waiting = max(Fraction(batches, steps) - 1, Fraction(0))
        head_start = min(Fraction(self.seen["batches"] - latest[0]), waiting)
        return Fraction(steps, batches), Fraction(counted or steps, batches), head_start

    def _steps_in_time(self, step: int, has_other_limit: bool) -> float:
        """Estimate how many more steps `max_time` leaves room for. All ranks must call this."""
        if (timer := timer_of(self.trainer)) is None or step == 0:
            return math.inf
        elapsed, remaining = timer.time_elapsed(), max(timer.time_remaining() or 0, 0)
        share: float = self.trainer.strategy.broadcast(elapsed / ((elapsed + remaining) or 1))
        if share <= (_SETTLED_SHARE if has_other_limit else 0):
            return math.inf
        return max(round(step * (1 - share) / share), int(share < 1))
