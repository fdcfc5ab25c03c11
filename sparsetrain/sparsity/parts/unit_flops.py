"""The `flops` budget for groups of units. The functions take the view of `unit_view`."""

import math
from collections.abc import Callable, Collection, Mapping

from torch import Tensor

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.inspection.flops import weight_uses
from sparsetrain.sparsity.layers.names import named_tensors
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.unit_selection import best_units, nearest_extent
from sparsetrain.sparsity.structure.removal import kept_indices, narrowed_shape

_BISECTIONS = 20


class ShrunkCost:
    """Counts the multiply-adds of the model that `shrink` makes, for any widths of its groups."""

    def __init__(self, view: Network) -> None:
        assert view.units is not None
        if view.example is None:
            raise UsageError("The flops budget needs example=, an input for the model.")
        self._view, self._units = view, view.units
        self._uses, tensors = weight_uses(view.model, view.example), named_tensors(view.model)
        self._shapes = {name: tuple(tensors[name].shape) for name in self._uses}
        self.dense = self.of_units({})

    def of_units(self, kept: Mapping[str, Tensor]) -> float:
        removed = {n: ~flags for n, flags in kept.items() if self._units.groups[n].kept is None}
        indices = kept_indices(self._units.graph, removed)
        return sum(
            uses * math.prod(narrowed_shape(self._shapes[name], indices.get(name, {})))
            for name, uses in self._uses.items()
        )

    def of_counts(self, counts: Mapping[str, int]) -> float:
        """Which units stay makes no difference to the cost, so here it is the first ones."""
        kept = {}
        for name, count in counts.items():
            present = self._view.masks[name]
            extent = nearest_extent(self._units, name, present, count)
            kept[name] = best_units(self._units.groups[name], present.float(), extent)
        return self.of_units(kept)


def counts_for_flops(view: Network, sparsity: float) -> dict[str, int]:
    """Have each group lose the same share, such that `sparsity` of the model's FLOPs goes."""
    assert view.units is not None
    units, cost = view.units, ShrunkCost(view)
    target = (1 - sparsity) * cost.dense

    def keeping(share: float, names: Collection[str]) -> dict[str, int]:
        wanted = {name: share * units.groups[name].size for name in names}
        return {n: math.prod(nearest_extent(units, n, view.masks[n], wanted[n])) for n in names}

    if (least := cost.of_counts(keeping(0, view.masks))) > target:
        raise UsageError(
            f"With as few units as possible, the model keeps {least / cost.dense:.1%} of its "
            f"FLOPs, so sparsity={sparsity:g} of them cannot be removed. Lower it, or prune more "
            'groups, as pattern="channel+head" does.'
        )

    def fitted(names: Collection[str], others: dict[str, int]) -> dict[str, int]:
        low, high = _crossing(lambda s: cost.of_counts(others | keeping(s, names)) > target)
        fewer, options = keeping(low, names), [others | keeping(high, names)]
        # Many groups step down at the same share. Taking them in turn comes nearer the target.
        steps: dict[object, dict[str, int]] = {}
        for name in names:
            if fewer[name] != options[0][name]:
                group = units.groups[name]
                alike = (group.kind, group.size) if units.has_config else name
                steps.setdefault(alike, {})[name] = fewer[name]
        for step in steps.values():
            options.append(options[-1] | step)
        return min(options, key=lambda counts: abs(cost.of_counts(counts) - target))

    counts = fitted(view.masks, {})
    channels = [name for name in counts if units.groups[name].kind == "channel"]
    # A head is a large step, so the channels make up for what the heads were rounded by.
    return fitted(channels, counts) if 0 < len(channels) < len(counts) else counts


def flops_sparsity_after(view: Network, rate: float) -> float:
    """The share of the dense FLOPs that is gone once `rate` of the present ones is removed."""
    cost = ShrunkCost(view)
    return 1 - (1 - rate) * cost.of_units(view.masks) / cost.dense


def _crossing(is_above: Callable[[float], bool]) -> tuple[float, float]:
    """Find two close shares, between which a rising function turns True."""
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if is_above(middle) else (middle, high)
    return low, high
