"""One pair of hooks on an optimizer's step, which runs all listeners in a fixed order."""

import inspect
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property, wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sparsetrain.base import graphs
from sparsetrain.base.torch_internals.optimizers import (
    clear_fused_gradient_scale,
    fires_step_hooks,
    fused_gradient_scale,
    fused_step_overflowed,
    step_hooks,
)
from sparsetrain.base.torch_internals.tensors import local_part
from sparsetrain.errors import warn
from sparsetrain.sparsity.stepping.optimizer_state import (
    Group,
    entry_state,
    groups_by_parameter,
    initial_value,
    is_elementwise,
    weight_copy_kind,
)

_ATTRIBUTE = "_sparsetrain_hooks"


class Step:
    """One call of `optimizer.step`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._held: list[tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]] = []
        self._scaled: list[tuple[Tensor, Tensor, float]] = []
        self.skipped: dict[Tensor, Tensor | None] = {}
        """Parameters that a listener has updated itself, each with its hidden gradient."""

    @cached_property
    def groups(self) -> dict[Tensor, Group]:
        """The parameters that this step may move, each with its options."""
        return groups_by_parameter(self.optimizer)

    def hold(self, parameter: Tensor, entries: Tensor) -> None:
        """Make `entries`, and their optimizer state, come out of this step with the same bits."""
        if parameter not in self.groups:
            return
        state = entry_state(self.optimizer, parameter)
        saved_state = {key: value.clone() for key, value in state.items()}
        entries, values = local_part(entries), local_part(parameter).detach().clone()
        self._held.append((parameter, entries, values, saved_state))
        if not is_elementwise(self.optimizer):
            # Muon would mix the resting momentum into every update of the other entries.
            for key, value in state.items():
                if weight_copy_kind(self.optimizer, key, value, values) is None:
                    value.masked_fill_(entries, initial_value(key, self.groups[parameter]))

    def scale(self, parameter: Tensor, factor: float) -> None:
        """Multiply this step's change of a parameter, as a learning rate of its own would."""
        if parameter in self.groups:
            self._scaled.append((parameter, parameter.detach().clone(), factor))

    def apply_scales(self) -> None:
        for parameter, before, factor in self._scaled:
            parameter.detach().lerp_(before, 1 - factor)

    def skip(self, parameter: Tensor) -> None:
        """Hide a parameter's gradient until the step is over, so that the optimizer leaves it."""
        self.skipped[parameter], parameter.grad = parameter.grad, None

    def restore_values(self) -> None:
        for parameter, entries, values, _ in self._held:
            stored = local_part(parameter).detach()
            torch.where(entries, values, stored, out=stored)

    def restore_state(self) -> None:
        for parameter, gradient in self.skipped.items():
            parameter.grad = gradient
        # In reverse, so that of two holds on one entry the earlier snapshot wins.
        for parameter, entries, values, saved in reversed(self._held):
            for key, value in entry_state(self.optimizer, parameter).items():
                copy = weight_copy_kind(self.optimizer, key, value, values)
                if copy == "running" or (copy == "starting" and key not in saved):
                    torch.where(entries, values.to(value), value, out=value)
                elif key in saved:
                    torch.where(entries, saved[key], value, out=value)
                else:
                    value.masked_fill_(entries, initial_value(key, self.groups[parameter]))


class StepListener:
    """Takes part in optimizer steps. The methods are listed in the order in which they run."""

    #: Listeners with a lower number run first in each phase.
    priority = 0
    #: Whether `update_early` has anything to do.
    updates_early = False

    def on_new_optimizer(self, optimizer: Optimizer) -> bool:
        """See an optimizer before its step, if `watch_all_optimizers` asked for that.

        Returns False to see it again before its next step.
        """
        return True

    def edits_gradients(self) -> bool:
        return False

    def begin(self, step: Step) -> None:
        """Hold entries that must not move."""

    def edit_gradients(self, step: Step) -> None:
        """Change gradients. They are unscaled by now."""

    def restrict_gradients(self, step: Step) -> None:
        """Zero the gradient of entries that do not learn."""

    def update_early(self, step: Step) -> None:
        """Do part of the optimizer's work faster, and `skip` it.

        It is not called with a closure, or if anyone else's hook could notice.
        """

    def project(self, step: Step) -> None:
        """Zero pruned values."""

    def finish(self, step: Step) -> None:
        """React to an applied step."""

    def rewound_afterwards(self) -> AbstractContextManager[None]:
        """A block whose steps do not count: the listener's own state returns on leaving it."""
        return nullcontext()


