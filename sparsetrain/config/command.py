"""How a command talks to its user: short messages for what the user can mend."""

import argparse
import errno
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console

from sparsetrain.config.composing import groups
from sparsetrain.errors import UsageError
from sparsetrain.training.hardware import leave_ranks
from sparsetrain.training.interruptions import Interrupted

_RESUME = "Run the same command again to go on."


def overrides_parser(name: str, description: str, listed: Sequence[str]) -> argparse.ArgumentParser:
    """For a command that takes Hydra's overrides. Its help lists the choices of some groups."""
    parser = argparse.ArgumentParser(
        prog=f"python -m sparsetrain.{name}",
        description=description,
        epilog="\n".join(f"{group}: {', '.join(groups()[group])}" for group in listed),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    parser.add_argument(
        "-cd",
        "--config-dir",
        action="append",
        default=[],
        metavar="DIR",
        help="a folder with your own exp/NAME.yaml, sweep/NAME.yaml and so on",
    )
    return parser


def is_first_process() -> bool:
    """Known from torchrun's environment, even before the ranks have met."""
    return os.environ.get("RANK", "0") == "0"


def make_console() -> Console:
    return Console(quiet=not is_first_process(), markup=False, highlight=False, soft_wrap=True)


def explain(error: BaseException) -> str | None:
    """A message for an error that needs no traceback."""
    if isinstance(error, UsageError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"The disk is full ({error.strerror}). The last good state is kept. Free some space, "
            "then run the same command again."
        )
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}."
    return None


def exit_status(action: Callable[[], int]) -> int:
    with _plain_messages():
        try:
            return action()
        except Interrupted as stop:
            _say(f"{stop} A checkpoint is saved. {_RESUME}")
            return stop.exit_status
        except KeyboardInterrupt:
            _say(f"Stopped. {_RESUME}")
            return 130
        except Exception as error:
            if (message := explain(error)) is None:
                raise
            # From every rank: the cause may be known to one only, such as a corrupt image.
            print(f"Error: {message}", file=sys.stderr)
            return 1
        finally:
            leave_ranks()


def _say(text: str) -> None:
    if is_first_process():
        print(text, file=sys.stderr)


@contextmanager
def _plain_messages() -> Iterator[None]:
    handler, logger = logging.StreamHandler(), logging.getLogger("sparsetrain")
    logger.setLevel(logging.INFO if is_first_process() else logging.ERROR)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"Warning: {message}")
            yield
    finally:
        logger.removeHandler(handler)
