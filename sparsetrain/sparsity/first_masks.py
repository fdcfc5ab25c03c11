"""Working out a method's first masks. Nothing here changes the model, so errors cost nothing."""

import copy
import warnings
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError
from sparsetrain.seeds import seeded_generator
from sparsetrain.sparsity.layers.names import (
    TRANSPOSED_CONVS,
    Masks,
    Slot,
    aliases_of,
    checked_masks,
    find_slots,
    named_tensors,
    unwrap,
)
from sparsetrain.sparsity.layers.targets import Globs, check_maskable, select_targets
from sparsetrain.sparsity.masking.channels import channel_followers
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.network import Loss, Network
from sparsetrain.sparsity.parts.patterns import Channel
from sparsetrain.sparsity.parts.schedulers import Fixed, PruningScheduler


@dataclass(frozen=True)
class Setup:
    """Everything that a Sparsifier installs."""

    network: Network
    """With the first masks, and with parametrizations that are not yet on the model."""
    schedulers: list[PruningScheduler]
    slots: dict[str, Slot]
    followers: dict[str, str]
    """Tensors that are pruned with another's channels, each with that one's name."""
    redrawn: dict[str, Tensor]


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
) -> Setup:
    model = unwrap(model)
    slots = find_slots(model)
    schedulers = [copy.copy(scheduler) for scheduler in method.schedulers]
    given: Masks = {}
    for fixed in (each for each in schedulers if isinstance(each, Fixed)):
        fixed.masks = checked_masks(fixed.masks, named_tensors(model), aliases_of(slots))
        given |= fixed.masks
    if method.is_dense:
        if include is not None or exclude:
            select_targets(model, slots, include, exclude)
        names = []
    elif any(isinstance(each, Fixed) for each in schedulers):
        names = _given_targets(model, slots, given, include, exclude)
    else:
        names = pattern_targets(model, method, include, exclude)
    followers = followers_of(model, method, names, example)
    for name in (*names, *followers):
        check_maskable(name, slots[name])

    weights = {name: slots[name].parameter.detach() for name in names}
    parametrizations: dict[str, Mask] = {
        name: method.rule.parametrization(weight, seeded_generator(seed, "scores", name))
        for name, weight in weights.items()
    }
    network = Network(
        model,
        weights,
        {name: each.mask for name, each in parametrizations.items()},
        seed=seed,
        timeline=timeline,
        parametrizations=parametrizations,
        loss=loss,
        example=example,
        output_layer=_output_layer(slots),
    )
    for scheduler in schedulers:
        scheduler.prepare(network)
    for scheduler in schedulers:
        if (amount := scheduler.plan(0)) is not None:
            masks = scheduler.update(network, amount)
            masks = {name: mask for name, mask in masks.items() if name not in given.keys() - names}
            network = replace(network, masks={**network.masks, **checked_masks(masks, weights, {})})
    redrawn = {name: _redrawn(name, slots[name], method, network) for name in names if method.init}
    return Setup(
        network, schedulers, {n: slots[n] for n in (*names, *followers)}, followers, redrawn
    )


def pattern_targets(
    model: nn.Module, method: Method, include: Globs | None, exclude: Globs
) -> list[str]:
    """The selected tensors that can take the method's pattern. It warns of the others."""
    slots = find_slots(model)
    output = _output_layer(slots)
    obstacles = {
        name: method.pattern.obstacle(slots[name], name == output)
        for name in select_targets(model, slots, include, exclude)
    }
    names = [name for name, obstacle in obstacles.items() if obstacle is None]
    reasons = "; ".join(f"{name} ({why})" for name, why in obstacles.items() if why is not None)
    if not names:
        raise UsageError(f"No tensor can take this pattern: {reasons}.")
    if reasons:
        warnings.warn(
            f"These cannot take the pattern and stay dense: {reasons}. Exclude them to say so.",
            stacklevel=2,
        )
    return names


def followers_of(
    model: nn.Module, method: Method, names: list[str], example: Any
) -> dict[str, str]:
    return channel_followers(model, names, example) if isinstance(method.pattern, Channel) else {}


def follower_masks(masks: Masks, followers: dict[str, str]) -> Masks:
    """Masks that keep a follower's entry while its channel keeps any weight."""
    return {
        follower: masks[leader].flatten(1).any(1)
        for follower, leader in followers.items()
        if leader in masks
    }


def _given_targets(
    model: nn.Module, slots: dict[str, Slot], given: Masks, include: Globs | None, exclude: Globs
) -> list[str]:
    names = [name for name in slots if name in given]
    if not names or (include is None and not exclude):
        return names
    allowed = select_targets(model, slots, names if include is None else include, exclude)
    if not set(names) & set(allowed):
        raise UsageError("include= selects none of the tensors that the given masks name.")
    return [name for name in names if name in allowed]


def _output_layer(slots: dict[str, Slot]) -> str | None:
    return next((name for name in reversed(slots) if slots[name].is_layer_weight), None)


def _redrawn(name: str, slot: Slot, method: Method, network: Network) -> Tensor:
    assert method.init is not None
    mask = network.masks[name]
    if mask.dim() < 2 or isinstance(slot.owners[0][0], TRANSPOSED_CONVS):
        raise UsageError(f"init= needs one row for each output, which {name!r} does not have.")
    return method.init(mask.flatten(1).cpu(), network.generator("init", name)).view(mask.shape)
