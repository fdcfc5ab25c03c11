"""torchvision's RandAugment and random erasing, drawn for each image from a seed and its index."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from sparsetrain.base.seeds import derive_seed
from sparsetrain.data.dataset import ImageTransform
from sparsetrain.errors import UsageError

#: Erased pixels get this value. It is near the mean of natural images, and so near 0 when
#: normalised.
_GREY = 114


def stronger_augmentation(magnitude: int | None, erasing: float, channels: int) -> ImageTransform:
    """RandAugment's two operations at `magnitude`, then erasing with the probability `erasing`."""
    from torchvision.transforms import v2  # Slow to import.

    steps = [v2.RandomErasing(erasing, value=_GREY)]
    if magnitude is not None:
        if channels not in (1, 3):
            raise UsageError(
                f"train.rand_augment needs grey or RGB images, not {channels} channels."
            )
        steps.insert(0, v2.RandAugment(magnitude=magnitude))
    transform: ImageTransform = v2.Compose(steps)
    return transform


def image_seeds(indices: Iterable[int], seed: int) -> list[int]:
    return [derive_seed(seed, "transform", index) for index in indices]


def transform_each(
    transform: ImageTransform, images: Iterable[Tensor], seeds: Sequence[int]
) -> list[Tensor]:
    changed = []
    with torch.random.fork_rng(devices=[]):
        for image, seed in zip(images, seeds, strict=True):
            torch.default_generator.manual_seed(seed)
            changed.append(transform(image))
    return changed
