"""ONNX for the operators of other libraries that PyTorch's exporter does not know."""

from collections.abc import Callable
from typing import Any

import torch


def translations() -> dict[Any, Callable[..., Any]]:
    """For each such operator that is registered, a function that writes it."""
    grouped = getattr(torch.ops.transformers, "grouped_mm_fallback", None)
    return {} if grouped is None else {grouped.default: _grouped_product}


def _grouped_product(input: Any, weight: Any, offs: Any) -> Any:
    """Multiply each expert's tokens by its weight. They are sorted, and end at its `offs`."""
    from onnxscript import INT64, opset18

    op: Any = opset18  # Its annotations do not let one operator take another's result.
    ends, start, products = op.Cast(offs, to=INT64.dtype), op.Constant(value_ints=[0]), []
    for expert in range(weight.shape[0]):
        end = op.Gather(ends, op.Constant(value_ints=[expert]))
        own = op.Gather(weight, op.Constant(value_int=expert))
        products.append(op.MatMul(op.Slice(input, start, end), own))
        start = end
    return op.Concat(*products, axis=0)
