"""Large images, decoded by worker processes and sent to the device as uint8."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from PIL import Image
from torch import Tensor

from sparsetrain.base.files import checksum
from sparsetrain.base.preprocessing import Crop, Preprocessing
from sparsetrain.base.seeds import derive_seed
from sparsetrain.data.dataset import Batch, ImageTransform, Normalisation, Split
from sparsetrain.data.images.decoding import (
    ImageFile,
    WhiteLevels,
    as_tensor,
    centre_crop,
    read_rgb,
)
from sparsetrain.data.images.listing import LabelledImages
from sparsetrain.data.images.transforms import StrongerAugmentation, image_seeds, transform_each
from sparsetrain.data.loading import loaded_batches
from sparsetrain.errors import UsageError

_CPU = torch.device("cpu")
_FILES_CHECKED_FIRST = 256


@dataclass(frozen=True)
class Cropping:
    """A random crop and mirror for training, and the centre for evaluation."""

    size: int
    min_area: float = 0.08
    max_aspect: float = 4 / 3
    flip: bool = True
    upright: bool = False
    resize: int | None = None
    interpolation: str = "bilinear"
    squashes: bool = False
    crop: Crop = "rounded"
    bgr: bool = False

    def __post_init__(self) -> None:
        if self.size < 1 or not 0 < self.min_area <= 1 or self.max_aspect < 1:
            raise UsageError("data needs size ≥ 1, min_area in (0, 1] and max_aspect ≥ 1.")

    def for_weights(self, wanted: Preprocessing) -> "Cropping":
        return replace(
            self,
            size=wanted.size,
            resize=wanted.resize,
            interpolation=wanted.interpolation,
            squashes=wanted.squashes,
            crop=wanted.crop,
            bgr=wanted.bgr,
        )

    @property
    def short_side(self) -> int:
        """What an image is scaled to for evaluation, before its middle is cut out."""
        return round(self.size * 256 / 224) if self.resize is None else self.resize

    def read(self, path: ImageFile, seed: int | None, whites: WhiteLevels) -> Tensor:
        """Decode an image as uint8. With a `seed` its crop is random, and otherwise the centre."""
        return self.cut(read_rgb(path, self.upright, whites), seed)

    def cut(self, image: Image.Image, seed: int | None) -> Tensor:
        pixels = as_tensor(self._square(image, seed))
        return pixels.flip(0) if self.bgr else pixels

    def _square(self, image: Image.Image, seed: int | None) -> Image.Image:
        resampling = Image.Resampling[self.interpolation.upper()]
        if seed is None:
            if self.squashes:
                image = image.resize((self.short_side, self.short_side), resampling)
            return centre_crop(image, self.short_side, self.size, resampling, self.crop)
        draw = random.Random(seed)
        crop = image.crop(self._box(*image.size, draw))
        crop = crop.resize((self.size, self.size), resampling)
        if self.flip and draw.random() < 0.5:
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return crop

    def _box(self, width: int, height: int, draw: random.Random) -> tuple[int, int, int, int]:
        """Draw a crop that fits the image. After ten misses, take the largest central one."""
        for _ in range(10):
            area = width * height * draw.uniform(self.min_area, 1)
            aspect = self.max_aspect ** draw.uniform(-1, 1)
            w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < w <= width and 0 < h <= height:
                left, top = draw.randint(0, width - w), draw.randint(0, height - h)
                return left, top, left + w, top + h
        w = min(width, round(height * self.max_aspect))
        h = min(height, round(width * self.max_aspect))
        left, top = (width - w) // 2, (height - h) // 2
        return left, top, left + w, top + h


@dataclass(frozen=True, eq=False)
class FileSplit(Split):
    """A split of image files, which worker processes decode each time that they are read."""

    listing: LabelledImages
    cropping: Cropping
    normalisation: Normalisation
    workers: int | None = None
    device: torch.device = _CPU
    transform: ImageTransform | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", self.listing.labels)
        self.normalisation.on(3, _CPU)
        if isinstance(self.transform, StrongerAugmentation):  # Or each worker would, every epoch.
            self.transform.prepare(self.input_shape, _CPU)
        if self.workers is not None and self.workers < 0:
            raise UsageError(f"data.workers must be at least 0, not {self.workers}.")

    def checked(self) -> "FileSplit":
        """Compare the whites of a sample now. Those of the other files show as they are read."""
        for path in self.listing.sample(_FILES_CHECKED_FIRST):
            self.listing.whites.record_file(path)
        return self

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return 3, self.cropping.size, self.cropping.size

    def fingerprint(self) -> str:
        return checksum([self.listing.fingerprint(), self.listing.contents_checksum])

    def fingerprint_by_name(self) -> str:
        return self.listing.fingerprint()

    def example_digests(self) -> Tensor:
        return self.listing.digests

    def subset(self, indices: Tensor) -> "FileSplit":
        return replace(self, listing=self.listing.subset(indices))

    def to(self, device: torch.device) -> "FileSplit":
        return replace(self, device=device)

    def batches(self, indices: Sequence[Tensor], seed: int | None = None) -> Iterator[Batch]:
        scale, shift = self.normalisation.on(3, self.device)
        read = partial(self._read, seed)
        for pixels, labels in loaded_batches(read, indices, self.workers, self.device):
            yield pixels.float().mul_(scale).add_(shift), labels

    def preprocessed(self, preprocessing: Preprocessing) -> "FileSplit":
        cropping = self.cropping.for_weights(preprocessing)
        normalisation = Normalisation(preprocessing.mean, preprocessing.std)
        wanted, own = ((*stats.mean, *stats.std) for stats in (normalisation, self.normalisation))
        is_usual = cropping == replace(self.cropping, resize=self.cropping.short_side)
        if is_usual and wanted == own:
            return self
        return replace(self, cropping=cropping, normalisation=normalisation)

    def transformed(self, transform: ImageTransform) -> "FileSplit":
        return replace(self, transform=transform)

    def _read(self, seed: int | None, indices: list[int]) -> Batch:
        seeds = [None if seed is None else derive_seed(seed, index) for index in indices]
        read = partial(self.cropping.read, whites=self.listing.whites)
        images = torch.stack(list(map(read, map(self.listing.path, indices), seeds)))
        if seed is not None and self.transform is not None:
            images = transform_each(self.transform, images, image_seeds(indices, seed))
        return images, self.listing.labels[indices]
