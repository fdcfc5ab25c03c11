"""Running one Linear or Conv2d on the sparse kernels, wherever that wins."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from sparsetrain.errors import UsageError
from sparsetrain.kernels.flow import current_flow, is_ours, is_plain_float
from sparsetrain.kernels.index import SparseWeight
from sparsetrain.kernels.linear import linear
from sparsetrain.kernels.operators import conv2d
from sparsetrain.kernels.windows import Window
from sparsetrain.torch_internals import (
    conv_padding,
    is_jit_tracing,
    is_under_torch_func,
)

# The rule's costs, in units of one multiply-add of a dense kernel.
_SPARSE_PRODUCT = 2.4
_PER_OUTPUT = 8
_RELAYOUT = 30  # For each activation that changes layout.
_PER_KEPT_WEIGHT = 160  # To gather it, and in training to scatter its gradient.
_PER_MASKED_WEIGHT = 12
_PER_CALL = 1e6


def window_of(module: nn.Module) -> Window | None:
    """None for a layer that the kernels do not cover."""
    if isinstance(module, nn.Linear):
        return Window()
    if not isinstance(module, nn.Conv2d) or module.padding_mode != "zeros":
        return None
    left, right, top, bottom = conv_padding(module)
    if (left, top) != (right, bottom):
        return None
    (kh, kw), (sh, sw), (dh, dw) = module.kernel_size, module.stride, module.dilation
    return Window((kh, kw), (sh, sw), (top, left), (dh, dw))


def sparse_wins(kept: int, weight: torch.Size, batch: int, pixels: int, relayouts: int) -> bool:
    """A function of counts and shapes alone, so that a run always makes the same choices.

    `relayouts` is how many more activations change layout for the sparse kernel than for dense.
    """
    # The kernels take 64, 16, 4 or 1 examples at a time, and the narrow steps waste lanes.
    steps = 64 * (batch // 64) + 26 * (batch % 64 // 16) + 20 * (batch % 16 // 4 + batch % 4)
    sparse = kept * (_SPARSE_PRODUCT * steps * pixels + _PER_KEPT_WEIGHT)
    sparse += _PER_OUTPUT * weight[0] * steps * pixels + _RELAYOUT * relayouts + _PER_CALL
    return sparse < weight.numel() * (batch * pixels + _PER_MASKED_WEIGHT)


class SparseLayer:
    """One layer's index, rebuilt only when its mask changes."""

    def __init__(self, module: nn.Module, window: Window) -> None:
        self._window = window
        self._groups: int | None = module.groups if isinstance(module, nn.Conv2d) else None
        self._built_for: Hashable = None
        self._index: SparseWeight | None = None
        self._mask: Tensor | None = None
        self._kept = 0
        self._lost_at: Hashable = None  # Asking the rule again would slow a small linear layer.

    def index(self, weight: Tensor, mask: Tensor, revision: Hashable) -> SparseWeight:
        key = revision, weight.shape, weight.stride()
        if self._index is None or self._mask is not mask or self._built_for != key:
            if mask.shape != weight.shape:  # The kernels would read out of bounds.
                raise UsageError(f"A weight of {weight.shape} has a mask of {mask.shape}.")
            self._mask, self._built_for, self._kept = mask, key, int(mask.count_nonzero())
            self._index = SparseWeight(mask, weight, self._window, self._groups or 1)
        return self._index

    def may_win(self, weight: Tensor, mask: Tensor, revision: Hashable) -> bool:
        """Whether it could be a model's first sparse convolution, on the most favourable input."""
        if not (weight.is_cpu and weight.dtype == torch.float32):
            return False
        self.index(weight, mask, revision)
        return sparse_wins(self._kept, weight.shape, 1 << 10, 1 << 20, 0)

    def usually_wins(self, mask: Tensor) -> bool:
        """The rule's answer for a batch of 128, with maps of 8×8 in a convolution."""
        pixels = 1 if self._groups is None else 64
        return sparse_wins(int(mask.count_nonzero()), mask.shape, 128, pixels, 0)

    def __call__(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor, revision: Hashable
    ) -> Tensor | None:
        """The layer's output, or None if it should run dense."""
        if self._lost_at == (revision, inputs.shape) or not _suits_kernels(inputs, weight, bias):
            return None
        index = self.index(weight, mask, revision)
        if self._groups is None:
            if inputs.shape[-1] != index.inputs:
                return None
            batch = inputs.numel() // index.inputs
            if not sparse_wins(self._kept, weight.shape, batch, 1, batch * sum(weight.shape)):
                self._lost_at = revision, inputs.shape
                return None
            return linear(inputs, weight, bias, index)
        flow = current_flow()
        if flow is None or inputs.dim() != 4 or inputs.shape[1] != index.inputs or len(inputs) < 2:
            return None
        height, width = self._window.output_size((inputs.shape[2], inputs.shape[3]))
        # Leaving the layout costs twice: a later layer has to come back.
        relayouts = -2 * inputs.numel() if is_ours(inputs) else inputs.numel()
        if min(height, width) < 1 or not sparse_wins(
            self._kept, weight.shape, len(inputs), height * width, relayouts
        ):
            return None
        return conv2d(flow.batch_last(inputs), weight, bias, index)


def _suits_kernels(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        type(inputs) in (Tensor, nn.Parameter)
        and type(weight) is nn.Parameter
        and inputs.layout == torch.strided
        and not inputs.is_nested
        and inputs.dim() > 0
        and inputs.numel() > 0
        and 0 < weight.numel() < 2**31
        and all(map(is_plain_float, (inputs, weight, bias)))
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
        and (weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last))
        and not is_transformed()
    )


def is_transformed() -> bool:
    """Whether autocast, a tracer or torch.func is at work. They need PyTorch's own operations."""
    return torch.is_autocast_enabled("cpu") or is_jit_tracing() or is_under_torch_func()
