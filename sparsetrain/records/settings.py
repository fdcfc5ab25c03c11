"""A run's settings by dotted key, and naming runs by the settings that tell them apart."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from sparsetrain.cli.table_formats import as_text
from sparsetrain.records.identity import RECORDED_KEYS, Config, choice

Settings = dict[str, Any]
TARGET = "method.sparsity"
CHOICES = ("data", "model", "method", "optim", "schedule")
#: The sections that select a kind of experiment, as in `experiments.kinds`, which needs PyTorch.
EXPERIMENT_SECTIONS = ("lottery", "scan", "instability")
_OF_EVERY_OPTIMIZER = ("optim.lr", "optim.weight_decay")
#: Checksums mean nothing to a reader, and the report gives each calibration's protocol anyway.
_OBSCURE = ("inputs.", "train.calibration_")
_IN_THE_CHOICE = ("model.name", "model.depth")
#: A run may resume with other values of these, but they change rounding or BatchNorm's batches.
_NUMERICS = {
    "train.backend": "backend",
    "train.accumulate": "accumulate",
    "train.tf32": "tf32",
    "environment.ranks": "ranks",
}
#: These say where and how a run is logged, and nothing of the experiment.
_OF_THE_LOGS = ("wandb.", "checkpoint.")


def choices_of(config: Config) -> Settings:
    """The short names of a run's experiment, data, model, method and so on."""
    experiment = next((name for name in EXPERIMENT_SECTIONS if name in config), "train")
    settings = {"experiment": experiment} | {group: choice(config, group) for group in CHOICES}
    inputs = config.get("inputs", {})
    if inputs.get("start", {}).get("masked") and settings["method"] == "dense":
        settings["method"] = "fixed"
    teacher = inputs.get("teacher")
    return settings | {"teacher": "none" if teacher is None else teacher.get("model", "file")}


def numerics_of(config: Config) -> Settings:
    """What was in force as the run trained, never `auto`. It is a list if a resume changed it.

    A job that has not started has no environment, and so none of these.
    """
    if "environment" not in config:
        return {}
    return {key: config["environment"][name] for key, name in _NUMERICS.items()}


def typed_settings(config: Config) -> Settings:
    """A run's choices, and every key that its command could have set, other than `out`."""
    settings = choices_of(config)
    for name, value in config.items():
        if name in (*RECORDED_KEYS, "out", "untyped", "seed"):
            continue
        if isinstance(value, Mapping):
            settings |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            settings[name] = value
    # The seed is last, so that repeats are sorted together.
    return settings | numerics_of(config) | {"seed": config["seed"]}


def run_labels(configs: Sequence[Config]) -> list[Settings]:
    """For each run, the settings that tell it from the others. An empty config has none."""
    settings = [
        {k: v for k, v in typed_settings(config).items() if not k.startswith(_OF_THE_LOGS)}
        for config in configs
        if config
    ]
    labels = iter(distinctions(settings))
    return [next(labels) if config else {} for config in configs]


def sort_key(settings: Settings) -> list[tuple[int, float, str]]:
    """Orders numbers by value and text by the alphabet, with `dense` first."""
    return [
        (0, value, "")
        if isinstance(value, int | float)
        else (1, 0, "" if value == "dense" else str(value))
        for value in settings.values()
    ]


def distinctions(experiments: Sequence[Settings]) -> list[Settings]:
    """Label each experiment with its method and the settings in which it differs from others.

    A key that differs only where a choice does, such as one method's own defaults, is left out.
    """
    labels: list[Settings] = [{} for _ in experiments]
    keys = list(dict.fromkeys(key for settings in experiments for key in settings))
    obscure = [k for k in keys if k.endswith("_target_") or k.startswith(_OBSCURE)]
    for key in (key for key in keys if key not in (*obscure, *_IN_THE_CHOICE)):
        families = [tuple(map(settings.get, causes(key))) for settings in experiments]
        shown = [True] * len(labels) if key == "method" else _differs(key, experiments, families)
        _add(key, labels, experiments, shown)
    for key in (*obscure, *_IN_THE_CHOICE):  # These are shown only where labels are still equal.
        _add(key, labels, experiments, _differs(key, experiments, [repr(each) for each in labels]))
    return labels


def describe(settings: Settings) -> str:
    """Write settings as a label, such as `rigl, optim.lr=0.1`. A choice needs no key."""
    return ", ".join(
        as_text(value) if key in (*CHOICES, "experiment") else f"{key}={as_text(value)}"
        for key, value in settings.items()
    )


def causes(key: str) -> tuple[str, ...]:
    """The choices that can set a key: the data and the model, by their recipes, and its section."""
    section, dot, _ = key.partition(".")
    if not dot or key == TARGET:
        return ()
    own = "experiment" if section in EXPERIMENT_SECTIONS else section
    if section == "distill":
        own = "teacher"
    return ("data", "model") if key in _OF_EVERY_OPTIMIZER else ("data", "model", own)


def _differs(key: str, experiments: Sequence[Settings], families: Sequence[object]) -> list[bool]:
    """For each experiment, whether the key has several values within its family."""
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
