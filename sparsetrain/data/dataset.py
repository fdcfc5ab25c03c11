"""What the trainer knows of data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from sparsetrain.base.files import checksum
from sparsetrain.base.preprocessing import Preprocessing
from sparsetrain.base.seeds import seeded_generator
from sparsetrain.data.batches import inputs_and_targets
from sparsetrain.data.digests import digests
from sparsetrain.data.value_ranges import ValueRanges
from sparsetrain.errors import UsageError

Batch = Any
"""A batch can be anything, since only a task looks inside. For images it is (images, labels)."""
InputKind = Literal["images", "features", "tokens", "sentences", "other"]
ImageTransform = Callable[[Tensor], Tensor]
"""Changes one uint8 image at random, by torch's global generator."""
_MOST_NAMES_SHOWN = 10
_EXAMPLES_PER_READ = 256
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
        """Return the scale and shift, on `device`, that take uint8 pixels to normalised values."""
        if len(self.mean) != channels or len(self.std) != channels or min(self.std) <= 0:
            raise UsageError(f"data.mean and data.std need {channels} values each, std above 0.")
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return (1 / (255 * std)).to(device), (-mean / std).to(device)


class Split(ABC):
    """Examples that can be read in any order: one of the parts of a `Dataset`.

    The trainer chooses the indices of every batch, and a split only reads them. That lets a run
    resume at any step. A subclass defines `input_shape`, `fingerprint`, `subset`, `to` and
    `batches`, and either has a tensor of `labels` or defines `__len__`. For a dataset of PyTorch's,
    `from_torch` does all that.

    Examples:
        >>> from sparsetrain import data
        >>> split = data.fashion_mini().test.subset(torch.arange(100))
        >>> len(split), split.input_shape
        (100, (1, 28, 28))
        >>> [len(labels) for images, labels in split.batches(torch.arange(100).split(64))]
        [64, 36]
    """

    labels: Tensor
    #: What the model is given. `tokens` are windows of a text, and `sentences` have a label each.
    input_kind: InputKind = "images"

    def __len__(self) -> int:
        return len(self.labels)

    @property
    @abstractmethod
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one example's input, without the batch dimension."""

    def example(self) -> Any:
        """A batch of one input on the CPU, from which FLOPs are counted."""
        return torch.zeros(1, *self.input_shape)

    def evaluation_order(self) -> Tensor:
        """Return the indices of all examples, in the order in which to batch them for scoring."""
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
        """Return a checksum that changes when the examples do, and not when their files move."""

    def fingerprint_by_name(self) -> str:
        """Return the checksum for a run's identity. Streamed files count by name and label only."""
        return self.fingerprint()

    def example_digests(self) -> Tensor:
        """Return an int64 for each example, on the CPU, that follows from its input alone.

        By these a run tells whether it is scored on examples that were trained on. The default
        reads the whole split without augmentation, so a large one does well to store them.
        """
        found = [torch.empty(0, dtype=torch.long)]
        for indices, batch in self._in_order():
            inputs = inputs_and_targets(batch)[0]
            is_text = self.input_kind in ("tokens", "sentences")
            if getattr(inputs, "shape", ()) == (len(indices), *self.input_shape) and not is_text:
                found.append(digests(inputs))
            else:  # In a batch, an example may be padded to the size of the others.
                singles = self.batches(indices.split(1))
                found.append(digests(inputs_and_targets(single)[0] for single in singles))
        return torch.cat(found)

    def value_ranges(self) -> ValueRanges:
        """Return what a run needs to refuse a label that is no class, or a NaN, before training."""
        if isinstance(labels := getattr(self, "labels", None), Tensor):
            return ValueRanges.of(None, labels, len(self))
        batches = ((inputs_and_targets(batch), len(some)) for some, batch in self._in_order())
        return ValueRanges.joined([ValueRanges.of(*pair, count) for pair, count in batches])

    def example_name(self, index: int, role: str) -> str:
        """What a message calls an example, so that the user can find it."""
        return f"Example {index} of the {role} split"

    def _in_order(self) -> Iterator[tuple[Tensor, Batch]]:
        indices = torch.arange(len(self)).split(_EXAMPLES_PER_READ) if len(self) else ()
        return zip(indices, self.batches(indices), strict=True)

    @abstractmethod
    def subset(self, indices: Tensor) -> "Split":
        """Return a split of only these examples."""

    @abstractmethod
    def to(self, device: torch.device) -> "Split":
        """Return a split whose batches are on `device`."""

    @abstractmethod
    def batches(self, indices: Sequence[Tensor], seed: int | None = None) -> Iterator[Batch]:
        """A batch on the device for each tensor of `indices`.

        With a `seed` they are augmented. An example's augmentation depends on the seed and its
        index alone, so it is the same after a resume and on any number of ranks.
        """

    def plans(self, indices: Sequence[Tensor], seed: int | None = None) -> Iterator[Any]:
        """Do the host's part of `batches`. By default that is all of it, and a plan is a batch."""
        return self.batches(indices, seed)

    def assembled(self, plan: Any) -> Batch:
        """Do the device's part of `batches`, which a replayed step includes.

        It must run the same operations for all plans of one shape, and never wait for the device.
        """
        return plan


