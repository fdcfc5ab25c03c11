"""The sparse products, tile by tile. A linear layer is a convolution with one tap.

The forward pass walks the rows by output channel. The backward pass walks them by input channel,
with the output's gradient as its source and the input as each row's partner.
"""

from typing import Any

import numpy as np
from torch import Tensor

from sparsetrain.kernels import spans
from sparsetrain.kernels.compiler import helper, prange, thread_count, threaded
from sparsetrain.kernels.kept_values import gathered, scattered
from sparsetrain.kernels.rows import BAND, FEWEST_USES_TO_COPY, SparseRows
from sparsetrain.kernels.simd import FLOAT_BYTES, floats_at, prefetch, splat, store, zeros
from sparsetrain.kernels.spans import Panel
from sparsetrain.kernels.tiles import (
    ABSENT,
    LANES,
    OWN_PIXEL,
    RUN_BYTES,
    Operand,
    cut,
    empty_tile,
    locate,
    move,
)
from sparsetrain.kernels.windows import Route

Array = Any
_CACHE_LINE = 64
#: A thread works on this many bands at once at most, so that their totals stay in its own cache.
_MOST_BANDS = 6
_NO_VALUES, _NO_SUMS = np.empty(0, np.float32), np.empty((0, 0), np.float32)


def multiply(
    source: Operand,
    target: Operand,
    batch: int,
    route: Route,
    rows: SparseRows,
    values: Array,
    bias: Tensor | None = None,
) -> None:
    start = 0 if bias is None else bias.data_ptr()
    _sweep(source, target, ABSENT, batch, route, rows, values, start, _NO_SUMS, thread_count())


def weight_gradient(
    source: Operand,
    target: Operand,
    partner: Operand,
    batch: int,
    route: Route,
    rows: SparseRows,
    weight: Tensor,
) -> Tensor:
    """Also writes the input's gradient to `target`. If that is absent, the others may swap."""
    parts = thread_count()
    values = gathered(weight, rows) if target.address else _NO_VALUES
    sums = np.empty((parts, len(rows.slots)), np.float32)
    _sweep(source, target, partner, batch, route, rows, values, 0, sums, parts)
    return scattered(sums, rows, weight)


def multiply_each(
    source: Operand,
    target: Operand,
    batch: int,
    rows: SparseRows,
    values: Array,
    bias: Tensor | None,
) -> None:
    """For a linear layer on very few examples, one after the other. `rows` has a single block."""
    start = 0 if bias is None else bias.data_ptr()
    _sweep_each(source, target, batch, rows, values, start, thread_count())


@threaded
def _sweep_each(
    source: Operand,
    target: Operand,
    batch: int,
    rows: SparseRows,
    values: Array,
    bias: int,
    parts: int,
) -> None:
    count = len(rows.span_rows)
    for example in range(batch):
        inputs = floats_at(source.address + example * source.example_step, source.channels)
        totals = floats_at(target.address + example * target.example_step, target.channels)
        for row in range(len(totals)):
            totals[row] = floats_at(bias, len(totals))[row] if bias else 0
        for part in prange(parts):
            first, last = count * np.int64(part) // parts, count * np.int64(part + 1) // parts
            spans.multiply_one(rows, first, last, inputs, values, totals)


@threaded
def _sweep(
    source: Operand,
    target: Operand,
    partner: Operand,
    batch: int,
    route: Route,
    rows: SparseRows,
    values: Array,
    bias: int,
    sums: Array,
    parts: int,
) -> None:
    for part in prange(parts):
        _sweep_part(
            source, target, partner, batch, route, rows, values, bias, sums, np.int64(part), parts
        )


