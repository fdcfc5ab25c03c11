"""Checking a config section against the signature of what it configures."""

import inspect
import re
import typing
from collections.abc import Callable, Collection, Mapping
from functools import partial, wraps
from typing import Any, TypeVar

import pydantic
from hydra.utils import get_object
from pydantic_core import SchemaError

from sparsetrain.base import secrets
from sparsetrain.config.limits import from_text
from sparsetrain.errors import UsageError, described, suggest

T = TypeVar("T")
Section = dict[str, Any]
_HYDRAS_KEYS = ("_target_", "_args_", "_partial_", "_convert_")
_TYPE_CHECKING = pydantic.ConfigDict(arbitrary_types_allowed=True, strict=True)
_validators: dict[str, tuple[Any, pydantic.TypeAdapter[Any]]] = {}


def load_target(name: str, section: Section) -> Callable[..., Any]:
    path = section.get("_target_")
    if not isinstance(path, str):
        raise UsageError(f"{name} has no _target_. Choose one with {name}=NAME.")
    try:
        target: Callable[..., Any] = get_object(path)
    except Exception as error:  # Importing the user's module can raise anything.
        raise UsageError(
            f"{name}._target_={path} cannot be loaded: {error.__cause__ or error}"
        ) from None
    if not callable(target):
        raise UsageError(f"{name}._target_={path} is no function or class.")
    return target


def bind_target(
    name: str,
    section: Section,
    own: Collection[str] = (),
    supplied: Collection[str] = (),
    untyped: Collection[str] = (),
) -> "partial[Any]":
    """The section's `_target_`, with its arguments checked and bound.

    The caller handles the keys in `own` itself, and passes the arguments in `supplied` later. Our
    own files have set the dotted keys in `untyped`, so the target gets only those that it takes.
    """
    target = load_target(name, section)
    parameters = inspect.signature(target).parameters
    spare = [k for k in section if f"{name}.{k}" in untyped and k not in (*parameters, *own)]
    if spare and any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        target = _dropping_refused(target, spare)
    else:
        for key in spare:
            del section[key]
    return bind(target, name, section, ("_target_", *own), supplied)


def _dropping_refused(target: Callable[..., T], spare: Collection[str]) -> Callable[..., T]:
    """A target with `**kwargs` shows only when it is called whether it takes a key."""

    @wraps(target, updated=())
    def call(*args: Any, **kwargs: Any) -> T:
        try:
            return target(*args, **kwargs)
        except TypeError as error:
            if not (refused := [k for k in spare if k in kwargs and repr(k) in str(error)]):
                raise
        return call(*args, **{key: value for key, value in kwargs.items() if key not in refused})

    return call


def bind(
    target: Callable[..., T],
    name: str,
    section: Section,
    own: Collection[str] = (),
    supplied: Collection[str] = (),
) -> "partial[T]":
    """Check `section`, and complete it in place with the defaults, which identify a run too."""
    parameters = inspect.signature(target).parameters
    open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    named = {
        key: parameter
        for key, parameter in parameters.items()
        if key not in supplied
        and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    for key in section:
        if key not in named and key not in own and not open_ended:
            known = [*named, *(other for other in own if other != "_target_")]
            raise UsageError(f"There is no key '{name}.{key}' here. {suggest(str(key), known)}")
    arguments = {key: built(f"{name}.{key}", v) for key, v in section.items() if key not in own}
    hints = _hints(inspect.unwrap(target))
    for key, parameter in named.items():
        if key in own:
            continue
        if key in arguments:
            hint = hints.get(key, Any)
            if (decoded := from_text(section[key])) is not section[key] and not _fits(
                section[key], hint
            ):
                section[key] = arguments[key] = decoded
            arguments[key] = _as_hinted(f"{name}.{key}", arguments[key], hint)
            if _is_masked_default(key, section[key], parameter.default):
                del arguments[key]
        elif parameter.default is parameter.empty:
            raise UsageError(f"{name}.{key} needs a value.")
        elif isinstance(default := parameter.default, bool | int | float | str | tuple | None):
            section[key] = _as_recorded(key, default)
    return partial(target, **arguments)


def _as_recorded(key: str, default: object) -> object:
    """A default can be a secret too, as in `def load(token=os.environ["TOKEN"])`."""
    if isinstance(default, str):
        return secrets.masked(secrets.concealed({key: default})[key])
    return list(default) if isinstance(default, tuple) else default


def _is_masked_default(key: str, value: object, default: object) -> bool:
    return isinstance(value, str) and secrets.MASK in value and value == _as_recorded(key, default)


def check_type(key: str, value: object, hint: Any) -> None:
    try:
        _validator(hint).validate_python((value,))
    except (pydantic.PydanticUserError, SchemaError):  # A library's hint, which is left to it.
        return
    except pydantic.ValidationError as error:
        wishes = [fault["msg"].removeprefix("Input should be ") for fault in error.errors()]
        usable = [w for w in dict.fromkeys(wishes) if not re.search(r"instance of|callable", w)]
        wanted = " or ".join(usable).replace("a valid ", "a ").replace("a int", "an int")
        if "instances are not allowed as a Sequence" in wanted or not wanted:
            wanted = "a list, such as [a,b]" if "Sequence" in str(hint) else "of another type"
        raise UsageError(f"{key} cannot be {value!r}: it should be {wanted}.") from None


def _validator(hint: Any) -> pydantic.TypeAdapter[Any]:
    """Building one takes far longer than using it, and a sweep's jobs ask for the same ones."""
    # A hint need not be hashable, and equal ones may word their errors differently.
    known = _validators.get(repr(hint))
    if known is None or known[0] != hint:
        known = hint, pydantic.TypeAdapter(tuple[hint], config=_TYPE_CHECKING)
        _validators[repr(hint)] = known
    return known[1]


def _fits(value: object, hint: Any) -> bool:
    try:
        check_type("", value, hint)
    except UsageError:
        return False
    return True


def _as_hinted(key: str, value: Any, hint: Any) -> Any:
    """Check a value's type. YAML has no tuples, so a list becomes one if the hint demands it."""
    try:
        check_type(key, value, hint)
    except UsageError:
        if not isinstance(value, list) or "tuple" not in str(hint).lower():
            raise
        check_type(key, value := tuple(value), hint)
    return value


def built(key: str, value: Any) -> Any:
    """The argument that a config's value stands for: with its secrets, and built if it says how."""
    value = secrets.revealed(key, value)
    return _instance(key, value) if isinstance(value, Mapping) and "_target_" in value else value


def _instance(key: str, value: Any) -> Any:
    """As Hydra's `instantiate`, which would resolve each `${…}` in a finished config once more."""
    if isinstance(value, list):
        return [_instance(key, item) for item in value]
    if not isinstance(value, Mapping):
        return value
    is_target, arguments = "_target_" in value, dict(value)
    if not is_target or arguments.pop("_recursive_", True):
        arguments = {name: _instance(f"{key}.{name}", item) for name, item in arguments.items()}
    if not is_target:
        return arguments
    target = load_target(key, arguments)
    positional, is_partial = arguments.get("_args_", ()), arguments.get("_partial_")
    named = {name: item for name, item in arguments.items() if name not in _HYDRAS_KEYS}
    try:
        return partial(target, *positional, **named) if is_partial else target(*positional, **named)
    except Exception as error:  # It may be the user's code.
        raise UsageError(f"{key} cannot be built: {described(error)}") from None


def _hints(target: Callable[..., Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(target.__init__ if inspect.isclass(target) else target)
    except (NameError, TypeError):  # The user's annotations need not be importable.
        return {}
