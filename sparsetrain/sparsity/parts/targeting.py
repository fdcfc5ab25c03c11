"""Which of a model's tensors a method masks. Under one pattern, all methods take the same."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from glob import escape
from typing import Any

from torch import Tensor, nn

from sparsetrain.errors import UsageError, refuse_in_new_runs, warn
from sparsetrain.sparsity.inspection.ends import (
    chosen_targets,
    layer_order,
    targets_to_prune,
    without_spared,
)
from sparsetrain.sparsity.layers.names import (
    Masks,
    Slot,
    aliases_of,
    checked_masks,
    find_slots,
    is_selected,
    named_tensors,
)
from sparsetrain.sparsity.layers.roles import running_slots
from sparsetrain.sparsity.layers.targets import (
    Globs,
    check_maskable,
    names_an_end,
    select_targets,
    warn_of_unknown_matrices,
)
from sparsetrain.sparsity.layers.weight_kinds import Layout
from sparsetrain.sparsity.parts.block_targets import WholeBlocks, find_blocks
from sparsetrain.sparsity.parts.budgets import ByHand
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.patterns import FanIn, Pattern, Rows, Units
from sparsetrain.sparsity.parts.row_followers import row_links
from sparsetrain.sparsity.parts.schedulers import Fixed
from sparsetrain.sparsity.parts.unit_groups import UnitGroups
from sparsetrain.sparsity.parts.unit_targets import find_unit_groups, listed_with_reasons
from sparsetrain.sparsity.structure.dropped_blocks import dropped_earlier
from sparsetrain.sparsity.structure.groups import Graph
from sparsetrain.sparsity.structure.removal import has_empty_slices
from sparsetrain.sparsity.structure.tracing import trace_groups


@dataclass(frozen=True)
class Targets:
    """The tensors that a method masks. They go by name, and so hold for any copy of the model."""

    names: list[str]
    layers: list[str]
    """All layers' weights, from the input layer to the output layer."""
    followers: dict[str, str]
    """Maps each bias or norm tensor to the weight or group with whose units it is pruned."""
    layouts: dict[str, Layout]
    """The layouts of the weights that schedulers must see otherwise than they are stored."""
    conv_and_linear: list[str]
    """What `names` would be if the default were every conv and linear weight, as it once was."""
    units: UnitGroups | None = None
    """The groups that `names` write and read, under the channel and head patterns."""
    blocks: dict[str, list[str]] = field(default_factory=dict)
    """The blocks that `names` make up, if the method drops whole blocks."""
    dropped: dict[str, list[str]] = field(default_factory=dict)
    """The blocks that were dropped before, if the method prunes units or blocks."""
    narrowed: Graph | None = None
    """The model's groups, if the method drops blocks and units were pruned before."""

    @property
    def disputed(self) -> list[str]:
        """The tensors for which a saved state says whether they are masked."""
        return sorted(set(self.names) ^ set(self.conv_and_linear))

    def follower_masks(self, masks: Mapping[str, Tensor], bounds: Mapping[str, Tensor]) -> Masks:
        """Make masks for the biases and norms, which keep an entry while its unit is kept.

        Groups of units need the masks of all their weights, and stay within the `bounds`.
        """
        if self.units is not None:
            return self.units.follower_masks(masks, bounds)
        return {
            follower: self.layouts.get(leader, Layout()).to_rows(masks[leader])[0].flatten(1).any(1)
            for follower, leader in self.followers.items()
            if leader in masks
        }


def find_targets(
    model: nn.Module, method: Method, include: Globs | None, exclude: Globs, example: Any
) -> Targets:
    slots = find_slots(model)
    by_hand = [g for b in method.budgets if isinstance(b, ByHand) for g in b.sparsities]
    # The rows and fan-in patterns treat the output layer apart.
    needs_ends = isinstance(method.pattern, Rows | FanIn) or names_an_end(include, exclude, by_hand)
    layers = layer_order(model, slots, example, certain=needs_ends)
    if isinstance(method.pattern, Units):
        dropped = dropped_earlier(model, method.bounds)
        units = find_unit_groups(model, method, include, exclude, example, layers, dropped)
        names = [name for name in slots if name in units.weights]
        for name in names:
            check_maskable(name, slots[name])
        return Targets(names, layers, dict(units.followers), {}, names, units, dropped=dropped)
    if isinstance(method.pattern, WholeBlocks):
        blocks = find_blocks(model, include, exclude, layers)
        names = [name for own in blocks.values() for name in own]
        for name in names:
            check_maskable(name, slots[name])
        dropped, graph = dropped_earlier(model, method.bounds), None
        if has_empty_slices(model, method.bounds):
            with suppress(UsageError):  # No pattern can have pruned the units of such a model.
                graph = trace_groups(model, example)
        return Targets(names, layers, {}, {}, names, None, blocks, dropped, graph)
    fixed = [scheduler for scheduler in method.schedulers if isinstance(scheduler, Fixed)]
    if method.is_dense:
        if include is not None or exclude:  # A glob that matches nothing is still a mistake.
            select_targets(model, slots, include, exclude, layers)
        names = []
    elif fixed:
        tensors, aliases = named_tensors(model), aliases_of(slots)
        given = {name for part in fixed for name in checked_masks(part.masks, tensors, aliases)}
        names = _given(model, [name for name in slots if name in given], include, exclude, layers)
    else:
        selected = select_targets(model, slots, include, exclude, layers)
        if include is None:
            selected = without_spared(selected, model, example)
        names = _taking_pattern(method.pattern, {n: slots[n] for n in selected}, include, layers)
        names = _within_reach(model, method, {name: slots[name] for name in names}, example)
        check_ends_are_pruned("The budget", by_hand, names, layers)
    for name in names:
        check_maskable(name, slots[name])
    conv_and_linear = names
    if names and include is None and not fixed:
        warn_of_unknown_matrices(model, slots, exclude)
    # A glob once selected the layers that PEFT has set aside, too.
    if names and not fixed and (include is None or len(running_slots(model, slots)) < len(slots)):
        with suppress(UsageError):  # There may be none.
            chosen = chosen_targets(model, include, exclude, example, all_matrices=False)
            conv_and_linear = fitting_pattern(model, chosen, method.pattern, example, False)
    is_by_rows = isinstance(method.pattern, Rows)
    followers = row_links(model, names, example).followers if is_by_rows else {}
    layouts = _layouts(method, {name: slots[name] for name in names})
    return Targets(names, layers, followers, layouts, conv_and_linear)


