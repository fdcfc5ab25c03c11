"""Methods in which a pruned weight keeps a stored value, and can return with it."""

import math
from collections.abc import Callable, Mapping

from torch import Tensor

from sparsetrain.durations import Duration
from sparsetrain.errors import UsageError, check_at_least, suggest
from sparsetrain.methods.calibrated import ria, sparsegpt, wanda
from sparsetrain.sparsity.parts import rules
from sparsetrain.sparsity.parts.budgets import BudgetLike
from sparsetrain.sparsity.parts.calibrated import Calibrated
from sparsetrain.sparsity.parts.learned_pattern import GumbelMasks, LikeliestMasks, MaskLearning
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.patterns import NOfM, Pattern, Transposable, as_pattern
from sparsetrain.sparsity.parts.prune import Prune
from sparsetrain.sparsity.parts.schedules import Cubic
from sparsetrain.sparsity.parts.soft_rules import GaussianNoise, KlPenalty, SoftStraightThrough

#: MaskLLM has a logit for each mask of a group. 4:8 has 70, and 8:16 would have 12,870.
_MOST_CANDIDATES = 128
_CALIBRATED_PRIORS: dict[str, Callable[..., Method]] = {
    "sparsegpt": sparsegpt,
    "wanda": wanda,
    "ria": ria,
}


