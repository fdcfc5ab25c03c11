"""Sparse training and gradual pruning, in which pruned weights are stored as zero."""

from typing import Annotated

from sparsetrain.durations import Duration
from sparsetrain.errors import UsageError, check_fraction
from sparsetrain.key_roles import added
from sparsetrain.sparsity.parts.budgets import BudgetLike, Global, as_budget
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.mutation import Mutate, Stepped
from sparsetrain.sparsity.parts.patterns import FanIn, Pattern
from sparsetrain.sparsity.parts.regrowth import Redistribute, Regrow, RegrowFanIn
from sparsetrain.sparsity.parts.schedulers import Prune
from sparsetrain.sparsity.parts.schedules import Alternating, Cosine, Cubic
from sparsetrain.sparsity.parts.scores import Score
from sparsetrain.sparsity.parts.slimming import Slim

_LAST_DROP_FRACTION = 0.005


SuPar = Annotated[bool, added(older=False)]


def static(
    sparsity: float,
    budget: BudgetLike = "erk",
    *,
    pattern: str | Pattern = "unstructured",
    init: str | None = None,
    supar: SuPar = False,
) -> Method:
    """One random mask from the start."""
    return Method(Prune(sparsity, "random", budget, pattern), init=init, supar=supar)


def gmp(
    sparsity: float,
    budget: BudgetLike = "uniform",
    *,
    pattern: str | Pattern = "unstructured",
    score: str | Score = "magnitude",
    start: Duration = "20%",
    end: Duration = "75%",
    interval: Duration | None = None,
) -> Method:
    """Gradual magnitude pruning on a cubic schedule (Zhu and Gupta 2017). No weight returns."""
    return Method(Prune(sparsity, score, budget, pattern, Cubic(start, end, interval)))


def acdc(
    sparsity: float,
    budget: BudgetLike = "global",
    *,
    pattern: str | Pattern = "unstructured",
    start: Duration = "10%",
    phase: Duration = "5%",
    end: Duration = "75%",
    final: Duration = "85%",
    seed_moments: bool = False,
) -> Method:
    """AC/DC (Peste et al. 2021): sparse and dense phases alternate from `start` to `end`.

    Training is then dense until `final`, and sparse from there on.
    """
    phases = Alternating(start, phase, end, final)
    prune = Prune(sparsity, "magnitude", budget, pattern, phases, revives=True)
    return Method(prune, restart_momentum=True, seed_moments=seed_moments)


def slimming(
    sparsity: float = 0.5,
    *,
    penalty: float = 1e-4,
    at: Duration = "50%",
    initial_scale: float | None = None,
) -> Method:
    """Network slimming (Liu et al. 2017): train with an L1 `penalty` on the norms' scales.

    It then prunes the share `sparsity` of all channels, by those scales. Needs `example=`.
    """
    return Method(Slim(sparsity, penalty, at, initial_scale))


def rigl(
    sparsity: float,
    budget: BudgetLike = "erk",
    *,
    pattern: str | Pattern = "unstructured",
    score: str | Score = "magnitude",
    grow: str | Score = "gradient",
    drop_fraction: float = 0.3,
    end: Duration = "75%",
    interval: Duration | None = None,
    init: str | None = None,
    seed_moments: bool = False,
    supar: SuPar = False,
) -> Method:
    """RigL (Evci et al. 2020): drop the smallest weights, grow the largest dense gradients."""
    return Method(
        Prune(sparsity, "random", budget, pattern),
        Regrow(Cosine(drop_fraction, end, interval), grow, score, pattern),
        init=init,
        seed_moments=seed_moments,
        supar=supar,
    )


def set(
    sparsity: float,
    budget: BudgetLike = "erk",
    *,
    pattern: str | Pattern = "unstructured",
    score: str | Score = "magnitude",
    drop_fraction: float = 0.3,
    end: Duration = "75%",
    interval: Duration | None = None,
    init: str | None = None,
    seed_moments: bool = False,
    supar: SuPar = False,
) -> Method:
    """SET (Mocanu et al. 2018), on RigL's schedule: drop the smallest weights, grow at random."""
    return Method(
        Prune(sparsity, "random", budget, pattern),
        Regrow(Cosine(drop_fraction, end, interval), "random", score, pattern),
        init=init,
        seed_moments=seed_moments,
        supar=supar,
    )


