"""Noticing that a state dict masks a language model's head, before the dense head loads it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from sparsetrain.base.torch_internals.modules import load_hooks, remove_load_hook


@dataclass
class HeadWatch:
    """A load hook that calls `mask_head` if the state has a mask for the module's weight."""

    mask_head: Callable[[], None] | None

    def __call__(self, _module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        if self.mask_head is not None and f"{prefix}parametrizations.weight.0.mask" in state:
            self.mask_head()

    def __reduce__(self) -> tuple[Any, ...]:
        return HeadWatch, (None,)  # A copy of the model has no Sparsifier.


def stop_watching_head(model: nn.Module) -> None:
    for module in model.modules():
        for key, hook in load_hooks(module).items():
            if isinstance(hook, HeadWatch):
                remove_load_hook(module, key)
