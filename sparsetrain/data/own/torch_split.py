"""A user's PyTorch dataset as a split."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data as torch_data

from sparsetrain.base.files import checksum
from sparsetrain.base.seeds import derive_seed, seed_every_library, seeded
from sparsetrain.base.torch_internals.tensors import leaves_of, map_leaves
from sparsetrain.data.batches import inputs_and_targets, with_targets
from sparsetrain.data.dataset import Batch, InputKind, Split
from sparsetrain.data.digests import is_list_of_numbers
from sparsetrain.data.loading import loaded_batches
from sparsetrain.data.own.survey import Collate, Survey, collated, example_at, survey
from sparsetrain.data.value_ranges import ValueRanges, first_true
from sparsetrain.errors import UsageError

_CPU = torch.device("cpu")
#: The checksum in a run's identity reads every example, or an even sample within these limits.
_MOST_EXAMPLES_READ, _MOST_BYTES_READ = 50_000, 64_000_000
_LONGEST_STREAM = 2_000_000


class ReadStream(list[Any]):
    """The examples of an `IterableDataset`, which is kept since it may name their classes."""

    def __init__(self, stream: Any) -> None:
        super().__init__(islice(iter(stream), _LONGEST_STREAM + 1))
        self.stream = stream

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process needs only the examples, and the stream may hold an open file."""
        return list, (list(self),)


