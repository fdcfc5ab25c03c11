"""Keeping activations batch-last from one sparse layer to the next, in any model's forward pass.

A batch-last tensor is valid input to every PyTorch operation but `view`. While a `Flow` is active,
those that would be slow on it get a kernel of their own or a stock layout.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sparsetrain.kernels.batch_norm import BatchNorm
from sparsetrain.kernels.layout import Relayout, is_batch_last
from sparsetrain.kernels.pooling import MOST_TAPS, MaxPool
from sparsetrain.kernels.windows import Window
from sparsetrain.torch_internals import (
    as_pair,
    has_gradient_hooks,
)

_local = threading.local()


def is_ours(value: object) -> bool:
    """Whether this is a batch-last activation, and in no stock layout as well."""
    return (
        type(value) is Tensor
        and value.dim() == 4
        and value.stride(0) == 1 < value.shape[0]
        and value.shape[1:].numel() > 1
        and is_plain_float(value)
        and is_batch_last(value)
    )


def is_plain_float(tensor: Tensor | None) -> bool:
    return tensor is None or (tensor.is_cpu and tensor.dtype == torch.float32)


def current_flow() -> "Flow | None":
    flows: list[Flow] = vars(_local).setdefault("flows", [])
    return flows[-1] if flows else None


class Flow(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.channels_last = False
        """The layout that activations would have on dense kernels."""
        self._normalised: Tensor | None = None

    def __enter__(self) -> "Flow":
        vars(_local).setdefault("flows", []).append(self)
        TorchFunctionMode.__enter__(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        _local.flows.pop()
        self._normalised = None
        TorchFunctionMode.__exit__(self, *exception)

    def stock(self, value: Any) -> Any:
        return Relayout.apply(value, self.channels_last) if is_ours(value) else value

    def batch_last(self, tensor: Tensor) -> Tensor:
        result: Tensor = (
            tensor if is_batch_last(tensor) else Relayout.apply(tensor, self.channels_last)
        )
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler, kwargs = _HANDLERS.get(func), kwargs or {}
        just_normalised, self._normalised = self._normalised, None
        if handler is None or not args:
            return func(*args, **kwargs)
        if handler is Flow.relu:
            return self.relu(func, just_normalised, *args, **kwargs)
        if is_ours(args[0]) or handler in (Flow.view, Flow.mix):
            return handler(self, func, *args, **kwargs)
        return func(*args, **kwargs)

    def in_stock_layout(self, func: Any, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        return func(self.stock(inputs), *args, **kwargs)

    def view(self, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            return func(tensor, *args, **kwargs)
        except RuntimeError:  # The dense layout would have allowed it.
            return func(tensor.contiguous(), *args, **kwargs)

    def mix(self, func: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
        """Where a shortcut joins, bring the second operand to the layout of the first."""
        second: Any = args[0] if args else None
        if is_ours(first) != is_ours(second) and all(
            type(each) is Tensor and is_plain_float(each) and each.shape == first.shape
            for each in (first, second)
        ):
            args = (self.batch_last(second) if is_ours(first) else self.stock(second), *args[1:])
        return func(first, *args, **kwargs)

    def batch_norm(
        self,
        func: Any,
        inputs: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Any:
        tensors = (running_mean, running_var, weight, bias)
        given = [each for each in tensors if each is not None]
        usual = all(is_plain_float(each) and each.shape == inputs.shape[1:2] for each in given)
        if not usual or (not training and (running_mean is None or running_var is None)):
            return func(self.stock(inputs), *tensors, training, momentum, eps)
        self._normalised = BatchNorm.apply(inputs, *tensors, training, momentum, eps)
        return self._normalised

    def relu(
        self, func: Any, just_normalised: Tensor | None, inputs: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Straight after BatchNorm and in place, its backward pass can do the ReLU's too."""
        in_place = func is not functional.relu or kwargs.get("inplace")
        if inputs is not just_normalised or not in_place:
            return func(inputs, *args, **kwargs)
        node: Any = inputs.grad_fn
        if node is None or has_gradient_hooks(inputs) or inputs.retains_grad:
            return func(inputs, *args, **kwargs)
        node.rectified = True
        inputs.data.relu_()
        return inputs

    def max_pool(
        self,
        func: Any,
        inputs: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        given = (kernel_size, stride or kernel_size, padding, dilation)
        window = Window(*((as_pair(each) * 2)[:2] for each in given))
        size = window.output_size((inputs.shape[2], inputs.shape[3]))
        usual = all(2 * p <= k for p, k in zip(window.padding, window.kernel, strict=True))
        if (
            ceil_mode
            or return_indices
            or not usual
            or min(size) < 1
            or window.dilation != (1, 1)
            or window.kernel[0] * window.kernel[1] > MOST_TAPS
        ):
            return func(
                self.stock(inputs), *given, ceil_mode=ceil_mode, return_indices=return_indices
            )
        return MaxPool.apply(inputs, window)

    def adaptive_mean(self, func: Any, inputs: Tensor, output_size: Any) -> Any:
        if as_pair(output_size) != (1, 1):
            return func(self.stock(inputs), output_size)
        # Through the stored order, so that the gradient comes back batch-last.
        return inputs.permute(2, 3, 1, 0).mean((0, 1)).t().contiguous()[:, :, None, None]

    def dropout(
        self,
        func: Any,
        inputs: Tensor,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
    ) -> Any:
        """Random numbers are drawn in memory order, so draw them in the dense layout's."""
        if not training or p == 0:
            return inputs
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        factors = self.batch_last(
            func(torch.ones_like(inputs, memory_format=layout), p, True, True)
        )
        return inputs.mul_(factors) if inplace else inputs * factors


_HANDLERS: dict[Any, Callable[..., Any]] = {
    functional.batch_norm: Flow.batch_norm,
    functional.max_pool2d: Flow.max_pool,
    functional.adaptive_avg_pool2d: Flow.adaptive_mean,
    functional.dropout: Flow.dropout,
    Tensor.view: Flow.view,
    **dict.fromkeys((functional.relu, torch.relu_, Tensor.relu_), Flow.relu),
    **dict.fromkeys(
        (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__), Flow.mix
    ),
    **dict.fromkeys(
        (
            functional.conv2d,
            functional.conv_transpose2d,
            functional.avg_pool2d,
            functional.group_norm,
        ),
        Flow.in_stock_layout,
    ),
}
