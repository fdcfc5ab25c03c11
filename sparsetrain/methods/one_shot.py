"""Methods that prune once: at initialisation, or after training."""

from collections.abc import Mapping
from typing import Literal

from torch import Tensor

from sparsetrain.durations import Duration
from sparsetrain.errors import check_fraction
from sparsetrain.sparsity.parts.budgets import BudgetLike
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.patterns import Pattern
from sparsetrain.sparsity.parts.prune import Prune
from sparsetrain.sparsity.parts.schedulers import Fixed
from sparsetrain.sparsity.parts.schedules import Once
from sparsetrain.sparsity.parts.scores import Score, snip_with_batch_norm


def dense() -> Method:
    """Train without any masks, as the baseline for the other methods.

    `st.sparsify` still returns a `Sparsifier`, which counts steps and reports, so one script can
    serve dense and sparse runs.

    Examples:
        >>> model = nn.Linear(10, 10)
        >>> sparsifier = st.sparsify(model, None, st.methods.dense())
        >>> sparsifier.masks, sparsifier.report().sparsity
        ({}, 0.0)
    """
    return Method()


def small_dense(sparsity: float) -> Method:
    """Narrow a dense network until it has as many parameters as a sparse one would keep.

    This baseline shows whether sparsity does better than simply training a smaller model. It
    changes the architecture and makes no masks, so `st.sparsify` does not take it.

    Args:
        sparsity: The fraction of the masked weights that the sparse network would lose.

    Returns:
        A method whose `width(build)` finds the width factor, where `build(factor)` makes the
            model.

    Reference:
        Evci et al. 2020, [Rigging the Lottery](https://arxiv.org/abs/1911.11134)

    Examples:
        >>> def build(factor):
        ...     return nn.Linear(10, round(100 * factor), bias=False)
        >>> build(st.methods.small_dense(0.75).width(build)).out_features
        25
    """
    check_fraction("sparsity", sparsity)
    method = Method()
    method.narrows_to = sparsity
    return method


def fixed(masks: Mapping[str, Tensor]) -> Method:
    """Apply masks that you already have, and hold them for the whole run.

    Only the named tensors are masked. They need not be conv or linear weights. To keep the zeros of
    a model that was pruned elsewhere, pass `st.nonzero_masks(model)`.

    Args:
        masks: For each tensor's plain name, a bool tensor of its shape that is True where kept.

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> method = st.methods.fixed({"weight": torch.tensor([[True, False, False, True]])})
        >>> sparsifier = st.sparsify(model, None, method)
        >>> model.weight.tolist()
        [[1.0, 0.0, 0.0, 3.0]]
    """
    return Method(Fixed(masks))


def magnitude(
    sparsity: float,
    budget: BudgetLike | None = None,
    *,
    pattern: str | Pattern = "unstructured",
    score: str | Score = "magnitude",
    at: Duration = 0,
) -> Method:
    """Prune the weights of smallest magnitude, once.

    The weights with the highest |weight| are kept, by exact count, and the masks then stay fixed.
    By default it prunes as soon as `st.sparsify` is called, which suits a trained model.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers, such as `"uniform"`.
        pattern: The shape that the masks must have, such as `"2:4"` or `"block4x4"`.
        score: What to rank the weights by in place of their magnitude. The highest are kept.
        at: When to prune, in steps (`500`), epochs (`"2ep"`) or a share of the run (`"75%"`).

    Differences from the paper:
        It prunes by count, and not by a multiple of each layer's standard deviation.

    Reference:
        Han et al. 2015, [Learning both Weights and Connections](https://arxiv.org/abs/1506.02626)

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> sparsifier = st.sparsify(model, None, st.methods.magnitude(0.5))
        >>> model.weight.tolist()
        [[0.0, -4.0, 0.0, 3.0]]
    """
    return Method(Prune(sparsity, score, budget, pattern, Once(at)))


