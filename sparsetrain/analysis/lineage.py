"""What results must share to be averaged, ranked or paired, and the labels that show they do not.

Seeds are averaged only if all their settings are equal. Ranking and pairing are between different
settings by their nature, so they ask for less: the same `ASPECTS`.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sparsetrain.errors import warn
from sparsetrain.records.benchmark_scores import protocol_labels
from sparsetrain.records.identity import Config, Identity
from sparsetrain.records.saved_run import Run
from sparsetrain.records.settings import (
    PATTERN,
    UNSTRUCTURED,
    Settings,
    add_where_it_differs,
    choices_of,
    numerics_of,
    plain_labels,
    tell_apart,
    typed_settings,
)
from sparsetrain.records.sources import DATA_FILES, Sources

#: A digest by its key and its scope. Two digests with the same key and scope are versions of one
#: thing, such as a file, that has changed between runs.
Versions = dict[tuple[str, str], str]


@dataclass(frozen=True, eq=False)
class Aspect:
    """One respect in which two results must agree for a comparison of their methods to be fair."""

    name: str
    #: The settings that it consists of. Each stands for the keys below it too.
    keys: tuple[str, ...]
    #: The keys in which users type its files. A label shows these in preference to a checksum.
    paths: tuple[str, ...] = ()
    #: The settings that explain a difference in it, so that it needs no label of its own.
    explained_by: tuple[str, ...] = ()

    def has(self, key: str) -> bool:
        return _is_below(key, self.keys) and key != "task.penalty"  # That only changes training.

    def is_shown_by(self, label: str) -> bool:
        return _is_below(label, (*self.keys, *self.paths, *self.explained_by))

    def of(self, settings: Settings) -> Settings:
        return {k: v for k, v in settings.items() if self.has(k) and v not in (None, UNSTRUCTURED)}


DATA = Aspect(
    "data",
    ("inputs.data", "data.contents"),
    (
        *("data.train", "data.test", "data.root", "data.labels", "data.tokenizer"),
        *("data.bos", "data.train_windows"),
    ),
    explained_by=("data",),
)
START = Aspect(
    "starting point",
    ("start.take", "inputs.start", "inputs.weights"),
    ("start.run", "start.stage", "model.weights"),
    explained_by=("model.name", "model.pretrained"),
)
CODE = Aspect("code", ("code", "start_code"))
TASK = Aspect("task", ("task",))
MODEL = Aspect("model", ("model", "inputs.model"))
TEACHER = Aspect("teacher", ("teacher", "inputs.teacher"), ("distill.teacher", "distill.stage"))
PREPROCESSING = Aspect(
    "preprocessing", ("inputs.preprocessing",), explained_by=("data", "model", "start", "teacher")
)
GIVEN_MASKS = Aspect("given masks", ("inputs.masks",), ("method.masks",), explained_by=("method",))
MASK_PATTERN = Aspect("pattern", (PATTERN,), explained_by=("method",))
BENCHMARKS = Aspect("benchmark protocol", ("benchmark",))
ASPECTS = (
    *(DATA, TASK, MODEL, START, TEACHER, PREPROCESSING, GIVEN_MASKS, MASK_PATTERN),
    *(BENCHMARKS, CODE),
)
PATH_KEYS = tuple(key for aspect in ASPECTS for key in aspect.paths)

_OF_THE_WEIGHTS = ("model", "model.name", "model.weights", "model.pretrained", "start.run")
#: The keys whose change brings a change in these settings with it. Nothing is listed for the data,
#: since scores on different examples are never compared.
_FOLLOWS_FROM = {
    "model": ("model",),
    "inputs.model": ("model", "model.name"),
    "inputs.weights": (*_OF_THE_WEIGHTS, "model.new_classifier"),
    "inputs.start": _OF_THE_WEIGHTS,
    "inputs.start.stage": ("start.stage",),
    "inputs.start.masked": ("start.stage", "start.take"),
    "start.take": ("start.run",),
    "teacher": ("distill.teacher",),
    "inputs.teacher": ("teacher", "distill.teacher"),
    "inputs.teacher.stage": ("distill.stage",),
    "inputs.masks": ("method", "method.masks", "model.weights"),
    "inputs.preprocessing": (
        *(*_OF_THE_WEIGHTS, "teacher", "distill.teacher"),
        *("preprocessing", "data.size", "data.mean", "data.std"),
    ),
    "task": ("task._target_",),
}


def settings_of(config: Config) -> Settings:
    """Everything in a config that must be equal for two runs to be averaged."""
    settings = choices_of(config) | Identity(config).across_seeds() | numerics_of(config)
    # The identity has 1e18 as a whole number, which a label would spell out in full.
    return settings | {k: float(v) for k, v in settings.items() if _is_huge(v)}


def follows_from(key: str, varied: Collection[str]) -> bool:
    """Whether a user who compares the values of the `varied` keys means this one to differ too."""
    causes = (c for start, own in _FOLLOWS_FROM.items() if _is_below(key, (start,)) for c in own)
    return not DATA.has(key) and any(cause in varied for cause in (key, *causes))


def stands_for_files(key: str) -> bool:
    """Whether a label is a path or a checksum, which runs that are comparable need not all have."""
    return key in PATH_KEYS or _is_below(key, ("inputs", *DATA.keys, *CODE.keys))


def labels_of(experiments: Sequence[Settings], configs: Sequence[Config]) -> list[Settings]:
    """Label each experiment, so that two which differ in an aspect show it whatever else differs.

    `configs` has one run's config for each.
    """
    labels, typed = plain_labels(experiments), [typed_settings(config) for config in configs]
    for aspect in ASPECTS:
        # A file may have been moved between runs. Equal contents go by the first of their paths.
        paths: dict[str, Settings] = {}
        facts = []
        for settings, written in zip(experiments, typed, strict=True):
            own = aspect.of(settings)
            given = {key: written[key] for key in aspect.paths if written.get(key) is not None}
            facts.append(paths.setdefault(as_key(own), given) | own)
        for key in dict.fromkeys((*aspect.paths, *(key for own in facts for key in own))):
            families = [
                {k: v for k, v in label.items() if k in ("data", "model") or aspect.is_shown_by(k)}
                for label in labels
            ]
            add_where_it_differs(key, labels, facts, [as_key(family) for family in families])
    tell_apart(labels, experiments)
    return [
        {key: _as_written(key, value, config) for key, value in label.items()}
        for label, config in zip(labels, configs, strict=True)
    ]


def _as_written(key: str, value: Any, config: Config) -> Any:
    """A label's value, with the mappings that the identity holds as lists of pairs."""
    if not isinstance(value, list) or not any(isinstance(item, list) for item in value):
        return value
    written: Any = config
    for name in key.split("."):
        if not isinstance(written, Mapping) or name not in written:
            return value
        written = written[name]
    return written


