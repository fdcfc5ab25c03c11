"""The sparse products, tile by tile. A linear layer is a convolution with one tap.

The forward pass walks the rows by output channel. The backward pass walks them by input channel,
with the output's gradient as its source and the input as each row's partner.
"""

from typing import Any

import numpy as np
from torch import Tensor

from sparsetrain.kernels import spans
from sparsetrain.kernels.compiler import prange, thread_count, threaded
from sparsetrain.kernels.geometry import Route
from sparsetrain.kernels.kept_values import gathered, scattered
from sparsetrain.kernels.rows import SparseRows
from sparsetrain.kernels.simd import floats_at
from sparsetrain.kernels.sweep import Product, sweep_part, workspace
from sparsetrain.kernels.tiles import ABSENT, Operand

Array = Any
_NO_VALUES = np.empty(0, np.float32)
#: The floats left free between two threads' sums, or they would keep taking each other's cache
#: lines.
_GAP_BETWEEN_THREADS = 1024


def multiply(
    source: Operand,
    target: Operand,
    batch: int,
    route: Route,
    rows: SparseRows,
    values: Array,
    bias: Tensor | None = None,
) -> None:
    """Write the product of `source` and the sparse weight to `target`, plus any bias."""
    start = 0 if bias is None else bias.data_ptr()
    no_sums = np.empty((thread_count(), 0), np.float32)
    _sweep(source, target, ABSENT, batch, start, route, rows, values, no_sums)


def weight_gradient(
    source: Operand,
    target: Operand,
    partner: Operand,
    batch: int,
    route: Route,
    rows: SparseRows,
    weight: Tensor,
) -> Tensor:
    """Return the weight's gradient, and write the input's gradient to `target`.

    `source` is the output's gradient and `partner` the layer's input. If `target` is `ABSENT`, the
    two may be swapped, with `rows` sorted by output.
    """
    values = gathered(weight, rows) if target.address else _NO_VALUES
    sums = np.empty((thread_count(), len(rows.slots) + _GAP_BETWEEN_THREADS), np.float32)
    _sweep(source, target, partner, batch, 0, route, rows, values, sums)
    return scattered(sums, rows, weight)


def multiply_each(
    source: Operand,
    target: Operand,
    batch: int,
    rows: SparseRows,
    values: Array,
    bias: Tensor | None,
) -> None:
    """Run a linear layer on very few examples, one by one. `rows` must have a single block."""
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
    bias: int,
    route: Route,
    rows: SparseRows,
    values: Array,
    sums: Array,
) -> None:
    """Run a product on all threads, each of which has a row of `sums`.

    The `Product` is put together inside the loop, since Numba's parallel loops take no nested
    tuples.
    """
    for part in prange(len(sums)):
        product = Product(source, target, partner, batch, bias)
        own = workspace(product, len(route.order), rows.block_starts, len(sums))
        sweep_part(product, route, rows, values, sums[part], own, np.int64(part), len(sums))
