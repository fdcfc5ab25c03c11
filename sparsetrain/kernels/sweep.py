"""One thread's share of a sparse product: for each of its tiles, every block of the weight."""

from typing import Any, NamedTuple

import numpy as np

from sparsetrain.kernels import spans
from sparsetrain.kernels.compiler import allocating, helper, inlined, unsigned
from sparsetrain.kernels.geometry import OUTSIDE, Route
from sparsetrain.kernels.machine import FLOAT_BYTES
from sparsetrain.kernels.rows import BAND, SparseRows
from sparsetrain.kernels.simd import store, zeros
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


class Product(NamedTuple):
    """The target gets the source times the weight, and `sums` the source times the partner."""

    source: Operand
    target: Operand
    partner: Operand
    bias: int
    """The address of the bias, or 0 if there is none."""


class Schedule(NamedTuple):
    """How a product is cut up. `plans` works it out."""

    batch: int
    is_batch_last: int
    stacks: int
    """Into how many stacks of bands the rows are cut."""
    widest: int
    """The most columns in a block."""
    tallest: int
    """The most rows in a stack."""
    spare_runs: int
    """How many runs hold one number for each of those columns or rows."""
    copies_source: int
    copies_rows: int
    """Whether to copy these to a panel even where a tile could be used as it lies."""
    memory: int
    """For how many pixels of the route the cache keeps a pixel of the source."""


class Workspace(NamedTuple):
    """A thread's own memory. The numbers are addresses of panels."""

    runs: Array
    upcoming: Array
    last_reads: Array
    """For each pixel of the source, the latest place in the route that has asked for it."""
    tile: Tile
    sources: int
    totals: int
    partners: int
    blank: int
    """Padding is read from here."""
    waste: int
    """Lanes beyond the last pixel are written to here."""


@allocating
def workspace(product: Product, route: Route, schedule: Schedule, sources: int) -> Workspace:
    totals = sources + schedule.widest * RUN_BYTES
    partners = totals + schedule.tallest * RUN_BYTES
    blank = partners + schedule.tallest * RUN_BYTES
    for run in range(schedule.spare_runs):
        store(blank + run * RUN_BYTES, zeros(64))
    waste = blank + schedule.spare_runs * RUN_BYTES

    rows = max(product.target.channels, product.partner.channels)
    runs, fields = np.empty(schedule.widest, np.int64), np.empty(4 * LANES, np.int64)
    upcoming = np.empty(route.table.shape[1] * product.source.channels + 2 * rows + LANES, np.int64)
    last_reads = np.empty(route.pixels_read, np.int64)
    for pixel in range(len(last_reads)):
        last_reads[pixel] = -1 - schedule.memory
    tile = Tile(fields[:64], fields[64:128], fields[128:192], fields[192:])
    return Workspace(runs, upcoming, last_reads, tile, sources, totals, partners, blank, waste)


