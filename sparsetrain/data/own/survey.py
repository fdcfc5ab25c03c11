"""One pass over a user's dataset, which notes what each example's input and target are."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
_Row = tuple[int, int, float, float, bool]
"""One example's values for the fields of a `Survey`."""
_EXAMPLES_PER_TASK, _EXAMPLES_READ_AGAIN, _WORTH_A_MESSAGE = 256, 16, 100_000
logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Survey:
    """Each field has a value for each example."""

    input_digests: Tensor
    other_digests: Tensor
    """Of what else may change in it: its target, and what a transform makes of its input."""
    ranges: ValueRanges

    @classmethod
    def joined(cls, parts: Sequence["Survey"]) -> "Survey":
        return cls(
            torch.cat([part.input_digests for part in parts]),
            torch.cat([part.other_digests for part in parts]),
            ValueRanges.joined([part.ranges for part in parts]),
        )

    def __getitem__(self, indices: Tensor) -> "Survey":
        return Survey(*(column[indices] for column in vars(self).values()))

    def with_labels(self, labels: Tensor) -> "Survey":
        ranges = replace(self.ranges, lowest_target=labels.double(), highest_target=labels.double())
        return replace(self, other_digests=self.other_digests ^ labels, ranges=ranges)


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


def parts_of(source: Any, positions: Tensor | None = None) -> list[Part]:
    """The parts of a whole dataset, or of its examples at `positions`."""
    positions = torch.arange(len(source)) if positions is None else positions
    return list(_parts(source, positions, torch.arange(len(positions))))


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
            chunks = positions.split(_EXAMPLES_PER_TASK)
            return Survey.joined([_of_tensors(inputs[0][some], targets[some]) for some in chunks])
    if (of_files := _of_files(part, collate)) is not None:
        return of_files
    if len(positions) >= _WORTH_A_MESSAGE:
        logger.info("Reading the %s %s examples, to check them.", f"{len(positions):,}", role)
    reader, tasks = _Reader(source, collate), positions.split(_EXAMPLES_PER_TASK)
    try:
        reader(positions[:1].tolist())
    except UsageError:  # The dataset may do more with its transform than call it.
        reader = replace(reader, watches_transform=False)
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
    if not _reads_as(source, DatasetFolder) or not Path(paths[0]).is_file():
        return None
    with seeded(0):
        targets = list(map(source.target_transform or (lambda label: label), labels))
    found = _of_rows([_row(None, target) for target in targets])
    some = torch.linspace(0, len(paths) - 1, _EXAMPLES_READ_AGAIN).long().unique()
    as_read = _Reader(source, collate, watches_transform=False)(part.positions[some].tolist())
    if not torch.equal(as_read.ranges.highest_target, found.ranges.highest_target[some]):
        return None  # A collate function changes the targets.
    return replace(found, input_digests=file_digests(list(map(str, paths)), Path(source.root)))


@dataclass(frozen=True, eq=False)
class _Reader:
    """Reads every example under one seed, so that a random transform ignores its position."""

    source: Any
    collate: Collate | None
    seed: int = 0
    watches_transform: bool = True

    def __call__(self, positions: list[int]) -> Survey:
        rows = []
        watched = self.source if self.watches_transform else None
        with seeded(self.seed), _watching_transform(watched) as originals:
            for position in positions:
                seed_every_library(self.seed)
                originals.clear()
                example = example_at(self.source, position)
                # Only the user's collate function knows which part of its examples is the target.
                whole = collated(self.collate, [example]) if self.collate else example
                rows.append(_row(*inputs_and_targets(whole), originals))
        return _of_rows(rows)


def _row(inputs: Any, target: Any, originals: Sequence[bytes] = ()) -> _Row:
    given, wanted = list(contents(inputs)), list(contents(target))
    is_finite = all(np.isfinite(part).all() for part in _numbers_in(given))
    values = np.concatenate(_numbers_in(wanted) or [np.empty(0)]).real
    lowest, highest = (values.min(), values.max()) if values.size else (math.inf, -math.inf)
    own: Sequence[Content] = given
    if len(given) == 1 and originals:
        own, wanted = originals, given + wanted
    elif len(given) == len(given[0] if given else ()) == 1 and sum(map(len, wanted)) > 1:
        own = given + wanted  # A user's task may take (label, image), and a label is no example.
    return digest_of(own), digest_of(wanted), float(lowest), float(highest), is_finite


def _of_rows(rows: Sequence[_Row]) -> Survey:
    kinds = (torch.long, torch.long, torch.float64, torch.float64, torch.bool)
    input_digests, other_digests, *ranges = (
        torch.tensor(column, dtype=kind)
        for column, kind in zip(zip(*rows, strict=True), kinds, strict=True)
    )
    return Survey(input_digests, other_digests, ValueRanges(*ranges))


def _numbers_in(parts: list[Content]) -> list[Array]:
    return [part for part in parts if not isinstance(part, bytes)]


@contextmanager
def _watching_transform(source: Any) -> Iterator[list[bytes]]:
    """Yield a list that collects the images which a dataset hands to its `transform`.

    By those, an image is recognised under the transforms for training and those for testing.
    """
    attributes = getattr(source, "__dict__", {})
    name = next((key for key in ("transform", "transforms") if callable(attributes.get(key))), None)
    if name is None:
        yield []
        return
    attributes[name] = watcher = _Watcher(attributes[name])
    try:
        yield watcher.originals
    finally:
        attributes[name] = watcher.watched


class _Watcher:
    def __init__(self, watched: Any) -> None:
        self.watched = watched
        self.originals: list[bytes] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.watched, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        image = args[0] if args else kwargs.get("image")
        if isinstance(image, Image.Image) or getattr(image, "ndim", 0) >= 2:
            self.originals.extend(map(bytes, contents(image)))  # A transform may work in place.
        return self.watched(*args, **kwargs)


def _is_drawn_when_read(reader: _Reader, positions: Tensor, input_digests: Tensor) -> bool:
    """Whether the examples have no fixed content by which they could be recognised.

    Such examples come from a generator of their own, so that they differ at each reading. Or they
    come from the global ones, so that under one seed most are the same, and under another differ.
    """
    are_mostly_same = 2 * len(input_digests.unique()) <= len(input_digests)
    again = replace(reader, seed=int(are_mostly_same))(positions[:_EXAMPLES_READ_AGAIN].tolist())
    return not torch.equal(again.input_digests, input_digests[:_EXAMPLES_READ_AGAIN])
