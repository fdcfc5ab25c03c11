"""Finding out what an unknown optimizer needs, from a few steps on a copy of the model."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from sparsetrain.base.files import checksum
from sparsetrain.base.seeds import seed_every_library
from sparsetrain.errors import UsageError, described
from sparsetrain.sparsity.masking.preservation import preserved_generators
from sparsetrain.training.any_optimizer import AnyOptimizer
from sparsetrain.training.checkpoints import as_reloaded

_STEPS = 3


def needs_closure(recipe: AnyOptimizer, model: nn.Module) -> bool:
    """Whether the optimizer's steps fail, or give other weights, without a closure.

    A signature does not tell: nearly every `step` takes a closure, and SAM's is optional too. The
    trial also refuses an optimizer that cannot step, and warns of one that cannot resume.
    """
    recipe.build(model, fused=False)  # So that a mistake in its options is reported as such.
    trial = partial(_weights_after_steps, recipe, model)
    with preserved_generators(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plain = _outcome(partial(trial, gives_closure=False, resumes=False))
        closed = _outcome(partial(trial, gives_closure=True, resumes=False))
        needed = isinstance(plain, Exception) or (isinstance(closed, str) and closed != plain)
        whole = closed if needed else plain
        if isinstance(whole, Exception):
            raise UsageError(f"optim: {recipe.name} cannot take a step. {described(whole)}")
        resumed = _outcome(partial(trial, gives_closure=needed, resumes=True))
    if isinstance(resumed, UsageError):
        raise resumed
    if resumed != whole:
        warnings.warn(
            f"{recipe.name} does not get all of its state back from its state_dict, so a run that "
            "is resumed will differ from one that is not.",
            stacklevel=1,
        )
    return needed


def set_mode(optimizers: list[Optimizer], mode: str) -> None:
    """Call `train` or `eval` on the optimizers that have it, as schedule-free ones do.

    Those move the weights between a point to train at and a point to evaluate at.
    """
    for optimizer in optimizers:
        if hasattr(optimizer, mode):
            getattr(optimizer, mode)()


def _outcome(trial: Callable[[], str]) -> str | Exception:
    try:
        return trial()
    except Exception as error:  # It is other people's code, which refuses in its own way.
        return error


def _weights_after_steps(
    recipe: AnyOptimizer, model: nn.Module, gives_closure: bool, resumes: bool
) -> str:
    """Train a copy of the model on a toy loss, and return a checksum of its weights.

    With `resumes`, the last step is taken by new optimizers that have loaded the old ones' state.
    """
    model = copy.deepcopy(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def closure() -> Any:
        model.zero_grad()
        with torch.enable_grad():
            loss = torch.stack([(each - 0.1).square().mean() for each in trained]).sum()
            loss.backward()
        return loss

    def started() -> list[Optimizer]:
        set_mode(optimizers := recipe.build(model, fused=False), "train")
        return optimizers

    optimizers = started()
    for step in range(_STEPS):
        if resumes and step == _STEPS - 1:
            states = [
                as_reloaded(each.state_dict(), f"{recipe.name}'s state") for each in optimizers
            ]
            optimizers = started()
            for optimizer, state in zip(optimizers, states, strict=True):
                optimizer.load_state_dict(state)
        seed_every_library(step)
        closure()
        for optimizer in optimizers:
            if gives_closure:
                optimizer.step(closure)
            else:
                optimizer.step()
    return checksum(each.detach().cpu() for each in trained)
