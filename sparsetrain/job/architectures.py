"""Fitting a model's target to the data, and refusing one that is too large to build."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from sparsetrain import models
from sparsetrain.errors import UsageError

MOST_PARAMETERS = 2_000_000_000


def supplied_arguments(target: Callable[..., Any]) -> tuple[str, ...]:
    """What a model's target is given from the data, if it has such arguments."""
    more = ("input_kind", "class_names") if target is models.hf else ()
    return "input_shape", "classes", *more


def fitted_to(
    architecture: "partial[nn.Module]",
    inputs: Mapping[str, Any],
    class_names: Sequence[str] | None = None,
) -> "partial[nn.Module]":
    """`architecture` for the data that `inputs` describes. Pretrained weights are not loaded."""
    takes, target = inspect.signature(architecture).parameters, architecture.func
    known = {
        "input_shape": tuple(inputs["input_shape"]),
        "classes": inputs["classes"],
        "input_kind": inputs.get("input_kind", "images"),
        "class_names": class_names,
    }
    arguments = {key: known[key] for key in supplied_arguments(target) if key in takes}
    if target in models.FROM_ELSEWHERE:
        arguments["pretrained"] = False
    if target is models.torchvision and inputs.get("preprocessing", {}).get("transform_input"):
        own = architecture.keywords.get("options") or {}
        arguments["options"] = {"transform_input": True, **own}
    if target is models.hf and "padding" in inputs:
        own = architecture.keywords.get("options") or {}
        arguments["options"] = {**own, "pad_token_id": inputs["padding"]}
    fitted = partial(architecture, **arguments)
    # Only our own architectures are known to build on the meta device, which takes no memory.
    if "width" in takes and getattr(target, "__module__", "").startswith("sparsetrain."):
        _check_suits(target, known["input_kind"], known["input_shape"])
        with torch.device("meta"):
            count = sum(parameter.numel() for parameter in fitted().parameters())
        if count > MOST_PARAMETERS:
            raise UsageError(
                f"This model would have {count:,} parameters, over the limit of "
                f"{MOST_PARAMETERS:,}. Lower model.width, or the size of the images."
            )
    return fitted


def _check_suits(target: Callable[..., Any], kind: str, shape: Sequence[int]) -> None:
    name = target.__name__
    if target is not models.gpt and kind in ("tokens", "sentences"):
        choice = "model=gpt or model=hf" if kind == "tokens" else "model=hf"
        raise UsageError(f"The model {name} does not fit this data, which is text. Use {choice}.")
    if target not in (models.gpt, models.lenet_300_100) and len(shape) != 3:
        raise UsageError(
            f"The model {name} needs images, and this data's inputs have the shape {tuple(shape)}."
        )
