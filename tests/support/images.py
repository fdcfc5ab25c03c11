"""Images on which every operation of RandAugment has something to do."""

import torch

from sparsetrain.data import TensorSplit
from sparsetrain.data.dataset import Normalisation
from sparsetrain.data.images.in_memory import Augmentation
from sparsetrain.data.images.transforms import StrongerAugmentation


def varied_images(count, shape):
    """Noise with its own range and skew in each channel. Some are of one colour, or nearly."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(count, *shape, generator=generator)
    skews, ranges, floors = torch.rand(3, count, shape[0], 1, 1, generator=generator)
    images = (noise ** (3 * skews) * 300 * ranges + 60 * floors).clamp(max=255).byte()
    images[::20] = 77
    images[1::20] = 255 * (noise[1::20] > 0.05)
    return images


def strongly_augmented(shape, count):
    normalisation = Normalisation([0.5] * shape[0], [0.25] * shape[0])
    images, labels = varied_images(count, shape), torch.arange(count) % 4
    split = TensorSplit(images, labels, normalisation, Augmentation(2, flip=True))
    return split.transformed(StrongerAugmentation(9, 0.5))