@dataclass(frozen=True, eq=False)
class TorchSplit(Split):
    """The examples of a user's dataset that lie at `positions`.

    Each example is read under a seed of its own, so that random transforms can be repeated.
    """

    source: Any
    role: str
    """Which of the user's sets `source` is. Part of the training set may be held out."""
    positions: Tensor
    collate: Collate | None
    workers: int
    survey: Survey
    """Of all of `source`."""
    new_labels: Tensor | None = None
    """A label for each example of `source`, if its own number the classes in another way."""
    device: torch.device = _CPU

    @classmethod
    def of(cls, source: Any, role: str, collate: Collate | None, workers: int) -> "TorchSplit":
        if not can_be_read(source):
            advice = " Return its .dataset." if isinstance(source, torch_data.DataLoader) else ""
            raise UsageError(f"A {type(source).__name__} is no dataset.{advice}")
        if isinstance(source, torch_data.IterableDataset):  # Shuffling and resuming need an index.
            with seeded(0):
                source = ReadStream(source)
            if len(source) > _LONGEST_STREAM:
                raise UsageError(
                    f"An IterableDataset is read into memory, and this one goes on past the limit "
                    f"of {_LONGEST_STREAM:,} examples. Give it __len__ and __getitem__ instead."
                )
        if not len(source):
            raise UsageError(f"This {type(source).__name__} has no examples.")
        found = survey(source, role, collate, workers)
        split = cls(source, role, torch.arange(len(source)), collate, workers, found)
        index = first_true(~found.ranges.has_target)
        if collate is None and index is not None and found.ranges.has_target.any():
            raise UsageError(
                f"{split.example_name(index)} has no number as its target, unlike the others. "
                "Give it one, or leave it out."
            )
        split.read(None, split.sample(32))  # Fail now if the examples cannot be joined.
        return split

    def __len__(self) -> int:
        return len(self.positions)

    @cached_property
    def first(self) -> Batch:
        return self.read(None, [0])

    @property
    def usual_task(self) -> str | None:
        inputs, targets = inputs_and_targets(self.first)
        tokens = tokens_in(inputs)
        if not isinstance(targets, Tensor) or targets.is_complex():
            return "causal_lm" if tokens is not None and targets is None else None
        if targets.is_floating_point():
            return "regression"
        if targets.dim() == 1:
            has_fractions = (self.value_ranges().highest_target % 1 > 0).any()
            return "regression" if has_fractions else "classification"
        return "causal_lm" if tokens is not None and tokens.shape == targets.shape else None

    @property
    def values_per_target(self) -> int:
        targets = inputs_and_targets(self.first)[1]
        return targets[0].numel() if isinstance(targets, Tensor) else 0

    @property
    def input_kind(self) -> InputKind:  # type: ignore[override]
        inputs = self.example()
        if tokens_in(inputs) is not None:
            return "tokens" if self.usual_task == "causal_lm" else "sentences"
        if not (isinstance(inputs, Tensor) and inputs.is_floating_point()):
            return "other"
        return "images" if inputs.dim() == 4 else "features"

    @property
    def input_shape(self) -> tuple[int, ...]:
        tensors = [leaf for leaf in leaves_of(self.example()) if isinstance(leaf, Tensor)]
        return (tuple(tensors[0].shape[1:]) or (1,)) if tensors else ()

    def example(self) -> Any:
        return inputs_and_targets(self.first)[0]

    def fingerprint(self) -> str:
        """The sample shows the transforms, and the survey a change to any example."""
        is_plain = all(isinstance(leaf, Tensor | str | int) for leaf in leaves_of(self.first))
        if is_plain and len(self._identifying_sample()) == len(self):
            return self._sample_checksum
        found = self.survey[self.positions]
        return checksum([self._sample_checksum, found.input_digests, found.other_digests])

    def fingerprint_by_name(self) -> str:
        return self._sample_checksum

    def example_digests(self) -> Tensor:
        return self.survey.input_digests[self.positions]

    def value_ranges(self) -> ValueRanges:
        return self.survey.ranges[self.positions]

    def example_name(self, index: int, role: str = "") -> str:
        return f"Example {int(self.positions[index])} of the {self.role} set"

    def subset(self, indices: Tensor) -> "TorchSplit":
        return replace(self, positions=self.positions[indices])

    def relabelled(self, labels: Tensor) -> "TorchSplit":
        return replace(self, new_labels=labels, survey=self.survey.with_labels(labels))

    def to(self, device: torch.device) -> "TorchSplit":
        return self if device == self.device else replace(self, device=device)

    def batches(self, indices: Sequence[Tensor], seed: int | None = None) -> Iterator[Batch]:
        return loaded_batches(partial(self.read, seed), indices, self.workers, self.device)

    def sample(self, most: int) -> list[int]:
        """Return at most `most` indices, evenly spread."""
        return list(range(0, len(self), math.ceil(len(self) / most)))

    def read(self, seed: int | None, indices: list[int]) -> Batch:
        examples = []
        with seeded(derive_seed(seed or 0, "collate", *indices[:1])):
            for position in self.positions[indices].tolist():
                seed_every_library(derive_seed(seed or 0, position))
                example = example_at(self.source, position)
                if self.new_labels is not None:
                    label = self.new_labels[position].item()
                    is_tensor = isinstance(inputs_and_targets(example)[1], Tensor)
                    example = with_targets(example, torch.tensor(label) if is_tensor else label)
                examples.append(example)
            return collated(self.collate or _stacked, examples)

    def _identifying_sample(self) -> list[int]:
        size = sum(leaf.nbytes for leaf in leaves_of(self.first) if isinstance(leaf, Tensor))
        return self.sample(max(1, min(_MOST_EXAMPLES_READ, _MOST_BYTES_READ // max(size, 1))))

    @cached_property
    def _sample_checksum(self) -> str:
        parts: list[str] = [str(len(self))]
        for indices in torch.tensor(self._identifying_sample()).split(64):
            leaves = leaves_of(self.read(None, indices.tolist()))
            parts.append(checksum(part for leaf in leaves for part in _content(leaf)))
        return checksum(parts)


def can_be_read(source: object) -> bool:
    is_indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    return is_indexed or isinstance(source, torch_data.IterableDataset)


def tokens_in(inputs: Any) -> Tensor | None:
    tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
    is_tokens = isinstance(tokens, Tensor) and tokens.dtype == torch.long and tokens.dim() == 2
    return tokens if is_tokens else None


def _content(leaf: object) -> list[Tensor | str]:
    """List what to checksum of a batch's leaf. Of an unknown object, those are its attributes."""
    if isinstance(leaf, Tensor):
        return [leaf.detach().cpu()]
    if isinstance(leaf, str | int | float):
        return [str(leaf)]
    inside = leaves_of(dict(leaf) if isinstance(leaf, Mapping) else getattr(leaf, "__dict__", {}))
    known = [value for value in inside if isinstance(value, Tensor | str | int)]
    return [part for value in known for part in _content(value)]


def _stacked(examples: list[Any]) -> Batch:
    batch = torch_data.default_collate([_with_tensors(example) for example in examples])
    # NumPy's and Python's floats are doubles, and a model's weights are not.
    return map_leaves(
        lambda leaf: leaf.float() if getattr(leaf, "dtype", None) == torch.float64 else leaf, batch
    )


def _with_tensors(value: Any, is_field: bool = False) -> Any:
    """Images become floats from 0 to 1, and a field that is a list of numbers becomes a tensor."""
    if isinstance(value, Image.Image):
        return torch.from_numpy(np.atleast_3d(np.array(value))).permute(2, 0, 1) / 255
    if is_field and is_list_of_numbers(value):
        return torch.tensor(value)
    if isinstance(value, Mapping):
        return {key: _with_tensors(item, True) for key, item in value.items()}
    if type(value) in (tuple, list):
        return tuple(_with_tensors(item, True) for item in value)
    return value
