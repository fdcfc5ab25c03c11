"""Pruning schedulers join a score, a budget, a pattern and a schedule to produce masks."""

import math
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from sparsetrain.errors import UsageError, check_at_least, check_fraction
from sparsetrain.sparsity.layers.names import Masks
from sparsetrain.sparsity.parts import scores
from sparsetrain.sparsity.parts.budgets import BudgetLike, Quotas, as_budget
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.patterns import Pattern, as_pattern
from sparsetrain.sparsity.parts.schedules import Once, Plan, Schedule
from sparsetrain.sparsity.parts.scores import Score


class PruningScheduler:
    """Produces masks. Each Sparsifier works on a shallow copy, so state starts in `prepare`."""

    pattern = Pattern()
    #: Whether the dense gradient is ever needed.
    uses_gradients = False
    #: Whether a pruned weight can return.
    revives = False
    #: Whether it may call the network's `loss`.
    may_use_loss = True

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.plan: Plan = lambda step: None

    @property
    def updates_masks(self) -> bool:
        """Whether it may act after the first step."""
        return not getattr(self.schedule, "only_at_start", False)

    def prepare(self, network: Network) -> None:
        """Check everything that can be checked before the first step."""
        self.plan = self.schedule.plan(network.timeline)

    def is_due(self, step: int) -> bool:
        return self.plan(step) is not None

    def wants_gradients(self, step: int) -> bool:
        return self.uses_gradients and self.is_due(step)

    def observe(self, network: Network) -> None:
        """See each dense gradient that was wanted, finite or not."""

    def update(self, network: Network, amount: float) -> Masks:
        """New masks for some or all tensors. `amount` comes from the schedule."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        pass


class Fixed(PruningScheduler):
    """The given masks."""

    may_use_loss = False

    def __init__(self, masks: Mapping[str, Tensor]) -> None:
        super().__init__(Once())
        self.masks = masks

    def update(self, network: Network, amount: float) -> Masks:
        return dict(self.masks)


class Prune(PruningScheduler):
    """Keeps the highest scores, up to the share of `sparsity` that the schedule has reached.

    Unless it `revives`, only weights that are still kept compete. With several `iterations`, an
    update gets there in equal ratios and scores afresh each time.
    """

    def __init__(
        self,
        sparsity: float,
        score: str | Score = "magnitude",
        budget: BudgetLike = "global",
        pattern: str | Pattern = "unstructured",
        schedule: Schedule | None = None,
        *,
        revives: bool = False,
        iterations: int = 1,
    ) -> None:
        super().__init__(schedule or Once())
        check_fraction("sparsity", sparsity)
        check_at_least("iterations", iterations, 1)
        self.sparsity = sparsity
        self.score = scores.as_score(score)
        self.budget = as_budget(budget)
        self.pattern = as_pattern(pattern)
        self.pattern.check(sparsity, self.budget)
        self.revives = revives
        self.iterations = iterations
        self.uses_gradients = scores.needs_gradients(self.score)
        self.may_use_loss = scores.may_use_loss(self.score)

    def prepare(self, network: Network) -> None:
        super().prepare(network)
        self._targets = self.budget.quotas(network.sizes, self.sparsity)
        if self.uses_gradients and self.plan(0):
            raise UsageError(
                "This score needs a gradient, and there is none before the first step. Prune "
                "later, or use the snip score."
            )
        if self.plan(0) != 1:
            self._rehearse(network)

    def update(self, network: Network, amount: float) -> Masks:
        if amount == 0:
            release = network.masks.items() if self.revives else ()
            return {name: mask.new_ones(mask.shape) for name, mask in release}
        quotas: Quotas = {}
        for names, target in self._targets.items():
            size = sum(network.weights[name].numel() for name in names)
            quotas[names] = size - round(amount * (size - target))
        return self.prune_to(network, quotas)

    def prune_to(self, network: Network, quotas: Quotas) -> Masks:
        """Masks that meet `quotas`."""
        masks = dict(network.masks)
        before = {} if self.revives and self.iterations == 1 else _kept(masks, quotas)
        for iteration in range(1, self.iterations + 1):
            ranked = scores.evaluate(self.score, replace(network, masks=dict(masks)))
            for names, count in quotas.items():
                if iteration < self.iterations and before[names]:
                    ratio = (count / before[names]) ** (iteration / self.iterations)
                    count = round(before[names] * ratio)
                masks |= self._select({name: _pop(ranked, name) for name in names}, masks, count)
        return masks

    def _select(self, ranked: dict[str, Tensor], masks: Masks, count: int) -> Masks:
        pruned = [] if self.revives else [name for name in ranked if not masks[name].all()]
        for name in pruned:
            ranked[name] = ranked[name].where(masks[name].to(ranked[name].device), -math.inf)
        chosen = {n: m.to(masks[n].device) for n, m in self.pattern.select(ranked, count).items()}
        return chosen | {name: chosen[name] & masks[name] for name in pruned}

    def _rehearse(self, network: Network) -> None:
        """Make the final selection now and discard it, so that it cannot fail mid-run."""
        score = scores.magnitude if self.uses_gradients else self.score
        ranked = scores.evaluate(score, network)
        for names, count in self._targets.items():
            self.pattern.select({name: ranked[name] for name in names}, count)


def _kept(masks: Masks, quotas: Quotas) -> Quotas:
    return {names: sum(int(masks[name].count_nonzero()) for name in names) for names in quotas}


def _pop(ranked: dict[str, Tensor], name: str) -> Tensor:
    if name not in ranked:
        raise UsageError(f"{name!r} got no gradient, so it has no score. Exclude it.")
    return ranked.pop(name)
