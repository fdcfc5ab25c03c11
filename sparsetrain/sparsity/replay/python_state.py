"""The Python values that foreign code reads or changes in a step, which a graph would freeze.

They are found by following the names in that code: from a function to its globals and closure, and
from an object to those of its attributes that the code mentions. Installed libraries' functions are
not followed, and so a value that only they can reach goes unseen.
"""

import dis
import inspect
import random
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import chain, compress, count
from operator import is_not
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsetrain.base.declarations import is_declared, is_installed, is_ours
from sparsetrain.base.torch_internals.modules import hooks_on
from sparsetrain.base.torch_internals.tensors import version_of
from sparsetrain.sparsity.layers.names import Masking

CONSTANTS = (bool, int, float, str, bytes, type(None), np.generic)
#: Of a longer collection or array, only the length is watched.
_MOST_ITEMS = 1024
_MISSING = object()


class PythonState:
    """The values that can be reached from `roots` now. It can then tell whether any has changed.

    `varying` names the options of an optimizer's groups that a step is given in another way.
    """

    def __init__(self, roots: Iterable[object], varying: Collection[str] = ()) -> None:
        self._roots, self._varying = list(roots), varying
        self._names = {"__call__", "__getattr__", "__getitem__", "__next__"}
        known = 0
        while known != len(self._names):  # Each function that is found brings more names.
            known = len(self._names)
            self._seen: dict[int, object] = {}
            self._views: list[Iterable[object]] = []
            self._labels: list[str] = []
            self._waiting = deque((root, _label_of(root), True) for root in self._roots)
            while self._waiting:
                self._visit(*self._waiting.popleft())
        self._saved = [list(view) for view in self._views]
        self._values = list(chain.from_iterable(self._saved))

    def first_change(self) -> str | None:
        """Name a place where a value has changed, if there is one."""
        if _are_same(list(chain.from_iterable(self._views)), self._values):
            return None
        views = zip(self._labels, self._views, self._saved, strict=True)
        return next((label for label, view, old in views if not _are_same(list(view), old)), "?")

    def _visit(self, value: Any, label: str, is_named: bool) -> None:
        """`is_named` says that the code mentions this value, and does not only hold it."""
        if isinstance(value, CONSTANTS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if (read := _reader_of(value)) is not None:
            self._watch(label, _Reading(read))
        elif isinstance(value, dict | list | tuple | set | deque):
            self._visit_collection(value, label, is_named)
        elif isinstance(value, MethodType):
            self._follow(label, [value.__self__, value.__func__], is_named)
        elif isinstance(value, partial):
            self._follow(label, [value.func, value.args, value.keywords], is_named)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, ModuleType | type):
            if not is_installed(value):
                self._visit_named(vars(value), value.__name__)
        elif hasattr(value, "__dict__"):
            self._visit_object(value, label, is_named)

    def _visit_collection(self, collection: Any, label: str, is_named: bool) -> None:
        items = collection.values() if isinstance(collection, dict) else collection
        if len(collection) > _MOST_ITEMS:
            self._watch(label, _Reading(lambda: [len(collection)]))
        else:
            self._watch(label, items)
            self._follow(label, items, is_named)

    def _visit_function(self, function: FunctionType) -> None:
        name, cells = function.__name__, function.__closure__ or ()
        if is_installed(function) and not is_declared(function):
            # A decorator, such as `torch.compile`, may hold a function of the user's.
            self._follow(name, [getattr(function, "__wrapped__", None)], True)
            return
        attributes, globals_ = _names_in(function.__code__)
        self._names |= attributes
        for key in globals_:
            self._watch_key(function.__globals__, key, key)
        for key, cell in zip(function.__code__.co_freevars, cells, strict=True):
            self._watch(key, _Reading(partial(_contents, cell)))
            self._follow(key, _contents(cell), True)
        self._follow(name, [function.__defaults__, function.__kwdefaults__], True)
        self._visit_named(vars(function), name)

    def _visit_object(self, value: Any, label: str, is_named: bool) -> None:
        kind, attributes = type(value), vars(value)
        is_layer = isinstance(value, nn.Module) and not isinstance(value, Masking)
        is_root = any(value is root for root in self._roots)
        own = [base for base in kind.__mro__ if not is_installed(base) or is_declared(base)]
        if not (is_layer or is_root or own) and (is_ours(kind) or not is_named):
            del self._seen[id(value)]  # The code may yet name it by another way.
            return
        for base in own:
            self._visit_named(vars(base), base.__name__)
            # PyTorch and the trainer call the methods of these, by names that we do not see.
            if is_root or isinstance(value, nn.Module):
                methods = (m for key, m in vars(base).items() if key != "__init__")
                self._follow(label, filter(inspect.isfunction, methods), True)
        label = kind.__name__ if is_layer else label
        installed = [vars(base) for base in kind.__mro__[:-1] if base not in own]
        runs_library = any(callable(base.get(name)) for base in installed for name in self._names)
        if (is_layer or is_root or runs_library) and not isinstance(value, Masking):
            # A library's method may read any attribute.
            self._watch(f"an attribute of {label}", attributes.values())
            for key, held in attributes.items():
                if (
                    key not in self._names
                    and key != "param_groups"
                    and (is_layer or callable(held))
                ):
                    self._follow(f"{label}.{key}", [held], False)
        self._visit_named(attributes, label, skipped=["param_groups"])
        if isinstance(value, Optimizer):
            self._visit_optimizer(value)

    def _visit_optimizer(self, optimizer: Optimizer) -> None:
        name = type(optimizer).__name__
        self._watch(f"the groups of {name}", optimizer.param_groups)
        for group in optimizer.param_groups:
            for key in group.keys() - set(self._varying):
                self._watch_key(group, key, f"the {key} of {name}")
        self._follow(f"the state of {name}", [optimizer.state], True)
        self._watch(f"the hooks of {name}", _Reading(partial(hooks_on, optimizer)))
        self._follow(name, hooks_on(optimizer), False)

    def _visit_named(
        self, held: Mapping[str, Any], label: str, skipped: Iterable[str] = ()
    ) -> None:
        for key in (self._names & held.keys()) - set(skipped):
            self._watch_key(held, key, f"{label}.{key}")

    def _watch_key(self, held: Mapping[str, Any], key: str, label: str) -> None:
        self._watch(label, _Reading(lambda: [held.get(key, _MISSING)]))
        value: Any = held.get(key)
        inner = value.fget if isinstance(value, property) else value
        is_wrapped = isinstance(value, staticmethod | classmethod)
        self._follow(label, [inspect.unwrap(value) if is_wrapped else inner], True)

    def _watch(self, label: str, view: Iterable[object]) -> None:
        self._labels.append(label)
        self._views.append(view)

    def _follow(self, label: str, values: Iterable[object], is_named: bool) -> None:
        self._waiting.extend((value, label, is_named) for value in values)


