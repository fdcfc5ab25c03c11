"""How a command talks to its user: short messages for what the user can mend."""

import errno
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console

from sparsetrain.base import out_of_memory, secrets
from sparsetrain.errors import UsageError


def is_under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def is_first_process() -> bool:
    """Whether this is rank 0. torchrun's variables tell, even before the ranks have met."""
    return os.environ.get("RANK", "0") == "0"


def make_console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file's name need not be valid text.
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console(quiet=not is_first_process(), markup=False, highlight=False, soft_wrap=True)


def explain(error: BaseException) -> str | None:
    """A message for an error that needs no traceback."""
    if isinstance(error, UsageError):
        return str(error)
    if out_of_memory.is_out_of_memory(error):
        return out_of_memory.explanation(error)
    if isinstance(error, RuntimeError) and "does not have a deterministic" in str(error):
        operation = str(error).partition(" does not have")[0].rpartition("\n")[2]
        return (
            f"{operation} has no deterministic form here, so train.deterministic=true stops the "
            "run. With train.deterministic=auto it goes on, and is recorded as not repeatable."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"The disk is full ({error.strerror}). The last good state is kept. Free some space, "
            "then run the same command again."
        )
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}."
    return None


def say(text: str) -> None:
    if is_first_process():
        print(printable(text), file=sys.stderr)


def printable(text: str) -> str:
    """`text` without secrets, and with escapes for the bytes of a name that are not UTF-8."""
    return secrets.scrubbed(text).encode(errors="backslashreplace").decode()


@contextmanager
def noting_warnings(note: Callable[[str], None]) -> Iterator[None]:
    """Pass each warning that is shown to `note` as well, as one line."""
    show = warnings.showwarning

    def show_and_note(message: Warning | str, *arguments: Any, **options: Any) -> None:
        note(printable(" ".join(str(message).split())))
        show(message, *arguments, **options)

    with warnings.catch_warnings():  # It also forgets which ones an earlier job has shown.
        warnings.showwarning = show_and_note
        yield


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@contextmanager
def plain_messages() -> Iterator[None]:
    handler, logger = logging.StreamHandler(), logging.getLogger("sparsetrain")
    logger.setLevel(logging.INFO if is_first_process() else logging.ERROR)
    handler.setFormatter(_PrintableFormatter())
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
            yield
    finally:
        logger.removeHandler(handler)
