"""Methods that prune once: at initialisation, or after training."""

from collections.abc import Mapping
from typing import Annotated, Literal

from torch import Tensor

from sparsetrain.durations import Duration
from sparsetrain.key_roles import added
from sparsetrain.sparsity.parts.budgets import BudgetLike
from sparsetrain.sparsity.parts.calibrated import Blocks, SparseGPT, Wanda
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.narrowing import Narrowing
from sparsetrain.sparsity.parts.patterns import Pattern
from sparsetrain.sparsity.parts.schedulers import Fixed, Prune
from sparsetrain.sparsity.parts.schedules import Once
from sparsetrain.sparsity.parts.scores import Score, snip_with_batch_norm


def dense() -> Method:
    """No masks at all."""
    return Method()


def small_dense(sparsity: float) -> Narrowing:
    """A narrower dense network with as many parameters as a sparse one would keep."""
    return Narrowing(sparsity)


def fixed(masks: Mapping[str, Tensor]) -> Method:
    """The given masks, on the named tensors only."""
    return Method(Fixed(masks))


def magnitude(
    sparsity: float,
    budget: BudgetLike = "global",
    *,
    pattern: str | Pattern = "unstructured",
    score: str | Score = "magnitude",
    at: Duration = 0,
) -> Method:
    """Prune the smallest weights in one shot (Han et al. 2015), by default when attached."""
    return Method(Prune(sparsity, score, budget, pattern, Once(at)))


def lamp(sparsity: float, *, pattern: str | Pattern = "unstructured", at: Duration = 0) -> Method:
    """One-shot pruning by the layer-adaptive magnitude score (Lee et al. 2021)."""
    return magnitude(sparsity, pattern=pattern, score="lamp", at=at)


def random(
    sparsity: float,
    budget: BudgetLike = "global",
    *,
    pattern: str | Pattern = "unstructured",
    at: Duration = 0,
) -> Method:
    """One-shot pruning at random."""
    return magnitude(sparsity, budget, pattern=pattern, score="random", at=at)


def snip(
    sparsity: float,
    budget: BudgetLike = "global",
    *,
    pattern: str | Pattern = "unstructured",
    init: str | None = None,
    batch_norm: Annotated[Literal["train", "eval"] | None, added(older=None)] = None,
) -> Method:
    """Prune at initialisation by |weight × gradient| (Lee et al. 2019). Needs `loss=`.

    `batch_norm` is the mode to score in. By default it is the model's; the authors' is `"eval"`.
    """
    return Method(Prune(sparsity, snip_with_batch_norm(batch_norm), budget, pattern), init=init)


def grasp(
    sparsity: float,
    budget: BudgetLike = "global",
    *,
    pattern: str | Pattern = "unstructured",
    init: str | None = None,
) -> Method:
    """Prune at initialisation to preserve gradient flow (Wang et al. 2020). Needs `loss=`."""
    return Method(Prune(sparsity, "grasp", budget, pattern), init=init)


def synflow(
    sparsity: float,
    budget: BudgetLike = "global",
    *,
    pattern: str | Pattern = "unstructured",
    iterations: int = 100,
    init: str | None = None,
) -> Method:
    """Prune at initialisation by synaptic flow (Tanaka et al. 2020). Needs `example=`."""
    return Method(Prune(sparsity, "synflow", budget, pattern, iterations=iterations), init=init)


def obd(
    sparsity: float,
    budget: BudgetLike = "global",
    *,
    pattern: str | Pattern = "unstructured",
    at: Duration = 0,
) -> Method:
    """Optimal Brain Damage (LeCun et al. 1989), with the diagonal of the empirical Fisher matrix.

    It needs a `loss=` that gives one loss for each example.
    """
    return magnitude(sparsity, budget, pattern=pattern, score="obd", at=at)


def wanda(
    sparsity: float,
    budget: BudgetLike = "uniform",
    *,
    pattern: str | Pattern = "unstructured",
    blocks: Blocks = None,
) -> Method:
    """Wanda (Sun et al. 2024): each output keeps its highest |weight| × norm of the input.

    It needs `calibration=`, and goes block by block. `blocks` names them by globs.
    """
    return Method(Wanda(sparsity, budget, pattern, blocks))


def sparsegpt(
    sparsity: float,
    budget: BudgetLike = "uniform",
    *,
    pattern: str | Pattern = "unstructured",
    blocks: Blocks = None,
    damping: float = 0.01,
    block_size: int = 128,
) -> Method:
    """SparseGPT (Frantar and Alistarh 2023): prune, and refit each layer's outputs as it goes.

    It needs `calibration=`, and changes the weights that it keeps. `damping` is a share of the mean
    squared input, and masks are chosen for `block_size` columns at a time.
    """
    return Method(SparseGPT(sparsity, budget, pattern, blocks, damping, block_size))
