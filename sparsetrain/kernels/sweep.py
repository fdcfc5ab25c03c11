"""One thread's share of a sparse product: for each of its tiles, every block of the weight."""

from typing import Any, NamedTuple

import numpy as np

from sparsetrain.kernels import spans
from sparsetrain.kernels.compiler import allocating, helper, inlined
from sparsetrain.kernels.geometry import OUTSIDE, Route
from sparsetrain.kernels.rows import BAND, SparseRows
from sparsetrain.kernels.simd import CACHE_LINE, FLOAT_BYTES, floats_at, splat, store, zeros
from sparsetrain.kernels.spans import Panel, Stretch
from sparsetrain.kernels.tiles import (
    LANES,
    OWN_PIXEL,
    RUN_BYTES,
    Operand,
    Tile,
    cut,
    locate,
    move,
)

Array = Any
#: A thread works on this many bands at once at most, so that their totals stay in its own cache.
_MOST_BANDS = 6
_FETCHED_ROWS = 3
#: Runs that lie a multiple of this apart would fight over a few sets of the cache.
_CONFLICTING_STEP = 2048
#: A run that is read this often pays for its copy to a panel, where it stays in the cache for sure.
_READS_WORTH_A_COPY = 12


class Product(NamedTuple):
    """The target gets the source times the weight, and `sums` the source times the partner."""

    source: Operand
    target: Operand
    partner: Operand
    batch: int
    bias: int
    """The address of the bias, or 0 if there is none."""


class Workspace(NamedTuple):
    """A thread's own memory. The numbers after `stacks` are addresses in `floats`."""

    floats: Array
    runs: Array
    upcoming: Array
    tile: Tile
    stacks: int
    """Into how many stacks of bands the rows are cut."""
    sources: int
    totals: int
    partners: int
    blank: int
    """Padding is read from here."""
    waste: int
    """Lanes beyond the last pixel are written to here."""


@allocating
def workspace(product: Product, pixels: int, block_starts: Array, parts: int) -> Workspace:
    row_count = max(product.target.channels, product.partner.channels)
    tiles, bands = _ceil(pixels * product.batch, LANES), _ceil(row_count, BAND)
    stacks = _ceil(bands, _MOST_BANDS)
    if tiles * stacks < 4 * parts and tiles * stacks % parts:  # Too few to share out evenly.
        stacks = min(bands, stacks * parts)
    widest, tallest = 0, min(row_count, _ceil(bands, stacks) * BAND)
    for block in range(len(block_starts) - 1):
        widest = max(widest, block_starts[block + 1] - block_starts[block])
    spare_runs = _ceil(max(widest, tallest), LANES)

    floats = np.empty((1 + widest + 2 * tallest + 2 * spare_runs) * LANES, np.float32)
    sources = _ceil(np.int64(floats.ctypes.data), CACHE_LINE) * CACHE_LINE
    totals = sources + widest * RUN_BYTES
    partners = totals + tallest * RUN_BYTES
    blank = partners + tallest * RUN_BYTES
    for run in range(spare_runs):
        store(blank + run * RUN_BYTES, zeros(64))
    waste = blank + spare_runs * RUN_BYTES

    runs, fields = np.empty(widest, np.int64), np.empty(4 * LANES, np.int64)
    upcoming = np.empty(_FETCHED_ROWS * product.source.channels + 2 * row_count, np.int64)
    tile = Tile(fields[:64], fields[64:128], fields[128:192], fields[192:])
    return Workspace(floats, runs, upcoming, tile, stacks, sources, totals, partners, blank, waste)