@inlined
def sweep_part(
    product: Product,
    route: Route,
    schedule: Schedule,
    rows: SparseRows,
    values: Array,
    sums: Array,
    own: Workspace,
    part: int,
    parts: int,
) -> None:
    """Go through a share of the pairs of a tile and a stack of bands."""
    source, target, partner, bias = product
    row_count, tile, stacks = max(target.channels, partner.channels), own.tile, schedule.stacks
    pairs, bands = _ceil(len(route.order) * schedule.batch, LANES) * stacks, _ceil(row_count, BAND)
    blocks = len(rows.block_starts) - 1
    for entry in range(len(sums)):
        sums[entry] = 0

    begin, listed, fetched = pairs * part // parts, 0, 0
    for pair in range(begin, pairs * (part + 1) // parts):
        number, stack = divmod(pair, stacks)
        top = bands * stack // stacks * BAND
        height = min(bands * (stack + 1) // stacks * BAND, row_count) - top
        if stack == 0 or pair == begin:
            listed, fetched = _list_upcoming(own, product, route, schedule, number + 1), 0
        pace = _ceil(listed, blocks * row_count)
        pieces = cut(tile, number, route, schedule.batch, schedule.is_batch_last)
        # A tile of one piece can be used where it lies, and any other is copied to a panel.
        rows_stay = pieces == 1 and not schedule.copies_rows
        source_stays = pieces == 1 and not schedule.copies_source

        totals = Panel(own.totals - top * RUN_BYTES, RUN_BYTES)
        partners = Panel(own.partners - top * RUN_BYTES, RUN_BYTES)
        if target.address and rows_stay:
            locate(tile, pieces, route, OWN_PIXEL, target, 0, own.waste)
            totals = Panel(tile.addresses[0], target.channel_step)
        if partner.address:
            locate(tile, pieces, route, OWN_PIXEL, partner, 0 if rows_stay else top, own.blank)
            if rows_stay:
                partners = Panel(tile.addresses[0], partner.channel_step)
            else:
                move(tile, pieces, partner.channel_step, own.blank, own.partners, height, True)

        firsts = Panel(bias, FLOAT_BYTES) if bias else Panel(own.blank, 0)
        for block in range(blocks):
            sources, has_pixels = _find_runs(source, own, pieces, route, rows, block, source_stays)
            # A block of padding adds nothing, but the totals must start in some block.
            if not has_pixels and not (firsts.address and block == blocks - 1):
                continue
            first = block * row_count + top
            stretch = Stretch(
                rows.span_rows[first : first + height],
                rows.span_starts[first:],
                rows.slots,
                sources,
                own.runs,
                own.upcoming[fetched:listed],
                pace,
            )
            if not partner.address:
                spans.multiply(stretch, values, totals, firsts)
            elif not target.address:
                spans.correlate(stretch, partners, sums)
            else:
                spans.multiply_and_correlate(stretch, values, totals, firsts, partners, sums)
            firsts, fetched = Panel(0, 0), fetched + height * pace

        if target.address and not rows_stay:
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
) -> tuple[Panel, bool]:
    """Find a block's activations, and say whether any of them is not padding.

    If their runs are evenly spaced, the panel says where. Otherwise it has no address, and they
    are listed in `own.runs`.
    """
    width = rows.block_starts[block + 1] - rows.block_starts[block]
    place, channel = divmod(int(rows.block_starts[block]), source.channels)
    slot, has_pixels, even = 0, False, Panel(0, 0)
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
        if slot == 0:
            even = Panel(start, step)
        elif even.address and (step != even.step or start != even.address + slot * step):
            _list_runs(own.runs, 0, slot, even.address, even.step)
            even = Panel(0, 0)
        if not even.address:
            _list_runs(own.runs, slot, count, start, step)
        slot, place, channel, has_pixels = slot + count, place + 1, 0, has_pixels | is_inside
    return even, has_pixels


@inlined
def _list_upcoming(
    own: Workspace, product: Product, route: Route, schedule: Schedule, number: int
) -> int:
    """List the memory that the tiles from this number on will be the first to need.

    Returns how many runs that is. They are about as much as one tile reads and writes.
    """
    source, target, partner, _ = product
    batch, places, taps = schedule.batch, len(route.order), route.table.shape[1]
    if schedule.is_batch_last:
        # A pixel's memory is listed in order, over the tiles of the pixel before it.
        place, example = divmod(number * LANES + max(batch - LANES, 0), batch)
    else:
        example, place = divmod(number * LANES, places)
    if place >= places or example >= batch:
        return 0
    pixel, count = route.order[place], 0
    for operand in (target, partner):
        count = _list_tile(own.upcoming, count, operand, pixel, example, schedule.is_batch_last)
    # A tile of many pixels has read all but the last row of its window before.
    for tap in range(0 if schedule.is_batch_last else taps - 1, taps):
        read = route.table[pixel, tap]
        if read != OUTSIDE and place - own.last_reads[read] > schedule.memory:
            count = _list_tile(own.upcoming, count, source, read, example, schedule.is_batch_last)
        if read != OUTSIDE and schedule.is_batch_last and example + LANES >= batch:
            own.last_reads[read] = place
    return int(count)


@inlined
def _list_tile(
    upcoming: Array, count: int, operand: Operand, pixel: int, example: int, is_batch_last: int
) -> int:
    """Append about a tile's memory to `upcoming`, and return the new count."""
    start, step = operand.address + pixel * operand.pixel_step, RUN_BYTES
    if is_batch_last:  # Over all of the pixel's examples, these stretches make up the pixel.
        start += example * operand.channels * FLOAT_BYTES
    else:
        start, step = start + example * operand.example_step, max(step, operand.channel_step)
    _list_runs(upcoming, count, operand.channels, start, step)
    return count + operand.channels


@inlined
def _list_runs(addresses: Array, first: int, count: int, start: int, step: int) -> None:
    for run in range(count):
        addresses[unsigned(first + run)] = start + run * step


@helper
def _ceil(count: int, size: int) -> int:
    return (count + size - 1) // size
