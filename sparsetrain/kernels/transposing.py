"""Transposing stacks of matrices, a cache line at a time."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from sparsetrain.kernels.compiler import helper, prange, thread_count, threaded
from sparsetrain.kernels.machine import FLOAT_BYTES, REGISTER_LANES
from sparsetrain.kernels.simd import (
    load,
    store,
    transpose_square,
    zeros,
)

_TILE = 16  # A cache line of floats.


class Strides(NamedTuple):
    """How many floats lead to the next matrix and to the next row."""

    matrix: int
    row: int


def transpose(
    source: Tensor,
    target: Tensor,
    source_strides: Strides,
    target_strides: Strides,
    shape: tuple[int, int, int],
) -> None:
    """`shape` is the source's count of matrices, rows and columns."""
    addresses = source.data_ptr(), target.data_ptr()
    _transpose(*addresses, source_strides, target_strides, shape, thread_count())


@threaded
def _transpose(
    source: int,
    target: int,
    source_strides: Strides,
    target_strides: Strides,
    shape: Any,
    parts: int,
) -> None:
    for part in prange(parts):
        _transpose_part(
            source, target, source_strides, target_strides, shape, np.int64(part), parts
        )


@helper
def _transpose_part(
    source: int,
    target: int,
    source_strides: Strides,
    target_strides: Strides,
    shape: Any,
    part: int,
    parts: int,
) -> None:
    matrices, rows, columns = shape
    down, across = (rows + _TILE - 1) // _TILE, (columns + _TILE - 1) // _TILE
    source_row, target_row = source_strides.row * FLOAT_BYTES, target_strides.row * FLOAT_BYTES
    tiles = matrices * down * across
    for tile in range(tiles * part // parts, tiles * (part + 1) // parts):
        matrix, within = divmod(tile, down * across)
        # Along the short side first, so that the long side's rows are read or written in order.
        top, left = divmod(within, across) if across <= down else divmod(within, down)[::-1]
        top, left = top * _TILE, left * _TILE
        start = source + (matrix * source_strides.matrix + left) * FLOAT_BYTES + top * source_row
        end = target + (matrix * target_strides.matrix + top) * FLOAT_BYTES + left * target_row
        height, width = min(_TILE, rows - top), min(_TILE, columns - left)
        block = 1 if height % REGISTER_LANES or width % REGISTER_LANES else REGISTER_LANES
        for row in range(0, height, block):
            for column in range(0, width, block):
                read = start + row * source_row + column * FLOAT_BYTES
                write = end + column * target_row + row * FLOAT_BYTES
                if block > 1:
                    transpose_square((read, source_row), (write, target_row))
                else:
                    store(write, load(read, zeros(1)))
