"""Working out once how a product of given shapes is cut up, to suit this processor's caches."""

import math
from typing import NamedTuple

import numpy as np

from sparsetrain.kernels.geometry import Geometry, Route, route
from sparsetrain.kernels.layout import kernel_steps, kernel_strides
from sparsetrain.kernels.machine import FLOAT_BYTES, L2_BYTES
from sparsetrain.kernels.rows import BAND, SparseRows
from sparsetrain.kernels.sweep import Schedule
from sparsetrain.kernels.tiles import LANES, RUN_BYTES, Steps

Shape = tuple[int, ...]
#: A run that is read this often pays for its copy to a panel, which has all the cache's sets.
_READS_WORTH_A_COPY = 12
#: Runs that lie a multiple of this apart would fight over a few sets of the cache.
_CONFLICTING_STEP = 2048


class Plan(NamedTuple):
    source: Steps
    written: Steps
    """The steps of both the target and the partner."""
    route: Route
    schedule: Schedule
    rows: SparseRows
    parts: int
    panel_bytes: int
    """The memory that each part needs for its panels."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """Those of the target."""


def plan(
    rows: SparseRows,
    shapes: tuple[Shape, Shape],
    geometry: Geometry | None,
    is_backward: bool,
    parts: int,
) -> Plan:
    """`shapes` are those of the layer's input and output. A linear layer has no `geometry`."""
    read, shape = reversed(shapes) if is_backward else shapes
    if geometry is None:
        geometry, batch, size = Geometry(), math.prod(shape[:-1]), (1, 1)
        source, written = (Steps(s[-1], 0, FLOAT_BYTES, s[-1] * FLOAT_BYTES) for s in (read, shape))
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    else:
        batch, size = shape[0], (shapes[0][2], shapes[0][3])
        source, written, strides = kernel_steps(read), kernel_steps(shape), kernel_strides(shape)
    strip = _strip_width(source, written, geometry, is_backward)
    path = route(geometry, size, strip, is_backward)
    tiles = math.ceil(len(path.order) * batch / LANES)
    schedule = _schedule(rows, source, written, batch, tiles, strip, is_backward, parts)
    runs = schedule.widest + 2 * schedule.tallest + 2 * schedule.spare_runs
    return Plan(source, written, path, schedule, rows, parts, runs * RUN_BYTES, shape, strides)


def _schedule(
    rows: SparseRows,
    source: Steps,
    written: Steps,
    batch: int,
    tiles: int,
    strip: int,
    is_backward: bool,
    parts: int,
) -> Schedule:
    bands = math.ceil(written.channels / BAND)
    # A stack's totals and partners stay in the second-level cache while all blocks pass by.
    band_bytes = BAND * RUN_BYTES * (2 if is_backward else 1)
    stacks = math.ceil(bands / max(1, L2_BYTES // 2 // band_bytes))
    if tiles * stacks < 4 * parts and tiles * stacks % parts:  # Too few to share out evenly.
        stacks = min(bands, stacks * parts)
    widest = int(np.diff(rows.block_starts).max())
    tallest = min(written.channels, math.ceil(bands / stacks) * BAND)
    is_read_often = len(rows.slots) >= _READS_WORTH_A_COPY * int(rows.block_starts[-1]) * stacks
    is_conflicting = source.channel % _CONFLICTING_STEP == 0
    return Schedule(
        batch=batch,
        stacks=stacks,
        widest=widest,
        tallest=tallest,
        spare_runs=math.ceil(max(widest, tallest) / LANES),
        copies_source=int(source.channel != RUN_BYTES and (is_read_often or is_conflicting)),
        copies_rows=int(is_conflicting),
        # Neighbours in the next row of a strip are this far along the route.
        memory=strip + 1 if strip > 1 else 1,
    )


def _strip_width(source: Steps, written: Steps, geometry: Geometry, is_backward: bool) -> int:
    """Choose how many pixels wide the strips are in which the route goes down an image.

    The pixels that one row of a strip reads should still be in the cache for the next row.
    """
    height, width = geometry.kernel
    if source.channel == FLOAT_BYTES or height == 1:  # A tile may have many pixels.
        return 1 << 30
    for_each = height * source.pixel + written.pixel * (2 if is_backward else 1)
    room = L2_BYTES * 0.8 - height * (width - 1) * source.pixel
    return max(1, int(room // for_each))
