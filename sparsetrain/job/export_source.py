"""A saved stage with inputs to trace and time it on, for which no data is needed."""

from collections.abc import Collection
from pathlib import Path

import torch

from sparsetrain.deploy.measured_formats import Source
from sparsetrain.errors import UsageError
from sparsetrain.job.pretrained_folder import tokenizer_name
from sparsetrain.job.saved_stages import SavedStage
from sparsetrain.job.tokenizers import tokenizer_of
from sparsetrain.records.identity import Config
from sparsetrain.records.run_folder import RunFolder


def source_of(
    stage: SavedStage,
    run: RunFolder,
    batch_size: int | None,
    folder: Path,
    formats: Collection[str] = (),
) -> Source:
    inputs = _random_inputs(stage.config["inputs"], batch_size)
    if inputs.is_floating_point():
        inputs = inputs.to(next(stage.model.parameters()).dtype)
    text_inputs = _text_inputs(stage.config, run) if "onnx" in formats else []
    return Source(
        stage.model, inputs, stage.architecture, folder, formats, text_inputs, stage.full_size
    )


def _text_inputs(config: Config, run: RunFolder) -> list[str]:
    """What the run gave its model beside the tokens of labelled texts."""
    if config["inputs"].get("input_kind") != "sentences":
        return []
    columns, name = config["data"].get("text_column"), tokenizer_name(run)
    if not (isinstance(columns, list) and len(columns) == 2 and name):
        return ["attention_mask"]
    if (tokenizer := tokenizer_of(name)) is None:
        raise UsageError(f"{name} has no tokenizer any more. Put the run's tokenizer back there.")
    has_types = "token_type_ids" in tokenizer("first", "second")
    return ["attention_mask", "token_type_ids"] if has_types else ["attention_mask"]


def _random_inputs(recorded: Config, count: int | None) -> torch.Tensor:
    kind = recorded.get("input_kind", "images")
    shape = (count or (1 if kind == "tokens" else 128), *recorded["input_shape"])
    if kind == "other":
        raise UsageError(
            "This run's model does not take one tensor, so it cannot be timed here. In Python, "
            "give Run.model() to the functions of sparsetrain.deploy."
        )
    if kind in ("tokens", "sentences"):  # Every vocabulary has these two tokens.
        return torch.randint(2, shape, generator=torch.Generator())
    return torch.randn(shape, generator=torch.Generator())
