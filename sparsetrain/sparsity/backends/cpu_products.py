"""A layer's products on the CPU kernels, from stock layouts to stock layouts.

This serves passes that a LayoutMode cannot: compiled ones, those whose weight is computed from the
stored one, and those that need the weight's dense gradient. That gradient comes from PyTorch's
kernel, and the output and the input's gradient from ours.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsetrain.kernels import costs, operators
from sparsetrain.kernels.dense_layer import DenseLayer, Gradients
from sparsetrain.kernels.index import SparseWeight
from sparsetrain.kernels.layout import SMALLEST_BATCH_LAST, to_stock_layout
from sparsetrain.kernels.stock_gradients import is_ordinary, stock_gradients

UNSUITED = "the CPU kernels take only symmetric zero padding, and weights in a stock layout"
NOT_FLOAT32 = "the CPU kernels take only plain float32 inputs, outside autocast"
OUTSIDE_MASK = "its weight has changed since its mask was derived from it"
#: With a dense weight gradient only two of a step's three products gain, and pay for all overheads.
_FOR_TWO_PRODUCTS = 3 / 2


def wins(
    index: SparseWeight,
    shape: Sequence[int],
    channels_last: bool,
    is_training: bool,
    is_dense_gradient: bool,
) -> bool:
    """Ask the cost rule about an input of this shape. One that does not fit the layer loses."""
    burden, surcharge = _FOR_TWO_PRODUCTS if is_dense_gradient else 1, index.surcharge
    index.surcharge = burden * surcharge
    try:
        if index.is_linear:
            fits = tuple(shape[-1:]) == (index.inputs,)
            return fits and costs.linear_wins(index, math.prod(shape[:-1]), is_training)
        if len(shape) != 4 or shape[1] != index.inputs:
            return False
        batch, channels, height, width = index.output_shape(shape)
        if min(height, width) < 1:
            return False
        if batch < SMALLEST_BATCH_LAST:
            return costs.small_batch_wins(index, batch * height * width, channels_last, is_training)
        moved = int(burden * (math.prod(shape) + batch * channels * height * width))
        return costs.convolution_wins(index, batch, height * width, moved, is_training)
    finally:
        index.surcharge = surcharge


def strays(weight: Tensor, index: SparseWeight) -> bool:
    """Whether the weight is non-zero anywhere outside the mask."""
    return bool(weight.detach().bool().gt(index.mask).count_nonzero())


def output(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: SparseWeight,
    channels_last: bool,
    may_write: bool = False,
    is_resting: bool = False,
) -> Tensor:
    """Compute the output, unseen by autograd. `is_resting` keeps the values for the next call."""
    weight = weight if is_resting else _like_index(weight, index)
    result = operators.output(inputs, weight, bias, index, channels_last, may_write, is_resting)
    return _in_stock_layout(result, index, channels_last)


def _in_stock_layout(result: Tensor, index: SparseWeight, channels_last: bool) -> Tensor:
    is_stock = index.is_linear or len(result) < SMALLEST_BATCH_LAST
    return result if is_stock else to_stock_layout(result, channels_last)


def gradients(
    gradient: Tensor,
    inputs: Tensor,
    weight: Tensor,
    index: SparseWeight,
    channels_last: bool,
    needed: Sequence[bool],
    is_dense_gradient: bool,
) -> Gradients:
    """Compute the `needed` ones of the input's gradient and the weight's."""
    for_input, for_weight = needed
    for_kept = for_weight and not is_dense_gradient
    of_input = of_weight = None
    if for_input or for_kept:
        of_input, of_weight = operators.gradients(
            gradient, inputs, _like_index(weight, index), index, channels_last, for_input, for_kept
        )
    if for_weight and is_dense_gradient:
        _, of_weight = DenseLayer.of(index).gradients(gradient, inputs, weight, False, True)
    if of_input is not None:
        of_input = _in_stock_layout(of_input, index, channels_last)
    return of_input, of_weight


def _like_index(weight: Tensor, index: SparseWeight) -> Tensor:
    """The index holds positions in the stored weight, and a computed one may have other strides."""
    if weight.stride() == index.mask.stride():
        return weight.detach()
    return torch.empty_like(index.mask, dtype=weight.dtype).copy_(weight.detach())


def differentiable(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: SparseWeight,
    channels_last: bool,
    is_dense_gradient: bool,
) -> Tensor:
    """Run a layer on a weight that is zero where pruned."""
    result: Tensor = _Product.apply(inputs, weight, bias, index, channels_last, is_dense_gradient)
    return result


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
        ctx.save_for_backward(inputs, weight, bias)
        ctx.index, ctx.channels_last, ctx.is_dense_gradient = rest
        return output(inputs, weight, bias, ctx.index, ctx.channels_last)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        saved, index, needed = ctx.saved_tensors, ctx.index, ctx.needs_input_grad
        if not is_ordinary(gradient):
            found = stock_gradients(DenseLayer.of(index).output, saved, needed, gradient)
            return *found, None, None, None
        inputs, weight, _ = saved
        with torch.autocast("cpu", enabled=False):
            of_input, of_weight = gradients(
                gradient,
                inputs,
                weight,
                index,
                ctx.channels_last,
                needed[:2],
                ctx.is_dense_gradient,
            )
        of_bias = operators.bias_gradient(gradient, index.is_linear) if needed[2] else None
        return of_input, of_weight, of_bias, None, None, None
