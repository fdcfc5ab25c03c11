"""Reading small results from an accelerator, many at a time.

The host has to wait for all queued work whenever it reads a value. So a mask update only notes what
it wants to know, such as whether a layer's scores are finite, and then reads it all at once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

Reader = Callable[[list[int]], None]


class DeferredReads:
    """Tensors that wait to be read from the accelerator, each with the function that wants it."""

    def __init__(self) -> None:
        self.pending: list[tuple[Tensor, Reader]] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Inside the block, `read_later` queues its reads here."""
        token = _COLLECTOR.set(self)
        try:
            yield
        finally:
            _COLLECTOR.reset(token)

    def flush(self) -> None:
        """Call each reader with its values, in the order in which they were queued."""
        queued, self.pending = self.pending, []
        if not queued:
            return
        vectors, readers = zip(*queued, strict=True)
        on_host = torch.cat([values.to(vectors[0].device) for values in vectors]).cpu()
        pieces = on_host.split([len(values) for values in vectors])
        for read, piece in zip(readers, pieces, strict=True):
            read(piece.tolist())


_COLLECTOR: ContextVar[DeferredReads | None] = ContextVar("deferred_reads", default=None)


def read_later(values: Tensor, read: Reader) -> None:
    """Call `read` with the numbers in `values`, a vector of counts or flags.

    On an accelerator, inside `DeferredReads.collecting`, the call waits for `flush`. Elsewhere it
    is made at once.
    """
    if values.is_cpu or (collector := _COLLECTOR.get()) is None:
        read(values.cpu().tolist())
    else:
        collector.pending.append((values, read))
