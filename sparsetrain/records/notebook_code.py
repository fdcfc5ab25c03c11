"""Digests of the functions and classes that were defined in a notebook, and so have no file."""

import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

_PLAIN = (bool, int, float, str, bytes, type(None))


def notebook_digests(import_paths: Iterable[str]) -> dict[str, str]:
    """For each path into a `__main__` without a file, a digest of its code and what that uses."""
    main = sys.modules.get("__main__")
    if main is None or getattr(main, "__file__", None):
        return {}
    digests = {}
    for path in import_paths:
        module, _, name = path.replace(":", ".").partition(".")
        if module == "__main__":
            facts = _facts(getattr(main, name.partition(".")[0], None), vars(main), set())
            digests[path] = hashlib.sha256(repr(list(facts)).encode()).hexdigest()[:12]
    return digests


def _facts(value: Any, namespace: dict[str, Any], seen: set[int]) -> Iterator[object]:
    """Line numbers and comments are no part of compiled code, so they do not count."""
    value = getattr(value, "fget", None) or getattr(value, "__func__", value)
    inside: list[Any] = []
    if isinstance(value, _PLAIN):
        yield value
    elif id(value) in seen:
        return
    elif isinstance(value, tuple | list | dict):
        inside = list(value.items() if isinstance(value, dict) else value)
    elif isinstance(value, CodeType):
        seen.add(id(value))
        yield value.co_code, value.co_names
        # Only constants that are written in capitals, since other globals change as one works.
        used = [(name, namespace[name]) for name in value.co_names if name in namespace]
        inside = [*value.co_consts, *(v for n, v in used if callable(v) or n.isupper())]
    elif getattr(value, "__module__", None) == "__main__":
        seen.add(id(value))
        if inspect.isfunction(value):
            inside = [value.__code__, value.__defaults__, value.__kwdefaults__]
        elif inspect.isclass(value):
            own = (v for n, v in vars(value).items() if callable(v) or not n.startswith("_"))
            inside = [*value.__bases__, *own]
        else:
            inside = [type(value)]
    for part in inside:
        yield from _facts(part, namespace, seen)
