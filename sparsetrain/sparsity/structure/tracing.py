"""Finding a model's groups."""

from typing import Any

from torch import nn

from sparsetrain.sparsity.structure.groups import Graph


def trace_groups(model: nn.Module, example: Any) -> Graph:
    """Find the groups of coupled slices, in eval mode and in train mode together.

    The model may be masked, wrapped or compiled, and is left as it was.

    Raises:
        UsageError: If there is no example, or the forward pass cannot be captured.
    """
    raise NotImplementedError
