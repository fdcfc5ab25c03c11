"""Turning what is left of a framework's run into the timeline that schedules are fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from sparsetrain.durations import Timeline

#: An estimate is replaced once it is off by this share of the way to the step that it predicts.
#: One that wavers then causes few refits, and is still exact when that step comes.
_TOLERANCE = 0.02


@dataclass(frozen=True)
class Outlook:
    """What is still to come in a run, in steps of the clock. None stands for unknown."""

    steps_left: int | None
    epoch: int = 0
    """The number of epochs before the present one."""
    left_in_epoch: int | None = None
    steps_per_epoch: int | None = None
    """The length of each epoch after the present one and the `next_epochs`."""
    next_epochs: Sequence[int] = ()

    def contradicts(self, timeline: Timeline, step: int) -> bool:
        """Whether the run, or the present epoch, will end elsewhere than `timeline` has it."""
        epoch_end = timeline.step_after(self.epoch + 1) if timeline.steps_per_epoch else None
        return any(
            left is not None and (end is None or abs(step + left - end) > _TOLERANCE * left)
            for left, end in (
                (self.steps_left, timeline.total_steps),
                (self.left_in_epoch, epoch_end),
            )
        )

    def timeline(self, step: int = 0, earlier: Timeline | None = None) -> Timeline:
        """Return the whole run's timeline. `earlier` tells where the past epochs ended."""
        earlier = earlier or Timeline()
        total = earlier.total_steps if self.steps_left is None else step + self.steps_left
        if self.left_in_epoch is None or self.steps_per_epoch is None:
            return replace(earlier, total_steps=total)
        length = max(self.steps_per_epoch, 1)
        past = earlier if earlier.steps_per_epoch else Timeline(None, length)
        ends = [0, *(min(past.step_after(count + 1), step) for count in range(self.epoch))]
        ends += accumulate(self.next_epochs, initial=step + self.left_in_epoch)
        while len(ends) > 1 and ends[-1] - ends[-2] == length:
            ends.pop()
        return Timeline(total, length, tuple(ends[1:]))
