"""Running one linear layer or 2-D convolution on the sparse kernels, wherever that wins."""

from collections.abc import Hashable
from functools import partial

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.modules import conv_padding
from sparsetrain.base.torch_internals.tensors import looks_channels_last
from sparsetrain.errors import UsageError
from sparsetrain.kernels import costs
from sparsetrain.kernels.geometry import Geometry
from sparsetrain.kernels.index import SparseWeight
from sparsetrain.kernels.layout import (
    SMALLEST_BATCH_LAST,
    entered,
    is_batch_last,
    is_plain_float,
    left,
)
from sparsetrain.kernels.layout_mode import LayoutMode, needs_stock_operations
from sparsetrain.kernels.operators import product


def geometry_of(conv: nn.Conv2d) -> Geometry | None:
    """Describe a convolution's geometry, or return None if the kernels do not cover its padding."""
    left, right, top, bottom = conv_padding(conv)
    if conv.padding_mode != "zeros" or (left, top) != (right, bottom):
        return None
    # PyTorch's layer reads `padding` at each call, and some libraries change it after building.
    top, left = (top, left) if isinstance(conv.padding, str) else conv.padding
    return Geometry(
        *(_pair(sides) for sides in (conv.kernel_size, conv.stride, (top, left), conv.dilation))
    )


def _pair(sides: tuple[int, ...]) -> tuple[int, int]:
    return sides[0], sides[-1]


class SparseLayer:
    """One layer's index, rebuilt only when its mask or its settings change."""

    def __init__(self, is_transposed: bool = False) -> None:
        self._is_transposed = is_transposed
        self._built_for: Hashable = None
        self._index: SparseWeight | None = None
        self._mask: Tensor | None = None

    def index(
        self, weight: Tensor, mask: Tensor, revision: Hashable, geometry: Geometry, groups: int
    ) -> SparseWeight | None:
        """Return the index for this mask, or None if the kernels cannot take this weight."""
        key = revision, weight.shape, weight.stride(), weight.dtype, weight.is_cpu, geometry, groups
        if self._mask is not mask or self._built_for != key:
            if mask.shape != weight.shape:  # The kernels would read out of bounds.
                raise UsageError(f"A weight of {weight.shape} has a mask of {mask.shape}.")
            self._mask, self._built_for, self._index = mask, key, None
            if _fits_kernels(weight, geometry, groups):
                self._index = SparseWeight(mask, weight, geometry, groups, self._is_transposed)
        return self._index


def _fits_kernels(weight: Tensor, geometry: Geometry, groups: int) -> bool:
    return (
        is_plain_float(weight)
        and 0 < weight.numel() < 2**31
        and len(weight) % groups == 0
        and (*weight.shape[2:], 1, 1)[:2] == geometry.kernel
        and (weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last))
    )


def sparse_linear(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: SparseWeight,
    may_write: bool,
    mode: LayoutMode | None,
) -> Tensor | None:
    """The layer's output, or None if it should run dense. The call must pass `suits_kernels`."""
    if inputs.shape[-1:] != (index.inputs,):
        return None
    if not costs.linear_wins(index, inputs.numel() // index.inputs, torch.is_grad_enabled()):
        return None
    if mode is not None:
        mode.tracker.settle(inputs)
    return product(inputs, weight, bias, index, may_write)


def sparse_conv2d(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: SparseWeight,
    may_write: bool,
    mode: LayoutMode | None,
) -> Tensor | None:
    """Return the layer's output, or None if it should run dense.

    Under an open `mode` the output may stay in the kernels' layout. Otherwise it is settled now.
    """
    if inputs.dim() != 4:
        return None
    if inputs.shape[0] < SMALLEST_BATCH_LAST:
        if not _small_batch_wins(inputs, index):
            return None
        return product(inputs, weight, bias, index, may_write)
    batch, channels, *size = inputs.shape
    height, width = index.geometry.output_size((size[0], size[1]))
    if channels != index.inputs or min(height, width) < 1:
        return None
    is_unsettled = mode is not None and mode.is_open() and mode.tracker.holds(inputs)
    if mode is not None and is_unsettled:
        channels_last = mode.tracker.is_channels_last(inputs)
        relayouts = -inputs.numel() - costs.DETOUR
    else:
        if mode is not None:
            mode.tracker.settle(inputs)
        channels_last = looks_channels_last(inputs)
        relayouts = 0 if is_batch_last(inputs) else inputs.numel()
    channels_last |= looks_channels_last(weight)
    to_settle = batch * index.outputs * height * width
    wins = partial(costs.convolution_wins, index, batch, height * width)
    is_training = torch.is_grad_enabled()

    if mode is not None and mode.is_open():
        # The output has to change layout if the next layer takes the other kind of kernel.
        for_next = -to_settle if mode.sparse_share > 0.5 else to_settle
        slowed = 1 - mode.sparse_share if mode.is_idle else 0
        if wins(relayouts + for_next, is_training, slowed):
            mode.is_idle = False
            inputs = mode.tracker.lend(inputs) if is_unsettled else entered(inputs, channels_last)
            outputs = product(inputs, weight, bias, index, may_write)
            return mode.tracker.adopt(outputs, channels_last)
    if not wins(relayouts + to_settle, is_training):
        return None
    if mode is not None and is_unsettled:
        inputs = mode.tracker.lend(inputs)
    outputs = product(entered(inputs, channels_last), weight, bias, index, may_write)
    return left(outputs, channels_last)


def _small_batch_wins(inputs: Tensor, index: SparseWeight) -> bool:
    is_training, channels_last = torch.is_grad_enabled(), index.answers_channels_last(inputs)
    # Asking the rule at each call would take a tenth of the layer's time.
    if (call := (inputs.shape, channels_last, is_training, index.surcharge)) == index.latest_win:
        return True
    batch, _, height, width = index.output_shape(inputs.shape)
    if inputs.shape[1] != index.inputs or min(height, width) < 1:
        return False
    if not costs.small_batch_wins(index, batch * height * width, channels_last, is_training):
        return False
    index.latest_win = call
    return True


def suits_kernels(inputs: Tensor, bias: Tensor | None, index: SparseWeight) -> bool:
    return (
        is_plain_float(inputs)
        and inputs.numel() > 0
        and (
            bias is None
            or (is_plain_float(bias) and bias.shape == (index.outputs,) and bias.is_contiguous())
        )
        and not needs_stock_operations()
    )
