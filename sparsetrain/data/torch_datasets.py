"""Any `torch.utils.data.Dataset` as a sparsetrain dataset."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from sparsetrain.base.torch_internals import leaves_of, map_leaves
from sparsetrain.data.batches import inputs_and_targets
from sparsetrain.data.dataset import Batch, Dataset, InputKind, Split, divided
from sparsetrain.data.loading import loaded_batches
from sparsetrain.data.survey import Survey, example_at, survey
from sparsetrain.errors import UsageError, check_at_least, described

Collate = Callable[[list[Any]], Batch]
_CPU = torch.device("cpu")
#: A fingerprint reads every example, or an even sample of them within these limits.
_MOST_EXAMPLES_READ, _MOST_BYTES_READ = 50_000, 64_000_000
_LONGEST_STREAM = 2_000_000
_ROLES = {
    "train": "train",
    "test": "test",
    "validation": "validation",
    "val": "validation",
    "valid": "validation",
    "dev": "validation",
}


def from_torch(
    train: Any,
    test: Any = 0.1,
    validation: Any = None,
    *,
    collate: Collate | None = None,
    workers: int = 0,
    classes: int | None = None,
) -> Dataset:
    """Make a `Dataset` of PyTorch's datasets, or of anything with a length that can be indexed.

    An example is a tuple with the target last, or a mapping with it under a key such as `labels`.
    Whole numbers as targets mean classification, floats regression, and tokens alone a language
    model. Each example is read under a seed of its own, so random transforms repeat after a resume.
    An `IterableDataset` is read into memory.

    Args:
        train: The training set, or None for data that is only evaluated on.
        test: The test set, or the share of `train` to hold out, which is the same for every seed.
        validation: The validation set. Without one, `data.validation` can hold out part of `train`.
        collate: A function that joins a list of examples into a batch. By default they are stacked.
        workers: The number of processes that read the examples. With 0, the caller's does.
        classes: The number of the model's outputs. By default it is worked out from the targets.

    Raises:
        UsageError: If a set is empty, or its examples cannot be read or joined into a batch.

    Examples:
        >>> from sparsetrain import data
        >>> rows = torch.utils.data.TensorDataset(torch.rand(50, 4), torch.arange(50) % 3)
        >>> own = data.from_torch(rows, test=0.2)
        >>> len(own.train), len(own.test), own.task, own.classes
        (40, 10, 'classification', 3)
    """
    check_at_least("workers", workers, 0)
    split = partial(TorchSplit.of, collate=collate, workers=workers)
    training = None if train is None else split(train, "training")
    held_out = None if validation is None else split(validation, "validation")
    note = None
    if isinstance(test, float):
        if training is None or not 0 < round(test * len(training)) < len(training):
            raise UsageError(f"A share of {test} cannot be held out for testing. Give a test set.")
        rest, testing = divided(training, round(test * len(training)), "test")
        assert isinstance(rest, TorchSplit)
        assert isinstance(testing, TorchSplit)
        training, note = rest, f"There is no test split, so {test:.0%} is held out for it."
    else:
        testing = split(test, "test")
    splits = [each for each in (training, held_out, testing) if each is not None]
    task, names = _usual_task(testing), _class_names(splits[0].source)
    if classes is None:
        classes = len(names) if names and task == "classification" else _outputs(task, splits)
    return Dataset(
        type(_unwrapped(splits[0].source)).__name__,
        classes,
        training,
        testing,
        held_out,
        note,
        names if names and len(names) == classes else None,
        task,
    )


def as_dataset(returned: object) -> Dataset:
    """Make a `Dataset` of what a `data._target_` returns: one set, a tuple or a mapping of sets."""
    if isinstance(returned, Dataset):
        return returned
    if isinstance(returned, Mapping) and returned and all(key in _ROLES for key in returned):
        splits = {_ROLES[key]: each for key, each in returned.items()}
        test = splits.pop("test") if "test" in splits else splits.pop("validation", 0.1)
        return from_torch(splits.get("train"), test, splits.get("validation"))
    if isinstance(returned, tuple | list) and len(returned) in (2, 3):
        train, *validation, test = returned
        return from_torch(train, test, *validation)
    if isinstance(returned, Mapping | str) or not _can_be_read(returned):
        raise UsageError(
            "data._target_ must return a Dataset, a pair (train, test), a triple (train, "
            f"validation, test) or a mapping with those keys, not {type(returned).__name__}."
        )
    return from_torch(returned)


@dataclass(frozen=True, eq=False)
class TorchSplit(Split):
    """The examples of a user's dataset that lie at `positions`.

    Each example is read under a seed of its own, so that random transforms can be repeated.
    """

    source: Any
    positions: Tensor
    collate: Collate | None
    workers: int
    survey: Survey
    """Of all of `source`."""
    device: torch.device = _CPU

    @classmethod
    def of(cls, source: Any, role: str, collate: Collate | None, workers: int) -> "TorchSplit":
        if not _can_be_read(source):
            advice = " Return its .dataset." if isinstance(source, torch_data.DataLoader) else ""
            raise UsageError(f"A {type(source).__name__} is no dataset.{advice}")
        if isinstance(source, torch_data.IterableDataset):  # Shuffling and resuming need an index.
            with seeded(0):
                source = list(islice(iter(source), _LONGEST_STREAM + 1))
            if len(source) > _LONGEST_STREAM:
                raise UsageError(
                    f"An IterableDataset is read into memory, and this one goes on past the limit "
                    f"of {_LONGEST_STREAM:,} examples. Give it __len__ and __getitem__ instead."
                )
        if not len(source):
            raise UsageError(f"This {type(source).__name__} has no examples.")
        split = cls(
            source, torch.arange(len(source)), collate, workers, survey(source, workers, role)
        )
        split.read(None, split.sample(32))  # Fail now if the examples cannot be joined.
        return split

    def __len__(self) -> int:
        return len(self.positions)

    @cached_property
    def first(self) -> Batch:
        return self.read(None, [0])

    @property
    def input_kind(self) -> InputKind:  # type: ignore[override]
        inputs = self.example()
        if _tokens_in(inputs) is not None:
            return "tokens" if _usual_task(self) == "causal_lm" else "sentences"
        if not (isinstance(inputs, Tensor) and inputs.is_floating_point()):
            return "other"
        return "images" if inputs.dim() == 4 else "features"

    @property
    def input_shape(self) -> tuple[int, ...]:
        tensors = [each for each in leaves_of(self.example()) if isinstance(each, Tensor)]
        return (tuple(tensors[0].shape[1:]) or (1,)) if tensors else ()

    def example(self) -> Any:
        return inputs_and_targets(self.first)[0]

    def fingerprint(self) -> str:
        return self._fingerprint

    def example_digests(self) -> Tensor:
        return self.survey.inputs[self.positions]

    def subset(self, indices: Tensor) -> "TorchSplit":
        return replace(self, positions=self.positions[indices])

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
                examples.append(example_at(self.source, position))
            try:
                return (self.collate or _stacked)(examples)
            except Exception as error:
                raise UsageError(
                    f"The examples cannot be joined into a batch: {described(error)}. If their "
                    "sizes differ, return sparsetrain.data.from_torch(train, test, collate=…)."
                ) from None

    @cached_property
    def _fingerprint(self) -> str:
        size = sum(each.nbytes for each in leaves_of(self.first) if isinstance(each, Tensor))
        sample = self.sample(max(1, min(_MOST_EXAMPLES_READ, _MOST_BYTES_READ // max(size, 1))))
        parts: list[str] = [str(len(self))]
        for indices in torch.tensor(sample).split(64):
            leaves = leaves_of(self.read(None, indices.tolist()))
            parts.append(checksum(part for leaf in leaves for part in _content(leaf)))
        return checksum(parts)


def _content(leaf: object) -> list[Tensor | str]:
    """List what to checksum of a batch's leaf. Of an unknown object, those are its attributes."""
    if isinstance(leaf, Tensor):
        return [leaf.detach().cpu()]
    if isinstance(leaf, str | int | float):
        return [str(leaf)]
    inside = leaves_of(dict(leaf) if isinstance(leaf, Mapping) else getattr(leaf, "__dict__", {}))
    return [p for each in inside if isinstance(each, Tensor | str | int) for p in _content(each)]


