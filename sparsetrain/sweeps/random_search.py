"""Drawing the values of `KEY=interval(low,high)` for a sweep."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, fields

from hydra.core.override_parser.types import IntervalSweep, Override

from sparsetrain.config.group_files import key_of
from sparsetrain.errors import UsageError, suggest

SECTION = "search"


@dataclass(frozen=True)
class Search:
    """The `search` keys of a sweep."""

    samples: int | None = None
    seed: int = 0

    @classmethod
    def from_overrides(cls, overrides: Sequence[str]) -> "Search":
        known, values = [f"{SECTION}.{field.name}" for field in fields(cls)], {}
        for override in overrides:
            key, text = key_of(override), override.partition("=")[2]
            if key not in known:
                raise UsageError(f"There is no key {key!r}. {suggest(key, known)}")
            least = 1 if key.endswith("samples") else 0
            if not (text.isdecimal() and len(text) < 19 and int(text) >= least):
                raise UsageError(f"{key} must be one whole number, at least {least}, not {text!r}.")
            values[key.partition(".")[2]] = int(text)
        return cls(**values)

    def count_for(self, intervals: Sequence[Override]) -> int:
        """The number of points to draw. Each point has a value for every interval."""
        if not intervals:
            return 1
        if self.samples is None:
            raise UsageError(
                f"{intervals[0].input_line} is no list of values. For a random search, say how "
                "many to draw, as in search.samples=8. For a grid, write a,b,c or range()."
            )
        return self.samples

    def drawn(self, interval: Override, sample: int) -> str:
        """The override of one sample.

        It depends on the seed, the key and the sample's number alone. So more samples, or another
        key, leave the earlier values as they are, and all methods are tried at the same values.
        """
        span = interval.value()
        assert isinstance(span, IntervalSweep)
        assert span.start is not None
        assert span.end is not None
        _check(span.start, span.end, span.tags, str(interval.input_line))
        share = random.Random(f"{self.seed} {interval.key_or_group} {sample}").random()
        value = _value_at(share, span.start, span.end, "log" in span.tags)
        return f"{interval.get_key_element()}={value}"


def _check(low: float, high: float, tags: set[str], line: str) -> None:
    if unknown := sorted(tags - {"log"}):
        raise UsageError(f"{line} has the tag {unknown[0]!r}. The only tag is log.")
    if not (low < high and math.isfinite(high - low)):
        raise UsageError(f"{line} needs two finite ends, the lower one first.")
    if "log" in tags and low <= 0:
        raise UsageError(f"{line} is logarithmic, so its lower end must be above 0.")


def _value_at(share: float, low: float, high: float, is_logarithmic: bool) -> float:
    """The value that lies `share` of the way from `low` to `high`, and is whole if they are."""
    is_whole = isinstance(low, int) and isinstance(high, int)
    end = high + 1 if is_whole else high
    if is_logarithmic:
        value = math.exp(math.log(low) + share * (math.log(end) - math.log(low)))
    else:
        value = low + share * (end - low)
    # Three digits are easy to read and to type. A narrow span, such as 0.99 to 0.999, needs more.
    digits = 3 + max(0, math.floor(math.log10(max(abs(low), abs(high)) / (high - low))))
    rounded = math.floor(value) if is_whole else float(f"{value:.{digits}g}")
    return min(max(rounded, low), high)
