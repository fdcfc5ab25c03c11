"""The moments of a layer's inputs, summed over the calibration batches."""

import copy
from typing import Protocol

import torch
from torch import Tensor

from sparsetrain.base import ranks
from sparsetrain.base.accelerators import widest_float

#: Rows are widened in pieces of about this many entries, since float64 takes much memory.
_MOST_ENTRIES = 1 << 21


class Gatherer(Protocol):
    """What the passes feed with the inputs of one layer, or of several that share them."""

    def add(self, rows: Tensor, first_group: int) -> None:
        """Take rows of shape (groups, rows, columns), for the groups from `first_group` on."""

    def finish(self) -> None:
        """Called once after the last batch, on every rank and in the same order."""


class InputStatistics:
    """The means of x and x² over a layer's input rows and, if asked for, that of x xᵀ.

    Each has a first axis for the layer's groups, such as experts. They are sums until `finish`.
    The two vectors are in float64 where the device has it. A group without rows has zeros.
    """

    def __init__(
        self, groups: int, columns: int, device: torch.device, products: torch.dtype | None = None
    ) -> None:
        self.counts = [0] * groups
        """The number of rows of each group."""
        self.mean = torch.zeros(groups, columns, dtype=widest_float(device), device=device)
        self.mean_squares = torch.zeros_like(self.mean)
        self.mean_products: Tensor | None = None
        if products is not None:
            self.mean_products = self.mean.new_zeros(groups, columns, columns, dtype=products)

    def add(self, rows: Tensor, first_group: int) -> None:
        own = slice(first_group, first_group + len(rows))
        self.counts[own] = [count + rows.shape[1] for count in self.counts[own]]
        for piece in rows.split(max(_MOST_ENTRIES // (len(rows) * rows.shape[2]), 1), dim=1):
            wide = piece.to(self.mean.device).to(self.mean.dtype, copy=True)
            self.mean[own].add_(wide.sum(1))
            if self.mean_products is not None:
                factor = wide.to(self.mean_products.dtype)
                self.mean_products[own].baddbmm_(factor.mT, factor)
            self.mean_squares[own].add_(wide.square_().sum(1))

    def finish(self) -> None:
        """Turn the sums into means over the rows of all ranks."""
        self.counts = [sum(counts) for counts in zip(*ranks.gathered(self.counts), strict=True)]
        for total in (self.mean, self.mean_squares, self.mean_products):
            if total is not None:
                divisors = torch.tensor(self.counts).clamp(min=1).to(total)
                total.copy_(ranks.summed([total])[0])
                total.div_(divisors.view(-1, *[1] * (total.dim() - 1)))

    def of_groups(self, groups: slice) -> "InputStatistics":
        """Return a view of the statistics of some groups."""
        view = copy.copy(self)
        vars(view).update({key: own[groups] for key, own in vars(self).items() if own is not None})
        return view

    def is_finite(self) -> bool:
        """Whether every moment is finite. No product is larger than the largest square."""
        squares = self.mean_squares
        if self.mean_products is not None:
            squares = self.mean_products.diagonal(dim1=1, dim2=2)
        return bool(squares.isfinite().all())

    def assume_unit_inputs(self, group: int) -> None:
        """Give a group independent inputs of equal size, under which weights rank by magnitude."""
        self.counts[group] = 1
        self.mean_squares[group].fill_(1)
        if self.mean_products is not None:
            self.mean_products[group].diagonal().fill_(1)
