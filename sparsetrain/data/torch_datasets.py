"""Any `torch.utils.data.Dataset` as a sparsetrain dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from sparsetrain.data.batches import inputs_and_targets
from sparsetrain.data.dataset import Dataset, Split
from sparsetrain.data.holding_out import hold_out_test, serves_as_test
from sparsetrain.data.own.class_names import matched_by_name, names_of_labels
from sparsetrain.data.own.survey import Collate
from sparsetrain.data.own.torch_split import ReadStream, TorchSplit, can_be_read, tokens_in
from sparsetrain.data.value_ranges import first_true
from sparsetrain.errors import UsageError, check_at_least

_ROLES = {
    "train": "train",
    "test": "test",
    **dict.fromkeys(("validation", "val", "valid", "dev"), "validation"),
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
    An `IterableDataset` is read into memory. `ImageFolder`s, and Hugging Face datasets with a
    `ClassLabel`, have their classes matched by name, also inside a `Subset`, a `ConcatDataset` or a
    wrapper that keeps their order and labels. Other datasets that have `.classes` must agree on
    them. Unless you give `collate`, doubles become float32, and Pillow's images become floats from
    0 to 1.

    Args:
        train: The training set, or None for data that is only evaluated on.
        test: The test set, or roughly the share of `train` to hold out. An example's input decides
            its side, whatever the seed and the other examples.
        validation: The validation set. Without one, `data.validation` can hold out part of `train`.
        collate: A function that joins a list of examples into a batch. By default they are stacked.
        workers: The number of processes that read the examples. With 0, the caller's does.
        classes: The number of the model's outputs. By default it is worked out from the targets.

    Raises:
        UsageError: If a set is empty, its examples cannot be read or joined into a batch, or
            its classes cannot be matched with the training set's.

    Examples:
        >>> from sparsetrain import data
        >>> rows = torch.utils.data.TensorDataset(torch.rand(50, 4), torch.arange(50) % 3)
        >>> own = data.from_torch(rows, test=0.2)
        >>> len(own.train) + len(own.test), own.task, own.classes
        (50, 'classification', 3)
    """
    check_at_least("workers", workers, 0)
    is_share = isinstance(test, float)
    sources = {"training": train, "validation": validation, "test": None if is_share else test}
    if test is None or (is_share and train is None):
        raise UsageError("There is no test set. Give one, or a training set and a share of it.")
    given, names = matched_by_name(
        {
            role: TorchSplit.of(source, role, collate, workers)
            for role, source in sources.items()
            if source is not None
        }
    )
    first, *_ = whole = list(given.values())
    usual_tasks = [split.usual_task for split in whole]
    task = "regression" if set(usual_tasks) == {"classification", "regression"} else usual_tasks[-1]
    if classes is None:
        classes, task = _outputs_and_task(task, whole, names)
        names = names and names[:classes]  # The last of a `ClassLabel` may not occur.
    if names and task == "classification":
        names = names_of_labels(first, names)
    splits: dict[str, Split] = dict(given)
    note = None
    if is_share:
        if not 0 < (count := round(test * len(first))) < len(first):
            raise UsageError(f"A share of {test} cannot be held out for testing. Give a test set.")
        splits["training"], splits["test"] = hold_out_test(first, test, count)
        note = f"There is no test split, so about {test:.0%} is held out for it."
    source = _unwrapped(first.source)
    return Dataset(
        type(source.stream if isinstance(source, ReadStream) else source).__name__,
        classes,
        splits.get("training"),
        splits["test"],
        splits.get("validation"),
        note,
        names if names and len(names) == classes else None,
        task,
    )


def as_dataset(returned: object) -> Dataset:
    """Make a `Dataset` of what a `data._target_` returns: one set, a tuple or a mapping of sets.

    In a mapping, `val`, `valid` and `dev` also mean `validation`. If there is no `test`, the
    validation set is scored as the test split.
    """
    if isinstance(returned, Dataset):
        return returned
    if isinstance(returned, Mapping) and returned and all(key in _ROLES for key in returned):
        return _from_mapping({key: value for key, value in returned.items() if value is not None})
    if isinstance(returned, tuple | list) and len(returned) in (2, 3):
        train, *validation, test = returned
        return from_torch(train, test, *validation)
    if isinstance(returned, Mapping | str) or not can_be_read(returned):
        found = type(returned).__name__
        if isinstance(returned, Mapping) and returned:
            found = f"one with the key {next(key for key in returned if key not in _ROLES)!r}"
        raise UsageError(
            "data._target_ must return a Dataset, a pair (train, test), a triple (train, "
            f"validation, test) or a mapping with those keys, not {found}."
        )
    return from_torch(returned)


def _from_mapping(sets: Mapping[str, Any]) -> Dataset:
    keys = [key for key in sets if _ROLES[key] == "validation"]
    if len(keys) > 1:
        raise UsageError(
            f"data._target_ returns both {keys[0]!r} and {keys[1]!r} as its validation set. Return "
            "one of them, or call the other 'test'."
        )
    validation = sets[keys[0]] if keys else None
    if "test" in sets or validation is None:
        return from_torch(sets.get("train"), sets.get("test", 0.1), validation)
    # It is then no validation split too, or what is chosen by it would be reported on it.
    data = from_torch(sets.get("train"), validation)
    return replace(data, note=serves_as_test(repr(keys[0])))


def _unwrapped(source: Any) -> Any:
    return _unwrapped(source.dataset) if isinstance(source, torch_data.Subset) else source


def _outputs_and_task(
    task: str | None, splits: Sequence[TorchSplit], names: Sequence[str] | None
) -> tuple[int, str | None]:
    """How many values the model must return for each example or token, and the usual task."""
    if task == "regression":
        return splits[0].values_per_target, task
    if task == "causal_lm":
        return 1 + max(map(_highest_token, splits)), task
    if task is None:
        return 1, task
    is_renumbered = any(split.new_labels is not None for split in splits)
    if names and (is_renumbered or hasattr(_unwrapped(splits[0].source), "classes")):
        return len(names), task
    labels = torch.cat([_labels(split) for split in splits])
    classes, used = int(labels.max()) + 1, len(labels.unique())
    # Prices, years and ids leave most numbers unused, and the run then has to name its task.
    are_quantities = classes > max(len(labels), 100) or classes > max(10 * used, 1000)
    return max(classes, *map(_classes_listed, splits)), None if are_quantities else task


def _labels(split: TorchSplit) -> Tensor:
    labels = split.value_ranges().highest_target
    if (index := first_true(labels.isfinite() & (labels < 0))) is not None:
        raise UsageError(
            f"{split.example_name(index)} has the label {labels[index]:.0f}, and classes are "
            "numbered from 0. Leave out examples that have no label, such as a test set whose "
            "labels are hidden. For task=regression, make the targets floats."
        )
    return labels[labels.isfinite()]


def _classes_listed(split: TorchSplit) -> int:
    """The number of classes in a dataset's own list of `targets`, if it keeps one."""
    listed = getattr(split.source, "targets", None)
    if listed is None or getattr(split.source, "target_transform", None) is not None:
        return 0
    labels = np.asarray(listed)
    return int(labels.max()) + 1 if labels.dtype.kind in "iuf" and np.isfinite(labels).all() else 0


def _highest_token(split: TorchSplit) -> int:
    """Whole batches are read, since the token that pads them may be the highest."""
    pairs = map(inputs_and_targets, split.batches(torch.arange(len(split)).split(256)))
    tokens = (found for inputs, targets in pairs for found in (tokens_in(inputs), targets))
    return max(int(found.max()) for found in tokens if found is not None)
