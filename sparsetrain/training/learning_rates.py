"""Learning-rate schedules, as pure functions of the step, so that rewinding needs no state."""

import math
from collections.abc import Callable, Sequence

from sparsetrain.durations import Duration, Timeline
from sparsetrain.errors import UsageError, check_at_least, check_fraction

Factor = Callable[[int], float]
"""Maps the number of steps taken so far to the factor on the next step's learning rate."""
RateSchedule = Callable[[Timeline], Factor]


def constant(warmup: Duration = 0) -> RateSchedule:
    """Keep the learning rate constant, after an optional warmup.

    In a warmup of n steps, the first step has 1/n of the learning rate and the last has all of it.

    Args:
        warmup: How long the learning rate takes to rise in a line to its full value: steps (`500`),
            epochs (`"2ep"`) or a share of the run (`"5%"`).

    Returns:
        A schedule. Given a run's `Timeline`, it returns a function from the number of steps taken
            to the factor on the optimizer's learning rate.

    Examples:
        >>> from sparsetrain import training
        >>> from sparsetrain.durations import Timeline
        >>> factor = training.constant(warmup=4)(Timeline(total_steps=100))
        >>> [factor(done) for done in (0, 1, 3, 99)]
        [0.25, 0.5, 1.0, 1.0]
    """

    def bind(timeline: Timeline) -> Factor:
        return _warming(timeline.steps(warmup, "schedule.warmup"))

    return bind


def step(
    milestones: Sequence[Duration] = ("50%", "75%"), gamma: float = 0.1, warmup: Duration = 0
) -> RateSchedule:
    """Multiply the learning rate by `gamma` at each milestone.

    Args:
        milestones: The points of the run at which it drops, in any of the units of `warmup`.
        gamma: The factor of each drop.
        warmup: How long the learning rate takes to rise in a line to its full value: steps (`500`),
            epochs (`"2ep"`) or a share of the run (`"5%"`).

    Returns:
        A schedule. Given a run's `Timeline`, it returns a function from the number of steps taken
            to the factor on the optimizer's learning rate.

    Examples:
        >>> from sparsetrain import training
        >>> from sparsetrain.durations import Timeline
        >>> schedule = training.step(["2ep", "75%"], gamma=0.5)
        >>> factor = schedule(Timeline(total_steps=100, steps_per_epoch=10))
        >>> [factor(done) for done in (19, 20, 74, 75)]
        [1.0, 0.5, 0.5, 0.25]
    """
    check_at_least("schedule.gamma", gamma, 0)

    def bind(timeline: Timeline) -> Factor:
        warming = _warming(timeline.steps(warmup, "schedule.warmup"))
        drops = [timeline.steps(milestone, "schedule.milestones") for milestone in milestones]
        return lambda done: warming(done) * gamma ** sum(done >= drop for drop in drops)

    return bind


def cosine(final: float = 0.0, warmup: Duration = 0, hold: Duration = 0) -> RateSchedule:
    """Lower the learning rate along half a cosine, with no restarts.

    The factor is `final + (1 - final) * (1 + cos(pi * t)) / 2`, where `t` goes from 0, when both
    `warmup` and `hold` are over, to 1 at the end of the run.

    Args:
        final: The share of the learning rate that is left at the end, from 0 to 1.
        warmup: How long the learning rate takes to rise in a line to its full value: steps (`500`),
            epochs (`"2ep"`) or a share of the run (`"5%"`).
        hold: The point of the run before which the learning rate does not fall. It is counted from
            the start, so it includes the warmup.

    Returns:
        A schedule. Given a run's `Timeline`, it returns a function from the number of steps taken
            to the factor on the optimizer's learning rate.

    Reference:
        Loshchilov and Hutter 2017, [SGDR](https://arxiv.org/abs/1608.03983).

    Examples:
        >>> from sparsetrain import training
        >>> from sparsetrain.durations import Timeline
        >>> factor = training.cosine()(Timeline(total_steps=100))
        >>> [round(factor(done), 2) for done in (0, 25, 50, 100)]
        [1.0, 0.85, 0.5, 0.0]
    """
    return _decaying(
        lambda done, length: (1 + math.cos(math.pi * done / length)) / 2, final, warmup, hold
    )


def linear(final: float = 0.0, warmup: Duration = 0, hold: Duration = 0) -> RateSchedule:
    """Lower the learning rate in a straight line.

    The factor is `final + (1 - final) * (1 - t)`, where `t` goes from 0, when both `warmup` and
    `hold` are over, to 1 at the end of the run.

    Args:
        final: The share of the learning rate that is left at the end, from 0 to 1.
        warmup: How long the learning rate takes to rise in a line to its full value: steps (`500`),
            epochs (`"2ep"`) or a share of the run (`"5%"`).
        hold: The point of the run before which the learning rate does not fall. It is counted from
            the start, so it includes the warmup.

    Returns:
        A schedule. Given a run's `Timeline`, it returns a function from the number of steps taken
            to the factor on the optimizer's learning rate.

    Examples:
        >>> from sparsetrain import training
        >>> from sparsetrain.durations import Timeline
        >>> factor = training.linear(hold="50%")(Timeline(total_steps=100))
        >>> [factor(done) for done in (0, 50, 75, 100)]
        [1.0, 1.0, 0.5, 0.0]
    """
    return _decaying(lambda done, length: 1 - done / length, final, warmup, hold)


def _decaying(
    shape: Callable[[int, int], float], final: float, warmup: Duration, hold: Duration
) -> RateSchedule:
    """`shape(done, length)` falls from 1 to 0 over the steps that the decay takes."""
    check_fraction("schedule.final", final)

    def bind(timeline: Timeline) -> Factor:
        warm = timeline.steps(warmup, "schedule.warmup")
        held = timeline.steps(hold, "schedule.hold")
        end = timeline.steps("100%", "The decay")
        if held > end > 0:
            raise UsageError(f"schedule.hold={hold} is step {held:,} of a run of only {end:,}.")
        start = max(warm, held)
        warming, length = _warming(warm), max(end - start, 1)

        def factor(done: int) -> float:
            return warming(done) * (final + (1 - final) * shape(max(done - start, 0), length))

        return factor

    return bind


def _warming(steps: int) -> Factor:
    return lambda done: min((done + 1) / steps, 1.0) if steps else 1.0
