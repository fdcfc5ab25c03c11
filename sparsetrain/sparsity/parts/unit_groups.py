"""The groups of units that a method prunes, and the way between their units and their masks.

Which units a group keeps is a bool tensor on the CPU, with an entry for each unit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from sparsetrain.base import accelerators
from sparsetrain.sparsity.inspection.layer_report import GroupReport
from sparsetrain.sparsity.layers.names import Masks
from sparsetrain.sparsity.structure.groups import Graph, Group, Member, Role
from sparsetrain.sparsity.structure.removal import removed_entries

_WEIGHTS: tuple[Role, ...] = ("writer", "reader")
_FOLLOWERS: tuple[Role, ...] = ("scale", "shift")


@dataclass(frozen=True, eq=False)
class UnitGroups:
    """What the `channel` and `head` patterns know of a model. It holds no reference to it."""

    graph: Graph
    groups: Mapping[str, Group]
    """The groups to prune, by name."""
    spared: Mapping[str, str] = field(default_factory=dict)
    """Why each other group of the pattern's kinds keeps its units."""
    multiple: int = 1
    """What the number of channels that a group keeps must be a multiple of."""
    has_config: bool = False
    """Whether a config describes the model, and so groups of one size should stay of one size."""

    @cached_property
    def weights(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight that writes or reads the units."""
        return {member.tensor: member.shape for _, member in self.members(*_WEIGHTS)}

    @cached_property
    def followers(self) -> dict[str, str]:
        """Map each bias, norm tensor and the like to the name of a group that it belongs to."""
        members = self.members(*_FOLLOWERS)
        return {m.tensor: group.name for group, m in members if m.tensor not in self.weights}

    def members(self, *roles: Role) -> list[tuple[Group, Member]]:
        return [(g, member) for g in self.groups.values() for member in g.with_role(*roles)]

    def kept(self, masks: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Find the units that the weights' masks keep, which are those that a layer still reads."""
        readers = [
            (group, member)
            for group in self.groups.values()
            for member in group.with_role("reader") or group.with_role("writer")
        ]
        read = to_host([member.by_index(masks[member.tensor]).any(1) for _, member in readers])
        kept = {name: torch.zeros(g.size, dtype=torch.bool) for name, g in self.groups.items()}
        for (group, member), flags in zip(readers, read, strict=True):
            kept[group.name][member.units[flags[member.indices]]] = True
        return kept

    def weight_masks(self, kept: Mapping[str, Tensor], present: Mapping[str, Tensor]) -> Masks:
        """Narrow the `present` masks of these groups' weights down to the `kept` units."""
        return self._narrowed(kept, present, _WEIGHTS)

    def follower_masks(self, masks: Mapping[str, Tensor], bounds: Mapping[str, Tensor]) -> Masks:
        """Make the followers' masks from those of all the weights, within any `bounds`."""
        unpruned = {
            member.tensor: masks[group.with_role(*_WEIGHTS)[0].tensor].new_ones(member.shape)
            for group, member in self.members(*_FOLLOWERS)
            if member.tensor in self.followers
        }
        limits = {
            n: bounds[n].to(own.device) if n in bounds else own for n, own in unpruned.items()
        }
        return self._narrowed(self.kept(masks), limits, _FOLLOWERS)

    def removed_entries(self, masks: Mapping[str, Tensor]) -> dict[str, int]:
        """Count the entries that `shrink` will take out of each tensor."""
        return removed_entries(self.graph, masks)

    def reports(self, masks: Mapping[str, Tensor]) -> tuple[GroupReport, ...]:
        kept = {name: int(flags.sum()) for name, flags in self.kept(masks).items()}
        return tuple(
            GroupReport(name, g.kind, g.size, kept.get(name, g.size), self.spared.get(name))
            for name, g in self.graph.groups.items()
            if name in kept or name in self.spared
        )

    def _narrowed(
        self, kept: Mapping[str, Tensor], present: Mapping[str, Tensor], roles: Sequence[Role]
    ) -> Masks:
        members = [
            (member, member.kept_indices(~units))
            for name, units in kept.items()
            for member in self.groups[name].with_role(*roles)
            if member.tensor in present
        ]
        masks = {member.tensor: present[member.tensor] for member, _ in members}
        for device in {mask.device for mask in masks.values()}:
            here = [pair for pair in members if masks[pair[0].tensor].device == device]
            sent = accelerators.sent_together([flags for _, flags in here], device)
            for (member, _), flags in zip(here, sent, strict=True):
                masks[member.tensor] = masks[member.tensor] & member.spread(flags)
        return masks


def to_host(vectors: Sequence[Tensor]) -> list[Tensor]:
    """Bring vectors of one dtype to the CPU, and wait for an accelerator only once."""
    gathered = [vector.to(vectors[0].device) for vector in vectors]
    return accelerators.sent_together(gathered, torch.device("cpu"))