def versions_of(runs: Iterable[Run]) -> dict[Run, Versions]:
    """For each run, the digests of what its config only names: code, files and other runs."""
    versions = {run: _recorded_versions(run) for run in runs}
    experiments: dict[str, list[Run]] = defaultdict(list)
    for run in versions:
        experiments[as_key(settings_of(run.config))].append(run)
    for repeats in experiments.values():
        sources = {run: Sources.of(run.config) for run in repeats}
        distinct = {repr(own): own for own in sources.values() if own is not None}.values()
        for run, own in sources.items():
            for other in distinct:
                versions[run] = _lacking(own, other, run.config["inputs"]["data"]) | versions[run]
    return versions


def version_settings(versions: Mapping[Run, Versions]) -> dict[Run, Settings]:
    """For each run, a setting for each thing that the runs have in more than one version."""
    digests = defaultdict(set)
    for own in versions.values():
        for thing, digest in own.items():
            digests[thing].add(digest)
    return {
        run: {thing[0]: digest for thing, digest in own.items() if len(digests[thing]) > 1}
        for run, own in versions.items()
    }


def warn_of_versions(settings: Iterable[Settings]) -> None:
    """The config is the same, so the user may well expect one row where there are several."""
    names = {
        "data.contents": DATA_FILES,
        "inputs.start.checksum": "the run that they start from",
        "inputs.teacher.checksum": "their teacher",
    }
    if keys := sorted({key for own in settings for key in own}):
        names |= {key: f"the {key.replace('.', ' ', 1)}" for key in keys if BENCHMARKS.has(key)}
        changed = dict.fromkeys(names.get(key, key.partition(".")[2]) for key in keys)
        warn(
            f"These runs were made with different versions of {', '.join(changed)}, and are not "
            "averaged, ranked or paired across them."
        )


def as_key(settings: Settings) -> str:
    return json.dumps(settings, sort_keys=True, default=str)


def _recorded_versions(run: Run) -> Versions:
    inputs, versions = run.config["inputs"], Versions()
    if (sources := Sources.of(run.config)) is not None:
        versions = _users_versions(sources, inputs["data"])
        # Our own code has versions only within a release, since an upgrade is no edit.
        versions |= {
            (f"code.{n}", str(sources.version)): d[:8] for n, d in sources.own_code.items()
        }
    for task, label in protocol_labels(run.stages.values()).items():
        versions[f"benchmark.{task}", ""] = label
    for role in ("start", "teacher"):
        # The same stage of the same run has other weights if it was redone, as on another device.
        if "checksum" in (origin := inputs.get(role, {})):
            seed = run.seed if origin["seed"] is None else origin["seed"]
            scope = [origin["experiment"], origin["stage"], seed]
            if role == "start":
                scope += [run.config["start"]["take"], run.config["model"]["new_classifier"]]
            versions[f"inputs.{role}.checksum", repr(scope)] = origin["checksum"]
    return versions


def _users_versions(sources: Sources, data: str) -> Versions:
    """Two datasets differ in their contents anyway, so each `data` is a scope of its own."""
    files = {f"code.{name}": digest for name, digest in sources.code.items()}
    files |= {f"start_code.{name}": digest for name, digest in sources.inherited_code.items()}
    # A file has several digests if the runs that led to this one saw several versions of it.
    short = {(key, ""): "+".join(d[:8] for d in digest.split("+")) for key, digest in files.items()}
    return short | ({} if sources.data is None else {("data.contents", data): sources.data})


def _lacking(own: Sources | None, of_a_repeat: Sources, data: str) -> Versions:
    """Stand-ins for what a repeat of a run has recorded, where they must keep the two apart."""
    theirs = _users_versions(of_a_repeat, data)
    if own is None:  # It depended on those files too, and nothing says that they were the same.
        return dict.fromkeys(theirs, "unrecorded")
    differing = own.differences(of_a_repeat)
    return {thing: "none" for thing in theirs if thing[0].partition(".")[2] in differing}


def _is_huge(value: object) -> bool:
    return isinstance(value, int) and 1e16 <= abs(value) < 1e300 and float(value) == value


@functools.cache
def _is_below(key: str, starts: tuple[str, ...]) -> bool:
    return any(key == start or key.startswith(f"{start}.") for start in starts)