def listen(optimizer: Optimizer, listener: StepListener) -> None:
    if _ATTRIBUTE not in vars(optimizer):
        setattr(optimizer, _ATTRIBUTE, _StepHooks(optimizer))
    _warn_of_stale_graph(vars(optimizer)[_ATTRIBUTE])
    listeners = vars(optimizer)[_ATTRIBUTE].listeners
    listeners.append(listener)
    listeners.sort(key=lambda other: other.priority)


def stop_listening(optimizer: Optimizer, listener: StepListener) -> None:
    hooks = vars(optimizer)[_ATTRIBUTE]
    _warn_of_stale_graph(hooks)
    hooks.listeners.remove(listener)
    if not hooks.listeners:
        for handle in hooks.handles:
            handle.remove()
        delattr(optimizer, _ATTRIBUTE)


def listeners_of(optimizer: Optimizer) -> list[StepListener]:
    hooks = vars(optimizer).get(_ATTRIBUTE)
    return [] if hooks is None else list(hooks.listeners)


def forget_capture(optimizer: Optimizer) -> None:
    """Note that the step just captured is in a graph of ours, which follows every change.

    If the capture failed, the step is dropped. It never ran, so there is nothing to undo.
    """
    if (hooks := vars(optimizer).get(_ATTRIBUTE)) is not None:
        hooks.open = None
        hooks.is_in_graph = False


def _warn_of_stale_graph(hooks: "_StepHooks") -> None:
    if hooks.is_in_graph:
        hooks.is_in_graph = False
        warn(
            "A CUDA graph holds this optimizer's step, with the masks, frozen sets and edits that "
            "it had then. Capture it again before its next replay, or use st.replayed."
        )


_watchers: "weakref.WeakSet[StepListener]" = weakref.WeakSet()
#: For each optimizer that all watchers have seen, how many parameters it had then.
_seen: "weakref.WeakKeyDictionary[Optimizer, int]" = weakref.WeakKeyDictionary()


def watch_all_optimizers(listener: StepListener) -> None:
    """Show the listener every optimizer in the process, before that optimizer's next step.

    That is how we notice one that steps masked or frozen parameters and was not passed to us. Call
    this again whenever the tensors or optimizers that the listener follows have changed.
    """
    _hook_all_optimizers()
    _watchers.add(listener)
    _seen.clear()


def stop_watching_optimizers(listener: StepListener) -> None:
    _watchers.discard(listener)


@cache
def _hook_all_optimizers() -> None:
    register_optimizer_step_pre_hook(_show_to_watchers)


def _show_to_watchers(optimizer: Optimizer, *_: Any) -> None:
    """Show the watchers an optimizer that is new to them, or whose parameter count has changed.

    Global hooks run before an optimizer's own, so any that a watcher adds here act in this step.
    """
    if torch.compiler.is_compiling() or not _watchers:
        return
    size = sum(len(group["params"]) for group in optimizer.param_groups)
    if _seen.get(optimizer) != size:
        settled = [watcher.on_new_optimizer(optimizer) for watcher in list(_watchers)]
        if all(settled):
            _seen[optimizer] = size


