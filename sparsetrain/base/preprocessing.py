"""How pretrained weights expect their images."""

from dataclasses import dataclass, replace
from typing import Literal

#: Where an odd margin leaves the middle between two pixels, torchvision rounds and transformers
#: floors. `first` cuts the same share out of the image before it is scaled, as for Perceiver.
Crop = Literal["rounded", "floored", "first"]


@dataclass(frozen=True)
class Preprocessing:
    """The size and the normalisation of the images that some weights were trained on.

    For evaluation, an image's short side is scaled to `resize` pixels, and a square of `size`
    pixels is cut from its middle.
    """

    size: int
    resize: int
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    #: Whether both sides are scaled to `resize`, which distorts the image.
    squashes: bool = False
    #: The switch of this name in torchvision's Inception and GoogLeNet.
    transform_input: bool = False
    crop: Crop = "rounded"
    #: Whether the channels are blue, green and red. The mean and std are then in that order too.
    bgr: bool = False

    def at_size(self, size: int) -> "Preprocessing":
        """Return this preprocessing for another size, cutting out the same share of the image."""
        return replace(self, size=size, resize=round(size * self.resize / self.size))

    def __str__(self) -> str:
        mean, std = (", ".join(f"{v:.3g}" for v in values) for values in (self.mean, self.std))
        cut = "" if self.resize == self.size else f" cut from {self.resize}"
        order = ", BGR" if self.bgr else ""
        return f"{self.size} px{cut}, {self.interpolation}{order}, mean ({mean}), std ({std})"
