"""One pass over a user's dataset, which notes what each example's input and target are."""

import copy
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data as torch_data

from sparsetrain.base.seeds import seed_every_library, seeded
from sparsetrain.data.batches import inputs_and_targets
from sparsetrain.data.dataset import Batch
from sparsetrain.data.digests import Array, Content, contents, digest_of, digests, row_digests
from sparsetrain.data.images.file_digests import file_digests
from sparsetrain.data.loading import loaded_batches
from sparsetrain.data.value_ranges import ValueRanges
from sparsetrain.errors import UsageError, described

Collate = Callable[[list[Any]], Batch]
_EXAMPLES_PER_TASK, _EXAMPLES_READ_AGAIN, _WORTH_A_MESSAGE = 256, 16, 100_000
logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Survey:
    """Each field has a value for each example."""

    input_digests: Tensor
    target_digests: Tensor
    ranges: ValueRanges

    @classmethod
    def joined(cls, parts: Sequence["Survey"]) -> "Survey":
        return cls(
            torch.cat([part.input_digests for part in parts]),
            torch.cat([part.target_digests for part in parts]),
            ValueRanges.joined([part.ranges for part in parts]),
        )

    def __getitem__(self, indices: Tensor) -> "Survey":
        return Survey(*(column[indices] for column in vars(self).values()))

    def with_labels(self, labels: Tensor) -> "Survey":
        ranges = replace(self.ranges, lowest_target=labels.double(), highest_target=labels.double())
        return Survey(self.input_digests, row_digests(labels), ranges)


@dataclass(frozen=True, eq=False)
class Part:
    """Some examples of one of the datasets inside `Subset`s and `ConcatDataset`s."""

    source: Any
    positions: Tensor
    """Their indices in that dataset."""
    places: Tensor
    """Their indices in the whole."""


def survey(source: Any, role: str, collate: Collate | None, workers: int) -> Survey:
    """Read every example of a dataset. `role` says which of the user's sets it is."""
    parts = parts_of(source)
    found = Survey.joined([_survey(part, role, collate, workers) for part in parts])
    return found[torch.cat([part.places for part in parts]).argsort()]


def parts_of(source: Any) -> list[Part]:
    everything = torch.arange(len(source))
    return list(_parts(source, everything, everything))


def example_at(source: Any, position: int) -> Any:
    try:
        return source[position]
    except Exception as error:  # It is the user's code.
        raise UsageError(f"Example {position} cannot be read: {described(error)}") from None


def collated(collate: Collate, examples: list[Any]) -> Batch:
    try:
        return collate(examples)
    except Exception as error:  # It may be the user's code.
        raise UsageError(
            f"The examples cannot be joined into a batch: {described(error)}. If their "
            "sizes differ, return sparsetrain.data.from_torch(train, test, collate=…)."
        ) from None


def listed_files(source: Any) -> Sequence[tuple[Any, Any]] | None:
    """The path and label of each example, if this is an `ImageFolder` or one of its kin."""
    if not hasattr(source, "samples"):
        return None
    from torchvision.datasets import DatasetFolder  # Slow to import.

    is_folder = isinstance(source, DatasetFolder) and len(source.samples) == len(source)
    return source.samples if is_folder else None


def _parts(source: Any, positions: Tensor, places: Tensor) -> Iterator[Part]:
    if (last := int(positions.max())) >= len(source):
        example_at(source, last)  # It raises the dataset's own error.
    if _reads_as(source, torch_data.Subset):
        inner = torch.from_numpy(np.asarray(source.indices).astype(np.int64))[positions]
        yield from _parts(source.dataset, inner + len(source.dataset) * (inner < 0), places)
    elif _reads_as(source, torch_data.ConcatDataset):
        for dataset, end in zip(source.datasets, source.cumulative_sizes, strict=True):
            start = end - len(dataset)
            if (inside := (start <= positions) & (positions < end)).any():
                yield from _parts(dataset, positions[inside] - start, places[inside])
    else:
        yield Part(source, positions, places)


def _reads_as(source: Any, kind: Any) -> bool:
    """Whether a dataset is of this class, or of a subclass that returns the same examples."""
    return type(source).__getitem__ is kind.__getitem__


def _survey(part: Part, role: str, collate: Collate | None, workers: int) -> Survey:
    source, positions = part.source, part.positions
    if collate is None and _reads_as(source, torch_data.TensorDataset):
        *inputs, targets = source.tensors
        if len(inputs) == 1 and inputs[0].dim() > 1 and inputs[0].layout == torch.strided:
            chunks = positions.split(64 * _EXAMPLES_PER_TASK)
            return Survey.joined([_of_tensors(inputs[0][some], targets[some]) for some in chunks])
    if (of_files := _of_files(part, collate)) is not None:
        return of_files
    if len(positions) >= _WORTH_A_MESSAGE:
        logger.info("Reading the %s %s examples, to check them.", f"{len(positions):,}", role)
    if collate is None:
        source = _without_transform(source, int(positions[0]))
    reader, tasks = _Reader(source, collate), positions.split(_EXAMPLES_PER_TASK)
    found = Survey.joined(list(loaded_batches(reader, tasks, workers, torch.device("cpu"))))
    if _is_drawn_when_read(reader, positions, found.input_digests):
        return replace(found, input_digests=digests(f"{role} {n}" for n in positions.tolist()))
    return found


