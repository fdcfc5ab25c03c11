"""Starting a run from a stage of another."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from sparsetrain import files
from sparsetrain.errors import UsageError
from sparsetrain.experiments.config_keys import identity_of
from sparsetrain.experiments.kinds import kind_of
from sparsetrain.experiments.lottery import stage_name
from sparsetrain.experiments.start_settings import StartSettings
from sparsetrain.models.weights import fitted
from sparsetrain.records.identity import digest_of
from sparsetrain.records.run_folder import RunFolder, run_folders


@dataclass(frozen=True)
class Start:
    weights: dict[str, Tensor] | None
    masks: dict[str, Tensor]
    origin: dict[str, Any]
    """Stands in for the path in the new run's identity."""


def load_start(settings: StartSettings, seed: int, model: nn.Module, new_classifier: bool) -> Start:
    assert settings.run is not None
    path = Path(settings.run).expanduser()
    folder = _with_seed(path, seed)
    config, stage = folder.config(), folder.finished_stage(settings.stage)
    if settings.take == "ticket":
        _check_is_ticket(folder, config, stage)
    source = (stage_name(0), "rewind") if settings.take == "ticket" else (stage["name"], "weights")
    weights = fitted(folder.load_tensors(*source), model, new_classifier, "start.run")
    saved = {} if settings.take == "weights" else folder.load_tensors(stage["name"], "masks")
    masks = {name: mask for name, mask in saved.items() if name in weights and not mask.all()}
    if settings.take == "masks" and not masks:
        raise UsageError(f"start.take=masks would do nothing: {stage['name']} of {path} is dense.")
    taken = None if settings.take == "masks" else weights
    origin = {
        "experiment": digest_of(identity_of(config).across_seeds()),
        "stage": stage["name"],
        "seed": config["seed"] if folder.path == path else None,
        "masked": bool(masks),
        "checksum": files.checksum(map(files.tensors_checksum, (taken or {}, masks))),
    }
    return Start(taken, masks, origin)


def _with_seed(path: Path, seed: int) -> RunFolder:
    """The run folder itself or, in a folder of runs, the one with this seed."""
    found = run_folders(path)
    if found == [RunFolder(path)]:
        return found[0]
    matching = [folder for folder in found if folder.config()["seed"] == seed]
    if len(matching) != 1:
        raise UsageError(
            f"start.run={path} holds {len(matching)} runs with seed {seed}. Name one run's "
            "folder, or a folder with one run for each seed."
        )
    return matching[0]


def _check_is_ticket(folder: RunFolder, config: dict[str, Any], stage: dict[str, Any]) -> None:
    if not kind_of(config).settings_in(config).has_tickets or stage["control"] is not None:
        raise UsageError(
            f"{stage['name']} of {folder.path} is no ticket: start.take=ticket needs a round, not "
            "a control, of a lottery with lottery.retrain=rewind."
        )
