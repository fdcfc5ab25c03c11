"""The scheduler that joins a score, a budget, a pattern and a schedule."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsetrain.base.declarations import is_known
from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError, check_at_least, check_fraction, refuse_in_new_runs, warn
from sparsetrain.sparsity.layers.batched import kept_counts
from sparsetrain.sparsity.layers.deferred_reads import read_later
from sparsetrain.sparsity.layers.names import Masks
from sparsetrain.sparsity.parts import bounds, scores
from sparsetrain.sparsity.parts.budgets import (
    Budget,
    BudgetLike,
    Quotas,
    as_budget,
)
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.patterns import NOfM, Pattern, Units, as_pattern, usual_budget
from sparsetrain.sparsity.parts.schedulers import PruningScheduler
from sparsetrain.sparsity.parts.schedules import (
    Once,
    Schedule,
    checked_plan,
)
from sparsetrain.sparsity.parts.scores import Score
from sparsetrain.sparsity.parts.selection import streamed_top_count
from sparsetrain.sparsity.parts.unit_budgets import check_prunes_units, quotas_in
from sparsetrain.sparsity.parts.unit_selection import select_units
from sparsetrain.sparsity.parts.unit_view import unit_scores

_MOST_SCORES = 1 << 24


class Prune(PruningScheduler):
    """A scheduler that keeps the weights with the highest scores.

    At each update, it prunes to the share of `sparsity` that the schedule has reached.

    Args:
        sparsity: The fraction of the masked weights that is pruned in the end.
        score: A score's name, its import path, or a function from a `Network` to a tensor for each
            weight.
        budget: How the kept weights are shared out among the layers. By default it is global, or
            uniform for channels and heads.
        pattern: The shape that the masks must have.
        schedule: Says when to prune, and how far. By default it prunes once, at the start.
        revives: Whether pruned weights compete too, and so can return.
        iterations: The number of rounds in one update. Each scores afresh, and keeps the same share
            of what is left.

    Examples:
        >>> prune = st.parts.Prune(0.75, score="random", budget="uniform", pattern="1:4")
        >>> sparsifier = st.sparsify(nn.Linear(8, 3), None, st.parts.Method(prune))
        >>> sparsifier.masks["weight"].sum(1).tolist()
        [2, 2, 2]
    """

    sees_rows = True
    sparsity: float
    budget: Budget

    def __init__(
        self,
        sparsity: float,
        score: str | Score = "magnitude",
        budget: BudgetLike | None = None,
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
        self.pattern = as_pattern(pattern)
        self.budget = as_budget(usual_budget(self.pattern) if budget is None else budget)
        self.pattern.check(sparsity, self.budget)
        self.revives = revives
        self.iterations = iterations
        self.uses_gradients = scores.needs_gradients(self.score)
        self.uses_initial_weights = scores.needs_initial_weights(self.score)
        self.may_use_loss = scores.may_use_loss(self.score)

    @property
    def needs_trained_weights(self) -> bool:
        # OBD expands the loss around a minimum, where the gradient's own term is zero.
        return self.needs_calibration or (self.score is scores.obd and not self.updates_masks)

    def fit_to(self, timeline: Timeline) -> None:
        self.plan = checked_plan(self.schedule, self.schedule.plan(timeline), timeline)

    def prepare(self, network: Network) -> None:
        super().prepare(network)
        self._targets = quotas_in(network, self.budget, self.sparsity)
        bounds.check_quotas(self._targets, self.pattern, network)
        if network.is_by_units:
            check_prunes_units(network, self._targets, self.sparsity)
        self._starts = {names: bounds.allowed_count(names, network) for names in self._targets}
        if network.is_sharded and self.pattern != Pattern() and max(map(len, self._targets)) > 1:
            raise UsageError(
                "On sharded weights, a pattern needs a budget for each layer, such as uniform."
            )
        if self.uses_gradients and self.plan(0):
            raise UsageError(
                "This score needs a gradient, and there is none before the first step. Prune "
                "later, or use the snip score."
            )
        if self.plan(0) != 1 and network.step == 0:  # A resumed run has been through this.
            self._rehearse(network)

    def kind_of_step(self, step: int) -> Hashable:
        if not (self._updates_on_device and (amount := self.plan(step))):
            return super().kind_of_step(step)
        return "at the target" if amount == 1 else "on the way"

    def _stock_kinds_of_step(self) -> list[object]:
        return [*super()._stock_kinds_of_step(), Prune.kind_of_step]

    def step_numbers(self, step: int) -> list[float]:
        if not self._updates_on_device:
            return []
        return list(self._counts_at(self.plan(step) or 0).values())

    def code_in_steps(self) -> list[object]:
        is_replayed = self._updates_on_device and not is_known(self.score)
        return [*super().code_in_steps(), *([self.score] if is_replayed else [])]

    @property
    def _updates_on_device(self) -> bool:
        """Whether an update needs nothing from the host but its quotas."""
        is_stock = type(self) is Prune and is_known(self.pattern) and self.iterations == 1
        return is_stock and self.revives and scores.stays_on_device(self.score)

    def update(self, network: Network, amount: float) -> Masks:
        if amount != 0:
            return self.prune_to(network, self._quotas_at(amount))
        if self.revives:
            return {name: mask.new_ones(mask.shape) for name, mask in network.masks.items()}
        return {}

    @property
    def works_by_layer(self) -> bool:
        is_stock = type(self).update is Prune.update and type(self).prune_to is Prune.prune_to
        is_by_layer = scores.works_by_layer(self.score) and not isinstance(self.pattern, Units)
        return is_stock and is_by_layer and self.iterations == 1

    def updates(self, network: Network, amount: float) -> Iterator[Masks]:
        if not self.works_by_layer:
            yield self.update(network, amount)
        elif amount == 0:
            yield from (self.update(network.only([name]), 0) for name in network.masks)
        else:
            quotas = self._quotas_at(amount)
            for groups in network.together(quotas):
                names = tuple(name for group in groups for name in group)
                own = {group: quotas[group] for group in groups}
                if network.is_sharded and len(names) > 1:
                    yield from self._streamed(network, names, sum(own.values()))
                    continue
                is_n_of_m = isinstance(self.pattern, NOfM) and amount == 1 and not network.allowed
                if len(groups) == 1 < len(names) and _is_large_at_start(network, names):
                    if self.pattern == Pattern() and not network.allowed:
                        yield from self._streamed(network, names, sum(own.values()))
                        continue
                    if is_n_of_m:
                        for layer in (network.only([name]) for name in names):
                            yield self._select(
                                scores.evaluate(self.score, layer), dict(layer.masks), 0
                            )
                        continue
                if is_n_of_m:
                    # At full N:M sparsity every group keeps N, so one call can serve all layers.
                    own = {names: sum(own.values())}
                yield self.prune_to(network.only(names), own)

    def description(self) -> list[object]:
        score = scores.name_of(self.score)
        return [*super().description(), float(self.sparsity), score, type(self.budget).__name__]

    def prune_to(self, network: Network, quotas: Quotas) -> Masks:
        """Return masks that keep, in each group of tensors, the count that `quotas` gives it."""
        masks = dict(network.masks)
        before = {} if self.iterations == 1 else _kept(masks, quotas)
        for iteration in range(1, self.iterations + 1):
            ranked = _evaluate(self.score, replace(network, masks=dict(masks)))
            for names, count in quotas.items():
                if iteration < self.iterations and before[names]:
                    ratio = (count / before[names]) ** (iteration / self.iterations)
                    count = round(before[names] * ratio)
                group = {name: _pop(ranked, name) for name in names}
                # A method that revives may update at every step, so it is checked only once.
                if network.step == 0 or not self.revives:
                    _check_not_all_equal(group, count, network.step == 0 and not self.revives)
                group = {n: bounds.within_bounds(own, n, network) for n, own in group.items()}
                if network.units is None:
                    masks |= self._select(group, masks, count)
                else:
                    final = self._targets.get(names)
                    masks |= select_units(network.units, group, masks, count, final)
        return masks

    def _quotas_at(self, amount: float) -> dict[tuple[str, ...], Any]:
        """Return the kept counts, as tensors wherever a graph would freeze the numbers."""
        if self.planned is None or amount == 1 or not self._updates_on_device:
            return self._counts_at(amount)
        return dict(zip(self._starts, self.planned.long(), strict=True))

    def _counts_at(self, amount: float) -> Quotas:
        """Interpolate the kept counts from the starting masks (0) to the target sparsity (1)."""
        return {
            names: start - round(amount * max(start - self._targets[names], 0))
            for names, start in self._starts.items()
        }

    def _streamed(self, network: Network, names: Sequence[str], count: int) -> Iterator[Masks]:
        """Rank several layers together, while gathering and scoring only one at a time."""

        def score_each() -> Iterator[Tensor]:
            for name in names:
                layer = network.only([name])
                ranked = _pop(scores.evaluate(self.score, layer), name)
                yield ranked if self.revives else ranked.where(layer.masks[name], -math.inf)

        for name, mask in zip(names, streamed_top_count(score_each, count), strict=True):
            yield {name: mask if self.revives else mask & network.masks[name]}

    def _select(self, ranked: dict[str, Tensor], masks: Masks, count: int) -> Masks:
        # Unless they may return, pruned entries are ruled out. The CPU skips that for a mask with
        # none. An accelerator does not check, since the host would have to wait for the answer.
        bounded = [] if self.revives else list(ranked)
        pruned = [name for name in bounded if not (masks[name].is_cpu and masks[name].all())]
        for name in pruned:
            ranked[name] = ranked[name].where(masks[name].to(ranked[name].device), -math.inf)
        chosen = {n: m.to(masks[n].device) for n, m in self.pattern.select(ranked, count).items()}
        return chosen | {name: chosen[name] & masks[name] for name in pruned}

    def _rehearse(self, network: Network) -> None:
        """Make the final selection now and discard it, so that it cannot fail mid-run."""
        score = scores.magnitude if self.uses_gradients else self.score
        if network.is_by_units:  # `check_prunes_units` has tried the selection.
            unit_scores(score, network)
            return
        ranked = None if scores.works_by_layer(score) else scores.evaluate(score, network)
        for names, count in self._targets.items():
            if len(names) == 1 or not network.is_sharded:
                own = ranked or scores.evaluate(score, network.only(names))
                self.pattern.select({name: own[name] for name in names}, count)


def _evaluate(score: Score, network: Network) -> dict[str, Tensor]:
    return unit_scores(score, network) if network.is_by_units else scores.evaluate(score, network)


def _is_large_at_start(network: Network, names: Sequence[str]) -> bool:
    """Whether the scores of all these layers could be what fills the memory.

    Once training is under way, its gradients and optimizer state take more.
    """
    sizes = network.sizes
    return network.step == 0 and sum(sizes[name].numel() for name in names) > _MOST_SCORES


def _pop(ranked: dict[str, Tensor], name: str) -> Tensor:
    if name not in ranked:
        raise UsageError(f"{name!r} got no gradient, so it has no score. Exclude it.")
    return ranked.pop(name)


def _check_not_all_equal(ranked: Mapping[str, Tensor], count: int, is_final: bool) -> None:
    """Scores that are all equal rank nothing. `is_final` says that no training can mend that."""
    filled, names = [values for values in ranked.values() if values.numel()], list(ranked)
    if not 0 < count < sum(map(Tensor.numel, filled)):
        return
    ends = [end.to(filled[0].device) for values in filled for end in torch.aminmax(values)]
    lowest, highest = torch.aminmax(torch.stack(ends))

    def complain(verdict: list[int]) -> None:
        if not verdict[0]:
            return
        fact = f"Every score is {float(lowest):g} in {', '.join(names[:3])}, so they rank nothing."
        if is_final and lowest == 0:
            refuse_in_new_runs(f"{fact} Exclude a layer that starts at zero, or prune later.")
        else:
            warn(f"{fact} The first entries are kept.")

    read_later((lowest == highest)[None], complain)


def _kept(masks: Masks, quotas: Quotas) -> Quotas:
    counts = dict(zip(masks, kept_counts(list(masks.values())).cpu().tolist(), strict=True))
    return {names: sum(counts[name] for name in names) for names in quotas}
