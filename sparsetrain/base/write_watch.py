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

#: How often each storage was marked copy-on-write. Several may watch one storage, and the count
#: tells the others of a write after one of them has marked it again.
_marks: WeakKeyDictionary[UntypedStorage, list[int]] = WeakKeyDictionary()
#: Hold it to write to a tensor that another thread may be starting to watch.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


class Watch:
    """Tells whether anyone has written to a tensor since `start`."""

    def __init__(self, tensor: Tensor) -> None:
        self.values, self._storage = tensor.data, tensor.untyped_storage()
        self._marks, self._own_mark = _marks.setdefault(self._storage, [0]), -1

    def is_on(self, tensor: Tensor) -> bool:
        return tensor.is_set_to(self.values)

    def start(self) -> None:
        with lock:
            # A storage that cannot be resized has been lent to NumPy, whose writes go unseen.
            if self._storage.resizable() and make_copy_on_write(self.values):
                self._marks[0] = self._own_mark = self._marks[0] + 1

    def is_unwritten(self) -> bool:
        return self._own_mark == self._marks[0] and is_copy_on_write(self.values)


class Memo(Generic[Value]):
    """Holds one value that was computed from a tensor, until that tensor is written to."""

    def __init__(self) -> None:
        self._known: tuple[Watch, Hashable, Value] | None = None

    def get(self, tensor: Tensor, compute: Callable[[], Value], key: Hashable = None) -> Value:
        """Call `compute`, or return its last result if the tensor and `key` are unchanged."""
        with lock:
            known = self._known
            if not (
                known and known[1] == key and known[0].is_on(tensor) and known[0].is_unwritten()
            ):
                value = compute()
                self._known = known = Watch(tensor), key, value
                known[0].start()
            return known[2]
