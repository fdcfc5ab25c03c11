"""Which output of the model each label in the shards stands for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sparsetrain.data.images.class_names import imagenet_classes
from sparsetrain.data.images.shards.class_files import ClassFile
from sparsetrain.data.images.shards.labels import as_number
from sparsetrain.errors import UsageError, suggest

_IMAGENET_1K = re.compile(r"(imagenet|(?<![a-z])in)[-_]?1k|ilsvrc[-_]?(20)?12", re.IGNORECASE)
_MOST_HEADINGS = 3
_FEWEST_CAPTIONS = 10


@dataclass(frozen=True)
class Labels:
    """The labels that occur in a dataset, as they are written."""

    places: Mapping[str, str]
    """Each label, with a shard that has it."""
    trained: frozenset[str]
    """Those of the training split."""
    wordnet_ids: Mapping[str, str]
    """The id that a label's keys hold, as `n01440764_10026` does."""
    samples: int
    title: str
    """The names of the shards and of their folder."""


@dataclass(frozen=True)
class Numbering:
    names: list[str]
    numbers: dict[str, int]
    """By label."""
    note: str | None = None
    starts_at_one: bool = False
    """Whether label 1 is the first class of the file."""

    @property
    def is_imagenet(self) -> bool:
        return set(self.names) <= set(imagenet_classes())


def numbering(labels: Labels, file: ClassFile | None, count: int | None) -> Numbering:
    """Number the classes, of which `file` may give the names and `count` the number."""
    values = {label: as_number(label) for label in labels.places}
    numbers = {label: value for label, value in values.items() if value is not None}
    if file is not None:
        found = _by_file(labels, numbers, file, count)
    elif len(numbers) < len(values) or min(numbers.values()) < 0:
        found = _by_name(labels)
    else:
        found = _by_number(labels, numbers, count)
    if found.is_imagenet:
        found = _as_imagenet(found, labels, count)
    if count not in (None, len(found.names)):
        source = "the labels name" if file is None else f"{file.path} names"
        raise UsageError(f"There should be {count:,} classes, but {source} {len(found.names):,}.")
    if len(found.names) < 2:
        raise UsageError(
            f"The shards have only the class {found.names[0]!r}; at least two are needed. If "
            "others have no sample here, give their number in data.classes."
        )
    return found


def renumbered_by_name(
    labels: Labels, file: ClassFile, main: Numbering, main_path: Path
) -> dict[str, int]:
    """The output for each label of shards that have a file of classes of their own."""
    numbers = {label: n for label in labels.places if (n := as_number(label)) is not None}
    # If the shards lack the file's first or last class, they count as the other shards do.
    if file.first_number is None and main.starts_at_one and 0 not in numbers.values():
        file = replace(file, first_number=1)
    own = _by_file(labels, numbers, file, len(file.names))
    outputs = {}
    for label, number in own.numbers.items():
        if main.names.count(name := own.names[number]) != 1:
            fault = "has twice." if name in main.names else f"lacks. {suggest(name, main.names)}"
            raise UsageError(
                f"By {file.path}, {labels.places[label]} has the class {name!r}, which "
                f"{main_path} {fault.strip()} Classes are matched by their names in these files."
            )
        outputs[label] = main.names.index(name)
    return outputs


def _by_file(
    labels: Labels, numbers: Mapping[str, int], file: ClassFile, count: int | None
) -> Numbering:
    names, used = file.names, set(numbers.values())
    first, note = file.first_number, None
    if numbers and len(numbers) == len(labels.places):
        if first is None:
            first = int(min(used) >= 1 and max(used) == len(names))
        if first:
            note = f"The labels start at 1, so label 1 is the class {names[0]!r}, and output 0."
        is_within = first <= min(used) and max(used) < first + len(names)
        if is_within and not _are_own_names(numbers, names, first):
            if file.first_number is None and count is None:
                _check_for_headings(used, file)
            return Numbering(names, {k: n - first for k, n in numbers.items()}, note, bool(first))
    for label, place in labels.places.items():
        if label in numbers and label not in names:
            if first is not None and first <= numbers[label] < first + len(names):
                continue  # Another label is what is out of range.
            raise UsageError(
                f"{place} has the label {label}, which is none of the {len(names):,} classes in "
                f"{file.path}. Those are numbered from {first or 0}."
            )
    for label, place in labels.places.items():
        if names.count(label) != 1:
            fault = "has twice." if label in names else f"lacks. {suggest(label, names)}"
            raise UsageError(f"{place} has the label {label!r}, which {file.path} {fault}")
    return Numbering(names, {label: names.index(label) for label in labels.places})


def _are_own_names(numbers: Mapping[str, int], names: Sequence[str], first: int) -> bool:
    """Whether labels such as 1 and 2 are names among 1, 2 and 3, and no places in that list."""
    counted = [str(number) for number in range(1, len(names) + 1)]
    return not first and list(names) == counted and all(label in names for label in numbers)


def _check_for_headings(used: set[int], file: ClassFile) -> None:
    """A heading would give every label the name of the class before it."""
    spare = len(file.names) - len(used)
    if used == set(range(len(used))) and 0 < spare <= _MOST_HEADINGS:
        raise UsageError(
            f"{file.path} names {len(file.names):,} classes, from {file.names[0]!r} to "
            f"{file.names[-1]!r}, but the labels are 0 to {max(used):,}. Remove any line that is "
            f"no class. If the last classes have no samples, set data.classes={len(file.names)}."
        )


