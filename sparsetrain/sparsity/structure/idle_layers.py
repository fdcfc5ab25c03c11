"""Keeping whole what a layer might read or write, if only other inputs than the example run it."""

from collections.abc import Iterator, Mapping, Sequence

from sparsetrain.sparsity.layers.names import Slot
from sparsetrain.sparsity.structure.couplings import Couplings, Step, Value
from sparsetrain.sparsity.structure.groups import Reason


def pin_around_idle_layers(
    found: Couplings, steps: Sequence[Step], slots: Mapping[str, Slot]
) -> None:
    """Pin the tensors in the forward pass of each module that could call an idle layer.

    That is the nearest module around the layer that is called. What stays inside its other parts,
    as the neurons of an MLP do, is out of the layer's reach.
    """
    called = {caller for step in steps for caller in step.callers}
    owners: dict[str, str] = {}
    for name, slot in slots.items():
        layer = owner = name.rpartition(".")[0]
        is_idle = slot.is_layer_weight or (layer and layer not in called)
        if name in found.shapes or not is_idle or slot.parameter.numel() == 1:
            continue
        while owner and owner not in called:
            owner = owner.rpartition(".")[0]
        owners.setdefault(owner, name if layer == owner else layer)
    for owner, layer in owners.items():
        reason = Reason("idle", layer, owner)
        for value in _values_in_sight(owner, steps):
            found.late_pins += [(axis.atoms, reason) for axis in value.axes if axis]


def _values_in_sight(owner: str, steps: Sequence[Step]) -> Iterator[Value]:
    """The tensors that a module takes, computes, returns, or hands from one part to another."""

    def place(step: Step) -> str | None:
        """The owner or the part of it that runs a step, or None for a step outside."""
        callers = ("", *step.callers)
        return callers[callers.index(owner) :][:2][-1] if owner in callers else None

    made_in: dict[Value, str | None] = {}
    for step in steps:
        here = place(step)
        for value in step.inputs:
            if here == owner or made_in.get(value, here) != here:
                yield value
        made_in |= dict.fromkeys(step.results, here)
