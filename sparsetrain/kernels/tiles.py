"""Copying a tile of activations to and from a panel.

A tile is 64 pairs of a pixel and an example, its lanes. A panel holds them as one run of 64 floats
for each channel, so one product kernel serves every batch size and every layout.
"""

from typing import Any, NamedTuple

import numpy as np

from sparsetrain.kernels.compiler import helper, inlined, unsigned
from sparsetrain.kernels.geometry import OUTSIDE, Route
from sparsetrain.kernels.machine import FLOAT_BYTES, REGISTER_LANES
from sparsetrain.kernels.simd import (
    copy_first,
    load,
    store,
    transpose_square,
    zeros,
)

Array = Any
LANES = 64
RUN_BYTES = LANES * FLOAT_BYTES
OWN_PIXEL = -1
_MOST_PIECES = LANES // 3


class Steps(NamedTuple):
    """How activations lie in memory: their channels, and the bytes to the next of each thing.

    Either the channels, the pixels or the examples lie side by side.
    """

    channels: int
    pixel: int
    channel: int
    example: int


class Operand(NamedTuple):
    """Activations at an address, with their `Steps`. An address of 0 means that there are none."""

    address: int
    channels: int
    pixel_step: int
    channel_step: int
    example_step: int


class Tile(NamedTuple):
    """A tile's pieces. Each is some lanes that lie side by side in memory."""

    pixels: Array
    examples: Array
    widths: Array
    addresses: Array


@helper
def operand(address: int, steps: Steps) -> Operand:
    channels = steps.channels if address else 0
    return Operand(address, channels, steps.pixel, steps.channel, steps.example)


@helper
def cut(tile: Tile, number: int, route: Route, batch: int, is_batch_last: int) -> int:
    """Make `tile` the one of this number, and return how many pieces it has.

    In a batch-last tensor the lanes go by example first. In any other they go by pixel first, and
    each is a piece.
    """
    places = len(route.order)
    if not is_batch_last:
        example, place = divmod(number * LANES, places)
        for lane in range(unsigned(LANES)):
            tile.pixels[lane] = route.order[unsigned(place)] if example < batch else OUTSIDE
            tile.examples[lane], place = example, place + 1
            if place == places:
                example, place = example + 1, 0
        return LANES
    place, example = divmod(number * LANES, batch)
    lanes = pieces = 0
    while lanes < LANES:
        width, piece = min(batch - example, LANES - lanes), unsigned(pieces)
        tile.pixels[piece] = route.order[unsigned(place)] if place < places else OUTSIDE
        tile.examples[piece], tile.widths[piece] = example, width
        lanes, place, example, pieces = lanes + width, place + 1, 0, pieces + 1
    return pieces


@inlined
def locate(
    tile: Tile, pieces: int, route: Route, tap: int, operand: Operand, channel: int, spare: int
) -> bool:
    """Find where each piece lies, seen through a tap. Returns whether any lies in the operand.

    Padding, and lanes beyond the last pixel, get the address `spare`.
    """
    start, is_inside = operand.address + channel * operand.channel_step, False
    pixels, addresses = tile.pixels, tile.addresses
    for piece in range(unsigned(pieces)):
        pixel = pixels[piece]
        if pixel != OUTSIDE and tap != OWN_PIXEL:
            pixel = route.table[unsigned(pixel), unsigned(tap)]
        offset = pixel * operand.pixel_step + tile.examples[piece] * operand.example_step
        addresses[piece] = spare if pixel == OUTSIDE else start + offset
        is_inside |= pixel != OUTSIDE
    return is_inside


@helper
def move(
    tile: Tile, pieces: int, step: int, spare: int, panel: int, channels: int, inward: bool
) -> None:
    """Copy the located pieces into the panel or out of it. `step` leads to their next channel."""
    if step == FLOAT_BYTES:
        whole = channels - channels % REGISTER_LANES
        _transpose(tile.addresses, panel, whole, inward)
        _move_each(tile.addresses, step, spare, panel, whole, channels, inward)
        return
    if pieces == LANES:
        pieces = _join_neighbours(tile, spare)
    if pieces == LANES:
        _move_each(tile.addresses, step, spare, panel, np.int64(0), channels, inward)
        return
    for piece in range(pieces):
        address, width = tile.addresses[piece], tile.widths[piece]
        pitch = 0 if address == spare else step
        if inward:
            _copy(address, pitch, panel, RUN_BYTES, channels, width)
        else:
            _copy(panel, RUN_BYTES, address, pitch, channels, width)
        panel += width * FLOAT_BYTES


@inlined
def _join_neighbours(tile: Tile, spare: int) -> int:
    """Make pieces of the located lanes that lie side by side, and return how many there are.

    If the pieces would be too short to gain from vectors, the lanes stay as they are.
    """
    lanes, pieces = tile.addresses, 1
    for lane in range(1, LANES):
        pieces += not _follows(lanes[unsigned(lane)], lanes[unsigned(lane - 1)], spare)
    if pieces > _MOST_PIECES:
        return LANES
    previous, pieces, tile.widths[0] = lanes[0], 1, 1
    for lane in range(1, LANES):
        address = lanes[unsigned(lane)]
        if not _follows(address, previous, spare):
            lanes[unsigned(pieces)], tile.widths[unsigned(pieces)] = address, 0
            pieces += 1
        tile.widths[unsigned(pieces - 1)] += 1
        previous = address
    return pieces


@inlined
def _follows(address: int, previous: int, spare: int) -> bool:
    return address == (spare if previous == spare else previous + FLOAT_BYTES)


@helper
def _move_each(
    lanes: Array, step: int, spare: int, panel: int, first: int, last: int, inward: bool
) -> None:
    """Move these channels one number at a time."""
    for channel in range(first, last):
        inside = panel + channel * RUN_BYTES
        for lane in range(LANES):
            outside = lanes[unsigned(lane)]
            outside += 0 if outside == spare else channel * step
            if inward:
                store(inside + lane * FLOAT_BYTES, load(outside, zeros(1)))
            else:
                store(outside, load(inside + lane * FLOAT_BYTES, zeros(1)))


@helper
def _copy(
    source: int, source_step: int, target: int, target_step: int, rows: int, width: int
) -> None:
    for row in range(rows):
        read, write = source + row * source_step, target + row * target_step
        if width == LANES:
            store(write, load(read, zeros(64)))
            continue
        done = 0
        if width & 32:
            store(write, load(read, zeros(32)))
            done = 32 * FLOAT_BYTES
        if width & 16:
            store(write + done, load(read + done, zeros(16)))
            done += 16 * FLOAT_BYTES
        if width & 15:
            copy_first(read + done, write + done, width & 15)


@helper
def _transpose(lanes: Array, panel: int, channels: int, inward: bool) -> None:
    for first in range(0, LANES, REGISTER_LANES):
        for channel in range(0, channels, REGISTER_LANES):
            outer = lanes, first, channel * FLOAT_BYTES
            inner = panel + channel * RUN_BYTES + first * FLOAT_BYTES, RUN_BYTES
            if inward:
                transpose_square(outer, inner)
            else:
                transpose_square(inner, outer)
