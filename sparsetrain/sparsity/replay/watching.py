"""Finding out what other people's code does in a step, where a graph could get it wrong."""

import random
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from sparsetrain.base.torch_internals.dispatch import observing_tensors
from sparsetrain.base.torch_internals.modules import hooks_on
from sparsetrain.base.torch_internals.tensors import version_of

_CONSTANTS = (bool, int, float, str, type(None))
#: A module's tables of tensors and hooks, a mask's count of its writes, and an optimizer's groups,
#: whose learning rates the trainer gives as tensors.
_BOOKKEEPING = {*vars(nn.Module()), "_writes", "param_groups"} - {"training"}
#: Of a longer list or mapping, only the length and this many last items are looked at.
_MOST_ITEMS = 16


def obstacle_in(model: nn.Module) -> str | None:
    """Name a stock layer that a graph would get wrong, if there is one."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.RNNBase) and layer.dropout and layer.num_layers > 1:
            return f"cuDNN seeds the dropout of {name or 'the model'} on the host"
    return None


def python_values(objects: Iterable[object]) -> Hashable:
    """Sum up the attributes of `objects` that a graph would freeze, such as a count of epochs."""
    values: list[object] = []
    for held in objects:
        attributes = getattr(held, "__dict__", {}).items()
        values += [frozen_form(value) for name, value in attributes if name not in _BOOKKEEPING]
        if isinstance(held, nn.Module):
            values.append(len(hooks_on(held)))
    return tuple(values)


def frozen_form(value: object, depth: int = 2) -> Hashable:
    """Return what a graph would freeze of a value, or None if it is no number or the like."""
    if isinstance(value, _CONSTANTS):
        return value if value == value else "nan"  # NaN would differ from itself.
    if isinstance(value, Tensor):
        return version_of(value) if value.is_cpu and not value.is_inference() else None
    if isinstance(value, np.generic):
        return value.tobytes()
    if type(value) in (tuple, list, dict) and depth:
        items: Any = value.values() if isinstance(value, dict) else value
        latest = islice(reversed(items), _MOST_ITEMS)
        return len(items), *(frozen_form(item, depth - 1) for item in latest)
    return None


def host_draws() -> object:
    """Return a value that changes with each random draw on the host."""
    _, keys, position, *_ = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), keys[0], position


class TensorWatch:
    """Finds the tensors that steps use from outside, by watching two steps in a row."""

    def __init__(self) -> None:
        self._earlier: set[StorageWeakRef] = set()
        self._lasting: set[StorageWeakRef] = set()
        self._written: dict[StorageWeakRef, Tensor] = {}

    @contextmanager
    def step(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        passing = set(map(_memory_of, inputs))
        alive = {memory for memory in self._earlier - passing if not memory.expired()}
        used: set[StorageWeakRef] = set()

        def see(tensor: Tensor, is_written: bool) -> None:
            if tensor.is_cpu or tensor.is_meta or tensor.layout != torch.strided:
                return
            used.add(memory := _memory_of(tensor))
            if is_written and memory in alive:
                self._written[memory] = tensor

        with observing_tensors(see):
            yield
        self._earlier, self._lasting = used - passing, used & alive

    def written_besides(self, known: Sequence[Tensor]) -> list[Tensor]:
        """Return the other memory that a step writes to, such as a user's average of weights."""
        others = self._written.keys() - set(map(_memory_of, known))
        return [_whole_memory(self._written[memory]) for memory in others]

    def has_lost_any(self) -> bool:
        """Whether a tensor that a step used from outside has been freed since."""
        return any(memory.expired() for memory in self._lasting)


def _memory_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _whole_memory(tensor: Tensor) -> Tensor:
    length = tensor.untyped_storage().nbytes() // tensor.itemsize
    return tensor.detach().as_strided((length,), (1,), 0)
