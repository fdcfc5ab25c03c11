"""Recycling the kernels' large outputs.

The C allocator hands large blocks back to the system, and faulting them in again at every step
would cost as much as the sparse products themselves.
"""

import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsetrain.kernels.machine import CACHE_LINE

_SMALLEST_RECYCLED = 1 << 20
_SPARE_SHARE = 0.15
#: On Linux, NumPy asks for huge pages for blocks of twice this size. Addresses within one such page
#: are translated faster, and spread evenly over the cache.
_HUGE_PAGE = 2 << 20


class _Pool:
    """Keeps freed blocks for reuse, up to a little more than was ever in use at once."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._free: list[Any] = []
        self._in_use = self._most_in_use = 0

    def take(self, size: int) -> Any:
        with self._lock:
            self._in_use += size
            self._most_in_use = max(self._most_in_use, self._in_use)
            for index in reversed(range(len(self._free))):  # The latest is likeliest in cache.
                if len(self._free[index]) == size:
                    return self._free.pop(index)
            room = (1 + _SPARE_SHARE) * self._most_in_use - self._in_use
            while sum(map(len, self._free)) > room:
                del self._free[0]
            return np.empty(size, np.uint8)

    def give_back(self, block: Any) -> None:
        with self._lock:
            self._in_use -= len(block)
            self._free.append(block)

    def clear(self) -> None:
        with self._lock:
            self._free, self._most_in_use = [], self._in_use


_pool = _Pool()
release_spare_memory = _pool.clear


def allocate(shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """An uninitialised float32 tensor whose `strides` leave no gaps."""
    size = 4 * math.prod(shape)
    if size < _SMALLEST_RECYCLED:
        return torch.empty_strided(shape, strides, dtype=torch.float32, device="cpu")
    block = _pool.take(size + CACHE_LINE)
    offset = -block.ctypes.data % CACHE_LINE
    array = np.ndarray(shape, np.float32, block, offset, [4 * stride for stride in strides])
    # The tensor's storage keeps the array alive for as long as any view of it exists.
    weakref.finalize(array, _pool.give_back, block).atexit = False
    return torch.from_numpy(array)


def contiguous_empty(shape: Sequence[int]) -> Tensor:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return allocate(shape, strides[::-1])


class _Scratch(threading.local):
    block: Any = None
    address = size = 0


_scratch = _Scratch()


def scratch(size: int) -> int:
    """Return the address of this many bytes, which are the calling thread's until its next call."""
    if size > _scratch.size:
        _scratch.block = np.empty(size + 2 * _HUGE_PAGE, np.uint8)
        start = _scratch.block.ctypes.data
        _scratch.address, _scratch.size = start + -start % _HUGE_PAGE, size + _HUGE_PAGE
    return _scratch.address
