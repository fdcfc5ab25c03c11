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

from sparsetrain.base.torch_internals.tensors import is_copy_on_write, make_copy_on_write

Value = TypeVar("Value")

#: A storage gets a new token each time that it is marked copy-on-write. Several memos may watch one
#: storage, and the token tells the others of a write after one of them has marked it again.
_tokens: WeakKeyDictionary[UntypedStorage, object] = WeakKeyDictionary()
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Memo(Generic[Value]):
    """Holds one value that was computed from a tensor, until that tensor is written to."""

    def __init__(self) -> None:
        self._known: tuple[Hashable, Value] | None = None

    def get(self, tensor: Tensor, compute: Callable[[], Value], key: Hashable = None) -> Value:
        """Call `compute`, or return its last result if the tensor and `key` are unchanged."""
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
