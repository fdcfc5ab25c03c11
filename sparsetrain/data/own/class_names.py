"""Making a label mean the same class in all of a user's datasets, where they name their classes.

Two `ImageFolder`s each number the folders that they find, so a class that one lacks shifts the
labels of all that follow it.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import data as torch_data

from sparsetrain.data.batches import TARGET_KEYS, inputs_and_targets
from sparsetrain.data.images.listing import check_class_names
from sparsetrain.data.own.survey import Part, example_at, listed_files, parts_of
from sparsetrain.data.own.torch_split import ReadStream, TorchSplit
from sparsetrain.data.renumbering import composed
from sparsetrain.errors import UsageError, refuse_in_new_runs, suggest

_DEEPEST_WRAPPER = 4


@dataclass(frozen=True, eq=False)
class _Named:
    """A part of a user's set that names its classes."""

    role: str
    part: Part
    names: list[str]
    classes: Tensor
    """Each example's class, as an index into `names`."""
    labels: Tensor
    """The label that it is read with. That is the same, unless the user's code changes it."""
    is_certain: bool
    """Whether a folder or a `ClassLabel` gave them. A bare `.classes` may be in any order."""
    is_wrapped: bool = False

    @property
    def is_as_stored(self) -> bool:
        return torch.equal(self.classes.double(), self.labels)

    def labels_by_name(self) -> dict[str, set[float]]:
        found: dict[str, set[float]] = {}
        for index, label in set(zip(self.classes.tolist(), self.labels.tolist(), strict=True)):
            found.setdefault(self.names[index], set()).add(label)
        return dict(sorted(found.items()))


def matched_by_name(
    splits: dict[str, TorchSplit],
) -> tuple[dict[str, TorchSplit], list[str] | None]:
    """Return the splits with the first one's numbering of the classes, and the names of those."""
    first = next(iter(splits.values()))
    if first.usual_task != "classification":
        return splits, None
    named = [found for split in splits.values() for found in _named_parts(split)]
    own_parts = parts_of(first.source)
    declared = _declared_names(own_parts[0].source) if len(own_parts) == 1 else None
    if not named:
        return splits, declared
    leading = [found for found in named if found.role == named[0].role]
    for found in leading:
        if listed_files(found.part.source) is not None:
            check_class_names(list(found.labels_by_name()), f"The {found.role} set")
    names = max((found.names for found in leading), key=len)
    is_merged = len(set(names)) < len(names) and listed_files(leading[0].part.source) is not None
    # A wrapper that changes the labels may give them any meaning.
    is_known = named[0].role == first.role and all(
        found.names == names and (not found.is_wrapped or (found.is_certain and found.is_as_stored))
        for found in leading
    )
    if all(found.names == names for found in named) and not is_merged:
        return splits, declared or (names if is_known else None)
    if not all(found.is_certain and found.is_as_stored for found in named):
        _check_agreement(named)
        return splits, declared or (names if is_known else None)
    if is_merged or not all(set(found.names) <= set(names) for found in leading):
        names = sorted({name for found in leading for name in found.names})
        check_class_names(names, f"The {named[0].role} set")
    return {role: _renumbered(split, named, names) for role, split in splits.items()}, names


def names_of_labels(split: TorchSplit, names: list[str]) -> list[str] | None:
    """Return `names` in the order of the labels, or None if the user's code has regrouped them."""
    if split.new_labels is not None:
        return names
    pairs: set[tuple[str, float]] = set()
    for found in _named_parts(split):
        source, classes = found.part.source, found.classes
        if not found.is_certain and getattr(source, "target_transform", None) is not None:
            listed = getattr(source, "targets", None)  # As CIFAR and MNIST have them.
            if listed is None or found.is_wrapped:
                return None
            classes = torch.as_tensor(listed)[found.part.positions]
        by_name = replace(found, classes=classes).labels_by_name()
        pairs |= {(name, label) for name, labels in by_name.items() for label in labels}
    if all(0 <= label < len(names) and names[int(label)] == name for name, label in pairs):
        return names
    in_order, labels = zip(*sorted(pairs, key=lambda pair: pair[1]), strict=True)
    is_reordering = labels == tuple(range(len(names))) and sorted(in_order) == sorted(names)
    return list(in_order) if is_reordering else None


def _renumbered(split: TorchSplit, named: list[_Named], names: list[str]) -> TorchSplit:
    numbers = {name: number for number, name in enumerate(names)}
    own = split.value_ranges().highest_target.long()
    labels = own.clone()
    for found in (found for found in named if found.role == split.role):
        for name in sorted(found.labels_by_name().keys() - numbers.keys()):
            raise UsageError(
                f"The {found.role} set has the class {name!r}, which the {named[0].role} set "
                f"lacks. {suggest(name, names)}"
            )
        table = torch.tensor([numbers.get(name, -1) for name in found.names])
        labels[found.part.places] = table[found.classes]
    if torch.equal(labels, own):
        return split
    if inputs_and_targets(example_at(split.source, 0))[1] is None:
        raise UsageError(
            f"The {split.role} set numbers its classes in another way than the {named[0].role} "
            "set. Call its column of labels 'label', so that they can be matched by name."
        )
    return split.relabelled(labels)


