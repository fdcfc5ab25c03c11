"""Sparing the memory of a large model."""

from typing import Any

from torch import nn

#: From this many parameters on, a model's memory matters more than the time that saving it takes.
_LARGE = 10_000_000


def is_large(model: nn.Module) -> bool:
    sizes = (p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
    return sum(sizes) >= _LARGE


def stop_caching(model: Any) -> None:
    """Keep a model of transformers from holding every layer's keys and values in each pass.

    Only generating text needs them. Do this after the model's config has been saved.
    """
    if hasattr(model, "save_pretrained") and hasattr(model, "config"):
        for config in (model.config, getattr(model.config, "text_config", None)):
            if getattr(config, "use_cache", False):
                setattr(config, "use_cache", False)  # noqa: B010
