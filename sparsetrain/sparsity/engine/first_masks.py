"""Working out a method's first masks. Errors here leave the model as it was."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from sparsetrain.base.seeds import seeded_generator
from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.calibration.passes import Calibration
from sparsetrain.sparsity.inspection.ends import layer_order
from sparsetrain.sparsity.layers.names import (
    Masks,
    Slot,
    aliases_of,
    checked_masks,
    find_slots,
    named_tensors,
    unwrap,
)
from sparsetrain.sparsity.layers.sharding import check_parallelism, count_kept, placed_like, reshard
from sparsetrain.sparsity.layers.targets import (
    Globs,
    check_maskable,
    names_an_end,
    select_targets,
    warn_of_dense_matrices,
)
from sparsetrain.sparsity.layers.weight_kinds import Layout
from sparsetrain.sparsity.masking.channels import channel_followers
from sparsetrain.sparsity.masking.mask import LatentMask, Mask
from sparsetrain.sparsity.parts.bounds import check_suits_pattern
from sparsetrain.sparsity.parts.budgets import ByHand
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.network import Loss, Network, gathering
from sparsetrain.sparsity.parts.patterns import Channel, FanIn, Pattern
from sparsetrain.sparsity.parts.running import new_masks, view_for
from sparsetrain.sparsity.parts.schedulers import Fixed, PruningScheduler


@dataclass(frozen=True)
class Setup:
    """Everything that a Sparsifier installs."""

    network: Network
    """The view for schedulers. Its parametrizations are not yet installed on the model."""
    masks: Masks
    """The first masks, sharded where their weights are."""
    schedulers: list[PruningScheduler]
    slots: dict[str, Slot]
    followers: dict[str, str]
    """Maps each bias or norm tensor to the weight with whose channels it is pruned."""
    redrawn: dict[str, Tensor]
    """New starting values for the tensors that the method initialises itself."""
    step_factors: dict[str, float]
    """What each weight's optimizer steps are multiplied by, under SuPar."""


