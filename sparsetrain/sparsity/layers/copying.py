"""Copying a model that has run, and may hold on to what it computed."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def copy_of(model: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    """Make a deep copy, in which a tensor that is part of a graph has only its values.

    Modules keep such tensors as a recurrent state, an auxiliary loss or a cache, at any depth, and
    `copy.deepcopy` alone refuses them.
    """
    with _WithoutGraphs():
        return copy.deepcopy(model, memo)


class _WithoutGraphs(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return copy.deepcopy(args[0].detach(), *args[1:])
        return func(*args, **(kwargs or {}))
