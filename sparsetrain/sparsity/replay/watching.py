"""Finding out what other people's code does in a step, where a graph could get it wrong."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from sparsetrain.base.torch_internals.dispatch import observing_tensors


def obstacle_in(model: nn.Module) -> str | None:
    """Name a stock layer that a graph would get wrong, if there is one."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.RNNBase) and layer.dropout and layer.num_layers > 1:
            return f"cuDNN seeds the dropout of {name or 'the model'} on the host"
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
        self.has_written_inputs = False

    @contextmanager
    def step(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        passing = set(map(_memory_of, inputs))
        alive = {memory for memory in self._earlier - passing if not memory.expired()}
        used: set[StorageWeakRef] = set()

        def see(tensor: Tensor, is_written: bool) -> None:
            if tensor.is_cpu or tensor.is_meta or tensor.layout != torch.strided:
                return
            used.add(memory := _memory_of(tensor))
            self.has_written_inputs |= is_written and memory in passing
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
