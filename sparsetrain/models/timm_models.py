"""The image models of timm, by name or from a folder."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from sparsetrain import files
from sparsetrain.errors import UsageError, described, import_extra, suggest
from sparsetrain.models.common import Shape
from sparsetrain.preprocessing import Preprocessing


def timm(
    input_shape: Shape = (3, 224, 224),
    classes: int = 1000,
    *,
    name: str,
    pretrained: bool | None = None,
    options: Mapping[str, Any] | None = None,
) -> nn.Module:
    """`name` is an architecture, with or without a tag, a repository on the hub, or a folder.

    By default it is pretrained if the name says which weights. `options` go to `create_model`.
    """
    library = import_extra("timm", "timm", "model=timm")
    if len(input_shape) != 3:
        raise UsageError("model=timm needs images.")
    address = _address(name)
    if ":" not in address and not library.is_model(address):
        raise UsageError(f"timm has no model {name!r}. {suggest(name, library.list_models())}")
    try:
        model: nn.Module = library.create_model(
            address,
            pretrained=is_pretrained(name, pretrained),
            **{"num_classes": classes, "in_chans": input_shape[0], **(options or {})},
        )
    except Exception as error:  # The hub's errors derive from those of its HTTP client.
        raise UsageError(f"timm cannot build {name}. {described(error)}") from None
    return model


def is_pretrained(name: str, asked: bool | None) -> bool:
    return ("." in name or ":" in _address(name)) if asked is None else asked


def preprocessing(name: str, options: Mapping[str, Any] | None) -> Preprocessing:
    model = timm(name=name, pretrained=False, options=options)
    resolve = import_extra("timm.data", "timm", "model=timm").resolve_model_data_config
    config = resolve(model)
    size = (options or {}).get("img_size") or config["input_size"][-1]
    size = size if isinstance(size, int) else size[-1]
    return Preprocessing(
        size,
        max(size, math.floor(size / config["crop_pct"])),
        config["interpolation"].replace("random", "bilinear"),
        tuple(config["mean"]),
        tuple(config["std"]),
        squashes=config["crop_mode"] == "squash",
    )


def config_checksum(name: str) -> str | None:
    """Of the file that describes a model in a folder, which may change under the same name."""
    source, _, folder = _address(name).partition(":")
    if source != "local-dir":
        return None
    return files.checksum([files.read_text(Path(folder, "config.json"))])


def _address(name: str) -> str:
    if (folder := Path(name).expanduser()).joinpath("config.json").is_file():
        return f"local-dir:{folder}"
    if name.startswith((".", "/", "~")):
        raise UsageError(f"model.name={name} is no folder with a config.json.")
    return f"hf-hub:{name}" if "/" in name and ":" not in name else name
