"""Schedules say when masks are updated, and how far."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from sparsetrain.durations import Duration, Timeline
from sparsetrain.errors import UsageError, check_fraction

Plan = Callable[[int], float | None]
"""The amount for the update after a number of applied steps, or None where none is due.

For `Prune` the amount is the share of the final sparsity. For `Regrow` it is the drop fraction.
"""

_USUAL_INTERVAL = 100
_FEWEST_UPDATES = 20
#: The share of a sparse run's FLOPs that `interval="auto"` lets the dense gradients add.
_DENSE_GRADIENT_SHARE = 0.05
#: How many steps of a user's schedule are checked before training. Later ones are when they come.
_STEPS_TO_CHECK = 100_000


class Schedule(Protocol):
    """Says when masks are updated, and how far. Any object with a `plan` method is a schedule.

    A schedule whose only update comes before the first step should set `only_at_start` to True.

    Examples:
        >>> class Linear:
        ...     def plan(self, timeline):
        ...         return lambda step: step / timeline.total_steps
        >>> model = nn.Linear(10, 10)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> method = st.parts.Method(st.parts.Prune(0.8, schedule=Linear()))
        >>> sparsifier = st.sparsify(model, optimizer, method, total_steps=4)
        >>> optimizer.step()
        >>> sparsifier.report().sparsity
        0.2
    """

    def plan(self, timeline: Timeline) -> Plan:
        """Fit the schedule to a run.

        Args:
            timeline: The run's `total_steps` and `steps_per_epoch`, where they are known.

        Returns:
            A function from the number of applied steps to an amount, or to None where no update is
                due. `Prune` takes it as the share of its sparsity, and `Regrow` as the drop
                fraction.
        """


@dataclass(frozen=True)
class Once:
    """A schedule for `Prune` that goes to the full sparsity in one update.

    Args:
        at: When to prune, in steps, epochs or a share of the run. At 0, `st.sparsify` does so.

    Examples:
        >>> plan = st.parts.Once("50%").plan(st.durations.Timeline(total_steps=4))
        >>> [plan(step) for step in range(4)]
        [None, None, 1.0, None]
    """

    at: Duration = 0

    @property
    def only_at_start(self) -> bool:
        return re.fullmatch(r"[0.]+\s*(it|ep|%)?", str(self.at).strip()) is not None

    def plan(self, timeline: Timeline) -> Plan:
        at = _within_run(timeline, self.at, "at")
        return lambda step: 1.0 if step == at else None


@dataclass(frozen=True)
class Cubic:
    """A schedule for `Prune` that raises the sparsity fast at first, and slowly at the end.

    At a share p of the way from `start` to `end`, the amount is 1 − (1 − `initial`) × (1 − p)³.
    There is always an update at `end`.

    Args:
        start: When the first update comes, in steps, epochs or a share of the run.
        end: When the full sparsity is reached.
        interval: The time between updates. By default 100 steps, or fewer to fit 20 updates in.
        initial: The share of the full sparsity at `start`.
        continues: Whether the masks are still recomputed at every interval after `end`.

    Examples:
        >>> plan = st.parts.Cubic(start=0, end=4, interval=2).plan(st.durations.Timeline())
        >>> [plan(step) for step in range(7)]
        [0.0, None, 0.875, None, 1.0, None, None]
    """

    start: Duration = 0
    end: Duration = 0
    interval: Duration | None = None
    initial: float = 0.0
    continues: bool = False

    def steps(self, timeline: Timeline) -> tuple[int, int, int]:
        """Return the start, the end and the interval, in steps."""
        start, end = timeline.steps(self.start, "start"), _within_run(timeline, self.end, "end")
        if start > end:
            raise UsageError(f"Pruning would start at step {start}, after its end at step {end}.")
        return start, end, _interval(timeline, self.interval, end - start)

    def plan(self, timeline: Timeline) -> Plan:
        start, end, interval = self.steps(timeline)
        beats = timeline.counter(self.interval, interval, start)

        def amount(step: int) -> float | None:
            on_beat = step >= start and beats(step) != beats(step - 1)
            if step == end or (step > end and on_beat and self.continues):
                return 1.0
            if step < end and on_beat:
                return 1 - (1 - self.initial) * (1 - (step - start) / (end - start)) ** 3
            return None

        return amount


@dataclass(frozen=True)
class Alternating:
    """A schedule for `Prune` that switches between the full sparsity and none, as in AC/DC.

    The scheduler needs `revives=True`, or the dense phases would release nothing.

    Args:
        start: When the first sparse phase begins, in steps, epochs or a share of the run.
        phase: The length of each sparse and each dense phase.
        end: When the alternation stops. Training is dense from here until `final`.
        final: When the last sparse phase begins, which lasts to the end of the run.

    Examples:
        >>> schedule = st.parts.Alternating(start=1, phase=1, end=4, final=6)
        >>> plan = schedule.plan(st.durations.Timeline())
        >>> [plan(step) for step in range(8)]
        [None, 1.0, 0.0, 1.0, 0.0, None, 1.0, None]
    """

    start: Duration
    phase: Duration
    end: Duration
    final: Duration

    def plan(self, timeline: Timeline) -> Plan:
        start, end = timeline.steps(self.start, "start"), timeline.steps(self.end, "end")
        final = _within_run(timeline, self.final, "final")
        phase = max(timeline.steps(self.phase, "phase"), 1)
        if not start <= end <= final:
            raise UsageError(
                f"start, end and final must come in this order, not at steps {start}, {end} and "
                f"{final}."
            )

        phases = timeline.counter(self.phase, phase, start)

        def sparse(step: int) -> bool:
            return step >= final or (start <= step < end and phases(step) % 2 == 0)

        return lambda step: float(sparse(step)) if sparse(step) != sparse(step - 1) else None


@dataclass(frozen=True)
class Cosine:
    """A schedule for `Regrow` whose drop fraction falls along half a cosine wave.

    The first update comes after one interval, and the last one before `end`.

    Args:
        fraction: The drop fraction at step 0.
        end: When updates stop, in steps, epochs or a share of the run.
        interval: The time between updates. By default 100 steps, or fewer to fit 20 updates in.
        floor: The drop fraction that is approached at `end`.
        paced_by: A schedule whose interval is used in place of `interval`.
        shortest: The fewest steps that the default interval may shrink to, unless the run is so
            short that no update would be left.

    Examples:
        >>> plan = st.parts.Cosine(0.5, end=4, interval=2).plan(st.durations.Timeline())
        >>> [plan(step) for step in range(5)]
        [None, None, 0.25, None, None]
    """

    fraction: float = 0.3
    end: Duration = "75%"
    interval: Duration | None = None
    floor: float = 0.0
    paced_by: Cubic | None = None
    shortest: int = 1

    def plan(self, timeline: Timeline) -> Plan:
        check_fraction("drop_fraction", self.fraction)
        end = timeline.steps(self.end, "end")
        reached = end if timeline.total_steps is None else min(end, timeline.total_steps + 1)
        interval, shortest = _interval(timeline, self.interval, reached), 1
        if self.interval is None:
            shortest = max(min(self.shortest, math.ceil(reached / 2)), 1)
        if self.paced_by is None:
            interval = max(interval, shortest)
        else:  # Its updates still fall on steps of the other schedule's.
            _, _, pace = self.paced_by.steps(timeline)
            interval = pace * math.ceil(shortest / pace)
        if interval >= reached and timeline.total_steps != 0:
            raise UsageError(
                f"With an interval of {interval} steps, no mask update comes before step "
                f"{reached}, where updates stop. Shorten the interval or train for longer."
            )
        floor = min(self.floor, self.fraction)
        beats = timeline.counter((self.paced_by or self).interval, interval, 0)

        def amount(step: int) -> float | None:
            if not 0 < step < end or beats(step) == beats(step - 1):
                return None
            return floor + (self.fraction - floor) / 2 * (1 + math.cos(math.pi * step / end))

        return amount


def affordable_interval(sparsity: float) -> int:
    """The fewest steps between dense gradients at which they add 5% to a run, up to the usual 100.

    A sparse step costs three products at the density. A dense gradient fills one of them up.
    """
    check_fraction("sparsity", sparsity)
    allowance = _DENSE_GRADIENT_SHARE * 3 * (1 - sparsity)
    return (
        _USUAL_INTERVAL
        if sparsity >= _USUAL_INTERVAL * allowance
        else max(round(sparsity / allowance), 1)
    )


def is_only_at_start(schedule: Schedule) -> bool:
    """Read the one attribute that a schedule may have besides `plan`."""
    return bool(getattr(schedule, "only_at_start", False))


def checked_plan(schedule: Schedule, plan: Plan, timeline: Timeline) -> Plan:
    """Return a user's plan, which now refuses any amount that is not one number of at least 0."""
    if type(schedule) in (Once, Cubic, Alternating, Cosine):
        return plan

    def amount(step: int) -> float | None:
        given: Any = plan(step)
        if given is None:
            return None
        with suppress(TypeError, ValueError, RuntimeError):
            if not isinstance(given, str) and 0 <= float(given) < math.inf:
                return float(given)
        raise UsageError(
            f"The schedule {type(schedule).__name__} gives {given!r:.80} at step {step}. It must "
            "give None, or one amount of at least 0 for all layers. For a sparsity of each layer's "
            "own, use a budget; for a pace of its own, a PruningScheduler."
        )

    for step in range(min(timeline.total_steps or 0, _STEPS_TO_CHECK) + 1):
        amount(step)
    return amount


def _interval(timeline: Timeline, interval: Duration | None, window: int) -> int:
    """Convert an interval to steps. None means 100, or fewer to fit 20 updates in `window`."""
    if interval is None:
        return max(1, min(_USUAL_INTERVAL, window // _FEWEST_UPDATES))
    steps = timeline.steps(interval, "interval")
    if steps < 1:
        raise UsageError(f"interval={interval} is shorter than one step.")
    return steps


def _within_run(timeline: Timeline, moment: Duration, name: str) -> int:
    step = timeline.steps(moment, name)
    if timeline.total_steps is not None and step > timeline.total_steps:
        raise UsageError(
            f"The target sparsity is reached at step {step} ({name}={moment}), but the run ends at "
            f"step {timeline.total_steps}. Set an earlier {name} or train for longer."
        )
    return step
