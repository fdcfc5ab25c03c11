"""Holding chosen entries of any parameter at their present values."""

import weakref
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.names import (
    Masks,
    aliases_of,
    checked_masks,
    find_slots,
    named_tensors,
)
from sparsetrain.sparsity.masking import frozen_sets
from sparsetrain.sparsity.masking.capture import accepting_hooks
from sparsetrain.sparsity.masking.interop import support_averaged_models
from sparsetrain.sparsity.stepping.hooks import Step, StepListener, listen, stop_listening
from sparsetrain.sparsity.stepping.optimizer_state import Optimizers, as_optimizers

# Parameter -> weak reference to its _FrozenTensor, so that a later freeze can take it over.
_frozen_now = WeakIdKeyDictionary()


def freeze(
    model: nn.Module | Mapping[str, Tensor], optimizer: Optimizers, *, frozen: Mapping[str, Tensor]
) -> "Freezer":
    """Hold the entries where `frozen[name]` is True, bit for bit, whatever the optimizer does.

    Their optimizer state is held too, and their gradient is zero, so they do not count in
    clipping. Freezing a tensor again replaces its earlier frozen set.
    """
    return Freezer(model, optimizer, frozen)


class _FrozenTensor:
    """One parameter's frozen set: a buffer of its module or, for a bare tensor, kept here."""

    def __init__(self, parameter: Tensor, owner: tuple[nn.Module, str] | None) -> None:
        if (earlier := _frozen_now.get(parameter, lambda: None)()) is not None:
            earlier.release()
        _frozen_now[parameter] = weakref.ref(self)
        self.parameter = parameter
        self.released = False
        self._module, key = owner or (nn.Module(), "tensor")
        self._buffer = frozen_sets.buffer_name(key)
        frozen_sets.add_frozen_set(self._module, key, parameter)
        with accepting_hooks(parameter):
            self._hook = parameter.register_hook(self._without_frozen)

    @property
    def entries(self) -> Tensor:
        return self._module.get_buffer(self._buffer).to(self.parameter.device)

    def write(self, entries: Tensor) -> None:
        self._module.get_buffer(self._buffer).copy_(entries)
        self.restrict_gradient()

    def restrict_gradient(self) -> None:
        gradient = self.parameter.grad
        if gradient is not None and gradient.is_sparse:
            self.parameter.grad = self._without_frozen(gradient)
        elif gradient is not None:
            gradient.detach().masked_fill_(self.entries, 0)

    def release(self) -> None:
        if not self.released:
            self.released = True
            self._hook.remove()
            frozen_sets.drop_frozen_set(self._module, self._buffer)

    def _without_frozen(self, gradient: Tensor) -> Tensor:
        if not gradient.is_sparse:
            return gradient.masked_fill(self.entries, 0)
        gradient = gradient.coalesce().clone()
        gradient.values().masked_fill_(self.entries[tuple(gradient.indices())], 0)
        return gradient


class Freezer(StepListener):
    """The handle that `freeze` returns."""

    def __init__(
        self,
        model: nn.Module | Mapping[str, Tensor],
        optimizer: Optimizers,
        frozen: Mapping[str, Tensor],
    ) -> None:
        self._model = model
        self._optimizers = as_optimizers(optimizer)
        self._tensors: dict[str, _FrozenTensor] = {}
        self._removed = False
        self.set(frozen=frozen)
        support_averaged_models()
        for each in self._optimizers:
            listen(each, self)

    @property
    def frozen(self) -> Masks:
        """Copies of the frozen sets."""
        return {name: tensor.entries.clone() for name, tensor in self._active().items()}

    def set(self, frozen: Mapping[str, Tensor]) -> None:
        """Replace all frozen sets. Tensors that `frozen` leaves out are released."""
        if self._removed:
            raise UsageError("This freeze was removed. Call st.freeze again.")
        slots = find_slots(self._model) if isinstance(self._model, nn.Module) else {}
        parameters = named_tensors(self._model)
        frozen = checked_masks(frozen, parameters, aliases_of(slots), "frozen set")
        for name in frozen:
            if not (parameters[name].is_floating_point() or parameters[name].is_complex()):
                raise UsageError(f"{name!r} has dtype {parameters[name].dtype} and cannot learn.")
        active = self._active()
        for name in active.keys() - frozen.keys():
            active[name].release()
        self._tensors = {
            name: active.get(name)
            or _FrozenTensor(parameters[name], slots[name].owners[0] if slots else None)
            for name in frozen
        }
        with torch.no_grad():
            for name, entries in frozen.items():
                self._tensors[name].write(entries)

    def invert(self) -> None:
        """Swap the frozen and the trained entries of every tensor that has a frozen set."""
        self.set(frozen={name: ~entries for name, entries in self.frozen.items()})

    def remove(self) -> None:
        if self._removed:
            return
        self.set(frozen={})
        self._removed = True
        for optimizer in self._optimizers:
            stop_listening(optimizer, self)

    def begin(self, step: Step) -> None:
        for tensor in self._active().values():
            step.hold(tensor.parameter, tensor.entries)

    def restrict_gradients(self, step: Step) -> None:
        for tensor in self._active().values():
            tensor.restrict_gradient()

    def _active(self) -> dict[str, _FrozenTensor]:
        return {name: tensor for name, tensor in self._tensors.items() if not tensor.released}
