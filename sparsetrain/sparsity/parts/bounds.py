"""Pruning a model that is already sparse.

The bounds are the masks that a method starts under. It never keeps an entry that they prune.
"""

import math
from collections.abc import Mapping

from torch import Tensor

from sparsetrain.errors import UsageError, warn
from sparsetrain.sparsity.layers.weight_kinds import Layout
from sparsetrain.sparsity.parts import rows
from sparsetrain.sparsity.parts.budgets import Quotas
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.patterns import NOfM, Pattern, Units


class NothingToPruneError(UsageError):
    """The starting masks are as sparse as the method asks."""


def within_bounds(values: Tensor, name: str, network: Network) -> Tensor:
    """Set the scores of entries outside the bounds to -inf, so that they are never kept."""
    if name not in network.allowed:
        return values
    return values.where(network.allowed[name].to(values.device), -math.inf)


def allowed_count(names: tuple[str, ...], network: Network) -> int:
    sizes, allowed = network.sizes, network.allowed
    return sum(int(allowed[n].count_nonzero()) if n in allowed else sizes[n].numel() for n in names)


def check_suits_pattern(
    allowed: Mapping[str, Tensor], pattern: Pattern, layouts: Mapping[str, Layout]
) -> None:
    """Refuse starting masks that split a block or a row, which is kept or pruned whole."""
    if isinstance(pattern, Units):  # A unit's masks are laid over whatever else is pruned.
        return
    for name, mask in rows.split(allowed, layouts).items():
        if not pattern.from_units(pattern.kept_units(mask), mask.shape).equal(mask):
            raise UsageError(
                f"The starting mask of {name} is not made of this pattern's whole blocks or "
                "rows, so it cannot be pruned further in that pattern."
            )


def check_quotas(quotas: Quotas, pattern: Pattern, network: Network) -> None:
    """Refuse quotas that prune nothing further, and warn of layers that start below theirs."""
    if not network.allowed:
        return
    counts = {names: allowed_count(names, network) for names in quotas}
    is_sparse_enough = all(counts[names] <= quota for names, quota in quotas.items())
    if is_sparse_enough and not isinstance(pattern, NOfM):
        now = 1 - sum(counts.values()) / sum(size.numel() for size in network.sizes.values())
        raise NothingToPruneError(
            f"The starting masks are {now:.2%} sparse already, so this method has nothing to "
            "prune. Its sparsity is the total, and must be higher. To keep the masks, use "
            "method=dense. To leave them behind, set start.zeros=fill if they are the weights' "
            "zeros, or start.take=weights if start.run brought them."
        )
    if short := [names[0] for names, quota in quotas.items() if counts[names] < quota]:
        warn(
            f"{', '.join(short[:5])} start sparser than this budget asks, and stay so. The result "
            "is then sparser than the method's sparsity. A global budget meets that exactly."
        )
