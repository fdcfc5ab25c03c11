"""CUDA graphs: recording a device's work once, and then starting all of it with one call.

Every call to the device's graph, stream and memory functions that replay needs is here.
"""

import functools
import gc
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from sparsetrain.base.accelerators import module_of
from sparsetrain.base.torch_internals.dispatch import end_failed_capture

_WAIT_WARNING = "called a synchronizing CUDA operation"


@functools.cache
def has_graphs(device: torch.device) -> bool:
    return hasattr(getattr(torch, device.type, None), "CUDAGraph")


def is_capturing(device: torch.device) -> bool:
    """Whether the device's operations are being recorded now, by us or by anyone else."""
    return has_graphs(device) and bool(module_of(device).is_current_stream_capturing())


def is_on_default_stream(device: torch.device) -> bool:
    return bool(module_of(device).current_stream() == module_of(device).default_stream())


def generator_of(device: torch.device) -> Any:
    """Return the generator that operations on the device draw from by default."""
    return module_of(device).default_generators[device.index]


class Graph:
    """Recorded operations, which a replay repeats on the very same memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._graph = device, module_of(device).CUDAGraph()
        # A graph reads its seed from memory that belongs to a generator's state. Graphs that shared
        # one state, and ran at once on several streams, would overwrite each other's seeds.
        self._default_generator = generator_of(device)
        self._generator = self._default_generator.clone_state()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Record the block's operations, and run none of them. It needs a `CaptureStream`."""
        module, default = module_of(self._device), self._default_generator
        with ExitStack() as stack:
            # A graph must make its own casts, and they hold no values until it is replayed.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            # Collecting an earlier stage's graph in the middle of a capture would spoil it.
            if gc.isenabled():
                stack.callback(gc.enable)
                gc.disable()
            stack.callback(default.graphsafe_set_state, default.graphsafe_get_state())
            default.graphsafe_set_state(self._generator)
            # Other threads, such as a data loader's, may go on using the device meanwhile.
            stream, pool = module.current_stream(), module.graph_pool_handle()
            try:
                with module.graph(self._graph, pool, stream, capture_error_mode="thread_local"):
                    yield
            except RuntimeError:
                end_failed_capture(self._device, pool)
                raise

    def replay(self) -> None:
        """Run the operations, with the random draws that they would make if called now."""
        self._generator.set_state(self._default_generator.get_state())
        self._graph.replay()
        self._default_generator.set_state(self._generator.get_state())


class CaptureStream:
    """A stream of one's own for capturing, which the default stream does not allow.

    Owners must not share one, since freeing a graph frees its stream's workspace for cuBLAS, which
    any other graph from that stream would go on using.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = module_of(device).Stream(device)
        self._module = module_of(device)

    @contextmanager
    def current(self) -> Iterator[None]:
        """A block that runs on this stream, after the work before it and before the work after."""
        outer = self._module.current_stream()
        self._stream.wait_stream(outer)
        try:
            with self._module.stream(self._stream):
                yield
        finally:
            outer.wait_stream(self._stream)


@contextmanager
def noting_waits(device: torch.device) -> Iterator[list[str]]:
    """Yield a list that gets the file and line of each wait for the device inside the block."""
    module = module_of(device)
    before, places = module.get_sync_debug_mode(), list[str]()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", _WAIT_WARNING)
        show = warnings.showwarning

        def note(message: Any, category: Any, file: str, line: int, *more: Any) -> None:
            if str(message).startswith(_WAIT_WARNING):
                places.append(f"{file}, line {line}")
            else:
                show(message, category, file, line, *more)

        warnings.showwarning = note  # type: ignore[assignment]
        module.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            module.set_sync_debug_mode(before)


def has_room_for_graph(device: torch.device, more: int) -> bool:
    """Whether the device can hold a graph and `more` bytes, beside all that eager steps need.

    A graph keeps a step's working memory to itself, so that memory is needed twice. The highest use
    so far stands in for it.
    """
    module = module_of(device)
    held = module.memory_allocated(device)
    working = module.max_memory_allocated(device) - held
    available = module.mem_get_info(device)[0] + module.memory_reserved(device) - held
    return bool(available >= 2.2 * working + more)  # The extra tenth is for fragmentation.
