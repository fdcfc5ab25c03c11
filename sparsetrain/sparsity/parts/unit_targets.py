"""Which groups of units a method prunes under the `channel` and `head` patterns.

`include` and `exclude` name layers, and mean the units that those layers produce. A layer that only
reads a pruned unit loses that input either way, or the model could not shrink.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import nn

from sparsetrain.errors import UsageError, warn
from sparsetrain.sparsity.layers.blocks import block_names
from sparsetrain.sparsity.layers.names import aliases_of, find_slots, matching
from sparsetrain.sparsity.layers.targets import Globs
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.patterns import Units
from sparsetrain.sparsity.parts.plain_chains import example_for_chain
from sparsetrain.sparsity.parts.unit_groups import UnitGroups
from sparsetrain.sparsity.structure.groups import Graph, Group
from sparsetrain.sparsity.structure.tracing import trace_groups

_MOST_LISTED = 8
_EXCLUDED = "a layer that writes them is excluded"
_NOT_INCLUDED = "they are not included"


def find_unit_groups(
    model: nn.Module,
    method: Method,
    include: Globs | None,
    exclude: Globs,
    example: Any,
    layers: Sequence[str],
    dropped: Collection[str],
) -> UnitGroups:
    """Choose the groups to prune. `layers` says which layers are `first` and `last`.

    The groups inside the blocks that were `dropped` before have no units left to rank.
    """
    pattern = method.pattern
    assert isinstance(pattern, Units)
    aliases = aliases_of(find_slots(model))

    def named(globs: Globs) -> dict[str, set[str]]:
        listed = [globs] if isinstance(globs, str) else globs
        return {g: {aliases[name] for name in matching(g, aliases, layers)} for g in listed}

    included = None if include is None else named(include)
    excluded = set().union(*named(exclude).values())
    graph = trace_groups(model, _example_or_stand_in(model, example))
    groups = {n: g for n, g in graph.groups.items() if g.kind in pattern.kinds and _writers(g)}
    obstacles = {name: _obstacle(group, method) for name, group in groups.items()}
    inside = tuple(f"{block}." for block in dropped)
    gone = [n for n, g in groups.items() if all(w.startswith(inside) for w in _writers(g))]
    spared = {name: why for name, why in obstacles.items() if why is not None}
    spared |= dict.fromkeys(gone, "their block is dropped")
    unwanted = {name for name, group in groups.items() if _writers(group) & excluded}
    spared = dict.fromkeys(unwanted, _EXCLUDED) | spared
    if included is None:
        spared = _spared_by_default(model, graph, groups, spared) | spared
    else:
        wanted = _included(groups, included, obstacles)
        unwanted |= groups.keys() - wanted
        spared = dict.fromkeys(groups.keys() - wanted, _NOT_INCLUDED) | spared
    spared = {name: spared[name] for name in groups if name in spared}
    chosen = {name: group for name, group in groups.items() if name not in spared}
    if not chosen:
        raise UsageError(_nothing_to_prune(pattern, spared))
    _warn_of_surprises([g for name, g in groups.items() if name not in unwanted], chosen)
    return UnitGroups(graph, chosen, spared, pattern.multiple, _has_config(model))


def listed_with_reasons(obstacles: Mapping[str, str | None]) -> str:
    listed = [f"{name} ({why})" for name, why in obstacles.items() if why is not None]
    more = f"; and {len(listed) - _MOST_LISTED} more" if len(listed) > _MOST_LISTED else ""
    return "; ".join(listed[:_MOST_LISTED]) + more


def _example_or_stand_in(model: nn.Module, example: Any) -> Any:
    if example is None and (example := example_for_chain(model)) is None:
        raise UsageError(
            "Pruning channels or heads needs example=, an input for the model, to find the layers "
            'that read them. To prune each layer\'s output rows alone, use pattern="rows".'
        )
    return example


def _writers(group: Group) -> set[str]:
    return {member.tensor for member in group.with_role("writer")}


def _obstacle(group: Group, method: Method) -> str | None:
    """Say why a group cannot be pruned. One that a norm counts can, though it cannot shrink."""
    if group.kept is not None and group.kept.cause != "statistics":
        return str(group.kept)
    if group.size == 1 or (group.parts.shape[1] == 1 and not group.parts_can_go):
        return "there is none to spare"
    return next(filter(None, (part.group_obstacle(group) for part in method.schedulers)), None)


def _spared_by_default(
    model: nn.Module,
    graph: Graph,
    groups: Mapping[str, Group],
    spared: Collection[str],
) -> dict[str, str]:
    """Give the reasons for the groups that could be pruned, but are only if they are included."""
    reasons: dict[str, str] = {}
    is_transformer = any(group.kind == "head" for group in graph.groups.values())
    if is_transformer and _has_config(model):
        blocks = tuple(f"{block}." for block in block_names(model))
        reasons |= {
            name: "the model's config could not describe another width"
            for name, group in groups.items()
            if group.kept is None and not all(n.startswith(blocks) for n in _writers(group))
        }
    left = [group for name, group in groups.items() if name not in spared and name not in reasons]
    if any(group.kept is None for group in left):
        reasons |= {group.name: str(group.kept) for group in left if group.kept is not None}
    return reasons


def _has_config(model: nn.Module) -> bool:
    return any(hasattr(type(module), "save_pretrained") for module in model.modules())


def _included(
    groups: Mapping[str, Group],
    named: Mapping[str, set[str]],
    obstacles: Mapping[str, str | None],
) -> set[str]:
    """Name the groups that the globs mean.

    A block such as `*.mlp` also writes to the residual stream, and does not mean that. So a group
    with writers that no glob names counts only for a glob that finds nothing else.
    """
    everything, wanted = set().union(*named.values()), set()
    for glob, tensors in named.items():
        touched = [name for name, group in groups.items() if _writers(group) & tensors] or [
            name
            for name, group in groups.items()
            if any(member.tensor in tensors for member in group.with_role("scale", "shift"))
        ]
        if not (possible := [name for name in touched if obstacles[name] is None]):
            why = listed_with_reasons({name: obstacles[name] for name in touched})
            raise UsageError(
                f"Nothing that include={glob!r} names can lose units: "
                f"{why or 'it writes none of the kind that this pattern prunes'}."
            )
        removable = [name for name in possible if groups[name].kept is None] or possible
        wanted.update([n for n in removable if _writers(groups[n]) <= everything] or removable)
    return wanted


def _nothing_to_prune(pattern: Units, spared: Mapping[str, str]) -> str:
    kinds = " or ".join(f"{kind}s" for kind in pattern.kinds)
    if not spared:
        return f"No layer of this model was found to have {kinds}, so there is nothing to prune."
    return f"No {kinds} can be pruned: {listed_with_reasons(spared)}."


def _warn_of_surprises(wanted: Sequence[Group], chosen: Collection[str]) -> None:
    stuck = {
        group.name: str(group.kept)
        for group in wanted
        if group.kept is not None and group.kept.cause in ("unknown", "size", "idle")
    }
    if stuck:
        warn(
            f"These layers keep all their units: {listed_with_reasons(stuck)}. Exclude them to "
            "say so."
        )
    if counted := {g.name: str(g.kept) for g in wanted if g.name in chosen and g.kept is not None}:
        warn(
            "These layers' units are pruned, but shrink cannot remove them, so they raise the "
            f"sparsity and save no FLOPs or parameters: {listed_with_reasons(counted)}."
        )
