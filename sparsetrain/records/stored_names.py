"""The names of the tensors in a run's files, where the model's library has changed them since."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class StoredNames:
    """A run keeps the names that it began with, so that its stages can be compared."""

    by_todays: Mapping[str, str] = field(default_factory=dict)
    """Every tensor's stored name. It is empty if no name has changed."""

    def stored(self, state: Any) -> Any:
        """Tensors, a result or a checkpoint's state, under the names of the run's files."""
        return _renamed(state, _with_modules(self.by_todays)) if self.by_todays else state

    def todays(self, state: Any) -> Any:
        """The reverse of `stored`."""
        names = {stored: todays for todays, stored in self.by_todays.items()}
        return _renamed(state, _with_modules(names)) if names else state


def _with_modules(names: Mapping[str, str]) -> dict[str, str]:
    """A masked tensor and its mask have keys of their own, below their module's name."""
    modules = {one.rpartition(".")[0]: other.rpartition(".")[0] for one, other in names.items()}
    return modules | dict(names)


def _renamed(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, Mapping):
        return {_renamed(key, names): _renamed(item, names) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_renamed(item, names) for item in value)
    start = value if isinstance(value, str) else ""
    while start and start not in names:
        start = start.rpartition(".")[0]
    return names[start] + value[len(start) :] if start else value
