"""Calls of ATen operators, with their arguments by name."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


@dataclass(frozen=True)
class Operator:
    """One overload of an operator, such as `aten.add_.Tensor`."""

    overload: Any

    @property
    def name(self) -> str:
        """Such as `add`, in place or not. Only an operator from outside ATen has its namespace."""
        return str(self.overload._schema.name).removeprefix("aten::").strip("_")

    @property
    def written(self) -> list[str]:
        """The arguments that it changes in place."""
        formal = self.overload._schema.arguments
        return [a.name for a in formal if a.alias_info and a.alias_info.is_write]

    @property
    def returns_alias(self) -> bool:
        """Whether its result may share the memory of its first argument."""
        return any(result.alias_info for result in self.overload._schema.returns)

    @property
    def is_pointwise(self) -> bool:
        return torch.Tag.pointwise in self.overload.tags

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.overload.tags

    @property
    def changes_only_layout(self) -> bool:
        """Whether it is like `squeeze_`, which works in place but leaves the memory as it is."""
        return torch.Tag.inplace_view in self.overload.tags

    def named(self, args: Any, kwargs: Any) -> dict[str, Any]:
        """The arguments of a call by name, with the defaults."""
        arguments = {a.name: a.default_value for a in self.overload._schema.arguments}
        return arguments | dict(zip(arguments, args, strict=False)) | dict(kwargs or {})

    def __call__(self, arguments: dict[str, Any]) -> Any:
        formal = self.overload._schema.arguments
        return self.overload(
            *(arguments[a.name] for a in formal if not a.kwarg_only),
            **{a.name: arguments[a.name] for a in formal if a.kwarg_only},
        )


def as_operator(target: Any) -> Operator | None:
    """The operator that a node of an exported graph calls, if it calls one."""
    return Operator(target) if hasattr(target, "_schema") else None


def routing_operators(
    run: Callable[[Operator, dict[str, Any], Callable[[], Any]], Any],
) -> AbstractContextManager[Any]:
    """A block in which `run(operator, arguments, proceed)` stands in for each operator.

    `arguments` has the defaults too, and `proceed()` makes the original call.
    """

    class Router(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            operator = Operator(func)
            return run(
                operator, operator.named(args, kwargs), lambda: func(*args, **(kwargs or {}))
            )

    return Router()  # type: ignore[no-untyped-call]