@helper
def _sweep_part(
    source: Operand,
    target: Operand,
    partner: Operand,
    batch: int,
    route: Route,
    rows: SparseRows,
    values: Array,
    bias: int,
    all_sums: Array,
    part: int,
    parts: int,
) -> None:
    """One thread's share of the pairs of a tile and a stack of bands."""
    row_count, blocks = max(target.channels, partner.channels), len(rows.block_starts) - 1
    tiles, bands = _ceil(len(route.order) * batch, LANES), _ceil(row_count, BAND)
    stacks = _ceil(bands, _MOST_BANDS)
    if tiles * stacks < 4 * parts and tiles * stacks % parts:
        stacks = min(bands, stacks * parts)
    may_stay = len(rows.slots) < FEWEST_USES_TO_COPY * rows.block_starts[blocks]

    widest = 0
    for block in range(blocks):
        widest = max(widest, rows.block_starts[block + 1] - rows.block_starts[block])
    tallest = min(row_count, _ceil(bands, stacks) * BAND)
    spare_runs = _ceil(max(widest, tallest), LANES)
    scratch = np.empty((1 + widest + 2 * tallest + 2 * spare_runs) * LANES, np.float32)
    sources = _ceil(np.int64(scratch.ctypes.data), _CACHE_LINE) * _CACHE_LINE
    own_totals = sources + widest * RUN_BYTES
    own_partners = own_totals + tallest * RUN_BYTES
    blank = own_partners + tallest * RUN_BYTES  # Padding is read from here.
    waste = blank + spare_runs * RUN_BYTES  # Lanes beyond the last pixel are written to here.
    _clear(floats_at(blank, spare_runs * LANES))
    runs, tile, sums = np.empty(widest, np.int64), empty_tile(), 0
    if partner.address:
        _clear(all_sums[part])
        sums = np.int64(all_sums[part].ctypes.data)

    for item in range(tiles * stacks * part // parts, tiles * stacks * (part + 1) // parts):
        number, stack = divmod(item, stacks)
        first_band, last_band = bands * stack // stacks, bands * (stack + 1) // stacks
        top = first_band * BAND
        height = min(last_band * BAND, row_count) - top
        pieces = cut(tile, number, route, batch, source)
        stays = may_stay and pieces == 1

        totals = Panel(own_totals - top * RUN_BYTES, RUN_BYTES)
        partners = Panel(own_partners - top * RUN_BYTES, RUN_BYTES)
        if target.address:
            if stays:
                locate(tile, pieces, route, OWN_PIXEL, target, 0, waste)
                totals = Panel(tile.addresses[0], target.channel_step)
            _start_totals(totals, top, height, bias)
        if partner.address and stays:
            locate(tile, pieces, route, OWN_PIXEL, partner, 0, blank)
            partners = Panel(tile.addresses[0], partner.channel_step)
        elif partner.address:
            locate(tile, pieces, route, OWN_PIXEL, partner, top, blank)
            move(tile, pieces, partner.channel_step, blank, own_partners, height, True)
        if stays:
            _fetch_next_pixel(source, route, tile.pixels[0], tile.examples[0])

        for block in range(blocks):
            first = rows.band_starts[block * bands + first_band]
            last = rows.band_starts[block * bands + last_band]
            panel = 0 if stays else sources
            if first == last or not _find_runs(
                source, tile, pieces, route, rows, block, blank, panel, runs
            ):
                continue
            if not partner.address:
                spans.multiply(rows, first, last, runs, values, totals)
            elif not target.address:
                spans.correlate(rows, first, last, runs, partners, sums)
            else:
                spans.multiply_and_correlate(
                    rows, first, last, runs, values, totals, partners, sums
                )

        if target.address and not stays:
            locate(tile, pieces, route, OWN_PIXEL, target, top, waste)
            move(tile, pieces, target.channel_step, waste, own_totals, height, False)
    scratch[0] = 0  # This keeps it alive while only its address is in use.


@helper
def _find_runs(
    source: Operand,
    tile: Any,
    pieces: int,
    route: Route,
    rows: SparseRows,
    block: int,
    blank: int,
    panel: int,
    runs: Array,
) -> bool:
    """Point `runs` at a block's activations, copied to any `panel`. False if all is padding."""
    width = rows.block_starts[block + 1] - rows.block_starts[block]
    place, channel = divmod(np.int64(rows.block_starts[block]), source.channels)
    slot, has_pixels = 0, False
    while slot < width:
        count = min(source.channels - channel, width - slot)
        is_inside = locate(tile, pieces, route, rows.taps[place], source, channel, blank)
        if not is_inside:
            start, step = blank, 0
        elif panel:
            start, step = panel + slot * RUN_BYTES, RUN_BYTES
            move(tile, pieces, source.channel_step, blank, start, count, True)
        else:
            start, step = tile.addresses[0], source.channel_step
        for each in range(count):
            runs[np.uint64(slot + each)] = start + each * step
        slot, place, channel, has_pixels = slot + count, place + 1, 0, has_pixels | is_inside
    return has_pixels


@helper
def _start_totals(totals: Panel, top: int, height: int, bias: int) -> None:
    for row in range(top, top + height):
        start = floats_at(bias + row * FLOAT_BYTES, 1)[0] if bias else np.float32(0)
        store(totals.address + row * totals.step, splat(start, zeros(64)))


@helper
def _fetch_next_pixel(source: Operand, route: Route, pixel: int, example: int) -> None:
    """Entries read their runs in an order that the processor cannot foresee."""
    upcoming = 0
    for tap in range(route.table.shape[1]):
        upcoming = max(upcoming, route.table[min(pixel + 1, len(route.table) - 1), tap])
    start = source.address + upcoming * source.pixel_step + example * source.example_step
    for channel in range(source.channels):
        for line in range(0, RUN_BYTES, _CACHE_LINE):
            prefetch(start + channel * source.channel_step + line)


@helper
def _clear(array: Array) -> None:
    for index in range(len(array)):
        array[index] = 0


@helper
def _ceil(count: int, size: int) -> int:
    return (count + size - 1) // size
