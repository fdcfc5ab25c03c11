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
from sparsetrain.kernels.kept_values import scattered
from sparsetrain.kernels.machine import FLOAT_BYTES
from sparsetrain.kernels.memory import scratch
from sparsetrain.kernels.plans import Plan
from sparsetrain.kernels.rows import SparseRows
from sparsetrain.kernels.simd import floats_at
from sparsetrain.kernels.sweep import Product, Schedule, sweep_part, workspace
from sparsetrain.kernels.tiles import Steps, operand

Array = Any
_NO_VALUES = np.empty(0, np.float32)
#: The floats left free between two threads' sums, or they would keep taking each other's cache
#: lines.
_GAP_BETWEEN_THREADS = 1024


def multiply(
    plan: Plan, source: Tensor, target: Tensor, values: Array, bias: Tensor | None = None
) -> None:
    """Write the product of `source` and the sparse weight to `target`, plus any bias."""
    addresses = source.data_ptr(), target.data_ptr(), 0, 0 if bias is None else bias.data_ptr()
    _run(plan, addresses, values, np.empty((plan.parts, 0), np.float32))


def weight_gradient(plan: Plan, source: Tensor, partner: Tensor, weight: Tensor) -> Tensor:
    """Return the weight's gradient from the layer's input and the output's gradient."""
    return _correlated(plan, (source.data_ptr(), 0, partner.data_ptr(), 0), _NO_VALUES, weight)


def both_gradients(
    plan: Plan, source: Tensor, target: Tensor, partner: Tensor, values: Array, weight: Tensor
) -> Tensor:
    """Write the input's gradient to `target`, and return the weight's.

    `source` is the output's gradient, and `partner` the layer's input.
    """
    addresses = source.data_ptr(), target.data_ptr(), partner.data_ptr(), 0
    return _correlated(plan, addresses, values, weight)


def _correlated(plan: Plan, addresses: tuple[int, ...], values: Array, weight: Tensor) -> Tensor:
    sums = np.empty((plan.parts, len(plan.rows.slots) + _GAP_BETWEEN_THREADS), np.float32)
    _run(plan, addresses, values, sums)
    return scattered(sums, plan.rows, weight)


def _run(plan: Plan, addresses: tuple[int, ...], values: Array, sums: Array) -> None:
    source, written, route, schedule, rows, parts, panel_bytes, _, _ = plan
    panels = scratch(parts * panel_bytes), panel_bytes
    _sweep(addresses, panels, source, written, route, schedule, rows, values, sums)


def multiply_each(
    source: Tensor, target: Tensor, rows: SparseRows, values: Array, bias: Tensor | None
) -> None:
    """Run a linear layer on very few examples, one by one. `rows` must have a single block."""
    addresses = source.data_ptr(), target.data_ptr(), 0 if bias is None else bias.data_ptr()
    width = source.shape[-1]
    _sweep_each(addresses, source.numel() // width, width, rows, values, thread_count())


@threaded
def _sweep_each(
    addresses: Any, batch: int, width: int, rows: SparseRows, values: Array, parts: int
) -> None:
    (source, target, bias), count = addresses, len(rows.span_rows)
    for example in range(batch):
        inputs = floats_at(source + example * width * FLOAT_BYTES, width)
        totals = floats_at(target + example * count * FLOAT_BYTES, count)
        for row in range(count):
            totals[row] = floats_at(bias, count)[row] if bias else 0
        for part in prange(parts):
            first, last = count * np.int64(part) // parts, count * np.int64(part + 1) // parts
            spans.multiply_one(rows, first, last, inputs, values, totals)


@threaded
def _sweep(
    addresses: Any,
    panels: Any,
    source: Steps,
    written: Steps,
    route: Route,
    schedule: Schedule,
    rows: SparseRows,
    values: Array,
    sums: Array,
) -> None:
    """Run a product on all threads, each of which has a row of `sums`.

    The `Product` is put together inside the loop, since Numba's parallel loops take no nested
    tuples.
    """
    for part in prange(len(sums)):
        product = Product(
            operand(addresses[0], source),
            operand(addresses[1], written),
            operand(addresses[2], written),
            addresses[3],
        )
        own = workspace(product, route, schedule, panels[0] + np.int64(part) * panels[1])
        sweep_part(
            product, route, schedule, rows, values, sums[part], own, np.int64(part), len(sums)
        )
