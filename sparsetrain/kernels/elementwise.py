"""ReLU and the residual sum, into recycled memory. Fresh memory would cost more than they do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsetrain.kernels.layout import empty_in_kernel_layout, to_kernel_layout
from sparsetrain.kernels.stock_gradients import is_ordinary

_pass_where_positive = torch.ops.aten.threshold_backward


class Relu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, in_place: bool, is_hidden: Callable[[], bool] | None
    ) -> Tensor:
        """`is_hidden` is given if a BatchNorm made the input. See `backward`."""
        ctx.is_hidden = is_hidden
        if in_place:
            ctx.mark_dirty(outputs := inputs.relu_())
        else:
            outputs = torch.clamp_min(inputs, 0, out=empty_in_kernel_layout(inputs.shape))
        ctx.save_for_backward(outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        (outputs,) = ctx.saved_tensors
        if not is_ordinary(gradient):
            return _pass_where_positive(gradient, outputs, 0), None, None
        if ctx.is_hidden is not None and ctx.is_hidden():
            # Nobody else can see the input's gradient. BatchNorm's own pass over the memory
            # then does this work too.
            ctx.next_functions[0][0].from_relu = gradient, outputs
            return None, None, None
        result = empty_in_kernel_layout(outputs.shape)
        _pass_where_positive(to_kernel_layout(gradient), outputs, 0, grad_input=result)
        return result, None, None


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        return torch.add(first, second, out=empty_in_kernel_layout(first.shape))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient
