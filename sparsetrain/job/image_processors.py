"""Finding the preprocessing that does what an image processor of transformers does, and back.

A processor's settings do not tell all that it does. So its effect is measured on test images, and
a preprocessing counts only if our own pipeline then gives the same pixels.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from sparsetrain.base.preprocessing import Preprocessing
from sparsetrain.data.dataset import Normalisation
from sparsetrain.data.images.streaming import Cropping
from sparsetrain.errors import UsageError, described, refuse_in_new_runs
from sparsetrain.models.hf_source import file_of, library

_CPU = torch.device("cpu")
#: Width and height. They are odd, so that no pixel of a scaled image has two nearest neighbours,
#: between which Pillow and torchvision would choose differently.
_TEST_SIZES = ((331, 251), (203, 291), (97, 65), (311, 277))
#: In levels of grey. The filters of Pillow and torchvision round differently.
_ROUNDING = 2.5


def processor_of(name: str) -> Any:
    """Load a model's image processor, or return None if it has none."""
    with library(name) as (transformers, address):
        try:
            return transformers.AutoImageProcessor.from_pretrained(address, trust_remote_code=False)
        except OSError as error:
            if file_of(name, "preprocessor_config.json"):
                raise UsageError(
                    f"The image processor of {name} is damaged. {described(error)}"
                ) from None
            return None


def preprocessing_of(name: str, is_measured: bool = True) -> Preprocessing | None:
    """A model's preprocessing, or None if it has no processor.

    Without `is_measured`, the processor's size, crop, mean and std are taken at their word.
    """
    if (processor := processor_of(name)) is None:
        return None
    if _is_of_timm(processor):
        raise UsageError(f"{name} is a model of timm. Use model=timm model.name={name}.")
    declared = _declared(processor)
    if declared is not None and not is_measured:
        return declared
    if (found := _measured(processor)) is not None:
        return found
    refuse_in_new_runs(
        f"The image processor of {name}, {type(processor).__name__}, does more than scale, cut out "
        "a square and normalise, so the model would get other images than it expects. Apply the "
        "processor in a dataset of your own, and set preprocessing=data."
    )
    return declared


def save_processor(wanted: Preprocessing, source: str | None, folder: Path) -> bool:
    """Save a processor that does just this, which is that of `source` if it does.

    Returns False if transformers has none that does.
    """
    own = None
    with suppress(UsageError):  # The run need not have used it.
        own = None if source is None else processor_of(source)
    with library("the image processor") as (transformers, _):
        if own is None or _is_of_timm(own) or not _reproduces(wanted, own):
            own = _made_for(wanted, transformers)
            if (wanted.bgr or wanted.crop == "first") and not _reproduces(wanted, own):
                return False
        own.save_pretrained(folder)
    return True


def _is_of_timm(processor: Any) -> bool:
    return type(processor).__name__.startswith("TimmWrapper")


def _made_for(wanted: Preprocessing, transformers: Any) -> Any:
    scaled, square = ({"height": n, "width": n} for n in (wanted.resize, wanted.size))
    settings = {
        "size": scaled if wanted.squashes else {"shortest_edge": wanted.resize},
        "crop_size": square,
        "resample": Image.Resampling[wanted.interpolation.upper()],
        "image_mean": list(wanted.mean),
        "image_std": list(wanted.std),
    }
    if wanted.crop == "first":
        return transformers.PerceiverImageProcessor(
            **settings | {"size": square, "crop_size": scaled}
        )
    kind = transformers.MobileViTImageProcessor if wanted.bgr else transformers.BitImageProcessor
    return kind(**settings)