class _Reading:
    """Values that are worked out anew whenever they are gone through."""

    def __init__(self, read: Callable[[], Iterable[object]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[object]:
        return iter(self._read())


def _reader_of(value: Any) -> Callable[[], Iterable[object]] | None:
    """For a value that keeps its state out of sight, return a function that reads the state."""
    if isinstance(value, Tensor):
        if value.is_cpu:  # An operation on the device takes a single value from it as a number.
            return lambda: [value.is_inference() or version_of(value)]
        return lambda: [value.requires_grad, *hooks_on(value)]
    if isinstance(value, np.ndarray):
        return lambda: [value.tobytes() if value.size <= _MOST_ITEMS else value.size]
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return lambda: [hash(value.getstate())]
    if isinstance(value, np.random.Generator):
        return lambda: [repr(value.bit_generator.state)]
    if isinstance(value, np.random.RandomState):
        return lambda: [repr(value.get_state())]
    if isinstance(value, torch.Generator):
        return lambda: [value.get_state().numpy().tobytes()]
    return (lambda: [repr(value)]) if isinstance(value, count) else None


def _are_same(new: list[Any], old: list[Any]) -> bool:
    if len(new) != len(old):
        return False
    others = compress(zip(new, old, strict=True), map(is_not, new, old))
    return all(isinstance(a, CONSTANTS) and type(a) is type(b) and a == b for a, b in others)


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """Return the names that may be attributes, and those of globals, with nested functions'."""
    instructions = list(dis.get_instructions(code))
    attributes = {i.argval for i in instructions if i.opname.endswith(("_ATTR", "_METHOD"))}
    globals_ = {i.argval for i in instructions if i.opname.endswith("_GLOBAL")}
    for constant in code.co_consts:
        if isinstance(constant, str):  # It may be meant for `getattr`.
            attributes.add(constant)
        elif isinstance(constant, CodeType):
            inner_attributes, inner_globals = _names_in(constant)
            attributes, globals_ = attributes | inner_attributes, globals_ | inner_globals
    return attributes, globals_


def _contents(cell: Any) -> list[object]:
    try:
        return [cell.cell_contents]
    except ValueError:  # The variable has no value yet.
        return []


def _label_of(root: object) -> str:
    return str(getattr(root, "__name__", type(root).__name__))
