"""What the budgets mean for groups of units. The functions take the view of `unit_view`."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.names import aliases_of, find_slots, matching
from sparsetrain.sparsity.parts import unit_flops
from sparsetrain.sparsity.parts.bounds import NothingToPruneError
from sparsetrain.sparsity.parts.budgets import (
    NAMED,
    Budget,
    ByHand,
    ErdosRenyi,
    FittedBudget,
    Global,
    Quotas,
    Uniform,
    kept_count,
    quotas_of,
)
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.selection import apportion
from sparsetrain.sparsity.parts.unit_selection import select_units


def quotas_in(view: Network, budget: Budget, sparsity: float) -> Quotas:
    """Ask a budget for its counts: of units in a view by units, and of weights in any other."""
    if not view.is_by_units or (isinstance(budget, FittedBudget) and budget.takes_units):
        return quotas_of(budget, view, sparsity)
    assert view.units is not None
    if budget == NAMED.get("flops"):
        return {(n,): count for n, count in unit_flops.counts_for_flops(view, sparsity).items()}
    if isinstance(budget, Uniform):
        return budget.quotas(view.sizes, sparsity)
    if isinstance(budget, Global):
        # A head is worth many channels, so each kind is ranked by itself and loses the share.
        kinds: dict[str, dict[str, torch.Size]] = {}
        for name, size in view.sizes.items():
            kinds.setdefault(view.units.groups[name].kind, {})[name] = size
        return {n: c for own in kinds.values() for n, c in budget.quotas(own, sparsity).items()}
    if isinstance(budget, ByHand):
        given: Quotas = {
            (name,): kept_count(view.sizes[name].numel(), own)
            for glob, own in budget.sparsities.items()
            for name in _groups_named(glob, view)
        }
        rest = [name for name in view.masks if (name,) not in given]
        return given | (quotas_in(view.only(rest), budget.rest, sparsity) if rest else {})
    return _as_dense_as_writers(view, budget, sparsity)


def fitted_sparsity_after(view: Network, budget: FittedBudget, rate: float) -> float:
    """As the budget's `sparsity_after`, in a view of either kind."""
    if view.is_by_units and budget == NAMED.get("flops"):
        return unit_flops.flops_sparsity_after(view, rate)
    return budget.sparsity_after(view, rate)


def choose_units(
    view: Network, scores: Mapping[str, Tensor], budget: Budget, sparsity: float
) -> dict[str, Tensor]:
    """Say which units each group keeps, given a vector of scores on the CPU for each group."""
    assert view.units is not None
    chosen: dict[str, Tensor] = {}
    for names, count in quotas_in(view, budget, sparsity).items():
        chosen |= select_units(view.units, {n: scores[n] for n in names}, view.masks, count)
    return chosen


def check_prunes_units(view: Network, quotas: Quotas, sparsity: float) -> None:
    """Refuse a sparsity that comes to no unit at all, once it is rounded to what can go."""
    assert view.units is not None
    for names, count in quotas.items():
        alike = {name: torch.zeros(view.sizes[name]) for name in names}
        chosen = select_units(view.units, alike, view.masks, count)
        if not sparsity or any(not chosen[name].equal(view.masks[name]) for name in names):
            return
    multiple = f", in multiples of {view.units.multiple}" if view.units.multiple > 1 else ""
    raise NothingToPruneError(
        f"At sparsity={sparsity:g} no group would lose a unit: the widest has "
        f"{max(int(kept.sum()) for kept in view.masks.values())}{multiple}. Raise the sparsity."
    )


def groups_written_by(tensors: Sequence[str], view: Network) -> list[str]:
    assert view.units is not None
    groups = view.units.groups
    return [
        n for n in view.masks if any(m.tensor in tensors for m in groups[n].with_role("writer"))
    ]


def _groups_named(glob: str, view: Network) -> list[str]:
    aliases = aliases_of(find_slots(view.model))
    ends = [name for name in (view.input_layer, view.output_layer) if name is not None]
    tensors = [aliases[name] for name in matching(glob, aliases, ends)]
    if not (names := groups_written_by(tensors, view)):
        raise UsageError(f"The budget names {glob!r}, but that writes no units that are pruned.")
    return names


def _as_dense_as_writers(view: Network, budget: Budget, sparsity: float) -> Quotas:
    """Give each group the density that a budget of weights gives the layers that write it."""
    assert view.units is not None
    assert view.as_stored is not None
    writers = {
        name: list(dict.fromkeys(m.tensor for m in view.units.groups[name].with_role("writer")))
        for name in view.masks
    }
    stored = view.as_stored.only([tensor for own in writers.values() for tensor in own])
    sizes = {name: size.numel() for name, size in stored.sizes.items()}
    kept = {name: float(size) for name, size in sizes.items()}
    pools: dict[str, tuple[str, ...]] = {}
    for names, count in quotas_of(budget, stored, sparsity).items():
        kept |= {name: count * sizes[name] / sum(sizes[n] for n in names) for name in names}
        pools |= dict.fromkeys(names, names) if len(names) > 1 else {}
    widths = {name: size.numel() for name, size in view.sizes.items()}
    counts = {
        name: widths[name] * sum(kept[n] for n in own) / sum(sizes[n] for n in own)
        for name, own in writers.items()
    }
    # Our own budgets give proportions, and `sparsity` the total. The user's own gives the counts.
    if isinstance(budget, ErdosRenyi | FittedBudget):
        counts = _scaled_to(counts, widths, kept_count(sum(widths.values()), sparsity))
    rounded = apportion(list(counts.values()), round(sum(counts.values())))
    together: dict[object, dict[str, int]] = {}
    for (name, own), count in zip(writers.items(), rounded, strict=True):
        together.setdefault(pools.get(own[0], name), {})[name] = count
    return {tuple(pool): sum(pool.values()) for pool in together.values()}


def _scaled_to(counts: dict[str, float], most: dict[str, int], total: int) -> dict[str, float]:
    """Multiply the counts by one factor so that they sum to `total`, with none above its `most`."""
    factor = total / (sum(counts.values()) or 1)
    if not (full := {n: float(most[n]) for n, c in counts.items() if factor * c > most[n]}):
        return {name: factor * count for name, count in counts.items()}
    rest = {name: count for name, count in counts.items() if name not in full}
    return counts | full | _scaled_to(rest, most, total - round(sum(full.values())))
