"""Remembering something about a CPU tensor until anyone writes to it.

A tensor's version counter misses writes through `.data`, which is how averaged weights are often
swapped in. Copy-on-write storage misses none, and costs no copy while it has a single owner.
"""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from sparsetrain.torch_internals import is_copy_on_write, make_copy_on_write

Value = TypeVar("Value")

#: Tensors may share a storage. Each marking gets a new token, so one cannot hide a write from all.
_tokens: WeakKeyDictionary[UntypedStorage, object] = WeakKeyDictionary()
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Memo(Generic[Value]):
    def __init__(self) -> None:
        self._known: tuple[Hashable, Value] | None = None

    def get(self, tensor: Tensor, compute: Callable[[], Value], key: Hashable = None) -> Value:
        """What `compute` last gave, if neither the tensor's memory nor `key` has changed since."""
        with _lock:
            storage = tensor.untyped_storage()
            where = key, tensor.storage_offset(), tensor.stride()
            if self._known is not None and is_copy_on_write(tensor):
                state, value = self._known
                if state == (_tokens.get(storage), where):
                    return value
            value, self._known = compute(), None
            # A storage that cannot be resized has been lent to NumPy, whose writes go unseen.
            if storage.resizable() and make_copy_on_write(tensor):
                _tokens[storage] = token = object()
                self._known = (token, where), value
            return value
