"""The image models of timm, by name or from a folder."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from torch import nn

from sparsetrain.base import files
from sparsetrain.base.preprocessing import Preprocessing
from sparsetrain.errors import UsageError, described, import_extra, suggest
from sparsetrain.models.common import Shape
from sparsetrain.models.output_order import class_names_in


def timm(
    input_shape: Shape = (3, 224, 224),
    classes: int = 1000,
    *,
    name: str,
    pretrained: bool | None = None,
    options: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Build an image model of timm. Needs the `timm` extra.

    Args:
        input_shape: The channels, height and width of one image. Only the channels are passed on.
        classes: The number of outputs.
        name: An architecture such as `resnet18`, one with a tag such as `resnet18.a1_in1k`, a
            repository on the hub, or a folder with a `config.json`.
        pretrained: Whether to load weights. By default they are loaded unless `name` is a bare
            architecture.
        options: More arguments of timm's `create_model`, such as `{"drop_path_rate": 0.1}`.

    Raises:
        UsageError: If timm has no such model, or cannot build or fetch it.

    Examples:
        ```sh
        python -m sparsetrain.run +exp=train method=gmp model=timm model.name=resnet18.a1_in1k
        ```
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
    """Unless `asked` decides, a name with a tag, a repository or a folder means its weights."""
    if asked is not None:
        return asked
    return "." in name or ":" in _address(name)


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


def classifier_classes(name: str, options: Mapping[str, Any] | None) -> list[str] | None:
    """Name the classes that the model's weights were trained on, or return None if it has none."""
    config = timm(name=name, pretrained=False, options=options).pretrained_cfg
    return class_names_in(cast(Mapping[str, Any], config))


def config_checksum(name: str) -> str | None:
    """Take a checksum of a folder's config, which may change while its name stays the same."""
    source, _, folder = _address(name).partition(":")
    if source != "local-dir":
        return None
    return files.checksum([files.read_text(Path(folder, "config.json"))])


def _address(name: str) -> str:
    """Spell a folder or a repository as `create_model` wants it, with its prefix."""
    if (folder := Path(name).expanduser()).joinpath("config.json").is_file():
        return f"local-dir:{folder}"
    if name.startswith((".", "/", "~")):
        raise UsageError(f"model.name={name} is no folder with a config.json.")
    return f"hf-hub:{name}" if "/" in name and ":" not in name else name
