"""Conditions such as `method=rigl,set` or `optim.lr<0.1`, for choosing among runs."""

import math
import operator
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from sparsetrain.cli.table_formats import as_text
from sparsetrain.errors import UsageError, suggest
from sparsetrain.records.settings import Settings

_FORM = re.compile(r"\s*([^\s=!<>]+)\s*(!=|<=|>=|=|<|>)\s*(.*?)\s*", re.DOTALL)
#: A comma inside a list or a mapping does not part two values.
_COMMA = re.compile(r",(?![^\[\]{}]*[\]}])")
_MOST_LISTED = 12
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Filter:
    key: str
    comparison: str
    text: str
    """What follows the comparison: one value, or several with commas between them."""

    @classmethod
    def parse(cls, written: str) -> "Filter":
        if (found := _FORM.fullmatch(written)) is None:
            raise UsageError(
                f"{written!r} is no filter. Write KEY=A,B or KEY!=A, or compare with <, <=, > or "
                ">=, in quotes."
            )
        parsed = cls(found[1], found[2], found[3])
        if parsed.comparison in _ORDERINGS and _number(parsed.text) is None:
            raise UsageError(f"{written} compares with {parsed.text!r}, which is no number.")
        return parsed

    def __str__(self) -> str:
        return f"{self.key}{self.comparison}{self.text}"

    def matches(self, settings: Settings) -> bool:
        """A key that the run lacks counts as null."""
        value = settings.get(self.key)
        if self.comparison in _ORDERINGS:
            compare = _ORDERINGS[self.comparison]
            return isinstance(value, int | float) and compare(value, float(self.text))
        is_among = any(_equals(value, written) for written in (self.text, *self._alternatives()))
        return is_among == (self.comparison == "=")

    def check(self, candidates: Sequence[Settings], also_valid: Collection[str] = ()) -> None:
        """Refuse a key or a value that no candidate has, since that is most likely a slip."""
        check_key(self.key, candidates)
        values = [settings.get(self.key) for settings in candidates]
        if self.comparison in _ORDERINGS or any(_equals(value, self.text) for value in values):
            return
        for written in self._alternatives():
            if not any(_equals(value, written) for value in (*values, None, *also_valid)):
                choices = list(dict.fromkeys(map(as_text, (*values, *also_valid))))
                is_short = len(choices) <= _MOST_LISTED
                advice = (
                    f"Choose from: {', '.join(choices)}." if is_short else suggest(written, choices)
                )
                raise UsageError(f"No run has {self.key}={written}. {advice}")

    def _alternatives(self) -> list[str]:
        return [written.strip() for written in _COMMA.split(self.text)]


def check_key(key: str, candidates: Iterable[Settings]) -> None:
    keys = dict.fromkeys(name for settings in candidates for name in settings)
    if key not in keys:
        in_a_section = [name for name in keys if name.endswith(f".{key}")]
        raise UsageError(f"No run has the key {key!r}. {suggest(key, in_a_section or keys)}")


def _equals(value: object, written: str) -> bool:
    if isinstance(value, bool) or value is None:
        return as_text(value) == written.lower()
    if isinstance(value, int | float):
        return value == _number(written)
    if isinstance(value, str):
        return written in (value, as_text(value))
    # Hydra's [a,b] is ["a", "b"] in JSON.
    return re.sub(r"[\s'\"]", "", as_text(value)) == re.sub(r"[\s'\"]", "", written)


def _number(text: str) -> float | None:
    try:
        number = int(text) if text.isdecimal() else float(text)
    except ValueError:
        return None
    return None if isinstance(number, float) and math.isnan(number) else number
