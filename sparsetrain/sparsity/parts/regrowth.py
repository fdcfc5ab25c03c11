"""Schedulers that drop weights and grow as many elsewhere."""

import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError, check_fraction
from sparsetrain.sparsity.layers.batched import kept_counts
from sparsetrain.sparsity.layers.names import Masks
from sparsetrain.sparsity.parts import scores
from sparsetrain.sparsity.parts.bounds import within_bounds
from sparsetrain.sparsity.parts.budgets import Budget, BudgetLike, as_budget, quotas_of
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.patterns import FanIn, NOfM, Pattern, Transposable, as_pattern
from sparsetrain.sparsity.parts.schedulers import PruningScheduler
from sparsetrain.sparsity.parts.schedules import Schedule, checked_plan
from sparsetrain.sparsity.parts.scores import Score
from sparsetrain.sparsity.parts.selection import apportion, top_count, top_per_row


def _survivors(drop_scores: Tensor, active: Tensor, count: int | Tensor) -> Tensor:
    """Mark the `count` active units with the highest scores, which are those not dropped."""
    return top_count([drop_scores.masked_fill(~active, -math.inf)], count)[0]


def _counts(masks: Iterable[Tensor]) -> list[int]:
    return kept_counts(list(masks)).cpu().tolist()


def _mean_where(values: Tensor, kept: Tensor) -> Tensor:
    """Average the kept values, or return 0 if there are none.

    An accelerator avoids indexing by the mask, for which the host would have to wait.
    """
    if values.is_cpu:
        return values[kept].mean() if kept.any() else values.new_zeros(())
    return values.where(kept, 0).sum() / kept.sum().clamp(min=1)


def _refill(growth_scores: Tensor, survivors: Tensor, counts: int | Tensor) -> Tensor:
    """Keep the survivors, and fill each row up to its count with the highest growth scores.

    Units that were just dropped compete too, so a dense layer stays as it is.
    """
    return top_per_row(growth_scores.masked_fill(survivors, math.inf), counts)


class Regrow(PruningScheduler):
    """A scheduler that drops some of each layer's weights, and grows as many elsewhere.

    A layer's count never changes, so put a `Prune` before it to make the first masks. A weight that
    was just dropped competes to be grown too, and keeps its value if it wins.

    Args:
        schedule: Says when to update, and what share of each layer's kept weights to drop.
        grow: The score by which positions are grown, highest first.
        drop: The score by which kept weights are dropped, lowest first.
        pattern: The shape of the masks. It must be that of the method's other schedulers.
        round_up: Whether the number of weights to drop is rounded up, and not down.

    Examples:
        >>> regrow = st.parts.Regrow(st.parts.Cosine(0.3), grow="random")
        >>> method = st.parts.Method(st.parts.Prune(0.9, "random", "erk"), regrow)
        >>> method.description() == st.methods.set(0.9).description()
        True
    """

    revives = True
    sees_rows = True

    def __init__(
        self,
        schedule: Schedule,
        grow: str | Score = "gradient",
        drop: str | Score = "magnitude",
        pattern: str | Pattern = "unstructured",
        *,
        round_up: bool = False,
    ) -> None:
        super().__init__(schedule)
        self.grow, self.drop = scores.as_score(grow), scores.as_score(drop)
        self.pattern = as_pattern(pattern)
        if isinstance(self.pattern, Transposable):
            raise UsageError("Growing weights row by row would break a transposable mask.")
        both = (self.grow, self.drop)
        self.uses_gradients = any(map(scores.needs_gradients, both))
        self.uses_initial_weights = any(map(scores.needs_initial_weights, both))
        self.may_use_loss = any(map(scores.may_use_loss, both))
        self._round = math.ceil if round_up else math.floor

    def fit_to(self, timeline: Timeline) -> None:
        self.plan = checked_plan(self.schedule, self.schedule.plan(timeline), timeline)

    def prepare(self, network: Network) -> None:
        super().prepare(network)
        for score in (self.grow, self.drop):
            if not (scores.needs_gradients(score) or scores.works_by_layer(score)):
                scores.evaluate(score, network)  # A faulty score should fail now, not mid-run.

    def update(self, network: Network, amount: float) -> Masks:
        drop, grow = scores.evaluate(self.drop, network), scores.evaluate(self.grow, network)
        names = [name for name in network.masks if name in drop and name in grow]
        actives = [self.pattern.kept_units(network.masks[name]) for name in names]
        masks = {}
        for name, active, count in zip(names, actives, _counts(actives), strict=True):
            mask, dropped = network.masks[name], self._round(amount * count)
            survivors = _survivors(self._units(drop[name], mask), active, count - dropped)
            growth = within_bounds(grow[name], name, network)
            units = _refill(self._units(growth, mask), survivors, active.sum(1))
            masks[name] = self.pattern.from_units(units, mask.shape)
        return masks

    @property
    def works_by_layer(self) -> bool:
        by_layer = scores.works_by_layer(self.grow) and scores.works_by_layer(self.drop)
        return by_layer and type(self).update is Regrow.update

    def updates(self, network: Network, amount: float) -> Iterator[Masks]:
        if self.works_by_layer:
            for layers in network.together((name,) for name in network.masks):
                yield self.update(network.only([name for (name,) in layers]), amount)
        else:
            yield self.update(network, amount)

    def description(self) -> list[object]:
        return [*super().description(), scores.name_of(self.grow), scores.name_of(self.drop)]

    def _units(self, values: Tensor, mask: Tensor) -> Tensor:
        return self.pattern.to_units(values).to(mask.device)


