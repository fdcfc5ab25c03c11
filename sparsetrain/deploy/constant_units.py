"""Units whose weights are all pruned, but to which a bias or a norm still gives a constant value.

Unstructured masks leave such units. The layers that read one can add its constant to their bias
instead, and then the unit can go.
"""

from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.out_of_memory import is_out_of_memory
from sparsetrain.deploy.output_check import changing_outputs, outputs_of
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.layers.weight_kinds import stock_class_of
from sparsetrain.sparsity.structure.groups import Graph, Group, Member, Removed
from sparsetrain.sparsity.structure.removal import kept_indices

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class Constants:
    """The inputs of one layer that never change, and that its bias can take over."""

    #: The axis of the layer's weight that runs over its inputs.
    axis: int
    is_constant: Tensor
    values: Tensor


@torch.no_grad()
def constant_inputs(
    model: nn.Module, graph: Graph, example: Any, unused: Removed
) -> dict[str, Constants]:
    """Find the constant inputs of each reader, by its weight's name. `unused` units are skipped.

    A unit that no weight writes to can vary only in rare ways, such as by a table of positions.
    Running the model rules those out, and gives the constants.
    """
    suspects: dict[str, Tensor] = {}
    readers: dict[str, Member] = {}
    # Layers that share a weight or a bias may each get other constants.
    slots = find_slots(model).values()
    tied = {layer for slot in slots if len(slot.owners) > 1 for layer, _ in slot.owners}
    for group in graph.removable():
        units = _unwritten(model, group) & ~unused.get(group.name, torch.tensor(False))
        for member in group.with_role("reader") if units.any() else ():
            layer = _layer(model, member.tensor)
            if _channel_axis(layer) is not None and member.blocks == 1 and layer not in tied:
                flags = ~member.kept_indices(units)
                suspects[member.tensor] = flags | suspects.get(member.tensor, flags)
                readers[member.tensor] = member
    found = {}
    for name, (low, high) in _ranges(model, list(suspects), example).items():
        is_constant = (high - low <= 4 * torch.finfo(low.dtype).eps * high.abs()).cpu()
        if not _can_add_to_bias(_layer(model, name)):
            is_constant &= (high == 0).cpu()
        found[name] = Constants(readers[name].axis, is_constant & suspects[name], high)
    return found


def without_constants(model: nn.Module, constants: Mapping[str, Constants]) -> dict[str, Tensor]:
    """For each of those readers, the mask of the weights that it would still need."""
    masks = {}
    for name, inputs in constants.items():
        masks[name] = model.get_parameter(name).detach() != 0
        masks[name].movedim(inputs.axis, 0)[inputs.is_constant] = False
        # Its bias may no longer be zero, once it holds the constants.
        if inputs.values[inputs.is_constant].any():
            bias = f"{name.removesuffix('weight')}bias"
            masks[bias] = torch.ones_like(model.get_parameter(bias), dtype=torch.bool)
    return masks


@torch.no_grad()
def fold_constants(
    model: nn.Module, graph: Graph, removed: Removed, constants: Mapping[str, Constants]
) -> None:
    """Add to each reader's bias what it gets from the constant units that are to be removed."""
    kept = kept_indices(graph, removed)
    for name, inputs in constants.items():
        layer = _layer(model, name)
        if inputs.axis not in kept.get(name, {}) or not _can_add_to_bias(layer):
            continue
        going = inputs.is_constant & ~kept[name][inputs.axis]
        wide = torch.promote_types(layer.weight.dtype, torch.float32)
        columns = layer.weight.movedim(inputs.axis, 0)[going].to(wide)
        added = torch.einsum("io...,i->o", columns, inputs.values[going].to(wide))
        layer.bias.data = (layer.bias + added).to(layer.bias.dtype)


def _unwritten(model: nn.Module, group: Group) -> Tensor:
    units = torch.ones(group.size, dtype=torch.bool)
    for member in group.with_role("writer"):
        is_written = member.by_index(model.get_parameter(member.tensor)).any(1).cpu()
        units[member.units[is_written[member.indices]]] = False
    return units


def _layer(model: nn.Module, weight: str) -> Any:
    path, _, key = weight.rpartition(".")
    return model.get_submodule(path) if key == "weight" else None


def _channel_axis(layer: Any) -> int | None:
    """The axis of a layer's input that runs over its channels, if its forward pass is known."""
    for known in (nn.Linear, *_CONVOLUTIONS):
        if isinstance(layer, known):
            return 1 - layer.weight.dim() if type(layer).forward is known.forward else None
    return -1 if layer is not None and stock_class_of(layer) is not None else None


def _can_add_to_bias(layer: Any) -> bool:
    # At the border, a padded convolution sees zeros in the constant's place.
    is_padded = isinstance(layer, _CONVOLUTIONS) and layer.padding != "valid" and any(layer.padding)
    return layer.bias is not None and not is_padded


def _ranges(model: nn.Module, weights: list[str], example: Any) -> dict[str, tuple[Tensor, Tensor]]:
    """The least and the greatest value of each input of these layers, over several passes."""
    ranges: dict[str, tuple[Tensor, Tensor]] = {}
    generator = torch.Generator().manual_seed(0)

    def note(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and (axis := _channel_axis(layer)) is not None:
            low, high = inputs[0].movedim(axis, 0).reshape(inputs[0].shape[axis], -1).aminmax(dim=1)
            earlier = ranges.get(name, (low, high))
            ranges[name] = earlier[0].minimum(low), earlier[1].maximum(high)

    def disturbed(layer: Any, output: Tensor) -> Tensor:
        """Stand in for another example, by changing the outputs that depend on the input."""
        if (axis := _channel_axis(layer)) is None:
            return output
        rows = layer.weight if isinstance(layer, (nn.Linear, *_CONVOLUTIONS)) else layer.weight.T
        noise = torch.randn(output.shape, generator=generator).to(output)
        return output + noise * rows.flatten(1).any(1).view(-1, *[1] * (-1 - axis))

    with ExitStack() as stack:
        for name in weights:
            stack.enter_context(_layer(model, name).register_forward_pre_hook(partial(note, name)))
        for mode, disturbs in (("eval", False), ("eval", True), ("train", True)) if weights else ():
            try:
                with changing_outputs(model, disturbed) if disturbs else nullcontext():
                    outputs_of(model, example, mode)
            except Exception as error:  # Train mode may need labels, or a larger batch.
                if mode == "eval" or is_out_of_memory(error):
                    raise
    return ranges
