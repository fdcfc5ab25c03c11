"""A parameter's frozen set. It is a module buffer, so that it follows `.to()` and is saved."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sparsetrain.base.torch_internals.modules import load_hooks, remove_load_hook, remove_save_hook
from sparsetrain.base.torch_internals.tensors import local_part
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.names import stored_parameter
from sparsetrain.sparsity.layers.sharding import (
    is_sharded,
    placed_like,
    wait_for_offloaded,
)
from sparsetrain.sparsity.masking.capture import accepting_hooks
from sparsetrain.sparsity.masking.pretrained import is_saving_pretrained

# Parameter -> weak reference to its FrozenTensor, so that a later freeze can take it over.
_frozen_now = WeakIdKeyDictionary()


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


def _add_frozen_set(
    module: nn.Module, name: str, parameter: Tensor, is_saved: bool, holder: object
) -> None:
    """Add the buffer `name`, and make the module refer to `holder` until that is dropped."""
    if name not in names_in(module):
        save_hook = _LeaveOutIfPlain(name, always=not is_saved)
        module.register_buffer(name, torch.zeros_like(parameter, dtype=torch.bool))
        module.register_load_state_dict_pre_hook(_KeepIfAbsent(name, save_hook))
        module.register_state_dict_post_hook(save_hook)
    vars(module)[f"_anchor_{name}"] = _Anchor(holder)


def _drop_frozen_set(module: nn.Module, name: str) -> None:
    for key, hook in load_hooks(module).items():
        if isinstance(hook, _KeepIfAbsent) and hook.buffer == name:
            remove_load_hook(module, key)
            remove_save_hook(module, hook.save_hook)
    vars(module).pop(f"_anchor_{name}", None)
    delattr(module, name)


def strip_frozen_sets(model: nn.Module) -> None:
    for module in model.modules():
        for name in names_in(module):
            _drop_frozen_set(module, name)


def leave_out(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    for name in names_in(module):
        state.pop(prefix + name, None)


def names_in(module: nn.Module) -> list[str]:
    """The names of the module's own buffers that are frozen sets."""
    return [hook.buffer for hook in load_hooks(module).values() if isinstance(hook, _KeepIfAbsent)]


class FrozenTensor:
    """One parameter's frozen set: a buffer of its module or, for a bare tensor, kept here."""

    def __init__(
        self,
        freezer: object,
        name: str,
        parameter: Tensor,
        owner: tuple[nn.Module, str] | None,
        is_saved: bool,
    ) -> None:
        reference = _frozen_now.get(parameter)
        if reference is not None and (earlier := reference()) is not None:
            earlier.release()
        self._freezer = freezer
        self._name, self._owner = name, owner
        self.released = False
        self._module, key = owner or (nn.Module(), "tensor")
        self._buffer = f"{key}_frozen"
        # The user may drop the handle, and sharding or loading may replace the parameter and its
        # hook. Only the module is sure to stay, so it keeps this object and its freezer alive.
        _add_frozen_set(self._module, self._buffer, parameter, is_saved, holder=self)
        self._take(parameter)

    @property
    def entries(self) -> Tensor:
        entries = self._module.get_buffer(self._buffer)
        if entries.shape != self.parameter.shape:
            raise UsageError(
                f"{self._name!r} was frozen with the shape {tuple(entries.shape)}, and now has "
                f"{tuple(self.parameter.shape)}. Resize it before st.freeze, or after "
                "freezer.remove(). To shard it, use FSDP2, not FSDP1."
            )
        return entries.to(self.parameter.device)

    def follow(self) -> None:
        """Move to the parameter that sharding or loading has put in the place of ours."""
        now = self.parameter if self._owner is None else stored_parameter(*self._owner)
        is_gathered = is_sharded(self.parameter) and not is_sharded(now)
        if now is not self.parameter and not is_gathered:
            self._hook.remove()
            if is_sharded(now):
                entries = placed_like(self._module.get_buffer(self._buffer), now)
                self._module.register_buffer(self._buffer, entries)
            self._take(now)
            self.restrict_gradient()

    def write(self, entries: Tensor) -> None:
        buffer = self._module.get_buffer(self._buffer)
        local_part(buffer).copy_(local_part(placed_like(entries, buffer)))
        self.restrict_gradient()

    def restrict_gradient(self) -> None:
        gradient = self.parameter.grad
        if gradient is not None and gradient.is_sparse:
            self.parameter.grad = self._without_frozen(gradient)
        elif gradient is not None:
            local_part(gradient).detach().masked_fill_(local_part(self.entries), 0)

    def release(self) -> None:
        if not self.released:
            self.released = True
            self._hook.remove()
            _drop_frozen_set(self._module, self._buffer)

    def _take(self, parameter: Tensor) -> None:
        self.parameter = parameter
        _frozen_now[parameter] = weakref.ref(self)
        with accepting_hooks(parameter):
            if is_sharded(parameter):  # FSDP2 fires only this kind of hook on a shard.
                self._hook = parameter.register_post_accumulate_grad_hook(self._on_shard)
            else:
                self._hook = parameter.register_hook(self._without_frozen)

    def _on_shard(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            wait_for_offloaded(parameter.grad)
        self.restrict_gradient()

    def _without_frozen(self, gradient: Tensor) -> Tensor:
        if not gradient.is_sparse:
            return gradient.masked_fill(self.entries, 0)
        gradient = gradient.coalesce().clone()
        gradient.values().masked_fill_(self.entries[tuple(gradient.indices())], 0)
        return gradient