class Redistribute(PruningScheduler):
    """Sparse momentum: growth goes to the layers and entries with the largest mean gradient."""

    revives = True
    sees_rows = True
    uses_gradients = True
    may_use_loss = False

    def __init__(
        self, schedule: Schedule, momentum: float = 0.9, pattern: str | Pattern = "unstructured"
    ) -> None:
        super().__init__(schedule)
        check_fraction("momentum", momentum)
        self.momentum = momentum
        self.pattern = as_pattern(pattern)
        if isinstance(self.pattern, NOfM | FanIn):
            raise UsageError(
                "snfs moves weights between layers, which N:M and constant fan-in forbid. "
                "Use rigl or srigl."
            )

    def prepare(self, network: Network) -> None:
        super().prepare(network)
        self._averages = {
            name: torch.zeros_like(weight, dtype=torch.float32)
            for name, weight in network.weights.items()
        }

    def wants_gradients(self, step: int) -> bool:
        return True

    def observe(self, network: Network) -> None:
        for name, gradient in network.gradients.items():
            average = self._averages[name] = self._averages[name].to(gradient.device)
            moved = average.lerp(gradient, 1 - self.momentum)
            torch.where(gradient.sum().isfinite(), moved, average, out=average)

    def update(self, network: Network, amount: float) -> Masks:
        names = [name for name in network.masks if name in network.gradients]
        magnitudes = scores.evaluate(scores.magnitude, network)
        growth = [
            self.pattern.to_units(within_bounds(self._averages[name].abs(), name, network))
            for name in names
        ]
        active = [self.pattern.kept_units(network.masks[name]) for name in names]
        each_mean = [mean.to(growth[0].device) for mean in map(_mean_where, growth, active)]
        means = torch.stack(each_mean).cpu().tolist()
        if not any(means):
            return {}
        shares = [mean / sum(means) for mean in means]
        survivors, total = [], 0
        for name, kept, count, share in zip(names, active, _counts(active), shares, strict=True):
            sparsity = 1 - count / kept.numel()
            # A nearly dense layer that wants more could only take back what it dropped.
            crowded = sparsity < 0.2 and share > 1 / len(names)
            dropped = math.ceil((min(amount, sparsity) if crowded else amount) * count)
            sizes = self.pattern.to_units(magnitudes[name])
            survivors.append(_survivors(sizes, kept, count - dropped))
            total += dropped
        free = _counts(~kept & ~g.isneginf() for kept, g in zip(survivors, growth, strict=True))
        masks = {}
        for name, score, kept, grant in zip(
            names, growth, survivors, share_out(shares, free, total), strict=True
        ):
            units = _refill(score, kept, kept.count_nonzero() + grant)
            masks[name] = self.pattern.from_units(units, network.masks[name].shape)
        return masks

    def state_dict(self) -> dict[str, Tensor]:
        return {name: average.clone() for name, average in self._averages.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, average in self._averages.items():
            average.copy_(state[name])


def share_out(shares: list[float], free: list[int], total: int) -> list[int]:
    """Split `total` by `shares`, up to 99% of each layer's free room; the excess goes equally."""
    caps = [int(0.99 * room) for room in free]
    if sum(caps) < total:
        caps = free
    wanted = [share * total for share in shares]
    while (excess := sum(max(w - cap, 0) for w, cap in zip(wanted, caps, strict=True))) > 0:
        open_layers = sum(w < cap for w, cap in zip(wanted, caps, strict=True))
        wanted = [
            w + excess / open_layers if w < cap else cap
            for w, cap in zip(wanted, caps, strict=True)
        ]
    return apportion(wanted, total)


class RegrowFanIn(PruningScheduler):
    """SRigL: RigL at a constant fan-in, which switches off units with few salient weights."""

    pattern = FanIn()
    sparsity: float
    budget: Budget
    revives = True
    sees_rows = True
    uses_gradients = True
    may_use_loss = False

    def __init__(
        self, schedule: Schedule, sparsity: float, budget: BudgetLike, min_salient: float
    ) -> None:
        super().__init__(schedule)
        check_fraction("min_salient", min_salient)
        self.sparsity = sparsity
        self.budget = as_budget(budget)
        self.min_salient = min_salient

    def prepare(self, network: Network) -> None:
        super().prepare(network)
        self._quotas = quotas_of(self.budget, network, self.sparsity)

    def update(self, network: Network, amount: float) -> Masks:
        magnitudes = scores.evaluate(scores.magnitude, network)
        gradients, masks = scores.evaluate(scores.gradient, network), {}
        counts = _counts(network.masks[name] for name in gradients)
        for (name, gradient), count in zip(gradients.items(), counts, strict=True):
            drop, grow = (
                magnitudes[name].flatten(1),
                within_bounds(gradient, name, network).flatten(1),
            )
            active, quota = network.masks[name].flatten(1), self._quotas[name,]
            dropped = math.floor(amount * count)
            live = torch.ones(len(active), 1, dtype=torch.bool, device=active.device)
            if name != network.output_layer and self.min_salient > 0:
                salient = _survivors(drop, active, count - dropped) | top_count([grow], dropped)[0]
                live = self._live_rows(salient, quota)
            fan_in = quota // live.sum()
            eligible = active & live
            staying = eligible.count_nonzero().clamp(max=count - dropped)
            survivors = _survivors(drop, eligible, staying)
            survivors &= top_per_row(drop.masked_fill(~survivors, -math.inf), fan_in)
            masks[name] = _refill(grow, survivors, live * fan_in).reshape(gradient.shape)
        return masks

    def _live_rows(self, salient: Tensor, quota: int) -> Tensor:
        """Mark the units with enough salient weights, and more if too few to hold the quota."""
        rows, width = salient.shape
        counts = salient.sum(1, keepdim=True)
        bar = max(1, math.floor(self.min_salient * (quota // rows)))
        enough_to_hold_quota = math.ceil(quota / width)
        return top_count([counts.float()], (counts >= bar).sum().clamp(min=enough_to_hold_quota))[0]
