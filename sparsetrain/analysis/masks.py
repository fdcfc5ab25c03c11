"""What masks say about a network. Masks are bool tensors by plain name, True where kept."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.inspection.connectivity import trace_paths
from sparsetrain.sparsity.inspection.layer_report import Report, build_report
from sparsetrain.sparsity.inspection.path_rules import UnknownPaths
from sparsetrain.sparsity.layers.names import aliases_of, checked_masks, find_slots, named_tensors

Masks = Mapping[str, Tensor]


class Overlap(NamedTuple):
    """How much two sets of masks agree.

    Attributes:
        observed: The entries that both keep, over those that either keeps.
        chance: The same for independent random masks with these counts in each tensor or, if
            they had a common start, with these counts inside and outside it.
    """

    observed: float
    chance: float


def effective_sparsity(model: nn.Module, masks: Masks, example: Any) -> float:
    """The share of conv and linear weights that are pruned, or cut off from input or output.

    Args:
        model: A network without recurrence, attention or embeddings. It is not changed.
        masks: Bool tensors by name, True where kept. A weight without one is dense.
        example: An input batch, on which the paths are traced.

    Raises:
        UsageError: With the reason, if the paths are unknown. A report has None there.

    Examples:
        >>> from sparsetrain import analysis
        >>> model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
        >>> masks = {"2.weight": torch.tensor([[True, False]])}  # The second unit leads nowhere.
        >>> analysis.effective_sparsity(model, masks, torch.ones(1, 2))
        0.5
    """
    return _traced(model, masks, example).effective_sparsity or 0.0


def dead_units(model: nn.Module, masks: Masks, example: Any) -> dict[str, int]:
    """Count each conv and linear layer's units or channels that lie on no path to the output.

    Args:
        model: A network without recurrence, attention or embeddings. It is not changed.
        masks: Bool tensors by name, True where kept. A weight without one is dense.
        example: An input batch, on which the paths are traced.

    Raises:
        UsageError: With the reason, if the paths are unknown. A report has None there.

    Examples:
        >>> from sparsetrain import analysis
        >>> model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
        >>> masks = {"2.weight": torch.tensor([[True, False]])}  # The second unit leads nowhere.
        >>> analysis.dead_units(model, masks, torch.ones(1, 2))
        {'0.weight': 1, '2.weight': 0}
    """
    layers = _traced(model, masks, example).layers
    return {layer.name: layer.dead_units for layer in layers if layer.dead_units is not None}


def collapsed_layers(masks: Masks) -> list[str]:
    """Name the tensors that have nothing left.

    Args:
        masks: Bool tensors by name, True where kept.

    Examples:
        >>> from sparsetrain import analysis
        >>> analysis.collapsed_layers({"a": torch.tensor([True]), "b": torch.tensor([False])})
        ['b']
    """
    return [name for name, mask in masks.items() if not mask.any()]


def mask_overlap(first: Masks, second: Masks, start: Masks | None = None) -> Overlap:
    """Measure the intersection over the union of two sets of masks, and what chance would give.

    Tensors that are dense in both say nothing, and are left out.

    Args:
        first: Bool tensors by name, True where kept.
        second: Masks with the same names and shapes.
        start: The masks that both began with, if any. Without it, what both have kept of those
            would pass for agreement.

    Examples:
        >>> from sparsetrain import analysis
        >>> first, second = torch.tensor([[1, 1, 1, 0], [0, 1, 1, 1]]).bool()
        >>> analysis.mask_overlap({"a": first}, {"a": second})
        Overlap(observed=0.5, chance=0.6)
        >>> analysis.mask_overlap({"a": first}, {"a": second}, start={"a": first})
        Overlap(observed=0.5, chance=0.5)
    """
    if start is None:
        return overlap_within(first, second, lambda name: None)
    _check_alike(first, start)
    return overlap_within(first, second, start.get)


def overlap_within(
    first: Masks, second: Masks, strata_of: Callable[[str], Tensor | None]
) -> Overlap:
    """The overlap, with chance for masks that are shuffled within each stratum of a tensor.

    `strata_of(name)` numbers the stratum of each entry, or is None if the tensor has only one.
    """
    _check_alike(first, second)
    both = by_chance = kept = 0.0
    for name, one in first.items():
        other = second[name].to(one.device)
        counts = int(one.count_nonzero()), int(other.count_nonzero())
        if min(counts) == one.numel():
            continue
        both += int((one & other).count_nonzero())
        kept += sum(counts)
        if (strata := strata_of(name)) is None:
            by_chance += counts[0] * counts[1] / one.numel()
            continue
        strata = strata.to(one.device, torch.uint8).flatten()
        sizes = strata.bincount()
        ours, theirs = (
            strata[mask.flatten().bool()].bincount(minlength=len(sizes)) for mask in (one, other)
        )
        by_chance += float((ours.cpu().double() * theirs.cpu() / sizes.cpu().clamp(min=1)).sum())
    if not kept:
        return Overlap(1.0, 1.0)
    return Overlap(both / (kept - both), by_chance / (kept - by_chance))


def ever_active(history: Iterable[Masks]) -> float:
    """The share of entries that at least one of a sequence of masks keeps.

    Args:
        history: The masks after each update, such as copies of `sparsifier.masks`.

    Examples:
        >>> from sparsetrain import analysis
        >>> history = [{"a": mask} for mask in torch.eye(4).bool()[:3]]
        >>> analysis.ever_active(history)
        0.75
    """
    seen: Masks = {}
    for masks in history:
        _check_alike(seen or masks, masks)
        seen = {name: mask | seen.get(name, mask) for name, mask in masks.items()}
    if not seen:
        raise UsageError("There are no masks in this history.")
    active = sum(int(mask.count_nonzero()) for mask in seen.values())
    return active / sum(mask.numel() for mask in seen.values())


def _traced(model: nn.Module, masks: Masks, example: Any) -> Report:
    masks = checked_masks(masks, named_tensors(model), aliases_of(find_slots(model)))
    try:
        connected = trace_paths(model, masks, example)
    except UnknownPaths as error:
        raise UsageError(f"The paths through this model are unknown: {error}.") from error
    return build_report(model, masks, masks, None, connected)


def _check_alike(first: Masks, second: Masks) -> None:
    for name in sorted(first.keys() | second.keys()):
        if name not in first or name not in second or first[name].shape != second[name].shape:
            raise UsageError(f"The masks are for different networks: they differ in {name!r}.")
        if first[name].is_floating_point() or second[name].is_floating_point():
            raise UsageError(f"The mask of {name!r} must be bool, True where kept.")
