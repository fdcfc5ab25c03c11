"""The sparse linear layer and the sparse convolution, with their gradients.

A linear layer takes inputs of any shape, and gives contiguous results. A convolution gives its
results in the kernels' layout, or for a small batch in the stock one. Both trust their index, which
must be made for the same weight.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsetrain.kernels import products
from sparsetrain.kernels.batch_norm import channel_sums
from sparsetrain.kernels.dense_layer import DenseLayer, Gradients
from sparsetrain.kernels.index import SparseWeight
from sparsetrain.kernels.kept_values import reordered
from sparsetrain.kernels.layout import SMALLEST_BATCH_LAST, to_kernel_layout
from sparsetrain.kernels.memory import allocate
from sparsetrain.kernels.rows import WIDEST_BLOCK
from sparsetrain.kernels.stock_gradients import is_ordinary, stock_gradients

Array = Any
#: Up to this many examples go one by one, since they would leave most of a tile empty.
MOST_ONE_BY_ONE = 3


def product(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: SparseWeight,
    may_write: bool = False,
) -> Tensor:
    """Run a layer on its kept weights.

    With `may_write`, the weight's pruned entries are zeroed, as when a masked layer reads it.
    """
    channels_last = index.answers_channels_last(inputs)
    if not torch.is_grad_enabled():
        return output(inputs, weight, bias, index, channels_last, may_write, is_resting=True)
    result: Tensor = _Product.apply(inputs, weight, bias, index, channels_last, may_write)
    return result


def output(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: SparseWeight,
    channels_last: bool,
    may_write: bool,
    is_resting: bool,
) -> Tensor:
    """Compute the output, unseen by autograd. `is_resting` keeps the values for the next call."""
    is_few = index.is_linear and inputs.numel() <= MOST_ONE_BY_ONE * index.inputs
    one_by_one = is_resting and is_few and index.inputs <= WIDEST_BLOCK
    rows = index.in_whole_rows if one_by_one else index.by_output
    if is_resting:
        values = index.resting_values(weight, rows, may_write)
    else:
        values = reordered(index.kept_values(weight, may_write), rows)
    if not one_by_one:
        return _forward(inputs, values, bias, index, channels_last)
    outputs = inputs.new_empty(index.output_shape(inputs.shape))
    products.multiply_each(inputs.contiguous(), outputs, rows, values, bias)
    return outputs


def gradients(
    gradient: Tensor,
    inputs: Tensor,
    weight: Tensor,
    index: SparseWeight,
    channels_last: bool,
    for_input: bool,
    for_weight: bool,
    kept: Array | None = None,
) -> Gradients:
    """Return the gradients of the input and of the weight, or None for one that is not wanted.

    Without `for_weight`, only the shape of `inputs` is read. `kept` spares gathering the weight's
    kept values again.
    """
    if not (for_input or for_weight):
        return None, None
    gradient = _laid_out(gradient, index, channels_last)
    inputs = _laid_out(inputs, index, channels_last) if for_weight else inputs
    plan = index.plan(inputs.shape, channels_last, is_backward=for_input)
    if not for_input:
        return None, products.weight_gradient(plan, inputs, gradient, weight)
    of_input = allocate(plan.shape, plan.strides)
    values = reordered(index.kept_values(weight) if kept is None else kept, plan.rows)
    if not for_weight:
        products.multiply(plan, gradient, of_input, values)
        return of_input, None
    return of_input, products.both_gradients(plan, gradient, of_input, inputs, values, weight)


def bias_gradient(gradient: Tensor, is_linear: bool) -> Tensor:
    """Sum an output's gradient that is in a stock layout."""
    return gradient.reshape(-1, gradient.shape[-1]).sum(0) if is_linear else gradient.sum((0, 2, 3))


def _forward(
    inputs: Tensor, values: Array, bias: Tensor | None, index: SparseWeight, channels_last: bool
) -> Tensor:
    plan = index.plan(inputs.shape, channels_last)
    outputs = allocate(plan.shape, plan.strides)
    products.multiply(plan, _laid_out(inputs, index, channels_last), outputs, values, bias)
    return outputs


def _goes_batch_last(tensor: Tensor, index: SparseWeight) -> bool:
    return not index.is_linear and tensor.shape[0] >= SMALLEST_BATCH_LAST


def _laid_out(tensor: Tensor, index: SparseWeight, channels_last: bool) -> Tensor:
    if _goes_batch_last(tensor, index):
        return to_kernel_layout(tensor)
    if channels_last and not index.is_linear:
        return tensor.contiguous(memory_format=torch.channels_last)
    return tensor.contiguous()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        index: SparseWeight,
        channels_last: bool,
        may_write: bool,
    ) -> Tensor:
        # Like PyTorch's own linear layer, a frozen layer does not keep its input.
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight, bias)
        ctx.index, ctx.shape, ctx.channels_last = index, inputs.shape, channels_last
        ctx.kept = index.kept_values(weight, may_write)
        return _forward(inputs, reordered(ctx.kept, index.by_output), bias, index, channels_last)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (inputs, weight, bias), index = ctx.saved_tensors, ctx.index
        for_input, for_weight, for_bias, *_ = ctx.needs_input_grad
        if inputs is None:  # It was not saved, and its gradient is the same at zero.
            inputs = weight.new_zeros(()).expand(ctx.shape).requires_grad_()
        if not is_ordinary(gradient):
            dense, tensors = partial(_dense, index), (inputs, weight, bias)
            found = stock_gradients(dense, tensors, ctx.needs_input_grad, gradient)
            return *found, None, None, None
        gradient = _laid_out(gradient, index, ctx.channels_last)
        of_input, of_weight = gradients(
            gradient, inputs, weight, index, ctx.channels_last, for_input, for_weight, ctx.kept
        )
        of_weight = None if of_weight is None else index.note_gradient(of_weight)
        of_bias = None
        if for_bias and _goes_batch_last(gradient, index):
            of_bias = channel_sums(gradient)
        elif for_bias:
            of_bias = bias_gradient(gradient, index.is_linear)
        return of_input, of_weight, of_bias, None, None, None


def _dense(index: SparseWeight, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = torch.where(index.mask, weight, 0).contiguous()
    return DenseLayer.of(index).output(inputs.contiguous(), weight, bias)