def _declared(processor: Any) -> Preprocessing | None:
    sizes = getattr(processor, "size", None) or {}
    short_side = sizes.get("shortest_edge")
    if (resize := short_side or sizes.get("height")) is None:
        return None
    size, squashes = resize, short_side is None
    if getattr(processor, "do_center_crop", False):
        size = processor.crop_size.get("height")
    elif getattr(processor, "crop_pct", None):  # ConvNeXt's processor crops only under 384 pixels.
        squashes = size >= 384
        resize = size if squashes else int(size / processor.crop_pct)
    statistics = [0.0, 1.0]
    if getattr(processor, "do_normalize", False):
        statistics = [processor.image_mean, processor.image_std]
    mean, std = (tuple(v) if isinstance(v, list | tuple) else (v,) * 3 for v in statistics)
    interpolation = Image.Resampling(processor.resample).name.lower()
    return Preprocessing(size, resize, interpolation, mean, std, squashes)


def _measured(processor: Any) -> Preprocessing | None:
    if (declared := _declared(processor)) is None:
        return None
    outputs = [_output(processor, image) for image in _test_images()]
    size = outputs[0].shape[-1]
    if any(output.shape != (3, size, size) for output in outputs):
        return None
    coloured = _with_measured_colours(replace(declared, size=size), processor)
    return next((found for found in _geometries(coloured) if _gives(found, outputs)), None)


def _with_measured_colours(declared: Preprocessing, processor: Any) -> Preprocessing:
    middle = declared.size // 2
    black, white, red = (
        _output(processor, Image.new("RGB", (64, 64), colour))[:, middle, middle].double()
        for colour in ("black", "white", "red")
    )
    std = 1 / (white - black)
    found = torch.cat([-black * std, std])
    stated = torch.tensor([*declared.mean, *declared.std]).double()
    if stated.shape != found.shape or not torch.allclose(found, stated, rtol=1e-4, atol=1e-6):
        # Rounding keeps the last bits, which differ between machines, out of a run's identity.
        values = tuple(float(f"{round(value, 7):.5g}") + 0.0 for value in found.tolist())
        declared = replace(declared, mean=values[:3], std=values[3:])
    return replace(declared, bgr=bool(((red - black) * std).argmax() == 2))


def _geometries(declared: Preprocessing) -> Iterator[Preprocessing]:
    """Every way to scale and cut that we have, with the likeliest first."""
    size = declared.size
    for resize in dict.fromkeys([declared.resize, *range(size, size * 3 // 2 + 1)]):
        for squashes in (declared.squashes, not declared.squashes):
            scaled = replace(declared, resize=resize, squashes=squashes)
            if squashes and round((resize - size) / 2) == int((resize - size) / 2):
                yield scaled  # The two ways to round agree.
            else:
                yield replace(scaled, crop="floored")
        yield replace(declared, resize=resize, squashes=False, crop="first")


def _reproduces(wanted: Preprocessing, processor: Any) -> bool:
    return _gives(wanted, [_output(processor, image) for image in _test_images()])


def _gives(wanted: Preprocessing, outputs: list[Tensor]) -> bool:
    if len(wanted.mean) != 3 or not all(0 < value < float("inf") for value in wanted.std):
        return False
    cropping = Cropping(wanted.size).for_weights(wanted)
    scale, shift = Normalisation(wanted.mean, wanted.std).on(3, _CPU)
    for image, output in zip(_test_images(), outputs, strict=True):
        pixels = cropping.cut(image, None)
        if output.shape != pixels.shape:
            return False
        if (((output - shift) / scale - pixels).abs() > _ROUNDING).float().mean() > 0.001:
            return False
    return True


def _output(processor: Any, image: Image.Image) -> Tensor:
    """The processor's pixels, which are none if it gives the model something else."""
    try:
        pixels: Tensor = processor(image, return_tensors="pt")["pixel_values"][0]
    except (KeyError, ValueError, TypeError):
        return torch.empty(0)
    return pixels.float()


@cache
def _test_images() -> list[Image.Image]:
    """Random patches of colour, in which a shift by one pixel shows everywhere."""
    generator = torch.Generator().manual_seed(0)
    patches = torch.randint(32, 224, (len(_TEST_SIZES), 24, 24, 3), generator=generator).byte()
    return [
        Image.fromarray(colours.numpy()).resize(size, Image.Resampling.BILINEAR)
        for colours, size in zip(patches, _TEST_SIZES, strict=True)
    ]
