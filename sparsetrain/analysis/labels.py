"""Naming experiments by the settings that tell them apart."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sparsetrain.experiments.config_keys import identity_of
from sparsetrain.experiments.kinds import KINDS, kind_of
from sparsetrain.records.identity import Config, choice

Settings = dict[str, Any]
TARGET = "method.sparsity"
_CHOICES = ("data", "model", "method", "optim", "schedule")
_EXPERIMENTS = [kind.name for kind in KINDS if kind.has_section]
#: A run may resume with others of these, but they change rounding or BatchNorm's batches.
_NUMERICS = ("train.backend", "train.accumulate", "environment.ranks")
_OF_EVERY_OPTIMIZER = ("optim.lr", "optim.weight_decay")
#: Checksums mean nothing to a reader, and the report gives each calibration's protocol anyway.
_OBSCURE = ("inputs.", "train.calibration_")
_IN_THE_CHOICE = ("model.name", "model.depth")


def settings_of(config: Config) -> Settings:
    """Everything that must be equal for two runs to be averaged."""
    settings: Settings = {"experiment": kind_of(config).name}
    settings |= {group: choice(config, group) for group in _CHOICES}
    if config.get("inputs", {}).get("start", {}).get("masked"):
        settings["method"] = "fixed"
    teacher = config.get("inputs", {}).get("teacher")
    settings["teacher"] = "none" if teacher is None else teacher.get("model", "file")
    identity = identity_of(config)
    settings |= identity.older_values() | identity.across_seeds()
    for key in _NUMERICS:
        section, _, name = key.partition(".")
        settings[key] = config.get(section, {}).get(name)
    return settings


def distinctions(experiments: Sequence[Settings]) -> list[Settings]:
    """For each, its method and those of its settings that differ between them.

    A key that differs only where a choice does, such as one method's own defaults, is left out.
    """
    labels: list[Settings] = [{} for _ in experiments]
    keys = list(dict.fromkeys(key for settings in experiments for key in settings))
    obscure = [k for k in keys if k.endswith("_target_") or k.startswith(_OBSCURE)]
    for key in (key for key in keys if key not in (*obscure, *_IN_THE_CHOICE)):
        families = [tuple(map(settings.get, _causes(key))) for settings in experiments]
        shown = [True] * len(labels) if key == "method" else _differs(key, experiments, families)
        _add(key, labels, experiments, shown)
    for key in (*obscure, *_IN_THE_CHOICE):  # Only where nothing plainer does it.
        _add(key, labels, experiments, _differs(key, experiments, [repr(each) for each in labels]))
    return labels


def as_text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else " " for letter in text)


def describe(settings: Settings) -> str:
    return ", ".join(
        as_text(value) if key in (*_CHOICES, "experiment") else f"{key}={as_text(value)}"
        for key, value in settings.items()
    )


def _causes(key: str) -> tuple[str, ...]:
    """The choices that bring a key along: the data and model, by their recipe, and its own."""
    section, dot, _ = key.partition(".")
    if not dot or key == TARGET:
        return ()
    own = "experiment" if section in _EXPERIMENTS else section
    if section == "distill":
        own = "teacher"
    return ("data", "model") if key in _OF_EVERY_OPTIMIZER else ("data", "model", own)


def _differs(key: str, experiments: Sequence[Settings], families: Sequence[object]) -> list[bool]:
    """For each, whether the key has several values within its family."""
    values = defaultdict(set)
    for settings, family in zip(experiments, families, strict=True):
        if key != TARGET or key in settings:
            values[family].add(repr(settings.get(key, ...)))
    return [len(values[family]) > 1 for family in families]


def _add(
    key: str, labels: list[Settings], experiments: Sequence[Settings], shown: list[bool]
) -> None:
    for label, settings, show in zip(labels, experiments, shown, strict=True):
        if show and key in settings and not (key == TARGET and settings[key] is None):
            label[key] = settings[key]
