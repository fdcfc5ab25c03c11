"""Keeping activations in the kernels' layout from one sparse layer to the next, in any model.

While a `LayoutMode` is active it sees each of PyTorch's operations first. Only those in
`layout_rules` ever get an unsettled tensor. Before any other, its arguments are settled.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsetrain.base.torch_internals.dispatch import (
    is_jit_tracing,
    is_under_dispatch_mode,
    is_under_forward_ad,
    is_under_torch_func,
    without_function_modes,
)
from sparsetrain.kernels.compiler import can_run_kernels
from sparsetrain.kernels.layout_rules import METADATA_QUERIES, RULES
from sparsetrain.kernels.layout_tracker import LayoutTracker

STOCK_TYPES = (Tensor, torch.nn.Parameter)


def needs_stock_operations() -> bool:
    """Whether something is at work that must see PyTorch's own operations, such as autocast."""
    return (
        torch.is_autocast_enabled("cpu")
        or is_jit_tracing()
        or is_under_torch_func()
        or is_under_forward_ad()
        or is_under_dispatch_mode()
        or not can_run_kernels()
    )


class LayoutMode(TorchFunctionMode):
    def __init__(self, sparse_share: float = 1) -> None:
        """`sparse_share` is the share of the model's convolutions that suit the kernels."""
        super().__init__()
        self.sparse_share = sparse_share
        self.is_idle = True
        """True until a convolution first leaves its result unsettled."""
        self.tracker = LayoutTracker()
        self._needs_gradients = torch.is_grad_enabled()

    def __exit__(self, *exception: Any) -> None:
        TorchFunctionMode.__exit__(self, *exception)
        with without_function_modes():
            self.tracker.settle_all()

    def is_open(self) -> bool:
        """Whether results may stay unsettled here.

        Not so under activation checkpointing, which repeats its part of the pass outside the mode
        and must find the same operations. It works with hooks on saved tensors, or from inside a
        custom autograd function, where gradients are off.
        """
        return (
            torch.is_grad_enabled() == self._needs_gradients
            and not needs_stock_operations()
            and not (self._needs_gradients and _has_saved_tensor_hooks())
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self.tracker.is_empty() or func in METADATA_QUERIES:
            return func(*args, **kwargs)
        with without_function_modes():
            rule = RULES.get(func)
            if rule is not None and args and self._is_plain(args, kwargs) and self.is_open():
                result = rule(self.tracker, func, *args, **kwargs)
                if result is not NotImplemented:
                    return result
            if is_under_torch_func():  # Its wrappers hide the tensors that they hold.
                self.tracker.settle_all()
            else:
                self.settle_within((args, kwargs))
        return func(*args, **kwargs)

    def _is_plain(self, args: Any, kwargs: Any) -> bool:
        """Whether a rule may take this call: one of its first two arguments must be unsettled.

        Tensor subclasses and `out=` rule that out. Any later argument is settled here.
        """
        tracker, given = self.tracker, (*args, *kwargs.values())
        if "out" in kwargs or not any(map(tracker.holds, args[:2])):
            return False
        if any(isinstance(value, Tensor) and type(value) not in STOCK_TYPES for value in given):
            return False
        for value in given:
            if not any(value is operand and tracker.holds(value) for operand in args[:2]):
                tracker.settle(value)
        return any(map(tracker.holds, args[:2]))

    def settle_within(self, nested: Any) -> None:
        if isinstance(nested, Tensor):
            self.tracker.settle(nested)
        elif isinstance(nested, list | tuple | dict):
            for item in nested.values() if isinstance(nested, dict) else nested:
                self.settle_within(item)


def _has_saved_tensor_hooks() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("They are in use."):
            return False
    except RuntimeError:
        return True
