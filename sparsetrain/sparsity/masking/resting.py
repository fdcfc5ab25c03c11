"""The short way to keep a CPU weight zeroed, from one step to the next.

A small network's step is so short that the full checks of each read and each projection would cost
more than the arithmetic. So their outcome is kept, along with the little that it depends on.
"""

import torch
from torch import Tensor

from sparsetrain.base import write_watch
from sparsetrain.base.torch_internals.dispatch import is_intercepted
from sparsetrain.base.torch_internals.tensors import hook_token, version_of

INTEGERS = {
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
    torch.float32: torch.int32,
    torch.float64: torch.int64,
}


def as_integers(values: Tensor) -> Tensor:
    """View the bits of floats as integers."""
    return values.view(INTEGERS[values.dtype])


class RestingWeight:
    """A stored weight that its layer may use as it is. Its mask drops this when it changes."""

    def __init__(self, stored: Tensor, buffers: dict[str, Tensor], gate: Tensor) -> None:
        self._watch, self._buffers, self.gate = write_watch.Watch(stored), buffers, gate
        self._bits, self.mask = as_integers(self._watch.values), buffers["mask"]
        self.version, (self._hooks, self._address) = version_of(self.mask), hook_token(stored)

    def settle(self, stored: Tensor) -> bool:
        """Zero the pruned entries if anyone has written to them. False if that needs more care."""
        (hooks, address), mask = hook_token(stored), self._buffers["mask"]
        if hooks is not self._hooks or address != self._address or mask is not self.mask:
            return False
        if version_of(mask) != self.version or is_intercepted() or not self._watch.is_on(stored):
            return False
        if not self._watch.is_unwritten():
            with write_watch.lock:
                self._bits.mul_(self.gate)
                self._watch.start()
        return True