def _can_be_read(source: object) -> bool:
    is_indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    return is_indexed or isinstance(source, torch_data.IterableDataset)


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
    if is_field and isinstance(value, list) and all(isinstance(v, int | float) for v in value):
        return torch.tensor(value)
    if isinstance(value, Mapping):
        return {key: _with_tensors(item, True) for key, item in value.items()}
    if type(value) in (tuple, list):
        return tuple(_with_tensors(item, True) for item in value)
    return value


def _tokens_in(inputs: Any) -> Tensor | None:
    tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
    is_tokens = isinstance(tokens, Tensor) and tokens.dtype == torch.long and tokens.dim() == 2
    return tokens if is_tokens else None


def _usual_task(split: TorchSplit) -> str | None:
    inputs, targets = inputs_and_targets(split.first)
    tokens = _tokens_in(inputs)
    if not isinstance(targets, Tensor):
        return "causal_lm" if tokens is not None and targets is None else None
    if targets.is_floating_point():
        return "regression"
    if targets.dim() == 1:
        return "classification"
    return "causal_lm" if tokens is not None and tokens.shape == targets.shape else None


def _unwrapped(source: Any) -> Any:
    return _unwrapped(source.dataset) if isinstance(source, torch_data.Subset) else source


def _class_names(source: Any) -> list[str] | None:
    names = getattr(_unwrapped(source), "classes", None)
    return [str(name) for name in names] if isinstance(names, list | tuple) else None


def _outputs(task: str | None, splits: Sequence[TorchSplit]) -> int:
    """How many values the model must return for each example or token."""
    targets = inputs_and_targets(splits[0].first)[1]
    if task == "regression":
        return int(targets[0].numel())
    if task is None:
        return 1
    highest = 0
    for split in splits:
        listed = getattr(split.source, "targets", None) if task == "classification" else None
        # A list of the labels spares reading every example, unless a transform changes them.
        if listed is not None and getattr(split.source, "target_transform", None) is None:
            found = [torch.as_tensor(listed)]
        else:
            batches = split.batches(torch.arange(len(split)).split(256))
            pairs = map(inputs_and_targets, batches)
            found = [_extremes(task, inputs, targets) for inputs, targets in pairs]
        if task == "classification" and (lowest := min(int(each.min()) for each in found)) < 0:
            raise UsageError(f"The data has the label {lowest}. Classes are numbered from 0.")
        highest = max(highest, *(int(each.max()) for each in found))
    return highest + 1


def _extremes(task: str, inputs: Any, targets: Tensor | None) -> Tensor:
    """Return a batch's lowest and highest labels, and for a language model its tokens' too."""
    numbers = [targets, _tokens_in(inputs) if task == "causal_lm" else None]
    return torch.stack([end.long() for n in numbers if n is not None for end in (n.min(), n.max())])
