"""Turning SIGTERM, SIGUSR1 and Ctrl-C into a checkpoint at the end of the current step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import torch
import torch.distributed as dist

from sparsetrain.base import ranks
from sparsetrain.errors import Interrupted as Interrupted

_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]
_DEFERRING: ContextVar["Interruptions | None"] = ContextVar("interruptions", default=None)


def received_signal() -> int:
    """The signal that this rank is putting off, or 0. Long work can ask, and stop early."""
    current = _DEFERRING.get()
    return 0 if current is None else current.received


class Interruptions:
    """Puts signals off, so that all ranks, and all runs of a process, stop at the end of a step."""

    def __init__(self) -> None:
        self.received = 0
        self._is_handling = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Note signals instead of dying of them. A second Ctrl-C stops at once.

        Runs that take turns inside such a block each have a context of their own. One that is
        outside its own block, as when it loads its data, has nothing to save and stops at once.
        """
        with ExitStack() as stack:
            stack.callback(_DEFERRING.reset, _DEFERRING.set(self))
            if threading.current_thread() is threading.main_thread() and not self._is_handling:
                self._is_handling = True
                stack.callback(setattr, self, "_is_handling", False)
                for number in _SIGNALS:
                    stack.callback(signal.signal, number, signal.signal(number, self._note))
            yield

    def agree(self, wants_checkpoint: bool = False) -> tuple[int, bool]:
        """The signal that any rank received, or 0, and whether any wants a checkpoint."""
        if (group := ranks.host_group()) is None:
            return self.received, wants_checkpoint
        votes = torch.tensor([self.received, wants_checkpoint])
        dist.all_reduce(votes, dist.ReduceOp.MAX, group=group)
        return int(votes[0]), bool(votes[1])

    def _note(self, number: int, _frame: object) -> None:
        # torchrun passes a Ctrl-C on, so there each rank gets two.
        if number == self.received == signal.SIGINT and ranks.world_size() == 1:
            raise KeyboardInterrupt
        is_first, self.received = not self.received, self.received or number
        if is_first and _DEFERRING.get() is None:
            raise Interrupted(number)
