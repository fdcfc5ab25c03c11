"""Checking a whole composed config, and binding its sections into a job."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from typing import Any, get_type_hints

from torch import nn

from sparsetrain.config.binding import Section, bind, bind_target, check_type
from sparsetrain.config.limits import check_numbers
from sparsetrain.errors import UsageError, suggest
from sparsetrain.experiments.architectures import MODEL_ARGUMENTS
from sparsetrain.experiments.config_keys import DataKeys, ModelKeys, TopLevel
from sparsetrain.experiments.fixed_masks import FixedMasks
from sparsetrain.experiments.job import Job
from sparsetrain.experiments.kinds import KINDS, Kind, kind_of, kinds_in
from sparsetrain.experiments.lottery import NOT_ONE_SHOT
from sparsetrain.experiments.start_settings import StartSettings
from sparsetrain.experiments.workbench import MaskSelection
from sparsetrain.records.wandb_mirror import WandbSettings
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.narrowing import Narrowing
from sparsetrain.training.checkpoints import CheckpointSettings
from sparsetrain.training.settings import TrainSettings
from sparsetrain.training.trainer import Recipe


def bind_job(composed: Mapping[str, Any]) -> Job:
    """Check all that can be checked without the data and the device, and fill in the defaults."""
    config = copy.deepcopy(dict(composed))
    config.setdefault("on_code_change", "stop")  # A job may have been queued without it.
    _check_top_level(config)
    check_numbers(config)
    kind = kind_of(config)
    own_section = config[kind.name] if kind.has_section else {}
    start = bind(StartSettings, "start", config["start"])()
    architecture = bind_model(config["model"])
    _check_starting_point(config["model"], start)
    method = _method(config["method"], kind)
    return Job(
        config=config,
        data_source=bind_target(
            "data", config["data"], _own_keys(DataKeys, "data", config["data"])
        ),
        architecture=architecture,
        recipe=Recipe(
            bind(TrainSettings, "train", config["train"])(),
            bind_target("optim", config["optim"])(),
            bind_target("schedule", config["schedule"])(),
        ),
        selection=bind(MaskSelection, "masks", config["masks"])(),
        start=start,
        checkpoint=bind(CheckpointSettings, "checkpoint", config["checkpoint"])(),
        wandb=bind(WandbSettings, "wandb", config["wandb"])(),
        kind=kind,
        settings=bind(kind.settings, kind.name, own_section)(),
        method=method,
    )


def bind_model(section: Section) -> "partial[nn.Module]":
    return bind_target("model", section, _own_keys(ModelKeys, "model", section), MODEL_ARGUMENTS)


def _own_keys(declaration: type[Any], name: str, section: Section) -> list[str]:
    """Check and complete the keys of a section that are the job's and not its target's."""
    hints = get_type_hints(declaration)
    for field in fields(declaration):
        value = section.setdefault(field.name, field.default)
        check_type(f"{name}.{field.name}", value, hints[field.name])
    return list(hints)


def _check_top_level(config: dict[str, Any]) -> None:
    required = get_type_hints(TopLevel)
    hints = required | {kind.name: dict[Any, Any] for kind in KINDS if kind.has_section}
    if "exp" in config:
        raise UsageError(
            "The experiment file's keys landed under 'exp', where they would do nothing. Make "
            "'# @package _global_' its first line."
        )
    for key, value in config.items():
        if key not in hints:
            raise UsageError(f"There is no key {key!r}. {suggest(str(key), hints)}")
        check_type(key, value, hints[key])
    for key in required:
        if key not in config:
            raise UsageError(f"The config needs {key!r}.")
    if len(kinds_in(config)) > 1:
        raise UsageError(
            "A run is a lottery or an instability analysis, not both. For a ticket's instability, "
            "set start.run to the lottery's folder and start.take=ticket."
        )


def _check_starting_point(model: Section, start: StartSettings) -> None:
    if model["weights"] is not None and start.run is not None:
        raise UsageError("model.weights and start.run both say where to start. Give one of them.")
    if model["new_classifier"] and model["weights"] is None and start.run is None:
        raise UsageError("model.new_classifier does nothing without model.weights or start.run.")


def _method(section: Section, kind: Kind) -> Method | Narrowing | FixedMasks:
    if kind.has_rounds:
        if section.get("sparsity") is not None:
            raise UsageError(
                f"method.sparsity={section['sparsity']} would do nothing in the lottery. Its "
                "sparsity follows from lottery.rate, a fraction such as 0.2, and lottery.rounds."
            )
        create = bind_target("method", section, own=["sparsity"])
        if "sparsity" not in inspect.signature(create).parameters:
            raise UsageError(NOT_ONE_SHOT)
        method = create(sparsity=0.5)  # Only its parts are used.
    else:
        method = bind_target("method", section)()
    if not isinstance(method, Method | Narrowing | FixedMasks):
        raise UsageError(f"method._target_ must return a Method, not {type(method).__name__}.")
    return method
