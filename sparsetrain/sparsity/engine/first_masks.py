"""Working out a method's first masks. Errors here leave the model as it was."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base import ranks
from sparsetrain.base.seeds import seeded_generator
from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError, warn
from sparsetrain.sparsity.calibration.batches import Calibration
from sparsetrain.sparsity.calibration.offloading import stored_or_stand_in
from sparsetrain.sparsity.engine.resuming import Resumed, remember_budgets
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
)
from sparsetrain.sparsity.masking.interop import ChoosesForAverage
from sparsetrain.sparsity.masking.latent_mask import LatentMask
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.masking.peft_layers import trained_products
from sparsetrain.sparsity.parts.block_targets import WholeBlocks
from sparsetrain.sparsity.parts.bounds import check_suits_pattern
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.network import Loss, Network, OnDemand, gathering, shapes_of
from sparsetrain.sparsity.parts.patterns import Units
from sparsetrain.sparsity.parts.running import new_masks, view_for
from sparsetrain.sparsity.parts.schedulers import Fixed, PruningScheduler
from sparsetrain.sparsity.parts.targeting import Targets, find_targets
from sparsetrain.sparsity.structure.dropped_blocks import emptied, listed_blocks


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
    """Maps each bias or norm tensor to the weight or group with whose units it is pruned."""
    targets: Targets
    redrawn: dict[str, Tensor] = field(default_factory=dict)
    """New starting values for the tensors that the method initialises itself."""
    step_factors: dict[str, float] = field(default_factory=dict)
    """What each weight's optimizer steps are multiplied by, under SuPar."""
    follower_bounds: Masks = field(default_factory=dict)
    """The starting masks of the followers that have one."""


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
    resumed: Resumed | None = None,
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
            "calibration= does nothing here. It is for wanda, ria, sparsegpt, flap, shortgpt and "
            "the owl budget."
        )
    traced = example
    is_structured = isinstance(method.pattern, Units | WholeBlocks)
    if example is None and calibration is not None and is_structured:
        traced = next((batch for batch in calibration.batches if not callable(batch)), None)
    targets = find_targets(model, method, include, exclude, traced)
    context = Network(
        model,
        {},
        {},
        seed=seed,
        step=0 if resumed is None else resumed.step,
        timeline=timeline,
        loss=loss,
        example=example,
        is_sharded=is_sharding,
        calibration=calibration,
        training_examples=training_examples,
    )
    setup = first_masks(context, method, targets, resumed)
    network, slots = setup.network, setup.slots
    weights = {name: slots[name].parameter.detach() for name in targets.names}
    masks = {name: setup.masks[name] for name in targets.names}
    if empty := [name for name, m in masks.items() if m.numel() and not count_kept(m)]:
        blocks = {} if is_sharding else listed_blocks(model)
        dropped = {name for block in emptied(blocks, setup.masks) for name in blocks[block]}
        warn_of_empty_layers([name for name in empty if name not in dropped])
    redrawn: dict[str, Tensor] = {}
    if resumed is None:
        if method.init:
            redrawn = {name: _redrawn(name, slots[name], method, network) for name in weights}
        if method.supar:
            redrawn |= {name: weights[name] / _density(mask) ** 0.5 for name, mask in masks.items()}
        for scheduler in setup.schedulers:
            redrawn |= scheduler.initial_values()
    # Zero what the starting masks prune. A method that keeps pruned values, or that derives its
    # masks from the weights, would otherwise see the old values.
    redrawn |= {n: redrawn.get(n, weights[n]) * mask for n, mask in network.allowed.items()}
    for name, latent in network.parametrizations.items():
        if isinstance(latent, LatentMask):
            latent.start(redrawn.get(name, weights[name]), masks[name], slots[name].kind.layout)
        if isinstance(latent, ChoosesForAverage):
            latent.allowed = network.allowed.get(name)
    if resumed is not None and resumed.masks is not None:
        masks = {name: resumed.masks.get(name, mask) for name, mask in masks.items()}
    return replace(setup, redrawn=redrawn, step_factors=step_factors(masks) if method.supar else {})


def step_factors(masks: Masks) -> dict[str, float]:
    return {name: 1 / _density(mask) for name, mask in masks.items()}


def _density(mask: Tensor) -> float:
    return max(count_kept(mask), 1) / mask.numel()


