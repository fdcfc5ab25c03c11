"""One parameter with a frozen set, and the hook that zeroes its frozen entries' gradient."""

import weakref

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sparsetrain.base.torch_internals import (
    local_part,
)
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.names import stored_parameter
from sparsetrain.sparsity.layers.sharding import (
    is_sharded,
    placed_like,
)
from sparsetrain.sparsity.masking import frozen_sets
from sparsetrain.sparsity.masking.capture import accepting_hooks

# Parameter -> weak reference to its FrozenTensor, so that a later freeze can take it over.
_frozen_now = WeakIdKeyDictionary()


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
        self._buffer = frozen_sets.buffer_name(key)
        frozen_sets.add_frozen_set(self._module, key, parameter, is_saved)
        # The user may drop the handle, and sharding or loading may replace the parameter and its
        # hook. Only the module is sure to stay, so it keeps this object and its freezer alive.
        frozen_sets.keep_alive(self._module, self._buffer, self)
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

    def restrict_gradient(self, _parameter: Tensor | None = None) -> None:
        gradient = self.parameter.grad
        if gradient is not None and gradient.is_sparse:
            self.parameter.grad = self._without_frozen(gradient)
        elif gradient is not None:
            local_part(gradient).detach().masked_fill_(local_part(self.entries), 0)

    def release(self) -> None:
        if not self.released:
            self.released = True
            self._hook.remove()
            frozen_sets.drop_frozen_set(self._module, self._buffer)

    def _take(self, parameter: Tensor) -> None:
        self.parameter = parameter
        _frozen_now[parameter] = weakref.ref(self)
        with accepting_hooks(parameter):
            if is_sharded(parameter):  # FSDP2 fires only this kind of hook on a shard.
                self._hook = parameter.register_post_accumulate_grad_hook(self.restrict_gradient)
            else:
                self._hook = parameter.register_hook(self._without_frozen)

    def _without_frozen(self, gradient: Tensor) -> Tensor:
        if not gradient.is_sparse:
            return gradient.masked_fill(self.entries, 0)
        gradient = gradient.coalesce().clone()
        gradient.values().masked_fill_(self.entries[tuple(gradient.indices())], 0)
        return gradient
