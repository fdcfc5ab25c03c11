"""A layer as a matrix product: its weight as a matrix, and its inputs as rows for that matrix.

A convolution's columns go by kernel position and then by channel, so that neighbouring columns are
neighbouring input channels, as N:M groups need. Everything has a first axis for the layer's groups,
which in attention's packed projection are those of the queries, the keys and the values, and in a
mixture's weight its experts.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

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
    """Say why a tensor is no set of matrices whose inputs we could look for, or return None."""
    return slot.kind.rowless if slot.is_layer_weight else "it is no conv or linear weight"


def holds_experts(slot: Slot) -> bool:
    return slot.kind.layout.is_stacked or slot.kind.joined_experts is not None


def is_routed(name: str, slot: Slot) -> bool:
    """Whether a weight belongs to experts, which get only the tokens that a router sends them."""
    return holds_experts(slot) or re.search(r"(^|\.)experts\.", name) is not None


def as_matrices(values: Tensor, slot: Slot) -> Tensor:
    """Reshape a tensor with the weight's shape to (groups, outputs, columns)."""
    layout, (module, key) = slot.kind.layout, slot.owners[0]
    if holds_experts(slot):
        if slot.kind.joined_experts is not None:
            values = values.unflatten(0, (getattr(module, slot.kind.joined_experts), -1))
        return (
            (values.transpose(1, 2) if layout.is_transposed else values).movedim(2, -1).flatten(2)
        )
    (rows,) = layout.to_rows(values)
    groups = 3 if key == "in_proj_weight" else getattr(module, "groups", 1)
    return rows.movedim(1, -1).reshape(groups, len(rows) // groups, -1)


def as_stored(matrices: Tensor, slot: Slot) -> Tensor:
    """Undo `as_matrices`."""
    layout = slot.kind.layout
    if slot.kind.joined_experts is not None:
        return (matrices.mT if layout.is_transposed else matrices).flatten(0, 1)
    weights = layout.to_rows(slot.parameter)
    rows = matrices.reshape(len(weights), *weights[0].movedim(1, -1).shape).movedim(-1, 2)
    stored = rows.transpose(1, 2) if layout.is_transposed else rows
    return stored if layout.is_stacked else stored[0]


@dataclass(frozen=True)
class Window:
    """How a convolution moves over its input."""

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...] | str
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str = "zeros"

    @classmethod
    def of(cls, layer: Any) -> "Window":
        return cls(**{field: getattr(layer, field) for field in cls.__dataclass_fields__})

    @classmethod
    def of_call(cls, given: Mapping[str, Any]) -> "Window":
        """Read it from the arguments of a function such as `conv1d`."""
        kernel = tuple(given["weight"].shape[2:])

        def by_axis(key: str, default: int) -> Any:
            if isinstance(value := given.get(key, default), str):
                return value
            values = (value,) if isinstance(value, int) else tuple(value)
            return values * (len(kernel) // len(values))

        steps = by_axis("stride", 1), by_axis("padding", 0), by_axis("dilation", 1)
        return cls(kernel, *steps, given.get("groups", 1))


def input_rows(inputs: Tensor, window: Window | None, real: Tensor | None) -> Iterator[Tensor]:
    """Yield a layer's inputs in pieces of shape (groups, rows, columns).

    `real` marks the tokens that are not padding, and the others are left out.
    """
    if window is None:
        yield real_rows(inputs, real)[None]
        return
    batch = inputs if inputs.dim() == len(window.kernel_size) + 2 else inputs[None]
    entries = batch[0].numel() * math.prod(window.kernel_size)
    for piece in batch.split(max(_MOST_ENTRIES // entries, 1)):
        yield _patches(window, piece)


def real_rows(inputs: Tensor, real: Tensor | None) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    return rows if real is None else rows[real.flatten().to(rows.device)]


def _patches(window: Window, inputs: Tensor) -> Tensor:
    spans = [d * (k - 1) + 1 for k, d in zip(window.kernel_size, window.dilation, strict=True)]
    if window.padding == "same":
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        sides = [0] * len(spans) if isinstance(window.padding, str) else window.padding
        margins = [(side, side) for side in sides]
    mode = "constant" if window.padding_mode == "zeros" else window.padding_mode
    windows = functional.pad(inputs, [side for pair in reversed(margins) for side in pair], mode)
    for axis, (span, stride, dilation) in enumerate(
        zip(spans, window.stride, window.dilation, strict=True), 2
    ):
        windows = windows.unfold(axis, span, stride)[..., ::dilation]
    # From (batch, channels, *places, *kernel) to (groups, batch, *places, *kernel, channels).
    grouped = windows.unflatten(1, (window.groups, -1)).movedim(2, -1).transpose(0, 1)
    columns = inputs.shape[1] // window.groups * math.prod(window.kernel_size)
    patches: Tensor = grouped.reshape(window.groups, -1, columns)
    return patches
