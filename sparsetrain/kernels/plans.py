"""Working out once how a product of given shapes is cut up, to suit this processor's caches."""

import math
from typing import NamedTuple

import numpy as np

from sparsetrain.kernels.geometry import Geometry, Route, route
from sparsetrain.kernels.layout import SMALLEST_BATCH_LAST, strides_of
from sparsetrain.kernels.machine import FLOAT_BYTES, L2_BYTES
from sparsetrain.kernels.rows import BAND, SparseRows
from sparsetrain.kernels.sweep import Schedule
from sparsetrain.kernels.tiles import LANES, RUN_BYTES, Steps

Shape = tuple[int, ...]
#: A run that is read this often pays for its copy to a panel, which has all the cache's sets.
_READS_WORTH_A_COPY = 12
#: Runs that lie a multiple of this apart would fight over a few sets of the cache.
_CONFLICTING_STEP = 2048
_WHOLE_ROWS = 1 << 30


class Call(NamedTuple):
    """All that a plan depends on, other than its layer."""

    shape: Shape
    """That of the layer's input."""
    channels_last: bool
    is_backward: bool
    parts: int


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
    shape: Shape
    strides: Shape
    """Those of the target."""


def plan(call: Call, output_shape: Shape, rows: SparseRows, geometry: Geometry | None) -> Plan:
    """Plan a convolution, or without a `geometry` a linear layer."""
    read, shape = (output_shape, call.shape) if call.is_backward else (call.shape, output_shape)
    if geometry is None:
        geometry, batch, size, is_batch_last = Geometry(), math.prod(shape[:-1]), (1, 1), False
        source, written = (Steps(s[-1], 0, FLOAT_BYTES, s[-1] * FLOAT_BYTES) for s in (read, shape))
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    else:
        batch, size = shape[0], (call.shape[2], call.shape[3])
        is_batch_last, strides = batch >= SMALLEST_BATCH_LAST, strides_of(shape, call.channels_last)
        source, written = (_steps(maps, call.channels_last) for maps in (read, shape))
    strip = _strip_width(source, written, geometry, call) if is_batch_last else _WHOLE_ROWS
    path = route(geometry, size, strip, call.is_backward)

    bands = math.ceil(written.channels / BAND)
    stacks = _stacks(bands, math.ceil(len(path.order) * batch / LANES), call)
    widest = int(np.diff(rows.block_starts).max())
    tallest = min(written.channels, math.ceil(bands / stacks) * BAND)
    is_read_often = len(rows.slots) >= _READS_WORTH_A_COPY * int(rows.block_starts[-1]) * stacks
    is_conflicting = source.channel % _CONFLICTING_STEP == 0
    schedule = Schedule(
        batch=batch,
        is_batch_last=int(is_batch_last),
        stacks=stacks,
        widest=widest,
        tallest=tallest,
        spare_runs=math.ceil(max(widest, tallest) / LANES),
        copies_source=int(source.channel != RUN_BYTES and (is_read_often or is_conflicting)),
        copies_rows=int(is_conflicting),
        # A pixel's neighbours in the next row of its strip are this far along the route.
        memory=strip + 1 if strip > 1 else 1,
    )
    panel_bytes = (widest + 2 * tallest + 2 * schedule.spare_runs) * RUN_BYTES
    return Plan(source, written, path, schedule, rows, call.parts, panel_bytes, shape, strides)


def _steps(shape: Shape, channels_last: bool) -> Steps:
    example, channel, _, pixel = (FLOAT_BYTES * n for n in strides_of(shape, channels_last))
    return Steps(shape[1], pixel, channel, example)


def _stacks(bands: int, tiles: int, call: Call) -> int:
    """Choose so many stacks that one's totals and partners fit half the second-level cache."""
    band_bytes = BAND * RUN_BYTES * (2 if call.is_backward else 1)
    stacks = math.ceil(bands / max(1, L2_BYTES // 2 // band_bytes))
    is_uneven = tiles * stacks < 4 * call.parts and tiles * stacks % call.parts
    return min(bands, stacks * call.parts) if is_uneven else stacks


def _strip_width(source: Steps, written: Steps, geometry: Geometry, call: Call) -> int:
    """Choose how many pixels wide the strips are in which the route goes down an image.

    The pixels that one row of a strip reads should still be in the second-level cache for the next.
    """
    height, width = geometry.kernel
    if height == 1:
        return _WHOLE_ROWS
    for_each = height * source.pixel + written.pixel * (2 if call.is_backward else 1)
    return max(1, (L2_BYTES * 4 // 5 - height * (width - 1) * source.pixel) // for_each)
