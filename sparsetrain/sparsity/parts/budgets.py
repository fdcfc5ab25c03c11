"""Budgets say how many weights each layer keeps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch

from sparsetrain.errors import UsageError, check_fraction, instance_at, suggest
from sparsetrain.sparsity.layers.names import matching
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.selection import apportion

Sizes = Mapping[str, torch.Size]
Quotas = dict[tuple[str, ...], int]
"""Groups of tensors that are ranked together, each with the number of weights that it keeps."""


@runtime_checkable
class Budget(Protocol):
    """Says how many weights each layer keeps. Any object with a `quotas` method is a budget.

    Examples:
        >>> class Thirty:
        ...     def quotas(self, sizes, sparsity):
        ...         return {(name,): 30 for name in sizes}
        >>> method = st.methods.magnitude(0.5, budget=Thirty())
        >>> st.sparsify(nn.Linear(10, 10), None, method).report().layers[0].kept
        30
    """

    def quotas(self, sizes: Sizes, sparsity: float) -> Quotas:
        """Share the kept weights out among the tensors.

        Args:
            sizes: The shape of each tensor to prune, by name, as (outputs, inputs, *kernel). Under
                the unstructured pattern, a transposed matrix keeps the shape that it is stored in.
            sparsity: The method's sparsity.

        Returns:
            For each tuple of names that are ranked together, the number of weights that they keep.
        """


class FittedBudget:
    """The base of budgets that look at the network, and not only at the shapes of its weights."""

    #: Whether it is given a view by units as it is. If not, it is asked about the groups' writers.
    takes_units = False

    @property
    def needs_calibration(self) -> bool:
        """Whether it runs the model on calibration batches, and so needs trained weights."""
        return False

    def quotas_for(self, network: Network, sparsity: float) -> Quotas:
        raise NotImplementedError

    def sparsity_after(self, network: Network, rate: float) -> float:
        """The sparsity, as this budget counts it, once `rate` of what is still kept is removed."""
        return sparsity_after(network, rate)

    def quotas(self, sizes: Sizes, sparsity: float) -> Quotas:
        raise UsageError(
            f"The {type(self).__name__.lower()} budget is worked out for a whole network, so it "
            "cannot be the rest of a budget by hand. Use uniform, er, erk or global there."
        )


def sparsity_after(network: Network, rate: float) -> float:
    """The share of the network's weights that is pruned once `rate` of the kept ones is removed."""
    kept = sum(int(mask.count_nonzero()) for mask in network.masks.values())
    return 1 - kept_count(kept, rate) / sum(size.numel() for size in network.sizes.values())


def kept_count(size: int, sparsity: float) -> int:
    """Count the entries that a sparsity keeps, rounding as `torch.nn.utils.prune` does."""
    return size - round(sparsity * size)


@dataclass(frozen=True)
class Global:
    """One ranking over all layers."""

    def quotas(self, sizes: Sizes, sparsity: float) -> Quotas:
        return {tuple(sizes): kept_count(sum(size.numel() for size in sizes.values()), sparsity)}


@dataclass(frozen=True)
class Uniform:
    """The same sparsity in every layer."""

    def quotas(self, sizes: Sizes, sparsity: float) -> Quotas:
        return {(name,): kept_count(size.numel(), sparsity) for name, size in sizes.items()}


@dataclass(frozen=True)
class ErdosRenyi:
    """Density in proportion to the sum of a weight's dimensions over their product.

    ERK counts the kernel's dimensions and ER does not. A layer that would exceed density 1 stays
    dense, and the others share what it leaves.
    """

    kernel: bool = True

    def quotas(self, sizes: Sizes, sparsity: float) -> Quotas:
        counts = {name: size.numel() for name, size in sizes.items()}
        dimensions = {name: size if self.kernel else size[:2] for name, size in sizes.items()}
        ratios = {name: max(sum(d), 1) / d.numel() for name, d in dimensions.items()}
        remaining = kept_count(sum(counts.values()), sparsity)
        kept = dict(counts)
        sparse = sorted(sizes, key=ratios.__getitem__)
        while sparse:
            scale = remaining / sum(ratios[name] * counts[name] for name in sparse)
            if scale * ratios[sparse[-1]] < 1:
                shares = [scale * ratios[name] * counts[name] for name in sparse]
                kept.update(zip(sparse, apportion(shares, remaining), strict=True))
                break
            remaining -= counts[sparse.pop()]
        return {(name,): count for name, count in kept.items()}


@dataclass(frozen=True)
class ByHand:
    """Given sparsities for the layers that the globs select; the others follow `rest`.

    Of two globs that select a layer, the later counts.
    """

    sparsities: Mapping[str, float]
    rest: Budget = Uniform()

    def quotas(self, sizes: Sizes, sparsity: float) -> Quotas:
        given: Quotas = {
            (name,): kept_count(sizes[name].numel(), own)
            for glob, own in self.sparsities.items()
            for name in matching(glob, sizes, list(sizes))
        }
        others = {name: size for name, size in sizes.items() if (name,) not in given}
        return given | (self.rest.quotas(others, sparsity) if others else {})


def ranks_layers_together(budget: Budget) -> bool:
    """Whether one ranking decides the counts of several layers, so that no layer has its own."""
    return isinstance(budget.rest if isinstance(budget, ByHand) else budget, Global)


def quotas_of(budget: Budget, network: Network, sparsity: float) -> Quotas:
    """Ask a budget how many weights each group of the network's tensors keeps.

    A budget by hand takes the first and last names to be those layers, so they are sorted to suit.
    """
    if isinstance(budget, FittedBudget):
        return budget.quotas_for(network, sparsity)
    sizes = network.sizes
    if isinstance(budget, ByHand):
        order = {network.input_layer: -1, network.output_layer: 1}
        sizes = dict(sorted(sizes.items(), key=lambda item: order.get(item[0], 0)))
    return budget.quotas(sizes, sparsity)


BudgetLike = str | Mapping[str, float | str] | Budget

#: The budgets by name. Importing `fitted_budgets` adds `owl` and `flops`.
NAMED: dict[str, Budget] = {
    "global": Global(),
    "uniform": Uniform(),
    "er": ErdosRenyi(kernel=False),
    "erk": ErdosRenyi(),
}


def as_budget(budget: BudgetLike) -> Budget:
    """Make a budget from a name, an import path or a mapping such as `{"last": 0.5}`."""
    if isinstance(budget, str) and "." in budget:
        budget = instance_at(budget, "budget")
    if isinstance(budget, Budget):
        return budget
    if isinstance(budget, Mapping):
        by_hand: dict[str, float] = {}
        for glob, sparsity in budget.items():
            if glob != "rest":
                check_fraction(f"The sparsity of {glob!r}", sparsity)
                by_hand[str(glob)] = float(sparsity)
        return ByHand(by_hand, as_budget(str(budget.get("rest", "uniform"))))
    if not isinstance(budget, str) or budget not in NAMED:
        remedy = "Use 'uniform'." if budget == "layerwise" else suggest(str(budget), NAMED)
        raise UsageError(f"There is no budget {budget!r}. {remedy}")
    return NAMED[budget]
