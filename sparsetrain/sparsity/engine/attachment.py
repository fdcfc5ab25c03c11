"""Checking that a method can follow some optimizers, before anything is changed."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS, SGD, Optimizer

from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.engine import packed_state
from sparsetrain.sparsity.engine.following import Following, clock_of
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.stepping import added_parameters, carried_state
from sparsetrain.sparsity.stepping.carried_state import Carried
from sparsetrain.sparsity.stepping.optimizer_state import groups_by_parameter
from sparsetrain.sparsity.stepping.wrappers import Optimizers, as_optimizers


@dataclass(frozen=True)
class Framework:
    """What a callback knows of the framework that it runs in."""

    lr_schedulers: Sequence[Any]
    is_resuming: bool


@dataclass(frozen=True)
class Attachment:
    """The result of checking some optimizers: all that is needed to start following them."""

    optimizers: list[Optimizer]
    clock: list[Optimizer]
    """The optimizers that must all step before a step counts."""
    new_groups: list[added_parameters.NewGroup]
    label: str
    """The key under which this Sparsifier's state is saved in the optimizer's."""
    waiting: Carried | None
    """The Sparsifier's saved state, if the optimizer loaded it before it was followed."""


def checked_attachment(
    model: nn.Module,
    method: Method,
    timeline: Timeline,
    following: Following,
    optimizer: Optimizers,
    masked: Mapping[str, Tensor],
    added: Mapping[Tensor, Sequence[Tensor]],
    framework: Framework | None,
) -> Attachment:
    """Check that `method` can follow `optimizer`, and plan for it without changing anything.

    `masked` holds the masked parameters by name. `added` maps each weight to the parameters that
    the method adds beside it, such as scores.
    """
    optimizers = as_optimizers(optimizer)
    _check_kinds(optimizers, method)
    stepped = {p for each in optimizers for p in groups_by_parameter(each)}
    if optimizers and masked and stepped.isdisjoint(model.parameters()):
        raise UsageError("The optimizer holds none of this model's parameters.")
    new_groups = added_parameters.plan_groups(
        optimizers,
        added,
        lambda group: method.rule.group_options(group, timeline),
        can_extend_schedulers=framework is not None,
    )
    clock = clock_of(optimizers, {*masked.values(), *(p for each in added.values() for p in each)})
    label = following.label_in(clock[0]) if clock else ""
    waiting = carried_state.waiting_in(clock[0], label) if clock else None
    if waiting is not None and not packed_state.is_to_be_loaded(waiting, method, masked):
        waiting = None
    # An optimizer that is followed already has handed its state over when it loaded.
    is_lost = waiting is None and optimizers != following.optimizers
    if framework is not None and framework.is_resuming and is_lost and masked:
        raise UsageError(
            "This checkpoint has no state of the Sparsifier: it was saved without this "
            "callback, or without the optimizer. Load its weights and start a new run."
        )
    return Attachment(optimizers, clock, new_groups, label, waiting)


def _check_kinds(optimizers: list[Optimizer], method: Method) -> None:
    if method.updates_masks and any(isinstance(each, LBFGS) for each in optimizers):
        raise UsageError(
            "LBFGS keeps a history over all weights, which a mask update would invalidate. "
            "Use it with fixed or one-shot masks, or choose another optimizer."
        )
    is_sgd = bool(optimizers) and all(isinstance(each, SGD) for each in optimizers)
    if method.supar and is_sgd:
        raise UsageError("supar's learning rates are derived for Adam, and are wrong for SGD.")
    if method.rule.needs_adam and is_sgd:
        warnings.warn("Under SGD this method's variances hardly move. Use Adam.", stacklevel=1)
    if method.seed_moments and is_sgd:
        warnings.warn(
            "seed_moments does nothing under SGD, which has no second moments.", stacklevel=1
        )
