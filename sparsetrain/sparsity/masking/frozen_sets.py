"""A frozen set as a module buffer, so that it follows `.to()` and `state_dict()`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals import load_hooks, remove_load_hook, remove_save_hook
from sparsetrain.sparsity.masking.pretrained import is_saving_pretrained


@dataclass
class _KeepIfAbsent:
    """A load hook that lets a checkpoint without this frozen set load strictly."""

    buffer: str
    save_hook: "_LeaveOutIfPlain | None" = None

    def __call__(self, module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        state.setdefault(prefix + self.buffer, module.get_buffer(self.buffer))


@dataclass
class _LeaveOutIfPlain:
    """A save hook that keeps this frozen set out of a state dict for a stock model."""

    buffer: str
    always: bool

    def __call__(self, module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        if self.always or is_saving_pretrained():
            state.pop(prefix + self.buffer, None)


class _Anchor:
    """Lets a module keep its freeze alive. A copy or a pickle of the module gets an empty tuple."""

    def __init__(self, held: object) -> None:
        self.held = held

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()


def buffer_name(key: str) -> str:
    return f"{key}_frozen"


def add_frozen_set(module: nn.Module, key: str, parameter: Tensor, is_saved: bool = True) -> None:
    name = buffer_name(key)
    if name not in names_in(module):
        save_hook = _LeaveOutIfPlain(name, always=not is_saved)
        module.register_buffer(name, torch.zeros_like(parameter, dtype=torch.bool))
        module.register_load_state_dict_pre_hook(_KeepIfAbsent(name, save_hook))
        module.register_state_dict_post_hook(save_hook)


def keep_alive(module: nn.Module, name: str, holder: object) -> None:
    """Make the module refer to `holder` until its frozen set `name` is dropped."""
    vars(module)[f"_anchor_{name}"] = _Anchor(holder)


def drop_frozen_set(module: nn.Module, name: str) -> None:
    for key, hook in load_hooks(module).items():
        if isinstance(hook, _KeepIfAbsent) and hook.buffer == name:
            remove_load_hook(module, key)
            remove_save_hook(module, hook.save_hook)
    vars(module).pop(f"_anchor_{name}", None)
    delattr(module, name)


def strip_frozen_sets(model: nn.Module) -> None:
    for module in model.modules():
        for name in names_in(module):
            drop_frozen_set(module, name)


def leave_out(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    for name in names_in(module):
        state.pop(prefix + name, None)


def names_in(module: nn.Module) -> list[str]:
    """The names of the module's own buffers that are frozen sets."""
    return [hook.buffer for hook in load_hooks(module).values() if isinstance(hook, _KeepIfAbsent)]
