"""Rebuilding a finished stage's network from its run folder, without the data."""

import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from sparsetrain import methods, models
from sparsetrain.config.limits import check_numbers
from sparsetrain.errors import UsageError
from sparsetrain.experiments.single_run import narrowed, narrowed_sparsity
from sparsetrain.job.architectures import fitted_to
from sparsetrain.job.sections import bind_model
from sparsetrain.models.weights import fitted, load_weights
from sparsetrain.records.identity import Config, Identity
from sparsetrain.records.run_folder import RunFolder
from sparsetrain.records.saved_run import Run, load_run
from sparsetrain.records.sources import Sources
from sparsetrain.records.user_code import code_digests
from sparsetrain.sparsity.masking.preservation import preserved_generators
from sparsetrain.sparsity.sparsifier import sparsify

_OUR_MODELS = "sparsetrain.models"


@dataclass(frozen=True)
class SavedStage:
    name: str
    model: nn.Module
    """The stage's network under its masks, in eval mode."""
    config: Config
    architecture: dict[str, Any] | None


def load_stage(path: Path, stage: str | None, allow_import: bool) -> SavedStage:
    """Rebuild a run's stage with its masks: by default the last one of the main line."""
    run = load_run(RunFolder(path.expanduser()))
    config, stage = run.config, str(run.result(stage or None)["name"])
    model, build = _rebuilt(run, stage, allow_import, "add --allow-import")
    masks = {name: m for name, m in run.masks(stage).items() if not m.all()}
    sparsify(model, None, methods.fixed(masks))
    architecture = None
    if _is_ours(config["model"]) and build.func not in models.FROM_ELSEWHERE:
        architecture = {
            "name": config["model"]["_target_"].rpartition(".")[2],
            "arguments": build.keywords,
            "class_names": run.class_names,
        }
    return SavedStage(stage, model, config, architecture)


def stock_model(run: Run, stage: str, allow_import: bool, remedy: str) -> nn.Module:
    """Rebuild a stage without masks, in eval mode. `remedy` says how to allow its import."""
    return _rebuilt(run, stage, allow_import, remedy)[0]


def _rebuilt(
    run: Run, stage: str, allow_import: bool, remedy: str
) -> tuple[nn.Module, "partial[nn.Module]"]:
    config = run.config
    if not (_is_ours(config["model"]) or allow_import):
        raise UsageError(
            f"This run's model is {config['model']['_target_']}, and building it runs that code. "
            f"If you trust the run folder, {remedy}."
        )
    weights = run.weights(stage)
    try:
        check_numbers(config)
        architecture = bind_model(config["model"], config.get("untyped", ()))
        build = fitted_to(architecture, config["inputs"], run.class_names)
        with preserved_generators():
            if (sparsity := narrowed_sparsity(config)) is not None:
                build = narrowed(build, methods.small_dense(sparsity))
            model = build()
        load_weights(model, {**model.state_dict(), **fitted(weights, model, key=f"stage {stage}")})
    except UsageError as error:
        raise UsageError(
            f"The model that {run.path / 'config.yaml'} describes cannot be rebuilt. {error}"
        ) from None
    made_by = (Sources.of(config) or Sources()).code
    now = code_digests(Identity({"model": config["model"]}).values.values())
    if edited := [name for name in now if made_by.get(name, now[name]) != now[name]]:
        warnings.warn(f"{', '.join(edited)} changed since {run.path} was trained.", stacklevel=1)
    return model.eval(), build


def _is_ours(section: Config) -> bool:
    nested = any(isinstance(value, dict) and "_target_" in value for value in section.values())
    return str(section["_target_"]).rpartition(".")[0] == _OUR_MODELS and not nested
