"""What a pretrained model is, and how it expects its inputs."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from sparsetrain import models
from sparsetrain.base.preprocessing import Preprocessing
from sparsetrain.data.dataset import Dataset, Normalisation, Split
from sparsetrain.data.images.in_memory import TensorSplit
from sparsetrain.data.images.streaming import FileSplit
from sparsetrain.data.renumbering import RenumberedSplit
from sparsetrain.job.image_processors import preprocessing_of
from sparsetrain.job.tokenizers import are_alike, tokenizer_of
from sparsetrain.models import hf_source, timm_models
from sparsetrain.models.zoo import torchvision_preprocessing
from sparsetrain.records.identity import Config

PREPROCESSING_KEYS = ("size", "mean", "std")


def is_pretrained(target: Callable[..., Any], model: Config) -> bool:
    """Whether this is a model of timm or transformers that is asked for with its weights."""
    if target is models.timm:
        return timm_models.is_pretrained(model["name"], model["pretrained"])
    return target is models.hf and bool(model["pretrained"])


def own_preprocessing(
    target: Callable[..., Any], model: Config, data: Dataset
) -> Preprocessing | None:
    """The preprocessing that the weights in the `model` section expect, if that is known."""
    scheme, _, version = (model["weights"] or "").partition(":")
    if data.test.input_kind != "images":
        return None
    if scheme == "torchvision":
        return torchvision_preprocessing(model.get("name"), version)
    if not is_pretrained(target, model):
        return None
    if target is models.timm:
        return timm_models.preprocessing(model["name"], model["options"])
    return preprocessing_of(model["name"], is_measured=model["match_inputs"])


def saved_preprocessing(config: Config) -> Preprocessing | None:
    """The preprocessing that a saved run was trained with, or None if it was its data's own."""
    if (saved := config["inputs"].get("preprocessing")) is None:
        return None
    return Preprocessing(**saved | {key: tuple(saved[key]) for key in ("mean", "std")})


def preprocessed(
    data: Dataset, wanted: Preprocessing, source: "partial[Any]", typed: Collection[str]
) -> tuple[Dataset, dict[str, Any], str | None]:
    """The data as the weights expect it, what the run's identity gains, and a line for the user.

    A size, mean or std is kept if it is `typed`, or is not the dataset's default.
    """
    defaults = inspect.signature(source.func).parameters
    chosen: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in source.keywords.items()
        if key in PREPROCESSING_KEYS and key in defaults and value is not None
    }
    chosen = {
        key: value
        for key, value in chosen.items()
        if key in typed or value != defaults[key].default
    }
    wanted = replace(wanted.at_size(chosen.pop("size", wanted.size)), **chosen)
    changed = data.each_split(lambda split: split.preprocessed(wanted))
    if changed.test is data.test and not wanted.transform_input:
        return data, {}, f"The weights expect images of {wanted}."
    recorded = {"preprocessing": _as_record(wanted)}
    is_whole = isinstance(changed.test, TensorSplit) and changed.test.preprocessing is not None
    shown = replace(wanted, resize=wanted.size) if is_whole else wanted
    return changed, recorded, f"Images are as the weights expect: {shown}."


def scored_images(split: Split, expected: Preprocessing | None) -> dict[str, Any]:
    """A record of how a photo is prepared for scoring, from which an export makes its processor.

    Its `preprocessing` is None unless that is to scale, cut out a square and normalise in RGB.
    `expected` is what the split has been adapted to, if anything.
    """
    while isinstance(split, RenumberedSplit):
        split = split.split
    found = None
    if isinstance(split, FileSplit):
        crop, stats = split.cropping, split.normalisation
        geometry = crop.size, crop.short_side, crop.interpolation
        found = Preprocessing(*geometry, *_statistics(stats), crop.squashes)
        found = replace(found, crop=crop.crop, bgr=crop.bgr)
    elif isinstance(split, TensorSplit):
        (height, width), stats = split.images.shape[2:], split.normalisation
        if (wanted := split.preprocessing) is not None:  # What is held is then scaled whole.
            mode = "bilinear" if wanted.interpolation == "bilinear" else "bicubic"
            mode = "bilinear" if (height, width) == (wanted.size,) * 2 else mode
            whole = replace(wanted, resize=wanted.size, crop="rounded")
            found = replace(whole, interpolation=mode, squashes=height != width)
        elif expected is not None:  # The files were cut in that way as they were read.
            found = expected
        elif height == width:
            found = Preprocessing(height, height, "bilinear", *_statistics(stats))
    return {"preprocessing": _as_record(found) if found and len(found.mean) == 3 else None}


def _statistics(normalisation: Normalisation) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """As plain floats, which a user's own data need not give and a config.yaml needs."""
    return tuple(map(float, normalisation.mean)), tuple(map(float, normalisation.std))


def _as_record(preprocessing: Preprocessing) -> dict[str, Any]:
    mean, std = list(preprocessing.mean), list(preprocessing.std)
    record = asdict(preprocessing) | {"mean": mean, "std": std}
    # The record is in a run's identity, so it names these only where they make a difference.
    usual = {"crop": "rounded", "bgr": False}
    return {key: value for key, value in record.items() if (key, value) not in usual.items()}


def config_checksum(target: Callable[..., Any], model: Config) -> dict[str, str]:
    """What the identity gains for a model that is described by a file."""
    library = {models.hf: hf_source, models.timm: timm_models}.get(target)
    found = None if library is None else library.config_checksum(model["name"])
    return {} if found is None else {"model": found}


def takes_same_inputs(first: str, second: str, data: Dataset) -> bool:
    """Whether two models of transformers have one vocabulary, or one way to prepare images."""
    if data.test.input_kind == "images":
        return preprocessing_of(first) == preprocessing_of(second)
    one, other = tokenizer_of(first), tokenizer_of(second)
    return one is not None and other is not None and are_alike(one, other)
