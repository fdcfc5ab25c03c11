"""Small images, held on the device and batched there."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from sparsetrain.base.files import checksum
from sparsetrain.base.preprocessing import Preprocessing
from sparsetrain.base.seeds import seeded_generator
from sparsetrain.data.dataset import Batch, DeviceSplit, ImageTransform, Normalisation, Split
from sparsetrain.data.digests import row_digests
from sparsetrain.data.images.transforms import StrongerAugmentation, image_seeds, transform_each
from sparsetrain.errors import UsageError, refuse_in_new_runs


@dataclass(frozen=True)
class Augmentation:
    """A random crop from the image with `crop_padding` pixels around it, and a random mirror."""

    crop_padding: int = 0
    flip: bool = False
    reflect: bool = False

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw three rows, with a column for each example: its mirroring, top and left."""
        flips = torch.randint(2 if self.flip else 1, (1, count), generator=generator)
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
class TensorSplit(DeviceSplit):
    """A split of small images that are held in one uint8 tensor, and batched on its device.

    A batch is a pair of normalised float images and their labels. It is augmented only if `batches`
    is given a seed, as it is in training.

    Args:
        images: The pixels as uint8, in the shape (examples, channels, height, width).
        labels: One label for each image.
        normalisation: The mean and standard deviation of each channel, for pixels from 0 to 1.
        augmentation: The random crop and mirror. By default there is neither.
        transform: A further random change to each uint8 image, after `augmentation`.
        preprocessing: That of pretrained weights. Each whole image is then scaled to their size,
            and normalised as they expect.
        digests: What each image is recognised by, if not by its pixels here: for one that was
            scaled from a file, the digest of that file.

    Examples:
        >>> from sparsetrain.data import TensorSplit
        >>> from sparsetrain.data.dataset import Normalisation
        >>> white = torch.full((6, 1, 8, 8), 255, dtype=torch.uint8)
        >>> split = TensorSplit(white, torch.arange(6), Normalisation(mean=[0.5], std=[0.5]))
        >>> images, labels = next(split.batches([torch.tensor([4, 1])]))
        >>> round(images.mean().item(), 3), labels
        (1.0, tensor([4, 1]))
    """

    images: Tensor
    labels: Tensor
    normalisation: Normalisation
    augmentation: Augmentation = Augmentation()
    transform: ImageTransform | None = None
    preprocessing: Preprocessing | None = None
    digests: Tensor | None = None

    def __post_init__(self) -> None:
        if self.digests is not None and len(self.digests) != len(self.images):
            object.__setattr__(self, "digests", None)  # The images were replaced.
        side = min(self.images.shape[2:])
        if not 0 <= self.augmentation.crop_padding < side:
            raise UsageError(f"data.crop_padding must be from 0 to under the image size, {side}.")
        self.normalisation.on(self.images.shape[1], torch.device("cpu"))  # It raises on a misfit.
        # The constants go to the device now, so that no step waits for them.
        _ = self._scale_and_shift
        if isinstance(self.transform, StrongerAugmentation):
            self.transform.prepare(self.images.shape[1:], self.images.device)

    @property
    def input_shape(self) -> tuple[int, int, int]:
        if (wanted := self.preprocessing) is not None:
            return len(wanted.mean), wanted.size, wanted.size
        channels, height, width = self.images.shape[1:]
        return channels, height, width

    def preprocessed(self, preprocessing: Preprocessing) -> Split:
        if (channels := self.images.shape[1]) not in (1, len(preprocessing.mean)):
            raise UsageError(
                f"These weights expect images of {len(preprocessing.mean)} channels, not "
                f"{channels}. Set preprocessing=data."
            )
        return replace(self, preprocessing=preprocessing)

    def transformed(self, transform: ImageTransform) -> "TensorSplit":
        if self.transform is not None:
            refuse_in_new_runs(
                "train.rand_augment and train.random_erasing would take the place of this "
                "TensorSplit's own transform. Add torchvision's transforms to that one instead."
            )
        return replace(self, transform=transform)

    def fingerprint(self) -> str:
        return checksum([self.images.cpu(), self.labels.cpu()])

    def example_digests(self) -> Tensor:
        return self._pixel_digests if self.digests is None else self.digests

    @cached_property
    def _pixel_digests(self) -> Tensor:
        return row_digests(self.images)

    def subset(self, indices: Tensor) -> "TensorSplit":
        images, labels = self.images[indices], self.labels[indices]
        digests = None if self.digests is None else self.digests[indices.cpu()]
        return replace(self, images=images, labels=labels, digests=digests)

    def to(self, device: torch.device) -> "TensorSplit":
        return replace(self, images=self.images.to(device), labels=self.labels.to(device))

    @cached_property
    def _scale_and_shift(self) -> tuple[Tensor, Tensor]:
        wanted = self.preprocessing or self.normalisation
        return Normalisation(wanted.mean, wanted.std).on(self.input_shape[0], self.images.device)

    @property
    def _runs_users_code(self) -> bool:
        is_users_transform = not isinstance(self.transform, StrongerAugmentation | None)
        is_users_crop = type(self.augmentation) is not Augmentation
        return is_users_transform or is_users_crop or super()._runs_users_code

    def _table(self, indices: Tensor, seed: int | None) -> Tensor:
        columns = [indices[:, None]]
        if seed is not None and self.augmentation != Augmentation():
            columns.append(self.augmentation.draw(len(self), seeded_generator(seed)).T[indices])
        if seed is not None and self.transform is not None:
            seeds = image_seeds(indices.tolist(), seed)
            if isinstance(self.transform, StrongerAugmentation):
                columns.append(self.transform.draw(seeds, *self.images.shape[2:]))
            else:
                columns.append(torch.tensor(seeds, dtype=torch.long)[:, None])
        return torch.cat(columns, 1).to(self.images.device)

    def _augmented(self, images: Tensor, draws: Tensor) -> Tensor:
        if self.augmentation != Augmentation():
            images, draws = self.augmentation.apply(images, draws[:, :3].T), draws[:, 3:]
        if isinstance(self.transform, StrongerAugmentation):
            return self.transform.apply(images, draws)
        if self.transform is not None:
            return transform_each(self.transform, images, draws[:, 0].tolist())
        return images

    def _gathered(self, plan: Tensor) -> Batch:
        indices, draws = plan[:, 0], plan[:, 1:]
        images = self.images.index_select(0, indices)
        if draws.shape[1]:
            images = self._augmented(images, draws)
        pixels = images.float()
        if self.preprocessing is not None:
            pixels = _scaled(pixels, self.preprocessing)
        scale, shift = self._scale_and_shift
        return pixels.mul_(scale).add_(shift), self.labels.index_select(0, indices)


def _scaled(pixels: Tensor, wanted: Preprocessing) -> Tensor:
    """Scale images to the wanted size, and repeat a grey channel if colours are wanted."""
    mode = "bilinear" if wanted.interpolation == "bilinear" else "bicubic"
    scaled = functional.interpolate(pixels, (wanted.size,) * 2, mode=mode, antialias=True)
    scaled = scaled.flip(1) if wanted.bgr else scaled
    return scaled.clamp_(0, 255).expand(-1, len(wanted.mean), -1, -1).contiguous()
