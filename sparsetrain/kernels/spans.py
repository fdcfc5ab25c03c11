"""The innermost loops: each entry of a span meets one run of 64 activations.

A row's totals stay in registers along its span.
"""

from typing import Any, NamedTuple

import numpy as np

from sparsetrain.kernels.compiler import helper, inlined, loops, unsigned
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
    two_shorts,
    value_at,
    zeros,
)
from sparsetrain.kernels.tiles import LANES, RUN_BYTES

Array = Any
#: Totals and partners of this many lanes take half of the registers, and leave room for the rest.
_STRIP_LANES = min(LANES, REGISTERS * REGISTER_LANES // 4)
#: Eight multiply-adds must be under way at once, or each waits for the one before it.
_NEEDS_TWO_TOTALS = LANES // REGISTER_LANES < 8


class Panel(NamedTuple):
    """Runs of activations: where that of row 0 would lie, and the step to the next row's."""

    address: int
    step: int


class Stretch(NamedTuple):
    """The spans of one block, and the activations to ask for along the way."""

    rows: Array
    starts: Array
    slots: Array
    sources: Panel
    """Where the slots' runs lie, if they are evenly spaced. That saves a load for each entry."""
    runs: Array
    """Otherwise, the address of each slot's run."""
    upcoming: Array
    """The addresses of runs that the next tile needs."""
    pace: int
    """How many of those each span asks for."""


@helper
def multiply(stretch: Stretch, values: Array, totals: Panel, firsts: Panel) -> None:
    """Add each entry's value times its run of activations to its row's totals.

    If `firsts` has an address, each row's totals start from its one number there.
    """
    # Each call is inlined, so that no loop has to test `is_even`.
    if stretch.sources.address:
        _multiply(stretch, values, totals, firsts, np.bool_(True))
    else:
        _multiply(stretch, values, totals, firsts, np.bool_(False))


@helper
def multiply_and_correlate(
    stretch: Stretch, values: Array, totals: Panel, firsts: Panel, partners: Panel, sums: Array
) -> None:
    """Do `multiply` and `correlate` from the same loads, for both gradients in one walk."""
    if stretch.sources.address:
        _multiply_and_correlate(stretch, values, totals, firsts, partners, sums, np.bool_(True))
    else:
        _multiply_and_correlate(stretch, values, totals, firsts, partners, sums, np.bool_(False))


@helper
def correlate(stretch: Stretch, partners: Panel, sums: Array) -> None:
    """Add the dot product of each entry's run and its row's partner to the entry's sum."""
    is_even, fetched = stretch.sources.address != 0, 0
    for span in range(len(stretch.rows)):
        fetched = _fetch_ahead(stretch, fetched)
        partner = load(partners.address + stretch.rows[unsigned(span)] * partners.step, zeros(64))
        entry, end = _entries(stretch, span)
        while entry < end:  # Past the span's end it adds zeros, for which `sums` has room.
            none = zeros(REGISTER_LANES)
            a = _dot(partner, stretch, entry, is_even)
            b = _dot(partner, stretch, entry + 1, is_even) if entry + 1 < end else none
            c = _dot(partner, stretch, entry + 2, is_even) if entry + 2 < end else none
            d = _dot(partner, stretch, entry + 3, is_even) if entry + 3 < end else none
            _add_at(sums, entry, sum_each((a, b, c, d)))
            entry += 4


@inlined
def _multiply(stretch: Stretch, values: Array, totals: Panel, firsts: Panel, is_even: Any) -> None:
    fetched = 0
    for span in range(len(stretch.rows)):
        fetched = _fetch_ahead(stretch, fetched)
        row = np.int64(stretch.rows[unsigned(span)])
        at = totals.address + row * totals.step
        total, other = _so_far(at, firsts, row, zeros(64)), zeros(64)
        entry, end = _entries(stretch, span)
        while entry + 2 <= end:
            first, second = _two_runs(stretch, entry, is_even)
            total = _plus(total, first, values, entry)
            if _NEEDS_TWO_TOTALS:
                other = _plus(other, second, values, entry + 1)
            else:
                total = _plus(total, second, values, entry + 1)
            entry += 2
        if entry < end:
            total = _plus(total, _run(stretch, entry, is_even), values, entry)
        store(at, add(total, other) if _NEEDS_TWO_TOTALS else total)


@inlined
def _multiply_and_correlate(
    stretch: Stretch,
    values: Array,
    totals: Panel,
    firsts: Panel,
    partners: Panel,
    sums: Array,
    is_even: Any,
) -> None:
    fetched = 0
    for span in range(len(stretch.rows)):
        fetched = _fetch_ahead(stretch, fetched)
        row = np.int64(stretch.rows[unsigned(span)])
        for strip in range(0, RUN_BYTES, _STRIP_LANES * FLOAT_BYTES):
            at = totals.address + row * totals.step + strip
            total = _so_far(at, firsts, row, zeros(_STRIP_LANES))
            partner = load(partners.address + row * partners.step + strip, total)
            entry, end = _entries(stretch, span)
            while entry + 4 <= end:
                first, second = _two_runs(stretch, entry, is_even)
                total, a = _both(total, partner, first + strip, values, entry)
                total, b = _both(total, partner, second + strip, values, entry + 1)
                first, second = _two_runs(stretch, entry + 2, is_even)
                total, c = _both(total, partner, first + strip, values, entry + 2)
                total, d = _both(total, partner, second + strip, values, entry + 3)
                _add_at(sums, entry, sum_each((a, b, c, d)))
                entry += 4
            if entry + 2 <= end:
                first, second = _two_runs(stretch, entry, is_even)
                total, a = _both(total, partner, first + strip, values, entry)
                total, b = _both(total, partner, second + strip, values, entry + 1)
                _add_at(sums, entry, sum_each((a, b)))
                entry += 2
            if entry < end:
                first = _run(stretch, entry, is_even)
                total, a = _both(total, partner, first + strip, values, entry)
                _add_at(sums, entry, sum_each((a,)))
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
def _fetch_ahead(stretch: Stretch, fetched: int) -> int:
    """Prefetch a few more upcoming runs, so that waiting for memory overlaps with the products."""
    if fetched < len(stretch.upcoming):
        for index in range(fetched, min(fetched + stretch.pace, len(stretch.upcoming))):
            address = stretch.upcoming[unsigned(index)]
            for line in range(0, RUN_BYTES, CACHE_LINE):
                prefetch(address + line)
        return fetched + stretch.pace
    return fetched


@inlined
def _entries(stretch: Stretch, span: int) -> tuple[Any, Any]:
    return np.int64(stretch.starts[unsigned(span)]), np.int64(stretch.starts[unsigned(span + 1)])


@inlined
def _so_far(at: int, firsts: Panel, row: int, like: Any) -> Any:
    if firsts.address:
        return splat(value_at(firsts.address + row * firsts.step), like)
    return load(at, like)


@inlined
def _run_of(stretch: Stretch, slot: int, is_even: Any) -> Any:
    if is_even:
        return stretch.sources.address + slot * stretch.sources.step
    return stretch.runs[unsigned(slot)]


@inlined
def _run(stretch: Stretch, entry: int, is_even: Any) -> Any:
    return _run_of(stretch, np.int64(stretch.slots[unsigned(entry)]), is_even)


@inlined
def _two_runs(stretch: Stretch, entry: int, is_even: Any) -> tuple[Any, Any]:
    """The loops are bound by their loads, so two slots are read as one number."""
    first, second = two_shorts(np.int64(stretch.slots.ctypes.data) + 2 * entry)
    return _run_of(stretch, first, is_even), _run_of(stretch, second, is_even)


@inlined
def _plus(total: Any, run: int, values: Array, entry: int) -> Any:
    return fma(splat(values[unsigned(entry)], total), load(run, total), total)


@inlined
def _dot(partner: Any, stretch: Stretch, entry: int, is_even: Any) -> Any:
    return partial_dot(load(_run(stretch, entry, is_even), partner), partner)


@inlined
def _both(total: Any, partner: Any, run: int, values: Array, entry: int) -> Any:
    loaded = load(run, total)
    return fma(splat(values[unsigned(entry)], total), loaded, total), partial_dot(loaded, partner)


@inlined
def _add_at(sums: Array, entry: int, vector: Any) -> None:
    address = np.int64(sums.ctypes.data) + entry * FLOAT_BYTES
    store(address, add(load(address, vector), vector))
