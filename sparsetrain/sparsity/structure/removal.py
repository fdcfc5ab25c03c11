"""Which units really go, given a model's masks or zeros, and what is left of its tensors."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from sparsetrain.sparsity.layers.roles import own_slots
from sparsetrain.sparsity.structure.groups import MASKED_ROLES, Graph, Group, Member, Removed, Role
from sparsetrain.sparsity.structure.size_attributes import CONVOLUTIONS
from sparsetrain.sparsity.structure.zeros import Flags


def has_empty_slices(model: nn.Module, masks: Mapping[str, Tensor]) -> bool:
    """Whether a weight or its mask has a row or a column of zeros. If not, no unit can go."""
    for name, slot in own_slots(model).items():
        # The row of a padding token is zero by design.
        if slot.parameter.dim() < 2 or slot.is_embedding or slot.parameter.is_meta:
            continue
        blocks = slot.module.groups if isinstance(slot.module, CONVOLUTIONS) else 1
        for weight in (slot.parameter.detach(), *([masks[name]] if name in masks else [])):
            is_used = weight.flatten(2).any(2) if weight.dim() > 2 else weight
            if not (is_used.any(1).all() and is_used.unflatten(0, (blocks, -1)).any(1).all()):
                return True
    return False


def removed_units(graph: Graph, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Find the units that can be deleted without changing the outputs.

    Those are the units for which each reader has only zeros, or gets only zeros from the writers.

    Args:
        graph: The model's groups.
        tensors: Masks or values, by plain name. A missing tensor counts as having no zeros.

    Returns:
        The units that go, for each group that loses any. They meet the group's constraints.
    """
    found = {}
    known: dict[int, Flags] = {}
    for group in graph.removable():
        unused = torch.ones(group.size, dtype=torch.bool)
        for member in group.with_role("reader"):
            if not unused.any():
                break
            read = torch.ones(member.length, dtype=torch.bool)
            if member.tensor in tensors:
                read = member.by_index(tensors[member.tensor].detach() != 0).any(1).cpu()
            read &= _gets_input(graph, member, tensors, known)
            unused[member.units[read[member.indices]]] = False
        if (units := within_constraints(group, unused)).any():
            found[group.name] = units
    return found


def _gets_input(
    graph: Graph, reader: Member, tensors: Mapping[str, Tensor], known: dict[int, Flags]
) -> Tensor:
    """Say for each index of a reader whether its input can be anything but zero."""
    uses = graph.zeros.reads.get((reader.tensor, reader.axis), [])
    live = np.full(reader.length, not uses)
    for indices, zero in uses:
        live[indices if zero is None else indices[~graph.zeros.evaluate(zero, tensors, known)]] = 1
    return torch.from_numpy(live)


def within_constraints(group: Group, unused: Tensor) -> Tensor:
    """Choose as many of the `unused` units as the group's parts allow to go."""
    flags = unused[group.parts]
    counts, width = flags.sum(1), flags.shape[1]
    whole = (counts == width) & group.parts_can_go
    if whole.all():
        whole[0] = False
    each = min(int(counts[~whole].min()), width - 1)
    removed = torch.zeros_like(unused)
    removed[group.parts] = (flags & (flags.cumsum(1) <= each)) | whole[:, None]
    return removed


def unit_masks(
    graph: Graph, removed: Removed, roles: Collection[Role] = MASKED_ROLES
) -> dict[str, Tensor]:
    """Make the masks that prune the units. They are on the CPU, and broadcast to their tensors."""
    masks: dict[str, Tensor] = {}
    for member, kept in graph.cuts(removed):
        if member.role in roles:
            mask = member.spread(kept)
            masks[member.tensor] = masks.get(member.tensor, mask) & mask
    return masks


def kept_indices(graph: Graph, removed: Removed) -> dict[str, dict[int, Tensor]]:
    """For each tensor that gets smaller, and each axis that does, flag the indices that stay.

    On the second axis of a grouped convolution's weight, there are flags for every block.
    """
    found: dict[str, dict[int, Tensor]] = {}
    for member, kept in graph.cuts(removed):
        if not kept.all():
            axes = found.setdefault(member.tensor, {})
            axes[member.axis] = axes.get(member.axis, kept) & kept
    return found


def removed_entries(graph: Graph, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Count the entries that `shrink` will take out of each tensor, given masks or values."""
    shapes = {m.tensor: m.shape for g in graph.removable() for m in g.members}
    return {
        name: math.prod(shapes[name]) - math.prod(narrowed_shape(shapes[name], kept))
        for name, kept in kept_indices(graph, removed_units(graph, tensors)).items()
    }


def narrowed_shape(shape: tuple[int, ...], kept: Mapping[int, Tensor]) -> tuple[int, ...]:
    """The shape that `narrowed` gives a tensor."""
    return tuple(
        int(kept[axis].sum()) * size // len(kept[axis]) if axis in kept else size
        for axis, size in enumerate(shape)
    )


def narrowed(tensor: Tensor, kept: Mapping[int, Tensor]) -> Tensor:
    """Cut a tensor down to its entry of `kept_indices`."""
    if tensor.is_meta:
        return tensor.new_empty(narrowed_shape(tuple(tensor.shape), kept))
    # The first axis comes last, since a grouped convolution's blocks are counted along it.
    for axis in sorted(kept, reverse=True):
        rows = kept[axis].view(-1, tensor.shape[axis])
        pieces = [
            block.index_select(axis, flags.nonzero().flatten().to(tensor.device))
            for block, flags in zip(tensor.chunk(len(rows)), rows, strict=True)
        ]
        tensor = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    return tensor
