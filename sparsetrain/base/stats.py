"""A number over several seeds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Stat:
    """The mean and the spread of some values.

    Attributes:
        mean: Their mean.
        std: Their sample standard deviation, or None if there is only one value.
        count: How many there are.

    Examples:
        >>> from sparsetrain.analysis import Stat
        >>> Stat.of([1.0, 2.0, 3.0])
        Stat(mean=2.0, std=1.0, count=3)
    """

    mean: float
    std: float | None
    count: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Stat":
        """Summarise one or more values."""
        spread = statistics.stdev(values) if len(values) > 1 else None
        return cls(statistics.fmean(values), spread, len(values))
