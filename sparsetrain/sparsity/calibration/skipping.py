"""Letting finished blocks hand back a saved output, so that they need not run again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.tensors import map_leaves


class SavedOutput:
    """A copy of a block's output, since later code may change the output in place."""

    def __init__(self, output: Any, is_off_device: bool) -> None:
        self._devices: dict[Tensor, torch.device] = {}

        def saved(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            copy = leaf.to("cpu" if is_off_device else leaf.device, copy=True)
            self._devices[copy] = leaf.device
            return copy

        self._output = map_leaves(saved, output)

    def restored(self) -> Any:
        def copied(leaf: Any) -> Any:
            return leaf.to(self._devices[leaf], copy=True) if isinstance(leaf, Tensor) else leaf

        return map_leaves(copied, self._output)


@contextmanager
def returning(module: nn.Module, output: Any) -> Iterator[None]:
    """Inside the block, `module` returns `output` without running."""
    own_forward = vars(module).get("forward")
    module.forward = lambda *_, **__: output
    try:
        yield
    finally:
        del module.forward
        if own_forward is not None:
            module.forward = own_forward
