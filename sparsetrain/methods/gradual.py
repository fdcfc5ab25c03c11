"""Methods that start dense and prune while they train. A pruned weight is stored as zero."""

from sparsetrain.durations import Duration
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.parts.budgets import BudgetLike
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.patterns import Pattern, Rows, Units, as_pattern
from sparsetrain.sparsity.parts.prune import Prune
from sparsetrain.sparsity.parts.schedules import Alternating, Cubic
from sparsetrain.sparsity.parts.scores import Score
from sparsetrain.sparsity.parts.slimming import SlimGroups, SlimRows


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
    """Start dense, and prune the smallest weights gradually during training (GMP).

    At a share p of the way from `start` to `end`, the sparsity is `sparsity` × (1 − (1 − p)³), so
    most weights go early. A pruned weight never returns, and after `end` the masks stay fixed.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers, such as `"uniform"`.
        pattern: The shape that the masks must have, such as `"2:4"` or `"block4x4"`.
        score: What to rank the weights by in place of their magnitude. The highest are kept.
        start: When pruning starts, in steps, epochs or a share of the run.
        end: When the full sparsity is reached.
        interval: The time between mask updates. By default 100 steps, or fewer in a short run.

    Reference:
        Zhu and Gupta 2017, [To prune, or not to prune](https://arxiv.org/abs/1710.01878)

    Examples:
        >>> model = nn.Linear(10, 10)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> sparsifier = st.sparsify(model, optimizer, st.methods.gmp(0.8, start=0, end=2))
        >>> for _ in range(3):
        ...     optimizer.step()
        ...     print(sparsifier.report().sparsity, end=" ")
        0.7 0.8 0.8
    """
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
    """Alternate between sparse and dense phases of training (AC/DC).

    Training is dense until `start`, alternates until `end`, is dense until `final`, and is sparse
    from there on. A sparse phase begins by pruning the smallest weights. A dense phase begins by
    releasing them at zero and clearing the optimizer's momentum. The default times are those of the
    paper's ImageNet runs, as shares of the run.

    Args:
        sparsity: The fraction of the masked weights to prune.
        budget: How the kept weights are shared out among the layers, such as `"uniform"`.
        pattern: The shape that the masks must have, such as `"2:4"` or `"block4x4"`.
        start: When the first sparse phase begins, in steps, epochs or a share of the run.
        phase: The length of each alternating phase.
        end: When the alternation stops.
        final: When the last sparse phase begins.
        seed_moments: Whether to keep Adam from taking oversized steps on revived weights.

    Reference:
        Peste et al. 2021, [AC/DC](https://arxiv.org/abs/2106.12379)

    Examples:
        >>> model = nn.Linear(10, 10)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> method = st.methods.acdc(0.9, start=2, phase=1, end=5, final=7)
        >>> sparsifier = st.sparsify(model, optimizer, method)
        >>> for _ in range(8):
        ...     optimizer.step()
        ...     print(sparsifier.report().sparsity, end=" ")
        0.0 0.9 0.0 0.9 0.0 0.0 0.9 0.9
    """
    phases = Alternating(start, phase, end, final)
    prune = Prune(sparsity, "magnitude", budget, pattern, phases, revives=True)
    return Method(prune, restart_momentum=True, seed_moments=seed_moments)


def slimming(
    sparsity: float = 0.5,
    *,
    pattern: str | Pattern = "channel",
    penalty: float = 1e-4,
    at: Duration = "50%",
    initial_scale: float | None = None,
) -> Method:
    """Prune whole channels by the scales of their norm layers (network slimming).

    Until `at`, an L1 penalty pushes the scales towards zero. Then all channels are ranked together
    by the mean |scale| of their norms, and the lowest are pruned from every layer that writes or
    reads them. Each group keeps at least one, and a group with no norm keeps all. It needs
    `example=` in `st.sparsify`, to find the groups.

    Args:
        sparsity: The fraction of the channels to prune, and not of the weights.
        pattern: `"channel"`, a name such as `"channel8"` for widths in multiples, or `"rows"`.
        penalty: The strength of the L1 penalty.
        at: When to prune, in steps (`500`), epochs (`"2ep"`) or a share of the run (`"75%"`).
        initial_scale: A value to start every penalised scale at. The authors use 0.5.

    Reference:
        Liu et al. 2017, [Network Slimming](https://arxiv.org/abs/1708.06519)

    Examples:
        >>> model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
        >>> model[1].weight.data = torch.tensor([0.1, 0.9, 0.8, 0.2])
        >>> method = st.methods.slimming(0.5, at=0)
        >>> sparsifier = st.sparsify(model, None, method, example=torch.ones(2, 3))
        >>> sparsifier.masks["0.weight"].any(1).tolist()
        [False, True, True, False]
    """
    parsed = as_pattern(pattern)
    if isinstance(parsed, Rows):
        return Method(SlimRows(sparsity, parsed, penalty, at, initial_scale))
    if not isinstance(parsed, Units) or "head" in parsed.kinds:
        raise UsageError(f"Slimming prunes channels, so it cannot take pattern={pattern!r}.")
    return Method(SlimGroups(sparsity, parsed, penalty, at, initial_scale))
