"""The tables through which the kernels find a mask's kept blocks.

Rows and columns are those of the weight as it is stored. Each table is a vector of int32 whose
length follows from the weight's shape alone. So a new mask is written into the same memory, where
CUDA graphs and compiled code find it, and the host never waits for the device.

- `by_row` is as in CSR: where each row of blocks starts, where the last one ends, the kept columns
  of all rows, and a spare entry for reading ahead. `by_column` is the same for the transposed mask.
- `groups` serves the weight's gradient. A group is a few kept blocks of one row. The table holds
  the number of groups, whether the gradient is to be dense, each group's row, each group's columns
  (-1 for none), and for each block its place among those columns (-1 if it is dropped).
"""

from collections.abc import Hashable, Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import TensorWeakRef

from sparsetrain.base import graphs
from sparsetrain.base.torch_internals.tensors import version_of
from sparsetrain.kernels.blocks.tuning import GRADIENTS


class BlockIndex:
    """The tables for one mask tensor, in square blocks of `side`, which must divide its sides."""

    def __init__(self, mask: Tensor, side: int) -> None:
        self.mask, self.side = mask, side
        self.gives_dense_gradient = False
        self.is_dense_faster = False
        """While this is set, the operators use PyTorch's dense products."""
        self._latest_gradient: TensorWeakRef | None = None
        with torch.inference_mode(False):  # A later training pass may use the tables.
            kept = _kept_blocks(mask, side)
            self.by_row, self.by_column = _lines(kept), _lines(kept.T)
            self._kept_groups = _groups(kept, side, is_dense=False)
            self._all_groups = _groups(torch.ones_like(kept), side, is_dense=True)
            self.groups = self._kept_groups.clone()
        self._seen = _state_of(mask)
        _by_address[_address_of(mask)] = _by_address[_address_of(self.groups)] = self

    def rewrite(self, mask: Tensor) -> None:
        """Bring the tables up to date with the mask, or with a tensor that has taken its place."""
        self.mask, _by_address[_address_of(mask)] = mask, self
        kept = _kept_blocks(mask, self.side)
        # Through `.data`, since compiled code that awaits its backward pass has saved the tables.
        self.by_row.data.copy_(_lines(kept))
        self.by_column.data.copy_(_lines(kept.T))
        self._kept_groups.copy_(_groups(kept, self.side, is_dense=False))
        if not self.gives_dense_gradient:
            self.groups.data.copy_(self._kept_groups)
        if not graphs.is_capturing(self.mask.device):  # A capture has only recorded these writes.
            self._seen = _state_of(self.mask)

    def follow_edits(self) -> None:
        """Rewrite the tables if someone has written to the mask without saying so."""
        if self._seen != _state_of(self.mask):
            self.rewrite(self.mask)

    def ask_for_dense_gradient(self, is_wanted: bool) -> None:
        """Say whether the weight's gradient is to cover pruned entries too.

        The answer is kept on the device, so one graph or compilation serves both cases. During a
        capture it is ignored, since every replay would write it again.
        """
        if is_wanted != self.gives_dense_gradient and not graphs.is_capturing(self.mask.device):
            self.gives_dense_gradient = is_wanted
            self.groups.data.copy_(self._all_groups if is_wanted else self._kept_groups)

    def kept_count(self) -> Tensor:
        """Return the number of kept blocks, as a vector of one entry on the mask's device."""
        rows = len(self.mask) // self.side
        return self.by_row[rows : rows + 1].long()

    def note_gradient(self, gradient: Tensor) -> None:
        """Remember that a kernel has just made this gradient, for `has_masked`."""
        self._latest_gradient = None if self.gives_dense_gradient else TensorWeakRef(gradient)

    def has_masked(self, gradient: Tensor) -> bool:
        """Whether the gradient is as a kernel left it, and zero where pruned."""
        latest, self._latest_gradient = self._latest_gradient, None
        return latest is not None and latest() is gradient and version_of(gradient) == 0


_by_address: WeakValueDictionary[Hashable, BlockIndex] = WeakValueDictionary()


def index_of(tensor: Tensor) -> BlockIndex | None:
    """Find an index by its mask or its `groups`, for an operator, which is given only tensors."""
    return _by_address.get(_address_of(tensor))


def most_groups(shape: Sequence[int], side: int) -> int:
    """Count the groups of a weight that keeps all of its blocks."""
    return shape[0] // side * -(-shape[1] // (side * GRADIENTS[side].group))


def _address_of(tensor: Tensor) -> Hashable:
    return tensor.untyped_storage().data_ptr(), tensor.storage_offset()


def _state_of(mask: Tensor) -> Hashable:
    return _address_of(mask), 0 if mask.is_inference() else version_of(mask)


def _kept_blocks(mask: Tensor, side: int) -> Tensor:
    height, width = mask.shape
    return mask.reshape(height, -1, side).any(2).reshape(-1, side, width // side).any(1)


def _true_first(flags: Tensor) -> Tensor:
    """List the places on the last axis, true ones first. Unlike `nonzero`, it never waits."""
    return (~flags).int().argsort(dim=-1, stable=True)


def _lines(kept: Tensor) -> Tensor:
    ends, columns = kept.sum(1).cumsum(0), _true_first(kept.flatten()) % kept.shape[1]
    return functional.pad(torch.cat([ends, columns]), (1, 1)).int()


def _groups(kept: Tensor, side: int, is_dense: bool) -> Tensor:
    size = GRADIENTS[side].group
    order = _true_first(kept)
    columns = order.masked_fill(~kept.gather(1, order), -1)
    columns = functional.pad(columns, (0, -kept.shape[1] % size), value=-1).reshape(-1, size)
    is_used = columns[:, 0] >= 0
    used_first = _true_first(is_used)
    in_row = is_used.reshape(len(kept), -1).sum(1, keepdim=True)
    slots = (in_row.cumsum(0) - in_row) * size + kept.cumsum(1) - 1
    parts = (
        in_row.sum(),
        in_row.new_full((), int(is_dense)),
        used_first // (len(columns) // len(kept)),
        columns.index_select(0, used_first),
        slots.masked_fill(~kept, -1),
    )
    return torch.cat([part.flatten() for part in parts]).int()
