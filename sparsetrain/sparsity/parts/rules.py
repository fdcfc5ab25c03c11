"""Gradient rules say which weights learn while masked. Each brings its own kind of Mask."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError, check_at_least, check_fraction
from sparsetrain.sparsity.masking.latent_mask import LatentMask
from sparsetrain.sparsity.masking.mask import Mask, straight_through
from sparsetrain.sparsity.parts.budgets import kept_count
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.scores import Scores, on_device, without_loss
from sparsetrain.sparsity.parts.selection import top_count
from sparsetrain.sparsity.stepping.optimizer_state import Group


@dataclass(frozen=True)
class GradientRule:
    """The rule that only kept weights learn, and the base of the other rules.

    Under this rule, pruned weights are stored as 0. For another, set `keeps_pruned_values` in a
    subclass, and return a `LatentMask` from `parametrization`.

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> method = st.parts.Method(st.parts.Prune(0.5), rule=st.parts.GradientRule())
        >>> sparsifier = st.sparsify(model, None, method)
        >>> model(torch.ones(4)).backward()
        >>> model.weight.grad.tolist()
        [[0.0, 1.0, 0.0, 1.0]]
    """

    trains_weights = True
    """Whether the model's own parameters learn at all."""
    keeps_pruned_values = False
    """Whether a pruned entry keeps its stored value, and so can return with it."""
    learns_masks = False
    """Whether the rule learns the masks itself, so that they move with or without a scheduler."""
    needs_adam = False
    """Whether it is made for optimizers that normalise their steps, and does little under SGD."""

    @property
    def needs_weight_decay(self) -> bool:
        """Whether a part of the rule acts only through the optimizer's weight decay."""
        return False

    def trains(self, name: str) -> bool:
        """Whether the model's own parameter of this name goes on learning."""
        return self.trains_weights

    def parametrization(self, weight: Tensor, generator: torch.Generator) -> Mask:
        """Make the mask for one weight. `generator` is for any random starting values."""
        return Mask(weight)

    def group_options(self, weights: Group, timeline: Timeline) -> Group:
        """Return optimizer options for the parameters that the rule adds.

        `weights` is the parameter group of the weights beside them, whose other options they share.
        """
        return {}


@dataclass(frozen=True)
class StraightThrough(GradientRule):
    """The rule that every stored weight takes the dense gradient, pruned or not.

    Pruned weights keep their stored values. For them to return, the scheduler needs `revives=True`.

    Args:
        pruned_decay: This times a pruned weight is added to its gradient at each step.

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> method = st.parts.Method(st.parts.Prune(0.5), rule=st.parts.StraightThrough())
        >>> sparsifier = st.sparsify(model, None, method)
        >>> model(torch.ones(4)).backward()
        >>> model.weight.grad.tolist()
        [[1.0, 1.0, 1.0, 1.0]]
    """

    pruned_decay: float = 0.0
    keeps_pruned_values = True

    def parametrization(self, weight: Tensor, generator: torch.Generator) -> Mask:
        check_at_least("pruned_decay", self.pruned_decay, 0)
        return _StraightThroughMask(weight, self.pruned_decay)


class _StraightThroughMask(LatentMask):
    is_stored_where_kept = True

    def __init__(self, weight: Tensor, pruned_decay: float) -> None:
        super().__init__(weight)
        self.pruned_decay = pruned_decay
        self.edits_gradient = pruned_decay > 0

    def why_dense(self) -> None:
        return None

    def effective(self, weight: Tensor) -> Tensor:
        return straight_through(self.select(weight.detach()), weight)

    def edit_gradient(self, weight: Tensor, gradient: Tensor, group: Group) -> None:
        gradient.add_(weight.masked_fill(self.mask, 0), alpha=self.pruned_decay)


@dataclass(frozen=True)
class WiderSet(GradientRule):
    """Top-KAST's rule, that the kept weights and the largest pruned ones learn.

    All other weights keep their stored values and their optimizer state unchanged.

    Args:
        sparsity: The fraction of each layer that does not learn. Kept weights always learn.
        explore: Whether weight decay is 1/density times as strong on pruned weights that learn.

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> method = st.parts.Method(st.parts.Prune(0.75), rule=st.parts.WiderSet(0.25))
        >>> sparsifier = st.sparsify(model, None, method)
        >>> model(torch.ones(4)).backward()
        >>> model.weight.grad.tolist()
        [[0.0, 1.0, 1.0, 1.0]]
    """

    sparsity: float
    explore: bool = True
    keeps_pruned_values = True

    def parametrization(self, weight: Tensor, generator: torch.Generator) -> Mask:
        check_fraction("backward_sparsity", self.sparsity)
        return _WiderSetMask(weight, self)

    @property
    def needs_weight_decay(self) -> bool:
        return self.explore


