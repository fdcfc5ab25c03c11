"""Zeroing the pruned entries of all stored weights at once.

Anyone may have written to a stored weight, so each read of `module.weight` first zeroes its pruned
entries. On an accelerator, the first read in a forward pass does that for every layer in one
operation. A layer's own first read can then skip it, unless its weight has changed in between.
On the CPU, a weight that was zeroed is watched, and skipped until someone writes to it.
"""

import threading
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.dispatch import is_intercepted
from sparsetrain.base.torch_internals.modules import forward_hooks, own_buffers, remove_forward_hook
from sparsetrain.base.torch_internals.tensors import multiply_each, version_of
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.masking.resting import RestingWeight


def zero_together(weights: Iterable[tuple[Mask, Tensor]]) -> None:
    """Zero the pruned entries of many weights, in one operation where the device allows.

    There the bits of each weight are multiplied by 0 or 1 as integers, which also clears NaN.
    """
    bits, gates = [], []
    for mask, stored in weights:
        if mask.resting is not None and mask.resting.settle(stored):
            continue
        if stored.is_cpu:
            _zero_and_rest(mask, stored)
        elif (gate := mask.integer_gate(stored)) is None:
            mask.zero_pruned(stored)
        else:
            bits.append(stored.data.view(gate.dtype))
            gates.append(gate)
    if bits:
        multiply_each(bits, gates)


class _ForwardPass:
    def __init__(self) -> None:
        self._owners: list[object] = []
        self._zeroed: dict[Mask, object] = {}

    def has_zeroed(self, mask: Mask, stored: Tensor) -> bool:
        """Whether this read can skip zeroing. The first call zeroes all the owner's weights.

        It is True at most once for each mask, since whoever reads a weight may then write to it.
        """
        if mask.owner is not None and mask.owner not in self._owners:
            self._owners.append(mask.owner)
            # A hook may write through `.data`, which leaves no trace.
            if mask.owner.has_inner_hooks():
                return False
            # A layer that runs on a kernel may never read its weight.
            weights = [
                (other, weight)
                for other, weight in mask.owner.stored_weights()
                if other.can_hand_out(weight) and not (other.kernel and not other.kernel.reason())
            ]
            zero_together(weights)
            self._zeroed |= {zeroed: _state_of(zeroed, weight) for zeroed, weight in weights}
        return self._zeroed.pop(mask, None) == _state_of(mask, stored)


def _state_of(mask: Mask, stored: Tensor) -> object:
    return id(stored), version_of(stored), mask.revision()


class _Running(threading.local):
    forward_pass: _ForwardPass | None = None


_running = _Running()


def zero_for_reading(mask: Mask, stored: Tensor) -> None:
    if stored.is_cpu:
        _zero_and_rest(mask, stored)
    elif (current := _running.forward_pass) is None or not current.has_zeroed(mask, stored):
        mask.zero_pruned(stored)


def _zero_and_rest(mask: Mask, stored: Tensor) -> None:
    may_rest = mask.is_in_stock_layer and type(stored) is nn.Parameter and mask.can_hand_out(stored)
    if may_rest and not is_intercepted() and (gate := mask.integer_gate(stored)) is not None:
        with torch.inference_mode(False):  # Its views of the weight must serve in training too.
            mask.resting = RestingWeight(stored, own_buffers(mask), gate)
        mask.resting.settle(stored)
    else:
        mask.zero_pruned(stored)


def watch_forward_passes(model: nn.Module) -> None:
    if _begin not in forward_hooks(model, before=True):
        model.register_forward_pre_hook(_begin)
        model.register_forward_hook(_end, always_call=True)


def has_hooks(module: nn.Module) -> bool:
    return bool(forward_hooks(module, before=True) or forward_hooks(module, before=False))


def stop_watching_forward_passes(model: nn.Module) -> None:
    remove_forward_hook(model, _begin)
    remove_forward_hook(model, _end)


def _begin(*_: object) -> None:
    if not torch.compiler.is_compiling():
        _running.forward_pass = _ForwardPass()


def _end(*_: object) -> None:
    if not torch.compiler.is_compiling():
        _running.forward_pass = None
