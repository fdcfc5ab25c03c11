"""A layer as a matrix product: its weight as a matrix, and its inputs as rows for that matrix.

A convolution's columns go by kernel position and then by channel, so that neighbouring columns are
neighbouring input channels, as N:M groups need. Everything has a first axis for the layer's groups,
which in attention's packed projection are those of the queries, the keys and the values.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsetrain.sparsity.layers.names import Slot

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
#: A convolution's patches repeat each input many times. To bound their memory, they are made in
#: pieces of about this many entries.
_MOST_ENTRIES = 1 << 23


def obstacle(slot: Slot) -> str | None:
    """Say why a tensor's layer is not one product with its input, or return None if it is."""
    if slot.kind.is_fused:
        return "its layer is more than one product with its input"
    if not slot.is_layer_weight:
        return "it is no conv or linear weight"
    if slot.kind.layout.is_stacked:
        return "its experts do not see the same inputs"
    if slot.kind.count_uses is None:
        return "what its layer multiplies it by is not known"
    return slot.kind.rowless


def calibration_obstacle(slot: Slot) -> str | None:
    """Say why we cannot see what a tensor is multiplied by, or return None if we can."""
    return None if slot.kind.is_fused else obstacle(slot)


def as_matrices(values: Tensor, slot: Slot) -> Tensor:
    """Reshape a tensor with the weight's shape to (groups, outputs, columns)."""
    (rows,) = slot.kind.layout.to_rows(values)
    module, key = slot.owners[0]
    groups = 3 if key == "in_proj_weight" else getattr(module, "groups", 1)
    return rows.movedim(1, -1).reshape(groups, len(rows) // groups, -1)


def as_stored(matrices: Tensor, slot: Slot) -> Tensor:
    """Undo `as_matrices`."""
    (rows,) = slot.kind.layout.to_rows(slot.parameter)
    return slot.kind.layout.from_rows([matrices.reshape(rows.movedim(1, -1).shape).movedim(-1, 1)])


def input_rows(layer: Any, inputs: Tensor, real: Tensor | None) -> Iterator[Tensor]:
    """Yield a layer's inputs in pieces of shape (groups, rows, columns).

    `real` marks the tokens that are not padding, and the others are left out.
    """
    if not isinstance(layer, CONVOLUTIONS):
        yield real_rows(inputs, real)[None]
        return
    batch = inputs if inputs.dim() == len(layer.kernel_size) + 2 else inputs[None]
    entries = batch[0].numel() * torch.Size(layer.kernel_size).numel()
    for piece in batch.split(max(_MOST_ENTRIES // entries, 1)):
        yield _patches(layer, piece)


def real_rows(inputs: Tensor, real: Tensor | None) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    return rows if real is None else rows[real.flatten()]


def _patches(layer: Any, inputs: Tensor) -> Tensor:
    spans = [d * (k - 1) + 1 for k, d in zip(layer.kernel_size, layer.dilation, strict=True)]
    if layer.padding == "same":
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        margins = [
            (0, 0) if layer.padding == "valid" else (layer.padding[axis],) * 2
            for axis in range(len(spans))
        ]
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    windows = functional.pad(inputs, [side for pair in reversed(margins) for side in pair], mode)
    for axis, (span, stride, dilation) in enumerate(
        zip(spans, layer.stride, layer.dilation, strict=True), 2
    ):
        windows = windows.unfold(axis, span, stride)[..., ::dilation]
    # From (batch, channels, *places, *kernel) to (groups, batch, *places, *kernel, channels).
    grouped = windows.unflatten(1, (layer.groups, -1)).movedim(2, -1).transpose(0, 1)
    patches: Tensor = grouped.reshape(layer.groups, -1, layer.weight[0].numel())
    return patches
