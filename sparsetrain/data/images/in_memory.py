"""Small images, held on the device and batched there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from sparsetrain.data.dataset import Batch, ImageTransform, Normalisation, Split
from sparsetrain.data.images.transforms import transform_each
from sparsetrain.errors import UsageError
from sparsetrain.files import checksum
from sparsetrain.preprocessing import Preprocessing
from sparsetrain.seeds import seeded_generator


@dataclass(frozen=True)
class Augmentation:
    """A random crop from the image with `crop_padding` pixels around it, and a random mirror."""

    crop_padding: int = 0
    flip: bool = False
    reflect: bool = False

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """For each example: whether it is mirrored, and the crop's top and left."""
        flips = torch.randint(1 + self.flip, (1, count), generator=generator)
        corners = torch.randint(2 * self.crop_padding + 1, (2, count), generator=generator)
        return torch.cat([flips, corners])

    def apply(self, images: Tensor, draws: Tensor) -> Tensor:
        count, _, height, width = images.shape
        mode = "reflect" if self.reflect else "constant"
        padded = functional.pad(images, (self.crop_padding,) * 4, mode)
        both_ways = torch.stack([padded, padded.flip(-1)]) if self.flip else padded[None]
        # Every possible crop as a view, so that one gather picks them all.
        crops = both_ways.unfold(3, height, 1).unfold(4, width, 1)
        flips, tops, lefts = draws
        return crops[flips, torch.arange(count, device=images.device), :, tops, lefts]


@dataclass(frozen=True, eq=False)
class TensorSplit(Split):
    images: Tensor
    """uint8, as (examples, channels, height, width)."""
    labels: Tensor
    normalisation: Normalisation
    augmentation: Augmentation = Augmentation()
    transform: ImageTransform | None = None
    preprocessing: Preprocessing | None = None
    """That of pretrained weights. Each whole image is scaled to their size, on the device."""

    def __post_init__(self) -> None:
        side = min(self.images.shape[2:])
        if not 0 <= self.augmentation.crop_padding < side:
            raise UsageError(f"data.crop_padding must be from 0 to under the image size, {side}.")
        self.normalisation.on(self.images.shape[1], torch.device("cpu"))

    @property
    def input_shape(self) -> tuple[int, int, int]:
        if (wanted := self.preprocessing) is not None:
            return len(wanted.mean), wanted.size, wanted.size
        channels, height, width = self.images.shape[1:]
        return channels, height, width

    def preprocessed(self, preprocessing: Preprocessing) -> "TensorSplit":
        if (channels := self.images.shape[1]) not in (1, len(preprocessing.mean)):
            raise UsageError(
                f"These weights expect images of {len(preprocessing.mean)} channels, not "
                f"{channels}. Set preprocessing=data."
            )
        return replace(self, preprocessing=preprocessing)

    def transformed(self, transform: ImageTransform) -> "TensorSplit":
        return replace(self, transform=transform)

    def fingerprint(self) -> str:
        return checksum([self.images.cpu(), self.labels.cpu()])

    def subset(self, indices: Tensor) -> "TensorSplit":
        return replace(self, images=self.images[indices], labels=self.labels[indices])

    def to(self, device: torch.device) -> "TensorSplit":
        return replace(self, images=self.images.to(device), labels=self.labels.to(device))

    def batches(self, indices: Sequence[Tensor], seed: int | None = None) -> Iterator[Batch]:
        if not indices:
            return
        # Everything goes to the device now, so that no step waits for a transfer.
        device = self.images.device
        normalisation = self.normalisation
        if self.preprocessing is not None:
            normalisation = Normalisation(self.preprocessing.mean, self.preprocessing.std)
        scale, shift = normalisation.on(self.input_shape[0], device)
        draws = None
        if seed is not None and self.augmentation != Augmentation():
            draws = self.augmentation.draw(len(self), seeded_generator(seed)).to(device)
        on_device = torch.cat(list(indices)).to(device).split([len(each) for each in indices])
        for batch, on_host in zip(on_device, indices, strict=True):
            images = self.images.index_select(0, batch)
            if draws is not None:
                images = self.augmentation.apply(images, draws.index_select(1, batch))
            if seed is not None and self.transform is not None:
                images = torch.stack(transform_each(self.transform, images, on_host.tolist(), seed))
            pixels = images.float()
            if self.preprocessing is not None:
                pixels = _scaled(pixels, self.preprocessing)
            yield pixels.mul_(scale).add_(shift), self.labels.index_select(0, batch)


def _scaled(pixels: Tensor, wanted: Preprocessing) -> Tensor:
    """Grey images become coloured ones, if those are wanted."""
    mode = "bilinear" if wanted.interpolation == "bilinear" else "bicubic"
    scaled = functional.interpolate(pixels, (wanted.size,) * 2, mode=mode, antialias=True)
    return scaled.clamp_(0, 255).expand(-1, len(wanted.mean), -1, -1).contiguous()