def lamp(sparsity: float, *, pattern: str | Pattern = "unstructured", at: Duration = 0) -> Method:
    """Prune once by the layer-adaptive magnitude score (LAMP).

    A weight's score is its square, divided by the sum of the squares of itself and all larger
    weights in its layer. All layers are ranked together. Within a layer that is the order of
    magnitude, so LAMP in effect chooses each layer's sparsity. Every layer's largest weight scores
    1, so a layer is not emptied just because its weights are small.

    Args:
        sparsity: The fraction of the masked weights to prune.
        pattern: The shape that the masks must have, such as `"2:4"` or `"block4x4"`.
        at: When to prune, in steps (`500`), epochs (`"2ep"`) or a share of the run (`"75%"`).

    Reference:
        Lee et al. 2021,
        [Layer-adaptive Sparsity for the Magnitude-based Pruning](https://arxiv.org/abs/2010.07611)

    Examples:
        >>> model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        >>> model[1].weight.data *= 1e-6
        >>> sparsifier = st.sparsify(model, None, st.methods.lamp(0.75))
        >>> [layer.kept for layer in sparsifier.report().layers]
        [1, 1]
    """
    return magnitude(sparsity, "global", pattern=pattern, score="lamp", at=at)


def random(
    sparsity: float,
    budget: BudgetLike | None = None,
    *,
    pattern: str | Pattern = "unstructured",
    at: Duration = 0,
) -> Method:
    """Prune once at random, as a control for the methods that rank weights.

    Every weight gets a uniform random score. The draw depends on the `seed` of `st.sparsify`, and
    is the same on every device and rank. Under the global budget, each layer ends near the overall
    sparsity.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers, such as `"uniform"`.
        pattern: The shape that the masks must have, such as `"2:4"` or `"block4x4"`.
        at: When to prune, in steps (`500`), epochs (`"2ep"`) or a share of the run (`"75%"`).

    Examples:
        >>> method = st.methods.random(0.9)
        >>> first = st.sparsify(nn.Linear(10, 10), None, method, seed=1).masks["weight"]
        >>> again = st.sparsify(nn.Linear(10, 10), None, method, seed=1).masks["weight"]
        >>> int(first.sum()), torch.equal(first, again)
        (10, True)
    """
    return magnitude(sparsity, budget, pattern=pattern, score="random", at=at)


def snip(
    sparsity: float,
    budget: BudgetLike | None = None,
    *,
    pattern: str | Pattern = "unstructured",
    init: str | None = None,
    batch_norm: Literal["train", "eval"] | None = None,
) -> Method:
    """Prune before training, by how sensitive the loss is to each weight (SNIP).

    The weights with the highest |weight × gradient| are kept, and the masks then stay fixed. The
    gradient is that of `loss=` in `st.sparsify`, which is called on a copy of the model.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers, such as `"uniform"`.
        pattern: The shape that the masks must have, such as `"2:4"` or `"block4x4"`.
        init: `"sparse_fan_in"` or `"signed_constant"` redraws the weights under the first masks.
        batch_norm: The mode of BatchNorm layers while scoring, `"train"` or `"eval"`. By default
            they stay in their present mode. The authors use `"eval"`.

    Differences from the paper:
        Biases stay dense, and the weights that are scored are the ones that then train. The runner
        scores in train mode unless `batch_norm` is `"eval"`, and the two give quite different
        masks.

    Reference:
        Lee et al. 2019, [SNIP](https://arxiv.org/abs/1810.02340)

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> inputs = torch.tensor([9.0, 0.0, 1.0, 1.0])  # The largest weight sees only a zero.
        >>> sparsifier = st.sparsify(model, None, st.methods.snip(0.5), loss=lambda m: m(inputs))
        >>> model.weight.tolist()
        [[1.0, 0.0, 0.0, 3.0]]
    """
    return Method(Prune(sparsity, snip_with_batch_norm(batch_norm), budget, pattern), init=init)


