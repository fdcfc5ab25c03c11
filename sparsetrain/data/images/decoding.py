"""Decoding one image file."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from sparsetrain.errors import UsageError
from sparsetrain.files import DamagedFileError

MAX_PIXELS = 100_000_000
EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    too_large = UsageError(f"{path} is over the limit of {MAX_PIXELS:,} pixels. Shrink it.")
    try:
        # Pillow warns of odd metadata, which is common and harmless here.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UsageError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise DamagedFileError(f"{path} is truncated, corrupt or no image: {error}.") from None


def image_size(path: str) -> tuple[int, int]:
    with _opened(path) as image:
        return image.size


def read_rgb(path: str, upright: bool) -> Image.Image:
    """The image as RGB, whatever its mode and real format. `upright` applies its EXIF rotation."""
    with _opened(path) as image:
        decoded = ImageOps.exif_transpose(image) if upright else image
        if decoded.mode.startswith("I"):  # Pillow would clip 16-bit values instead of scaling.
            decoded = Image.fromarray((np.asarray(decoded) >> 8).clip(0, 255).astype(np.uint8))
        return decoded.convert("RGB")


def centre_crop(image: Image.Image, resize: int, size: int) -> Image.Image:
    """Scale the short side to `resize` and cut out the middle, as torchvision does."""
    short = min(image.size)
    width, height = (int(resize * side / short) for side in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    if width * height > MAX_PIXELS:  # A thin strip: scale only the part that is kept.
        scale = short / resize
        box = (left * scale, top * scale, (left + size) * scale, (top + size) * scale)
        return image.resize((size, size), Image.Resampling.BILINEAR, box)
    scaled = image.resize((width, height), Image.Resampling.BILINEAR)
    return scaled.crop((left, top, left + size, top + size))


def as_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)
