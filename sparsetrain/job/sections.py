"""Binding the sections whose `_target_` may be anyone's code."""

import copy
import inspect
import pkgutil
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import fields
from functools import partial
from types import SimpleNamespace
from typing import Any, get_type_hints

from torch import nn
from torch.optim import Optimizer

from sparsetrain import data, models, tasks
from sparsetrain.base.seeds import seeded
from sparsetrain.config.binding import Section, bind_target, built, check_type, load_target
from sparsetrain.data.holding_out import HoldOutBy, holding_out_by
from sparsetrain.data.torch_datasets import as_dataset
from sparsetrain.errors import UsageError, described, resolved, suggest
from sparsetrain.job.architectures import supplied_arguments
from sparsetrain.job.config_keys import DataKeys, ModelKeys
from sparsetrain.job.task_choice import TASK_ARGUMENTS, TaskChoice
from sparsetrain.job.text_settings import fill_in_length, reading_what_is_needed
from sparsetrain.training.any_optimizer import AnyOptimizer, own_keys_of
from sparsetrain.training.callback_list import MakeCallback, check_is_callback
from sparsetrain.training.optimizers import LayerRates, OptimizerRecipe

_GROUPING_KEYS = {"decay_all": bool, "layer_lr": LayerRates}


def bind_model(section: Section, untyped: Collection[str] = ()) -> "partial[nn.Module]":
    target = load_target("model", section)
    own = _own_keys(ModelKeys, "model", section)
    return bind_target("model", section, own, supplied_arguments(target), untyped)


def bind_data(config: Section) -> "partial[object]":
    """Text follows the rest of the config in its tokenizer, and in what its labels are."""
    section, model = config["data"], config["model"]
    target = load_target("data", section)
    if load_target("model", model) is models.hf and section.get("tokenizer") is None:
        reads_characters = target is data.tiny_shakespeare and not model.get("pretrained", True)
        if (
            target in (data.text, data.labelled_text, data.tiny_shakespeare)
            and not reads_characters
        ):
            section["tokenizer"] = model.get("name")
    if target is data.labelled_text and config["task"].get("_target_") is not None:
        section["numeric"] = (
            section.get("numeric") or load_target("task", config["task"]) is tasks.Regression
        )
    fill_in_length(config)
    own = _own_keys(DataKeys, "data", section)
    with seeded(0):  # The data, with any part that is built for it, is the same for every seed.
        source = bind_target("data", section, own, untyped=config.get("untyped", ()))
    return reading_what_is_needed(source, config)


def loaded_data(source: Callable[[], object], hold_out_by: HoldOutBy) -> data.Dataset:
    with seeded(0), holding_out_by(hold_out_by):
        return as_dataset(source())


def bind_task(section: Section) -> TaskChoice:
    penalty = built("task.penalty", section.setdefault("penalty", None))
    if isinstance(penalty, str):
        penalty = resolved(penalty, "penalty")
    if penalty is tasks.l1:
        raise UsageError("Write 'task.penalty={_target_:sparsetrain.tasks.l1,strength:1e-4}'.")
    if not (penalty is None or callable(penalty)):
        raise UsageError(f"task.penalty must name a function of the model, not {penalty!r}.")
    if section.setdefault("_target_", None) is not None:
        return TaskChoice(bind_target("task", section, ["penalty"], TASK_ARGUMENTS), penalty)
    _refuse_unknown("task", [key for key in section if key != "_target_"], ["penalty"])
    return TaskChoice(None, penalty)


def bind_optimizer(section: Section, untyped: Collection[str]) -> OptimizerRecipe | AnyOptimizer:
    """The target is an optimizer's class, a factory of optimizers, or one of our recipes."""
    target = load_target("optim", section)
    parameters = inspect.signature(target).parameters
    if not (_is_optimizer_class(target) or _takes_parameters_first(target, section)):
        recipe = bind_target("optim", section, untyped=untyped)()
        if not isinstance(recipe, OptimizerRecipe | AnyOptimizer):
            raise UsageError("optim._target_ must take the parameters, or the model, first.")
        return recipe
    named = {
        key: parameter
        for key, parameter in list(parameters.items())[1:]
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    required = [key for key, parameter in named.items() if parameter.default is parameter.empty]
    # Our files' values were chosen for another optimizer, so this one's own defaults count.
    for key in [key for key in section if f"optim.{key}" in untyped and key not in required]:
        del section[key]
    for key in required:
        if key not in section:
            raise UsageError(f"optim.{key} needs a value.")
    grouping = {key: section[key] for key in _GROUPING_KEYS if key in section}
    for key, value in grouping.items():
        check_type(f"optim.{key}", value, _GROUPING_KEYS[key])
    options = {k: _option(k, v) for k, v in section.items() if k not in ("_target_", *grouping)}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        _refuse_unknown("optim", [key for key in options if key not in own_keys_of(target)], named)
    return AnyOptimizer(target, options, **grouping)


def bind_callbacks(entries: list[Any]) -> list[MakeCallback]:
    makers: list[MakeCallback] = []
    for entry in entries:
        if not (isinstance(entry, str) or (isinstance(entry, dict) and "_target_" in entry)):
            raise UsageError(f"A callback is an import path or has a _target_, unlike {entry!r}.")
        if isinstance(entry, dict):
            makers.append(bind_target("callbacks", entry))
        elif inspect.isclass(found := resolved(entry, "callback")):
            makers.append(found)
        elif inspect.isfunction(found):
            makers.append(partial(SimpleNamespace, on_step=found))
        else:  # Each stage needs one of its own.
            makers.append(partial(copy.deepcopy, found))
        try:
            callback = makers[-1]()
        except Exception as error:  # It is the user's code.
            raise UsageError(f"The callback {entry} cannot be built. {described(error)}") from None
        check_is_callback(callback)
    return makers


def _takes_parameters_first(target: Callable[..., Any], section: Section) -> bool:
    """Whether the target's first argument is required, and is one that the config does not give."""
    first = next(iter(inspect.signature(target).parameters.values()), None)
    if first is None or first.kind is first.VAR_KEYWORD:
        return False
    return first.default is first.empty and first.name not in section


def _refuse_unknown(section: str, keys: Collection[str], known: Collection[str]) -> None:
    if unknown := [key for key in keys if key not in known]:
        advice = suggest(unknown[0], known)
        raise UsageError(f"There is no key '{section}.{unknown[0]}' here. {advice}")


def _own_keys(declaration: type[Any], name: str, section: Section) -> list[str]:
    """Check and complete the keys of a section that are the job's and not its target's."""
    hints = get_type_hints(declaration)
    for field in fields(declaration):
        value = section.setdefault(field.name, field.default)
        check_type(f"{name}.{field.name}", value, hints[field.name])
    return list(hints)


def _option(key: str, value: Any) -> Any:
    """The import path of an optimizer's class gives that class, as SAM needs one."""
    if isinstance(value, str) and "." in value:
        with suppress(ImportError, AttributeError, ValueError):
            if _is_optimizer_class(found := pkgutil.resolve_name(value)):
                return found
    return built(f"optim.{key}", value)


def _is_optimizer_class(target: Callable[..., Any]) -> bool:
    return inspect.isclass(target) and issubclass(target, Optimizer)
