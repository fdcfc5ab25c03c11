"""The innermost loops: each entry of a span meets one run of 64 activations.

A row's totals stay in registers along its span.
"""

from typing import Any, NamedTuple

import numpy as np

from sparsetrain.kernels.compiler import helper, inlined, loops
from sparsetrain.kernels.machine import CACHE_LINE, FLOAT_BYTES, REGISTER_LANES, REGISTERS
from sparsetrain.kernels.rows import SparseRows
from sparsetrain.kernels.simd import (
    add,
    fma,
    load,
    partial_dot,
    prefetch,
    splat,
    store,
    sum_each,
    value_at,
    zeros,
)
from sparsetrain.kernels.tiles import LANES, RUN_BYTES

Array = Any
#: Totals and partners of this many lanes take half of the registers, and leave room for the rest.
_STRIP_LANES = min(LANES, REGISTERS * REGISTER_LANES // 4)
#: Eight multiply-adds must be under way at once, or each waits for the one before it.
_NEEDS_TWO_TOTALS = LANES // REGISTER_LANES < 8
_index = np.uint64  # Unsigned, so that Numba emits no test for negative indices.


class Panel(NamedTuple):
    """Runs of activations: where that of row 0 would lie, and the step to the next row's."""

    address: int
    step: int


class Stretch(NamedTuple):
    """The spans of one block, and the activations to ask for along the way."""

    rows: Array
    starts: Array
    slots: Array
    runs: Array
    """The address of each slot's run."""
    upcoming: Array
    """The addresses of runs that the next tile needs."""
    pace: int
    """How many of those each span asks for."""


@helper
def multiply(stretch: Stretch, values: Array, totals: Panel, firsts: Panel) -> None:
    """Add each entry's value times its run of activations to its row's totals.

    If `firsts` has an address, each row's totals start from its one number there.
    """
    for span in range(len(stretch.rows)):
        _fetch_ahead(stretch, span)
        row = np.int64(stretch.rows[_index(span)])
        at = totals.address + row * totals.step
        total = _so_far(at, firsts, row, zeros(64))
        entry, end = _entries(stretch, span)
        if _NEEDS_TWO_TOTALS:
            other = zeros(64)
            while entry + 2 <= end:
                total = _plus(total, stretch, values, entry)
                other = _plus(other, stretch, values, entry + 1)
                entry += 2
            if entry < end:
                total = _plus(total, stretch, values, entry)
            total = add(total, other)
        else:
            while entry < end:
                total = _plus(total, stretch, values, entry)
                entry += 1
        store(at, total)


@helper
def correlate(stretch: Stretch, partners: Panel, sums: Array) -> None:
    """Add the dot product of each entry's run and its row's partner to the entry's sum."""
    for span in range(len(stretch.rows)):
        _fetch_ahead(stretch, span)
        partner = load(partners.address + stretch.rows[_index(span)] * partners.step, zeros(64))
        entry, end = _entries(stretch, span)
        while entry < end:
            a = _dot(partner, stretch, entry)
            b = _dot(partner, stretch, entry + 1) if entry + 1 < end else zeros(REGISTER_LANES)
            c = _dot(partner, stretch, entry + 2) if entry + 2 < end else zeros(REGISTER_LANES)
            d = _dot(partner, stretch, entry + 3) if entry + 3 < end else zeros(REGISTER_LANES)
            _add_at(sums, entry, sum_each((a, b, c, d)))
            entry += 4


@helper
def multiply_and_correlate(
    stretch: Stretch, values: Array, totals: Panel, firsts: Panel, partners: Panel, sums: Array
) -> None:
    """Do `multiply` and `correlate` from the same loads, for both gradients in one walk."""
    for span in range(len(stretch.rows)):
        _fetch_ahead(stretch, span)
        row = np.int64(stretch.rows[_index(span)])
        for strip in range(0, RUN_BYTES, _STRIP_LANES * FLOAT_BYTES):
            at = totals.address + row * totals.step + strip
            total = _so_far(at, firsts, row, zeros(_STRIP_LANES))
            partner = load(partners.address + row * partners.step + strip, total)
            entry, end = _entries(stretch, span)
            while entry + 4 <= end:
                total, a = _both(total, partner, stretch, values, entry, strip)
                total, b = _both(total, partner, stretch, values, entry + 1, strip)
                total, c = _both(total, partner, stretch, values, entry + 2, strip)
                total, d = _both(total, partner, stretch, values, entry + 3, strip)
                _add_at(sums, entry, sum_each((a, b, c, d)))
                entry += 4
            if entry < end:
                total, a = _both(total, partner, stretch, values, entry, strip)
                b = c = d = zeros(REGISTER_LANES)
                if entry + 1 < end:
                    total, b = _both(total, partner, stretch, values, entry + 1, strip)
                    if entry + 2 < end:
                        total, c = _both(total, partner, stretch, values, entry + 2, strip)
                _add_at(sums, entry, sum_each((a, b, c, d)))
            store(at, total)


@loops
def multiply_one(
    rows: SparseRows, first: int, last: int, inputs: Array, values: Array, totals: Array
) -> None:
    """Multiply for a single example, whose activations are single numbers and not runs."""
    for span in range(first, last):
        total = np.float32(0)
        for entry in range(rows.span_starts[span], rows.span_starts[span + 1]):
            total += values[entry] * inputs[rows.slots[entry]]
        totals[rows.span_rows[span]] += total


@inlined
def _fetch_ahead(stretch: Stretch, span: int) -> None:
    """Prefetch a few upcoming runs, so that waiting for memory overlaps with the products."""
    index = span * stretch.pace
    end = min(index + stretch.pace, len(stretch.upcoming))
    while index < end:
        address = stretch.upcoming[_index(index)]
        for line in range(0, RUN_BYTES, CACHE_LINE):
            prefetch(address + line)
        index += 1


@inlined
def _entries(stretch: Stretch, span: int) -> tuple[Any, Any]:
    return np.int64(stretch.starts[_index(span)]), np.int64(stretch.starts[_index(span + 1)])


@inlined
def _so_far(at: int, firsts: Panel, row: int, like: Any) -> Any:
    if firsts.address:
        return splat(value_at(firsts.address + row * firsts.step), like)
    return load(at, like)


@inlined
def _run(stretch: Stretch, entry: int) -> Any:
    return stretch.runs[stretch.slots[_index(entry)]]


@inlined
def _plus(total: Any, stretch: Stretch, values: Array, entry: int) -> Any:
    return fma(splat(values[_index(entry)], total), load(_run(stretch, entry), total), total)


@inlined
def _dot(partner: Any, stretch: Stretch, entry: int) -> Any:
    return partial_dot(load(_run(stretch, entry), partner), partner)


@inlined
def _both(total: Any, partner: Any, stretch: Stretch, values: Array, entry: int, strip: int) -> Any:
    run = load(_run(stretch, entry) + strip, total)
    return fma(splat(values[_index(entry)], run), run, total), partial_dot(run, partner)


@inlined
def _add_at(sums: Array, entry: int, vector: Any) -> None:
    """Add to four sums. Past a span's end the vector has zeros, and `sums` has room for them."""
    address = np.int64(sums.ctypes.data) + entry * FLOAT_BYTES
    store(address, add(load(address, vector), vector))
