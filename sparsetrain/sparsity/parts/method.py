"""A method is a list of pruning schedulers and a gradient rule."""

import copy
from collections.abc import Callable, Mapping

from torch import Tensor, nn

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.targets import Globs
from sparsetrain.sparsity.parts.budgets import Budget, FittedBudget
from sparsetrain.sparsity.parts.initialisers import Initialiser, as_initialiser
from sparsetrain.sparsity.parts.narrowing import narrowed_width
from sparsetrain.sparsity.parts.patterns import Pattern, Rows, Units
from sparsetrain.sparsity.parts.prune import Prune
from sparsetrain.sparsity.parts.rules import GradientRule
from sparsetrain.sparsity.parts.schedulers import PruningScheduler


class Method:
    """What `st.sparsify` applies: some pruning schedulers and a gradient rule.

    It holds no training state, so one method can be applied to several models. Its properties, such
    as `is_one_shot` and `takes_any_sparsity`, tell the runner whether it suits a scan or a lottery.

    Args:
        *schedulers: They produce the masks, and must share one pattern. Those that are due at the
            same step run in this order.
        rule: Which weights learn while masked. By default, only the kept ones.
        init: Redraws the masked weights once their first masks are known. It is `"sparse_fan_in"`,
            `"signed_constant"`, or a function of a mask and a generator.
        seed_moments: Whether to start a revived weight's second moment from its first gradient,
            which keeps Adam from taking oversized steps on it.
        restart_momentum: Whether to clear all momentum whenever weights are revived.
        supar: Whether to divide each layer's initial weights by the root of its first density, and
            its optimizer steps by that density. This is [SuPar](https://arxiv.org/abs/2405.15743)
            (Dey et al. 2024), which is derived for Adam.

    Examples:
        >>> first_masks = st.parts.Prune(0.9, "random", "erk")
        >>> method = st.parts.Method(first_masks, st.parts.Regrow(st.parts.Cosine()))
        >>> method.description() == st.methods.rigl(0.9).description()
        True
    """

    #: Whether the masks of `under` limit what it keeps in the tensors that it prunes.
    stays_within_bounds = True

    def __init__(
        self,
        *schedulers: PruningScheduler,
        rule: GradientRule | None = None,
        init: str | Initialiser | None = None,
        seed_moments: bool = False,
        restart_momentum: bool = False,
        supar: bool = False,
    ) -> None:
        self.schedulers = schedulers
        self.rule = rule or GradientRule()
        self.init = None if init is None else as_initialiser(init)
        self.seed_moments = seed_moments
        self.restart_momentum = restart_momentum
        self.supar = supar
        if supar and init is not None:
            raise UsageError(
                "supar and init both set the scale of the initial weights. Choose one."
            )
        self.bounds: Mapping[str, Tensor] = {}
        #: Set by `small_dense`, which narrows the model to the size that this sparsity would leave.
        self.narrows_to: float | None = None
        patterns = {scheduler.pattern for scheduler in schedulers}
        if len(patterns) > 1:
            raise UsageError(f"The schedulers of one method must share a pattern, not {patterns}.")
        self.pattern = patterns.pop() if patterns else Pattern()
        if isinstance(self.pattern, Rows | Units) and any(part.revives for part in schedulers):
            raise UsageError(
                "This method brings pruned weights back, which the channel, head and rows patterns "
                "cannot do: a unit without its bias and norm scale gets no gradient. Use gmp or "
                "magnitude."
            )

    def under(self, masks: Mapping[str, Tensor]) -> "Method":
        """Return this method, starting from `masks` and never keeping an entry that they prune.

        Its sparsity is still the total. A mask on a tensor that it does not prune stays as it is.
        """
        if self.is_dense:
            raise UsageError("A dense method prunes nothing. To keep masks, use methods.fixed.")
        bounded = copy.copy(self)
        bounded.bounds = masks
        return bounded

    def width(
        self, build: Callable[[float], nn.Module], include: Globs | None = None, exclude: Globs = ()
    ) -> float:
        """Find the width factor to train with, where `build(factor)` makes the model.

        It is 1 for every method but `small_dense`. `include` and `exclude` say which tensors the
        sparse model that it stands for would prune, as in `st.sparsify`.
        """
        if self.narrows_to is None:
            return 1.0
        return narrowed_width(build, self.narrows_to, include, exclude)

    def with_sparsity(self, sparsity: float, budget: Budget | None = None) -> "Method":
        """Return a copy with another sparsity and, if given, budget. See `takes_any_sparsity`."""
        method = self._copy()
        (scheduler,) = method.schedulers
        scheduler.sparsity, scheduler.budget = sparsity, budget or scheduler.budget
        return method

    def in_one_iteration(self) -> "Method":
        """This method with each score computed once, or itself if that is so already.

        Its masks are poor, but it finds the same mistakes in a config at a fraction of the cost.
        """
        method = self._copy()
        iterated = [p for p in method.schedulers if isinstance(p, Prune) and p.iterations > 1]
        for prune in iterated:
            prune.iterations = 1
        return method if iterated else self

    def _copy(self) -> "Method":
        method = copy.copy(self)
        method.schedulers = tuple(map(copy.copy, self.schedulers))
        return method

    @property
    def budgets(self) -> list[Budget]:
        return [scheduler.budget for scheduler in self.schedulers if scheduler.budget is not None]

    @property
    def takes_any_sparsity(self) -> bool:
        """Whether it prunes given weights once, to a sparsity that `with_sparsity` can set."""
        if not self.is_one_shot or self.sets_initial_values:
            return False
        return len(self.schedulers) == 1 and self.schedulers[0].sparsity is not None

    @property
    def needs_trained_weights(self) -> bool:
        """Whether its masks mean nothing if it is applied to a model that is not trained."""
        return any(scheduler.needs_trained_weights for scheduler in self.schedulers)

    @property
    def refits_weights(self) -> bool:
        """Whether pruning changes the kept weights too, as SparseGPT does."""
        return any(scheduler.refits_weights for scheduler in self.schedulers)

    @property
    def uses_initial_weights(self) -> bool:
        return any(scheduler.uses_initial_weights for scheduler in self.schedulers)

    @property
    def edits_gradients(self) -> bool:
        """Whether a scheduler adds a penalty's gradient in each step."""
        return any(scheduler.edits_gradients for scheduler in self.schedulers)

    @property
    def needs_calibration(self) -> bool:
        """Whether it needs `calibration=` in `st.sparsify`."""
        return any(scheduler.needs_calibration for scheduler in self.schedulers)

    @property
    def sets_initial_values(self) -> bool:
        """Whether it is for training from scratch, and would spoil trained weights."""
        by_scheduler = any(scheduler.sets_initial_values for scheduler in self.schedulers)
        return self.init is not None or self.supar or by_scheduler

    @property
    def is_dense(self) -> bool:
        """Whether it makes no masks."""
        return not self.schedulers and not self.keeps_pruned_values

    @property
    def keeps_pruned_values(self) -> bool:
        """Whether pruned entries keep their stored values. Otherwise they are stored as 0."""
        return self.rule.keeps_pruned_values

    @property
    def updates_masks(self) -> bool:
        """Whether the masks may change once training has begun."""
        return self.rule.learns_masks or any(part.updates_masks for part in self.schedulers)

    def description(self) -> str:
        """Describe the parts and the sparsity. A saved state fits only if this is the same."""
        parts = [" ".join(map(str, scheduler.description())) for scheduler in self.schedulers]
        parts.append(type(self.rule).__name__)
        if self.supar:
            parts.append("SuPar")
        return ", ".join(parts)

    @property
    def works_on_shards(self) -> bool:
        """Whether it runs under FSDP2, where only one layer is gathered at a time."""
        if self.keeps_pruned_values or isinstance(self.pattern, Rows | Units):
            return False
        if self.init or self.supar or self.bounds or self.uses_initial_weights:
            return False
        if any(isinstance(budget, FittedBudget) for budget in self.budgets):
            return False
        return all(scheduler.works_by_layer for scheduler in self.schedulers)

    @property
    def may_use_loss(self) -> bool:
        """Whether a score may call `loss`. Any score of the user's own is assumed to."""
        return any(scheduler.may_use_loss for scheduler in self.schedulers)

    @property
    def is_one_shot(self) -> bool:
        """Whether the method prunes at the start, and then leaves its zeros as they are."""
        return bool(self.schedulers) and not (self.updates_masks or self.keeps_pruned_values)