class DeviceSplit(Split):
    """A split that is held on the device, and whose batches are put together there.

    A plan is one int64 tensor with a row for each example: its index, and then its random draws.
    """

    @abstractmethod
    def _table(self, indices: Tensor, seed: int | None) -> Tensor:
        """Return the plan of these examples, on the device."""

    @abstractmethod
    def _gathered(self, plan: Tensor) -> Batch:
        """Return the batch that a plan describes."""

    @property
    def _runs_users_code(self) -> bool:
        """Whether a user's code has a part in a batch. A replayed step would skip that code."""
        return type(self).batches is not DeviceSplit.batches

    def batches(self, indices: Sequence[Tensor], seed: int | None = None) -> Iterator[Batch]:
        return map(self._gathered, self._plans(indices, seed))

    def plans(self, indices: Sequence[Tensor], seed: int | None = None) -> Iterator[Any]:
        return self.batches(indices, seed) if self._runs_users_code else self._plans(indices, seed)

    def assembled(self, plan: Any) -> Batch:
        return plan if self._runs_users_code else self._gathered(plan)

    def _plans(self, indices: Sequence[Tensor], seed: int | None) -> Iterator[Tensor]:
        if indices:  # They go to the device together, so that no step waits for a transfer.
            table = self._table(torch.cat(list(indices)).long().cpu(), seed)
            yield from table.split([len(batch) for batch in indices])


@dataclass(frozen=True)
class Dataset:
    """The splits of a dataset, with what a model and a task must know of them.

    Each function of `sparsetrain.data` returns one, and so may your own `data._target_`.

    Args:
        name: What messages call it.
        classes: The number of the model's outputs: classes, values to regress on, or the size of
            the vocabulary.
        train: The training split, or None for data that is only evaluated on.
        test: The test split.
        validation: The validation split, if there is one.
        note: What else to tell the user when a run starts, such as files that were passed over.
        class_names: The name of each class, by label.
        task: The task that a run takes unless it names one: `classification`, `regression` or
            `causal_lm`. With None, the run must name one.

    Examples:
        >>> from sparsetrain import data
        >>> fashion = data.fashion_mini()
        >>> small = data.Dataset("small", 10, fashion.train.subset(torch.arange(500)), fashion.test)
        >>> small.holding_out(0.2).description()
        ['Data: small, with 400 training, 100 validation, 2,000 test images of 1×28×28 in 10
        classes.']
    """

    name: str
    classes: int
    train: Split | None
    test: Split
    validation: Split | None = None
    note: str | None = None
    class_names: Sequence[str] | None = None
    task: str | None = "classification"

    def __post_init__(self) -> None:
        names = self.class_names
        if names is not None and (
            len(names) != self.classes or not all(isinstance(n, str) for n in names)
        ):
            raise UsageError(f"class_names must be {self.classes} strings, one for each class.")

    def fingerprint(self) -> str:
        return checksum(split.fingerprint() for split in self.splits().values())

    def fingerprint_by_name(self) -> str:
        return checksum(split.fingerprint_by_name() for split in self.splits().values())

    def description(self) -> list[str]:
        """Describe the splits and classes, in lines to print when a run starts."""
        counts = ", ".join(f"{len(split):,} {role}" for role, split in self.splits().items())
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
        """Return this dataset with `change` applied to each of its splits."""
        train, validation = (s if s is None else change(s) for s in (self.train, self.validation))
        return replace(self, train=train, validation=validation, test=change(self.test))

    def splits(self) -> dict[str, Split]:
        """The splits that there are, by role: `training`, `validation` and `test`."""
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
    """Hold out `count` examples. Return the rest, and then those.

    Which are held out depends on `purpose`, and not on any run's seed.
    """
    order = torch.randperm(len(split), generator=seeded_generator(0, purpose))
    return split.subset(order[count:].sort().values), split.subset(order[:count].sort().values)
