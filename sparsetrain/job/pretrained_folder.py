"""The folders of transformers and timm: finding a saved run's again, and writing a stage as one."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from sparsetrain.base.preprocessing import Preprocessing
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


def save_pretrained(model: Any, run: RunFolder, folder: Path) -> str | None:
    """Save the stock model with zeros in place, and the run's tokenizer or image processor.

    Returns a line for the user if there is no image processor to save.
    """
    config = run.config()
    kind = config["inputs"].get("input_kind", "images")
    tokenizer = config["data"].get("tokenizer") if kind in ("tokens", "sentences") else None
    if tokenizer is not None and tokenizer == config["model"].get("name"):
        tokenizer = model_section(run, config)["name"]
    elif tokenizer not in (None, "bytes"):
        folders = (str(place) for place in places_of(tokenizer, run, config) if place.is_dir())
        tokenizer = next(folders, tokenizer)
    hf_models.save_with_tokenizer(model, str(folder), tokenizer)
    if kind != "images":
        return None
    if (scored := config["scored_images"]) is None:
        reason = "the run has no record of its preprocessing. Running its command again makes one"
    elif scored["preprocessing"] is None:
        reason = "none is known to prepare images as this run's data does. Prepare them as it does"
    else:
        hf_models.save_image_processor(Preprocessing(**scored["preprocessing"]), str(folder))
        return None
    return f"No image processor is written, since {reason}."
