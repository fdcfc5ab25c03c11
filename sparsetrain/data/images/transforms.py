"""RandAugment, random erasing and a user's transform, drawn from a seed and each image's index."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from sparsetrain.base.seeds import derive_seed
from sparsetrain.data.dataset import ImageTransform
from sparsetrain.data.images.rand_augment import OPERATIONS, SIGNED, RandAugment

#: Erased pixels get this value. It is near the mean of natural images, and so near 0 when
#: normalised.
_GREY = 114
_ERASED_AREAS, _ERASED_ASPECTS = (0.02, 0.33), (0.3, 3.3)
_OPERATIONS_PER_IMAGE, _ERASING_ATTEMPTS = 2, 10
#: An operation and its sign; whether to erase; each attempt's area and aspect; the box's corner.
_MOST_WORDS = 2 * _OPERATIONS_PER_IMAGE + 1 + 2 * _ERASING_ATTEMPTS + 2


class StrongerAugmentation:
    """RandAugment's two operations at `magnitude`, then erasing with the probability `erasing`.

    It works on whole batches. An image gets what torchvision's `RandAugment` and `RandomErasing`
    would make of it, with torch's generator set to that image's seed.
    """

    def __init__(self, magnitude: int | None, erasing: float) -> None:
        self._magnitude, self._erasing = magnitude, erasing
        self._rand_augments: dict[tuple[tuple[int, ...], torch.device], RandAugment] = {}

    def __call__(self, image: Tensor) -> Tensor:
        """Change one image by the global generator, as a user's own split may ask."""
        draws = self.draw([int(torch.randint(2**62, ()))], *image.shape[-2:])
        return self.apply(image[None].clone(), draws.to(image.device))[0]

    def prepare(self, shape: tuple[int, ...], device: torch.device) -> None:
        """Put the tables for such images on the device, where they stay."""
        if self._magnitude is not None and (shape, device) not in self._rand_augments:
            self._rand_augments[shape, device] = RandAugment(self._magnitude, shape, device)

    def draw(self, seeds: Sequence[int], height: int, width: int) -> Tensor:
        """Draw a row for each seed: two variants, then the erased top, left, bottom and right."""
        streams = _Streams(seeds)
        variants = torch.zeros(len(seeds), _OPERATIONS_PER_IMAGE, dtype=torch.long)
        if self._magnitude is not None:
            is_signed = torch.tensor([name in SIGNED for name in OPERATIONS])
            for column in variants.unbind(1):
                operations = streams.below(len(OPERATIONS))
                has_sign = is_signed[operations]
                column += 2 * operations + (has_sign & (streams.uniform(has_sign) <= 0.5))
        return torch.cat([variants, self._boxes(streams, height, width)], 1)

    def apply(self, images: Tensor, draws: Tensor) -> Tensor:
        """Return uint8 images changed by their draws, on their device. It may overwrite them."""
        variants, boxes = draws.tensor_split([_OPERATIONS_PER_IMAGE], 1)
        shape, device = images.shape[1:], images.device
        self.prepare(shape, device)
        if self._magnitude is not None:
            for column in variants.unbind(1):
                images = self._rand_augments[shape, device](images, column)
        if self._erasing:
            top, left, bottom, right = boxes.T[:, :, None, None, None]
            rows, columns = (torch.arange(side, device=device) for side in shape[1:])
            in_rows = (rows[:, None] >= top) & (rows[:, None] < bottom)
            erased = in_rows.byte() * ((columns >= left) & (columns < right)).byte()
            images.mul_(1 - erased).add_(erased, alpha=_GREY)  # A CPU is slow at `torch.where`.
        return images

    def _boxes(self, streams: "_Streams", height: int, width: int) -> Tensor:
        """Draw the boxes to erase. That of an image which is spared, or too small, is empty."""
        is_pending = streams.uniform() < self._erasing
        heights, widths = torch.zeros(2, len(is_pending), dtype=torch.long)
        log_aspects = torch.tensor(_ERASED_ASPECTS).log().tolist()
        for _ in range(_ERASING_ATTEMPTS):
            if not is_pending.any():
                break
            areas = height * width * streams.uniform(is_pending, *_ERASED_AREAS).double()
            aspects = streams.uniform(is_pending, *log_aspects).exp().double()
            tall, wide = (
                (square.sqrt().round().long()) for square in (areas * aspects, areas / aspects)
            )
            fits = is_pending & (tall < height) & (wide < width)
            heights, widths = tall.where(fits, heights), wide.where(fits, widths)
            is_pending &= ~fits
        tops, lefts = streams.below(height - heights + 1), streams.below(width - widths + 1)
        return torch.stack([tops, lefts, tops + heights, lefts + widths], 1)


class _Streams:
    """A CPU generator for each seed, all drawn from at once. They give what torch's would."""

    def __init__(self, seeds: Sequence[int]) -> None:
        # Each draw of torch's takes a word of 32 bits, and a whole int64 takes two.
        pairs = torch.empty(len(seeds), (_MOST_WORDS + 1) // 2, dtype=torch.long)
        generator = torch.Generator()
        for row, seed in zip(pairs, seeds, strict=True):
            row.random_(-(2**63), None, generator=generator.manual_seed(seed))
        self._words = torch.stack([pairs >> 32, pairs], 2).flatten(1) % 2**32
        self._used = torch.zeros(len(seeds), dtype=torch.long)

    def below(self, limits: int | Tensor) -> Tensor:
        return self._next_words(True) % limits

    def uniform(self, is_drawing: Tensor | bool = True, low: float = 0, high: float = 1) -> Tensor:
        """Draw a float32 from each generator. Only those that `is_drawing` marks move on."""
        shares = (self._next_words(is_drawing) % 2**24).double() / 2**24
        start, end = torch.tensor([low, high], dtype=torch.float32)
        return shares.mul_(end - start).add_(start).float()

    def _next_words(self, is_drawing: Tensor | bool) -> Tensor:
        words = self._words.gather(1, self._used[:, None]).flatten()
        self._used += is_drawing
        return words


def image_seeds(indices: Iterable[int], seed: int) -> list[int]:
    return [derive_seed(seed, "transform", index) for index in indices]


def transform_each(transform: ImageTransform, images: Tensor, seeds: Sequence[int]) -> Tensor:
    """Apply a transform to each image of a batch, by its seed. The batch may be overwritten."""
    if isinstance(transform, StrongerAugmentation):
        return transform.apply(images, transform.draw(seeds, *images.shape[2:]))
    changed = []
    with torch.random.fork_rng(devices=[]):
        for image, seed in zip(images, seeds, strict=True):
            torch.default_generator.manual_seed(seed)
            changed.append(transform(image))
    return torch.stack(changed)
