"""Running one linear layer or 2-D convolution on the sparse kernels, wherever that wins."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from sparsetrain.errors import UsageError
from sparsetrain.kernels import costs
from sparsetrain.kernels.flow import Flow, needs_stock_operations
from sparsetrain.kernels.index import SparseWeight
from sparsetrain.kernels.layout import entered, in_kernel_layout, is_plain_float, is_stock, left
from sparsetrain.kernels.linear import linear
from sparsetrain.kernels.operators import conv2d
from sparsetrain.kernels.windows import Window
from sparsetrain.torch_internals import conv_padding, looks_channels_last


def window_of(conv: nn.Conv2d) -> Window | None:
    """None for a convolution that the kernels do not cover."""
    left, right, top, bottom = conv_padding(conv)
    if conv.padding_mode != "zeros" or (left, top) != (right, bottom):
        return None
    # PyTorch's layer reads `padding` at each call, and some libraries change it after building.
    top, left = (top, left) if isinstance(conv.padding, str) else conv.padding
    return Window(
        *(_pair(each) for each in (conv.kernel_size, conv.stride, (top, left), conv.dilation))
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
        self, weight: Tensor, mask: Tensor, revision: Hashable, window: Window, groups: int
    ) -> SparseWeight | None:
        """None if the kernels cannot take this weight."""
        key = revision, weight.shape, weight.stride(), weight.dtype, weight.is_cpu, window, groups
        if self._mask is not mask or self._built_for != key:
            if mask.shape != weight.shape:  # The kernels would read out of bounds.
                raise UsageError(f"A weight of {weight.shape} has a mask of {mask.shape}.")
            self._mask, self._built_for, self._index = mask, key, None
            if _fits_kernels(weight, window, groups):
                self._index = SparseWeight(mask, weight, window, groups, self._is_transposed)
        return self._index


def _fits_kernels(weight: Tensor, window: Window, groups: int) -> bool:
    return (
        is_plain_float(weight)
        and 0 < weight.numel() < 2**31
        and len(weight) % groups == 0
        and (*weight.shape[2:], 1, 1)[:2] == window.kernel
        and (weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last))
    )


def sparse_linear(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: SparseWeight,
    may_write: bool,
    flow: Flow | None,
) -> Tensor | None:
    """The layer's output, or None if it should run dense. The call must pass `suits_kernels`."""
    if inputs.shape[-1:] != (index.inputs,):
        return None
    if not costs.linear_wins(index, inputs.numel() // index.inputs, torch.is_grad_enabled()):
        return None
    if flow is not None:
        flow.ledger.settle(inputs)
    return linear(inputs, weight, bias, index, may_write)


def sparse_conv2d(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: SparseWeight,
    may_write: bool,
    flow: Flow | None,
) -> Tensor | None:
    """As `sparse_linear`. Outside an open Flow, the output has to be settled at once."""
    if inputs.dim() != 4:
        return None
    batch, channels, *size = inputs.shape
    height, width = index.window.output_size((size[0], size[1]))
    if channels != index.inputs or min(height, width) < 1:
        return None
    ledger = flow.ledger if flow is not None and flow.is_open() else None
    is_unsettled = ledger is not None and ledger.holds(inputs)
    if flow is not None and not is_unsettled:
        flow.ledger.settle(inputs)

    channels_last = looks_channels_last(weight) or (
        ledger.is_channels_last(inputs) if ledger and is_unsettled else looks_channels_last(inputs)
    )
    relayouts = -inputs.numel() if is_unsettled else inputs.numel() * (not in_kernel_layout(inputs))
    gains_from_flow = not is_stock(batch, channels_last)
    if gains_from_flow:  # The output changes layout if the next layer takes the other kernel.
        is_next_sparse = ledger is not None and flow is not None and flow.is_mostly_sparse
        relayouts += batch * index.outputs * height * width * (-1 if is_next_sparse else 1)
    if not costs.convolution_wins(index, batch, height * width, relayouts, torch.is_grad_enabled()):
        return None

    if flow is not None and gains_from_flow:
        flow.is_idle = False
    inputs = ledger.lend(inputs) if ledger and is_unsettled else entered(inputs, channels_last)
    outputs = conv2d(inputs, weight, bias, index, may_write)
    return left(outputs, channels_last) if ledger is None else ledger.adopt(outputs, channels_last)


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
