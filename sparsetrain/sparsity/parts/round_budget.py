"""The budget of one round of iterative pruning."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from sparsetrain.sparsity.parts.budgets import (
    Budget,
    FittedBudget,
    Quotas,
    Uniform,
    kept_count,
    sparsity_after,
)
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.selection import apportion
from sparsetrain.sparsity.parts.unit_budgets import (
    fitted_sparsity_after,
    groups_written_by,
    quotas_in,
)


@dataclass(frozen=True)
class RoundBudget(FittedBudget):
    """Takes a method's sparsity as the share to remove of the weights that are still kept."""

    budget: Budget
    """Shares out the weights that remain."""
    layer_rates: Mapping[str, float] = field(default_factory=dict)
    """The tensors that lose a share of their own."""
    also_counted: int | None = None
    """To count as open_lth does: the weights of the dense layers, which join the share's base."""
    takes_units = True

    @property
    def needs_calibration(self) -> bool:
        return isinstance(self.budget, FittedBudget) and self.budget.needs_calibration

    def quotas_for(self, network: Network, sparsity: float) -> Quotas:
        kept = {name: int(mask.count_nonzero()) for name, mask in network.masks.items()}
        rates = dict.fromkeys(kept, sparsity) if self.budget == Uniform() else {}
        for name, own in self.layer_rates.items():
            if network.is_by_units:
                rates |= dict.fromkeys(groups_written_by([name], network), own)
            else:  # A stack of experts has a mask for each.
                rates |= {part: own for part in kept if name in (part, part.rpartition(".")[0])}
        quotas: Quotas = {(name,): kept_count(kept[name], own) for name, own in rates.items()}
        if rest := [name for name in kept if name not in rates]:
            quotas |= self._shared_out(network.only(rest), kept, sparsity)
        return quotas

    def _shared_out(self, network: Network, kept: Mapping[str, int], rate: float) -> Quotas:
        if isinstance(self.budget, FittedBudget):
            sparsity = fitted_sparsity_after(network, self.budget, rate)
        elif self.also_counted is None:
            sparsity = sparsity_after(network, rate)
        else:
            active = sum(kept[name] for name in network.masks)
            target = max(active - math.ceil(rate * (active + self.also_counted)) - 1, 0)
            sparsity = 1 - target / sum(size.numel() for size in network.sizes.values())
        wanted = quotas_in(network, self.budget, sparsity)
        most = {names: sum(kept[name] for name in names) for names in wanted}
        quotas = {names: min(count, most[names]) for names, count in wanted.items()}
        surplus = sum(wanted.values()) - sum(quotas.values())
        if surplus and isinstance(self.budget, FittedBudget):
            # Fitted anew, it may want more in a layer than is left. The others then lose fewer.
            losses = [most[names] - count for names, count in quotas.items()]
            surplus = min(surplus, sum(losses))
            extras = apportion([surplus * loss / max(sum(losses), 1) for loss in losses], surplus)
            quotas = {
                names: quotas[names] + extra for names, extra in zip(quotas, extras, strict=True)
            }
        return quotas
