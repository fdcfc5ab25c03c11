"""How a config key takes part in a run's identity, said where the key is declared.

A plain field or argument is part of the identity. Any other role goes in its annotation:

    eval_every: Annotated[Duration, CIRCUMSTANCE] = "1ep"
    cutout: Annotated[int, added(older=0)] = 0
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Role:
    in_identity: bool = True
    #: Whether the key came after a release. It then counts only at values other than `older`.
    is_added: bool = False
    older: Any = None
    #: Whether the value is a mapping in which the order of the entries matters.
    is_ordered: bool = False


#: The key is recorded but free to change, so that a run can be moved, resumed or extended.
CIRCUMSTANCE = Role(in_identity=False)
#: The value maps globs to something, and a later entry overrides an earlier one.
ORDERED = Role(is_ordered=True)


def added(older: Any) -> Role:
    """The role of a key that is new since a release, where `older` gives the released behaviour.

    At that value the key is left out of the identity, so runs that lack it are still found.
    """
    return Role(is_added=True, older=older)


@functools.cache
def roles_of(declaration: Callable[..., Any]) -> dict[str, Role]:
    """The roles that the fields of a dataclass, or the arguments of a function, declare."""
    return {
        name: note
        for name, parameter in inspect.signature(declaration).parameters.items()
        for note in getattr(parameter.annotation, "__metadata__", ())
        if isinstance(note, Role)
    }