class _StepHooks:
    def __init__(self, optimizer: Optimizer) -> None:
        self.listeners: list[StepListener] = []
        self.handles = [
            optimizer.register_step_pre_hook(_uncompiled(self._before)),
            optimizer.register_step_post_hook(_uncompiled(self._after)),
        ]
        self.open: Step | None = None
        """The step that has begun and not ended. One that raised stays here until the next."""
        self.is_inherited_call = False
        """True inside a subclass's call of `super().step()`, which fires the hooks again."""
        self._overridden = _overridden_steps(type(optimizer))
        self.is_in_graph = False

    def _before(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self.is_inherited_call:
            return None
        for base in self._overridden:
            # PyTorch hooks a class's step when its first instance is made, which may be any time.
            if "step" in vars(base) and fires_step_hooks(base):
                _mark_inherited_calls(base)
        if self.open is not None:  # That step raised, so its second hook never ran.
            self.open.restore_state()
            self.open = None
        # A fused optimizer is called even when GradScaler found an overflow, and skips by itself.
        if fused_step_overflowed(optimizer):
            return None
        step = self.open = Step(optimizer)
        for listener in self.listeners:
            listener.begin(step)
        stepped = optimizer.param_groups[0]["params"]
        if stepped and not stepped[0].is_cpu and graphs.is_capturing(stepped[0].device):
            self.is_in_graph = True
        if kwargs.get("closure") is not None:
            return args, {**kwargs, "closure": self._around(kwargs["closure"], step)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._around(args[1], step), *args[2:]), kwargs
        self._prepare_gradients(step)
        for listener in self.listeners:
            if listener.updates_early and self._are_innermost(optimizer):
                listener.update_early(step)
        return None

    def _are_innermost(self, optimizer: Optimizer) -> bool:
        """Whether no other hook runs between ours and the step itself.

        After `update_early`, such a hook would find weights moved and gradients hidden.
        """
        before, after = step_hooks(optimizer, before=True), step_hooks(optimizer, before=False)
        return [before[-1], after[0]] == [handle.id for handle in self.handles]

    def _after(self, *_: object) -> None:
        if (step := self.open) is None or self.is_inherited_call:
            return
        self.open = None
        step.apply_scales()
        step.restore_state()
        self._settle_values(step)
        for listener in self.listeners:
            listener.finish(step)

    def _around(self, closure: Callable[[], Any], step: Step) -> Callable[[], Any]:
        def evaluate() -> Any:
            # A line search evaluates the closure at points that the optimizer has moved to.
            self._settle_values(step)
            loss = closure()
            self._prepare_gradients(step)
            return loss

        return evaluate

    def _settle_values(self, step: Step) -> None:
        step.restore_values()
        for listener in self.listeners:
            listener.project(step)

    def _prepare_gradients(self, step: Step) -> None:
        editors = [listener for listener in self.listeners if listener.edits_gradients()]
        if not editors and is_elementwise(step.optimizer):
            return
        with torch.no_grad():
            _unscale_for_fused(step)
            for editor in editors:
                editor.edit_gradients(step)
            for listener in self.listeners:
                listener.restrict_gradients(step)


def _uncompiled(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a hook out of a compiled `optimizer.step`, at no cost to an eager one."""
    disabled = torch.compiler.disable(hook)
    return lambda *args: (disabled if torch.compiler.is_compiling() else hook)(*args)


def _unscale_for_fused(step: Step) -> None:
    """Unscale the gradients now. GradScaler leaves that to a fused step, too late for edits."""
    scale = fused_gradient_scale(step.optimizer)
    if scale is None:
        return
    for parameter in step.groups:
        if parameter.grad is not None:
            parameter.grad.div_(scale.to(parameter.device))
    clear_fused_gradient_scale(step.optimizer)


def _overridden_steps(kind: type[Optimizer]) -> list[Any]:
    """List the base classes whose `step` this class has replaced, and so may call."""
    return [
        base
        for base in kind.__mro__
        if issubclass(base, Optimizer)
        and base is not Optimizer
        and inspect.unwrap(base.step) is not inspect.unwrap(kind.step)
    ]


@cache
def _mark_inherited_calls(base: Any) -> None:
    """Wrap a base class's `step`, so that our hooks know when a subclass is calling it.

    The hooks alone cannot tell such a call from a new step after one that raised.
    """
    inherited = base.step

    @wraps(inherited)
    def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        hooks = vars(optimizer).get(_ATTRIBUTE)
        if hooks is None or hooks.open is None or type(optimizer).step is step:
            return inherited(optimizer, *args, **kwargs)
        before, hooks.is_inherited_call = hooks.is_inherited_call, True
        try:
            return inherited(optimizer, *args, **kwargs)
        finally:
            hooks.is_inherited_call = before

    base.step = step