def dpf(
    sparsity: float,
    budget: BudgetLike = "global",
    *,
    pattern: str | Pattern = "unstructured",
    start: Duration = 0,
    end: Duration = "75%",
    interval: Duration = 16,
) -> Method:
    """Prune gradually while the pruned weights go on learning (dynamic pruning with feedback).

    The forward pass uses the masked weights, but every stored weight takes the dense gradient. Each
    update ranks the stored weights by magnitude, so a pruned one that has grown returns. The
    sparsity rises on the cubic schedule of `gmp`, and updates go on after `end`. With
    `end=0, interval=1` it is plain straight-through magnitude pruning.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers, such as `"uniform"`.
        pattern: The shape that the masks must have, such as `"2:4"` or `"block4x4"`.
        start: When pruning starts, in steps, epochs or a share of the run.
        end: When the full sparsity is reached.
        interval: The time between mask updates. The default is unverified against the paper.

    Reference:
        Lin et al. 2020, [Dynamic Model Pruning with Feedback](https://arxiv.org/abs/2006.07253)

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> sparsifier = st.sparsify(model, optimizer, st.methods.dpf(0.5, end=0, interval=1))
        >>> model(torch.tensor([-90.0, 0.0, 0.0, 0.0])).backward()  # Only a pruned weight matters.
        >>> optimizer.step()
        >>> model.weight.tolist()
        [[10.0, -4.0, 0.0, 0.0]]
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
    """Run on the largest weights, and train a wider set of them (Top-KAST).

    The forward pass uses the largest weights, at the full sparsity from the first step. In each
    layer a wider set of the largest weights takes the gradient, so that pruned ones can grow and
    return. All others keep their stored values unchanged.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers, such as `"uniform"`.
        pattern: The shape that the masks must have, such as `"2:4"` or `"block4x4"`.
        backward_sparsity: The fraction of each layer that does not learn. It cannot exceed
            `sparsity`. By default it is 0.5, or `sparsity` if that is lower.
        explore: Whether the optimizer's weight decay is 1/density times as strong on the weights
            that learn but are pruned. Without weight decay it does nothing, so the runner's default
            decay is then 1e-4. The factor is unverified against the paper. SparseML has 1/sparsity.
        interval: The time between mask updates.

    Reference:
        Jayakumar et al. 2020, [Top-KAST](https://arxiv.org/abs/2106.03517)

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> sparsifier = st.sparsify(model, optimizer, st.methods.topkast(0.75))
        >>> model(torch.ones(4)).backward()
        >>> model.weight.tolist(), model.weight.grad.tolist()
        ([[0.0, -4.0, 0.0, 0.0]], [[0.0, 1.0, 0.0, 1.0]])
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
    """Train N:M sparse from the start, with a straight-through gradient (SR-STE).

    The forward pass uses the N largest of every M stored weights along the inputs. Every stored
    weight takes the dense gradient, and pruned ones also decay, which keeps the masks from flipping
    back and forth.

    Args:
        sparsity: The fraction of each layer to prune. An N:M pattern implies it.
        pattern: The shape that the masks must have, such as `"2:4"` or `"block4x4"`.
        pruned_decay: This times a pruned weight is added to its gradient. At 0, training is plain
            straight-through.
        interval: The time between mask updates.

    Reference:
        Zhou et al. 2021, [Learning N:M Fine-grained Structured Sparse Neural
        Networks](https://arxiv.org/abs/2102.04010)

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> sparsifier = st.sparsify(model, None, st.methods.srste(pattern="2:4"))
        >>> model(torch.ones(4)).backward()
        >>> model.weight.tolist(), model.weight.grad.tolist()
        ([[0.0, -4.0, 0.0, 3.0]], [[1.0, 1.0, 1.0, 1.0]])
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
    """Train N:M sparse through a soft threshold, so that weights never jump (S-STE).

    In the forward pass, each group of M weights shrinks towards zero by its largest pruned
    magnitude. So a weight is near zero when it enters or leaves the mask. One scale for each
    tensor, fitted at the start and then fixed, makes up for the shrinkage. Every stored weight
    takes the dense gradient. Unlike in the paper, the output's gradient is not sparsified.

    Args:
        sparsity: The pattern implies it. If it is given, it must agree.
        pattern: An N:M pattern.
        transposable: Whether the masks are 2:4 along the outputs too. It needs the 2:4 pattern.
        interval: The time between mask updates.

    Reference:
        Hu et al. 2024, [S-STE](https://arxiv.org/abs/2409.09099)

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> sparsifier = st.sparsify(model, None, st.methods.sste())
        >>> [round(value, 1) for value in model.weight[0].tolist()]  # Shrunk by 2, scaled by 2.2.
        [0.0, -4.4, 0.0, 2.2]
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
    """Let each layer learn its own pruning threshold (STR, also `st.methods.str`).

    The forward pass uses sign(weight) × max(|weight| − sigmoid(logit), 0), with one learned logit
    for each layer. Weight decay pulls a negative logit towards 0, which raises the threshold. So
    the sparsity is an outcome of training, and cannot be set. The logits join your optimizer, so
    call `st.sparsify` before you build a learning-rate scheduler or DDP.

    Args:
        logit: The logit that every layer starts with.
        logit_decay: The weight decay of the logits. A larger one ends sparser. The default is
            derived for SGD from `total_steps=`, the learning rate and the momentum.

    Reference:
        Kusupati et al. 2020,
        [Soft Threshold Weight Reparameterization](https://arxiv.org/abs/2002.03231)

    Examples:
        >>> model = nn.Linear(3, 1)
        >>> model.weight.data = torch.tensor([[0.25, -1.0, 2.0]])
        >>> sparsifier = st.sparsify(model, None, st.methods.soft_threshold(logit=0.0))
        >>> model.weight.tolist()  # The threshold is sigmoid(0) = 0.5.
        [[0.0, -0.5, 1.5]]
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
    """Keep the weights that move away from zero during fine-tuning (movement pruning).

    Each weight has a score that starts at 0 and learns straight through the mask, so it rises while
    the gradient pushes the weight away from zero. The highest scores are kept. The sparsity rises
    on the cubic schedule of `gmp`, and updates go on after `end`. The scores join your optimizer,
    so call `st.sparsify` before you build a learning-rate scheduler or DDP. This is the paper's
    top-k form, and not its soft one.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers, such as `"uniform"`.
        pattern: The shape that the masks must have, such as `"2:4"` or `"block4x4"`.
        score_lr: The learning rate of the scores.
        start: When pruning starts, in steps, epochs or a share of the run.
        end: When the full sparsity is reached.
        interval: The time between mask updates.

    Reference:
        Sanh et al. 2020, [Movement Pruning](https://arxiv.org/abs/2005.07683)

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> sparsifier = st.sparsify(model, optimizer, st.methods.movement(0.5, start=0, end=1))
        >>> model(torch.tensor([-1.0, -1.0, -1.0, 1.0])).backward()
        >>> optimizer.step()
        >>> sparsifier.masks["weight"].tolist()  # The two largest weights were shrinking.
        [[True, False, True, False]]
    """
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
    """Learn which weights to keep, and never train the weights themselves (edge-popup).

    Each weight has a score that starts at random and learns straight through the mask. After every
    step, those with the highest |score| are kept. All of the model's own parameters, biases and
    norms included, stop learning. (The paper's networks have no biases or norm scales.) The scores
    join your optimizer, so call `st.sparsify` before you build a learning-rate scheduler or DDP.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers, such as `"uniform"`.
        pattern: The shape that the masks must have, such as `"2:4"` or `"block4x4"`.
        init: How to redraw the weights. `method=edge_popup` passes `"signed_constant"`.

    Reference:
        Ramanujan et al. 2020,
        [What's Hidden in a Randomly Weighted Neural Network?](https://arxiv.org/abs/1911.13299)

    Examples:
        >>> model = nn.Linear(8, 8)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> method = st.methods.edge_popup(0.5, init="signed_constant")
        >>> sparsifier = st.sparsify(model, optimizer, method)
        >>> model(torch.randn(4, 8)).sum().backward()
        >>> optimizer.step()
        >>> model.weight.abs().unique().tolist()  # Every kept weight is still at ±0.5.
        [0.0, 0.5]
    """
    prune = Prune(sparsity, rules.learned, budget, pattern, _always(1), revives=True)
    return Method(prune, rule=rules.Supermask(), init=init)


def maskllm(
    pattern: str | Pattern = "2:4",
    *,
    prior: str | Mapping[str, Tensor] | None = None,
    prior_strength: float = 3.0,
    logit_lr: float = 5e-4,
    weight_reward: float = 1e-5,
) -> Method:
    """Learn N:M masks for trained weights, which stay as they are (MaskLLM).

    Each group of M weights has a logit for each mask that it may have. Training uses the mean of
    those masks under softmax((scale × logits + Gumbel noise) / temperature). Over the run the scale
    rises from 100 to 500, and the temperature falls from 4 to 0.05. Evaluation and the result use
    the mask of the largest logit. The logits join your optimizer, which must be like Adam, so call
    `st.sparsify` before you build a learning-rate scheduler or DDP. At 2:4, they and their state
    take 24 bytes for each weight. They have weight decay only under AdamW.

    Args:
        pattern: An N:M pattern.
        prior: The masks to start near. `"sparsegpt"`, as in the paper, `"wanda"` and `"ria"` find
            them from `calibration=` in `st.sparsify`, and leave the weights as they were. You can
            also give masks by name, as `under(masks)` does. The default is `"magnitude"`, also for
            a tensor that is given no mask.
        prior_strength: A logit starts as noise of deviation 0.01, and gains this many deviations
            for each entry that its mask shares with the prior. At 0 there is no prior.
        logit_lr: The learning rate of the logits.
        weight_reward: The loss falls by this times the sum of the squared masked weights. The
            factor fades to 0 over the run.

    Reference:
        Fang et al. 2024, [MaskLLM](https://arxiv.org/abs/2409.17481)

    Examples:
        >>> model = nn.Linear(4, 1, bias=False)
        >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> method = st.methods.maskllm(logit_lr=0.02)
        >>> sparsifier = st.sparsify(model, optimizer, method, total_steps=20, seed=0)
        >>> for _ in range(20):
        ...     optimizer.zero_grad()
        ...     model(torch.ones(4)).neg().backward()  # The loss rewards a large sum.
        ...     optimizer.step()
        >>> model.eval().weight.tolist()
        [[0.0, 0.0, 2.0, 3.0]]
    """
    pattern = as_pattern(pattern)
    if type(pattern) is not NOfM or pattern.n == pattern.m:
        raise UsageError("maskllm needs an N:M pattern, such as 2:4.")
    if (count := math.comb(pattern.m, pattern.n)) > _MOST_CANDIDATES:
        raise UsageError(
            f"Under {pattern.n}:{pattern.m}, maskllm would need {count:,} logits for each group. "
            "Use a pattern with fewer masks, such as 2:4 or 4:8."
        )
    check_at_least("prior_strength", prior_strength, 0)
    check_at_least("logit_lr", logit_lr, 0)
    check_at_least("weight_reward", weight_reward, 0)
    rule = GumbelMasks(pattern, logit_lr, weight_reward)
    return MaskLearning(LikeliestMasks(pattern, _prior(prior, pattern), prior_strength), rule=rule)


def _prior(
    prior: str | Mapping[str, Tensor] | None, pattern: NOfM
) -> Mapping[str, Tensor] | Calibrated:
    if not isinstance(prior, str):
        return prior or {}
    if prior == "magnitude":
        return {}
    if prior not in _CALIBRATED_PRIORS:
        names = ["magnitude", *_CALIBRATED_PRIORS]
        raise UsageError(f"maskllm has no prior {prior!r}. {suggest(prior, names)}")
    (scheduler,) = _CALIBRATED_PRIORS[prior](pattern.sparsity, pattern=pattern).schedulers
    assert isinstance(scheduler, Calibrated)
    return scheduler


def variational_dropout(
    *,
    kl_weight: float = 1.0,
    start: Duration = "2.5%",
    end: Duration = "10%",
    threshold: float = 3.0,
    noise_lr: float | None = None,
) -> Method:
    """Learn each weight's noise, and prune the noisiest (sparse variational dropout).

    Each weight learns a variance σ². Training is dense and noisy, and a KL term rewards more noise.
    In eval mode, a weight is pruned once log(σ² / weight²) reaches `threshold`, so the sparsity is
    an outcome of training. It needs Adam, and `training_examples=` in `st.sparsify`. Call that
    before you build a learning-rate scheduler or DDP. A training pass counts as two dense ones in
    the FLOPs. The learning rate follows your schedule, and not the paper's.

    Args:
        kl_weight: The final weight of the KL term. A higher one ends sparser.
        start: When the KL term starts to rise from 0, in steps, epochs or a share of the run.
        end: When it reaches `kl_weight`.
        threshold: The value of log(σ² / weight²) at which a weight is pruned.
        noise_lr: The learning rate of the log-variances. By default it is that of the weights.

    Reference:
        Molchanov et al. 2017,
        [Variational Dropout Sparsifies Deep Neural Networks](https://arxiv.org/abs/1701.05369)

    Examples:
        >>> model = nn.Linear(2, 1)
        >>> model.weight.data = torch.tensor([[1.0, 1e-4]])  # Each log-variance starts at -10.
        >>> method = st.methods.variational_dropout()
        >>> sparsifier = st.sparsify(model, None, method, total_steps=100, training_examples=1000)
        >>> model.eval().weight.tolist()
        [[1.0, 0.0]]
    """
    return Method(KlPenalty(kl_weight, start, end), rule=GaussianNoise(threshold, noise_lr))


def _always(interval: Duration) -> Cubic:
    """Make a schedule that is at the full sparsity at once, and updates at every interval."""
    return Cubic(interval=interval, continues=True)
