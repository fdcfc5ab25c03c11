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

_WAIT_WARNING = "called a synchronizing CUDA operation"


@functools.cache
def has_graphs(device: torch.device) -> bool:
    return hasattr(getattr(torch, device.type, None), "CUDAGraph")


def is_capturing(device: torch.device) -> bool:
    """Whether the device's operations are being recorded now, by us or by anyone else."""
    return has_graphs(device) and bool(module_of(device).is_current_stream_capturing())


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
        """Record the block's operations, and run none of them. Call it `on_capture_stream`."""
        module, default = module_of(self._device), self._default_generator
        with ExitStack() as stack:
            # Collecting an earlier stage's graph in the middle of a capture would spoil it.
            if gc.isenabled():
                stack.callback(gc.enable)
                gc.disable()
            stack.callback(default.graphsafe_set_state, default.graphsafe_get_state())
            default.graphsafe_set_state(self._generator)
            # Other threads, such as a data loader's, may go on using the device meanwhile.
            stream = module.current_stream()
            with module.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                yield

    def replay(self) -> None:
        """Run the operations, with the random draws that they would make if called now."""
        self._generator.set_state(self._default_generator.get_state())
        self._graph.replay()
        self._default_generator.set_state(self._generator.get_state())


@contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    """Run a block on a stream that can be captured, which is any but the default one."""
    module = module_of(device)
    if (current := module.current_stream()) != module.default_stream():
        yield
        return
    side = _side_stream(device)
    side.wait_stream(current)
    try:
        with module.stream(side):
            yield
    finally:
        current.wait_stream(side)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """One for the process, since each stream keeps cached memory and a workspace of its own."""
    return module_of(device).Stream(device)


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
