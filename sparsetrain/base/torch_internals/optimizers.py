"""Private parts of `torch.optim`."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def fires_step_hooks(kind: type[Optimizer]) -> bool:
    """Whether PyTorch has wrapped this class's `step` in the function that fires the hooks."""
    return bool(getattr(kind.step, "hooked", False))


def takes_step_hooks(optimizer: Optimizer) -> bool:
    """Whether step hooks fire. They do not on a wrapper that skipped Optimizer's constructor."""
    return fires_step_hooks(type(optimizer)) and "_optimizer_step_pre_hooks" in vars(optimizer)


def step_hooks(optimizer: Optimizer, before: bool) -> list[int]:
    """The ids of the handles of the optimizer's own step hooks, in the order in which they run."""
    hooks = optimizer._optimizer_step_pre_hooks if before else optimizer._optimizer_step_post_hooks
    return list(hooks)


def takes_state_hooks(optimizer: Optimizer) -> bool:
    return "_optimizer_state_dict_post_hooks" in vars(optimizer)


def lr_scheduler_lists(scheduler: object) -> Iterator[tuple[str, list[Any]]]:
    """Yield a scheduler's lists that have an entry for each parameter group, with their names.

    The lists of the schedulers that it chains are included.
    """
    for name in ("base_lrs", "lr_lambdas", "_last_lr", "min_lrs", "max_lrs"):
        if isinstance(values := getattr(scheduler, name, None), list):
            yield name, values
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from lr_scheduler_lists(inner)


def fused_step_overflowed(optimizer: Optimizer) -> bool:
    """Whether a GradScaler has told a fused optimizer to skip the step that it is in."""
    overflow = getattr(optimizer, "found_inf", None)
    return overflow is not None and bool(overflow)


def fused_gradient_scale(optimizer: Optimizer) -> Tensor | None:
    """The loss scale that a GradScaler has left for a fused optimizer to divide by."""
    return getattr(optimizer, "grad_scale", None)


def clear_fused_gradient_scale(optimizer: Optimizer) -> None:
    vars(optimizer)["grad_scale"] = None
