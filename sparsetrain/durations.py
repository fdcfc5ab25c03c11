"""Lengths of training, written in steps, epochs or fractions of the run."""

import math
import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from sparsetrain.errors import UsageError

Duration = int | float | str
"""`500` or `"500it"` is in steps, `"2ep"` in epochs, `0.75` or `"75%"` a share of the run."""

_WRITTEN = re.compile(r"(\d+)\s*(?:it)?|(\d+\.?\d*|\.\d+)\s*(ep|%)")


@dataclass(frozen=True)
class Timeline:
    """A run's length and that of its epochs, where known, for turning durations into steps."""

    total_steps: int | None = None
    steps_per_epoch: int | None = None
    epoch_ends: tuple[int, ...] = ()
    """The steps at which the first epochs end, where they differ in length from the later ones."""

    def steps(self, duration: Duration, name: str) -> int:
        """Convert `duration` to steps. `name` is what an error message calls it."""
        if isinstance(duration, float) and 0 <= duration < 1:
            return self._share(duration, name) if duration else 0
        written = _WRITTEN.fullmatch(str(duration).strip())
        if written is None:
            raise UsageError(
                f"{name}={duration!r} is no duration. Write steps (500 or 500it), epochs (2ep) "
                "or a share of the run (0.75, 75% or 100%)."
            )
        steps, amount, unit = written.groups()
        if steps is not None:
            return int(steps)
        if unit == "%":
            return self._share(float(amount) / 100, name)
        if self.steps_per_epoch is None:
            raise UsageError(f"{name}={duration} is in epochs, so pass steps_per_epoch=.")
        return self.step_after(float(amount))

    def step_after(self, epochs: float) -> int:
        """Return the step at which this many epochs are over."""
        whole = min(int(epochs), len(self.epoch_ends))
        start, length = self._epoch(whole)
        return start + round((epochs - whole) * length)

    def epochs_at(self, step: int) -> Fraction:
        """Return how many epochs are over after this step."""
        whole = bisect_right(self.epoch_ends, step)
        start, length = self._epoch(whole)
        return whole + Fraction(step - start, length or 1)

    def counter(self, interval: Duration | None, steps: int, start: int) -> Callable[[int], int]:
        """Return a function that counts the whole intervals from `start` to a step.

        `steps` is the interval in steps. One in epochs keeps to them, if they differ in length.
        """
        written = _WRITTEN.fullmatch(str(interval).strip())
        if not (self.epoch_ends and written and written[3] == "ep" and Fraction(written[2])):
            return lambda step: (step - start) // steps
        first, epochs = self.epochs_at(start), Fraction(written[2])
        return lambda step: math.floor((self.epochs_at(step) - first) / epochs)

    def _epoch(self, index: int) -> tuple[int, int]:
        """Return the start and the length of an epoch, up to the first one after `epoch_ends`."""
        start = self.epoch_ends[index - 1] if index else 0
        if index < len(self.epoch_ends):
            return start, self.epoch_ends[index] - start
        return start, self.steps_per_epoch or 0

    def _share(self, fraction: float, name: str) -> int:
        if self.total_steps is None:
            raise UsageError(
                f"{name} is {fraction:.0%} of the run, so pass total_steps=, or give it in steps."
            )
        return round(fraction * self.total_steps)
