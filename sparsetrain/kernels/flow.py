"""Keeping activations in the kernels' layout from one sparse layer to the next, in any model.

While a `Flow` is active it sees each of PyTorch's operations first. Only those in `indifferent`
ever get an unsettled tensor. Before any other, its arguments are settled.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsetrain.base.torch_internals import (
    is_jit_tracing,
    is_under_dispatch_mode,
    is_under_forward_ad,
    is_under_torch_func,
    without_function_modes,
)
from sparsetrain.kernels.compiler import can_run_kernels
from sparsetrain.kernels.indifferent import QUESTIONS, RULES
from sparsetrain.kernels.ledger import Ledger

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


class Flow(TorchFunctionMode):
    def __init__(self, sparse_share: float = 1) -> None:
        """`sparse_share` is the share of the model's convolutions that suit the kernels."""
        super().__init__()
        self.sparse_share = sparse_share
        self.is_idle = True
        """True until a convolution first leaves its result unsettled."""
        self.ledger = Ledger()
        self._needs_gradients = torch.is_grad_enabled()

    def __exit__(self, *exception: Any) -> None:
        TorchFunctionMode.__exit__(self, *exception)
        with without_function_modes():
            self.ledger.settle_all()

    def is_open(self) -> bool:
        """Whether results may stay unsettled here.

        Not so under activation checkpointing, which repeats its part of the pass outside the Flow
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
        if torch.compiler.is_compiling() or self.ledger.is_empty() or func in QUESTIONS:
            return func(*args, **kwargs)
        with without_function_modes():
            rule = RULES.get(func)
            if rule is not None and args and self._is_plain(args, kwargs) and self.is_open():
                result = rule(self.ledger, func, *args, **kwargs)
                if result is not NotImplemented:
                    return result
            if is_under_torch_func():  # Its wrappers hide the tensors that they hold.
                self.ledger.settle_all()
            else:
                self.settle_within((args, kwargs))
        return func(*args, **kwargs)

    def _is_plain(self, args: Any, kwargs: Any) -> bool:
        """Whether a rule may take this call: one of its first two arguments must be unsettled.

        Tensor subclasses and `out=` rule that out. Any later argument is settled here.
        """
        ledger, given = self.ledger, (*args, *kwargs.values())
        if "out" in kwargs or not any(map(ledger.holds, args[:2])):
            return False
        if any(isinstance(each, Tensor) and type(each) not in STOCK_TYPES for each in given):
            return False
        for each in given:
            if not any(each is operand and ledger.holds(each) for operand in args[:2]):
                ledger.settle(each)
        return any(map(ledger.holds, args[:2]))

    def settle_within(self, nested: Any) -> None:
        if isinstance(nested, Tensor):
            self.ledger.settle(nested)
        elif isinstance(nested, list | tuple | dict):
            for each in nested.values() if isinstance(nested, dict) else nested:
                self.settle_within(each)


def _has_saved_tensor_hooks() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("They are in use."):
            return False
    except RuntimeError:
        return True
