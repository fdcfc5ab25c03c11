"""What the kernels know of one mask."""

import math
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef

from sparsetrain.base.torch_internals.tensors import looks_channels_last, version_of
from sparsetrain.base.write_watch import Memo
from sparsetrain.kernels import kept_values, plans
from sparsetrain.kernels.compiler import thread_count
from sparsetrain.kernels.geometry import Geometry
from sparsetrain.kernels.plans import Call, Plan
from sparsetrain.kernels.rows import WIDEST_BLOCK, Entries, SparseRows, block_width, sparse_rows

Array = Any
_MOST_PLANS = 64


class SparseWeight:
    """The index of one mask, for weights of given strides. Each part is built on first use.

    `is_transposed` says that the weight is stored as (inputs, outputs).
    """

    def __init__(
        self,
        mask: Tensor,
        weight: Tensor,
        geometry: Geometry,
        groups: int = 1,
        is_transposed: bool = False,
    ) -> None:
        with torch.inference_mode(False):  # A later training pass may save it.
            self.mask = torch.empty_like(weight, dtype=torch.bool).copy_(mask)
        self.geometry, self.groups, self.is_transposed = geometry, groups, is_transposed
        self.is_linear = mask.dim() == 2
        self._is_channels_last = not self.is_linear and looks_channels_last(weight)
        self._as_rows = self.mask.t() if is_transposed else self.mask
        self.outputs, self.inputs = self._as_rows.shape[0], self._as_rows.shape[1] * groups
        self._flat_mask = self.mask.as_strided([mask.numel()], [1]).numpy()
        self.size = mask.numel()
        self.kept = int(np.count_nonzero(self._flat_mask))
        self.surcharge = 0.0
        """What the cost rule adds to the sparse side, such as a share of building this index."""
        self.latest_win: Hashable = None
        """The latest call with a small batch that the kernels won."""
        self._plans: dict[Hashable, Plan] = {}
        self._resting_values: dict[int, Memo[Array]] = {}
        self._latest_gradient: TensorWeakRef | None = None

    @cached_property
    def positions(self) -> Array:
        """Where the kept entries lie in the weight's memory, in order."""
        return np.flatnonzero(self._flat_mask).astype(np.uint32)

    @cached_property
    def by_output(self) -> SparseRows:
        return self._sorted(backward=False)

    @cached_property
    def by_input(self) -> SparseRows:
        return self._sorted(backward=True)

    @cached_property
    def in_whole_rows(self) -> SparseRows:
        """The entries by output, in one block. A single example gains nothing from blocks."""
        return self._sorted(backward=False, width=WIDEST_BLOCK)

    def plan(self, shape: torch.Size, channels_last: bool, is_backward: bool = False) -> Plan:
        """Return the plan of the forward or the backward product, for an input of this shape."""
        key = shape, channels_last, is_backward, thread_count()
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            rows = self.by_input if is_backward else self.by_output
            geometry = None if self.is_linear else self.geometry
            plan = plans.plan(Call(*key), self.output_shape(shape), rows, geometry)
            self._plans[key] = plan
        return plan

    def answers_channels_last(self, inputs: Tensor) -> bool:
        """Whether PyTorch's own layer would give a channels-last output for this input."""
        if self.is_linear or inputs.dim() != 4:
            return False
        return self._is_channels_last or looks_channels_last(inputs)

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        if self.is_linear:
            return *shape[:-1], self.outputs
        return shape[0], self.outputs, *self.geometry.output_size((shape[2], shape[3]))

    def kept_values(self, weight: Tensor, may_write: bool = False) -> Array:
        """Return the weight's kept values, in the order of `positions`.

        With `may_write`, its pruned entries are zeroed, as when a masked layer reads it.
        """
        return kept_values.gathered(weight, self.positions, may_write)

    def resting_values(self, weight: Tensor, rows: SparseRows, may_write: bool) -> Array:
        """Return the kept values for inference. They are gathered again only after a write."""
        if (memo := self._resting_values.get(id(rows))) is None:
            memo = self._resting_values[id(rows)] = Memo()
        return memo.get(
            weight, lambda: kept_values.reordered(self.kept_values(weight, may_write), rows)
        )

    def note_gradient(self, gradient: Tensor) -> Tensor:
        """Remember that a kernel made this gradient, for `has_made`, and return it."""
        self._latest_gradient = TensorWeakRef(gradient)
        return gradient

    def has_made(self, gradient: Tensor) -> bool:
        """Whether the gradient is as a kernel left it, and therefore zero where pruned."""
        latest, self._latest_gradient = self._latest_gradient, None
        return latest is not None and latest() is gradient and version_of(gradient) == 0

    def _sorted(self, backward: bool, width: int | None = None) -> SparseRows:
        sizes, strides = (*self._as_rows.shape, 1, 1), (*self._as_rows.stride(), 1, 1)
        output, within, row, column = (
            (self.positions // max(stride, 1) % size).astype(np.int64)
            for size, stride in zip(sizes[:4], strides[:4], strict=True)
        )
        source = output // (self.outputs // self.groups) * sizes[1] + within
        written, read = (source, output) if backward else (output, source)
        entries = Entries(self.positions, written, read, row * sizes[3] + column)
        rows, channels = (self.inputs, self.outputs) if backward else (self.outputs, self.inputs)
        width = width or block_width(
            self.kept, rows, channels * math.prod(self.geometry.kernel), backward
        )
        return sparse_rows(entries, rows, channels, self.geometry, width, backward)
