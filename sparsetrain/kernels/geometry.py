"""Which pixels a sliding window joins. Tables of these make padding and strides free of cost."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

Pair = tuple[int, int]
OUTSIDE = -1


class Geometry(NamedTuple):
    """How the window of a convolution or a pooling slides, as (height, width) pairs."""

    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)

    def output_size(self, size: Pair) -> Pair:
        return _output_size(self, size)


@lru_cache(maxsize=1024)
def _output_size(geometry: Geometry, size: Pair) -> Pair:
    height, width = (
        (side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        for side, kernel, stride, padding, dilation in zip(size, *geometry, strict=True)
    )
    return height, width


@lru_cache(maxsize=256)
def pixel_tables(geometry: Geometry, size: Pair) -> tuple[Any, Any]:
    """The input pixel that each (output pixel, tap) reads, and the reverse."""
    rows, columns = (
        np.arange(count)[:, None] * stride - padding + np.arange(kernel) * dilation
        for count, kernel, stride, padding, dilation in zip(
            geometry.output_size(size), *geometry, strict=True
        )
    )
    rows, columns = rows[:, None, :, None], columns[None, :, None, :]
    inside = (rows >= 0) & (rows < size[0]) & (columns >= 0) & (columns < size[1])
    taps = geometry.kernel[0] * geometry.kernel[1]
    reads = np.where(inside, rows * size[1] + columns, OUTSIDE).reshape(-1, taps).astype(np.int32)
    feeds = np.full((size[0] * size[1], taps), OUTSIDE, np.int32)
    pixels, tap = np.nonzero(reads != OUTSIDE)
    feeds[reads[pixels, tap], tap] = pixels
    return reads, feeds


class Route(NamedTuple):
    """How a product goes through the pixels that it writes."""

    order: Any
    table: Any
    """For each written pixel and each tap, the pixel that is read, or `OUTSIDE`."""
    pixels_read: int


@lru_cache(maxsize=512)
def route(geometry: Geometry, size: Pair, strip: int, is_backward: bool) -> Route:
    """Return a route that goes down the image in strips of at most this many pixels."""
    reads, feeds = pixel_tables(geometry, size)
    table, other = (feeds, reads) if is_backward else (reads, feeds)
    width = size[1] if is_backward else geometry.output_size(size)[1]
    row, column = np.divmod(np.arange(len(table)), width)
    # Under a stride, only input pixels of one residue meet the same taps, so they go together.
    residue = column % (geometry.stride[1] if is_backward else 1)
    order = np.lexsort((residue, row, column * math.ceil(width / strip) // width))
    return Route(order.astype(np.int32), table, len(other))