def _of_tensors(inputs: Tensor, targets: Tensor) -> Survey:
    ranges = ValueRanges.of(inputs, targets, len(inputs))
    return Survey(row_digests(inputs), row_digests(targets), ranges)


def _of_files(part: Part, collate: Collate | None) -> Survey | None:
    """Survey an `ImageFolder` by its list of files, without decoding them."""
    source = part.source
    if (samples := listed_files(source)) is None:
        return None
    from torchvision.datasets import DatasetFolder

    paths, labels = zip(*(samples[index] for index in part.positions.tolist()), strict=True)
    if not _reads_as(source, DatasetFolder) or not all(map(os.path.isfile, paths)):
        return None
    with seeded(0):
        targets = list(map(source.target_transform or (lambda label: label), labels))
    found = _of_pairs([(None, target) for target in targets])
    some = torch.linspace(0, len(paths) - 1, _EXAMPLES_READ_AGAIN).long().unique()
    as_read = _Reader(source, collate)(part.positions[some].tolist())
    if not torch.equal(as_read.target_digests, found.target_digests[some]):
        return None
    return replace(found, input_digests=file_digests(list(map(str, paths)), Path(source.root)))


@dataclass(frozen=True, eq=False)
class _Reader:
    """Reads every example under one seed, so that a random transform ignores its position."""

    source: Any
    collate: Collate | None
    seed: int = 0

    def __call__(self, positions: list[int]) -> Survey:
        with seeded(self.seed):
            return _of_pairs(map(self._pair, positions))

    def _pair(self, position: int) -> tuple[Any, Any]:
        seed_every_library(self.seed)
        example = example_at(self.source, position)
        # Only the user's collate function knows which part of such an example is its target.
        return inputs_and_targets(collated(self.collate, [example]) if self.collate else example)


def _of_pairs(pairs: Iterable[tuple[Any, Any]]) -> Survey:
    rows = []
    for pair in pairs:
        inputs, target = (list(contents(value)) for value in pair)
        given, wanted = _numbers_in(inputs), _numbers_in(target)
        # A task of the user's may take (label, image), and one label tells no examples apart.
        is_reversed = [array.size for array in given] == [1] and sum(map(len, target)) > 1
        is_finite = all(np.isfinite(array).all() for array in given if array.dtype.kind == "f")
        values = np.concatenate(wanted).real if wanted else np.array([])
        ends = (values.min(), values.max()) if values.size else (math.inf, -math.inf)
        own = inputs + target if is_reversed and len(inputs) == 1 else inputs
        rows.append((digest_of(own), digest_of(target), *map(float, ends), is_finite))
    kinds = (torch.long, torch.long, torch.float64, torch.float64, torch.bool)
    first, second, *ranges = (
        torch.tensor(column, dtype=kind)
        for column, kind in zip(zip(*rows, strict=True), kinds, strict=True)
    )
    return Survey(first, second, ValueRanges(*ranges))


def _numbers_in(parts: list[Content]) -> list[Array]:
    return [part for part in parts if not isinstance(part, bytes)]


def _without_transform(source: Any, position: int) -> Any:
    """A copy of a dataset that returns its images as they are stored, or else the dataset itself.

    An image is then recognised under the transforms for training and under those for testing.
    """
    if getattr(source, "transform", None) is None:
        return source
    try:
        plain = copy.copy(source)
        vars(plain)["transform"] = None  # A setter might change what the copy shares with it.
        with seeded(0):
            inputs = inputs_and_targets(plain[position])[0]
    except Exception:  # It is the user's code, and need not work without its transform.
        return source
    is_image = isinstance(inputs, Image.Image) or getattr(inputs, "ndim", 0) >= 2
    return plain if is_image else source


def _is_drawn_when_read(reader: _Reader, positions: Tensor, input_digests: Tensor) -> bool:
    """Whether the examples have no fixed content by which they could be recognised.

    Such examples come from a generator of their own, so that they differ at each reading. Or they
    come from the global ones, so that under one seed most are the same, and under another differ.
    """
    are_mostly_same = 2 * len(input_digests.unique()) <= len(input_digests)
    again = replace(reader, seed=int(are_mostly_same))(positions[:_EXAMPLES_READ_AGAIN].tolist())
    return not torch.equal(again.input_digests, input_digests[:_EXAMPLES_READ_AGAIN])
