"""Fitting a model's target to the data, and refusing one that is too large to build."""

import inspect
from functools import partial

import torch
from torch import nn

from sparsetrain.errors import UsageError

#: A model's target is given these from the data, if it has such arguments.
MODEL_ARGUMENTS = ("input_shape", "classes")
MOST_PARAMETERS = 2_000_000_000


def fitted_to(
    architecture: "partial[nn.Module]", input_shape: object, classes: int
) -> "partial[nn.Module]":
    """`architecture` with the data's shape and classes, if it asks for them."""
    takes = inspect.signature(architecture).parameters
    known = dict(zip(MODEL_ARGUMENTS, (input_shape, classes), strict=True))
    fitted = partial(architecture, **{key: value for key, value in known.items() if key in takes})
    # Only our own architectures are known to build on the meta device, which takes no memory.
    if "width" in takes and getattr(architecture.func, "__module__", "").startswith("sparsetrain."):
        with torch.device("meta"):
            count = sum(parameter.numel() for parameter in fitted().parameters())
        if count > MOST_PARAMETERS:
            raise UsageError(
                f"This model would have {count:,} parameters, over the limit of "
                f"{MOST_PARAMETERS:,}. Lower model.width, or the size of the images."
            )
    return fitted
