"""Copying between a dense weight and the values of its kept entries.

The weight is large, and is walked once and in the order of its memory. Only the small array of kept
values is reordered, which mostly happens in the cache.
"""

from typing import Any

import numpy as np
from torch import Tensor

from sparsetrain.kernels.compiler import helper, loops, prange, thread_count, threaded, unsigned
from sparsetrain.kernels.memory import allocate
from sparsetrain.kernels.rows import SparseRows
from sparsetrain.kernels.simd import floats_at

Array = Any
_ENTRIES_AT_ONCE = 256


def gathered(weight: Tensor, positions: Array, zeroes_pruned: bool = False) -> Array:
    """Return the weight's values at `positions`, and on request zero all its other entries."""
    kept = np.empty(len(positions), np.float32)
    thread_count()
    _gather(weight.data_ptr(), weight.numel(), positions, kept, zeroes_pruned)
    return kept


def reordered(kept: Array, rows: SparseRows) -> Array:
    """Put gathered values into the order of the entries of `rows`."""
    values = np.empty_like(kept)
    _reorder(kept, rows.ranks, values)
    return values


def scattered(sums: Array, rows: SparseRows, weight: Tensor) -> Tensor:
    """Add up the threads' rows of `sums` into a tensor like the weight, zero where pruned."""
    result, kept = allocate(weight.shape, weight.stride()), np.empty(len(rows.ranks), np.float32)
    _scatter(result.data_ptr(), result.numel(), rows.positions, rows.ranks, kept, sums)
    return result


@threaded
def _gather(address: int, size: int, positions: Array, kept: Array, zeroes_pruned: bool) -> None:
    for chunk in prange(len(kept) // _ENTRIES_AT_ONCE + 1):
        _read_chunk(floats_at(address, size), positions, kept, np.int64(chunk), zeroes_pruned)


@threaded
def _reorder(kept: Array, ranks: Array, values: Array) -> None:
    for entry in prange(len(kept)):
        values[entry] = kept[ranks[entry]]


@threaded
def _scatter(
    address: int, size: int, positions: Array, ranks: Array, kept: Array, sums: Array
) -> None:
    for entry in prange(len(kept)):
        total = sums[0, entry]
        for part in range(1, len(sums)):
            total += sums[part, entry]
        kept[ranks[entry]] = total
    for chunk in prange(len(kept) // _ENTRIES_AT_ONCE + 1):
        _write_chunk(floats_at(address, size), positions, kept, np.int64(chunk))


@helper
def _bounds(chunk: int, positions: Array, size: int) -> tuple[Any, Any, Any, Any]:
    """Return a chunk's range of kept entries, and the range of the weight that goes with it."""
    first = chunk * _ENTRIES_AT_ONCE
    last = min(first + _ENTRIES_AT_ONCE, len(positions))
    start = positions[first - 1] + 1 if first else 0
    end = positions[last - 1] + 1 if last - first == _ENTRIES_AT_ONCE else size
    return unsigned(first), unsigned(last), unsigned(start), unsigned(end)


@helper
def _read_chunk(
    weight: Array, positions: Array, kept: Array, chunk: int, zeroes_pruned: bool
) -> None:
    """Pruned entries nearly always are zero already, which a count shows without the mask."""
    first, last, start, end = _bounds(chunk, positions, len(weight))
    nonzeros = _count_nonzeros(weight[start:end]) if zeroes_pruned else 0
    for entry in range(first, last):
        kept[entry] = weight[positions[entry]]
    if zeroes_pruned and nonzeros != _count_nonzeros(kept[first:last]):
        _write_chunk(weight, positions, kept, chunk)


@loops
def _count_nonzeros(values: Array) -> Any:
    count = np.int32(0)
    for index in range(len(values)):
        count = np.int32(count + np.int32(values[index] != 0))
    return count


@helper
def _write_chunk(target: Array, positions: Array, kept: Array, chunk: int) -> None:
    first, last, start, end = _bounds(chunk, positions, len(target))
    for index in range(start, end):
        target[index] = 0
    for entry in range(first, last):
        target[positions[entry]] = kept[entry]
