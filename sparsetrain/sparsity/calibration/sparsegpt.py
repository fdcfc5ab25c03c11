"""SparseGPT's solver (Frantar and Alistarh 2023), for one matrix.

The paper works with U, the upper Cholesky factor of H⁻¹, which takes two factorisations and an
inverse. Here H = R Rᵀ with R upper triangular, so that R = U⁻¹, which takes one factorisation. The
errors E of the paper satisfy E U = W − Ŵ, so E = (W − Ŵ) R, and what earlier columns add to a block
follows from their changes and R. Only the small diagonal blocks of R are ever inverted.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsetrain.base.accelerators import widest_float
from sparsetrain.errors import UsageError, warn

#: Within a block, this many columns are finished one by one before one product updates the rest.
_PANEL = 16
_DAMPINGS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)


class Grid:
    """For each row of a matrix: 2 ** `bits` evenly spaced values that span it and include 0."""

    def __init__(self, weight: Tensor, bits: int) -> None:
        low, high = weight.amin(1).clamp(max=0), weight.amax(1).clamp(min=0)
        steps = 2**bits - 1
        self._step = (high - low).masked_fill_(high == low, 1) / steps
        self._lowest = -(-low / self._step).round()
        self._highest = self._lowest + steps

    def nearest(self, column: Tensor) -> Tensor:
        # Adding 0 turns -0 into 0, so that a row has no more bit patterns than grid points.
        places: Tensor = (column / self._step).round().clamp(self._lowest, self._highest) + 0.0
        values: Tensor = places * self._step
        return values


def factor(hessian: Tensor, damping: float, name: str) -> Tensor:
    """Return the upper triangular R for which R Rᵀ is the damped Hessian.

    A factorisation that fails is tried again in float64, and then with more damping, with a
    warning.
    """
    flipped = hessian.flip(0, 1)
    diagonal = flipped.diagonal()
    undamped = diagonal.masked_fill(diagonal == 0, 1)
    wide = widest_float(hessian.device)
    tries = [(hessian.dtype, damping), *((wide, d) for d in (damping, *_DAMPINGS) if d >= damping)]
    for number, (dtype, share) in enumerate(dict.fromkeys(tries)):
        flipped = flipped.to(dtype)
        flipped.diagonal().copy_(undamped + share * undamped.mean())
        lower, failed = torch.linalg.cholesky_ex(flipped)
        if not failed and lower.diagonal().isfinite().all():
            if number:
                warn(
                    f"The Cholesky factorisation for {name} failed at damping={damping:g}, and "
                    f"succeeded in {str(dtype).removeprefix('torch.')} at damping={share:g}. More "
                    "calibration data would help."
                )
            upper: Tensor = lower.flip(0, 1).to(hessian.dtype)
            return upper
    raise UsageError(f"The Cholesky factorisation for {name} fails, even with a damping of 1.")


def solve(
    weight: Tensor,
    upper: Tensor,
    forced: Tensor,
    removals: Sequence[int] | tuple[int, int],
    block: int,
    is_n_of_m: bool,
    grid: Grid | None = None,
) -> tuple[Tensor, Tensor]:
    """Prune one matrix, and return its new weights and their mask.

    `upper` is from `factor`, and `forced` marks the entries that must be pruned. `removals` is how
    many to prune in each `block` of columns or, if `is_n_of_m`, the N and M of the pattern.
    With a `grid`, kept weights are rounded to it, and later columns make up for that error too.
    """
    # Columns are stored as rows here, so that each lies together in memory.
    original, forced = weight.T.to(upper.dtype).contiguous(), forced.T
    changes, pruned = torch.empty_like(original), torch.empty_like(original, dtype=torch.bool)
    for number, start in enumerate(range(0, len(original), block)):
        own = slice(start, start + block)
        corner = upper[own, own]
        identity = torch.eye(len(corner), dtype=corner.dtype, device=corner.device)
        inverse = torch.linalg.solve_triangular(corner, identity, upper=True)
        columns = torch.addmm(original[own], inverse.T, upper[:start, own].T @ changes[:start])
        if not is_n_of_m:
            scores = _costs(columns, inverse.diagonal(), forced[own])
            pruned[own] = _lowest(scores.flatten(), removals[number]).view_as(scores)
        pattern = (removals[0], removals[1]) if is_n_of_m else None
        _finish_block(columns, inverse, pruned[own], forced[own], pattern, grid)
        changes[own] = original[own] - columns.masked_fill_(pruned[own], 0)
        original[own] = columns  # No later block reads the old values.
    return original.T, ~pruned.T


def _finish_block(
    columns: Tensor,
    inverse: Tensor,
    pruned: Tensor,
    forced: Tensor,
    pattern: tuple[int, int] | None,
    grid: Grid | None,
) -> None:
    """Spread what each column loses over the later ones. For N:M, choose its mask on the way."""
    kept, group = pattern or (0, 1)
    width = group * math.ceil(_PANEL / group)
    diagonal = inverse.diagonal()
    shares = (inverse / diagonal[:, None]).triu_(1)
    for start in range(0, len(columns), width):
        end = start + width
        panel, marks = columns[start:end], pruned[start:end]
        losses = torch.empty_like(panel)
        for index, share in enumerate(shares[start:end, start:end]):
            if pattern is not None and index % group == 0:
                own = slice(start + index, start + index + group)
                order = _costs(columns[own], diagonal[own], forced[own]).argsort(dim=0, stable=True)
                pruned[own] = forced[own].scatter(0, order[: group - kept], True)
            if grid is None:
                torch.mul(panel[index], marks[index], out=losses[index])
            else:
                rounded = grid.nearest(panel[index].masked_fill(marks[index], 0))
                losses[index], panel[index] = panel[index] - rounded, rounded
            panel[index + 1 :].addr_(share[index + 1 :], losses[index], alpha=-1)
        columns[end:].addmm_(shares[start:end, end:].T, losses, alpha=-1)


def _costs(columns: Tensor, diagonal: Tensor, forced: Tensor) -> Tensor:
    """Score each weight by the error of removing it. Those that must go get -1, and go first."""
    return (columns / diagonal[:, None]).square_().masked_fill_(forced, -1)


def _lowest(scores: Tensor, count: int) -> Tensor:
    if not scores.is_cpu or not 0 < count < len(scores):
        lowest = scores.argsort(stable=True)[:count]
        return torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, lowest, True)
    values = scores.numpy()  # NumPy selects several times faster than PyTorch does on the CPU.
    lowest = torch.from_numpy(values.argpartition(count - 1)[:count])
    return torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, lowest, True)
