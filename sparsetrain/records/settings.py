"""A run's settings by dotted key, and naming runs by the settings that tell them apart."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from sparsetrain.cli.table_formats import as_text
from sparsetrain.records.identity import RECORDED_KEYS, Config, choice

Settings = dict[str, Any]
TARGET, PATTERN, UNSTRUCTURED = "method.sparsity", "method.pattern", "unstructured"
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
    inputs = config["inputs"]
    start = inputs.get("start", {})
    if (start.get("masked") or start.get("shrunk")) and settings["method"] == "dense":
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
        if name in (*RECORDED_KEYS, "out", "untyped", "typed_preprocessing", "seed"):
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
    labels = plain_labels(settings)
    tell_apart(labels, settings)
    in_order = iter(labels)
    return [next(in_order) if config else {} for config in configs]


def sort_key(settings: Settings) -> list[tuple[int, float, str]]:
    """Orders numbers by value and text by the alphabet, with `dense` first."""
    return [
        (0, value, "")
        if isinstance(value, int | float)
        else (1, 0, "" if value == "dense" else str(value))
        for value in settings.values()
    ]


def plain_labels(experiments: Sequence[Settings]) -> list[Settings]:
    """Label each experiment with its method, its pattern, and the settings in which it differs.

    A key that differs only where a choice does, such as one method's own defaults, is left out.
    """
    labels: list[Settings] = [{} for _ in experiments]
    for key in dict.fromkeys(key for settings in experiments for key in settings):
        if not _is_obscure(key):
            families = [tuple(map(settings.get, causes(key))) for settings in experiments]
            add_where_it_differs(key, labels, experiments, families)
        for label, settings in zip(labels, experiments, strict=True):
            if key == "method" or (
                key == PATTERN and settings.get(key) not in (None, UNSTRUCTURED)
            ):
                label[key] = settings[key]
    return labels


def tell_apart(labels: list[Settings], experiments: Sequence[Settings]) -> None:
    """Add obscure keys, such as checksums, to labels that would otherwise lie on one line."""
    for key in dict.fromkeys(key for settings in experiments for key in settings):
        if _is_obscure(key):
            lines = [repr({k: v for k, v in label.items() if k != TARGET}) for label in labels]
            add_where_it_differs(key, labels, experiments, lines)


def add_where_it_differs(
    key: str, labels: list[Settings], experiments: Sequence[Settings], families: Sequence[object]
) -> None:
    """Add a key to the label of each experiment in whose family it has several values."""
    values = defaultdict(set)
    for settings, family in zip(experiments, families, strict=True):
        if key != TARGET or key in settings:
            values[family].add(repr(settings.get(key, ...)))
    for label, settings, family in zip(labels, experiments, families, strict=True):
        if len(values[family]) > 1 and key in settings and (key, settings[key]) != (TARGET, None):
            label[key] = settings[key]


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


def _is_obscure(key: str) -> bool:
    return key.endswith("_target_") or key.startswith(_OBSCURE) or key in _IN_THE_CHOICE
