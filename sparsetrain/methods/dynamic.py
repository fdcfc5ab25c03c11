"""Sparse training, with a static mask or with weights that are dropped and regrown."""

from dataclasses import replace

from sparsetrain.durations import Duration
from sparsetrain.errors import UsageError, check_fraction
from sparsetrain.sparsity.parts.budgets import BudgetLike, Global, as_budget
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.mutation import Mutate, Stepped
from sparsetrain.sparsity.parts.patterns import FanIn, Pattern
from sparsetrain.sparsity.parts.prune import Prune
from sparsetrain.sparsity.parts.regrowth import Redistribute, Regrow, RegrowFanIn
from sparsetrain.sparsity.parts.schedules import Cosine, Cubic, affordable_interval
from sparsetrain.sparsity.parts.scores import Score

#: Where the cosine decay of the drop fraction ends in the authors' code for SNFS and GraNet.
_LAST_DROP_FRACTION = 0.005


def static(
    sparsity: float,
    budget: BudgetLike = "erk",
    *,
    pattern: str | Pattern = "unstructured",
    init: str | None = None,
    supar: bool = False,
) -> Method:
    """Train under one random mask that never changes.

    The mask is drawn when `st.sparsify` is called, from its `seed`. This is the baseline for `set`
    and `rigl`, which start from the same mask and then move it.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers, such as `"uniform"`.
        pattern: The shape that the masks must have, such as `"2:4"` or `"block4x4"`.
        init: `"sparse_fan_in"` or `"signed_constant"` redraws the weights under the first masks.
        supar: Whether to scale each layer's initial weights and Adam's steps by its density.

    Reference:
        Evci et al. 2020, [Rigging the Lottery](https://arxiv.org/abs/1911.11134)

    Examples:
        >>> model = nn.Sequential(nn.Linear(100, 20), nn.Linear(20, 10))
        >>> sparsifier = st.sparsify(model, None, st.methods.static(0.9))
        >>> [(layer.kept, layer.total) for layer in sparsifier.report().layers]
        [(176, 2000), (44, 200)]
    """
    return Method(Prune(sparsity, "random", budget, pattern), init=init, supar=supar)


