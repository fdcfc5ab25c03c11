"""Numbers that change with the step, such as learning rates, sent to the device ahead of time."""

from collections.abc import Callable

import torch
from torch import Tensor

#: A transfer makes the host wait, so one serves this many steps.
_STEPS_PER_TRANSFER = 100


class PlannedNumbers:
    """Gives each step's `numbers(step)` as a float64 vector on the device."""

    def __init__(self, numbers: Callable[[int], list[float]], end: int | None) -> None:
        self._numbers, self._end = numbers, end
        self._planned: dict[int, tuple[list[float], Tensor]] = {}

    def at(self, step: int, device: torch.device) -> Tensor:
        # A schedule may have changed its mind since we planned, so it is asked again.
        wanted, planned = self._numbers(step), self._planned.get(step)
        if planned is None or planned[0] != wanted or planned[1].device != device:
            stop = (step // _STEPS_PER_TRANSFER + 1) * _STEPS_PER_TRANSFER
            later = range(step + 1, min(stop, self._end or stop))
            rows = [wanted, *map(self._numbers, later)]
            table = torch.tensor(rows, dtype=torch.float64).to(device)
            self._planned = dict(enumerate(zip(rows, table, strict=True), step))
        return self._planned[step][1]