def _check_agreement(named: list[_Named]) -> None:
    """Refuse labels that mean different classes, where renumbering might undo the user's work."""
    remedy = "Give all sets the same classes and labels, in the same order."
    if any(found.is_wrapped for found in named):
        remedy += " If your wrapper does so, give it a .classes that lists them by label."
    labels_of: dict[str, tuple[_Named, set[float]]] = {}
    for found in named:
        for name, labels in found.labels_by_name().items():
            other, theirs = labels_of.setdefault(name, (found, labels))
            if labels.isdisjoint(theirs):
                refuse_in_new_runs(
                    f"The class {name!r} has the label {min(theirs):g} in the {other.role} set, "
                    f"but {min(labels):g} in {_second(other, found)}. {remedy}"
                )
    name_of: dict[float, tuple[_Named, str]] = {}
    for found in (found for found in named if found.is_as_stored):
        for name, labels in found.labels_by_name().items():
            other, their_name = name_of.setdefault(min(labels), (found, name))
            if name != their_name:
                refuse_in_new_runs(
                    f"The label {min(labels):g} is the class {their_name!r} in the {other.role} "
                    f"set, but {name!r} in {_second(other, found)}. {remedy}"
                )


def _second(first: _Named, second: _Named) -> str:
    return "another part of it" if first.role == second.role else f"the {second.role} set"


def _named_parts(split: TorchSplit) -> Iterator[_Named]:
    for part in parts_of(split.source):
        yield from _named_in(part, split.role, split.value_ranges().highest_target[part.places])


def _named_in(part: Part, role: str, labels: Tensor, depth: int = 0) -> Iterator[_Named]:
    source = part.source
    is_stream = isinstance(source, ReadStream)
    if names := _declared_names(source.stream if is_stream else source):
        if is_stream:
            stored = (
                labels if _class_column(source.stream) and len({*names}) == len(names) else None
            )
        else:
            stored = _stored_classes(part, names)
        yield from _counted_through(names, stored, part, role, labels, is_wrapped=False)
    elif depth < _DEEPEST_WRAPPER:
        for inner in _datasets_in(source.stream if is_stream else source):
            yield from _named_in_wrapped(inner, part, role, labels, depth + 1)


def _counted_through(
    names: list[str], stored: Tensor | None, part: Part, role: str, labels: Tensor, is_wrapped: bool
) -> Iterator[_Named]:
    classes = labels if stored is None else stored
    # Labels outside the list show that it is not what they count through.
    if ((classes >= 0) & (classes < len(names))).all():
        yield _Named(role, part, names, classes.long(), labels, stored is not None, is_wrapped)


def _named_in_wrapped(
    inner: Any, wrapper: Part, role: str, labels: Tensor, depth: int
) -> Iterator[_Named]:
    """Find the classes of a dataset that the user's own one keeps as an attribute.

    Nothing says that the wrapper's examples are the inner one's, in their order. That is taken to
    be so only if they are as many, and each class always comes with the same label.
    """
    is_indexed = not isinstance(inner, torch_data.IterableDataset) and hasattr(inner, "__len__")
    if is_indexed and len(inner) == len(wrapper.source):
        aligned = [
            replace(found, is_wrapped=True)
            for part in parts_of(inner, wrapper.positions)
            for found in _named_in(
                replace(part, places=wrapper.places[part.places]), role, labels[part.places], depth
            )
        ]
        if all(len(own) == 1 for found in aligned for own in found.labels_by_name().values()):
            yield from aligned
            return
    for names in _names_in(inner, depth):
        yield from _counted_through(names, None, wrapper, role, labels, is_wrapped=True)


def _names_in(source: Any, depth: int) -> Iterator[list[str]]:
    if names := _declared_names(source):
        yield names
    elif depth < _DEEPEST_WRAPPER:
        for inner in _datasets_in(source):
            yield from _names_in(inner, depth + 1)


def _datasets_in(source: Any) -> Iterator[Any]:
    """The datasets among an object's attributes, also in lists that hold nothing else."""

    def is_dataset(value: Any) -> bool:
        return isinstance(value, torch_data.Dataset) or type(value).__module__.startswith(
            ("datasets.arrow_dataset", "datasets.iterable_dataset")
        )

    for value in getattr(source, "__dict__", {}).values():
        values = value if type(value) in (list, tuple) else [value]
        if all(map(is_dataset, values)):
            yield from values


def _declared_names(source: Any) -> list[str] | None:
    column = _class_column(source)
    names = getattr(source, "classes", None) if column is None else source.features[column].names
    return [composed(str(name)) for name in names] if isinstance(names, list | tuple) else None


def _stored_classes(part: Part, names: list[str]) -> Tensor | None:
    """Each example's class by its folder or by its cell in a table, before any code changes it."""
    source = part.source
    if (samples := listed_files(source)) is not None:
        numbers = {name: number for number, name in enumerate(source.classes)}
        root = os.path.join(source.root, "")  # noqa: PTH118 (It ends the folder with a separator.)
        paths = (str(samples[index][0]) for index in part.positions.tolist())
        folders = (path.removeprefix(root).partition(os.sep)[0] for path in paths)
        return torch.tensor([numbers.get(folder, -1) for folder in folders])
    if (column := _class_column(source)) is not None and len(set(names)) == len(names):
        cells = source.select_columns(column).with_format(None)[:][column]
        return torch.tensor([-1 if cell is None else cell for cell in cells])[part.positions]
    return None


def _class_column(source: Any) -> str | None:
    """The column of a Hugging Face dataset that is its `ClassLabel`."""
    if not isinstance(features := getattr(source, "features", None), Mapping):
        return None
    columns = [name for name, kind in features.items() if type(kind).__name__ == "ClassLabel"]
    targets = [key for key in TARGET_KEYS if key in features] or columns
    is_clear = (
        targets and targets[0] in columns and (targets[0] in TARGET_KEYS or len(columns) == 1)
    )
    return targets[0] if is_clear else None
