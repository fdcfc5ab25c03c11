"""The files that describe a run's model: finding them again, and exporting a stage with them."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from sparsetrain.base.preprocessing import Preprocessing
from sparsetrain.errors import UsageError
from sparsetrain.job.image_processors import save_processor
from sparsetrain.job.tokenizers import save_tokenizer
from sparsetrain.models import hf_source, timm_models
from sparsetrain.models.hf_options import DTYPE_OPTIONS, IMPLEMENTATIONS
from sparsetrain.records.identity import Config
from sparsetrain.records.own_files import OwnFiles
from sparsetrain.records.run_folder import RunFolder, places_of

HF = "sparsetrain.models.hf"
#: The folder in a run that has its model's config, generation config, tokenizer and processor.
KEPT = "model_files"
_CONFIG_CHECKSUMS = {
    HF: hf_source.config_checksum,
    "sparsetrain.models.timm": timm_models.config_checksum,
}


def kept_folder(run: RunFolder) -> Path | None:
    """The run's own copy of those files, or None if it has none."""
    own = OwnFiles(folder := run.path.absolute() / KEPT)
    if altered := sorted(set(own.names) - set(own.unchanged(own.names))):
        raise UsageError(
            f"{folder / altered[0]} was changed or removed since the run wrote it. Put it back, or "
            f"delete {folder} to use the files that model.name has now."
        )
    return folder if own.names else None


def tokenizer_name(run: RunFolder) -> str | None:
    """Where the run's tokenizer is, or None if it read bytes, characters or no text."""
    if (kept := kept_folder(run)) is not None:
        return str(kept) if (kept / "tokenizer_config.json").is_file() else None
    config = run.config()
    name: str | None = config["data"].get("tokenizer")
    is_text = config["inputs"].get("input_kind") in ("tokens", "sentences")
    if name is None or name == "bytes" or not is_text:
        return None
    if name == config["model"].get("name"):
        with suppress(UsageError):
            return str(model_section(run, config)["name"])
    return next((str(place) for place in places_of(name, run, config) if place.is_dir()), name)


def model_section(run: RunFolder, config: Config) -> dict[str, Any]:
    """The run's `model` section, with a `name` that means here what it meant when it was trained.

    That is the run's own copy. Without one, the name may be a relative path or a repository on
    the hub, and both look alike. The checksum that the run recorded of the config.json decides.
    """
    section, recorded = dict(config["model"]), config["inputs"].get("model")
    if section["_target_"] == HF:
        # The stored weights tell their dtype.
        options = {k: v for k, v in (section["options"] or {}).items() if k not in DTYPE_OPTIONS}
        section["options"] = options
        if (kept := kept_folder(run)) is not None:  # Its config.json holds the other options.
            unsaved = {k: v for k, v in options.items() if k.lstrip("_") in IMPLEMENTATIONS}
            return section | {"name": str(kept), "options": unsaved}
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
    generation = model.generation_config if model.can_generate() else None
    with hf_source.library("the model"):
        if generation is not None:
            # transformers loads some settings that it refuses to save, such as a temperature
            # without sampling. So they are written afterwards.
            model.generation_config = type(generation)()
        try:
            model.save_pretrained(folder)
        finally:
            if generation is not None:
                model.generation_config = generation
    kind, source = config["inputs"].get("input_kind", "images"), model_section(run, config)["name"]
    scored = config["scored_images"]
    return save_companions(
        folder, model.config, generation, kind, tokenizer_name(run), scored, source
    )


def save_companions(
    folder: Path,
    config: Any,
    generation: Any,
    input_kind: str,
    tokenizer: str | None,
    scored: Config | None,
    source: str | None,
) -> str | None:
    """Save what goes with a model's `config`: its generation config, and tokenizer or processor.

    `scored` is the run's record of its preprocessing, and `source` the model's name. Returns a
    line for the user if there is no image processor to save.
    """
    if generation is not None:
        generation.to_json_file(folder / hf_source.GENERATION_FILE)
    if tokenizer is not None:
        save_tokenizer(tokenizer, config if input_kind == "sentences" else None, folder)
    if input_kind != "images":
        return None
    if scored is None:
        reason = "the run has no record of its preprocessing. Running its command again makes one"
    elif (wanted := scored["preprocessing"]) and save_processor(
        Preprocessing(**wanted), source, folder
    ):
        return None
    else:
        reason = "none is known to prepare images as this run's data does. Prepare them as it does"
    return f"No image processor is written, since {reason}."
