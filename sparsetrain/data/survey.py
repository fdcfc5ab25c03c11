"""One pass over a user's dataset, which notes what each example's input and target are."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data as torch_data

from sparsetrain.base.seeds import seed_every_library, seeded
from sparsetrain.data.batches import inputs_and_targets
from sparsetrain.data.digests import digest, digests, row_digests
from sparsetrain.data.images.file_digests import file_digests
from sparsetrain.data.loading import loaded_batches
from sparsetrain.errors import UsageError, described

_EXAMPLES_PER_TASK = 256


@dataclass(frozen=True, eq=False)
class Survey:
    """Each field has a value for each example."""

    inputs: Tensor
    """The digest of its input."""
    targets: Tensor
    """The digest of its target."""

    def __getitem__(self, indices: Tensor) -> "Survey":
        return Survey(*(getattr(self, field.name)[indices] for field in fields(self)))

    @classmethod
    def joined(cls, parts: list["Survey"]) -> "Survey":
        return cls(*(torch.cat([getattr(p, field.name) for p in parts]) for field in fields(cls)))


def survey(source: Any, workers: int, role: str) -> Survey:
    """Read every example of a dataset. `role` says which of the user's sets it is."""
    parts = list(parts_of(source, torch.arange(len(source))))
    found = Survey.joined([_survey(part.source, part.positions, workers, role) for part in parts])
    return found[torch.cat([part.places for part in parts]).argsort()]


@dataclass(frozen=True, eq=False)
class Part:
    """Some examples of one of the datasets inside `Subset`s and `ConcatDataset`s."""

    source: Any
    positions: Tensor
    """Their indices in that dataset."""
    places: Tensor
    """Their indices in the whole."""


def parts_of(source: Any, positions: Tensor, places: Tensor | None = None) -> Iterator[Part]:
    places = positions if places is None else places
    if reads_as(source, torch_data.Subset):
        inner = torch.as_tensor(np.array(source.indices), dtype=torch.long)[positions]
        yield from parts_of(source.dataset, inner + len(source.dataset) * (inner < 0), places)
    elif reads_as(source, torch_data.ConcatDataset):
        for inner, end in zip(source.datasets, source.cumulative_sizes, strict=True):
            start = end - len(inner)
            if (inside := (start <= positions) & (positions < end)).any():
                yield from parts_of(inner, positions[inside] - start, places[inside])
    else:
        yield Part(source, positions, places)


def reads_as(source: Any, kind: Any) -> bool:
    """Whether a dataset is of this class, or of a subclass that returns the same examples."""
    return type(source).__getitem__ is kind.__getitem__


def example_at(source: Any, position: int) -> Any:
    try:
        return source[position]
    except Exception as error:  # It is the user's code.
        raise UsageError(f"Example {position} cannot be read: {described(error)}") from None


def _survey(source: Any, positions: Tensor, workers: int, role: str) -> Survey:
    from torchvision.datasets import DatasetFolder  # Slow to import.

    if (last := int(positions.max())) >= len(source):
        example_at(source, last)
    if reads_as(source, torch_data.TensorDataset) and len(source.tensors) == 2:
        return Survey(*(row_digests(tensor[positions]) for tensor in source.tensors))
    if reads_as(source, DatasetFolder) and hasattr(source, "samples"):
        paths, targets = zip(*(source.samples[index] for index in positions.tolist()), strict=True)
        with seeded(0):
            targets = tuple(map(source.target_transform or (lambda label: label), targets))
        return Survey(file_digests(list(map(str, paths)), Path(source.root)), digests(targets))
    source = _without_transforms(source, int(positions[0]))
    tasks = positions.split(_EXAMPLES_PER_TASK)
    read = loaded_batches(partial(_read, source, 0), tasks, workers, torch.device("cpu"))
    found = Survey.joined(list(read))
    if _is_generated(source, positions, found.inputs):
        return Survey(digests(f"{role} {index}" for index in positions.tolist()), found.targets)
    return found


def _read(source: Any, seed: int, positions: list[int]) -> Survey:
    """All are read under one seed, so that a random transform does not depend on the position."""
    rows = []
    with seeded(seed):
        for position in positions:
            seed_every_library(seed)
            inputs, target = inputs_and_targets(example_at(source, position))
            rows.append((digest(inputs), digest(target)))
    return Survey(*(torch.tensor(column) for column in zip(*rows, strict=True)))


def _without_transforms(source: Any, position: int) -> Any:
    """A copy of a dataset that returns its images as they are stored, or else the dataset itself.

    An image is then recognised under the transforms for training and under those for testing.
    """
    if getattr(source, "transform", None) is None:
        return source
    try:
        plain = copy.copy(source)
        plain.transform = None
        with seeded(0):
            inputs = inputs_and_targets(plain[position])[0]
    except Exception:  # It is the user's code, and need not work without its transform.
        return source
    is_image = isinstance(inputs, Image.Image) or getattr(inputs, "ndim", 0) >= 2
    return plain if is_image else source


def _is_generated(source: Any, positions: Tensor, inputs: Tensor) -> bool:
    """Whether the examples are drawn as they are read, so that under one seed most are the same.

    Those have no content to be recognised by, and none of them is ever seen twice.
    """
    if 2 * len(inputs.unique()) > len(inputs):
        return False
    return not torch.equal(_read(source, 1, positions[:16].tolist()).inputs, inputs[:16])
