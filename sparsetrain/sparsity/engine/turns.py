"""Deciding when a step counts, where several optimizers take turns."""

from collections.abc import Mapping
from typing import Any

#: An optimizer has stopped once another has taken this many times its most steps between two.
_PATIENCE = 4
_FEWEST_MISSED = 8
#: Before any step has counted, the wait is longer. A GAN's critic may start with this many steps.
_LONGEST_START = 100


class Turns:
    """A step counts once every optimizer has stepped. They go by their places in the clock.

    One that stops stepping would stop the schedule too. So it is left out until it steps again, and
    the others' steps count at the pace that they had.
    """

    def __init__(self, count: int) -> None:
        #: Each optimizer's steps since one last counted, in that one, and the most in any.
        self._taken, self._usual, self._most = [0] * count, [1] * count, 0
        self.stopped: set[int] = set()

    @property
    def is_between_steps(self) -> bool:
        return not self.stopped and not any(self._taken)

    def take(self, place: int, step: int, total_steps: int | None) -> int:
        """See one optimizer step, and return by how many steps the clock moves on."""
        if len(self._taken) == 1:
            return 1
        self.stopped.discard(place)
        self._taken[place] += 1
        taken, usual = self._taken[place], self._usual[place]
        awaited = {other for other, count in enumerate(self._taken) if not count} - self.stopped
        if awaited:
            if taken <= self._patience(usual, step, total_steps):
                return 0
            self.stopped |= awaited
            steps, started = divmod(taken, usual)
            self.start_step()
            self._taken[place] = started
            return steps
        if not self.stopped:
            self._usual, self._most = self._taken, max(self._most, *self._taken)
        elif taken < usual:
            return 0
        self.start_step()
        return 1

    def start_step(self) -> None:
        self._taken = [0] * len(self._taken)

    def record(self) -> dict[str, Any]:
        counts = {"taken": list(self._taken), "usual": list(self._usual), "most": self._most}
        return {**counts, "stopped": sorted(self.stopped)}

    def load(self, record: Mapping[str, Any] | None) -> None:
        if record is not None and len(record["taken"]) == len(self._taken):
            self._taken, self._usual = list(record["taken"]), list(record["usual"])
            self._most, self.stopped = record["most"], set(record["stopped"])

    def _patience(self, usual: int, step: int, total_steps: int | None) -> int:
        """Return how many steps one optimizer may take while it waits for another."""
        left = (total_steps or 0) - step
        if not self._most:
            return max(
                _FEWEST_MISSED, min(_LONGEST_START, left // 2 if left > 0 else _LONGEST_START)
            )
        patience = max(_FEWEST_MISSED, _PATIENCE * self._most)
        # The wait must be over before the run is.
        return min(patience, max(self._most, usual * left - 1)) if left > 0 else patience
