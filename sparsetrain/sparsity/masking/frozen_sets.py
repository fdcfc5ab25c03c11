"""A frozen set as a module buffer, so that it follows `.to()` and `state_dict()`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.torch_internals import (
    load_hooks,
    remove_load_hook,
)


@dataclass
class _KeepIfAbsent:
    """A load hook that lets a checkpoint without this frozen set load strictly."""

    buffer: str

    def __call__(self, module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        state.setdefault(prefix + self.buffer, module.get_buffer(self.buffer))


def buffer_name(key: str) -> str:
    return f"{key}_frozen"


def add_frozen_set(module: nn.Module, key: str, parameter: Tensor) -> None:
    name = buffer_name(key)
    if name not in _hook_keys(module):
        module.register_buffer(name, torch.zeros_like(parameter, dtype=torch.bool))
        module.register_load_state_dict_pre_hook(_KeepIfAbsent(name))


def drop_frozen_set(module: nn.Module, name: str) -> None:
    remove_load_hook(module, _hook_keys(module)[name])
    delattr(module, name)


def strip_frozen_sets(model: nn.Module) -> None:
    for module in model.modules():
        for name in _hook_keys(module):
            drop_frozen_set(module, name)


def _hook_keys(module: nn.Module) -> dict[str, int]:
    hooks = load_hooks(module)
    return {hook.buffer: key for key, hook in hooks.items() if isinstance(hook, _KeepIfAbsent)}
