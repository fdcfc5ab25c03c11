"""Making a label mean the same class in all of a user's datasets, where they name their classes.

Two `ImageFolder`s each number the folders that they find, so a class that one lacks shifts the
labels of all that follow it.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsetrain.data.batches import TARGET_KEYS, inputs_and_targets
from sparsetrain.data.images.listing import check_class_names
from sparsetrain.data.own.survey import Part, example_at, listed_files, parts_of
from sparsetrain.data.own.torch_split import TorchSplit
from sparsetrain.data.renumbering import composed
from sparsetrain.errors import UsageError, refuse_in_new_runs, suggest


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
    if all(found.names == names for found in named) and not is_merged:
        return splits, declared or (names if named[0].role == first.role else None)
    if not all(found.is_certain and found.is_as_stored for found in named):
        _check_agreement(named)
        return splits, declared
    if is_merged or not all(set(found.names) <= set(names) for found in leading):
        names = sorted({name for found in leading for name in found.names})
        check_class_names(names, f"The {named[0].role} set")
    return {role: _renumbered(split, named, names) for role, split in splits.items()}, names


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
        if not (names := _declared_names(part.source)):
            continue
        labels = split.value_ranges().highest_target[part.places]
        stored = _stored_classes(part, names)
        classes = labels if stored is None else stored
        # Labels outside the list show that it is not what they count through.
        if ((classes >= 0) & (classes < len(names))).all():
            yield _Named(split.role, part, names, classes.long(), labels, stored is not None)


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