def grasp(
    sparsity: float,
    budget: BudgetLike | None = None,
    *,
    pattern: str | Pattern = "unstructured",
    init: str | None = None,
) -> Method:
    """Prune before training so as to preserve the flow of gradients (GraSP).

    With g the gradient and H the Hessian of `loss=` in `st.sparsify`, the weights with the highest
    signed weight × Hg are kept, and the masks then stay fixed. While scoring, the model's output is
    divided by a temperature of 200, so it must be a tensor of logits or have a `logits` attribute.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers, such as `"uniform"`.
        pattern: The shape that the masks must have, such as `"2:4"` or `"block4x4"`.
        init: `"sparse_fan_in"` or `"signed_constant"` redraws the weights under the first masks.

    Differences from the paper:
        The runner scores on one random batch, and not on ten examples of each class. Linear layers
        are not redrawn for scoring.

    Reference:
        Wang et al. 2020,
        [Picking Winning Tickets Before Training](https://arxiv.org/abs/2002.07376)

    Examples:
        >>> model = nn.Linear(10, 10)
        >>> def loss(model):
        ...     return nn.functional.cross_entropy(model(torch.eye(10)), torch.arange(10))
        >>> st.sparsify(model, None, st.methods.grasp(0.9), loss=loss).report().sparsity
        0.9
    """
    return Method(Prune(sparsity, "grasp", budget, pattern), init=init)


def synflow(
    sparsity: float,
    budget: BudgetLike | None = None,
    *,
    pattern: str | Pattern = "unstructured",
    iterations: int = 100,
    init: str | None = None,
) -> Method:
    """Prune before training, without data, by the flow through each weight (SynFlow).

    A float64 copy of the model, with every parameter made positive, runs on an input of ones. A
    weight's score is |weight × gradient| of the summed output. Pruning goes in rounds that each
    keep the same share of what is left and score afresh, which guards against emptying a layer. It
    needs `example=` in `st.sparsify`, for the shape of the input.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers, such as `"uniform"`.
        pattern: The shape that the masks must have, such as `"2:4"` or `"block4x4"`.
        iterations: The number of rounds.
        init: `"sparse_fan_in"` or `"signed_constant"` redraws the weights under the first masks.

    Reference:
        Tanaka et al. 2020,
        [Pruning neural networks without any data](https://arxiv.org/abs/2006.05467)

    Examples:
        >>> model = nn.Sequential(nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 10))
        >>> method = st.methods.synflow(0.9, iterations=10)
        >>> report = st.sparsify(model, None, method, example=torch.ones(1, 10)).report()
        >>> report.sparsity, report.empty_layers
        (0.9, [])
    """
    return Method(Prune(sparsity, "synflow", budget, pattern, iterations=iterations), init=init)


def obd(
    sparsity: float,
    budget: BudgetLike | None = None,
    *,
    pattern: str | Pattern = "unstructured",
    at: Duration = 0,
) -> Method:
    """Prune once by the estimated rise in the loss (Optimal Brain Damage).

    A weight's score is half its square times the mean, over single examples, of its squared
    gradient. That mean is the diagonal of the empirical Fisher matrix, and stands in for the
    Hessian's. So `loss=` in `st.sparsify` must give one loss for each example, as a vector or from
    a generator. It is called on a copy of the model in eval mode.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers, such as `"uniform"`.
        pattern: The shape that the masks must have, such as `"2:4"` or `"block4x4"`.
        at: When to prune, in steps (`500`), epochs (`"2ep"`) or a share of the run (`"75%"`).

    Reference:
        LeCun et al. 1989,
        [Optimal Brain Damage](https://papers.nips.cc/paper/250-optimal-brain-damage)

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> inputs = torch.tensor([[9.0, 0.0, 1.0, 1.0], [-9.0, 0.0, 1.0, 1.0]])
        >>> sparsifier = st.sparsify(model, None, st.methods.obd(0.5), loss=lambda m: m(inputs))
        >>> model.weight.tolist()
        [[1.0, 0.0, 0.0, 3.0]]
    """
    return magnitude(sparsity, budget, pattern=pattern, score="obd", at=at)