def fitting_pattern(
    model: nn.Module, names: Sequence[str], pattern: Pattern, example: Any, all_matrices: bool
) -> list[str]:
    """Name those of the tensors that can take the pattern, with no word about the others."""
    slots = find_slots(model)
    layers = layer_order(model, slots, example, isinstance(pattern, Rows), all_matrices)
    return [name for name in names if not pattern.obstacle(slots[name], name in layers[-1:])]


def include_to_resume(
    model: nn.Module, method: Method, exclude: Globs, example: Any, saved: Collection[str]
) -> Globs | None:
    """What to include to go on with a run whose `saved` masks are not those of the default."""
    if not saved or method.is_dense or any(isinstance(part, Fixed) for part in method.schedulers):
        return None
    if isinstance(method.pattern, Units | WholeBlocks):  # Its default has never been another.
        return None
    usual: list[list[str]] = []
    for choose, all_matrices in ((targets_to_prune, True), (chosen_targets, False)):
        with suppress(UsageError):  # `find_targets` reports it.
            names = choose(model, None, exclude, example, all_matrices)
            usual.append(fitting_pattern(model, names, method.pattern, example, all_matrices))
    if len(usual) < 2:
        return None
    now, before = map(set, usual)
    # A starting mask is saved too, on a tensor that the method does not prune.
    resumed = (now & before) | (now & set(saved)) | (before & set(saved) - set(method.bounds))
    return None if resumed == now else [escape(name) for name in sorted(resumed)]


def check_ends_are_pruned(
    setting: str, globs: Collection[str], names: Iterable[str], layers: Sequence[str]
) -> None:
    """Refuse `first` or `last` for a dense layer, whose neighbour would be taken for it."""
    for end, layer in (("first", layers[:1]), ("last", layers[-1:])):
        if end in globs and not any(name in layer or is_selected(name, end) for name in names):
            refuse_in_new_runs(
                f"{setting} names the {end} layer, but that layer is not pruned. Include it, or "
                "give the layer that you mean by its name."
            )


def _taking_pattern(
    pattern: Pattern, selected: Mapping[str, Slot], include: Globs | None, layers: list[str]
) -> list[str]:
    """Name the tensors that can take the pattern. The others stay dense, whatever the method."""
    obstacles = {n: pattern.obstacle(slot, n in layers[-1:]) for n, slot in selected.items()}
    names = [name for name, obstacle in obstacles.items() if obstacle is None]
    if not names:
        raise UsageError(f"No tensor can take this pattern: {listed_with_reasons(obstacles)}.")
    for glob in [include] if isinstance(include, str) else include or ():
        own = {name: obstacles[name] for name in selected if is_selected(name, glob)}
        if own and all(own.values()):
            refuse_in_new_runs(
                f"Nothing that include={glob!r} names can take this pattern: "
                f"{listed_with_reasons(own)}."
            )
    if reasons := listed_with_reasons(obstacles):
        warn(f"These cannot take the pattern and stay dense: {reasons}. Exclude them to say so.")
    return names


def _within_reach(
    model: nn.Module, method: Method, slots: Mapping[str, Slot], example: Any
) -> list[str]:
    """Refuse tensors that this method alone would leave dense, since it would not compare."""
    weights = {name: slot.parameter for name, slot in slots.items()}
    obstacles: dict[str, str] = {}
    for scheduler in method.schedulers:
        found = scheduler.obstacles(Network(model, weights, {}, example=example))
        obstacles |= {name: why for name, why in found.items() if why is not None}
    if len(obstacles) == len(weights):
        raise UsageError(f"No tensor can take this method: {listed_with_reasons(obstacles)}.")
    if obstacles:
        refuse_in_new_runs(
            f"This method cannot prune {listed_with_reasons(obstacles)}. Exclude them, and do "
            "so too for the methods that you compare it with."
        )
    return [name for name in weights if name not in obstacles]


def _given(
    model: nn.Module, names: list[str], include: Globs | None, exclude: Globs, layers: list[str]
) -> list[str]:
    """Of the tensors that have a given mask, name those that `include` and `exclude` select."""
    if not names or (include is None and not exclude):
        return names
    globs = names if include is None else include
    allowed = select_targets(model, find_slots(model), globs, exclude, layers)
    if not set(names) & set(allowed):
        raise UsageError("include= selects none of the tensors that the given masks name.")
    return [name for name in names if name in allowed]


def _layouts(method: Method, slots: Mapping[str, Slot]) -> dict[str, Layout]:
    """Under the unstructured pattern a transposed matrix is not turned. No mask depends on it."""
    layouts = {name: slot.kind.layout for name, slot in slots.items()}
    if method.pattern == Pattern():
        layouts = {name: Layout(is_stacked=layout.is_stacked) for name, layout in layouts.items()}
    return {name: layout for name, layout in layouts.items() if layout != Layout()}