def set_up(
    model: nn.Module,
    method: Method,
    *,
    timeline: Timeline,
    include: Globs | None,
    exclude: Globs,
    seed: int,
    loss: Loss | None,
    example: Any,
    calibration: Calibration | None = None,
    training_examples: int | None = None,
) -> Setup:
    """Choose the tensors to mask, prepare the schedulers, and run those due before step 1.

    It installs nothing. `MaskEngine` does that with the result, once every check has passed.
    """
    check_parallelism(model)
    model = unwrap(model)
    is_sharding = reshard(model)
    if is_sharding:
        check_works_on_shards(method)
    if calibration is not None and not method.needs_calibration:
        raise UsageError(
            "calibration= does nothing here. It is for wanda, sparsegpt and the owl budget."
        )
    slots = find_slots(model)
    certain = names_an_end(include, exclude) or _asks_for_the_ends(method)
    layers = layer_order(model, slots, example, certain)
    schedulers = [copy.copy(scheduler) for scheduler in method.schedulers]
    given: Masks = {}
    for fixed in (each for each in schedulers if isinstance(each, Fixed)):
        fixed.masks = checked_masks(fixed.masks, named_tensors(model), aliases_of(slots))
        given |= fixed.masks
    if method.is_dense:
        if include is not None or exclude:
            select_targets(model, slots, include, exclude, layers)
        names = []
    elif any(isinstance(each, Fixed) for each in schedulers):
        names = _given_targets(model, slots, given, include, exclude, layers)
    else:
        names = pattern_targets(model, method, include, exclude, layers, example)
    for name in names:
        check_maskable(name, slots[name])
    followers = followers_of(model, method, names, example)
    # A starting mask limits what the method may keep. On a tensor that it does not prune, the
    # mask is simply held.
    bounds = checked_masks(method.bounds, named_tensors(model), aliases_of(slots))
    allowed = {name: bounds.pop(name) for name in names if name in bounds}
    held = {name: mask for name, mask in bounds.items() if name not in followers}
    for name in (*followers, *held):
        check_maskable(name, slots[name])
    if names and include is None and not given:
        warn_of_dense_matrices(slots, names, exclude)

    weights = {name: slots[name].parameter.detach() for name in names}
    parametrizations: dict[str, Mask] = {
        name: method.rule.parametrization(weight, seeded_generator(seed, "scores", name))
        for name, weight in weights.items()
    }
    masks = {name: each.mask for name, each in parametrizations.items()} | allowed
    keeps_initial = any(scheduler.uses_initial_weights for scheduler in schedulers)
    network = Network(
        model,
        gathering(weights),
        gathering(masks),
        seed=seed,
        timeline=timeline,
        parametrizations=parametrizations,
        loss=loss,
        example=example,
        input_layer=layers[0] if layers else None,
        output_layer=layers[-1] if layers else None,
        is_sharded=is_sharding,
        layouts=layouts_of(method, {name: slots[name] for name in names}),
        allowed=allowed,
        initial_weights={n: w.clone() for n, w in weights.items() if keeps_initial},
        followers=followers,
        calibration=calibration,
        training_examples=training_examples,
    )
    check_suits_pattern(allowed, method.pattern, network.layouts)
    for scheduler in schedulers:
        scheduler.prepare(view_for(scheduler, network))
    for scheduler in schedulers:
        if (amount := scheduler.plan(0)) is not None:
            masks = dict(masks)
            for batch in new_masks(scheduler, network, amount):
                wanted = {n: mask for n, mask in batch.items() if n in weights or n not in given}
                for name, mask in checked_masks(wanted, weights, {}).items():
                    masks[name] = placed_like(mask, weights[name])
            network = replace(network, masks=gathering(masks))
    warn_of_empty_layers([name for name, m in masks.items() if m.numel() and not count_kept(m)])
    redrawn: dict[str, Tensor] = {}
    densities: dict[str, float] = {}
    if method.init:
        redrawn = {name: _redrawn(name, slots[name], method, network) for name in names}
    if method.supar:
        densities = {name: max(count_kept(mask), 1) / mask.numel() for name, mask in masks.items()}
        redrawn |= {name: weights[name] / density**0.5 for name, density in densities.items()}
    for scheduler in schedulers:
        redrawn |= scheduler.initial_values()
    # Zero what the starting masks prune. A method that keeps pruned values, or that derives its
    # masks from the weights, would otherwise see the old values.
    redrawn |= {name: redrawn.get(name, weights[name]) * mask for name, mask in allowed.items()}
    for name, latent in parametrizations.items():
        if isinstance(latent, LatentMask):
            latent.start(redrawn.get(name, weights[name]), masks[name], slots[name].kind.layout)
    kept_slots = {name: slots[name] for name in (*names, *followers, *held)}
    return Setup(
        network,
        masks | held,
        schedulers,
        kept_slots,
        followers,
        redrawn,
        {n: 1 / d for n, d in densities.items()},
    )


def check_works_on_shards(method: Method) -> None:
    if not method.works_on_shards:
        raise UsageError(
            "This method needs all the weights on one rank, so it cannot run under FSDP2. Those "
            "that can are fixed, magnitude, lamp, random, gmp, acdc, static, set, rigl and granet, "
            "with their usual scores, and without init= or the channel pattern."
        )


def warn_of_empty_layers(names: list[str]) -> None:
    if names:
        warnings.warn(
            f"No weight is left in {', '.join(names[:5])}{', …' if len(names) > 5 else ''}. Lower "
            "the sparsity, use a budget for each layer, or exclude them.",
            stacklevel=2,
        )


