"""The ranges of a split's targets and inputs, in which faulty examples show before training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsetrain.base.torch_internals.tensors import leaves_of


@dataclass(frozen=True, eq=False)
class ValueRanges:
    """Each field has a value for each example, on the CPU."""

    lowest_target: Tensor
    """NaN if its target holds a NaN, and infinity if that holds no number at all."""
    highest_target: Tensor
    """The same, but minus infinity."""
    has_finite_input: Tensor

    @classmethod
    def of(cls, inputs: Any, targets: Any, count: int) -> "ValueRanges":
        """Look at a batch of `count` examples, of which only tensors with a row for each count."""
        lowest = torch.full((count,), math.inf, dtype=torch.float64)
        highest, is_finite = -lowest, torch.ones(count, dtype=torch.bool)
        for rows in _rows(targets, count):
            lowest = lowest.minimum(rows.amin(1).cpu().double())
            highest = highest.maximum(rows.amax(1).cpu().double())
        for rows in _rows(inputs, count):
            if rows.is_floating_point():
                is_finite &= (rows.amin(1).isfinite() & rows.amax(1).isfinite()).cpu()
        return cls(lowest, highest, is_finite)

    @classmethod
    def joined(cls, parts: Sequence["ValueRanges"]) -> "ValueRanges":
        columns = [vars(part).values() for part in (cls.of(None, None, 0), *parts)]
        return cls(*map(torch.cat, zip(*columns, strict=True)))

    def __getitem__(self, indices: Tensor) -> "ValueRanges":
        return ValueRanges(*(column[indices] for column in vars(self).values()))

    @property
    def has_target(self) -> Tensor:
        return ~(self.lowest_target > self.highest_target)

    @property
    def has_finite_target(self) -> Tensor:
        """Also true of an example that has no target."""
        return (self.lowest_target > -math.inf) & (self.highest_target < math.inf)


def first_true(flags: Tensor) -> int | None:
    return int(flags.nonzero()[0]) if flags.any() else None


def _rows(nested: Any, count: int) -> list[Tensor]:
    tensors = [leaf for leaf in leaves_of(nested) if isinstance(leaf, Tensor)]
    return [
        tensor.detach().reshape(count, -1)
        for tensor in tensors
        if tensor.shape[:1] == (count,) and tensor.numel()
        if tensor.layout == torch.strided and not tensor.is_complex()
    ]
