"""The optimizers that a mask engine follows, and the checks before it starts to."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import LBFGS, SGD, Optimizer
from torch.utils.hooks import RemovableHandle

from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError, refuse_in_new_runs, warn
from sparsetrain.sparsity.engine import added_parameters, packed_state
from sparsetrain.sparsity.engine.options import Framework
from sparsetrain.sparsity.engine.packed_state import PackedState, StateDictHooks
from sparsetrain.sparsity.engine.turns import Turns
from sparsetrain.sparsity.masking.masked_tensor import OptimizerGroups
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.stepping.hooks import StepListener, listen, listeners_of, stop_listening
from sparsetrain.sparsity.stepping.optimizer_state import (
    SECOND_MOMENTS,
    entry_state,
    groups_by_parameter,
)
from sparsetrain.sparsity.stepping.state_names import key_state_by_name
from sparsetrain.sparsity.stepping.wrappers import Optimizers, as_optimizers, savers, state_holders

_PASS_IT = "Pass it to st.sparsify or sparsifier.attach, or use a SparsityCallback."


class FollowedOptimizers:
    """Keeps a listener's hooks on its optimizers, for their steps and their state dicts."""

    def __init__(self, listener: StepListener, tensors: Callable[[], Mapping[str, Tensor]]) -> None:
        self._listener, self._tensors = listener, tensors
        self.optimizers: list[Optimizer] = []
        self.clock: list[Optimizer] = []
        """A step counts once each of these optimizers has stepped."""
        self.turns = Turns(0)
        #: Optimizers that we were not given. Their steps keep the masks, but do not count.
        self._uncounted: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        #: The parameters that they have stepped since the clock's optimizers last did.
        self._ahead: set[Tensor] = set()
        self._handles: list[RemovableHandle] = []

    def start(
        self, optimizers: list[Optimizer], clock: list[Optimizer], hooks: StateDictHooks
    ) -> None:
        self.stop()
        self.optimizers, self.clock, self.turns = optimizers, clock, Turns(len(clock))
        if clock:
            self._handles += hooks.hook(clock[0])
        for optimizer in optimizers:
            listen(optimizer, self._listener)
            for saver in savers(optimizer):
                self._handles += key_state_by_name(saver, self._tensors)

    def stop(self) -> None:
        for optimizer in (*self.optimizers, *self._uncounted):
            stop_listening(optimizer, self._listener)
        while self._handles:
            self._handles.pop().remove()
        self.optimizers, self.clock = [], []
        self._uncounted.clear()
        self._ahead.clear()

    def ours_in(
        self, optimizer: Optimizer, method: Method, model: nn.Module, masked: Collection[Tensor]
    ) -> list[Tensor]:
        """List the parameters for whose sake an optimizer that we were not given concerns us."""
        candidates = set(masked)
        if method.updates_masks:
            # A schedule must run even if only unmasked parameters, such as adapters, learn.
            timed = {p for other in self.clock for p in groups_by_parameter(other)}
            candidates |= {p for p in model.parameters() if not self.optimizers or p in timed}
        held = groups_by_parameter(optimizer)
        return [parameter for parameter in candidates if parameter in held]

    def take_on(
        self, optimizer: Optimizer, method: Method, attach: Callable[[Optimizer], None]
    ) -> None:
        """Let such an optimizer drive the schedule if no other does, or else just keep masks."""
        new = [inner for inner in as_optimizers(optimizer) if not self.knows(inner)]
        if not new:
            return
        name = type(optimizer).__name__
        drives_schedule = method.updates_masks and not self.optimizers
        if drives_schedule:
            if any(packed_state.loaded_into(inner, self.label_in(inner)) for inner in new):
                raise UsageError(
                    f"{name} resumes a run, but was not followed when it loaded. {_PASS_IT}"
                )
            attach(optimizer)
        else:
            if not self.optimizers:
                check_suits_method(new, method)
            for inner in new:
                self._uncounted.add(inner)
                listen(inner, self._listener)
        outcome = "drive the schedule from now on" if drives_schedule else "do not count"
        warn(
            f"{name} was not given to the Sparsifier. The masks hold, and its steps {outcome}. "
            f"{_PASS_IT}"
        )

    def is_overtaking(self, optimizer: Optimizer) -> bool:
        """Note a step, and say if uncounted ones have now moved a parameter twice in a row."""
        if optimizer in self.clock:
            self._ahead.clear()
        elif optimizer in self._uncounted:
            stepped = groups_by_parameter(optimizer).keys()
            if not self._ahead.isdisjoint(stepped):
                return True
            self._ahead.update(stepped)
        return False

    def knows(self, optimizer: Optimizer) -> bool:
        return any(
            optimizer in state_holders(known) for known in (*self.optimizers, *self._uncounted)
        )

    def optimizer_groups(self) -> OptimizerGroups:
        return [
            (optimizer, groups_by_parameter(optimizer))
            for optimizer in (*self.optimizers, *self._uncounted)
        ]

    def label_in(self, optimizer: Optimizer) -> str:
        """Return the key under which our state is saved in this optimizer's.

        Several engines may follow one optimizer, so the key is our position among them.
        """
        return label_among(type(self._listener), optimizer, self._listener)


