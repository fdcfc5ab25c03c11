"""Small images, held on the device and batched there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from sparsetrain.data.dataset import Batch, Normalisation, Split
from sparsetrain.errors import UsageError
from sparsetrain.files import checksum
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

    def __post_init__(self) -> None:
        side = min(self.images.shape[2:])
        if not 0 <= self.augmentation.crop_padding < side:
            raise UsageError(f"data.crop_padding must be from 0 to under the image size, {side}.")
        self.normalisation.on(self.images.shape[1], torch.device("cpu"))

    @property
    def input_shape(self) -> tuple[int, int, int]:
        channels, height, width = self.images.shape[1:]
        return channels, height, width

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
        scale, shift = self.normalisation.on(self.images.shape[1], device)
        draws = None
        if seed is not None and self.augmentation != Augmentation():
            draws = self.augmentation.draw(len(self), seeded_generator(seed)).to(device)
        for batch in torch.cat(list(indices)).to(device).split([len(each) for each in indices]):
            images = self.images.index_select(0, batch)
            if draws is not None:
                images = self.augmentation.apply(images, draws.index_select(1, batch))
            yield images.float().mul_(scale).add_(shift), self.labels.index_select(0, batch)