def _by_name(labels: Labels) -> Numbering:
    """Labels go by sorted name, as for class folders."""
    names = sorted(labels.places)
    sentences = [name for name in names if " " in name]
    if len(sentences) >= _FEWEST_CAPTIONS and 2 * len(sentences) > labels.samples:
        raise UsageError(
            f"Most labels, such as {sentences[0][:60]!r} in {labels.places[sentences[0]]}, occur "
            "once, so they are captions and not classes. Name the class in data.label_key."
        )
    numbers = {name: value for name in names if (value := as_number(name)) is not None}
    if 2 * len(numbers) > len(names) and sorted(numbers.values()) != [-1, 1]:
        odd = next(name for name in names if numbers.get(name, -1) < 0)
        raise UsageError(
            f"Most labels are numbers from 0 on, but {labels.places[odd]} has the label {odd}. If "
            "that is a class too, list all the classes in a file, and name it in data.labels."
        )
    if not set(names) <= set(imagenet_classes()):
        _check_all_are_trained(labels, dict(zip(names, names, strict=True)), "")
    return Numbering(names, {name: number for number, name in enumerate(names)})


def _by_number(labels: Labels, numbers: dict[str, int], count: int | None) -> Numbering:
    """The labels are the outputs' numbers, unless they plainly start at 1."""
    used, highest = set(numbers.values()), max(numbers.values())
    is_from_one = 0 not in used and highest == (count or len(used)) > 1
    is_dense = len(used) == highest + 1 - is_from_one
    if (by_keys := _named_by_keys(labels, numbers, is_dense, count)) is not None:
        return by_keys
    # A short range with few gaps may be a subset that was numbered anew.
    is_spread = len(used) == 1000 or (not is_dense and (highest >= 900 or 2 * len(used) < highest))
    has_usual_numbers = count == 1000 or (count is None and is_spread)
    if highest < 1000 and has_usual_numbers and _IMAGENET_1K.search(labels.title):
        return Numbering(list(imagenet_classes()), numbers)
    place = next(labels.places[label] for label in numbers if numbers[label] == highest)
    if count is None:
        remedy = " If these shards merely lack some classes, give their number in data.classes."
        if highest >= max(1000, 100 * len(used)):
            raise UsageError(
                f"{place} has the label {highest}, and only {len(used):,} numbers are labels at "
                f"all. If the class is in another field, name it in data.label_key.{remedy}"
            )
        _check_all_are_trained(labels, {label: str(n) for label, n in numbers.items()}, remedy)
    elif highest >= count + is_from_one:
        raise UsageError(
            f"{place} has the label {highest}, but the {count:,} classes are numbered from 0 to "
            f"{count - 1:,}."
        )
    if not is_from_one:
        return Numbering([str(number) for number in range(count or highest + 1)], numbers)
    if highest == 1000:
        raise UsageError(
            "The labels are 1 to 1000. ImageNet is numbered so in two orders, and pretrained "
            "weights know only one. List the classes in a file, and name it in data.labels."
        )
    return Numbering(
        [str(number) for number in range(1, highest + 1)],
        {label: number - 1 for label, number in numbers.items()},
        "The labels start at 1, so label 1 is output 0.",
    )


def _named_by_keys(
    labels: Labels, numbers: dict[str, int], is_dense: bool, count: int | None
) -> Numbering | None:
    """Name the classes by the WordNet ids in the keys, as those of ImageNet's training set have."""
    known = {numbers[label]: named for label, named in labels.wordnet_ids.items()}
    if not known or len(set(known.values())) < len(known):
        return None
    all_of_them = imagenet_classes()
    is_all_known = known.keys() == set(numbers.values())
    if is_all_known and is_dense:
        first = min(known)
        found = Numbering(
            [known[number] for number in sorted(known)],
            {label: number - first for label, number in numbers.items()},
        )
        return found if found.is_imagenet or count in (None, len(known)) else None
    is_usual = all(all_of_them[number : number + 1] == (n,) for number, n in known.items())
    if is_usual and max(numbers.values()) < len(all_of_them):
        return Numbering(list(all_of_them), numbers)
    if is_all_known and set(known.values()) <= set(all_of_them):
        by_id = {label: all_of_them.index(known[number]) for label, number in numbers.items()}
        return Numbering(list(all_of_them), by_id) if count in (None, 1000) else None
    return None


def _as_imagenet(found: Numbering, labels: Labels, count: int | None) -> Numbering:
    """Give the classes ImageNet's usual 1,000 numbers, unless a subset of them is to be learnt."""
    names = imagenet_classes()
    trained = {found.numbers[label] for label in labels.trained}
    is_learnt = trained == set(found.numbers.values())
    if count == len(found.names) != len(names) or (
        count is None and is_learnt and len(found.names) < len(names)
    ):
        return found
    numbers = {label: names.index(found.names[n]) for label, n in found.numbers.items()}
    return replace(found, names=list(names), numbers=numbers, note=None)


def _check_all_are_trained(labels: Labels, names: Mapping[str, str], remedy: str) -> None:
    """A class that is only scored is a misspelling, or shows that the splits count otherwise."""
    trained = {names[label] for label in labels.trained}
    for label, place in labels.places.items():
        if trained and names[label] not in trained:
            raise UsageError(
                f"{place} has the label {label!r}, which the training split lacks."
                f"{remedy or f' {suggest(label, sorted(trained))}'}"
            )
