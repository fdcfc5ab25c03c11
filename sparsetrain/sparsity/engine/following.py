"""The optimizers that a mask engine follows, and which of them make its clock tick."""

import weakref
from collections.abc import Callable, Collection, Mapping

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from sparsetrain.sparsity.masking.masked_tensor import Homes
from sparsetrain.sparsity.stepping.carried_state import Carrier
from sparsetrain.sparsity.stepping.hooks import StepListener, listen, listeners_of, stop_listening
from sparsetrain.sparsity.stepping.optimizer_state import groups_by_parameter
from sparsetrain.sparsity.stepping.state_names import key_state_by_name
from sparsetrain.sparsity.stepping.wrappers import savers, state_holders


class Following:
    """Keeps a listener's hooks on its optimizers, for their steps and their state dicts."""

    def __init__(self, listener: StepListener, tensors: Callable[[], Mapping[str, Tensor]]) -> None:
        self._listener, self._tensors = listener, tensors
        self.optimizers: list[Optimizer] = []
        self.clock: list[Optimizer] = []
        """A step counts once each of these optimizers has stepped."""
        #: Optimizers that we were not given. Their steps keep the masks, but do not count.
        self._guests: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._handles: list[RemovableHandle] = []

    def start(self, optimizers: list[Optimizer], clock: list[Optimizer], carrier: Carrier) -> None:
        self.stop()
        self.optimizers, self.clock = optimizers, clock
        if clock:
            self._handles += carrier.hook(clock[0])
        for optimizer in optimizers:
            listen(optimizer, self._listener)
            for saver in savers(optimizer):
                self._handles += key_state_by_name(saver, self._tensors)

    def stop(self) -> None:
        for optimizer in (*self.optimizers, *self._guests):
            stop_listening(optimizer, self._listener)
        while self._handles:
            self._handles.pop().remove()
        self.optimizers, self.clock = [], []
        self._guests.clear()

    def admit(self, guest: Optimizer) -> None:
        """Hook the steps of an optimizer that we were not given, without counting them."""
        self._guests.add(guest)
        listen(guest, self._listener)

    def knows(self, optimizer: Optimizer) -> bool:
        return any(optimizer in state_holders(each) for each in (*self.optimizers, *self._guests))

    def homes(self) -> Homes:
        return [(each, groups_by_parameter(each)) for each in (*self.optimizers, *self._guests)]

    def label_in(self, optimizer: Optimizer) -> str:
        """Return the key under which our state is saved in this optimizer's.

        Several engines may follow one optimizer, so the key is our position among them.
        """
        others = [each for each in listeners_of(optimizer) if type(each) is type(self._listener)]
        return str(others.index(self._listener) if self._listener in others else len(others))


def clock_of(optimizers: list[Optimizer], ours: Collection[Tensor]) -> list[Optimizer]:
    """Choose the optimizers whose steps count: those that hold one of `ours`, or else all."""
    holding = [each for each in optimizers if not groups_by_parameter(each).keys().isdisjoint(ours)]
    return holding or optimizers
