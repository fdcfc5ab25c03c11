"""Bringing what an earlier release stored up to today's format, in memory.

No other code knows of an older format. Whatever is read from a run folder, a checkpoint or a
Sparsifier's state passes through one function here first. The library needs that too, so this
module imports nothing of sparsetrain's above `base`.

A fact that was not recorded becomes None, which other code treats as unknown.
"""

import copy
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from sparsetrain.base import secrets

#: The format of a run folder's config, results and summary.
RUN_FORMAT = 2

#: The value that each key had, in effect, before it existed. These are never today's defaults, and
#: never change. A new key needs a row, and so does a key that keeps a corrected default's old ways.
_BEFORE_IT_EXISTED: dict[str, Any] = {
    "rank_timeout": 30,
    "on_code_change": "stop",
    "preprocessing": "data",
    "callbacks": [],
    "data.hold_out_by": "position",
    "masks.by_method": True,
    "masks.all_matrices": False,
    "model.match_classes": False,
    "model.match_inputs": False,
    "model.probe": True,  # What a probe finds in a saved run is only a warning.
    "task._target_": None,
    "task.penalty": None,
    "train.flops": None,
    "train.cutmix": 0.0,
    "train.rand_augment": None,
    "train.random_erasing": 0.0,
    "train.calibration_examples": 128,
    "train.calibration_order": "random",
    "train.validate_every": None,
    "train.replay": "auto",  # Steps were eager, but a replay gives the same result.
    "lora.rank": None,
    "lora.alpha": None,
    "train.streaming": "auto",  # Models went to the device whole, which gives the same result.
    "start.run": None,
    "start.stage": None,
    "start.take": "trained",
    "start.zeros": "fill",
    "distill.teacher": None,
    "distill.stage": None,
    "distill.task_weight": 0.5,
    "distill.output_weight": 0.5,
    "distill.outputs": "auto",
    "distill.temperature": 2.0,
    "distill.squarehead_weight": 0.0,
    "distill.blocks": None,
    "distill.other_data": False,
    "distill.allow_import": False,
    "benchmarks.tasks": [],
    "benchmarks.limit": None,
    "benchmarks.include_path": None,
    "benchmarks.batch_size": 8,
}
#: The same for the arguments of single targets.
_BEFORE_IT_EXISTED_IN: dict[str, dict[str, Any]] = {
    "sparsetrain.data.mnist": {"mean": None, "std": None},
    "sparsetrain.data.fashion_mnist": {"mean": None, "std": None},
    "sparsetrain.data.labelled_text": {
        "check_labels": False,
        "unlabelled": None,
        "verbatim": False,
    },
    "sparsetrain.data.text": {"bos": "once", "train_windows": None},
    "sparsetrain.data.tiny_shakespeare": {"bos": "once"},
    "sparsetrain.data.folder": {"fit_to_weights": False},
    "sparsetrain.models.hf": {"dtype": "float32"},
    "sparsetrain.methods.static": {"supar": False},
    "sparsetrain.methods.set": {"supar": False},
    "sparsetrain.methods.rigl": {"supar": False},
    "sparsetrain.methods.wanda": {"score": "wanda", "compare": "output"},
    "sparsetrain.methods.sparsegpt": {"bits": None},
    "sparsetrain.methods.slimming": {"pattern": "rows"},
    "sparsetrain.methods.snip": {"batch_norm": None},
    "sparsetrain.training.cosine": {"hold": 0},
    "sparsetrain.training.linear": {"hold": 0},
}
#: Today's name of each `_target_` that was stored under another.
_RENAMED_TARGETS = {"sparsetrain.experiments.fixed_masks.fixed": "sparsetrain.methods.fixed"}
#: Version 0.1 called the rows pattern `channel`. So in a digest that word means rows, and today's
#: channel pattern goes by another.
_PATTERNS_IN_DIGESTS = {"rows": "channel", "channel": "channel groups"}
#: A run that named no measures was a classifier's.
_CLASSIFIER_MEASURES = [
    {"key": "accuracy", "label": "accuracy", "format": ".2%", "higher_is_better": True},
    {"key": "top5_accuracy", "label": "top-5 accuracy", "format": ".2%", "higher_is_better": True},
    {"key": "loss", "label": "loss", "format": ".4f", "higher_is_better": False},
]


