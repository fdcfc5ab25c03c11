"""The schedulers' plans, and fitting them again when the run's length changes."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.parts.schedulers import PruningScheduler
from sparsetrain.sparsity.parts.schedules import Cosine, Cubic, Plan

#: How far ahead to look for an update, in a run whose length we were not told.
_LONGEST_RUN = 1_000_000
#: Masks that last for more steps than this count as lasting for good.
_LONG_LIFETIME = 32


class Plans:
    """Says at which steps the schedulers are due."""

    def __init__(self, schedulers: Sequence[PruningScheduler], timeline: Timeline) -> None:
        self._schedulers, self.timeline = schedulers, timeline
        self.floors = [0.0] * len(schedulers)
        """For each scheduler, the amount under which its plan may not fall."""
        self.spaces_updates = True
        """Whether `interval="auto"` keeps updates apart. A resumed run keeps its own pace."""

    def fit(self, timeline: Timeline, floors: list[float]) -> bool:
        """Take a new timeline, unless a schedule does not fit into it. Says whether it did."""
        if (timeline, floors) == (self.timeline, self.floors):
            return False
        try:
            for scheduler in self._schedulers:
                copy.copy(scheduler).fit_to(timeline)
        except UsageError:
            return False
        self.timeline, self.floors = timeline, floors
        for scheduler, floor in zip(self._schedulers, floors, strict=True):
            scheduler.fit_to(timeline)
            if floor:
                scheduler.plan = _at_least(floor, scheduler.plan)
        self.keep_pace()
        return True

    def keep_pace(self) -> None:
        for scheduler in self._schedulers:
            if isinstance(schedule := scheduler.schedule, Cosine) and schedule.shortest > 1:
                paced = schedule if self.spaces_updates else replace(schedule, shortest=1)
                scheduler.plan = paced.plan(self.timeline)

    def reached(self, step: int) -> list[float]:
        """Return floors under which a longer run takes back none of the sparsity that it has.

        Only a rising schedule needs one, and only if its scheduler can revive weights.
        """
        floors = list(self.floors)
        for place, scheduler in enumerate(self._schedulers):
            if step and scheduler.revives and isinstance(scheduler.schedule, Cubic):
                amount = scheduler.plan(self.last_due(scheduler, step) or 0)
                floors[place] = max(floors[place], amount or 0.0)
        return floors

    def is_due(self, step: int) -> bool:
        return any(scheduler.is_due(step) for scheduler in self._schedulers)

    def steps_after(self, step: int) -> range:
        total = self.timeline.total_steps
        return range(step + 1, (step + _LONGEST_RUN if total is None else total) + 1)

    def lifetime(self, step: int) -> tuple[float, range]:
        """Count the steps between the updates around `step`, and say for which steps that holds."""
        following = next(filter(self.is_due, self.steps_after(step)[: 2 * _LONG_LIFETIME]), None)
        if following is None:
            return math.inf, range(step, step + _LONG_LIFETIME)
        earlier = range(step, max(following - _LONG_LIFETIME, 0) - 1, -1)
        latest = next(filter(self.is_due, earlier), None)
        return math.inf if latest is None else following - latest, range(step, following)

    def last_due(self, scheduler: PruningScheduler, step: int, since: int = 0) -> int | None:
        return next(filter(scheduler.is_due, range(step, since - 1, -1)), None)

    def unfinished(self, step: int, postponed: int | None) -> list[PruningScheduler]:
        """List the schedulers that have a sparsity to reach, and an update still to make."""
        waiting = () if postponed is None else (postponed,)
        return [
            scheduler
            for scheduler in self._schedulers
            if scheduler.sparsity is not None and scheduler.updates_masks
            if any(map(scheduler.is_due, chain(waiting, self.steps_after(step))))
        ]


def _at_least(floor: float, plan: Plan) -> Plan:
    return lambda step: None if (amount := plan(step)) is None else max(amount, floor)
