"""Working out once how a product of given shapes is cut up, to suit this processor's caches."""

import math
from typing import NamedTuple

import numpy as np

from sparsetrain.kernels.geometry import Geometry, Pair, Route, route
from sparsetrain.kernels.machine import FLOAT_BYTES, L2_BYTES
from sparsetrain.kernels.rows import BAND, SparseRows
from sparsetrain.kernels.sweep import Schedule
from sparsetrain.kernels.tiles import LANES, RUN_BYTES, Steps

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


def plan(
    rows: SparseRows,
    source: Steps,
    written: Steps,
    batch: int,
    geometry: Geometry,
    size: Pair,
    is_backward: bool,
    parts: int,
) -> Plan:
    """`size` is that of the layer's input. Backwards, the source is the output's gradient."""
    strip = _strip_width(source, written, geometry, is_backward)
    path = route(geometry, size, strip, is_backward)
    tiles, bands = math.ceil(len(path.order) * batch / LANES), math.ceil(written.channels / BAND)
    # A stack's totals and partners stay in the second-level cache while all blocks pass by.
    band_bytes = BAND * RUN_BYTES * (2 if is_backward else 1)
    stacks = math.ceil(bands / max(1, L2_BYTES // 2 // band_bytes))
    if tiles * stacks < 4 * parts and tiles * stacks % parts:  # Too few to share out evenly.
        stacks = min(bands, stacks * parts)
    widest = int(np.diff(rows.block_starts).max())
    tallest = min(written.channels, math.ceil(bands / stacks) * BAND)
    spare_runs = math.ceil(max(widest, tallest) / LANES)

    is_read_often = len(rows.slots) >= _READS_WORTH_A_COPY * int(rows.block_starts[-1]) * stacks
    is_conflicting = source.channel % _CONFLICTING_STEP == 0
    schedule = Schedule(
        batch=batch,
        stacks=stacks,
        widest=widest,
        tallest=tallest,
        spare_runs=spare_runs,
        copies_source=int(source.channel != RUN_BYTES and (is_read_often or is_conflicting)),
        copies_rows=int(is_conflicting),
        memory=strip + 1 if strip > 1 else 1,
    )
    panel_bytes = (widest + 2 * tallest + 2 * spare_runs) * RUN_BYTES
    return Plan(source, written, path, schedule, rows, parts, panel_bytes)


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
