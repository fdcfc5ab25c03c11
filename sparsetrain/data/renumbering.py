"""Numbering a dataset's classes as a trained classifier numbers them."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparsetrain.base.files import checksum
from sparsetrain.base.preprocessing import Preprocessing
from sparsetrain.data.batches import inputs_and_targets, with_targets
from sparsetrain.data.dataset import Batch, Dataset, ImageTransform, Split
from sparsetrain.data.value_ranges import ValueRanges
from sparsetrain.errors import UsageError, suggest


def composed(name: str) -> str:
    """Spell a name in one way: macOS writes an accent as a character of its own, and Linux not."""
    return unicodedata.normalize("NFC", name)


def renumbered(data: Dataset, class_names: Sequence[str]) -> Dataset:
    """Return `data` with these classes in this order. Each of its own must be among them."""
    names = [composed(name) for name in class_names]
    own = [composed(name) for name in data.class_names or ()]
    if own == names:
        return data
    if not own:
        raise UsageError(f"{data.name} does not name its classes, so they cannot be matched.")
    for name in own:
        if names.count(name) != 1:
            fault = "has twice" if name in names else "lacks"
            raise UsageError(
                f"{data.name} has the class {name!r}, which the classifier {fault}. "
                f"{'' if name in names else suggest(name, names)}".strip()
            )
    table = torch.tensor([names.index(name) for name in own])
    data = data.each_split(lambda split: RenumberedSplit(split, table))
    return replace(data, classes=len(names), class_names=list(class_names))


@dataclass(frozen=True, eq=False)
class RenumberedSplit(Split):
    """Another split, in whose batches each label is replaced by its entry in `table`."""

    split: Split
    table: Tensor

    def __post_init__(self) -> None:
        object.__setattr__(self, "input_kind", self.split.input_kind)
        if isinstance(labels := getattr(self.split, "labels", None), Tensor):
            object.__setattr__(self, "labels", self._looked_up(labels))

    def __len__(self) -> int:
        return len(self.split)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.split.input_shape

    def example(self) -> Any:
        return self.split.example()

    def evaluation_order(self) -> Tensor:
        return self.split.evaluation_order()

    def preprocessed(self, preprocessing: Preprocessing) -> Split:
        changed = self.split.preprocessed(preprocessing)
        return self if changed is self.split else replace(self, split=changed)

    def transformed(self, transform: ImageTransform) -> Split:
        return replace(self, split=self.split.transformed(transform))

    def fingerprint(self) -> str:
        return checksum([self.split.fingerprint(), self.table.cpu()])

    def fingerprint_by_name(self) -> str:
        return checksum([self.split.fingerprint_by_name(), self.table.cpu()])

    def example_digests(self) -> Tensor:
        return self.split.example_digests()

    def value_ranges(self) -> ValueRanges:
        ranges = self.split.value_ranges()
        labels = self._looked_up(ranges.highest_target).double()
        return replace(ranges, lowest_target=labels, highest_target=labels)

    def example_name(self, index: int, role: str) -> str:
        return self.split.example_name(index, role)

    def subset(self, indices: Tensor) -> Split:
        return replace(self, split=self.split.subset(indices))

    def to(self, device: torch.device) -> Split:
        return RenumberedSplit(self.split.to(device), self.table.to(device))

    def batches(self, indices: Sequence[Tensor], seed: int | None = None) -> Iterator[Batch]:
        return map(self._renumbered, self.split.batches(indices, seed))

    def plans(self, indices: Sequence[Tensor], seed: int | None = None) -> Iterator[Any]:
        return self.split.plans(indices, seed)

    def assembled(self, plan: Any) -> Batch:
        return self._renumbered(self.split.assembled(plan))

    def _renumbered(self, batch: Batch) -> Batch:
        return with_targets(batch, self._looked_up(inputs_and_targets(batch)[1]))

    def _looked_up(self, labels: Tensor) -> Tensor:
        return self.table.to(labels.device)[labels.long()]