def snfs(
    sparsity: float,
    budget: BudgetLike = "uniform",
    *,
    pattern: str | Pattern = "unstructured",
    momentum: float = 0.9,
    drop_fraction: float = 0.5,
    end: Duration = "100%",
    interval: Duration | None = None,
    init: str | None = None,
    seed_moments: bool = False,
) -> Method:
    """Sparse momentum (Dettmers and Zettlemoyer 2019), which moves weights between layers."""
    schedule = Cosine(drop_fraction, end, interval, _LAST_DROP_FRACTION)
    return Method(
        Prune(sparsity, "random", budget, pattern),
        Redistribute(schedule, momentum, pattern),
        init=init,
        seed_moments=seed_moments,
    )


def srigl(
    sparsity: float,
    budget: BudgetLike = "erk",
    *,
    min_salient: float = 0.3,
    drop_fraction: float = 0.3,
    end: Duration = "75%",
    interval: Duration | None = None,
    init: str | None = None,
    seed_moments: bool = False,
) -> Method:
    """SRigL (Lasby et al. 2024): RigL at a constant fan-in.

    A unit is switched off while its salient weights are under `min_salient` of the first fan-in.
    """
    return Method(
        Prune(sparsity, "random", budget, FanIn()),
        RegrowFanIn(Cosine(drop_fraction, end, interval), sparsity, budget, min_salient),
        init=init,
        seed_moments=seed_moments,
    )


def granet(
    sparsity: float,
    budget: BudgetLike = "global",
    *,
    pattern: str | Pattern = "unstructured",
    initial_sparsity: float = 0.0,
    drop_fraction: float = 0.5,
    start: Duration = 0,
    end: Duration = "70%",
    interval: Duration | None = None,
    seed_moments: bool = False,
) -> Method:
    """GraNet (Liu et al. 2021): gradual pruning, with drop and regrowth to the end of the run."""
    check_fraction("sparsity", sparsity)
    check_fraction("initial_sparsity", initial_sparsity)
    if initial_sparsity > sparsity:
        raise UsageError(f"initial_sparsity={initial_sparsity} exceeds sparsity={sparsity}.")
    first, reached = [], 0.0
    if initial_sparsity:
        first_budget = "erk" if as_budget(budget) == Global() else budget
        first = [Prune(initial_sparsity, "random", first_budget, pattern)]
        reached = initial_sparsity / sparsity
    ramp = Cubic(start, end, interval, initial=reached)
    drops = Cosine(drop_fraction, "100%", floor=_LAST_DROP_FRACTION, paced_by=ramp)
    return Method(
        *first,
        Prune(sparsity, "magnitude", budget, pattern, ramp),
        Regrow(drops, pattern=pattern, round_up=True),
        seed_moments=seed_moments,
    )


def mest(
    sparsity: float,
    budget: BudgetLike = "uniform",
    *,
    mutation: float | None = None,
    soft: bool = False,
    gradient_weight: float = 0.01,
    end: Duration = "75%",
    interval: Duration | None = None,
) -> Method:
    """MEST (Yuan et al. 2021): drop by |weight| + `gradient_weight` × |gradient|, grow at random.

    `mutation` is the share of all of a layer's entries that move, by default a fifth of the
    density. With `soft`, the network trains that much denser until `end`.
    """
    check_fraction("sparsity", sparsity)
    check_fraction("mutation", mutation := (1 - sparsity) / 5 if mutation is None else mutation)
    if mutation > (sparsity if soft else 1 - sparsity):
        raise UsageError(
            f"mutation={mutation} is more than there is to move at sparsity={sparsity}."
        )
    mutate = Mutate(Stepped(mutation, end, interval), sparsity, budget, gradient_weight, soft)
    return Method(Prune(sparsity, "random", budget), mutate)