class _WiderSetMask(LatentMask):
    is_stored_where_kept = True
    backward_mask: Tensor

    def __init__(self, weight: Tensor, rule: WiderSet) -> None:
        super().__init__(weight)
        self.register_buffer("backward_mask", self.mask.clone())
        self.backward_count = kept_count(weight.numel(), rule.sparsity)
        self.edits_gradient = rule.explore

    def why_dense(self) -> None:
        return None

    def effective(self, weight: Tensor) -> Tensor:
        learning = torch.where(self.backward_mask, weight, 0)
        return straight_through(self.select(weight.detach()), learning)

    def learners(self) -> Tensor:
        return self.backward_mask

    def held(self) -> Tensor:
        return ~self.backward_mask

    def edit_gradient(self, weight: Tensor, gradient: Tensor, group: Group) -> None:
        if not (decay := group.get("weight_decay", 0)):
            return
        extra = decay * (self.mask.numel() / self.mask.count_nonzero().clamp(min=1) - 1)
        penalty = extra * torch.where(self.backward_mask & ~self.mask, weight, 0)
        if group.get("decoupled_weight_decay"):
            weight.sub_(group["lr"] * penalty)
        else:
            gradient.add_(penalty)

    def refresh(self, weight: Tensor) -> None:
        ranked = weight.abs().float().masked_fill(self.mask, math.inf)
        self.backward_mask.data.copy_(top_count([ranked], self.backward_count)[0] | self.mask)


@dataclass(frozen=True)
class Movement(GradientRule):
    """Each weight has a signed score, from 0, that learns straight through the mask."""

    score_lr: float = 0.01
    keeps_pruned_values = learns_masks = True

    def parametrization(self, weight: Tensor, generator: torch.Generator) -> Mask:
        check_at_least("score_lr", self.score_lr, 0)
        return _ScoredMask(weight, torch.zeros_like(weight), absolute=False)

    def group_options(self, weights: Group, timeline: Timeline) -> Group:
        return {"lr": self.score_lr, "weight_decay": 0.0}


@dataclass(frozen=True)
class Supermask(GradientRule):
    """Only scores learn. They start at random, and their absolute values rank the weights."""

    trains_weights = False
    keeps_pruned_values = learns_masks = True

    def parametrization(self, weight: Tensor, generator: torch.Generator) -> Mask:
        bound = 1 / math.sqrt(weight.shape[1:].numel())
        start = torch.empty(weight.shape).uniform_(-bound, bound, generator=generator)
        return _ScoredMask(weight, torch.empty_like(weight).copy_(start), absolute=True)


class _ScoredMask(LatentMask):
    is_stored_where_kept = True

    def __init__(self, weight: Tensor, scores: Tensor, absolute: bool) -> None:
        super().__init__(weight)
        self.scores = nn.Parameter(scores)
        self.absolute = absolute

    def ranking(self) -> Tensor:
        return self.scores.abs() if self.absolute else self.scores

    def why_dense(self) -> None:
        return None

    def effective(self, weight: Tensor) -> Tensor:
        return weight * straight_through(self.mask.to(weight.dtype), self.ranking())


@on_device
@without_loss
def learned(network: Network) -> Scores:
    """The score that `Movement` and `Supermask` learn."""
    masks = network.parametrizations.items()
    return {name: mask.ranking() for name, mask in masks if isinstance(mask, _ScoredMask)}


@dataclass(frozen=True)
class SoftThreshold(GradientRule):
    """STR: each layer's weights shrink by `sigmoid(logit)`, and the logit is learned.

    Only weight decay on the logit raises the threshold. By default it is set from the length of
    the run, so that alone it would take the logit about a third of the way to 0.
    """

    logit: float = -5.0
    logit_decay: float | None = None
    keeps_pruned_values = learns_masks = True

    def parametrization(self, weight: Tensor, generator: torch.Generator) -> Mask:
        return _SoftThresholdMask(weight, self.logit)

    def group_options(self, weights: Group, timeline: Timeline) -> Group:
        if self.logit_decay is not None:
            if not self.logit_decay > 0:
                raise UsageError("logit_decay must be positive: nothing else raises the threshold.")
            return {"weight_decay": self.logit_decay}
        steps = max(timeline.steps("100%", "The default logit_decay"), 1)
        # The learning rate averages half its peak under a cosine schedule, and momentum multiplies
        # its effect. This decay then shrinks the logit to exp(-0.4) of itself over the run.
        mean_lr = float(weights["lr"]) / 2 / (1 - weights.get("momentum", 0))
        return {"weight_decay": 0.4 / (steps * mean_lr) if mean_lr else 0.0}


class _SoftThresholdMask(LatentMask):
    is_derived = may_lag = True

    def __init__(self, weight: Tensor, logit: float) -> None:
        super().__init__(weight)
        self.logit = nn.Parameter(weight.new_full((1, 1), logit))  # Muon takes only matrices.

    def why_dense(self) -> None:
        return None

    def effective(self, weight: Tensor) -> Tensor:
        return weight.sign() * (weight.abs() - self.logit.sigmoid().squeeze()).relu()

    def stored_for(self, values: Tensor) -> Tensor:
        return values + values.sign() * self.logit.detach().sigmoid().squeeze()

    def learners(self) -> Tensor:
        return self.mask

    def refresh(self, weight: Tensor) -> None:
        self.write(weight.abs() > self.logit.detach().sigmoid().squeeze())
