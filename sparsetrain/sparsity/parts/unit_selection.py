"""Choosing the best units of groups, in the numbers that the groups' constraints allow."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from sparsetrain.sparsity.layers.names import Masks
from sparsetrain.sparsity.parts.selection import top_count, top_per_row
from sparsetrain.sparsity.parts.unit_groups import UnitGroups
from sparsetrain.sparsity.structure.groups import Group

Extent = tuple[int, int]
"""How many of a group's parts stay, and how many units each of those keeps."""


def select_units(
    units: UnitGroups,
    scores: Mapping[str, Tensor],
    kept: Mapping[str, Tensor],
    count: int,
    final_count: int | None = None,
) -> dict[str, Tensor]:
    """Keep the best `count` units of the groups in `scores`, as nearly as their constraints allow.

    Only units that are still `kept` compete, and no group is emptied. If `count` is a step on the
    way to `final_count`, the choice leaves that within reach.
    """
    ranked = {name: own.where(kept[name], -math.inf) for name, own in scores.items()}
    if len(ranked) == 1:
        (name,) = ranked
        extent = nearest_extent(units, name, kept[name], count, final_count)
        return {name: best_units(units.groups[name], ranked[name], extent) & kept[name]}
    chosen, surplus = {}, 0
    for name, wanted in _counts_in_one_ranking(ranked, count).items():
        if not _takes_any_count(units, units.groups[name]):
            # Each group makes up for the rounding of those before it.
            extent = nearest_extent(units, name, kept[name], wanted - surplus)
            chosen[name] = best_units(units.groups[name], ranked.pop(name), extent) & kept[name]
            surplus += math.prod(extent) - wanted
    left = count - sum(int(flags.sum()) for flags in chosen.values())
    for name, wanted in _counts_in_one_ranking(ranked, left).items():
        chosen[name] = top_count([ranked[name]], wanted)[0] & kept[name]
    return {name: chosen[name] for name in scores}


def nearest_extent(
    units: UnitGroups, name: str, kept: Tensor, count: float, final_count: int | None = None
) -> Extent:
    """Find the extent that a group can shrink to whose number of units is nearest to `count`.

    Of two that are as near, it takes the smaller, and of two equal ones that with more parts.
    """
    group = units.groups[name]
    in_parts = kept[group.parts].sum(1)
    parts = max(int(in_parts.count_nonzero()), 1) if group.parts_can_go else len(in_parts)
    width = max(int(in_parts.max()), 1)
    fewest_parts, least_width = (1 if group.parts_can_go else parts), 1
    if final_count is not None and final_count < count:
        fewest_parts, least_width = nearest_extent(units, name, kept, final_count)
    multiple = units.multiple if group.kind == "channel" else 1
    options = [(parts, width)]
    for number in range(fewest_parts, parts + 1):
        step = multiple // math.gcd(multiple, number)
        if widths := range(math.ceil(least_width / step) * step, width + 1, step):
            below = min(max(int((count / number - widths[0]) // step), 0), len(widths) - 1)
            options += [(number, each) for each in widths[below : below + 2]]
    return min(options, key=lambda e: (abs(math.prod(e) - count), math.prod(e), -e[0]))


def best_units(group: Group, scores: Tensor, extent: Extent) -> Tensor:
    """Mark the best units of each part, in the parts whose best units are worth the most."""
    parts, width = extent
    by_part = scores[group.parts]
    flags = top_per_row(by_part, width)
    if parts < len(by_part):
        flags &= top_count([by_part.where(flags, 0).sum(1)], parts)[0][:, None]
    chosen = torch.ones(group.size, dtype=torch.bool)
    chosen[group.parts] = flags
    return chosen


def random_units(
    units: UnitGroups,
    masks: Masks,
    allowed: Masks,
    generator: torch.Generator,
    across_groups: bool,
) -> Masks:
    """Make masks that keep as many units as `masks` do, at random places within `allowed`."""
    limits = {name: allowed.get(name, torch.ones_like(mask)) for name, mask in masks.items()}
    counts = {name: int(flags.sum()) for name, flags in units.kept(masks).items()}
    possible = units.kept(limits)
    chosen: dict[str, Tensor] = {}
    pools: dict[str, list[str]] = {}
    for name, group in units.groups.items():
        pools.setdefault(group.kind if across_groups else name, []).append(name)
    for names in pools.values():
        draws = {
            name: torch.rand(units.groups[name].size, generator=generator, dtype=torch.float64)
            for name in names
        }
        chosen |= select_units(units, draws, possible, sum(counts[name] for name in names))
    return units.weight_masks(chosen, limits)


def _takes_any_count(units: UnitGroups, group: Group) -> bool:
    return len(group.parts) == 1 and (units.multiple == 1 or group.kind != "channel")


def _counts_in_one_ranking(scores: Mapping[str, Tensor], count: int) -> dict[str, int]:
    """Count each group's units among the best `count`. Its own best unit always is."""
    raised = [own.double().index_fill(0, own.argmax(), math.inf) for own in scores.values()]
    flags = top_count(raised, max(count, len(raised))) if raised else []
    return {name: int(own.sum()) for name, own in zip(scores, flags, strict=True)}
