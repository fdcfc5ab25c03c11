"""A parameter's frozen set. It is a module buffer, so that it follows `.to()` and is saved."""

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import unserializable_hook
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
from sparsetrain.sparsity.stepping.hooks import (
    Step,
    StepListener,
    listen,
    stop_listening,
    stop_watching_optimizers,
    watch_all_optimizers,
)
from sparsetrain.sparsity.stepping.optimizer_state import align_weight_copies, groups_by_parameter
from sparsetrain.sparsity.stepping.wrappers import as_optimizers, state_holders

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
        if self.always or is_saving_pretrained.get():
            state.pop(prefix + self.buffer, None)


def _add_frozen_set(module: nn.Module, name: str, parameter: Tensor, is_saved: bool) -> None:
    if name not in names_in(module):
        save_hook = _LeaveOutIfPlain(name, always=not is_saved)
        module.register_buffer(name, torch.zeros_like(parameter, dtype=torch.bool))
        module.register_load_state_dict_pre_hook(_KeepIfAbsent(name, save_hook))
        module.register_state_dict_post_hook(save_hook)


def _drop_frozen_set(module: nn.Module, name: str) -> None:
    for key, hook in load_hooks(module).items():
        if isinstance(hook, _KeepIfAbsent) and hook.buffer == name:
            remove_load_hook(module, key)
            remove_save_hook(module, hook.save_hook)
    delattr(module, name)


def frozen_tensors(model: nn.Module) -> list["FrozenTensor"]:
    held = (value for module in model.modules() for value in vars(module).values())
    return list(dict.fromkeys(value.tensor for value in held if isinstance(value, _Anchor)))


def strip_frozen_sets(model: nn.Module) -> None:
    for tensor in frozen_tensors(model):
        tensor.release()


