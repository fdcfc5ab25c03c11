"""The errors that a user can cause and mend, and the checks that raise them."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad input. The message names the cause, so commands print it without a traceback."""


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to a wrong one."""
    options = list(known)
    if in_other_case := [option for option in options if option.lower() == wrong.lower()]:
        return f"Did you mean {in_other_case[0]!r}?"
    close = difflib.get_close_matches(wrong, options, n=3, cutoff=0.6)
    close = close or difflib.get_close_matches(wrong.lower(), options, n=3, cutoff=0.6)
    if close:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    if not options:
        return "There is nothing to choose from."
    if len(options) <= 12:
        return f"Choose from: {', '.join(options)}."
    return f"The nearest are: {', '.join(difflib.get_close_matches(wrong, options, 8, 0))}."


def check_fraction(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise UsageError(f"{name} must be a number between 0 and 1, not {value!r}.")
    if not 0 <= value <= 1:
        remedy = f" For {value:g}%, write {value / 100:g}." if 1 < value <= 100 else ""
        raise UsageError(f"{name} must be a fraction between 0 and 1, not {value}.{remedy}")


def check_at_least(name: str, value: float, minimum: float) -> None:
    if not minimum <= value < float("inf"):
        raise UsageError(f"{name} must be finite and at least {minimum}, not {value}.")
