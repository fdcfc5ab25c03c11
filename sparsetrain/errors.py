"""The errors that a user can cause and mend, and the checks that raise them."""

import difflib
import importlib
import pkgutil
import signal
import sysconfig
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any


class UsageError(ValueError):
    """Bad input. The message names the cause, so commands print it without a traceback.

    Examples:
        >>> try:
        ...     st.methods.gmp(90)
        ... except st.UsageError as error:
        ...     print(error)
        sparsity must be a fraction between 0 and 1, not 90. For 90%, write 0.9.
    """


class SparsetrainWarning(UserWarning):
    """The category of every warning that sparsetrain gives, for use in a warnings filter."""


class Interrupted(BaseException):
    """A signal stopped the run, and its state is on disk."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.exit_status = 128 + number


def warn(message: str) -> None:
    """Report an outcome that the user should know of, and that leaves the result right."""
    warnings.warn(message, SparsetrainWarning, stacklevel=2)  # noqa: TID251


_is_repeat = ContextVar("is_repeat", default=False)


@contextmanager
def repeating_saved_run(is_repeat: bool = True) -> Iterator[None]:
    token = _is_repeat.set(is_repeat)
    try:
        yield
    finally:
        _is_repeat.reset(token)


def refuse_in_new_runs(message: str) -> None:
    """Raise a UsageError, but only warn while a run is repeated from its own config.yaml.

    A run that was once accepted must still resume, and give what it gave.
    """
    if not _is_repeat.get():
        raise UsageError(message)
    warn(message)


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


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    """Import a package that is not installed with sparsetrain, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(advice_for_extra(module, extra, needed_by, error)) from None


def advice_for_extra(module: str, extra: str, needed_by: str, error: ImportError) -> str:
    return (
        f"{needed_by} needs the {module} package ({error}). In sparsetrain's folder, run: "
        f'pip install ".[{extra}]"'
    )


def resolved(path: str, what: str) -> Any:
    """The object that an import path such as `my_package.my_score` names."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"The {what} {path!r} cannot be imported: {error}.") from error


def instance_at(path: str, what: str) -> Any:
    """As `resolved`, but a class gives an instance of itself."""
    if not isinstance(found := resolved(path, what), type):
        return found
    try:
        return found()
    except TypeError as error:
        raise UsageError(
            f"The {what} {path} needs arguments ({error}). Write {{_target_:{path},KEY:VALUE}}."
        ) from None


def described(error: BaseException) -> str:
    """One line on an error from other people's code, with its place if that is the user's file."""
    own = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if {"site-packages", "dist-packages"}.isdisjoint(Path(frame.filename).parts)
        and not Path(frame.filename).is_relative_to(Path(__file__).parent)
        and not Path(frame.filename).is_relative_to(sysconfig.get_path("stdlib"))
    ]
    place = f" (at {Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
    return f"{kind}{' '.join(str(error).split()):.400}{place}"