def leave_out(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    for name in names_in(module):
        state.pop(prefix + name, None)


def names_in(module: nn.Module) -> list[str]:
    """The names of the module's own buffers that are frozen sets."""
    return [hook.buffer for hook in load_hooks(module).values() if isinstance(hook, _KeepIfAbsent)]


class FrozenTensor(StepListener):
    """One parameter's frozen set: a buffer of its module or, for a bare tensor, kept here.

    Its Freezer holds it through optimizer steps. In a copy of the module it has none, and listens
    to the optimizers itself.
    """

    def __init__(
        self, freezer: object, name: str, parameter: Tensor, holder: nn.Module, buffer: str
    ) -> None:
        self.freezer, self.name, self.holder, self.buffer = freezer, name, holder, buffer
        self.origin: Callable[[], object] = lambda: None
        """For a copy, gives the Freezer of the tensor that it was copied from."""
        self.anchors: list[_Anchor] = []
        self.released = False
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._take(parameter)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FrozenTensor":
        anchor = self.anchors[0] if self.anchors else _Anchor(self, nn.Module(), "")
        return copy.deepcopy(anchor, memo).tensor

    def on_new_optimizer(self, optimizer: Optimizer) -> bool:
        self.follow()
        if self.parameter not in groups_by_parameter(optimizer):
            return True
        if not self.parameter.requires_grad:
            return False
        for inner in as_optimizers(optimizer):
            if not any(inner in state_holders(known) for known in self._optimizers):
                self._optimizers.add(inner)
                listen(inner, self)
                align_weight_copies(inner, self.parameter, self.entries)
        return True

    def begin(self, step: Step) -> None:
        self.follow()
        step.hold(self.parameter, self.entries)

    def restrict_gradients(self, step: Step) -> None:
        self.restrict_gradient()

    def stop_listening(self) -> None:
        stop_watching_optimizers(self)
        while self._optimizers:
            stop_listening(self._optimizers.pop(), self)

    @property
    def entries(self) -> Tensor:
        entries = self.holder.get_buffer(self.buffer)
        if entries.shape != self.parameter.shape:
            raise UsageError(
                f"{self.name!r} was frozen with the shape {tuple(entries.shape)}, and now has "
                f"{tuple(self.parameter.shape)}. Resize it before st.freeze, or after "
                "freezer.remove(). To shard it, use FSDP2, not FSDP1."
            )
        return entries.to(self.parameter.device)

    def follow(self) -> None:
        """Move to the parameter that sharding or loading has put in the place of ours."""
        now = self.anchors[0].parameter() if self.anchors else self.parameter
        is_gathered = is_sharded(self.parameter) and not is_sharded(now)
        if now is not self.parameter and not is_gathered:
            self._hook.remove()
            if is_sharded(now):
                entries = placed_like(self.holder.get_buffer(self.buffer), now)
                self.holder.register_buffer(self.buffer, entries)
            self._take(now)
            self.restrict_gradient()

    def write(self, entries: Tensor) -> None:
        buffer = self.holder.get_buffer(self.buffer)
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
            self.stop_listening()
            self._hook.remove()
            _drop_frozen_set(self.holder, self.buffer)
            for anchor in self.anchors:
                vars(anchor.module).pop(f"_anchor_{anchor.key}", None)

    def _take(self, parameter: Tensor) -> None:
        self.parameter = parameter
        _frozen_now[parameter] = weakref.ref(self)
        with accepting_hooks(parameter):
            if is_sharded(parameter):  # FSDP2 fires only this kind of hook on a shard.
                self._hook = parameter.register_post_accumulate_grad_hook(self._on_shard)
            else:
                self._hook = parameter.register_hook(
                    unserializable_hook(partial(self._without_frozen))
                )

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


def frozen_tensor(
    freezer: object,
    name: str,
    parameter: Tensor,
    owners: list[tuple[nn.Module, str]],
    is_saved: bool,
) -> FrozenTensor:
    """Give a parameter an empty frozen set, in place of any that it has."""
    if (earlier := _frozen_tensor_of(parameter)) is not None:
        earlier.release()
    holder, key = owners[0] if owners else (nn.Module(), "tensor")
    _add_frozen_set(holder, f"{key}_frozen", parameter, is_saved)
    tensor = FrozenTensor(freezer, name, parameter, holder, f"{key}_frozen")
    for module, key in owners:
        vars(module)[f"_anchor_{key}"] = _Anchor(tensor, module, key)
    return tensor


def _frozen_tensor_of(parameter: Tensor) -> FrozenTensor | None:
    reference = _frozen_now.get(parameter)
    tensor: FrozenTensor | None = None if reference is None else reference()
    return tensor


class _Anchor:
    """An attribute of each module that holds a frozen parameter.

    The user may drop the handle, and sharding or loading may replace the parameter and its hook.
    Only the module is sure to stay, so it keeps the freeze alive, and hands it on to its copies.
    """

    def __init__(self, tensor: FrozenTensor, module: nn.Module, key: str) -> None:
        self.tensor, self.module, self.key = tensor, module, key
        if key:
            tensor.anchors.append(self)

    def parameter(self) -> Tensor:
        return stored_parameter(self.module, self.key) if self.key else self.tensor.parameter

    def __reduce__(self) -> tuple[Any, ...]:
        tensor, holder = self.tensor, self.tensor.holder
        if holder is not self.module:  # A copy of one of two tied layers needs the set too.
            holder = nn.Module()
            _add_frozen_set(holder, tensor.buffer, tensor.parameter, is_saved=False)
            holder.register_buffer(tensor.buffer, tensor.entries)
        home = self.module, self.key
        return _anchor_in_copy, (tensor.name, self.parameter(), holder, tensor.buffer, *home)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Anchor":
        replica, freezer = (
            _anchor_in_copy(*copy.deepcopy(self.__reduce__()[1], memo)),
            self.tensor.freezer,
        )
        replica.tensor.origin = self.tensor.origin if freezer is None else weakref.ref(freezer)
        return replica


def _anchor_in_copy(
    name: str, parameter: Tensor, holder: nn.Module, buffer: str, module: nn.Module, key: str
) -> _Anchor:
    """Freeze the parameter of a module that is being copied, and that has no attributes yet."""
    if (tensor := _frozen_tensor_of(parameter)) is None:
        tensor = FrozenTensor(None, name, parameter, holder, buffer)
        watch_all_optimizers(tensor)
    return _Anchor(tensor, module, key)
