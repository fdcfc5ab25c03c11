"""The sparse convolution, and the `torch.library` operators that train it.

They trust their index, so only a `SparseWeight` made for the same weight may supply it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsetrain.kernels import products
from sparsetrain.kernels.geometry import Geometry, routes
from sparsetrain.kernels.index import SparseWeight
from sparsetrain.kernels.kept_values import gathered
from sparsetrain.kernels.layout import (
    as_operand,
    empty_in_kernel_layout,
    is_batch_last,
    kernel_strides,
    to_kernel_layout,
)
from sparsetrain.kernels.rows import SparseRows
from sparsetrain.kernels.stock_gradients import is_ordinary, stock_gradients
from sparsetrain.kernels.tiles import ABSENT

Array = Any
_library = torch.library.Library("sparsetrain", "DEF")
_library.define(
    "conv2d(Tensor input, Tensor weight, Tensor? bias, Tensor[] rows, int[] geometry) -> Tensor"
)
_library.define(
    "conv2d_backward(Tensor gradient, Tensor input, Tensor weight, Tensor[] rows, int[] geometry, "
    "bool for_input) -> (Tensor, Tensor)"
)


def conv2d(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: SparseWeight,
    may_write: bool = False,
) -> Tensor:
    """The result is in the kernels' layout. `may_write` is as for `linear`."""
    if not torch.is_grad_enabled():
        values = index.resting_values(weight, index.by_output, may_write)
        return _convolved(inputs, index.outputs, bias, index.by_output, values, index.geometry)
    if may_write:
        index.zero_pruned(weight)
    result: Tensor = _Convolution.apply(inputs, weight, bias, index)
    return result


def as_tensors(rows: SparseRows) -> list[Tensor]:
    return [torch.from_numpy(array) for array in rows]


def _as_rows(tensors: Sequence[Tensor]) -> SparseRows:
    return SparseRows(*(tensor.numpy() for tensor in tensors))


def _geometry(sides: Sequence[int]) -> Geometry:
    return Geometry(*zip(sides[::2], sides[1::2], strict=True))


def _convolved(
    inputs: Tensor,
    channels: int,
    bias: Tensor | None,
    rows: SparseRows,
    values: Array,
    geometry: Geometry,
) -> Tensor:
    inputs, (batch, _, height, width) = to_kernel_layout(inputs), inputs.shape
    outputs = empty_in_kernel_layout((batch, channels, *geometry.output_size((height, width))))
    route, _ = routes(geometry, (height, width))
    products.multiply(as_operand(inputs), as_operand(outputs), batch, route, rows, values, bias)
    return outputs


def _forward(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, tensors: list[Tensor], geometry: list[int]
) -> Tensor:
    rows = _as_rows(tensors)
    return _convolved(inputs, len(weight), bias, rows, gathered(weight, rows), _geometry(geometry))


def _backward(
    gradient: Tensor,
    inputs: Tensor,
    weight: Tensor,
    tensors: list[Tensor],
    geometry: list[int],
    for_input: bool,
) -> tuple[Tensor, Tensor]:
    """The rows go by input if the input's gradient is wanted, and otherwise by output."""
    gradient, inputs = to_kernel_layout(gradient), to_kernel_layout(inputs)
    forward, backward = routes(_geometry(geometry), (inputs.shape[2], inputs.shape[3]))
    if for_input:
        of_input, route = empty_in_kernel_layout(inputs.shape), backward
        operands = as_operand(gradient), as_operand(of_input), as_operand(inputs)
    else:
        of_input, route = inputs.new_empty(0), forward
        operands = as_operand(inputs), ABSENT, as_operand(gradient)
    rows = _as_rows(tensors)
    return of_input, products.weight_gradient(*operands, len(inputs), route, rows, weight)


def _fake_output(inputs: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    batch, _, height, width = inputs.shape
    shape = batch, len(weight), *_geometry(rest[-1]).output_size((height, width))
    return inputs.new_empty_strided(shape, kernel_strides(shape))


def _fake_gradients(_: Tensor, inputs: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    of_input = inputs.new_empty_strided(inputs.shape, kernel_strides(inputs.shape))
    return of_input if rest[-1] else inputs.new_empty(0), torch.empty_like(weight)


_library.impl("conv2d", _forward, "CPU")
_library.impl("conv2d_backward", _backward, "CPU")
torch.library.register_fake("sparsetrain::conv2d", _fake_output, lib=_library)
torch.library.register_fake("sparsetrain::conv2d_backward", _fake_gradients, lib=_library)
_conv2d = torch.ops.sparsetrain.conv2d.default
_conv2d_backward = torch.ops.sparsetrain.conv2d_backward.default


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, index: SparseWeight
    ) -> Any:
        ctx.save_for_backward(inputs, weight, bias)
        ctx.index = index
        return _conv2d(inputs, weight, bias, as_tensors(index.by_output), index.flat_window)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (inputs, weight, bias), index = ctx.saved_tensors, ctx.index
        for_input, for_weight, for_bias, _ = ctx.needs_input_grad
        if not is_ordinary(gradient):

            def dense(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
                weight, (_, stride, padding, dilation) = (
                    torch.where(index.mask, weight, 0),
                    index.geometry,
                )
                return functional.conv2d(
                    inputs.contiguous(),
                    weight.contiguous(),
                    bias,
                    stride,
                    padding,
                    dilation,
                    index.groups,
                )

            return *stock_gradients(
                dense, (inputs, weight, bias), ctx.needs_input_grad, gradient
            ), None

        gradient = to_kernel_layout(gradient)
        rows = as_tensors(index.by_input if for_input else index.by_output)
        of_input, of_weight = _conv2d_backward(
            gradient, inputs, weight, rows, index.flat_window, for_input
        )
        return (
            of_input if for_input else None,
            index.note_gradient(of_weight) if for_weight else None,
            _sum_by_channel(gradient) if for_bias else None,
            None,
        )


def _sum_by_channel(gradient: Tensor) -> Tensor:
    if is_batch_last(gradient):  # In the order of memory, which is several times as fast.
        return gradient.permute(2, 3, 1, 0).sum((0, 1)).sum(1)
    return gradient.sum((0, 2, 3))
