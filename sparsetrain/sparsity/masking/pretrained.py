"""Knowing that a state dict is for `from_pretrained`, which needs only a stock model's keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

is_saving_pretrained = ContextVar("is_saving_pretrained", default=False)


@contextmanager
def saving_pretrained() -> Iterator[None]:
    token = is_saving_pretrained.set(True)
    try:
        yield
    finally:
        is_saving_pretrained.reset(token)
