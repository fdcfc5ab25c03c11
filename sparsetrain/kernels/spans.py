"""The innermost loops: each entry of a span meets one run of 64 activations.

`runs` holds the address of each slot's run. A row's totals stay in registers along its span.
"""

from typing import Any, NamedTuple

import numpy as np

from sparsetrain.kernels.compiler import helper, loops
from sparsetrain.kernels.rows import SparseRows
from sparsetrain.kernels.simd import (
    FLOAT_BYTES,
    add,
    fma,
    load,
    partial_dot,
    splat,
    store,
    sum_each,
    zeros,
)

Array = Any
_index = np.uint64  # Unsigned, so that Numba emits no test for negative indices.


class Panel(NamedTuple):
    """Runs of activations: where that of row 0 would lie, and the step to the next row's."""

    address: int
    step: int


@helper
def multiply(
    rows: SparseRows, first: int, last: int, runs: Array, values: Array, totals: Panel
) -> None:
    for span in range(first, last):
        at = totals.address + rows.span_rows[span] * totals.step
        total = load(at, zeros(64))
        for entry in range(rows.span_starts[span], rows.span_starts[span + 1]):
            run = load(runs[rows.slots[entry]], total)
            total = fma(splat(values[entry], total), run, total)
        store(at, total)


@helper
def correlate(
    rows: SparseRows, first: int, last: int, runs: Array, partners: Panel, sums: int
) -> None:
    """Add the dot product of each entry's run and its row's partner to the entry's sum."""
    for span in range(first, last):
        partner = load(partners.address + rows.span_rows[span] * partners.step, zeros(64))
        entry, end = np.int64(rows.span_starts[span]), np.int64(rows.span_starts[span + 1])
        while entry + 4 <= end:
            four = (
                partial_dot(_run(rows, runs, entry), partner),
                partial_dot(_run(rows, runs, entry + 1), partner),
                partial_dot(_run(rows, runs, entry + 2), partner),
                partial_dot(_run(rows, runs, entry + 3), partner),
            )
            _add_at(sums, entry, sum_each(four))
            entry += 4
        while entry < end:
            _add_at(sums, entry, sum_each((partial_dot(_run(rows, runs, entry), partner),)))
            entry += 1


@helper
def multiply_and_correlate(
    rows: SparseRows,
    first: int,
    last: int,
    runs: Array,
    values: Array,
    totals: Panel,
    partners: Panel,
    sums: int,
) -> None:
    """Both from the same loads, which gives the input's and the weight's gradient in one walk."""
    for span in range(first, last):
        at = totals.address + rows.span_rows[span] * totals.step
        total = load(at, zeros(64))
        partner = load(partners.address + rows.span_rows[span] * partners.step, total)
        entry, end = np.int64(rows.span_starts[span]), np.int64(rows.span_starts[span + 1])
        while entry + 4 <= end:
            total, a = _both(_run(rows, runs, entry), values[_index(entry)], total, partner)
            total, b = _both(_run(rows, runs, entry + 1), values[_index(entry + 1)], total, partner)
            total, c = _both(_run(rows, runs, entry + 2), values[_index(entry + 2)], total, partner)
            total, d = _both(_run(rows, runs, entry + 3), values[_index(entry + 3)], total, partner)
            _add_at(sums, entry, sum_each((a, b, c, d)))
            entry += 4
        while entry < end:
            total, a = _both(_run(rows, runs, entry), values[_index(entry)], total, partner)
            _add_at(sums, entry, sum_each((a,)))
            entry += 1
        store(at, total)


@loops
def multiply_one(
    rows: SparseRows, first: int, last: int, inputs: Array, values: Array, totals: Array
) -> None:
    """For a single example, whose activations are numbers and not runs."""
    for span in range(first, last):
        total = np.float32(0)
        for entry in range(rows.span_starts[span], rows.span_starts[span + 1]):
            total += values[entry] * inputs[rows.slots[entry]]
        totals[rows.span_rows[span]] += total


@helper
def _run(rows: SparseRows, runs: Array, entry: int) -> Any:
    return load(runs[rows.slots[_index(entry)]], zeros(64))


@helper
def _both(run: Any, value: float, total: Any, partner: Any) -> Any:
    return fma(splat(value, run), run, total), partial_dot(run, partner)


@helper
def _add_at(sums: int, entry: int, vector: Any) -> None:
    address = sums + entry * FLOAT_BYTES
    store(address, add(load(address, vector), vector))
