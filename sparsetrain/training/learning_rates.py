"""Learning-rate schedules, as pure functions of the step, so that rewinding needs no state."""

import math
from collections.abc import Callable, Sequence

from sparsetrain.durations import Duration, Timeline
from sparsetrain.errors import check_at_least, check_fraction

Factor = Callable[[int], float]
"""What the base rate is multiplied by in the step that follows a number of applied steps."""
RateSchedule = Callable[[Timeline], Factor]


def constant(warmup: Duration = 0) -> RateSchedule:
    def bind(timeline: Timeline) -> Factor:
        return _warming(timeline.steps(warmup, "schedule.warmup"))

    return bind


def step(
    milestones: Sequence[Duration] = ("50%", "75%"), gamma: float = 0.1, warmup: Duration = 0
) -> RateSchedule:
    """Multiply the rate by `gamma` at each milestone."""
    check_at_least("schedule.gamma", gamma, 0)

    def bind(timeline: Timeline) -> Factor:
        warming = _warming(timeline.steps(warmup, "schedule.warmup"))
        drops = [timeline.steps(milestone, "schedule.milestones") for milestone in milestones]
        return lambda done: warming(done) * gamma ** sum(done >= drop for drop in drops)

    return bind


def cosine(final: float = 0.0, warmup: Duration = 0) -> RateSchedule:
    """After the warm-up, half a cosine down to the fraction `final` of the rate."""
    return _decaying(
        lambda done, length: (1 + math.cos(math.pi * done / length)) / 2, final, warmup
    )


def linear(final: float = 0.0, warmup: Duration = 0) -> RateSchedule:
    """After the warm-up, a straight line down to the fraction `final` of the rate."""
    return _decaying(lambda done, length: 1 - done / length, final, warmup)


def _decaying(shape: Callable[[int, int], float], final: float, warmup: Duration) -> RateSchedule:
    """`shape` falls from 1 to 0 as the steps since the warm-up reach their total."""
    check_fraction("schedule.final", final)

    def bind(timeline: Timeline) -> Factor:
        start = timeline.steps(warmup, "schedule.warmup")
        warming, length = _warming(start), max(timeline.steps("100%", "The decay") - start, 1)

        def factor(done: int) -> float:
            return warming(done) * (final + (1 - final) * shape(max(done - start, 0), length))

        return factor

    return bind


def _warming(steps: int) -> Factor:
    return lambda done: min((done + 1) / steps, 1.0) if steps else 1.0
