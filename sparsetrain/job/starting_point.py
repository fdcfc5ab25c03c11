"""Starting a run from a weights file, or from a stage of another run."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparsetrain.base import files
from sparsetrain.errors import UsageError
from sparsetrain.experiments.kinds import experiment_of, kind_of
from sparsetrain.experiments.lottery import stage_name
from sparsetrain.experiments.workbench import Workbench
from sparsetrain.job.start_settings import StartSettings
from sparsetrain.models.weights import fitted, read_weights
from sparsetrain.records.history import History
from sparsetrain.records.identity import Config, Identity
from sparsetrain.records.run_folder import Result, RunFolder, run_folders
from sparsetrain.records.saved_run import load_run
from sparsetrain.records.sources import Sources


def from_weights(bench: Workbench, model: Config) -> Workbench:
    """Give the workbench the weights that the config's `model` section names."""
    weights = read_weights(model["weights"], model.get("name"))
    weights = fitted(weights, bench.drawn_model(), model["new_classifier"])
    stages = Path(model["weights"]).expanduser().absolute().parent.parent
    if stages.name == "stages" and not model["new_classifier"]:  # It may be a run's own file.
        _compare_classes(RunFolder(stages.parent), bench)
    return replace(bench, given_weights=weights)


def from_run(bench: Workbench, settings: StartSettings, new_classifier: bool) -> Workbench:
    assert settings.run is not None
    path = Path(settings.run).expanduser()
    folder = run_with_seed(path, bench.seed, "start.run")
    config, stage = folder.config(), load_run(folder).result(settings.stage)
    if settings.take == "ticket":
        _check_is_ticket(folder, config, stage)
    source = (stage_name(0), "rewind") if settings.take == "ticket" else (stage["name"], "weights")
    weights = fitted(folder.load_tensors(*source), bench.drawn_model(), new_classifier, "start.run")
    saved = {} if settings.take == "weights" else folder.load_tensors(stage["name"], "masks")
    masks = {name: mask for name, mask in saved.items() if name in weights and not mask.all()}
    if settings.take == "masks" and not masks:
        raise UsageError(f"start.take=masks would do nothing: {stage['name']} of {path} is dense.")
    taken = None if settings.take == "masks" else weights
    if taken is not None and not new_classifier:
        _compare_classes(folder, bench)
    origin = {
        "experiment": Identity(config).experiment,
        "stage": stage["name"],
        "seed": config["seed"] if folder.path == path else None,
        "masked": bool(masks),
        "checksum": files.checksum(map(files.tensors_checksum, (taken or {}, masks))),
    }
    history = _history(config, stage, settings)
    return replace(bench, given_weights=taken, given_masks=masks, origin=origin, history=history)


def _history(config: Config, stage: Result, settings: StartSettings) -> History:
    steps, flops = stage["total_steps"], stage["total_training_flops"]
    # A lottery's round has its masks before it trains, so they owe nothing to that training.
    if settings.take in ("ticket", "masks") and kind_of(config).has_rounds:
        steps, flops = steps - stage["steps"], flops - stage["training_flops"]
    sources = Sources.of(config) or Sources()
    return History(steps, flops, sources.inherited_code | sources.code)


def _compare_classes(source: RunFolder, bench: Workbench) -> None:
    """A classifier's outputs go by position, so they are right only for the same list of names."""
    if not source.is_run() or (ours := bench.data.class_names) is None:
        return
    theirs = source.class_names()
    if theirs is None and source.config()["inputs"]["data"] != bench.data.fingerprint_by_name():
        warnings.warn(
            f"{source.path} was trained on other data, and did not save its class names. Its "
            "outputs are taken to be this data's classes, in order.",
            stacklevel=1,
        )
    if theirs is None or list(ours) == theirs or len(ours) != len(theirs):
        return
    pairs = list(zip(theirs, ours, strict=True))
    index = next(number for number, (old, new) in enumerate(pairs) if old != new)
    fact = (
        f"{source.path} was trained on other classes: class {index} was {theirs[index]!r} and is "
        f"now {ours[index]!r}."
    )
    has_moved = any(old != new and old in ours for old, new in pairs)
    if has_moved and bench.timeline.total_steps == 0:
        raise UsageError(
            f"{fact} Its outputs would be scored against the wrong labels. Give the classes their "
            "old names, or train with model.new_classifier=true."
        )
    warnings.warn(
        f"{fact} Its outputs are matched by position. For a new last layer, set "
        "model.new_classifier=true.",
        stacklevel=1,
    )


def run_with_seed(path: Path, seed: int, key: str) -> RunFolder:
    """The run folder itself or, in a folder of runs, the one with this seed."""
    found = run_folders(path)
    if found == [RunFolder(path)]:
        return found[0]
    matching = []
    for folder in found:
        try:
            if folder.config()["seed"] == seed:
                matching.append(folder)
        except (UsageError, OSError) as error:
            warnings.warn(f"The run {folder.path} is left out. {error}", stacklevel=1)
    if len(matching) != 1:
        raise UsageError(
            f"{key}={path} holds {len(matching)} runs with seed {seed}. Name one run's "
            "folder, or a folder with one run for each seed."
        )
    return matching[0]


def _check_is_ticket(folder: RunFolder, config: dict[str, Any], stage: dict[str, Any]) -> None:
    if not experiment_of(config).has_tickets or stage["control"] is not None:
        raise UsageError(
            f"{stage['name']} of {folder.path} is no ticket: start.take=ticket needs a round, not "
            "a control, of a lottery with lottery.retrain=rewind."
        )
