"""Seeing a network as groups of units, as schedulers and budgets do under `channel` and `head`.

In this view each group stands where a weight would, as a vector with an entry for each unit. So a
budget counts units, and a scheduler returns the units that each group keeps.

A scheduler with scores of its own, such as a calibrated one, sets `pattern` to a `Units` and
`sees_rows` to True. It finds the groups in `network.units`, the model's tensors in
`network.as_stored`, and returns `unit_budgets.choose_units(...)` from `update`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sparsetrain.sparsity.layers.names import Masks, named_tensors
from sparsetrain.sparsity.parts import scores
from sparsetrain.sparsity.parts.network import Network, OnDemand
from sparsetrain.sparsity.parts.scores import Score, Scores
from sparsetrain.sparsity.parts.unit_groups import to_host
from sparsetrain.sparsity.structure.groups import Group, Member


def by_units(network: Network) -> Network:
    """Make the view. A unit's "weight" is the root of the sum of the squares of its entries."""
    assert network.units is not None
    groups, kept = network.units.groups, network.units.kept(network.masks)
    allowed = {}
    if network.allowed:
        allowed = network.units.kept({**network.masks, **network.allowed})
    return replace(
        network,
        weights=OnDemand(
            {name: torch.Size([group.size]) for name, group in groups.items()},
            lambda name: _sums(scores.magnitude, network, [groups[name]])[name].sqrt(),
        ),
        masks=kept,
        allowed=allowed,
        gradients={},
        initial_weights={},
        kept_gradients={},
        as_stored=network,
    )


def joined(batches: Iterable[Mapping[str, Tensor]], network: Network) -> Iterator[Masks]:
    """Turn the units that groups keep into masks of the weights.

    They come all at once, since most weights write one group and read another.
    """
    assert network.units is not None
    kept = {name: flags for batch in batches for name, flags in batch.items()}
    yield network.units.weight_masks(kept, network.masks)


def unit_scores(score: Score, view: Network) -> Scores:
    """Sum a score over each unit's entries, and divide by its group's mean so that groups compare.

    The entries are those of the writers, the readers and the norms' scales. Biases do not count.
    """
    assert view.units is not None
    assert view.as_stored is not None
    if score is scores.random:  # Sums of draws would vary less in a group with more members.
        return {n: torch.rand(size, generator=view.generator(n)) for n, size in view.sizes.items()}
    stored, groups = view.as_stored, [view.units.groups[name] for name in view.masks]
    # A score that prunes in several rounds must see what the earlier rounds removed.
    if not scores.works_by_layer(score):
        narrowed = view.units.weight_masks(view.masks, stored.masks)
        stored = replace(stored, masks={**stored.masks, **narrowed})
    if score is scores.lamp:  # It ranks a group's units as it otherwise does a layer's weights.
        squares = _sums(scores.magnitude, stored, groups)
        return scores.lamp(replace(view, weights={n: own.sqrt() for n, own in squares.items()}))
    ranked = {}
    for name, sums in _sums(score, stored, groups).items():
        mean = sums[view.masks[name]].abs().mean()
        ranked[name] = sums / mean if mean > 0 else sums
    return ranked


def norm_scales(group: Group) -> list[Member]:
    return [member for member in group.with_role("scale") if member.in_norm]


def summed_by_unit(rows: Sequence[tuple[Group, Member, Tensor]]) -> Scores:
    """Add up, for each group's units, vectors with a value for each index of a member."""
    sums = {group.name: torch.zeros(group.size, dtype=torch.float64) for group, _, _ in rows}
    vectors = to_host([values for _, _, values in rows])
    for (group, member, _), values in zip(rows, vectors, strict=True):
        sums[group.name].index_add_(0, member.units, values[member.indices].double())
    return sums


def _sums(score: Score, stored: Network, groups: Sequence[Group]) -> Scores:
    # The engine keeps gradients and initial values only for weights.
    counts_scales = not (scores.needs_gradients(score) or scores.needs_initial_weights(score))
    members: dict[str, list[tuple[Group, Member]]] = {}
    for group in groups:
        scales = norm_scales(group) if counts_scales else []
        for member in (*group.with_role("writer", "reader"), *scales):
            members.setdefault(member.tensor, []).append((group, member))
    tensors = named_tensors(stored.model)
    added = {name: tensors[name].detach() for name in members if name not in stored.weights}
    unmasked = {name: torch.ones_like(own, dtype=torch.bool) for name, own in added.items()}
    network = replace(
        stored, weights={**stored.weights, **added}, masks={**stored.masks, **unmasked}
    )
    rows = []
    for names in [[n] for n in members] if scores.works_by_layer(score) else [list(members)]:
        for name, values in scores.evaluate(score, network.only(names)).items():
            # Magnitudes add up as squares, which makes a unit's score its squared length.
            values = values.square() if score is scores.magnitude else values
            rows += [(g, m, m.by_index(values).sum(1)) for g, m in members[name]]
    # A score of the user's may mix dtypes, and the sums travel to the host as one tensor.
    if len({values.dtype for _, _, values in rows}) > 1:
        rows = [(group, member, values.cpu().double()) for group, member, values in rows]
    return summed_by_unit(rows)