def config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's config.yaml, with every key that it lacks at the value that it then had."""
    config = copy.deepcopy(dict(stored))
    for section in config.values():
        if isinstance(section, dict) and section.get("_target_") in _RENAMED_TARGETS:
            section["_target_"] = _RENAMED_TARGETS[section["_target_"]]
    for key, value in list(_later_keys(config)):
        section, _, name = key.rpartition(".")
        home = config.setdefault(section, {}) if section else config
        home.setdefault(name, copy.deepcopy(value))
    config.setdefault("scored_images", None)
    if stored["format"] == 1:
        _from_format_1(config)
    environment = config["environment"]
    environment.setdefault("side_by_side", 1)
    # Deterministic kernels were used only on request, and an operation without one stopped the run.
    is_on_cpu = environment.get("device") == "cpu"
    environment.setdefault("repeatable", is_on_cpu or config["train"]["deterministic"] is True)
    environment.setdefault("nondeterministic_operations", [])
    return config


def as_first_named(values: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """A run's identity, by dotted key, as the first release that could run it wrote it down.

    Its digest names the run's folder, and is how other runs refer to it. So that both still hold,
    a key is left out while it has the value from before it existed.
    """
    before = dict(_later_keys(config))
    first_names = {new: old for old, new in _RENAMED_TARGETS.items()}
    named = {
        key: first_names.get(value, value) if key.endswith("._target_") else value
        for key, value in values.items()
        if key not in before or value != before[key]
    }
    if isinstance(pattern := named.get("method.pattern"), str):
        named["method.pattern"] = _PATTERNS_IN_DIGESTS.get(pattern, pattern)
    return named


def result(stored: Mapping[str, Any], read_config: Callable[[], Any]) -> dict[str, Any]:
    """A stage's entry, from its result.json or from summary.json."""
    result = dict(stored)
    result.setdefault("measures", [measure["key"] for measure in _CLASSIFIER_MEASURES])
    if "inherited_training_flops" not in result:
        # The first release left the run that this one started from out of its totals.
        result["inherited_training_flops"] = None if "start" in read_config()["inputs"] else 0
    return result


def checkpoint(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {"ever_active": None, "stopwatch": {}, "owes_row": False, **stored}


def sparsifier_state(stored: Mapping[str, Any]) -> dict[str, Any]:
    # RigL's default interval shrank with the run, however much the dense gradients then cost.
    added: dict[str, Any]
    added = dict.fromkeys(("method", "targets", "quotas", "progress", "turns", "kept", "sample"))
    added["dense_adapters"] = True  # No adapter of PEFT's had its product masked.
    state = {**added, "spaces_updates": False, **stored}
    if isinstance(method := state["method"], str):
        state["method"] = re.sub(r"\bChannel\(\)", "Rows()", method)
    return state


def sparsifier_masks(
    stored: Mapping[str, Any], unpruned_followers: Callable[[], Mapping[str, Any]]
) -> dict[str, Any]:
    """The masks in a Sparsifier's state, with one for each bias and norm that follows a channel.

    The first release, whose states name no method, pruned a norm with a channel only if it was a
    BatchNorm directly after the layer. The others kept all their entries.
    """
    return {**({} if "method" in stored else unpruned_followers()), **stored["masks"]}


def stock_key(key: str) -> str:
    """Today's form of a key in a state dict. Version 0.1 named a masked weight by its chain."""
    return re.sub(r"parametrizations\.(\w+)\.original\b", r"\1", key)


def paper_record(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A reproduction's values.json. Format 1 was always of a whole sweep, and listed no runs."""
    return {"measures": copy.deepcopy(_CLASSIFIER_MEASURES), "runs": [], **stored}


def _later_keys(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from _BEFORE_IT_EXISTED.items()
    for name, section in config.items():
        if isinstance(section, Mapping):
            for key, value in _BEFORE_IT_EXISTED_IN.get(str(section.get("_target_")), {}).items():
                yield f"{name}.{key}", value


def _from_format_1(config: dict[str, Any]) -> None:
    # Secrets were stored in clear. They must not get from here into a new report or run.
    recorded = ("inputs", "environment", "sources", "measures")
    config |= secrets.concealed({key: config[key] for key in config if key not in recorded})
    config.setdefault("measures", copy.deepcopy(_CLASSIFIER_MEASURES))
    config.setdefault("skipped_stages", [])
    config.setdefault("concluded", True)
    config.setdefault("failure", None)
    config.setdefault("leaks", [])
    config.setdefault("working_directory", None)
    if config.setdefault("sources", None) is not None:
        config["sources"] = {"own_code": {}, "version": None, **config["sources"]}
    # Weights from torchvision or from a run's file did not always bring their preprocessing along.
    has_weights = config["model"].get("weights") or config["distill"]["teacher"]
    if (
        has_weights
        and config["preprocessing"] == "auto"
        and "preprocessing" not in config["inputs"]
    ):
        config["preprocessing"] = "data"
    # Only the models that transformers itself loaded had their outputs matched by name.
    if config["model"]["_target_"] == "sparsetrain.models.hf" and not config["model"]["weights"]:
        config["model"]["match_classes"] = True
    # Each layer lost its own output rows, whatever the layers around it did.
    if config["method"].get("pattern") == "channel":
        config["method"]["pattern"] = "rows"
    if "stages" not in config:
        config["stages"] = list(_planned_stages(config))
    config["environment"] = _numerics(config) | config["environment"]


def _planned_stages(config: Mapping[str, Any]) -> Iterator[str]:
    if (lottery := config.get("lottery")) is None:
        yield from ("trunk", "copy_1", "copy_2") if "instability" in config else ("train",)
        return
    for round in range(lottery["rounds"] + 1):
        yield f"round_{round:02d}"
        if round and (lottery["control_rounds"] is None or round in lottery["control_rounds"]):
            yield from (f"round_{round:02d}_{control}" for control in lottery["controls"])


def _numerics(config: Mapping[str, Any]) -> dict[str, Any]:
    """What format 1 made of the keys that change rounding. It stored them as they were typed."""
    train, device = config["train"], config["environment"].get("device", "")
    suits_kernels = device == "cpu" and train["precision"] == "fp32" and not train["compile"]
    automatic = "sparse" if suits_kernels else "masked"
    return {
        "backend": automatic if train["backend"] == "auto" else train["backend"],
        "tf32": train["tf32"] and device.startswith("cuda"),
        "accumulate": train["accumulate"],
    }


_SECONDS_TO_WRITE_A_REPORT = 5
_REPORT_SIGNATURES = {
    "report.html": rb'(?s)<!doctype html>.*<p class="caption">A sparsetrain report over \d+ run',
    "report/seeds.csv": rb"[^\n]*method,[^\n]*masked_sparsity,parameter_sparsity,",
    "values.json": rb'\{\s*"format": [12],\s*"command": "python -m sparsetrain\.reproduce ',
    "README.md": rb"(?s)# .*\[values\.json\]\(values\.json\) has each seed's values\..*\|\s*\Z",
}
_REPORT_FORMS = {
    ".png": rb"(?s)\x89PNG.{0,200}Matplotlib",
    ".pdf": rb"(?s)%PDF.*Matplotlib",
    ".csv": rb"(?:[^\n]*,)?method,[^\n]*sparsity,|between,first,second,",
    ".md": rb"(?s)\|[^\n]* method \|.*\|\s*\Z",
    ".tex": rb"(?s)\\begin\{tabular\}\{[lr]+\}\s+\\toprule.*\\end\{tabular\}\s*\Z",
}
_REPORT_COMPANIONS = {"curve.png": "report.html", "figure.png": "values.json"}


def is_unlisted_report(folder: Path, name: str, listed: Collection[str]) -> bool:
    """Whether the first release, which kept no ledger of its reports, wrote this file.

    Its pages carry a sentence of their own. A figure or a table counts only if it has the right
    form and was written together with such a file. Those `listed` in a ledger are no evidence.
    """
    path = folder / name
    if name in _REPORT_SIGNATURES:
        return _matches(path, _REPORT_SIGNATURES[name])
    companion = _REPORT_COMPANIONS.get(name, "report/seeds.csv")
    form = _REPORT_FORMS.get(path.suffix)
    if form is None or not _matches(folder / companion, _REPORT_SIGNATURES[companion]):
        return False
    later_by = path.stat().st_mtime - (folder / companion).stat().st_mtime
    is_untouched = companion not in listed and abs(later_by) <= _SECONDS_TO_WRITE_A_REPORT
    # The report command renews a run's page and not its curve, so their times say nothing.
    return (is_untouched or name == "curve.png") and _matches(path, form)


def _matches(path: Path, pattern: bytes) -> bool:
    return path.is_file() and re.match(pattern, path.read_bytes()) is not None
