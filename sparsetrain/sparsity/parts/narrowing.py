"""The dense baseline of equal parameter count."""

from collections.abc import Callable

import torch
from torch import nn

from sparsetrain.sparsity.inspection.ends import targets_to_prune
from sparsetrain.sparsity.layers.names import named_tensors
from sparsetrain.sparsity.layers.targets import Globs


def narrowed_width(
    build: Callable[[float], nn.Module], sparsity: float, include: Globs | None, exclude: Globs
) -> float:
    """Find the factor at which `build(factor)` has as many parameters as the sparse model.

    The sparse model is `build(1.0)` with `sparsity` pruned of the tensors that any method takes.
    """

    def parameters(factor: float) -> int:
        return sum(parameter.numel() for parameter in build(factor).parameters())

    with torch.device("meta"):
        tensors = named_tensors(model := build(1.0))
        weights = sum(tensors[name].numel() for name in targets_to_prune(model, include, exclude))
        target = parameters(1.0) - sparsity * weights
        low, high = 0.0, 1.0
        for _ in range(14):
            middle = (low + high) / 2
            low, high = (middle, high) if parameters(middle) < target else (low, middle)
        candidates = (high, low) if low > 0 else (high,)  # No model has a width of 0.
        return min(candidates, key=lambda factor: abs(parameters(factor) - target))
