"""MEST's scheduler, which moves weights about without ever needing a dense gradient."""

import math

from sparsetrain.durations import Duration, Timeline
from sparsetrain.errors import UsageError, check_at_least, check_fraction
from sparsetrain.sparsity.layers.names import Masks
from sparsetrain.sparsity.parts import scores
from sparsetrain.sparsity.parts.bounds import within_bounds
from sparsetrain.sparsity.parts.budgets import (
    Budget,
    BudgetLike,
    as_budget,
    quotas_of,
    ranks_layers_together,
)
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.schedulers import PruningScheduler
from sparsetrain.sparsity.parts.schedules import Cosine, Plan
from sparsetrain.sparsity.parts.selection import top_count


class Stepped:
    """MEST's schedule. Updates move `amount`, then half of it in the last quarter before `end`.

    A last update at `end` has an amount of 0, which brings a soft run back down to its budget.
    """

    def __init__(self, amount: float, end: Duration, interval: Duration | None) -> None:
        self._amount, self._end, self._beats = amount, end, Cosine(1.0, end, interval)

    def plan(self, timeline: Timeline) -> Plan:
        beats, end = self._beats.plan(timeline), timeline.steps(self._end, "end")
        if timeline.total_steps is not None and end > timeline.total_steps:
            raise UsageError(f"end={self._end} lies after the run's last step.")

        def amount(step: int) -> float | None:
            if end > 0 and step == end:
                return 0.0
            if beats(step) is None:
                return None
            return self._amount if step < 0.75 * end else self._amount / 2

        return amount


class Mutate(PruningScheduler):
    """Drops by |weight| + λ |gradient| and grows at random, by a share of all of a layer's entries.

    A `soft` one drops to the budget and grows past it. Otherwise it drops below, and grows back.
    """

    revives = True
    sees_rows = True
    may_use_loss = False
    sparsity: float
    budget: Budget

    def __init__(
        self,
        schedule: Stepped,
        sparsity: float,
        budget: BudgetLike,
        gradient_weight: float,
        soft: bool,
    ) -> None:
        super().__init__(schedule)
        check_fraction("sparsity", sparsity)
        check_at_least("gradient_weight", gradient_weight, 0)
        self.sparsity, self.budget = sparsity, as_budget(budget)
        self.gradient_weight, self.soft = gradient_weight, soft
        if ranks_layers_together(self.budget):
            raise UsageError("mest needs a budget for each layer, such as uniform or erk.")

    def prepare(self, network: Network) -> None:
        super().prepare(network)
        self._quotas = quotas_of(self.budget, network, self.sparsity)

    def description(self) -> list[object]:
        return [*super().description(), self.soft]

    def update(self, network: Network, amount: float) -> Masks:
        magnitudes, masks = scores.evaluate(scores.magnitude, network), {}
        draws = scores.random(network)
        for name, kept in network.masks.items():
            quota, moved = self._quotas[name,], round(amount * kept.numel())
            after_drop, after_growth = (
                (quota, quota + moved) if self.soft else (quota - moved, quota)
            )
            importance = magnitudes[name]
            if name in network.kept_gradients:
                importance = importance + self.gradient_weight * network.kept_gradients[name].abs()
            survivors = top_count([importance.masked_fill(~kept, -math.inf)], after_drop)[0] & kept
            # Pruned entries get 1 added to their draw. So a weight that was just dropped comes back
            # only where a layer has no other room.
            chances = draws.pop(name) + ~kept
            chances = within_bounds(chances, name, network).masked_fill(survivors, math.inf)
            masks[name] = top_count([chances], after_growth)[0]
        return masks
