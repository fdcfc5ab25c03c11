"""Seeing through the wrappers around an optimizer, to the one whose step we can hook.

Accelerate, Lightning and Fabric only pass calls on. Lookahead and SAM step an inner optimizer once
for each step of their own, and may keep state beside it. ZeroRedundancyOptimizer steps one that
holds a part of the parameters, so there the outer one is hooked.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.optim import Optimizer

from sparsetrain.base.torch_internals.optimizers import takes_state_hooks, takes_step_hooks
from sparsetrain.errors import UsageError

Optimizers = Optimizer | Iterable[Optimizer] | None
_WRAPPERS = "_sparsetrain_wrappers"


def as_optimizers(optimizers: Optimizers) -> list[Optimizer]:
    """Find the optimizers to hook inside what a user gave: one optimizer, several or None."""
    if optimizers is None:
        return []
    listed = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
    for optimizer in listed:
        if not isinstance(optimizer, Optimizer):
            raise UsageError(
                f"Expected an optimizer, several or None, not {type(optimizer).__name__}. A "
                "wrapper must be a torch.optim.Optimizer to be followed."
            )
    return list(dict.fromkeys(inner for given in listed for inner in _to_hook(given, [])))


def state_holders(optimizer: Optimizer) -> list[Optimizer]:
    """A hooked optimizer, and those around it or inside it, which may have state of their own."""
    return [optimizer, *vars(optimizer).get(_WRAPPERS, ())]


def savers(optimizer: Optimizer) -> list[Optimizer]:
    """A hooked optimizer and those around it, on any of which a user may call `state_dict`."""
    inside = _inner(optimizer)
    return [
        holder
        for holder in state_holders(optimizer)
        if holder not in inside and takes_state_hooks(holder)
    ]


def scaler_around(optimizer: Optimizer) -> Any:
    """The GradScaler that Accelerate's or Fabric's wrapper steps with, if there is one."""
    for wrapper in state_holders(optimizer)[1:]:
        precision = getattr(vars(wrapper).get("_strategy"), "precision", None)
        if (
            scaler := vars(wrapper).get("scaler") or getattr(precision, "scaler", None)
        ) is not None:
            return scaler
    return None


def _to_hook(optimizer: Optimizer, around: list[Optimizer]) -> Iterator[Optimizer]:
    """Yield the optimizers to hook at or inside this one, and note their wrappers on them."""
    inner = _inner(optimizer)
    is_partitioned = type(optimizer).__name__ == "ZeroRedundancyOptimizer"
    steps_copies = not _parameters([optimizer]) <= _parameters(inner)
    if takes_step_hooks(optimizer) and (is_partitioned or steps_copies or not inner):
        known = vars(optimizer).get(_WRAPPERS, [])
        if others := [holder for holder in (*around, *inner) if holder not in known]:
            vars(optimizer)[_WRAPPERS] = [*known, *others]
        yield optimizer
    elif inner:
        for wrapped in inner:
            yield from _to_hook(wrapped, [*around, optimizer])
    else:
        raise UsageError(
            f"{type(optimizer).__name__} fires no step hooks, since it does not call "
            "Optimizer.__init__, so it cannot be followed. Pass the optimizer that it steps."
        )


def _inner(optimizer: Optimizer) -> list[Optimizer]:
    return list(dict.fromkeys(v for v in vars(optimizer).values() if isinstance(v, Optimizer)))


def _parameters(optimizers: list[Optimizer]) -> set[Any]:
    return {
        p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
    }
