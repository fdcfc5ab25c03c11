"""CUDA's graphs, streams and generators, for the simulated accelerator.

As on CUDA, a capture runs nothing, refuses to wait for the device, and needs a stream other than
the default one. A replay repeats the recorded operations on the very same memory, with the Python
numbers that they had, and runs no hook. Two mistakes that CUDA would let pass show here: memory
that a capture made holds NaN until the first replay, and a replay of freed memory raises.
"""

import math
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef


class Stream:
    """Operations run at once, so streams only differ by identity."""

    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


class Generator:
    """A handle on a state, which several generators may share."""

    def __init__(self, state):
        self.state = state

    def get_state(self):
        return self.state.get_state()

    def set_state(self, values):
        self.state.set_state(values)

    def clone_state(self):
        return Generator(self.state.clone_state())

    def graphsafe_get_state(self):
        return Generator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state


_DEFAULT_STREAM, _generator = Stream(), Generator(torch.Generator())
_now = SimpleNamespace(stream=_DEFAULT_STREAM, graph=None, sync_debug_mode=0)


@dataclass(frozen=True)
class _Outside:
    """A tensor that a graph uses and does not own, so that it may be freed."""

    memory: StorageWeakRef
    dtype: torch.dtype
    place: tuple

    def tensor(self):
        storage = torch.UntypedStorage._new_with_weak_ptr(self.memory.cdata)
        if storage is None:
            raise RuntimeError("A replay uses memory that was freed after the capture.")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.place)


class Graph:
    def __init__(self):
        self._operations, self._own, self._before = [], {}, {}

    def record(self, func, args, kwargs, on_host):
        for tensor in tensors_in((args, kwargs)):
            memory = _memory(tensor)
            if (
                memory not in self._own
                and memory not in self._before
                and not _is_in(tensor, on_host)
            ):
                self._before[memory] = tensor.untyped_storage(), tensor.untyped_storage().clone()

        def held(tensor):
            if _is_in(tensor, on_host):
                return tensor.clone()  # A scalar on the host is passed by its value.
            if _memory(tensor) in self._own:
                return tensor.detach()
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            return _Outside(_memory(tensor), tensor.dtype, place)

        arguments = mapped(Tensor, held, (args, kwargs))
        result = _call(func, args, kwargs, _generator.state)
        made = [t if _memory(t) not in self._before else None for t in tensors_in(result)]
        is_new = any(tensor is not None and _memory(tensor) not in self._own for tensor in made)
        self._own |= {
            _memory(t): self._own.get(_memory(t), t.detach()) for t in made if t is not None
        }
        changes_values = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        if is_new or changes_values:
            self._operations.append((func, arguments, mapped(Tensor, Tensor.detach, made)))
        return result

    def begin(self):
        self._draws, self._first_draws = _generator.state, _generator.get_state()

    def end(self):
        """Undo the operations, which were run only so that the Python around them could go on."""
        for storage, before in self._before.values():
            storage.copy_(before)
        self._before.clear()
        self._draws.set_state(self._first_draws)
        for tensor in self._own.values():
            if tensor.is_floating_point():
                tensor.data.fill_(math.nan)

    @torch.no_grad()
    def replay(self):
        for func, arguments, made in self._operations:
            args, kwargs = mapped(_Outside, _Outside.tensor, arguments)
            results = tensors_in(_call(func, args, kwargs, self._draws))
            for old, new in zip(made, results, strict=False):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


def run(func, args, kwargs, on_host):
    """Run an operation of the device on its values, or record it."""
    if _now.graph is None:
        return _call(func, args, kwargs, _generator.state)
    return _now.graph.record(func, args, kwargs, on_host)


def note_wait(func):
    if _now.graph is not None:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({func})")
    if _now.sync_debug_mode == "warn":
        warnings.warn("called a synchronizing CUDA operation", stacklevel=4)  # noqa: TID251


def check_is_capturable(optimizer):
    """PyTorch makes this check of Adam and its kin, but only on CUDA."""
    if _now.graph is not None and not all(
        g.get("capturable", True) for g in optimizer.param_groups
    ):
        raise RuntimeError("Attempting CUDA graph capture of step(), but capturable is False.")


class Functions:
    """The functions of `torch.cuda` that go with graphs."""

    Stream = Stream
    default_generators = (_generator,)
    free_memory = 1 << 34

    @contextmanager
    def graph(self, graph, pool=None, stream=None, capture_error_mode="global"):
        if stream is _DEFAULT_STREAM:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        with self.stream(stream or Stream()):
            graph.begin()
            _now.graph = graph
            try:
                yield
            finally:
                _now.graph = None
                graph.end()

    @contextmanager
    def stream(self, stream):
        before, _now.stream = _now.stream, stream
        try:
            yield
        finally:
            _now.stream = before

    def graph_pool_handle(self):
        return None

    def current_stream(self, device=None):
        return _now.stream

    def default_stream(self, device=None):
        return _DEFAULT_STREAM

    def is_current_stream_capturing(self):
        return _now.graph is not None

    def get_sync_debug_mode(self):
        return _now.sync_debug_mode

    def set_sync_debug_mode(self, mode):
        _now.sync_debug_mode = mode

    def mem_get_info(self, device=None):
        return self.free_memory, 1 << 34

    def memory_allocated(self, device=None):
        return 0

    memory_reserved = max_memory_allocated = memory_allocated


def _call(func, args, kwargs, generator):
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return func(*args, **kwargs)
    of_host = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return func(*args, **kwargs)
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_host)


def mapped(kind, convert, nested):
    """As PyTorch's `tree_map_only` for an operator's arguments, and many times as fast."""
    if isinstance(nested, kind):
        return convert(nested)
    if isinstance(nested, list | tuple) and not isinstance(nested, torch.Size):
        return type(nested)([mapped(kind, convert, item) for item in nested])
    if isinstance(nested, dict):
        return {key: mapped(kind, convert, item) for key, item in nested.items()}
    return nested


def tensors_in(nested):
    found = []
    mapped(Tensor, found.append, nested)
    return found


def _memory(tensor):
    return StorageWeakRef(tensor.untyped_storage())


def _is_in(tensor, tensors):
    return any(tensor is other for other in tensors)
