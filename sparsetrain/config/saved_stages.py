"""Rebuilding a finished stage's network from its run folder, without the data."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from sparsetrain import methods
from sparsetrain.config.job_binding import bind_model
from sparsetrain.config.limits import check_numbers
from sparsetrain.errors import UsageError
from sparsetrain.experiments.architectures import fitted_to
from sparsetrain.experiments.config_keys import identity_of
from sparsetrain.experiments.single_run import narrowed, narrowed_sparsity
from sparsetrain.models.weights import fitted
from sparsetrain.records.run_folder import RunFolder
from sparsetrain.records.sources import Sources
from sparsetrain.records.user_code import code_digests
from sparsetrain.sparsity.sparsifier import sparsify

_OUR_MODELS = "sparsetrain.models"


@dataclass(frozen=True)
class SavedStage:
    name: str
    model: nn.Module
    """Masked, and in eval mode."""
    input_shape: tuple[int, ...]
    architecture: dict[str, Any] | None


def load_stage(path: Path, stage: str | None, allow_import: bool) -> SavedStage:
    """By default the last stage of the main line."""
    folder = RunFolder(path.expanduser())
    config = folder.config()
    stage = str(folder.finished_stage(stage or None)["name"])
    package, _, function = str(config["model"]["_target_"]).rpartition(".")
    nested = any(isinstance(v, dict) and "_target_" in v for v in config["model"].values())
    if (package != _OUR_MODELS or nested) and not allow_import:
        raise UsageError(
            f"This run's model is {package}.{function}, and building it runs that code. If you "
            "trust the run folder, add --allow-import."
        )
    inputs, weights = config["inputs"], folder.load_tensors(stage, "weights")
    try:
        check_numbers(config)
        build = fitted_to(bind_model(config["model"]), inputs["input_shape"], inputs["classes"])
        if (sparsity := narrowed_sparsity(config)) is not None:
            build = narrowed(build, methods.small_dense(sparsity))
        model = build()
        model.load_state_dict(fitted(weights, model, key=f"stage {stage}"))
    except UsageError as error:
        raise UsageError(
            f"The model that {folder.path / 'config.yaml'} describes cannot be rebuilt. {error}"
        ) from None
    made_by = (Sources.of(config) or Sources()).code
    now = code_digests(identity_of({"model": config["model"]}).values.values())
    if edited := [name for name in now if made_by.get(name, now[name]) != now[name]]:
        warnings.warn(f"{', '.join(edited)} changed since {path} was trained.", stacklevel=1)
    masks = {name: m for name, m in folder.load_tensors(stage, "masks").items() if not m.all()}
    sparsify(model, None, methods.fixed(masks))
    architecture = {
        "name": function,
        "arguments": build.keywords,
        "class_names": folder.class_names(),
    }
    ours = package == _OUR_MODELS and not nested
    return SavedStage(
        stage, model.eval(), tuple(inputs["input_shape"]), architecture if ours else None
    )
