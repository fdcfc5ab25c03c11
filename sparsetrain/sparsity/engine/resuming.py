"""Starting a Sparsifier for a run that is under way, without scoring or calibrating again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sparsetrain.sparsity.layers.sharding import count_kept, placed_like
from sparsetrain.sparsity.parts.budgets import FittedBudget, Quotas, as_budget
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.schedulers import PruningScheduler
from sparsetrain.sparsity.parts.unit_budgets import quotas_in

SavedQuotas = list[list[Any] | None]
"""For each scheduler with a fitted budget, pairs of a group's names and its count."""


@dataclass(frozen=True)
class Resumed:
    """What the set-up takes from a saved state, which is loaded whole right after it."""

    step: int
    masks: Mapping[str, Tensor] | None
    """None if they were saved with the model."""
    quotas: SavedQuotas | None

    def first_mask(self, weight: Tensor, allowed: Tensor) -> Tensor:
        """Return a mask that spoils nothing, to stand until the saved one comes."""
        if self.masks is not None or not count_kept(kept := weight != 0):
            return allowed
        return placed_like(allowed, weight) & kept


class _Remembered(FittedBudget):
    """Fits a budget once. Its counts follow from the first weights, which a resume has not got."""

    takes_units = True

    def __init__(self, budget: FittedBudget) -> None:
        self._budget = budget
        self.counts: Quotas = {}

    @property
    def needs_calibration(self) -> bool:
        return self._budget.needs_calibration

    def quotas_for(self, network: Network, sparsity: float) -> Quotas:
        if not self.counts:
            self.counts.update(quotas_in(network, self._budget, sparsity))
        return self.counts


def remember_budgets(schedulers: Sequence[PruningScheduler], resumed: Resumed | None) -> None:
    """Give these copies of a method's schedulers budgets that are fitted only in a new run."""
    for scheduler in schedulers:
        if isinstance(scheduler.budget, FittedBudget):
            if scheduler.updates_masks:
                scheduler.budget = _Remembered(scheduler.budget)
            elif resumed is not None:
                scheduler.budget = as_budget("uniform")  # Its one update is over.
    if resumed is not None:
        load_quotas(schedulers, resumed.quotas)


def saved_quotas(schedulers: Sequence[PruningScheduler]) -> SavedQuotas:
    return [
        [[list(names), count] for names, count in scheduler.budget.counts.items()]
        if isinstance(scheduler.budget, _Remembered)
        else None
        for scheduler in schedulers
    ]


def load_quotas(schedulers: Sequence[PruningScheduler], saved: SavedQuotas | None) -> None:
    for scheduler, pairs in zip(schedulers, saved or (), strict=False):
        if isinstance(scheduler.budget, _Remembered) and pairs:
            # In place, since a scheduler that is prepared already holds this mapping.
            scheduler.budget.counts.update({tuple(names): count for names, count in pairs})


def forget_quotas(schedulers: Sequence[PruningScheduler]) -> None:
    for scheduler in schedulers:
        if isinstance(scheduler.budget, _Remembered):
            scheduler.budget.counts.clear()
