"""A mask's kept entries, in the order in which the product kernels walk them.

The weight is a matrix with a row for each channel that is written, and a column for each tap and
channel that is read. Columns are cut into blocks whose activations fit the first-level cache, and
rows into bands that threads can share out. The entries of one row in one block are a span.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sparsetrain.kernels.geometry import Geometry
from sparsetrain.kernels.machine import L1_BYTES, REGISTER_LANES
from sparsetrain.kernels.tiles import RUN_BYTES

Array = Any
BAND = 128
#: The most columns that a 16-bit slot can tell apart.
WIDEST_BLOCK = 1 << 16
#: The runs that fit the first-level cache, beside the entries and totals that stream through it.
COLUMNS_IN_CACHE = (L1_BYTES - (4 << 10)) // RUN_BYTES
#: Each span loads and stores its row's totals, and backwards also loads its partner. With fewer
#: entries than these, that costs more than it does to read runs from the second-level cache.
_MEAN_SPAN_FORWARD, _MEAN_SPAN_BACKWARD = 20, 26


class Entries(NamedTuple):
    """The kept entries of a weight, in the order of its memory."""

    positions: Array
    written: Array
    read: Array
    taps: Array


class SparseRows(NamedTuple):
    taps: Array
    """The order of the taps among the columns."""
    block_starts: Array
    """Each block's first column. As in the other starts, a last element says where all end."""
    span_rows: Array
    """Each span's row. Every block has a span for every row, band after band."""
    span_starts: Array
    """Each span's first entry."""
    slots: Array
    """Each entry's column, counted from the start of its block."""
    ranks: Array
    """Each entry's place in `positions`."""
    positions: Array
    """Where the kept entries lie in the weight's memory, in ascending order."""


def block_width(kept: int, rows: int, columns: int, backward: bool) -> int:
    """Choose a block's number of columns: what fits the cache, or more if spans would be short."""
    mean_span = _MEAN_SPAN_BACKWARD if backward else _MEAN_SPAN_FORWARD
    return min(max(COLUMNS_IN_CACHE, mean_span * rows * columns // max(kept, 1)), WIDEST_BLOCK)


def sparse_rows(
    entries: Entries, rows: int, channels: int, geometry: Geometry, width: int, backward: bool
) -> SparseRows:
    """Sort the entries into blocks, bands and spans.

    `rows` counts the channels that are written and `channels` those that are read. `width` is the
    most columns of a block.
    """
    taps, block_starts = _blocks(geometry, channels, width, backward)
    blocks = len(block_starts) - 1
    columns = np.argsort(taps)[entries.taps] * channels + entries.read
    block_of_entry = np.repeat(np.arange(blocks), np.diff(block_starts))[columns]

    span_of_entry = block_of_entry * rows + entries.written
    lengths = np.bincount(span_of_entry, minlength=blocks * rows)
    block_of_span, row_of_span = np.divmod(np.arange(len(lengths)), rows)
    # With spans of equal length side by side, the processor foresees where each loop ends.
    spans = np.lexsort((lengths, row_of_span // BAND, block_of_span))
    place_of_span = np.empty_like(lengths)
    place_of_span[spans] = np.arange(len(spans))
    # Sorting numbers that carry their own index is several times as fast as a stable argsort.
    ranks = np.sort(place_of_span[span_of_entry] << 32 | np.arange(len(columns))) & 0xFFFFFFFF
    return SparseRows(
        taps=taps.astype(np.int32),
        block_starts=block_starts.astype(np.int32),
        span_rows=row_of_span[spans].astype(np.uint32),
        span_starts=np.concatenate([[0], lengths[spans].cumsum()]).astype(np.uint32),
        slots=(columns - block_starts[block_of_entry]).astype(np.uint16)[ranks],
        ranks=ranks.astype(np.uint32),
        positions=entries.positions,
    )


def _blocks(geometry: Geometry, channels: int, width: int, backward: bool) -> tuple[Array, Array]:
    """Return the order of the taps, and the column at which each block starts.

    A block is skipped where all its taps meet padding, so wide layers keep their taps apart.
    """
    height, across = geometry.kernel
    row, column = np.divmod(np.arange(height * across), across)
    if height * across * channels <= 2 * width:
        keys = [0 * row]
    else:
        keys = [row] if 2 * channels < width else [row, column]
    if backward:  # Under a stride, an input pixel meets only the taps of one residue.
        keys += [
            tap * d % s
            for tap, d, s in zip((row, column), geometry.dilation, geometry.stride, strict=True)
        ]
    group_of_tap = np.unique(np.stack(keys, 1), axis=0, return_inverse=True)[1].reshape(-1)
    starts: list[int] = []
    first = 0
    for size in np.bincount(group_of_tap) * channels:
        even_width = math.ceil(size / math.ceil(size / width))
        starts += range(
            first, first + size, REGISTER_LANES * math.ceil(even_width / REGISTER_LANES)
        )
        first += size
    # Backwards, later taps read earlier pixels. In this order a row's runs are evenly spaced.
    order = np.lexsort((-column if backward else column, row, group_of_tap))
    return order, np.array([*starts, first])
