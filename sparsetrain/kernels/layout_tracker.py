"""The activations of one forward pass that are in the kernels' layout and not in their own.

We call them unsettled. Settling one gives the very same Python object the memory and the strides
that it would have on dense kernels. No view is ever taken of an unsettled tensor, so whoever holds
it sees every later write, as they would have.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import TensorWeakRef

from sparsetrain.base.torch_internals.tensors import has_storage, untracked_alias
from sparsetrain.kernels.layout import (
    entered,
    gradient_for_kernels,
    gradient_for_others,
    left,
    to_stock_layout,
)


@dataclass
class _Entry:
    tensor: TensorWeakRef
    shape: torch.Size
    channels_last: bool
    """Whether dense kernels would have made it channels-last."""
    is_lent: bool = False
    is_hidden: bool = True
    settled: Tensor | None = None


class LayoutTracker:
    def __init__(self) -> None:
        # The key is the storage, since a custom autograd function can return an alias that we never
        # saw made.
        self._entries: WeakKeyDictionary[UntypedStorage, _Entry] = WeakKeyDictionary()

    def is_empty(self) -> bool:
        return not self._entries

    def adopt(self, tensor: Tensor, channels_last: bool) -> Tensor:
        """Track a new result, which nobody else holds yet, and return the tensor to use."""
        tensor = entered(tensor, channels_last)
        # With an axis of length 1 the stock layouts look alike, and only PyTorch knows which of
        # them each later operation would choose.
        if 1 in tensor.shape[1:]:
            return left(tensor, channels_last)
        entry = _Entry(TensorWeakRef(tensor), tensor.shape, channels_last)
        self._entries[tensor.untyped_storage()] = entry
        return tensor

    def holds(self, value: Any) -> bool:
        """Whether `value` is an unsettled tensor."""
        entry = self._entry(value)
        return entry is not None and entry.settled is None and entry.tensor() is value

    def may_overwrite(self, value: Any) -> bool:
        return self.holds(value) and not self._entries[value.untyped_storage()].is_lent

    def is_channels_last(self, tensor: Tensor) -> bool:
        return self._entries[tensor.untyped_storage()].channels_last

    def stays_unsettled(self, tensor: Tensor) -> Callable[[], bool]:
        """Return a later test of whether the tensor was ever settled.

        If it was not by the end of the pass, no other code has hooked it or still holds it.
        """
        entry = self._entries[tensor.untyped_storage()]
        return lambda: entry.is_hidden

    def lend(self, tensor: Tensor) -> Tensor:
        """Return an alias to give to an operation that may save it for the backward pass.

        Autograd then keeps no unsettled tensor alive, so any that outlives the pass is the user's.
        A tensor that has been lent may no longer be overwritten in this layout.
        """
        if not torch.is_grad_enabled():
            return tensor
        self._entries[tensor.untyped_storage()].is_lent = True
        return untracked_alias(tensor)

    def stock_copy(self, tensor: Tensor) -> Tensor:
        return left(tensor, self.is_channels_last(tensor))

    def settle(self, value: Any) -> None:
        if (entry := self._entry(value)) is not None:
            self._settle(entry, value)
            value.data = entry.settled

    def settle_all(self) -> None:
        for entry in list(self._entries.values()):
            if entry.settled is None and (tensor := entry.tensor()) is not None:
                self._settle(entry, tensor)

    def _entry(self, value: Any) -> _Entry | None:
        if not (isinstance(value, Tensor) and value.dim() == 4 and has_storage(value)):
            return None
        entry = self._entries.get(value.untyped_storage())
        return entry if entry is not None and entry.shape == value.shape else None

    def _settle(self, entry: _Entry, source: Tensor) -> None:
        if entry.settled is not None:
            return
        entry.is_hidden = False
        with torch.inference_mode(source.is_inference()):
            entry.settled = to_stock_layout(source.detach(), entry.channels_last)
        if (tensor := entry.tensor()) is None:
            return
        tensor.data = entry.settled
        if tensor.grad_fn is not None:
            _convert_gradients(tensor, entry.channels_last)


def _convert_gradients(tensor: Any, channels_last: bool) -> None:
    """Convert a settled tensor's gradient to the stock layout, and back for the kernels.

    The user's hooks run between the two conversions, and so see the stock layout.
    """

    def for_hooks(gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else gradient_for_others(gradient, channels_last)

    def for_kernels(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        first, *others = gradients
        return None if first is None else gradient_for_kernels(first), *others

    tensor.register_hook(unserializable_hook(for_hooks))
    if tensor.output_nr == 0:
        tensor.grad_fn.register_prehook(for_kernels)
