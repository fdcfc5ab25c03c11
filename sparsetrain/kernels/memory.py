"""Recycling the kernels' large outputs, and their scratch memory.

The C allocator hands large blocks back to the system, and faulting them in again at every step
would cost as much as the sparse products themselves.
"""

import bisect
import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsetrain.kernels.machine import CACHE_LINE, FLOAT_BYTES

_SMALLEST_RECYCLED = 1 << 20
#: The system backs only the pages that are written to, so an arena's unused end costs nothing.
_ARENA_BYTES = 256 << 20
#: On Linux, NumPy asks for huge pages for blocks of twice this size. Addresses within one such page
#: are translated faster, and spread evenly over the cache.
_HUGE_PAGE = 2 << 20


def _aligned_bytes(size: int) -> Any:
    block = np.empty(size + _HUGE_PAGE, np.uint8)
    return block[-block.ctypes.data % _HUGE_PAGE :][:size]


class _Arena:
    """One large block, which tensors of any size share."""

    def __init__(self, size: int) -> None:
        self.block = _aligned_bytes(size)
        self._gaps = [(0, size)]
        self._returned: deque[tuple[int, int]] = deque()

    def give_back(self, start: int, end: int) -> None:
        """The gaps are left alone, since a tensor may be freed in the middle of `take`."""
        self._returned.append((start, end))

    def take(self, size: int) -> int | None:
        """Return the start of the first gap that has room, or None if none has."""
        while self._returned:
            self._merge(*self._returned.popleft())
        for place, (start, end) in enumerate(self._gaps):
            if start + size <= end:
                self._gaps[place : place + 1] = [(start + size, end)] if start + size < end else []
                return start
        return None

    def _merge(self, start: int, end: int) -> None:
        gaps = self._gaps
        first = last = bisect.bisect(gaps, (start, end))
        if last < len(gaps) and gaps[last][0] == end:
            end, last = gaps[last][1], last + 1
        if first and gaps[first - 1][1] == start:
            start, first = gaps[first - 1][0], first - 1
        gaps[first:last] = [(start, end)]


#: Every arena that exists, oldest first. Each lives while it is in `_kept` or has a tensor, so one
#: that a tensor keeps alive still serves others.
_arenas: weakref.WeakKeyDictionary[_Arena, None] = weakref.WeakKeyDictionary()
_kept: set[_Arena] = set()
_lock = threading.Lock()


def release_spare_memory() -> None:
    """Let each arena go back to the system with the last of its tensors."""
    _kept.clear()


def allocate(shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """An uninitialised float32 tensor whose `strides` leave no gaps."""
    size = FLOAT_BYTES * math.prod(shape)
    if size < _SMALLEST_RECYCLED:
        return torch.empty_strided(shape, strides, dtype=torch.float32, device="cpu")
    size += -size % CACHE_LINE
    with _lock:
        for arena in _arenas:
            if (start := arena.take(size)) is not None:
                break
        else:
            arena = _Arena(max(size, _ARENA_BYTES))
            _arenas[arena], start = None, arena.take(size)
        _kept.add(arena)
    assert start is not None
    array = np.ndarray(shape, np.float32, arena.block, start, [FLOAT_BYTES * s for s in strides])
    # The tensor's storage keeps the array alive for as long as any view of it exists.
    weakref.finalize(array, arena.give_back, start, start + size).atexit = False
    return torch.from_numpy(array)


class _Scratch(threading.local):
    block: Any = None
    address = size = 0


_scratch = _Scratch()


def scratch(size: int) -> int:
    """Return the address of this many bytes, which are the calling thread's until its next call."""
    if size > _scratch.size:
        _scratch.size = size + -size % _HUGE_PAGE
        _scratch.block = _aligned_bytes(_scratch.size)
        _scratch.address = _scratch.block.ctypes.data
    return _scratch.address
