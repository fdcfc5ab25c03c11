"""Controls: functions from a ticket's weights and masks to those of a sibling stage."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from sparsetrain.base.seeds import seeded_generator
from sparsetrain.errors import UsageError
from sparsetrain.experiments.workbench import Workbench
from sparsetrain.sparsity.layers.names import Masks, find_slots
from sparsetrain.sparsity.layers.weight_kinds import Layout
from sparsetrain.sparsity.parts import rows
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.patterns import Pattern
from sparsetrain.sparsity.parts.unit_groups import UnitGroups
from sparsetrain.sparsity.parts.unit_selection import random_units


@dataclass(frozen=True)
class Ticket:
    weights: Mapping[str, Tensor]
    """These are not masked, so that a control with other masks finds values everywhere."""
    masks: Masks
    pattern: Pattern
    round: int
    allowed: Masks
    """The masks that the lottery started under, outside which no weight has a value."""
    layouts: Mapping[str, Layout]
    units: UnitGroups | None = None


def reinit(ticket: Ticket, bench: Workbench) -> Ticket:
    """The same masks on a new draw of the dense initial weights."""
    return replace(ticket, weights=bench.drawn_model("reinit", ticket.round).state_dict())


def check_draws_anew(bench: Workbench) -> None:
    """Refuse `reinit` for a model whose target loads its weights, or seeds the generator itself."""
    first, second = (find_slots(bench.drawn_model("check", draw)) for draw in range(2))
    for name, slot in first.items():
        weight = slot.parameter
        # Weights that are all zeros, or zeros and ones, are an initialisation with nothing to draw.
        if (
            slot.is_layer_weight
            and torch.equal(weight, second[name].parameter)
            and len(weight.unique()) > 2
        ):
            raise UsageError(
                f"The reinit control needs a new draw, but model._target_ gives {name!r} the "
                "same values each time: it loads pretrained weights, or fixes the seed. Build "
                "the model untrained and give its weights in model.weights=, or choose "
                "lottery.controls=[shuffle]."
            )


def shuffle(ticket: Ticket, bench: Workbench) -> Ticket:
    """The same weights and the same count in each layer, at random places."""
    if ticket.units is not None:
        generator = seeded_generator(bench.seed, "shuffle", ticket.round)
        shuffled = random_units(
            ticket.units, ticket.masks, ticket.allowed, generator, across_groups=False
        )
        return replace(ticket, masks=shuffled)
    masks: Masks = {}
    for name, mask in ticket.masks.items():
        generator = seeded_generator(bench.seed, "shuffle", ticket.round, name)
        masks |= _at_random({name: mask}, ticket, generator)
    return replace(ticket, masks=masks)


def random(ticket: Ticket, bench: Workbench) -> Ticket:
    """The same weights and the same count over all layers together, at random places."""
    generator = seeded_generator(bench.seed, "random", ticket.round)
    return replace(ticket, masks=_at_random(ticket.masks, ticket, generator))


def signed_constant(ticket: Ticket, bench: Workbench) -> Ticket:
    """The same masks and signs, with each layer's standard deviation for every magnitude."""
    constants = {
        name: weight.sign() * weight.std(correction=0)
        for name, weight in ticket.weights.items()
        if name in ticket.masks
    }
    return replace(ticket, weights={**ticket.weights, **constants})


ControlName = Literal["reinit", "shuffle", "random", "signed_constant"]
CONTROLS: dict[ControlName, Callable[[Ticket, Workbench], Ticket]] = {
    "reinit": reinit,
    "shuffle": shuffle,
    "random": random,
    "signed_constant": signed_constant,
}
LINE_NAMES = {
    "reinit": "reinitialised",
    "shuffle": "shuffled within layers",
    "random": "random over all layers",
    "signed_constant": "signed constants",
}


def _at_random(masks: Masks, ticket: Ticket, generator: torch.Generator) -> Masks:
    if ticket.units is not None:
        return random_units(ticket.units, masks, ticket.allowed, generator, across_groups=True)
    pattern, scores = ticket.pattern, {}
    allowed = rows.split(ticket.allowed, ticket.layouts)
    for name, mask in rows.split(masks, ticket.layouts).items():
        # One draw for each unit, whatever its size.
        units = torch.rand(pattern.kept_units(mask).shape, generator=generator, dtype=torch.float64)
        scores[name] = pattern.from_units(units, mask.shape)
        if name in allowed:
            scores[name] = scores[name].where(allowed[name], -math.inf)
    chosen = pattern.select(scores, sum(int(mask.count_nonzero()) for mask in masks.values()))
    stored = Network(nn.Module(), masks, masks, layouts=ticket.layouts)
    return {name: mask for part in rows.joined([chosen], stored) for name, mask in part.items()}
