"""The folders of transformers and timm: finding a saved run's again, and writing a stage as one."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from sparsetrain.errors import UsageError
from sparsetrain.models import hf_models, timm_models
from sparsetrain.records.identity import Config
from sparsetrain.records.run_folder import RunFolder, places_of

_CONFIG_CHECKSUMS = {
    "sparsetrain.models.hf": hf_models.config_checksum,
    "sparsetrain.models.timm": timm_models.config_checksum,
}


def model_section(run: RunFolder, config: Config) -> dict[str, Any]:
    """The run's `model` section, with a `name` that means here what it meant when it was trained.

    The name may be a relative path or a repository on the hub, and both look alike. The checksum
    that the run recorded of the model's config.json decides.
    """
    section, recorded = dict(config["model"]), config["inputs"].get("model")
    if recorded is None or (checksum := _CONFIG_CHECKSUMS.get(section["_target_"])) is None:
        return section
    name = section["name"]
    places = places_of(name, run, config)
    folders = [str(place) for place in places if (place / "config.json").is_file()]
    for folder in folders:
        with suppress(UsageError):
            if checksum(folder) == recorded:
                return section | {"name": folder}
    if folders:
        fault = f"{folders[0]} has another config.json."
    else:
        fault = f"There is no {places[0] / 'config.json'}."
        try:
            if checksum(name) == recorded:
                return section
        except UsageError as error:
            fault += f" {error}"
    raise UsageError(
        f"model.name={name} does not lead to the model that {run.path} was trained with. {fault} "
        "Put that model's folder back, or work in a folder from which the name leads to it."
    )


def save_pretrained(model: Any, run: RunFolder, folder: Path) -> None:
    """Save the stock model with zeros in place, and its tokenizer or image processor."""
    config = run.config()
    is_text = config["inputs"].get("input_kind") in ("tokens", "sentences")
    name = config["model"].get("name")
    companion = config["data"].get("tokenizer") if is_text else name
    if companion == name:
        companion = model_section(run, config).get("name")
    elif companion not in (None, "bytes"):
        folders = (str(place) for place in places_of(companion, run, config) if place.is_dir())
        companion = next(folders, companion)
    hf_models.save_with_companion(model, str(folder), companion, is_text)
