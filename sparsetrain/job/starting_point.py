"""Starting a run from a weights file, or from a stage of another run."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparsetrain import models
from sparsetrain.base import files
from sparsetrain.errors import UsageError, refuse_in_new_runs
from sparsetrain.experiments.kinds import experiment_of, kind_of
from sparsetrain.experiments.lottery import stage_name
from sparsetrain.experiments.starting_weights import StartingWeights
from sparsetrain.experiments.workbench import Workbench
from sparsetrain.job.ancestors import Ancestor
from sparsetrain.job.shrunk_start import shrinking, with_sizes_of
from sparsetrain.job.start_settings import StartSettings
from sparsetrain.models.hf_tensors import holding, masks_under_todays_names
from sparsetrain.models.large_models import is_large
from sparsetrain.models.weights import Weights, fitted, has_added_biases, load_weights, read_weights
from sparsetrain.records.history import INHERITED_FLOPS, History
from sparsetrain.records.identity import Config, Identity
from sparsetrain.records.run_folder import Result, RunFolder
from sparsetrain.records.saved_run import load_run

Ordering = Callable[[Weights, nn.Module], Weights]
"""Puts the outputs of a classifier's weights in the order of the data's classes."""


def from_weights(
    bench: Workbench, section: Config, source: Ancestor | None, ordered: Ordering | None
) -> Workbench:
    """Give the workbench the weights that the config's `model` section names.

    `source` is the run or the export that they are from, if any.
    """

    def read(model: nn.Module) -> Weights:
        weights = read_weights(section["weights"], section.get("name"))
        adds_biases = has_added_biases(section["weights"])
        weights = fitted(weights, model, section["new_classifier"], adds_biases=adds_biases)
        return weights if ordered is None else ordered(weights, model)

    bench = _reading(
        bench, read, f"model.weights={section['weights']}", not section["new_classifier"]
    )
    if source is not None and not section["new_classifier"]:
        _compare_classes(source, bench)
    return bench


def _reading(
    bench: Workbench, read: Callable[[nn.Module], Weights], key: str, is_whole: bool
) -> Workbench:
    """Start from the weights that `read` gives for a model, which lack nothing if `is_whole`.

    A large model's are not kept beside it, and are read again for each stage that needs them.
    """
    # transformers makes a model of the tensors themselves, so none need be drawn or copied.
    is_made_of_them = is_whole and getattr(bench.architecture, "func", None) is models.hf
    is_made_of_them &= bench.narrowing is None  # It does so only in the shapes of a config.

    def blank() -> nn.Module:
        with torch.device("meta") if is_made_of_them else nullcontext():
            return bench.drawn_model()

    def filled(model: nn.Module, weights: Weights) -> nn.Module:
        if is_made_of_them:
            _convert(weights, next(model.parameters()).dtype)
            model = holding(model, weights).train()
        load_weights(model, {**model.state_dict(), **weights}, adopt=is_made_of_them)
        return model

    def again() -> nn.Module:
        model = blank()
        weights = read(model) if kept is None else kept
        if kept is None and files.tensors_checksum(weights) != checksum:
            raise UsageError(f"The weights of {key} have changed since this run began.")
        return filled(model, weights)

    weights = read(model := blank())
    checksum = files.tensors_checksum(weights)
    kept = None if is_made_of_them or is_large(model) else weights
    model = filled(model, weights)
    start = replace(StartingWeights.of(model, weights, again), checksum=checksum)
    return bench.starting_from(start, model)


def _convert(weights: Weights, dtype: torch.dtype) -> None:
    """Convert them one by one. Those in `dtype` may have a few that were kept wider on purpose."""
    floats = [name for name in weights if weights[name].is_floating_point()]
    if weights[max(floats, key=lambda name: weights[name].numel())].dtype != dtype:
        for name in floats:
            weights[name] = weights[name].to(dtype)


def from_run(
    bench: Workbench, folder: RunFolder, settings: StartSettings, new_classifier: bool
) -> Workbench:
    assert settings.run is not None
    path = Path(settings.run).expanduser()
    config, stage = folder.config(), load_run(folder).result(settings.stage)
    if settings.take == "ticket":
        _check_is_ticket(folder, config, stage)
    source = (stage_name(0), "rewind") if settings.take == "ticket" else (stage["name"], "weights")

    def read(model: nn.Module) -> Weights:
        adds_biases = has_added_biases(folder.stage(source[0]) / f"{source[1]}.safetensors")
        weights = folder.load_tensors(*source)
        return fitted(weights, model, new_classifier, "start.run", adds_biases=adds_biases)

    bench = with_sizes_of(bench, folder, stage, new_classifier)
    bench = _reading(bench, read, f"start.run={path}", not new_classifier)
    start = bench.start
    assert start is not None
    saved = {} if settings.take == "weights" else folder.load_compactly(stage["name"], "masks")
    weights = partial(folder.load_tensors, *source)
    saved = masks_under_todays_names(saved, weights, bench.inspected_model())
    masks = {name: mask for name, mask in saved.items() if name in start.names and not mask.all()}
    if settings.take == "masks" and not masks:
        raise UsageError(f"start.take=masks would do nothing: {stage['name']} of {path} is dense.")
    if _began_pretrained(config):  # They are no seed's draw, so none need be made to compare.
        start = replace(start, landmarks={})
        bench = bench.starting_from(start, bench.inspected_model())
    taken = None if settings.take == "masks" else start
    if taken is not None and not new_classifier:
        _compare_classes(folder, bench)
    of_weights = files.tensors_checksum({}) if taken is None else taken.checksum
    origin = {
        "experiment": Identity(config).experiment,
        "stage": stage["name"],
        "seed": config["seed"] if folder.path == path else None,
        "masked": bool(masks),
        "checksum": files.checksum([of_weights, files.tensors_checksum(masks)]),
    }
    history = _history(config, stage, settings)
    bench = replace(bench, start=taken, given_masks=masks, origin=origin, history=history)
    if settings.take == "shrunk":
        bench, read_shrunk = shrinking(bench, f"{stage['name']} of {path}")
        bench = _reading(bench, read_shrunk, f"start.run={path}", not new_classifier)
    if bench.narrowing is None:
        return bench
    return replace(bench, origin=origin | {"masked": bool(bench.given_masks), "shrunk": True})


def _began_pretrained(config: Config) -> bool:
    model = config["model"]
    is_of_hub = model["_target_"] == "sparsetrain.models.hf" and model["pretrained"]
    return bool(is_of_hub and model["weights"] is None and config["start"]["run"] is None)


def _history(config: Config, stage: Result, settings: StartSettings) -> History:
    if stage[INHERITED_FLOPS] is None:
        return History(flops=None)
    steps, flops = stage["total_steps"], stage["total_training_flops"]
    # A lottery's round has its masks before it trains, so they owe nothing to that training.
    if settings.take in ("ticket", "masks") and kind_of(config).has_rounds:
        steps, flops = steps - stage["steps"], flops - stage["training_flops"]
    return History(steps, flops)


def _compare_classes(source: Ancestor, bench: Workbench) -> None:
    """A classifier's outputs go by position, so they are right only for the same list of names."""
    if (ours := bench.data.class_names) is None:
        return
    if (theirs := source.class_names()) is None:
        is_other_data = source.config()["inputs"]["data"] != bench.data.fingerprint_by_name()
        if is_other_data and bench.timeline.total_steps == 0:
            refuse_in_new_runs(
                f"{source.path} was trained on other data and has no class names, so its outputs "
                "may be scored against the wrong labels. If its data names its classes, run its "
                "command again, which records them and trains nothing."
            )
    elif list(ours) != theirs and len(ours) == len(theirs):
        index = next(number for number, name in enumerate(ours) if name != theirs[number])
        refuse_in_new_runs(
            f"{source.path} was trained on other classes: class {index} was {theirs[index]!r} and "
            f"is now {ours[index]!r}. Its outputs would stand for the wrong labels. Give the "
            "classes their old names, or train with model.new_classifier=true."
        )


def _check_is_ticket(folder: RunFolder, config: dict[str, Any], stage: dict[str, Any]) -> None:
    if not experiment_of(config).has_tickets or stage["control"] is not None:
        raise UsageError(
            f"{stage['name']} of {folder.path} is no ticket: start.take=ticket needs a round, not "
            "a control, of a lottery with lottery.retrain=rewind."
        )