def rigl(
    sparsity: float,
    budget: BudgetLike = "erk",
    *,
    pattern: str | Pattern = "unstructured",
    score: str | Score = "magnitude",
    grow: str | Score = "gradient",
    drop_fraction: float = 0.3,
    end: Duration = "75%",
    interval: Duration | None = "auto",
    init: str | None = None,
    seed_moments: bool = False,
    supar: bool = False,
) -> Method:
    """Train sparse from the start, and grow weights where the gradient is largest (RigL).

    The first masks are random. At each update, every layer drops its smallest weights and grows as
    many where the dense gradient is largest, so its count never changes. New weights start at zero.
    The dense gradient is needed only on the steps of an update.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers, such as `"uniform"`.
        pattern: The shape that the masks must have, such as `"2:4"` or `"block4x4"`.
        score: What to rank the kept weights by. The lowest are dropped.
        grow: What to rank the other positions by. The highest are grown.
        drop_fraction: The share of kept weights that an update drops, before its cosine decay.
        end: When the drop fraction reaches 0 and updates stop.
        interval: The time between mask updates. By default 100 steps, or fewer in a short run, as
            far as the updates' dense gradients then add no more than 5% to its FLOPs.
        init: `"sparse_fan_in"` or `"signed_constant"` redraws the weights under the first masks.
        seed_moments: Whether to keep Adam from taking oversized steps on revived weights.
        supar: Whether to scale each layer's initial weights and Adam's steps by its density.

    Differences from the paper:
        An update follows the optimizer step instead of replacing it, so the first comes after one
        interval. No noise is added to the scores.

    Reference:
        Evci et al. 2020, [Rigging the Lottery](https://arxiv.org/abs/1911.11134)

    Examples:
        >>> model = nn.Linear(10, 10)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> method = st.methods.rigl(0.8, interval=1)
        >>> sparsifier = st.sparsify(model, optimizer, method, total_steps=100)
        >>> model(torch.randn(4, 10)).square().sum().backward()
        >>> optimizer.step()
        >>> sparsifier.last_update.step, sparsifier.report().sparsity
        (1, 0.8)
    """
    return Method(
        Prune(sparsity, "random", budget, pattern),
        Regrow(_cosine(drop_fraction, end, interval, sparsity), grow, score, pattern),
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
    supar: bool = False,
) -> Method:
    """Train sparse from the start, and grow weights at random (SET).

    The first masks are random. At each update, every layer drops its smallest weights and grows as
    many at random, starting at zero. It needs no dense gradient. This is the form in the RigL
    paper, with RigL's schedule.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers, such as `"uniform"`.
        pattern: The shape that the masks must have, such as `"2:4"` or `"block4x4"`.
        score: What to rank the kept weights by. The lowest are dropped.
        drop_fraction: The share of kept weights that an update drops, before its cosine decay.
        end: When the drop fraction reaches 0 and updates stop.
        interval: The time between mask updates. By default 100 steps, or fewer in a short run.
        init: `"sparse_fan_in"` or `"signed_constant"` redraws the weights under the first masks.
        seed_moments: Whether to keep Adam from taking oversized steps on revived weights.
        supar: Whether to scale each layer's initial weights and Adam's steps by its density.

    Reference:
        Mocanu et al. 2018, [Sparse Evolutionary Training](https://arxiv.org/abs/1707.04780)

    Examples:
        >>> model = nn.Linear(10, 10)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> method = st.methods.set(0.8, interval=1)
        >>> sparsifier = st.sparsify(model, optimizer, method, total_steps=100, seed=0)
        >>> optimizer.step()
        >>> sparsifier.last_update.grown > 0, sparsifier.report().sparsity
        (True, 0.8)
    """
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
    """Train sparse from the start, and move weights between layers (sparse momentum, SNFS).

    It keeps a running average of the dense gradient, and so needs that gradient at every step. At
    each update, every layer drops its smallest weights. The freed places are shared out in
    proportion to each layer's mean |average| over its kept weights, and a layer grows where
    |average| is largest. Only the total count stays the same.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the weights of the first, random masks are shared out among the layers.
        pattern: `"unstructured"`, or blocks such as `"block4x4"`.
        momentum: The share of the running average that is carried over at each step.
        drop_fraction: The share of kept weights that an update drops, before its cosine decay.
        end: When the drop fraction reaches 0.005 and updates stop.
        interval: The time between mask updates. By default 100 steps, or fewer in a short run.
        init: `"sparse_fan_in"` or `"signed_constant"` redraws the weights under the first masks.
        seed_moments: Whether to keep Adam from taking oversized steps on revived weights.

    Differences from the paper:
        Counts are exact, the average is kept apart from the optimizer's momentum, and grown weights
        start without momentum. The paper updates once an epoch, as `interval="1ep"` does.

    Reference:
        Dettmers and Zettlemoyer 2019,
        [Sparse Networks from Scratch](https://arxiv.org/abs/1907.04840)

    Examples:
        >>> model = nn.Sequential(nn.Linear(10, 10), nn.Linear(10, 10))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> method = st.methods.snfs(0.8, interval=1)
        >>> sparsifier = st.sparsify(model, optimizer, method, total_steps=100)
        >>> model(torch.randn(4, 10)).square().sum().backward()
        >>> optimizer.step()
        >>> sparsifier.last_update.step, sparsifier.report().sparsity
        (1, 0.8)
    """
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
    interval: Duration | None = "auto",
    init: str | None = None,
    seed_moments: bool = False,
) -> Method:
    """Train as RigL does, with the same number of inputs to every unit of a layer (SRigL).

    At each update, a position is salient if RigL would keep it for its magnitude, or if its
    gradient is among the largest. Units with too few salient positions are switched off, except in
    the output layer, and the others share the layer's weights equally. The fan-in is rounded down,
    so the result can be slightly sparser than asked.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers. It cannot be `"global"`.
        min_salient: The salient positions that a unit needs, as a share of the first fan-in. At 0,
            no unit is switched off.
        drop_fraction: The share of kept weights that an update drops, before its cosine decay.
        end: When the drop fraction reaches 0 and updates stop.
        interval: The time between mask updates. By default 100 steps, or fewer in a short run, as
            far as the updates' dense gradients then add no more than 5% to its FLOPs.
        init: `"sparse_fan_in"` or `"signed_constant"` redraws the weights under the first masks.
        seed_moments: Whether to keep Adam from taking oversized steps on revived weights.

    Differences from the paper:
        Updates are timed as in `rigl`. A unit with too many weights loses its smallest.

    Reference:
        Lasby et al. 2024,
        [Dynamic Sparse Training with Structured Sparsity](https://arxiv.org/abs/2305.02299)

    Examples:
        >>> method = st.methods.srigl(0.7)
        >>> sparsifier = st.sparsify(nn.Linear(10, 4), None, method, total_steps=100)
        >>> sparsifier.masks["weight"].sum(1).tolist()
        [3, 3, 3, 3]
    """
    return Method(
        Prune(sparsity, "random", budget, FanIn()),
        RegrowFanIn(_cosine(drop_fraction, end, interval, sparsity), sparsity, budget, min_salient),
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
    interval: Duration | None = "auto",
    seed_moments: bool = False,
) -> Method:
    """Prune gradually, and also drop and regrow weights throughout the run (GraNet).

    From `start` to `end`, an update prunes by magnitude on the cubic schedule of `gmp`. Until the
    end of the run, every layer also drops its smallest weights and grows as many where the dense
    gradient is largest, as in `rigl`.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers, such as `"uniform"`.
        pattern: The shape that the masks must have, such as `"2:4"` or `"block4x4"`.
        initial_sparsity: The sparsity of a random mask to start from. Under the global budget, that
            mask follows ERK.
        drop_fraction: The share of kept weights that an update drops, before its cosine decay.
        start: When pruning starts, in steps, epochs or a share of the run.
        end: When the full sparsity is reached.
        interval: The time between mask updates. By default 100 steps, or fewer in a short run, as
            far as the updates' dense gradients then add no more than 5% to its FLOPs.
        seed_moments: Whether to keep Adam from taking oversized steps on revived weights.

    Reference:
        Liu et al. 2021,
        [Boosting Pruning Plasticity with Neuroregeneration](https://arxiv.org/abs/2106.10404)

    Examples:
        >>> model = nn.Linear(10, 10)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> method = st.methods.granet(0.9, initial_sparsity=0.5, end=2)
        >>> sparsifier = st.sparsify(model, optimizer, method, total_steps=100)
        >>> model(torch.randn(4, 10)).square().sum().backward()
        >>> optimizer.step()
        >>> sparsifier.report().sparsity  # Half of the time, and 7/8 of the way from 0.5 to 0.9.
        0.85
    """
    check_fraction("sparsity", sparsity)
    check_fraction("initial_sparsity", initial_sparsity)
    if initial_sparsity > sparsity:
        raise UsageError(f"initial_sparsity={initial_sparsity} exceeds sparsity={sparsity}.")
    first, reached = [], 0.0
    if initial_sparsity:
        first_budget = "erk" if as_budget(budget) == Global() else budget
        first = [Prune(initial_sparsity, "random", first_budget, pattern)]
        reached = initial_sparsity / sparsity
    ramp = Cubic(start, end, None if interval == "auto" else interval, initial=reached)
    # On the default ramp, the run's mean sparsity lies four fifths of the way to the final one.
    drops = _cosine(drop_fraction, "100%", interval, 0.2 * initial_sparsity + 0.8 * sparsity)
    drops = replace(drops, floor=_LAST_DROP_FRACTION, paced_by=ramp)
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
    """Train sparse from the start, without ever computing a dense gradient (MEST).

    The first masks are random. At each update, every layer drops the kept weights with the lowest
    |weight| + `gradient_weight` × |gradient|, and grows as many at random. Half as many move in the
    last quarter before `end`.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers. It cannot be `"global"`.
        mutation: The share of all of a layer's entries, kept or not, that an update moves. By
            default it is a fifth of the density.
        soft: Whether to grow past the budget by `mutation`, and train that much denser until the
            next update. This is the paper's EM&S.
        gradient_weight: How much the gradient counts in the choice of weights to drop.
        end: When the last update comes. It leaves the masks at exactly `sparsity`.
        interval: The time between mask updates. By default 100 steps, or fewer in a short run.

    Differences from the paper:
        No training examples are dropped. The default `gradient_weight` is unverified.

    Reference:
        Yuan et al. 2021, [MEST](https://arxiv.org/abs/2110.14032)

    Examples:
        >>> model = nn.Linear(10, 10)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> method = st.methods.mest(0.8, mutation=0.1, interval=1)
        >>> sparsifier = st.sparsify(model, optimizer, method, total_steps=100)
        >>> model(torch.randn(4, 10)).square().sum().backward()
        >>> optimizer.step()
        >>> sparsifier.last_update
        MaskUpdate(step=1, pruned=10, grown=10)
    """
    check_fraction("sparsity", sparsity)
    if mutation is None:
        mutation = (1 - sparsity) / 5
    check_fraction("mutation", mutation)
    if mutation > (sparsity if soft else 1 - sparsity):
        raise UsageError(
            f"mutation={mutation} is more than there is to move at sparsity={sparsity}."
        )
    mutate = Mutate(Stepped(mutation, end, interval), sparsity, budget, gradient_weight, soft)
    return Method(Prune(sparsity, "random", budget), mutate)


def _cosine(fraction: float, end: Duration, interval: Duration | None, sparsity: float) -> Cosine:
    """Make the schedule of a method whose every update costs a dense gradient."""
    if interval == "auto":
        return Cosine(fraction, end, shortest=affordable_interval(sparsity))
    return Cosine(fraction, end, interval)
