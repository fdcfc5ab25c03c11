"""Rebuilding a finished stage's network from its run folder, without the data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparsetrain import methods, models
from sparsetrain.config.consent import needing_consent
from sparsetrain.config.limits import check_numbers
from sparsetrain.errors import UsageError
from sparsetrain.experiments.full_size import SHRUNK_SIZES
from sparsetrain.experiments.single_run import narrowed, narrowed_sparsity
from sparsetrain.experiments.workbench import MaskSelection
from sparsetrain.job.architectures import fitted_to
from sparsetrain.job.pretrained_folder import model_section
from sparsetrain.job.sections import bind_model
from sparsetrain.job.shrunk_start import narrowed_to
from sparsetrain.models.hf_tensors import holding, masks_under_todays_names
from sparsetrain.models.weights import Weights, fitted, load_weights
from sparsetrain.records.identity import Config
from sparsetrain.records.run_folder import RunFolder
from sparsetrain.records.saved_run import Run, load_run
from sparsetrain.records.sources import edited_architecture
from sparsetrain.sparsity.masking.preservation import preserved_generators
from sparsetrain.sparsity.sparsifier import sparsify

_ON_THE_COMMAND_LINE = ("add --allow-import", "add --on-code-change keep")


@dataclass(frozen=True)
class Consent:
    """Which code may build a saved model, and how an error tells the user to allow more."""

    allow_import: bool
    on_code_change: str | None
    """By default, the run's own setting."""
    how_to_allow: str
    how_to_keep: str


@dataclass(frozen=True)
class SavedStage:
    name: str
    model: nn.Module
    """The stage's network under its masks, in eval mode."""
    config: Config
    architecture: dict[str, Any] | None
    full_size: Callable[[], nn.Module] | None
    """If the stage's network is a shrunk one, this builds the architecture that it was cut from."""


def load_stage(
    path: Path, stage: str | None, allow_import: bool, on_code_change: str | None = None
) -> SavedStage:
    """Rebuild a run's stage with its masks: by default the last one of the main line."""
    run = load_run(RunFolder(path.expanduser()))
    config, stage = run.config, str(run.result(stage or None)["name"])
    model, build = rebuilt(run, stage, Consent(allow_import, on_code_change, *_ON_THE_COMMAND_LINE))
    stored = run.folder.load_compactly(stage, "masks")
    _put_under(masks_under_todays_names(stored, partial(run.weights, stage), model), model)
    architecture = None
    if not needing_consent({"model": config["model"]}) and build.func not in models.FROM_ELSEWHERE:
        architecture = {
            "name": config["model"]["_target_"].rpartition(".")[2],
            "arguments": build.keywords,
            "class_names": run.class_names,
        }
    full_size = build if SHRUNK_SIZES in run.result(stage) else None
    return SavedStage(stage, model, config, architecture, full_size)


def _put_under(masks: Mapping[str, torch.Tensor], model: nn.Module) -> None:
    """Large masks are stored as bits, and are unpacked and set one at a time to spare memory."""
    shapes = {name: mask.shape for name, mask in masks.items() if not mask.all()}
    whole = {name: torch.tensor(True).expand(shape) for name, shape in shapes.items()}
    sparsifier = sparsify(model, None, methods.fixed(whole))
    for name in shapes:
        sparsifier.set_masks({name: masks[name]})


def rebuilt(run: Run, stage: str, consent: Consent) -> tuple[nn.Module, "partial[nn.Module]"]:
    """A stage's network without masks and in eval mode, and what builds its architecture."""
    config = run.config
    if (unknown := needing_consent({"model": config["model"]})) and not consent.allow_import:
        raise UsageError(
            f"This run has {unknown[0][0]}={unknown[0][1]}, and building its model runs or "
            f"reads that. If you trust the run folder, {consent.how_to_allow}."
        )
    weights = run.weights(stage)
    try:
        check_numbers(config)
        architecture = bind_model(model_section(run.folder, config), config.get("untyped", ()))
        _check_code(run, consent)
        build = fitted_to(architecture, config["inputs"], run.class_names)
        with preserved_generators():
            if (sizes := run.result(stage).get(SHRUNK_SIZES)) is not None:
                return narrowed_to(build, weights, sizes).eval(), build
            if (sparsity := narrowed_sparsity(config)) is not None:
                selection = MaskSelection(**config["masks"])
                build = narrowed(build, methods.small_dense(sparsity), selection)
            model = _with_weights(build, weights, f"stage {stage}")
    except UsageError as error:
        raise UsageError(
            f"The model that {run.path / 'config.yaml'} describes cannot be rebuilt. {error}"
        ) from None
    return model.eval(), build


def _with_weights(build: "partial[nn.Module]", weights: Weights, key: str) -> nn.Module:
    if build.func is models.hf:  # It may be large, so no weights are drawn for it.
        with torch.device("meta"):
            skeleton = build()
        weights = fitted(weights, skeleton, key=key, adds_biases=True)
        model = holding(skeleton, weights)
    else:
        model = build()
        weights = fitted(weights, model, key=key, adds_biases=True)
    load_weights(model, {**model.state_dict(), **weights}, adopt=build.func is models.hf)
    return model


def _check_code(run: Run, consent: Consent) -> None:
    """The same weights compute something else once the forward pass has been edited."""
    if (consent.on_code_change or run.config["on_code_change"]) == "keep":
        return
    if edited := edited_architecture(run.config, run.config["model"]):
        raise UsageError(
            f"{', '.join(edited)} changed since it was trained. Restore that code or, if the edit "
            f"cannot change the model's outputs, {consent.how_to_keep}."
        )
