"""How pretrained weights expect their images."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Preprocessing:
    """For evaluation the short side is scaled to `resize`, and the middle `size` is cut out."""

    size: int
    resize: int
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    #: Whether both sides are scaled to `resize`, which distorts the image.
    squashes: bool = False
    #: The switch of this name in torchvision's Inception and GoogLeNet.
    transform_input: bool = False

    def at_size(self, size: int) -> "Preprocessing":
        """The same share of the image is cut out."""
        return replace(self, size=size, resize=round(size * self.resize / self.size))

    def __str__(self) -> str:
        mean, std = (", ".join(f"{v:.3g}" for v in values) for values in (self.mean, self.std))
        return (
            f"{self.size} px cut from {self.resize}, {self.interpolation}, mean ({mean}), "
            f"std ({std})"
        )
