"""Holding chosen entries of any parameter at their present values."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsetrain.base import ranks
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.names import (
    Masks,
    aliases_of,
    checked_masks,
    find_slots,
    named_tensors,
)
from sparsetrain.sparsity.layers.sharding import (
    check_parallelism,
    check_placement,
    is_sharded,
    reshard,
)
from sparsetrain.sparsity.masking.frozen_sets import FrozenTensor, frozen_tensor, frozen_tensors
from sparsetrain.sparsity.masking.interop import refresh_ddp_exclusions, support_later_wrappers
from sparsetrain.sparsity.masking.stand_ins import refresh_stand_ins
from sparsetrain.sparsity.stepping.hooks import (
    Step,
    StepListener,
    listen,
    stop_listening,
    stop_watching_optimizers,
    watch_all_optimizers,
)
from sparsetrain.sparsity.stepping.optimizer_state import align_weight_copies, groups_by_parameter
from sparsetrain.sparsity.stepping.wrappers import Optimizers, as_optimizers, state_holders


def freeze(
    model: nn.Module | Mapping[str, Tensor],
    optimizer: Optimizers,
    *,
    frozen: Mapping[str, Tensor],
    process_group: Any = None,
) -> "Freezer":
    """Hold chosen entries of parameters at their values, whatever the optimizer does.

    A zero gradient is not enough for that, since momentum and weight decay go on moving a value.
    Frozen entries keep their exact bits and their optimizer state. Their gradient is zero too, so
    they do not count in clipping. Freezing a tensor again replaces its earlier frozen set.

    Optimizer state that entries share, such as Adam's step count or Adafactor's factors, still
    advances. An optimizer that you did not pass is held to the frozen sets too. A deep copy of the
    model stays frozen, and so does a layer that PEFT copies. An entry that is also pruned is zero.

    Args:
        model: A module, or a mapping from names to bare tensors.
        optimizer: One optimizer, several or None.
        frozen: For each tensor's plain name, a bool tensor of its shape that is True where frozen.
        process_group: The ranks that train this model together. Each of them must call this, and
            rank 0's sets count. By default it is all ranks for a module, and this rank alone for
            bare tensors.

    Returns:
        A handle with `frozen`, `set`, `invert` and `remove`.

    Examples:
        >>> weight = nn.Parameter(torch.ones(2))
        >>> optimizer = torch.optim.SGD([weight], lr=0.25, weight_decay=1.0)
        >>> freezer = st.freeze({"w": weight}, optimizer, frozen={"w": torch.tensor([True, False])})
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.tolist()
        [1.0, 0.5]
    """
    return Freezer(model, optimizer, frozen, process_group)


class Freezer(StepListener):
    """The handle that `freeze` returns."""

    def __init__(
        self,
        model: nn.Module | Mapping[str, Tensor],
        optimizer: Optimizers,
        frozen: Mapping[str, Tensor],
        process_group: Any = None,
        is_saved: bool = True,
    ) -> None:
        self._model, self._process_group, self._is_saved = model, process_group, is_saved
        self._tensors: dict[str, FrozenTensor] = {}
        self._removed = False
        #: Counts the calls of `set`, by which a replayed step notices that its graph is stale.
        self._revision = 0
        optimizers = as_optimizers(optimizer)
        self._reshard()
        stepped = {parameter for inner in optimizers for parameter in groups_by_parameter(inner)}
        if optimizers and stepped.isdisjoint(named_tensors(model).values()):
            raise UsageError("The optimizer holds none of this model's parameters.")
        # Weak references suffice: an optimizer that has been collected can take no more steps.
        self._optimizers = weakref.WeakSet(optimizers)
        self.set(frozen=frozen)
        support_later_wrappers()
        for inner in optimizers:
            listen(inner, self)

    @property
    def frozen(self) -> Masks:
        """Copies of the frozen sets by plain name, True where frozen."""
        self._adopt_copies()
        return {name: tensor.entries.clone() for name, tensor in self._active().items()}

    def set(self, frozen: Mapping[str, Tensor]) -> None:
        """Replace all frozen sets. Tensors that `frozen` leaves out are released."""
        if self._removed:
            raise UsageError("This freeze was removed. Call st.freeze again.")
        self._reshard()
        self._adopt_copies()
        slots = find_slots(self._model) if isinstance(self._model, nn.Module) else {}
        parameters = named_tensors(self._model)
        frozen = checked_masks(frozen, parameters, aliases_of(slots), "frozen set")
        for name in frozen:
            if not (parameters[name].is_floating_point() or parameters[name].is_complex()):
                raise UsageError(f"{name!r} has dtype {parameters[name].dtype} and cannot learn.")
            if slots:
                check_placement(name, slots[name].module, parameters[name])
        # A wrapper may have renamed a tensor, so those that stay are found by their parameters.
        active = {tensor.parameter: tensor for tensor in self._followed()}
        staying = {name: active.pop(parameters[name], None) for name in frozen}
        for tensor in active.values():
            tensor.release()
        tensors = {}
        for name, kept in staying.items():
            if kept is None:
                owners = slots[name].owners if slots else []
                kept = frozen_tensor(self, name, parameters[name], owners, self._is_saved)
            tensors[name] = kept
        self._tensors, self._revision = tensors, self._revision + 1
        # Bare tensors may be each rank's own, unless a group says that they are shared.
        is_shared = bool(slots) or self._process_group is not None
        with torch.no_grad(), ranks.using(self._process_group):
            for name in sorted(frozen):
                entries, tensor = frozen[name], self._tensors[name]
                # Rank 0's set is sent once here. DDP is told not to send it at every step.
                if is_shared and not is_sharded(entries):
                    (entries,) = ranks.tensors_from_main([entries])
                tensor.write(entries)
                for optimizer in self._optimizers:
                    align_weight_copies(optimizer, tensor.parameter, tensor.entries)
        if isinstance(self._model, nn.Module):
            refresh_ddp_exclusions(self._model)
            refresh_stand_ins(self._model)
        watch_all_optimizers(self)

    def invert(self) -> None:
        """Swap the frozen and the trained entries of every tensor that has a frozen set."""
        self.set(frozen={name: ~entries for name, entries in self.frozen.items()})

    def remove(self) -> None:
        """Release every entry, and stop following the optimizers."""
        if self._removed:
            return
        self.set(frozen={})
        self._removed = True
        stop_watching_optimizers(self)
        for optimizer in self._optimizers:
            stop_listening(optimizer, self)

    def on_new_optimizer(self, optimizer: Optimizer) -> bool:
        """Start following an optimizer that steps frozen entries, if we were not given it.

        Returns False to be asked again at its next step, which is so while the frozen tensors that
        it holds need no gradient.
        """
        held = groups_by_parameter(optimizer)
        ours = [tensor.parameter for tensor in self._followed() if tensor.parameter in held]
        if not any(parameter.requires_grad for parameter in ours):
            return not ours
        for inner in as_optimizers(optimizer):
            if not any(inner in state_holders(known) for known in self._optimizers):
                self._optimizers.add(inner)
                listen(inner, self)
                for tensor in self._followed():
                    align_weight_copies(inner, tensor.parameter, tensor.entries)
        return True

    def begin(self, step: Step) -> None:
        for tensor in self._followed():
            step.hold(tensor.parameter, tensor.entries)

    def restrict_gradients(self, step: Step) -> None:
        for tensor in self._active().values():
            tensor.restrict_gradient()

    def _adopt_copies(self) -> None:
        """Take on the copies of our layers that have been put into the model, as PEFT does."""
        held = frozen_tensors(self._model) if isinstance(self._model, nn.Module) else []
        if copies := [t for t in held if t.freezer is None and t.origin() is self]:
            for tensor in copies:
                tensor.stop_listening()
                tensor.freezer = self
                self._tensors[f"copy {len(self._tensors)}"] = tensor
            names = {parameter: name for name, parameter in named_tensors(self._model).items()}
            self._tensors = {names.get(t.parameter, t.name): t for t in self._followed()}
            watch_all_optimizers(self)

    def _reshard(self) -> None:
        if isinstance(self._model, nn.Module):
            check_parallelism(self._model)
            reshard(self._model)

    def _followed(self) -> list[FrozenTensor]:
        """Return the frozen tensors, each moved to the parameter that the model now holds."""
        tensors = list(self._active().values())
        for tensor in tensors:
            tensor.follow()
        return tensors

    def _active(self) -> dict[str, FrozenTensor]:
        return {name: tensor for name, tensor in self._tensors.items() if not tensor.released}
