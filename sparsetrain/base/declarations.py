"""Which code is known to do the same at every step, so that a graph may stand in for it."""

import csv
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from sparsetrain.base.torch_internals.modules import hooks_on
from sparsetrain.errors import UsageError

Code = TypeVar("Code")

_MARK = "_sparsetrain_replayable"
_OUR_FOLDER = Path(__file__).parents[1]
#: Their layers and functions keep no count of steps, and read no state from outside.
_KNOWN_PACKAGES = ("sparsetrain", "torch", "torchvision")


def replayable(code: Code) -> Code:
    """Declare that code of your own may be replayed as part of a CUDA graph.

    A replay repeats the operations that the code once ran on the GPU, and runs no Python. So the
    code must do the same operations with the same Python numbers at every step. Whatever varies
    must be in a tensor on the device that is written in place. A callback may do anything in its
    hooks, as long as it changes no Python value that a step reads.

    An optimizer must accept `group["lr"]` as a tensor, and keep all its state in tensors on the
    device. For a loss that changes with the step, give the task a method `augmented`, which runs
    before each replay, and put the changing value into the batch there as a tensor. A scheduler
    with `edit_gradient` or `observe` must do the same in every step, or say in `kind_of_step` which
    steps are alike. A score needs a declaration only under a method that updates its masks at every
    step, since other updates run eagerly.

    Args:
        code: A class, a function or an object: a model, task, penalty, optimizer, gradient rule,
            scheduler or callback. A model's declaration covers all of its layers and hooks. A
            subclass does not inherit a declaration.

    Returns:
        `code` itself, so that this can be used as a decorator.

    Examples:
        >>> @st.replayable
        ... class Doubled(nn.Linear):
        ...     def forward(self, inputs):
        ...         return 2 * super().forward(inputs)
        >>> Doubled(4, 2)(torch.ones(4)).shape
        torch.Size([2])
    """
    if isinstance(code, type):
        setattr(code, _MARK, True)
    elif hasattr(code, "__dict__") and not isinstance(code, MethodType):
        vars(code)[_MARK] = True
    else:
        raise UsageError(f"st.replayable takes a class, a function or an object, not {code!r:.80}.")
    return code


def is_declared(code: object) -> bool:
    return _MARK in getattr(code, "__dict__", ()) or _MARK in vars(_class_of(code))


def is_known(code: object) -> bool:
    """Whether this function, or this object's class, is ours, PyTorch's or torchvision's."""
    if isinstance(code, FunctionType):  # Its file tells the truth, also under `functools.wraps`.
        file = _file_of(code)
        return file is not None and any(map(file.is_relative_to, _known_folders()))
    # A layer's `forward` may have been generated from the user's code, or been replaced by it.
    if isinstance(code, nn.Module):
        forward = inspect.getattr_static(_class_of(code), "forward")
        if not (isinstance(forward, FunctionType) and is_known(forward)):
            return False
    owner = code if isinstance(code, BuiltinFunctionType) else _class_of(code)
    return (owner.__module__ or "").partition(".")[0] in _KNOWN_PACKAGES


def is_ours(code: type) -> bool:
    return code.__module__.partition(".")[0] == "sparsetrain"


def is_installed(code: FunctionType | ModuleType | type) -> bool:
    """Whether it is part of Python, of sparsetrain or of a library, and not in the user's files."""
    if (file := _file_of(code)) is None:  # It is built in, or was typed into a notebook.
        return (code.__name__ if isinstance(code, ModuleType) else code.__module__) != "__main__"
    is_library = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    homes = _OUR_FOLDER, Path(sysconfig.get_path("stdlib"))
    if is_library or any(map(file.is_relative_to, homes)):
        return True
    # `pip install --target` puts libraries into a folder of any name, perhaps beside the user's.
    return any(file in _installed_files(folder) for folder in file.parents)


@cache
def _installed_files(folder: Path) -> frozenset[Path]:
    records = (path.read_text("utf-8").splitlines() for path in folder.glob("*.dist-info/RECORD"))
    return frozenset(folder / row[0] for record in records for row in csv.reader(record) if row)


def _file_of(code: FunctionType | ModuleType | type) -> Path | None:
    if isinstance(code, FunctionType):
        name = code.__code__.co_filename
        return None if name.startswith("<frozen") else Path(name)
    module = code if isinstance(code, ModuleType) else sys.modules.get(code.__module__)
    file = None if module is None else vars(module).get("__file__")
    return None if file is None else Path(file)


def _known_folders() -> list[Path]:
    loaded = (sys.modules.get(package) for package in _KNOWN_PACKAGES)
    return [Path(folder) for module in loaded if module is not None for folder in module.__path__]


def name_of(code: object) -> str:
    is_function = isinstance(code, FunctionType | BuiltinFunctionType)
    return str(getattr(code if is_function else _class_of(code), "__qualname__", code))


def foreign_code(code: object, seen: set[int] | None = None) -> Iterator[object]:
    """Yield other people's code that may run when `code` does: itself, or what it holds.

    Known code is searched for layers, functions and hooks. Foreign code is not looked into, since
    its declaration, or the lack of one, stands for all of it.
    """
    seen = set() if seen is None else seen
    if id(code) in seen:
        return
    seen.add(id(code))
    if is_declared(code) or not (
        is_known(code) or isinstance(code, partial | MethodType | SimpleNamespace)
    ):
        yield code
        return
    for part in _parts_of(code):
        yield from foreign_code(part, seen)


def _parts_of(code: Any) -> list[object]:
    if isinstance(code, MethodType):
        is_own = getattr(type(code.__self__), code.__name__, None) is code.__func__
        return [code.__self__] if is_own else [code.__self__, code.__func__]
    if isinstance(code, partial):
        return [code.func, *filter(_is_code, [*code.args, *code.keywords.values()])]
    parts: list[object] = list(filter(_is_code, getattr(code, "__dict__", {}).values()))
    if isinstance(code, nn.Module):
        parts += [*code.children(), *hooks_on(code)]
        parts += [hook for parameter in code.parameters(False) for hook in hooks_on(parameter)]
    return parts


def _is_code(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


def _class_of(code: object) -> type:
    if isinstance(code, type):
        return code
    if isinstance(code, nn.Module):
        return parametrize.type_before_parametrizations(code)
    return type(code)