def first_masks(
    context: Network, method: Method, targets: Targets, resumed: Resumed | None = None
) -> Setup:
    """Work out the masks that `method` starts with, for `sparsify`, a scan or a lottery's round.

    `context` holds the model and all else that a score may read, but no weights or masks yet. Call
    this with gradients off. Nothing is scored for a run that is `resumed`.
    """
    model, names, written = context.model, targets.names, []
    for scheduler in method.schedulers:
        if targets.units is not None:
            units, own_tensors = scheduler.add_tensors(context, targets.units)
            targets = replace(targets, units=units)
            written += own_tensors
    slots = find_slots(model)
    tensors, aliases = named_tensors(model), aliases_of(slots)
    schedulers = [copy.copy(scheduler) for scheduler in method.schedulers]
    remember_budgets(schedulers, resumed)
    given: Masks = {}
    for fixed in (scheduler for scheduler in schedulers if isinstance(scheduler, Fixed)):
        fixed.masks = checked_masks(fixed.masks, tensors, aliases)
        given |= fixed.masks
    # A starting mask limits what the method may keep. On a tensor that it does not prune, the
    # mask is simply held.
    bounds = checked_masks(method.bounds, tensors, aliases)
    allowed = {name: bounds.pop(name) for name in names if name in bounds}
    if not method.stays_within_bounds:
        allowed = {}
    held = {name: torch.ones_like(tensors[name], dtype=torch.bool) for name in written} | bounds
    held = {name: mask for name, mask in held.items() if name not in targets.followers}
    slots = {name: slots[name] for name in (*names, *targets.followers, *held)}
    for name in (*targets.followers, *held):
        check_maskable(name, slots[name])

    may_be_offloaded = not method.bounds and all(part.reads_offloaded for part in schedulers)
    stored = {name: stored_or_stand_in(name, s, may_be_offloaded) for name, s in slots.items()}
    weights = {name: stored[name] for name in names}
    parametrizations: dict[str, Mask] = {
        name: method.rule.parametrization(weight, seeded_generator(context.seed, "scores", name))
        for name, weight in weights.items()
    }
    masks = {name: masking.mask for name, masking in parametrizations.items()} | allowed
    initial = context.initial_weights or weights
    kept_initial = names if method.uses_initial_weights else []
    network = replace(
        context,
        weights=_with_adapters(gathering(weights), model, slots),
        masks=gathering(masks),
        parametrizations=parametrizations,
        input_layer=targets.layers[0] if targets.layers else None,
        output_layer=targets.layers[-1] if targets.layers else None,
        layouts=targets.layouts,
        allowed=allowed,
        initial_weights={n: initial[n].to(weights[n], copy=True) for n in kept_initial},
        followers=targets.followers,
        units=targets.units,
    )
    check_suits_pattern(allowed, method.pattern, network.layouts)
    for scheduler in schedulers:
        scheduler.prepare(view_for(scheduler, network))
    # With several ranks, the masks that are installed are rank 0's. A resume may bring others too.
    is_final = ranks.world_size() == 1 and resumed is None
    for scheduler in schedulers:
        if resumed is not None and not isinstance(scheduler, Fixed):
            masks = {name: resumed.first_mask(weights[name], masks[name]) for name in masks}
        elif (amount := scheduler.plan(0)) is not None:
            masks = dict(masks)
            for batch in new_masks(scheduler, network, amount):
                wanted = {n: mask for n, mask in batch.items() if n in weights or n not in given}
                for name, mask in checked_masks(wanted, weights, {}).items():
                    masks[name] = placed_like(mask, weights[name])
                    # It is written in place, so that each mask is in memory only once.
                    own = parametrizations[name]
                    if type(own) is Mask and is_final and not own.is_sharded:
                        masks[name] = own.mask.copy_(masks[name])
            network = replace(network, masks=gathering(masks))
    bounds = {name: mask for name, mask in bounds.items() if name in targets.followers}
    return Setup(
        network, masks | held, schedulers, slots, targets.followers, targets, follower_bounds=bounds
    )


def _with_adapters(
    weights: Mapping[str, Tensor], model: nn.Module, slots: Mapping[str, Slot]
) -> Mapping[str, Tensor]:
    """The weights to score. One under a trained adapter counts with that adapter's product."""
    if not (products := trained_products(model)):
        return weights

    def merged(name: str) -> Tensor:
        weight, product = weights[name], products.get(slots[name].parameter)
        return weight if product is None else weight + product().to(weight.device)

    return OnDemand(shapes_of(weights), merged)


def check_works_on_shards(method: Method) -> None:
    if not method.works_on_shards:
        raise UsageError(
            "This method needs all the weights on one rank, so it cannot run under FSDP2. Those "
            "that can are fixed, magnitude, lamp, random, gmp, acdc, static, set, rigl and granet, "
            "with their usual scores, and without init= or the channel, head and rows patterns."
        )


def warn_of_empty_layers(names: list[str]) -> None:
    if names:
        warn(
            f"No weight is left in {', '.join(names[:5])}{', …' if len(names) > 5 else ''}. Lower "
            "the sparsity, use a budget for each layer, or exclude them."
        )


def _redrawn(name: str, slot: Slot, method: Method, network: Network) -> Tensor:
    """Draw new values for one weight with the method's initialiser, in its stored layout."""
    assert method.init is not None
    if slot.parameter.dim() < 2 or slot.kind.rowless is not None:
        raise UsageError(f"init= needs one row for each output, which {name!r} does not have.")
    layout, generator = slot.kind.layout, network.generator("init", name)
    rows = layout.to_rows(network.masks[name].cpu())
    return layout.from_rows([method.init(r.flatten(1), generator).reshape(r.shape) for r in rows])