@inlined
def sweep_part(
    product: Product,
    route: Route,
    rows: SparseRows,
    values: Array,
    sums: Array,
    own: Workspace,
    part: int,
    parts: int,
) -> None:
    """Go through a share of the pairs of a tile and a stack of bands."""
    source, target, partner, batch, bias = product
    row_count, tile, stacks = max(target.channels, partner.channels), own.tile, own.stacks
    pairs, bands = _ceil(len(route.order) * batch, LANES) * stacks, _ceil(row_count, BAND)
    pace = _ceil(len(own.upcoming), max(len(rows.span_rows), 1))
    is_read_often = len(rows.slots) >= _READS_WORTH_A_COPY * rows.block_starts[-1] * stacks
    may_stay = source.channel_step == RUN_BYTES or not (
        is_read_often or source.channel_step % _CONFLICTING_STEP == 0
    )
    for entry in range(len(sums)):
        sums[entry] = 0

    for pair in range(pairs * part // parts, pairs * (part + 1) // parts):
        number, stack = divmod(pair, stacks)
        first_band, last_band = bands * stack // stacks, bands * (stack + 1) // stacks
        top = first_band * BAND
        height = min(last_band * BAND, row_count) - top
        pieces = cut(tile, number, route, batch, source)
        # A tile of one piece can be used where it lies, and any other is copied to a panel.
        stays = pieces == 1 and may_stay

        totals = Panel(own.totals - top * RUN_BYTES, RUN_BYTES)
        partners = Panel(own.partners - top * RUN_BYTES, RUN_BYTES)
        if target.address:
            if stays:
                locate(tile, pieces, route, OWN_PIXEL, target, 0, own.waste)
                totals = Panel(tile.addresses[0], target.channel_step)
            _start_totals(totals, top, height, bias)
        if partner.address:
            locate(tile, pieces, route, OWN_PIXEL, partner, 0 if stays else top, own.blank)
            if stays:
                partners = Panel(tile.addresses[0], partner.channel_step)
            else:
                move(tile, pieces, partner.channel_step, own.blank, own.partners, height, True)

        listed = _list_upcoming(own.upcoming, product, route, number)
        upcoming = own.upcoming[listed * stack // stacks : listed * (stack + 1) // stacks]
        for block in range(len(rows.block_starts) - 1):
            first = np.int64(rows.band_starts[block * bands + first_band])
            last = np.int64(rows.band_starts[block * bands + last_band])
            if first == last or not _find_runs(source, own, pieces, route, rows, block, stays):
                continue
            stretch = Stretch(
                rows.span_rows[first:last],
                rows.span_starts[first:],
                rows.slots,
                own.runs,
                upcoming,
                pace,
            )
            upcoming = upcoming[(last - first) * pace :]
            if not partner.address:
                spans.multiply(stretch, values, totals)
            elif not target.address:
                spans.correlate(stretch, partners, sums)
            else:
                spans.multiply_and_correlate(stretch, values, totals, partners, sums)

        if target.address and not stays:
            locate(tile, pieces, route, OWN_PIXEL, target, top, own.waste)
            move(tile, pieces, target.channel_step, own.waste, own.totals, height, False)


@inlined
def _find_runs(
    source: Operand,
    own: Workspace,
    pieces: int,
    route: Route,
    rows: SparseRows,
    block: int,
    stays: bool,
) -> bool:
    """Point `own.runs` at a block's activations. Returns False if they are all padding."""
    width = rows.block_starts[block + 1] - rows.block_starts[block]
    place, channel = divmod(int(rows.block_starts[block]), source.channels)
    slot, has_pixels = 0, False
    while slot < width:
        count = min(source.channels - channel, width - slot)
        is_inside = locate(own.tile, pieces, route, rows.taps[place], source, channel, own.blank)
        if not is_inside:
            start, step = own.blank, 0
        elif stays:
            start, step = own.tile.addresses[0], source.channel_step
        else:
            start, step = own.sources + slot * RUN_BYTES, RUN_BYTES
            move(own.tile, pieces, source.channel_step, own.blank, start, count, True)
        for offset in range(count):
            own.runs[np.uint64(slot + offset)] = start + offset * step
        slot, place, channel, has_pixels = slot + count, place + 1, 0, has_pixels | is_inside
    return has_pixels


@helper
def _start_totals(totals: Panel, top: int, height: int, bias: int) -> None:
    for row in range(top, top + height):
        start = floats_at(bias + row * FLOAT_BYTES, 1)[0] if bias else np.float32(0)
        store(totals.address + row * totals.step, splat(start, zeros(64)))


@inlined
def _list_upcoming(upcoming: Array, product: Product, route: Route, number: int) -> int:
    """List roughly the memory that later tiles will be the first to need. Return how many runs."""
    source, target, partner, batch, _ = product
    lead = LANES if source.channel_step == FLOAT_BYTES else max(batch, LANES)
    place, example = divmod(number * LANES + lead, batch)
    if place >= len(route.order):
        return 0
    pixel, taps = route.order[place], route.table.shape[1]
    count = _list_tile(upcoming, 0, target, pixel, example)
    count = _list_tile(upcoming, count, partner, pixel, example)
    # Only the window's last column is new. Its upper pixels were read a whole row of the image ago.
    for tap in range(taps - 1, -1, -_ceil(taps, _FETCHED_ROWS)):
        if route.table[pixel, tap] != OUTSIDE:
            count = _list_tile(upcoming, count, source, route.table[pixel, tap], example)
    return int(count)


@helper
def _list_tile(upcoming: Array, count: int, operand: Operand, pixel: int, example: int) -> int:
    """Append a tile's worth of a pixel's memory to `upcoming`, and return the new count.

    Over all of the pixel's examples, these stretches add up to the whole pixel.
    """
    step = max(operand.example_step, operand.channels * FLOAT_BYTES)
    start = operand.address + pixel * operand.pixel_step + example * step
    for run in range(operand.channels):
        upcoming[np.uint64(count + run)] = start + run * RUN_BYTES
    return count + operand.channels


@helper
def _ceil(count: int, size: int) -> int:
    return (count + size - 1) // size
