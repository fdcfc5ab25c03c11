"""Work on many tensors in a few operations.

An accelerator spends longer on starting an operation than on running it over a small layer. The
CPU is the other way round, so there each function goes through the tensors one by one.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from sparsetrain.base.torch_internals.tensors import maximum_each, norms_of, products_of
from sparsetrain.sparsity.layers.sharding import count_kept, is_sharded

Part = TypeVar("Part")

#: How many entries are worked on together. It bounds the memory of the temporary tensors.
_ENTRIES_ON_HOST, _ENTRIES_ON_ACCELERATOR = 1 << 22, 1 << 25
#: A mask of this many entries or more is counted by itself. Smaller ones are counted together.
_COUNTED_ALONE = 1 << 18


def is_batchable(tensor: Tensor) -> bool:
    """Whether a tensor is on a device where batched operations pay, and is not sharded.

    XLA is left out, since it fuses operations by itself and its views do not share memory.
    """
    return not (tensor.is_cpu or tensor.device.type in ("meta", "xla") or is_sharded(tensor))


def are_batchable(tensors: Sequence[Tensor]) -> bool:
    return all(map(is_batchable, tensors)) and len({tensor.device for tensor in tensors}) == 1


def grouped(
    parts: Iterable[Part], tensors_of: Callable[[Part], Iterable[Tensor]]
) -> Iterator[list[Part]]:
    """Split `parts` into lists whose tensors are few enough to be worked on together."""
    group: list[Part] = []
    filled = 0.0
    for part in parts:
        group.append(part)
        for tensor in tensors_of(part):
            room = _ENTRIES_ON_ACCELERATOR if is_batchable(tensor) else _ENTRIES_ON_HOST
            filled += tensor.numel() / room
        if filled >= 1:
            yield group
            group, filled = [], 0.0
    if group:
        yield group


def in_batches(parts: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Merge mappings of tensors into as few mappings as the limit of `grouped` allows."""
    for group in grouped(parts, dict.values):
        batch = {name: tensor for part in group for name, tensor in part.items()}
        group.clear()  # So that the caller can free a tensor by taking it out of the batch.
        yield batch


def kept_counts(masks: Sequence[Tensor]) -> Tensor:
    """How many entries each mask keeps. On an accelerator the result stays there."""
    if not are_batchable(masks):
        return torch.tensor([count_kept(mask) for mask in masks], dtype=torch.long)
    small = [index for index, mask in enumerate(masks) if 0 < mask.numel() < _COUNTED_ALONE]
    counts: dict[int, Tensor] = {}
    if small:
        running = torch.cat([_flat(masks[index]) for index in small]).cumsum(0)
        ends = itertools.accumulate(masks[index].numel() for index in small)
        totals = torch.stack([running[end - 1] for end in ends])
        counts = dict(zip(small, totals.diff(prepend=totals.new_zeros(1)), strict=True))
    return torch.stack(
        [counts[i] if i in counts else mask.count_nonzero() for i, mask in enumerate(masks)]
    )


def copies(masks: Sequence[Tensor]) -> list[Tensor]:
    if not are_batchable(masks):
        return [mask.clone() for mask in masks]
    return intersections(masks, masks)


def intersections(firsts: Sequence[Tensor], seconds: Sequence[Tensor]) -> list[Tensor]:
    if not are_batchable(firsts):
        return [first & second for first, second in zip(firsts, seconds, strict=True)]
    return [product.view(torch.bool) for product in products_of(_bytes(firsts), _bytes(seconds))]


def include(masks: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    """Make each mask also keep what its counterpart in `others` keeps, in place."""
    if are_batchable(masks):
        maximum_each(_bytes(masks), _bytes(others))
        return
    for mask, other in zip(masks, others, strict=True):
        mask |= other


def are_finite(tensors: Sequence[Tensor]) -> Tensor:
    """For each tensor, whether it is free of NaN and inf."""
    if are_batchable(tensors) and all(tensor.numel() for tensor in tensors):
        return torch.stack(norms_of(tensors, math.inf)) < math.inf
    return torch.tensor([_is_finite(tensor) for tensor in tensors], dtype=torch.bool)


def _is_finite(tensor: Tensor) -> bool:
    if is_sharded(tensor):
        return not count_kept(~tensor.isfinite())
    return not tensor.numel() or all(map(math.isfinite, torch.aminmax(tensor)))


def _flat(tensor: Tensor) -> Tensor:
    """Flatten in the order of memory, so that a tensor with its channels last is not copied."""
    if tensor.dim() == 4 and not tensor.is_contiguous():
        tensor = tensor.permute(0, 2, 3, 1)
    return tensor.reshape(-1)


def _bytes(masks: Sequence[Tensor]) -> list[Tensor]:
    """View masks as bytes, since the batched operations have no fast kernels for bool."""
    return [mask.view(torch.uint8) for mask in masks]