def label_among(kind: type, optimizer: Optimizer, listener: StepListener | None = None) -> str:
    """Return a listener's position among those of its kind, or the one that a new one would get."""
    others = [other for other in listeners_of(optimizer) if type(other) is kind]
    return str(others.index(listener) if listener in others else len(others))


def clock_of(optimizers: list[Optimizer], ours: Collection[Tensor]) -> list[Optimizer]:
    """Choose the optimizers whose steps count: those that hold one of `ours`, or else all."""
    holding = [
        optimizer
        for optimizer in optimizers
        if not groups_by_parameter(optimizer).keys().isdisjoint(ours)
    ]
    return holding or optimizers


@dataclass(frozen=True)
class Attachment:
    """The result of checking some optimizers: all that is needed to start following them."""

    optimizers: list[Optimizer]
    clock: list[Optimizer]
    """The optimizers that must all step before a step counts."""
    new_groups: list[added_parameters.NewGroup]
    label: str
    """The key under which this Sparsifier's state is saved in the optimizer's."""
    loaded_state: PackedState | None
    """The Sparsifier's saved state, if the optimizer loaded it before it was followed."""


def checked_attachment(
    model: nn.Module,
    method: Method,
    timeline: Timeline,
    followed: FollowedOptimizers,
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
    check_suits_method(optimizers, method)
    stepped = {p for inner in optimizers for p in groups_by_parameter(inner)}
    if optimizers and masked and stepped.isdisjoint(model.parameters()):
        raise UsageError("The optimizer holds none of this model's parameters.")
    new_groups = added_parameters.plan_groups(
        optimizers,
        added,
        lambda group: method.rule.group_options(group, timeline),
        can_extend_schedulers=framework is not None,
    )
    clock = clock_of(optimizers, {*masked.values(), *(p for own in added.values() for p in own)})
    label = followed.label_in(clock[0]) if clock else ""
    loaded_state = packed_state.loaded_into(clock[0], label) if clock else None
    if loaded_state is not None and not packed_state.is_to_be_loaded(loaded_state, method, masked):
        loaded_state = None
    # An optimizer that is followed already has handed its state over when it loaded.
    is_lost = loaded_state is None and optimizers != followed.optimizers
    if framework is not None and framework.is_resuming and is_lost and masked:
        raise UsageError(
            "This checkpoint has no state of the Sparsifier: it was saved without this "
            "callback, or without the optimizer. Load its weights and start a new run."
        )
    return Attachment(optimizers, clock, new_groups, label, loaded_state)


def check_suits_method(optimizers: list[Optimizer], method: Method) -> None:
    """Refuse the kinds of optimizer under which the method would not do what it says."""
    if method.updates_masks and any(isinstance(optimizer, LBFGS) for optimizer in optimizers):
        raise UsageError(
            "LBFGS keeps a history over all weights, which a mask update would invalidate. "
            "Use it with fixed or one-shot masks, or choose another optimizer."
        )
    is_sgd = bool(optimizers) and all(isinstance(optimizer, SGD) for optimizer in optimizers)
    if method.supar and is_sgd:
        raise UsageError("supar's learning rates are derived for Adam, and are wrong for SGD.")
    if method.rule.needs_adam and is_sgd:
        refuse_in_new_runs(
            "Under SGD this method's variances hardly move, so it would prune nothing. Use Adam."
        )
    if method.seed_moments and is_sgd:
        _refuse_seed_moments(optimizers)


def check_has_second_moments(optimizers: list[Optimizer], masked: Collection[Tensor]) -> None:
    """Check for `seed_moments` after a step, which is when an optimizer has made its state."""
    stepped = [parameter for parameter in masked if parameter.grad is not None]
    keys = {key for o in optimizers for parameter in stepped for key in entry_state(o, parameter)}
    if stepped and keys.isdisjoint(SECOND_MOMENTS):
        _refuse_seed_moments(optimizers)


def _refuse_seed_moments(optimizers: list[Optimizer]) -> None:
    refuse_in_new_runs(
        f"seed_moments does nothing under {type(optimizers[0]).__name__}, which keeps no second "
        "moment for each weight. Leave it out, or use Adam."
    )
