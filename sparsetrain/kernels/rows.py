"""A mask's kept entries, in the order in which the product kernels walk them.

The weight is a matrix with a row for each channel that is written, and a column for each tap and
channel that is read. Columns are cut into blocks whose activations fit the first-level cache, and
rows into bands that threads can share out. The entries of one row in one block are a span.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sparsetrain.kernels.geometry import Geometry

Array = Any
BAND = 128
#: The most columns that a 16-bit slot can tell apart.
WIDEST_BLOCK = 1 << 16
_COLUMNS_IN_CACHE = 96  # They take 24 KiB.
#: Each span loads and stores its row's totals. With fewer entries than this, that cost dominates.
_SHORTEST_MEAN_SPAN = 20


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
    band_starts: Array
    """The first span of each band of each block."""
    span_rows: Array
    span_starts: Array
    """Each span's first entry."""
    slots: Array
    """Each entry's column, counted from the start of its block."""
    ranks: Array
    """Each entry's place in `positions`."""
    positions: Array
    """Where the kept entries lie in the weight's memory, in ascending order."""


def block_width(kept: int, rows: int, columns: int) -> int:
    """Choose a block's number of columns: what fits the cache, or more if spans would be short."""
    for_long_spans = _SHORTEST_MEAN_SPAN * rows * columns // max(kept, 1)
    return min(max(_COLUMNS_IN_CACHE, for_long_spans), WIDEST_BLOCK)


def sparse_rows(
    entries: Entries, rows: int, channels: int, geometry: Geometry, width: int, backward: bool
) -> SparseRows:
    """Sort the entries into blocks, bands and spans.

    `rows` counts the channels that are written and `channels` those that are read. `width` is the
    most columns of a block.
    """
    taps, block_starts = _blocks(geometry, channels, width, backward)
    blocks, bands = len(block_starts) - 1, math.ceil(rows / BAND)
    columns = np.argsort(taps)[entries.taps] * channels + entries.read
    block_of_entry = np.repeat(np.arange(blocks), np.diff(block_starts))[columns]

    span_of_entry = block_of_entry * rows + entries.written
    lengths = np.bincount(span_of_entry, minlength=blocks * rows)
    spans = np.flatnonzero(lengths)
    band_of_span = spans // rows * bands + spans % rows // BAND
    # With spans of equal length side by side, the processor foresees where each loop ends.
    spans = spans[np.lexsort((lengths[spans], band_of_span))]
    place_of_span = np.empty_like(lengths)
    place_of_span[spans] = np.arange(len(spans))
    # Sorting numbers that carry their own index is several times as fast as a stable argsort.
    ranks = np.sort(place_of_span[span_of_entry] << 32 | np.arange(len(columns))) & 0xFFFFFFFF
    return SparseRows(
        taps=taps.astype(np.int32),
        block_starts=block_starts.astype(np.int32),
        band_starts=_starts(np.bincount(band_of_span, minlength=blocks * bands)),
        span_rows=(spans % rows).astype(np.uint32),
        span_starts=_starts(lengths[spans]),
        slots=(columns - block_starts[block_of_entry]).astype(np.uint16)[ranks],
        ranks=ranks.astype(np.uint32),
        positions=entries.positions,
    )


def _starts(counts: Array) -> Array:
    return np.concatenate([[0], counts.cumsum()]).astype(np.uint32)


def _blocks(geometry: Geometry, channels: int, width: int, backward: bool) -> tuple[Array, Array]:
    """Return the order of the taps, and the column at which each block starts.

    A block is skipped where all its taps meet padding, so wide layers keep their taps apart.
    """
    height, across = geometry.kernel
    row, column = np.divmod(np.arange(height * across), across)
    if height * across * channels <= 2 * width:
        keys = [0 * row]
    else:
        keys = [row] if channels < 2 * width else [row, column]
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
        starts += range(first, first + size, 8 * math.ceil(even_width / 8))
        first += size
    return np.argsort(group_of_tap, kind="stable"), np.array([*starts, first])
