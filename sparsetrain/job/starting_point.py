"""Starting a run from a weights file, or from a stage of another run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from sparsetrain.base import files
from sparsetrain.errors import UsageError, refuse_in_new_runs
from sparsetrain.experiments.kinds import experiment_of, kind_of
from sparsetrain.experiments.lottery import stage_name
from sparsetrain.experiments.workbench import Workbench
from sparsetrain.job.ancestors import Ancestor
from sparsetrain.job.start_settings import StartSettings
from sparsetrain.models.weights import fitted, read_weights
from sparsetrain.records.history import INHERITED_FLOPS, History
from sparsetrain.records.identity import Config, Identity
from sparsetrain.records.run_folder import Result, RunFolder
from sparsetrain.records.saved_run import load_run


def from_weights(bench: Workbench, model: Config, source: Ancestor | None) -> Workbench:
    """Give the workbench the weights that the config's `model` section names.

    `source` is the run or the export that they are from, if any.
    """
    weights = read_weights(model["weights"], model.get("name"))
    weights = fitted(weights, bench.drawn_model(), model["new_classifier"])
    if source is not None and not model["new_classifier"]:
        _compare_classes(source, bench)
    return replace(bench, given_weights=weights)


def from_run(
    bench: Workbench, folder: RunFolder, settings: StartSettings, new_classifier: bool
) -> Workbench:
    assert settings.run is not None
    path = Path(settings.run).expanduser()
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
