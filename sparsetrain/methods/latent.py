"""Methods in which a pruned weight keeps a stored value, and can return with it."""

from sparsetrain.durations import Duration
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.parts import rules
from sparsetrain.sparsity.parts.budgets import BudgetLike
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.patterns import NOfM, Pattern, Transposable, as_pattern
from sparsetrain.sparsity.parts.schedulers import Prune
from sparsetrain.sparsity.parts.schedules import Cubic
from sparsetrain.sparsity.parts.soft_rules import GaussianNoise, KlPenalty, SoftStraightThrough


def dpf(
    sparsity: float,
    budget: BudgetLike = "global",
    *,
    pattern: str | Pattern = "unstructured",
    start: Duration = 0,
    end: Duration = "75%",
    interval: Duration = 16,
) -> Method:
    """Pruning with feedback (Lin et al. 2020): pruned weights keep learning, and can return.

    With `end=0, interval=1` it is plain straight-through magnitude pruning.
    """
    ramp = Cubic(start, end, interval, continues=True)
    prune = Prune(sparsity, "magnitude", budget, pattern, ramp, revives=True)
    return Method(prune, rule=rules.StraightThrough())


def topkast(
    sparsity: float,
    budget: BudgetLike = "uniform",
    *,
    pattern: str | Pattern = "unstructured",
    backward_sparsity: float | None = None,
    explore: bool = True,
    interval: Duration = 1,
) -> Method:
    """Top-KAST (Jayakumar et al. 2020): a wider set than the forward one learns.

    `backward_sparsity` is 0.5 by default, or `sparsity` if that is lower.
    """
    prune = Prune(sparsity, "magnitude", budget, pattern, _always(interval), revives=True)
    backward = min(sparsity, 0.5) if backward_sparsity is None else backward_sparsity
    if backward > sparsity:
        raise UsageError(f"backward_sparsity={backward} must not exceed sparsity={sparsity}.")
    return Method(prune, rule=rules.WiderSet(backward, explore))


def srste(
    sparsity: float | None = None,
    *,
    pattern: str | Pattern = "2:4",
    pruned_decay: float = 2e-4,
    interval: Duration = 1,
) -> Method:
    """SR-STE (Zhou et al. 2021): straight-through N:M training, with decay on pruned weights.

    An N:M pattern implies the sparsity.
    """
    pattern = as_pattern(pattern)
    if sparsity is None:
        if not isinstance(pattern, NOfM):
            raise UsageError("srste needs a sparsity when its pattern is not N:M.")
        sparsity = pattern.sparsity
    prune = Prune(sparsity, "magnitude", "uniform", pattern, _always(interval), revives=True)
    return Method(prune, rule=rules.StraightThrough(pruned_decay))


def sste(
    sparsity: float | None = None,
    *,
    pattern: str | Pattern = "2:4",
    transposable: bool = False,
    interval: Duration = 1,
) -> Method:
    """S-STE (Hu et al. 2024): N:M training through a soft threshold, which has no jumps.

    With `transposable`, the masks are 2:4 along the outputs too.
    """
    pattern = as_pattern(pattern)
    if not isinstance(pattern, NOfM) or pattern.n == pattern.m:
        raise UsageError("sste needs an N:M pattern, such as 2:4.")
    if transposable and (pattern.n, pattern.m) != (2, 4):
        raise UsageError("Transposable masks are 2:4.")
    pattern = Transposable() if transposable else pattern
    sparsity = pattern.sparsity if sparsity is None else sparsity
    prune = Prune(sparsity, "magnitude", "uniform", pattern, _always(interval), revives=True)
    return Method(prune, rule=SoftStraightThrough(pattern))


def soft_threshold(*, logit: float = -5.0, logit_decay: float | None = None) -> Method:
    """STR (Kusupati et al. 2020): each layer learns a threshold, so sparsity is an outcome.

    The threshold starts at `sigmoid(logit)`. A larger `logit_decay` ends sparser.
    """
    return Method(rule=rules.SoftThreshold(logit, logit_decay))


def movement(
    sparsity: float,
    budget: BudgetLike = "uniform",
    *,
    pattern: str | Pattern = "unstructured",
    score_lr: float = 0.01,
    start: Duration = "10%",
    end: Duration = "75%",
    interval: Duration = 1,
) -> Method:
    """Movement pruning (Sanh et al. 2020): keep the weights that move away from zero."""
    ramp = Cubic(start, end, interval, continues=True)
    prune = Prune(sparsity, rules.learned, budget, pattern, ramp, revives=True)
    return Method(prune, rule=rules.Movement(score_lr))


def edge_popup(
    sparsity: float = 0.5,
    budget: BudgetLike = "uniform",
    *,
    pattern: str | Pattern = "unstructured",
    init: str | None = None,
) -> Method:
    """Edge-popup (Ramanujan et al. 2020): learn a mask over weights that never change."""
    prune = Prune(sparsity, rules.learned, budget, pattern, _always(1), revives=True)
    return Method(prune, rule=rules.Supermask(), init=init)


def variational_dropout(
    *,
    kl_weight: float = 1.0,
    start: Duration = "2.5%",
    end: Duration = "10%",
    threshold: float = 3.0,
    noise_lr: float | None = None,
) -> Method:
    """Sparse variational dropout (Molchanov et al. 2017), for which sparsity is an outcome.

    The KL term rises from `start` to `end`, and a higher `kl_weight` ends sparser. It needs Adam,
    and `training_examples=`. `noise_lr` gives the variances a learning rate of their own.
    """
    return Method(KlPenalty(kl_weight, start, end), rule=GaussianNoise(threshold, noise_lr))


def _always(interval: Duration) -> Cubic:
    """At the full sparsity from the start, and recomputed at every interval."""
    return Cubic(interval=interval, continues=True)
