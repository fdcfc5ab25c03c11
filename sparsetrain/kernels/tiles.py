"""Copying a tile of activations to and from a panel.

A tile is 64 pairs of a pixel and an example, its lanes. A panel holds them as one run of 64 floats
for each channel, so one product kernel serves every batch size and both layouts.
"""

from typing import Any, NamedTuple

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


class Steps(NamedTuple):
    """How activations lie in memory: their channels, and the bytes to the next of each thing.

    Either the channels or the examples lie side by side.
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
    """A tile's pieces. Each is some neighbouring examples of one pixel."""

    pixels: Array
    examples: Array
    widths: Array
    addresses: Array


@helper
def operand(address: int, steps: Steps) -> Operand:
    channels = steps.channels if address else 0
    return Operand(address, channels, steps.pixel, steps.channel, steps.example)


@helper
def cut(tile: Tile, number: int, route: Route, batch: int, operand: Operand) -> int:
    """Make `tile` the one of this number, and return how many pieces it has."""
    place, example = divmod(number * LANES, batch)
    widest = 1 if operand.channel_step == FLOAT_BYTES else LANES
    lane = pieces = 0
    while lane < LANES:
        width, piece = min(widest, batch - example, LANES - lane), unsigned(pieces)
        tile.pixels[piece] = route.order[unsigned(place)] if place < len(route.order) else OUTSIDE
        tile.examples[piece], tile.widths[piece] = example, width
        lane, example, pieces = lane + width, example + width, pieces + 1
        if example == batch:
            place, example = place + 1, 0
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
        _transpose(tile.addresses, panel, channels, inward)
        return
    for piece in range(pieces):
        address, width = tile.addresses[piece], tile.widths[piece]
        pitch = 0 if address == spare else step
        if inward:
            _copy(address, pitch, panel, RUN_BYTES, channels, width)
        else:
            _copy(panel, RUN_BYTES, address, pitch, channels, width)
        panel += width * FLOAT_BYTES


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
    whole = channels - channels % REGISTER_LANES
    for first in range(0, LANES, REGISTER_LANES):
        for channel in range(0, whole, REGISTER_LANES):
            outer = lanes, first, channel * FLOAT_BYTES
            inner = panel + channel * RUN_BYTES + first * FLOAT_BYTES, RUN_BYTES
            if inward:
                transpose_square(outer, inner)
            else:
                transpose_square(inner, outer)
    for channel in range(whole, channels):
        inside = panel + channel * RUN_BYTES
        for lane in range(LANES):
            outside = lanes[unsigned(lane)] + channel * FLOAT_BYTES
            if inward:
                store(inside + lane * FLOAT_BYTES, load(outside, zeros(1)))
            else:
                store(outside, load(inside + lane * FLOAT_BYTES, zeros(1)))
