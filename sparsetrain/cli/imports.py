"""Keeping Python's garbage collector away from the libraries that a command loads."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Exempt all that exists at the end of this block from garbage collection.

    PyTorch's modules hold some hundred thousand objects that live as long as the process. The
    collector would walk them again and again: while they load, after each stage, and at the exit.
    A program that has loaded PyTorch already is left as it is, since it may hold tensors.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()
