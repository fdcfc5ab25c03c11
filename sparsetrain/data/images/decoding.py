"""Decoding one image file."""

import functools
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from sparsetrain.base.files import DamagedFileError
from sparsetrain.base.preprocessing import Crop
from sparsetrain.errors import UsageError, refuse_in_new_runs

MAX_PIXELS = 100_000_000
#: Pillow recognises these, but needs another program to decode them.
_UNDECODABLE = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
#: 16-bit values that all lie under this, as 12-bit ones do, would come out almost black.
_DARKEST_16_BIT = 4096
_WIDE_MODES = ("I", "F")


class PackedFile(Protocol):
    """A file inside an archive. Its `str` names it in messages, and may be slow."""

    def read_bytes(self) -> bytes: ...


ImageFile = str | PackedFile
"""A path, or a file inside an archive."""


@functools.cache
def image_extensions() -> tuple[str, ...]:
    """The endings of the formats that this installation of Pillow reads."""
    formats = Image.registered_extensions().items()
    return tuple(end for end, name in formats if name in Image.OPEN and name not in _UNDECODABLE)


def holds_image(path: str) -> bool:
    """Whether a file begins as an image does, whatever its name."""
    with suppress(UsageError), _opened(path) as image:
        return image.format not in _UNDECODABLE
    return False


@contextmanager
def _opened(path: ImageFile) -> Iterator[Image.Image]:
    source = path if isinstance(path, str) else io.BytesIO(path.read_bytes())
    try:
        # Pillow warns of odd metadata, which is common and harmless here.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(source) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield image
    except Image.DecompressionBombError:
        raise UsageError(f"{path} is over the limit of {MAX_PIXELS:,} pixels. Shrink it.") from None
    except UnidentifiedImageError:
        raise DamagedFileError(f"{path} is truncated, corrupt or no image.") from None
    except UsageError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise DamagedFileError(f"{path} is truncated, corrupt or no image: {error}.") from None


def image_size(path: ImageFile) -> tuple[int, int]:
    with _opened(path) as image:
        return image.size


@dataclass
class WhiteLevels:
    """Which value has been taken for white in a dataset's images of floats or wide integers.

    It is inferred from each image's largest value. A dark image among bright ones would thereby be
    brightened, so all of a dataset's images must agree.
    """

    first_paths: dict[str, dict[str, str]] = field(default_factory=dict)
    """For `floats` and for `integers`, each white with the first image that had it."""

    def record(self, kind: str, white: str, path: ImageFile) -> None:
        known = self.first_paths.setdefault(kind, {})
        if known and white not in known:
            other_white, other_path = next(iter(known.items()))
            refuse_in_new_runs(
                f"{path} has {kind} that suggest {white} as white, but in {other_path} they "
                f"suggest {other_white}. A dark image would be read as a bright one. Convert all "
                "images to 8 bits, or to floats from 0 to 1, by one scale."
            )
        if white not in known:
            known[white] = str(path)

    def record_file(self, path: ImageFile) -> None:
        """Decode a file only if its header shows floats or wide integers."""
        # A damaged file is reported when it is read.
        with suppress(DamagedFileError), _opened(path) as image:
            if image.mode.startswith(_WIDE_MODES):
                _grey_in_8_bits(image, path, self)


def read_rgb(path: ImageFile, upright: bool, whites: WhiteLevels) -> Image.Image:
    """The image as RGB, whatever its mode and real format. `upright` applies its EXIF rotation."""
    with _opened(path) as image:
        # Of 16-bit colour, Pillow keeps only the upper 8 bits.
        # The raw mode, among a tile's decoder arguments, shows whether it did.
        tiles = getattr(image, "tile", ())
        is_narrowed = any(";16" in str(arguments) for _, _, _, arguments in tiles)
        decoded = ImageOps.exif_transpose(image) if upright else image
        if decoded.mode.startswith(_WIDE_MODES):
            return _grey_in_8_bits(decoded, path, whites).convert("RGB")
        rgb = _on_background(decoded) if decoded.has_transparency_data else decoded.convert("RGB")
        if is_narrowed and np.asarray(rgb).max() < _DARKEST_16_BIT >> 8:
            raise _out_of_range(path, f"16-bit {image.mode}", f"all under {_DARKEST_16_BIT:,}")
        return rgb


def _grey_in_8_bits(image: Image.Image, path: ImageFile, whites: WhiteLevels) -> Image.Image:
    """Convert a grey image of floats or wide integers to 8 bits.

    Such a file does not say which value is white, so that is inferred from the largest one.
    """
    values = np.asarray(image)
    low, high, white = values.min(), values.max(), 255
    if image.mode == "F" and low > -0.01 and high < 1.01:  # Resampling overshoots a little.
        values, white = values.clip(0, 1) * 255 + 0.5, 1
    elif image.mode != "F" and low >= 0 and _DARKEST_16_BIT <= high < 1 << 16:
        values, white = values >> 8, 65_535
    elif not (low >= 0 and high <= 255):
        raise _out_of_range(path, image.mode, f"from {low:g} to {high:g}")
    if high > 0:  # Black is black on any scale.
        whites.record("floats" if image.mode == "F" else "integers", f"{white:,}", path)
    return Image.fromarray(values.astype(np.uint8))


def _out_of_range(path: ImageFile, mode: str, values: str) -> UsageError:
    return UsageError(
        f"{path} has the mode {mode} and values {values}, so it is not known which value is "
        "white. Save it with 8 bits, with the full range of 16, or as floats from 0 to 1."
    )


def _on_background(image: Image.Image) -> Image.Image:
    """Put a transparent image on white, or on black if it would otherwise be one colour."""
    rgba = image.convert("RGBA")
    for colour in ("white", "black"):
        shown = Image.alpha_composite(Image.new("RGBA", rgba.size, colour), rgba).convert("RGB")
        if shown.getcolors(1) is None:
            break
    return shown


def centre_crop(
    image: Image.Image,
    resize: int,
    size: int,
    resampling: Image.Resampling = Image.Resampling.BILINEAR,
    crop: Crop = "rounded",
) -> Image.Image:
    """Scale the short side to `resize` and cut out the middle."""
    short = min(image.size)
    if crop == "first":
        side = max(int(size / resize * short), 1)
        left, top = (int((length - side) / 2) for length in image.size)
        return image.crop((left, top, left + side, top + side)).resize((size, size), resampling)
    width, height = (int(resize * side / short) for side in image.size)
    halves = (width - size) / 2, (height - size) / 2
    left, top = (round(half) if crop == "rounded" else int(half) for half in halves)
    if width * height > MAX_PIXELS:  # A thin strip: scale only the part that is kept.
        scale = short / resize
        box = (left * scale, top * scale, (left + size) * scale, (top + size) * scale)
        return image.resize((size, size), resampling, box)
    scaled = image.resize((width, height), resampling)
    return scaled.crop((left, top, left + size, top + size))


def as_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)
