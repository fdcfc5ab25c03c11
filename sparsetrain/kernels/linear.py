"""The sparse linear layer, on inputs of any shape. It takes and gives stock layouts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsetrain.kernels import products
from sparsetrain.kernels.geometry import ONE_PIXEL
from sparsetrain.kernels.index import SparseWeight
from sparsetrain.kernels.kept_values import gathered
from sparsetrain.kernels.rows import WIDEST_BLOCK
from sparsetrain.kernels.simd import FLOAT_BYTES
from sparsetrain.kernels.stock_gradients import is_ordinary, stock_gradients
from sparsetrain.kernels.tiles import ABSENT, Operand

#: Up to this many examples go one by one, since they would leave most of a tile empty.
MOST_ONE_BY_ONE = 3


def linear(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: SparseWeight,
    may_write: bool = False,
) -> Tensor:
    """Run a linear layer on its kept weights.

    With `may_write`, the weight's pruned entries are zeroed, as when a masked layer reads it.
    """
    if torch.is_grad_enabled():
        if may_write:
            index.zero_pruned(weight)
        result: Tensor = _Linear.apply(inputs, weight, bias, index)
        return result
    inputs, batch = inputs.contiguous(), inputs.numel() // index.inputs
    outputs = inputs.new_empty((*inputs.shape[:-1], index.outputs))
    operands = _operand(inputs), _operand(outputs)
    if batch <= MOST_ONE_BY_ONE and index.inputs <= WIDEST_BLOCK:
        rows = index.in_whole_rows
        values = index.resting_values(weight, rows, may_write)
        products.multiply_each(*operands, batch, rows, values, bias)
    else:
        values = index.resting_values(weight, index.by_output, may_write)
        products.multiply(*operands, batch, ONE_PIXEL, index.by_output, values, bias)
    return outputs


def _operand(tensor: Tensor) -> Operand:
    features = tensor.shape[-1]
    return Operand(tensor.data_ptr(), features, 0, FLOAT_BYTES, features * FLOAT_BYTES)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, index: SparseWeight
    ) -> Tensor:
        # Like PyTorch's own layer, a frozen one does not keep its input.
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight, bias)
        ctx.index, ctx.shape, ctx.batch = index, inputs.shape, inputs.numel() // index.inputs
        inputs, rows = inputs.contiguous(), index.by_output
        outputs = inputs.new_empty((*inputs.shape[:-1], index.outputs))
        operands = _operand(inputs), _operand(outputs)
        products.multiply(*operands, ctx.batch, ONE_PIXEL, rows, gathered(weight, rows), bias)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (inputs, weight, bias), index = ctx.saved_tensors, ctx.index
        for_input, for_weight, for_bias, _ = ctx.needs_input_grad
        if not is_ordinary(gradient):

            def dense(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
                weight = torch.where(index.mask, weight, 0)
                return functional.linear(
                    inputs, weight.t() if index.is_transposed else weight, bias
                )

            if inputs is None:  # It was not saved, and its gradient is the same at zero.
                inputs = weight.new_zeros(ctx.shape, requires_grad=True)
            return *stock_gradients(
                dense, (inputs, weight, bias), ctx.needs_input_grad, gradient
            ), None

        gradient, walk = gradient.contiguous(), (ctx.batch, ONE_PIXEL)
        of_input = gradient.new_empty(ctx.shape) if for_input else None
        of_bias = gradient.view(-1, index.outputs).sum(0) if for_bias else None
        if not for_weight:
            if of_input is not None:
                values = gathered(weight, index.by_input)
                products.multiply(
                    _operand(gradient), _operand(of_input), *walk, index.by_input, values
                )
            return of_input, None, of_bias, None
        inputs = inputs.contiguous()
        if of_input is None:
            operands, rows = (_operand(inputs), ABSENT, _operand(gradient)), index.by_output
        else:
            operands, rows = (
                (_operand(gradient), _operand(of_input), _operand(inputs)),
                index.by_input,
            )
        of_weight = products.weight_gradient(*operands, *walk, rows, weight)
        return of_input, index.note_gradient(of_weight), of_bias, None
