"""The operations of torchvision's RandAugment on a batch of uint8 images, each with its own.

A run has one magnitude, so there are few variants: each operation, with either sign. What they do
is worked out once and kept in tables. On an accelerator, a batch then takes a fixed sequence of
operations that never waits, and that a graph can replay.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from sparsetrain.errors import UsageError

#: In torchvision's order. A variant is twice an operation's place here, plus 1 for a minus sign.
OPERATIONS = (
    *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Brightness"),
    *("Color", "Contrast", "Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize"),
)
_MOVING = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_BLENDING = ("Color", "Sharpness")
_MAPPING = ("Brightness", "Contrast", "Posterize", "Solarize", "AutoContrast", "Equalize")
SIGNED = (*_MOVING, *_BLENDING, "Brightness", "Contrast")
_VARIANTS = [(name, sign) for name in OPERATIONS for sign in (1, -1)]
_MAGNITUDES = 31
#: Large images are worked on a few at a time, so that they stay in the processor's cache.
_MOST_VALUES_ON_A_CPU = 2**19


class RandAugment:
    """Applies one variant to each image of a batch, for images of one shape on one device."""

    def __init__(self, magnitude: int, shape: tuple[int, ...], device: torch.device) -> None:
        channels, height, width = shape
        if channels not in (1, 3):
            raise UsageError(
                f"train.rand_augment needs grey or RGB images, not {channels} channels."
            )

        def by_variant(table_of: Callable[..., Tensor], *arguments: int) -> Tensor:
            return torch.stack([table_of(*variant, *arguments) for variant in _VARIANTS]).to(device)

        self._sources = by_variant(_sources, magnitude, height, width)
        self._blends = by_variant(_blends, magnitude, channels)
        self._maps = by_variant(_new_levels, magnitude)
        groups = (_MOVING, _BLENDING, _MAPPING)
        self._groups = by_variant(lambda name, _: torch.tensor([name in g for g in groups]))
        self._levels = torch.arange(256, dtype=torch.uint8).to(device)
        self._contrasts = [_factor(sign, magnitude) for sign in (1, -1)]

    def __call__(self, images: Tensor, variants: Tensor) -> Tensor:
        groups = self._groups.index_select(0, variants).unbind(1)
        images = images.contiguous()
        for is_drawn, change in zip(
            groups, (self._moved, self._blended, self._mapped), strict=True
        ):
            images = _where_drawn(is_drawn, change, images, variants, otherwise=images)
        return images

    def _moved(self, images: Tensor, variants: Tensor) -> Tensor:
        """Shear, translate or rotate, by taking each pixel from its source."""
        black_and_pixels = functional.pad(images.flatten(2), (1, 0))
        sources = self._sources.index_select(0, variants)[:, None].expand(-1, images.shape[1], -1)
        return black_and_pixels.gather(2, sources).view(images.shape)

    def _blended(self, images: Tensor, variants: Tensor) -> Tensor:
        """Change the colour or the sharpness, by blending with a grey or a blurred copy."""
        is_sharpness = _is_of("Sharpness", variants)
        greys = _grey(images).expand_as(images)
        copies = _where_drawn(is_sharpness, _blurred, images, otherwise=greys)
        pairs = copies.long().add_(images, alpha=256).add_(variants.view(-1, 1, 1, 1), alpha=256**2)
        return self._blends.view(-1).index_select(0, pairs.flatten()).view(images.shape)

    def _mapped(self, images: Tensor, variants: Tensor) -> Tensor:
        """Look each pixel up in a table of 256 levels, one for each channel of each image."""
        maps = self._maps.index_select(0, variants)[:, None].expand(-1, images.shape[1], -1)
        is_contrast, is_stretched, is_equalized = (
            _is_of(name, variants) for name in ("Contrast", "AutoContrast", "Equalize")
        )
        pixels = images.flatten(2)
        maps = _where_drawn(is_contrast, self._contrasted, pixels, variants, otherwise=maps)
        maps = _where_drawn(is_stretched, self._stretched, pixels, otherwise=maps)
        maps = _where_drawn(is_equalized, self._equalized, pixels, otherwise=maps)
        return maps.gather(2, pixels.long()).view(images.shape)

    def _contrasted(self, pixels: Tensor, variants: Tensor) -> Tensor:
        means = _grey(pixels).sum(2, keepdim=True) / pixels.shape[2]
        more, less = (
            torch.add(self._levels * factor, means, alpha=1 - factor) for factor in self._contrasts
        )
        is_plus = variants.view(-1, 1, 1) == _VARIANTS.index(("Contrast", 1))
        return _as_pixels(torch.where(is_plus, more, less))

    def _stretched(self, pixels: Tensor) -> Tensor:
        lowest, highest = pixels.amin(2, keepdim=True), pixels.amax(2, keepdim=True)
        spans = (highest - lowest).clamp_(min=1) * (1 / 255)
        stretched = _as_pixels((self._levels - lowest.float()) / spans)
        return torch.where(lowest == highest, self._levels, stretched)

    def _equalized(self, pixels: Tensor) -> Tensor:
        darker = self._count_darker(pixels)
        steps = darker.gather(2, pixels.amax(2, keepdim=True).long()) // 255
        equalized = _as_pixels((darker + steps // 2) // steps.clamp(min=1))
        return torch.where(steps == 0, self._levels, equalized)

    def _count_darker(self, pixels: Tensor) -> Tensor:
        """Count, for each level, the pixels of a channel that lie below it."""
        levels = self._levels.expand(*pixels.shape[:2], -1)
        if not pixels.is_cpu:  # A histogram needs atomic additions, which determinism rules out.
            return torch.searchsorted(pixels.sort().values, levels.contiguous())
        counts = torch.zeros(levels.shape, dtype=torch.long).scatter_(
            2, pixels.long(), 1, reduce="add"
        )
        return counts.cumsum(2) - counts


def _where_drawn(
    is_drawn: Tensor, change: Callable[..., Tensor], *arguments: Tensor, otherwise: Tensor
) -> Tensor:
    """Return `change(*arguments)` for the images that drew it, and `otherwise` for the rest.

    An accelerator works on all of them, since picking some would make the host wait for it.
    """
    if not is_drawn.is_cpu:
        is_drawn = is_drawn.view(-1, *[1] * (otherwise.dim() - 1))
        return torch.where(is_drawn, change(*arguments), otherwise)
    result = otherwise.clone()
    at_once = max(1, _MOST_VALUES_ON_A_CPU // arguments[0].shape[1:].numel())
    for drawn in is_drawn.nonzero().flatten().split(at_once):
        if len(drawn):
            changed = change(*(argument.index_select(0, drawn) for argument in arguments))
            result.numpy()[drawn.numpy()] = changed.numpy()  # PyTorch would copy byte by byte.
    return result


def _is_of(name: str, variants: Tensor) -> Tensor:
    return variants // 2 == OPERATIONS.index(name)


def _as_pixels(values: Tensor) -> Tensor:
    return values.clamp_(0, 255).to(torch.uint8)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.chunk(3, 1)
    return red.mul(0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114).to(torch.uint8)


def _blurred(images: Tensor) -> Tensor:
    """Average each pixel, counted five times, with its eight neighbours. The border stays."""
    wide, blurred = images.short(), images.clone()
    rows = (wide[..., :-2, :] + wide[..., 1:-1, :]).add_(wide[..., 2:, :])
    sums = (rows[..., :-2] + rows[..., 1:-1]).add_(rows[..., 2:])
    blurred[..., 1:-1, 1:-1] = (sums.add_(wide[..., 1:-1, 1:-1], alpha=4) / 13).round_()
    return blurred


def _between(weakest: float, strongest: float, magnitude: int) -> float:
    return float(torch.linspace(weakest, strongest, _MAGNITUDES)[magnitude])


def _factor(sign: int, magnitude: int) -> float:
    """The factor on the brightness, colour, contrast or sharpness."""
    return 1 + sign * _between(0, 0.9, magnitude)


def _sources(name: str, sign: int, magnitude: int, height: int, width: int) -> Tensor:
    """Where each pixel comes from, counted from 1, or 0 if from outside the image."""
    from torchvision.transforms.v2 import functional as operations  # Slow to import.

    places = torch.arange(1, height * width + 1, dtype=torch.float32).view(1, height, width)
    shear = math.degrees(math.atan(sign * _between(0, 0.3, magnitude)))
    right, down = (int(sign * _between(0, 150 / 331 * side, magnitude)) for side in (width, height))
    if name in ("ShearX", "ShearY"):
        shears = [shear, 0.0] if name == "ShearX" else [0.0, shear]
        places = operations.affine(places, 0.0, [0, 0], 1.0, shears, center=[0, 0])
    elif name in ("TranslateX", "TranslateY"):
        shifts = [right, 0] if name == "TranslateX" else [0, down]
        places = operations.affine(places, 0.0, shifts, 1.0, [0.0, 0.0])
    elif name == "Rotate":
        places = operations.rotate(places, sign * _between(0, 30, magnitude))
    return places.flatten().long()


def _blends(name: str, sign: int, magnitude: int, channels: int) -> Tensor:
    """A pixel's new level, by its own level and that of the grey or blurred copy."""
    levels, factor = torch.arange(256, dtype=torch.float32), _factor(sign, magnitude)
    own, copy = torch.meshgrid(levels, levels, indexing="ij")
    if name == "Sharpness":
        return _as_pixels(own.add(copy - own, alpha=1 - factor))
    if name == "Color" and channels == 3:
        return _as_pixels((own * factor).add_(copy, alpha=1 - factor))
    return own.to(torch.uint8)


def _new_levels(name: str, sign: int, magnitude: int) -> Tensor:
    """What becomes of each level, under the operations for which the image does not matter."""
    levels = torch.arange(256, dtype=torch.uint8)
    if name == "Brightness":
        return _as_pixels(levels * _factor(sign, magnitude))
    if name == "Posterize":
        return levels - levels.remainder(1 << round(_between(0, 4, magnitude)))
    if name == "Solarize":
        return torch.where(levels >= 255 * _between(1, 0, magnitude), 255 - levels, levels)
    return levels
