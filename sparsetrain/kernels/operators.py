"""The sparse linear layer and the sparse convolution, with their gradients.

A linear layer takes inputs of any shape, and gives contiguous results. A convolution gives its
results in the kernels' layout. Both trust their index, which must be made for the same weight.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsetrain.kernels import products
from sparsetrain.kernels.index import SparseWeight
from sparsetrain.kernels.kept_values import reordered
from sparsetrain.kernels.layout import is_batch_last, to_kernel_layout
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
    if torch.is_grad_enabled():
        result: Tensor = _Product.apply(inputs, weight, bias, index, may_write)
        return result
    is_few = index.is_linear and inputs.numel() <= MOST_ONE_BY_ONE * index.inputs
    if is_few and index.inputs <= WIDEST_BLOCK:
        outputs, rows = inputs.new_empty(index.output_shape(inputs.shape)), index.in_whole_rows
        values = index.resting_values(weight, rows, may_write)
        products.multiply_each(inputs.contiguous(), outputs, rows, values, bias)
        return outputs
    return _forward(inputs, index.resting_values(weight, index.by_output, may_write), bias, index)


def gradients(
    gradient: Tensor,
    inputs: Tensor,
    weight: Tensor,
    index: SparseWeight,
    for_input: bool,
    for_weight: bool,
    kept: Array | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of the input and of the weight, or None for one that is not wanted.

    Without `for_weight`, only the shape of `inputs` is read. `kept` spares gathering the weight's
    kept values again.
    """
    gradient = _laid_out(gradient, index)
    if not for_input:
        if not for_weight:
            return None, None
        plan = index.plan(inputs.shape)
        return None, products.weight_gradient(plan, _laid_out(inputs, index), gradient, weight)
    plan = index.plan(inputs.shape, is_backward=True)
    of_input = allocate(plan.shape, plan.strides)
    values = reordered(index.kept_values(weight) if kept is None else kept, plan.rows)
    if not for_weight:
        products.multiply(plan, gradient, of_input, values)
        return of_input, None
    inputs = _laid_out(inputs, index)
    return of_input, products.both_gradients(plan, gradient, of_input, inputs, values, weight)


def _forward(inputs: Tensor, values: Array, bias: Tensor | None, index: SparseWeight) -> Tensor:
    plan = index.plan(inputs.shape)
    outputs = allocate(plan.shape, plan.strides)
    products.multiply(plan, _laid_out(inputs, index), outputs, values, bias)
    return outputs


def _laid_out(tensor: Tensor, index: SparseWeight) -> Tensor:
    return tensor.contiguous() if index.is_linear else to_kernel_layout(tensor)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        index: SparseWeight,
        may_write: bool,
    ) -> Tensor:
        # Like PyTorch's own linear layer, a frozen layer does not keep its input.
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight, bias)
        ctx.index, ctx.shape, ctx.kept = index, inputs.shape, index.kept_values(weight, may_write)
        return _forward(inputs, reordered(ctx.kept, index.by_output), bias, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (inputs, weight, bias), index = ctx.saved_tensors, ctx.index
        for_input, for_weight, for_bias, *_ = ctx.needs_input_grad
        if inputs is None:  # It was not saved, and its gradient is the same at zero.
            inputs = weight.new_zeros(()).expand(ctx.shape).requires_grad_()
        if not is_ordinary(gradient):
            dense, tensors = partial(_dense, index), (inputs, weight, bias)
            return *stock_gradients(dense, tensors, ctx.needs_input_grad, gradient), None, None
        gradient = _laid_out(gradient, index)
        of_input, of_weight = gradients(
            gradient, inputs, weight, index, for_input, for_weight, ctx.kept
        )
        return (
            of_input,
            None if of_weight is None else index.note_gradient(of_weight),
            _sum_by_channel(gradient, index) if for_bias else None,
            None,
            None,
        )


def _dense(index: SparseWeight, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = torch.where(index.mask, weight, 0)
    if index.is_linear:
        return functional.linear(inputs, weight.t() if index.is_transposed else weight, bias)
    settings = *index.geometry[1:], index.groups
    return functional.conv2d(inputs.contiguous(), weight.contiguous(), bias, *settings)


def _sum_by_channel(gradient: Tensor, index: SparseWeight) -> Tensor:
    if index.is_linear:
        return gradient.view(-1, index.outputs).sum(0)
    if is_batch_last(gradient):  # In the order of memory, which is several times as fast.
        return gradient.permute(2, 3, 1, 0).sum((0, 1)).sum(1)
    return gradient.sum((0, 2, 3))
