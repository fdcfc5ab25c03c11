"""Trying one training step to see what it really changes."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.names import named_tensors, unwrap
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.masking.preservation import (
    preserved_buffers,
    preserved_generators,
    put_back,
)
from sparsetrain.sparsity.stepping.hooks import listeners_of
from sparsetrain.sparsity.stepping.optimizer_state import (
    FIRST_MOMENTS,
    Group,
    entry_state,
    groups_by_parameter,
)
from sparsetrain.sparsity.stepping.wrappers import Optimizers, as_optimizers

_OTHER_CAUSE = "something else: an optimizer that mixes entries, or a write in the step"


@dataclass(frozen=True)
class Drift:
    """Entries of one tensor that looked pruned or frozen, and moved."""

    name: str
    kind: Literal["zero", "gradient-masked"]
    moved: int
    candidates: int
    largest: float
    causes: tuple[str, ...]

    def __str__(self) -> str:
        what = "zeros" if self.kind == "zero" else "entries with a zero gradient"
        return (
            f"{self.name}: {self.moved:,} of {self.candidates:,} {what} moved, by up to "
            f"{self.largest:.3g}, because of {' and '.join(self.causes)}."
        )


@dataclass(frozen=True)
class Audit:
    """What one step did. Print it for plain words."""

    drifts: tuple[Drift, ...]
    no_gradient: tuple[str, ...]
    not_in_optimizer: tuple[str, ...]
    changed_buffers: tuple[str, ...]
    stepped: bool

    def __str__(self) -> str:
        lines = [str(drift) for drift in self.drifts]
        if not self.stepped:
            lines.append(
                "optimizer.step() never ran: it was not called, or a GradScaler skipped it."
            )
        elif not lines:
            lines.append("Every zero, and every entry with a zero gradient, stayed as it was.")
        for label, names in (
            ("These parameters get no gradient", self.no_gradient),
            ("These parameters are missing from the optimizer", self.not_in_optimizer),
            ("These buffers changed", self.changed_buffers),
        ):
            if names:
                lines.append(f"{label}: {', '.join(names)}.")
        return "\n".join(lines)


def audit(
    model: nn.Module, optimizer: Optimizers, step: Callable[[], object], *, also: Sequence[Any] = ()
) -> Audit:
    """Run one training step, report which entries it moved against expectation, and undo it.

    It looks for zeros, and entries with a zero gradient, that change all the same, and names the
    cause. So it can check masking or freezing that was written without this library. Momentum
    builds up over steps, so audit an optimizer that has already taken some.

    Args:
        model: The model that the step trains.
        optimizer: The optimizer or optimizers that it steps.
        step: A function without arguments that takes one whole training step.
        also: Other objects that the step advances, such as a learning-rate scheduler or a
            GradScaler. They are restored through `state_dict` and `load_state_dict`.

    Returns:
        The findings, in `drifts`, `no_gradient`, `not_in_optimizer` and `changed_buffers`.

    Examples:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
        >>> def step():
        ...     model(torch.tensor([1.0, 0.0])).backward()
        ...     optimizer.step()
        >>> print(st.audit(model, optimizer, step))
        weight: 1 of 1 entries with a zero gradient moved, by up to ..., because of weight decay.
    """
    if not callable(step):
        raise UsageError(f"audit needs a function that takes one training step, not {step!r}.")
    model, optimizers = unwrap(model), as_optimizers(optimizer)
    parameters = named_tensors(model)
    held = [p for owner in optimizers for p in groups_by_parameter(owner)]
    before = {p: p.detach().clone() for p in dict.fromkeys([*model.parameters(), *held])}
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    owners = {p: owner for owner in optimizers for p in groups_by_parameter(owner)}
    groups = {p: group for owner in optimizers for p, group in groups_by_parameter(owner).items()}
    momenta = {p: _has_momentum(owner, p) for p, owner in owners.items()}
    gradients: dict[Tensor, Tensor] = {}
    stepped: list[Optimizer] = []

    def record(stepping: Optimizer, *_: object) -> None:
        stepped.append(stepping)
        for p in parameters.values():
            if p.grad is not None and (p not in owners or owners[p] is stepping):
                gradients[p] = p.grad.detach().to_dense().clone()

    with _undone(model, optimizers, also, before) as cleanup:
        for owner in optimizers:
            cleanup.callback(owner.register_step_post_hook(record).remove)
        step()
        if not stepped:
            gradients = {p: p.grad.to_dense() for p in parameters.values() if p.grad is not None}
        drifts: list[Drift] = []
        for name, p in parameters.items():
            decays = p in groups and _decays(groups[p])
            drifts += _drifts(name, before[p], p.detach(), gradients.get(p), momenta.get(p), decays)
        changed = [
            name
            for name, buffer in model.named_buffers()
            if name not in buffers or not torch.equal(buffer, buffers[name])
        ]
    trained = {name: p for name, p in parameters.items() if p.requires_grad}
    return Audit(
        drifts=tuple(drifts),
        no_gradient=tuple(name for name, p in trained.items() if p not in gradients),
        not_in_optimizer=tuple(name for name, p in trained.items() if p not in owners),
        changed_buffers=tuple(changed),
        stepped=bool(stepped),
    )


def _decays(group: Group) -> bool:
    """Whether a parameter group has weight decay, which ASGD also has as `lambd`."""
    return bool(group.get("weight_decay") or group.get("lambd"))


def _has_momentum(optimizer: Optimizer, parameter: Tensor) -> Tensor:
    found = torch.zeros_like(parameter, dtype=torch.bool)
    for key, state in entry_state(optimizer, parameter).items():
        if key in FIRST_MOMENTS:
            found |= state != 0
    return found


def _drifts(
    name: str,
    before: Tensor,
    after: Tensor,
    gradient: Tensor | None,
    momentum: Tensor | None,
    decays: bool,
) -> Iterator[Drift]:
    nothing = torch.zeros_like(before, dtype=torch.bool)
    pushed = nothing if gradient is None else gradient != 0
    explanations = {
        "their gradient": pushed,
        "momentum": nothing if momentum is None else momentum,
        "weight decay": before != 0 if decays else nothing,
    }
    kinds: dict[Literal["zero", "gradient-masked"], Tensor] = {
        "zero": before == 0,
        "gradient-masked": ~pushed & (before != 0),
    }
    for kind, candidates in kinds.items():
        moved = candidates & (after != before)
        if not moved.any():
            continue
        causes = [cause for cause, where in explanations.items() if (moved & where).any()]
        if (moved & ~torch.stack(list(explanations.values())).any(0)).any():
            causes.append(_OTHER_CAUSE)
        largest = float((after - before)[moved].abs().max())
        yield Drift(name, kind, int(moved.sum()), int(candidates.sum()), largest, tuple(causes))


@contextmanager
def _undone(
    model: nn.Module,
    optimizers: list[Optimizer],
    also: Sequence[Any],
    before: Mapping[Tensor, Tensor],
) -> Iterator[ExitStack]:
    """Restore the model, its optimizers and their Sparsifiers on leaving.

    `before` has the values of each parameter that any of them holds.
    """
    listeners = [listener for optimizer in optimizers for listener in listeners_of(optimizer)]
    with ExitStack() as stack:
        for listener in listeners:
            stack.enter_context(listener.rewound_afterwards())
        for stateful in also:
            stack.callback(stateful.load_state_dict, copy.deepcopy(stateful.state_dict()))
        for tensor, values in before.items():
            stack.callback(put_back, tensor, values)
        for module in model.modules():
            if isinstance(module, Mask):
                for buffer in module.buffers():
                    stack.callback(buffer.copy_, buffer.clone())
        for optimizer in optimizers:
            stack.enter_context(_on_scratch_state(optimizer))
        for parameter in before:
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None if parameter.grad is None else parameter.grad.clone()
        stack.enter_context(preserved_generators())
        stack.enter_context(preserved_buffers(model))
        yield stack


@contextmanager
def _on_scratch_state(optimizer: Optimizer) -> Iterator[None]:
    """Inside the block the optimizer works on a copy of its state and its groups' options."""
    state, groups = dict(optimizer.state), [dict(group) for group in optimizer.param_groups]
    optimizer.state.update({parameter: copy.deepcopy(own) for parameter, own in state.items()})
    for group in optimizer.param_groups:
        group.update({key: v.clone() for key, v in group.items() if isinstance(v, Tensor)})
    try:
        yield
    finally:
        optimizer.state.clear()
        optimizer.state.update(state)
        for group, saved in zip(optimizer.param_groups, groups, strict=False):
            group.clear()
            group.update(saved)