def pattern_targets(
    model: nn.Module,
    method: Method,
    include: Globs | None,
    exclude: Globs,
    layers: list[str],
    example: Any = None,
) -> list[str]:
    """Name the selected tensors that can take the method's pattern, and warn of the others."""
    slots = find_slots(model)
    selected = select_targets(model, slots, include, exclude, layers)
    if include is None and any(each.spares_language_head for each in method.schedulers):
        selected = [name for name in selected if name != _language_head(slots, layers)]
    obstacles = {n: method.pattern.obstacle(slots[n], n in layers[-1:]) for n in selected}
    for scheduler in method.schedulers:
        left = {n: slots[n].parameter for n, obstacle in obstacles.items() if obstacle is None}
        obstacles |= scheduler.obstacles(Network(model, left, {}, example=example))
    names = [name for name, obstacle in obstacles.items() if obstacle is None]
    reasons = "; ".join(f"{name} ({why})" for name, why in obstacles.items() if why is not None)
    if not names:
        raise UsageError(f"No tensor can take this pattern or method: {reasons}.")
    if reasons:
        warnings.warn(
            f"These cannot take the pattern and stay dense: {reasons}. Exclude them to say so.",
            stacklevel=2,
        )
    return names


def _language_head(slots: Mapping[str, Slot], layers: list[str]) -> str | None:
    """Name the output layer if it has an output for each row of the largest embedding."""
    vocabulary = max(
        (len(slot.parameter) for slot in slots.values() if slot.is_embedding), default=0
    )
    return next((name for name in layers[-1:] if len(slots[name].parameter) == vocabulary), None)


def followers_of(
    model: nn.Module, method: Method, names: list[str], example: Any
) -> dict[str, str]:
    return channel_followers(model, names, example) if isinstance(method.pattern, Channel) else {}


def follower_masks(
    masks: Masks, followers: dict[str, str], layouts: Mapping[str, Layout] | None = None
) -> Masks:
    """Make masks for biases and norms that keep an entry while its channel keeps any weight."""
    return {
        follower: (layouts or {}).get(leader, Layout()).to_rows(masks[leader])[0].flatten(1).any(1)
        for follower, leader in followers.items()
        if leader in masks
    }


def _asks_for_the_ends(method: Method) -> bool:
    """Whether the method must know for certain which layers are first and last.

    The channel and fan-in patterns treat the output layer apart, and a budget by hand may name
    either end.
    """
    budgets = [getattr(scheduler, "budget", None) for scheduler in method.schedulers]
    by_hand = [list(budget.sparsities) for budget in budgets if isinstance(budget, ByHand)]
    return isinstance(method.pattern, Channel | FanIn) or names_an_end(*by_hand)


def layouts_of(method: Method, slots: Mapping[str, Slot]) -> dict[str, Layout]:
    """Find the weights that schedulers must see in another layout than the stored one.

    Under the unstructured pattern a transposed matrix is not turned, since no mask depends on that.
    """
    layouts = {name: slot.kind.layout for name, slot in slots.items()}
    if method.pattern == Pattern():
        layouts = {name: Layout(is_stacked=each.is_stacked) for name, each in layouts.items()}
    return {name: layout for name, layout in layouts.items() if layout != Layout()}


def _given_targets(
    model: nn.Module,
    slots: dict[str, Slot],
    given: Masks,
    include: Globs | None,
    exclude: Globs,
    layers: list[str],
) -> list[str]:
    """Name the tensors that have a given mask, as far as `include` and `exclude` select them."""
    names = [name for name in slots if name in given]
    if not names or (include is None and not exclude):
        return names
    allowed = select_targets(model, slots, names if include is None else include, exclude, layers)
    if not set(names) & set(allowed):
        raise UsageError("include= selects none of the tensors that the given masks name.")
    return [name for name in names if name in allowed]


def _redrawn(name: str, slot: Slot, method: Method, network: Network) -> Tensor:
    """Draw new values for one weight with the method's initialiser, in its stored layout."""
    assert method.init is not None
    if slot.parameter.dim() < 2 or slot.kind.rowless is not None:
        raise UsageError(f"init= needs one row for each output, which {name!r} does not have.")
    layout, generator = slot.kind.layout, network.generator("init", name)
    rows = layout.to_rows(network.masks[name].cpu())
    return layout.from_rows([method.init(r.flatten(1), generator).reshape(r.shape) for r in rows])
