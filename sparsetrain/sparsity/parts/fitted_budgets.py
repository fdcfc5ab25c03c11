"""Budgets that look at the network, and not only at the shapes of its weights."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from sparsetrain.errors import UsageError, check_at_least, check_fraction, refuse_in_new_runs
from sparsetrain.sparsity.calibration import layer_inputs
from sparsetrain.sparsity.calibration.passes import Passes
from sparsetrain.sparsity.calibration.statistics import InputStatistics
from sparsetrain.sparsity.inspection.flops import weight_uses
from sparsetrain.sparsity.layers.names import find_slots, named_tensors
from sparsetrain.sparsity.parts import scores
from sparsetrain.sparsity.parts.budgets import NAMED, FittedBudget, Quotas, kept_count
from sparsetrain.sparsity.parts.calibrating import Blocks, passes_over, statistics_by_block
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.selection import apportion

_USUAL_SPREAD = 0.08


@dataclass(frozen=True)
class Owl(FittedBudget):
    """A budget under which blocks with more outliers among their Wanda scores stay denser.

    A block's density rises linearly with its share of outliers, and the mean density, weighted by
    size, meets the method's sparsity. It works with any score, and needs `calibration=` in
    `st.sparsify`. `budget="owl"` is this with its defaults. A lottery fits it again in every round.

    Args:
        outlier_factor: A score over this many times its block's mean is an outlier. The paper's M.
        spread: The densities of the blocks span twice this. The paper's λ. By default it is 0.08,
            or less where that would take a block's density outside 0 to 1.
        blocks: Globs of the blocks. By default they are found.

    Reference:
        Yin et al. 2024, [Outlier Weighed Layerwise Sparsity](https://arxiv.org/abs/2310.05175)

    Examples:
        >>> model = nn.Sequential(nn.Linear(10, 10), nn.Linear(10, 10))
        >>> model[0].weight.data[0, 0] = 100.0
        >>> method = st.methods.wanda(0.5, budget=st.parts.Owl(outlier_factor=20, spread=0.1))
        >>> sparsifier = st.sparsify(model, None, method, calibration=[torch.ones(1, 10) / 100])
        >>> [layer.kept for layer in sparsifier.report().layers]
        [60, 40]
    """

    outlier_factor: float = 5.0
    spread: float | None = None
    blocks: Blocks = None
    needs_calibration = True

    def __post_init__(self) -> None:
        check_at_least("outlier_factor", self.outlier_factor, 0)
        if self.spread is not None:
            check_fraction("spread", self.spread)

    def quotas_for(self, network: Network, sparsity: float) -> Quotas:
        """Measure the outliers on the calibration batches, and return each layer's count."""
        sizes, shares = network.sizes, self._outlier_shares(network)
        total = sum(size.numel() for size in sizes.values())
        low, high = min(shares.values()), max(shares.values())
        spread = _USUAL_SPREAD if self.spread is None else self.spread
        rises = {n: 2 * spread * (share - low) / ((high - low) or 1) for n, share in shares.items()}
        # The mean is weighted, so that blocks of unequal size still meet the sparsity.
        mean = sum(rises[name] * sizes[name].numel() for name in sizes) / total
        offsets = {name: rise - mean for name, rise in rises.items()}
        room = min(
            ((sparsity if up > 0 else 1 - sparsity) / abs(up) for up in offsets.values() if up),
            default=math.inf,
        )
        if room <= 1 and self.spread is not None:
            refuse_in_new_runs(
                f"At sparsity={sparsity:.4g}, OWL's spread={spread} would leave a block's density "
                f"outside 0 to 1. Give one under {spread * room:.3g}, or none, which always fits."
            )
        scale = 1.0 if room > 1 else room / 2
        wanted = [(1 - sparsity + scale * offsets[name]) * sizes[name].numel() for name in sizes]
        counts = apportion(wanted, kept_count(total, sparsity))
        return {(name,): count for name, count in zip(sizes, counts, strict=True)}

    def _outlier_shares(self, network: Network) -> dict[str, float]:
        """Map each weight to the share of outliers among the scores of its whole block."""
        slots = find_slots(network.model)
        shares: dict[str, float] = {}
        for name in (network.as_stored or network).weights:
            if (obstacle := layer_inputs.calibration_obstacle(slots[name])) is not None:
                raise UsageError(f"The owl budget cannot score {name}: {obstacle}. Exclude it.")
        with passes_over(network, self.blocks, "The owl budget") as passes:
            for block, statistics in statistics_by_block(passes, warns=False):
                shares |= dict.fromkeys(block.weights, self._outlier_share(passes, statistics))
        # Each expert of a stack has its index after the name.
        return {n: shares[n if n in shares else n.rpartition(".")[0]] for n in network.weights}

    def _outlier_share(self, passes: Passes, statistics: Mapping[str, InputStatistics]) -> float:
        def each_layer() -> Iterator[torch.Tensor]:
            """Yield Wanda's scores afresh, since a whole block's would take much memory."""
            for name, own in statistics.items():
                weight = layer_inputs.as_matrices(passes.weight(name), passes.slots[name])
                dtype = torch.promote_types(weight.dtype, torch.float32)
                yield weight.abs() * own.mean_squares.sqrt().to(dtype)[:, None]

        size = sum(passes.slots[name].parameter.numel() for name in statistics) or 1
        bound = self.outlier_factor * sum(float(own.sum()) for own in each_layer()) / size
        return sum(int((own > bound).count_nonzero()) for own in each_layer()) / size


@dataclass(frozen=True)
class Flops(FittedBudget):
    """`sparsity` is the share of the whole model's inference FLOPs to remove.

    Each layer's count comes from one ranking of the starting weights, by their LAMP score for each
    multiply-add that they cost. A lottery fits it again in every round.
    """

    def quotas_for(self, network: Network, sparsity: float) -> Quotas:
        costs, dense = _costs(network)
        sizes = {name: size.numel() for name, size in network.sizes.items()}
        prunable = sum(costs[name] * size for name, size in sizes.items())
        if sparsity * dense > prunable:
            raise UsageError(
                f"The tensors to prune have only {prunable / dense:.1%} of the model's FLOPs, so "
                f"sparsity={sparsity} of them cannot be removed. Exclude fewer layers."
            )
        worths = {
            name: scores.lamp(network.only([name]))[name].flatten().sort().values.cpu() / cost
            for name, cost in costs.items()
            if cost
        }
        removed = _cheapest(worths, costs, sparsity * dense)
        return {(name,): size - removed.get(name, 0) for name, size in sizes.items()}

    def sparsity_after(self, network: Network, rate: float) -> float:
        """Here `rate` is a share of the FLOPs that the kept weights of these tensors cost."""
        costs, dense = _costs(network)
        whole = sum(costs[name] * size.numel() for name, size in network.sizes.items())
        kept = sum(costs[name] * int(mask.count_nonzero()) for name, mask in network.masks.items())
        return (whole - (1 - rate) * kept) / dense


def _costs(network: Network) -> tuple[dict[str, float], float]:
    """The multiply-adds of one entry of each tensor to prune, and those of the dense model."""
    if network.example is None:
        raise UsageError("The flops budget needs example=, an input for the model.")
    uses, tensors = weight_uses(network.model, network.example), named_tensors(network.model)
    # Each expert of a stack has its index after the name.
    costs = {n: uses.get(n, uses.get(n.rpartition(".")[0], 0.0)) for n in network.weights}
    return costs, sum(count * tensors[name].numel() for name, count in uses.items())


def _cheapest(
    worths: dict[str, torch.Tensor], costs: dict[str, float], flops: float
) -> dict[str, int]:
    """Count how many weights each layer must lose, to save as nearly as possible `flops`.

    `worths` are sorted upwards in each layer. A bisection finds one threshold for all of them.
    """

    def under(threshold: float) -> dict[str, int]:
        return {name: int(torch.searchsorted(own, threshold)) for name, own in worths.items()}

    def cost_of(counts: dict[str, int]) -> float:
        return sum(costs[name] * count for name, count in counts.items())

    low, high = 0.0, 2 * max(float(own[-1]) for own in worths.values())
    for _ in range(200):
        middle = (low + high) / 2
        low, high = (middle, high) if cost_of(under(middle)) <= flops else (low, middle)
    counts = under(low)
    for name, most in under(high).items():  # These are tied at the threshold, as zeros are.
        counts[name] = min(
            most, counts[name] + max(round((flops - cost_of(counts)) / costs[name]), 0)
        )
    return counts


NAMED.update(owl=Owl(), flops=Flops())
