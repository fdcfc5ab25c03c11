"""Finding out what an unknown optimizer needs, from a few steps on a copy of the model."""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsetrain.base.files import checksum
from sparsetrain.base.seeds import seed_every_library
from sparsetrain.errors import UsageError, described, refuse_in_new_runs, suggest, warn
from sparsetrain.sparsity.layers.copying import copy_of
from sparsetrain.sparsity.masking.preservation import preserved_generators
from sparsetrain.training.any_optimizer import AnyOptimizer, own_keys_of
from sparsetrain.training.checkpoints import as_reloaded

_STEPS = 3
_ATTRIBUTES = "sparsetrain_attributes"


@dataclass(frozen=True)
class Handling:
    """How an optimizer must be stepped and saved. The defaults suit those of `torch.optim`."""

    gives_closure: bool = False
    saves_attributes: bool = False
    """Whether it keeps state in attributes, such as a count of steps, and not in its state_dict."""
    resumes_exactly: bool = True

    def state_of(self, optimizer: Optimizer) -> dict[str, Any]:
        if not self.saves_attributes:
            return optimizer.state_dict()
        attributes = {name: value for name, value in vars(optimizer).items() if _is_data(value)}
        return {**optimizer.state_dict(), _ATTRIBUTES: attributes}

    def restore(self, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
        if not self.resumes_exactly or (self.saves_attributes and _ATTRIBUTES not in state):
            refuse_in_new_runs(
                f"{type(optimizer).__name__} keeps state that its state_dict leaves out, so the "
                "resumed run would differ from one that was never stopped."
            )
        optimizer.load_state_dict({k: v for k, v in state.items() if k != _ATTRIBUTES})
        device = optimizer.param_groups[0]["params"][0].device
        for name, value in state.get(_ATTRIBUTES, {}).items():
            setattr(optimizer, name, _on(device, value))


def try_out(recipe: AnyOptimizer, model: nn.Module) -> Handling:
    """Find how to handle an optimizer. Refuses one that cannot step, or that ignores an option.

    A signature does not tell: nearly every `step` takes a closure, and SAM's is optional too. So
    it gets one if its steps fail, or give other weights, without.
    """
    recipe.build(model, fused=False)  # So that a mistake in its options is reported as such.
    trial = partial(_outcome, recipe, model)
    plain, closed = trial(Handling()), trial(Handling(gives_closure=True))
    gives_closure = isinstance(plain, Exception) or (isinstance(closed, str) and closed != plain)
    handling, whole = Handling(gives_closure), closed if gives_closure else plain
    if isinstance(whole, Exception):
        raise UsageError(f"optim: {recipe.name} cannot take a step. {described(whole)}")
    named = [*inspect.signature(recipe.create).parameters, *own_keys_of(recipe.create)]
    for key in recipe.options:
        if key not in named and _ignores(recipe, key, model, handling, whole):
            refuse_in_new_runs(f"{recipe.name} ignores optim.{key}. {suggest(key, named[1:])}")
    for candidate in (handling, replace(handling, saves_attributes=True)):
        if (resumed := trial(candidate, resumes=True)) == whole:
            return candidate
        if isinstance(resumed, UsageError):
            raise resumed
    warn(
        f"{recipe.name} keeps state that its state_dict leaves out. If this run is stopped, the "
        "stage that it is in must start again."
    )
    return replace(handling, resumes_exactly=False)


def set_mode(optimizers: list[Optimizer], mode: str) -> None:
    """Call `train` or `eval` on the optimizers that have it, as schedule-free ones do.

    Those move the weights between a point to train at and a point to evaluate at.
    """
    for optimizer in optimizers:
        if hasattr(optimizer, mode):
            getattr(optimizer, mode)()


def _ignores(
    recipe: AnyOptimizer, key: str, model: nn.Module, handling: Handling, outcome: str
) -> bool:
    """Many optimizers take any keyword, and never read those that they do not know.

    A few steps do not show every effect, so an option also counts as read if the optimizer has a
    default for it, or spells its name in its code.
    """
    without = replace(recipe, options={k: v for k, v in recipe.options.items() if k != key})
    unusable = replace(recipe, options={**recipe.options, key: object()})
    if any(_outcome(other, model, handling) != outcome for other in (without, unusable)):
        return False
    with _without_side_effects():
        optimizers = without.build(model, fused=False)
    # Of a base class only these count, since its helpers may serve a whole library of optimizers.
    members = [getattr(type(made), name) for made in optimizers for name in ("__init__", "step")]
    members += [recipe.create, *(m for made in optimizers for m in vars(type(made)).values())]
    codes = [getattr(inspect.unwrap(m), "__code__", None) for m in filter(callable, members)]
    known = {name for made in optimizers for name in (*vars(made), *made.param_groups[0])}
    return key not in known.union(*map(_texts_in, codes))


def _texts_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple):
        for item in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _texts_in(item)


def _is_data(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return isinstance(value, int | float | Tensor) and not isinstance(value, nn.Parameter)


def _on(device: torch.device, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_on(device, item) for item in value)
    return value.to(device) if isinstance(value, Tensor) else value


@contextmanager
def _without_side_effects() -> Iterator[None]:
    with preserved_generators(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _outcome(
    recipe: AnyOptimizer, model: nn.Module, handling: Handling, resumes: bool = False
) -> str | Exception:
    try:
        with _without_side_effects():
            return _weights_after_steps(recipe, model, handling, resumes)
    except Exception as error:  # It is other people's code, which refuses in its own way.
        return error


def _weights_after_steps(
    recipe: AnyOptimizer, model: nn.Module, handling: Handling, resumes: bool
) -> str:
    """Train a copy of the model on a toy loss, and return a checksum of its weights.

    With `resumes`, the last step is taken by new optimizers that have loaded the old ones' state.
    """
    model = copy_of(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def closure() -> Any:
        model.zero_grad()
        with torch.enable_grad():
            loss = torch.stack([(weight - 0.1).square().mean() for weight in trained]).sum()
            loss.backward()
        return loss

    def started() -> list[Optimizer]:
        set_mode(optimizers := recipe.build(model, fused=False), "train")
        return optimizers

    seed_every_library(0)
    optimizers = started()
    for step in range(_STEPS):
        if resumes and step == _STEPS - 1:
            states = [
                as_reloaded(handling.state_of(old), f"{recipe.name}'s state") for old in optimizers
            ]
            optimizers = started()
            for optimizer, state in zip(optimizers, states, strict=True):
                handling.restore(optimizer, state)
        seed_every_library(step)
        closure()
        for optimizer in optimizers:
            if handling.gives_closure:
                optimizer.step(closure)
            else:
                optimizer.step()
    return checksum(weight.detach().cpu() for weight in trained)
