"""What the trainer knows of data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from sparsetrain.errors import UsageError
from sparsetrain.files import checksum
from sparsetrain.preprocessing import Preprocessing
from sparsetrain.seeds import seeded_generator

Batch = Any
"""Only a task looks inside one. That of an image dataset is a pair of images and labels."""
InputKind = Literal["images", "features", "tokens", "sentences", "other"]
ImageTransform = Callable[[Tensor], Tensor]
"""Changes one uint8 image at random, by torch's global generator."""
_MOST_NAMES_SHOWN = 10
_EXAMPLES = {
    "images": "images of {}",
    "features": "examples of {} values",
    "tokens": "windows of {} tokens",
    "sentences": "texts of about {} tokens",
    "other": "examples",
}


@dataclass(frozen=True)
class Normalisation:
    """Per-channel statistics of pixels in [0, 1]."""

    mean: Sequence[float]
    std: Sequence[float]

    def on(self, channels: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The scale and shift that take uint8 pixels to normalised values."""
        if len(self.mean) != channels or len(self.std) != channels or min(self.std) <= 0:
            raise UsageError(f"data.mean and data.std need {channels} values each, std above 0.")
        mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (self.mean, self.std))
        return (1 / (255 * std)).to(device), (-mean / std).to(device)


class Split(ABC):
    """Examples that can be read in any order. A subclass without `labels` defines `__len__`."""

    labels: Tensor
    #: What the model is given. `tokens` are windows of a text, and `sentences` have a label each.
    input_kind: InputKind = "images"

    def __len__(self) -> int:
        return len(self.labels)

    @property
    @abstractmethod
    def input_shape(self) -> tuple[int, ...]: ...

    def example(self) -> Any:
        """A batch of one input on the CPU, from which FLOPs are counted."""
        return torch.zeros(1, *self.input_shape)

    def evaluation_order(self) -> Tensor:
        return torch.arange(len(self))

    def preprocessed(self, preprocessing: Preprocessing) -> "Split":
        """This split as pretrained weights expect it, or itself if that is not ours to change."""
        return self

    def transformed(self, transform: ImageTransform) -> "Split":
        """This split with more augmentation, which follows its own."""
        raise UsageError(
            "train.rand_augment and train.random_erasing are for sparsetrain's image datasets. "
            "Your own dataset can apply torchvision's transforms itself."
        )

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes when the examples do, and not when they are only moved."""

    def fingerprint_by_name(self) -> str:
        """What a run's identity holds. For streamed files, that is their names and labels alone."""
        return self.fingerprint()

    @abstractmethod
    def subset(self, indices: Tensor) -> "Split": ...

    @abstractmethod
    def to(self, device: torch.device) -> "Split": ...

    @abstractmethod
    def batches(self, indices: Sequence[Tensor], seed: int | None = None) -> Iterator[Batch]:
        """A batch on the device for each tensor of `indices`.

        With a `seed` they are augmented. An example's augmentation depends on the seed and its
        index alone, so it is the same after a resume and on any number of ranks.
        """


@dataclass(frozen=True)
class Dataset:
    name: str
    classes: int
    train: Split | None
    test: Split
    validation: Split | None = None
    note: str | None = None
    """What else the user should know when a run starts, such as files that were passed over."""
    class_names: Sequence[str] | None = None
    """By label."""
    task: str | None = "classification"
    """The task that a run takes unless it names one. `classes` counts that task's outputs."""

    def __post_init__(self) -> None:
        names = self.class_names
        if names is not None and (
            len(names) != self.classes or not all(isinstance(n, str) for n in names)
        ):
            raise UsageError(f"class_names must be {self.classes} strings, one for each class.")

    def fingerprint(self) -> str:
        return checksum(split.fingerprint() for split in self._splits().values())

    def fingerprint_by_name(self) -> str:
        return checksum(split.fingerprint_by_name() for split in self._splits().values())

    def description(self) -> list[str]:
        """Lines that say what was found."""
        counts = ", ".join(f"{len(split):,} {role}" for role, split in self._splits().items())
        shape, names = "×".join(map(str, self.test.input_shape)), list(self.class_names or ())
        if len(names) > _MOST_NAMES_SHOWN:
            names[_MOST_NAMES_SHOWN - 1 : -1] = ["…"]
        listed = f" ({', '.join(names)})" if names else ""
        examples = _EXAMPLES[self.test.input_kind].format(shape)
        outputs = {
            "classification": f" in {self.classes:,} classes{listed}",
            "regression": f", each with {self.classes:,} to predict",
            "causal_lm": f", from a vocabulary of {self.classes:,}",
        }
        found = f"Data: {self.name}, with {counts} {examples}{outputs.get(self.task or '', '')}."
        return [found, *(self.note or "").splitlines()]

    def each_split(self, change: Callable[[Split], Split]) -> "Dataset":
        train, validation = (s if s is None else change(s) for s in (self.train, self.validation))
        return replace(self, train=train, validation=validation, test=change(self.test))

    def _splits(self) -> dict[str, Split]:
        splits = {"training": self.train, "validation": self.validation, "test": self.test}
        return {role: split for role, split in splits.items() if split is not None}

    def to(self, device: torch.device) -> "Dataset":
        return self.each_split(lambda split: split.to(device))

    def holding_out(self, amount: float) -> "Dataset":
        """Move a count or a fraction of the training examples to the validation split.

        They are the same for every seed, so that runs can be compared.
        """
        if not amount:
            return self
        if self.validation is not None:
            raise UsageError(f"{self.name} has a validation split already. Set data.validation=0.")
        size = 0 if self.train is None else len(self.train)
        count = round(amount * size) if amount < 1 else amount
        if self.train is None or not 0 < count < size or count != int(count):
            raise UsageError(
                f"data.validation={amount} must be a count or a fraction of the {size:,} training "
                "examples that leaves some on both sides."
            )
        kept, held = divided(self.train, int(count), "validation")
        return replace(self, train=kept, validation=held)


def divided(split: Split, count: int, purpose: str) -> tuple[Split, Split]:
    """The rest of a split, and `count` of its examples, which depend on no run's seed."""
    order = torch.randperm(len(split), generator=seeded_generator(0, purpose))
    return split.subset(order[count:].sort().values), split.subset(order[:count].sort().values)
