"""Checking the labels against what else the shards tell of each sample's class.

A script that writes each split from its own folders numbers the classes anew in a split that lacks
one. Every label is then valid, and only the keys, the other members or the labels' range show it.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from sparsetrain.data.images.shards.class_files import ClassFiles
from sparsetrain.data.images.shards.indexing import ShardIndex
from sparsetrain.data.images.shards.labels import FIELD, TEXT, WORDNET_ID, as_number
from sparsetrain.errors import UsageError

Outputs = Mapping[Path, Mapping[str, int]]
"""For each shard, the model's output that each of its labels stands for."""
_Indexes = Mapping[str, Sequence[ShardIndex]]
#: Dates and serial numbers say when or where a sample was written, even if each has one class.
_NO_CLASS = re.compile(
    r"(?<![a-z])(shard|part|batch|chunk|fold|split|session|run|day|seq|scene|video|clip|cam"
    r"|train|val|test)s?[-_ ]?[0-9]|(19|20)[0-9]{2}[-_.]?[01][0-9]"
)
_LEAST_DISTINCT = 0.9  # A few classes may share a name, as ImageNet's two cranes do.
_REMEDY = (
    "Write the splits again with one numbering, or say how each is numbered, in "
    "train_classes.txt and {role}_classes.txt beside the shards."
)


@dataclass(frozen=True)
class _Split:
    role: str
    labels: dict[int, str]
    """Each output that occurs, with its label as it is written."""
    names: dict[str, dict[int, str]]
    """For each kind of clue that follows the labels, the name that it gives each output."""


def wordnet_ids(indexes: _Indexes) -> dict[str, str]:
    """The one id that each label's keys hold. There are none unless they match one to one."""
    pairs = {
        (label, found)
        for split in indexes.values()
        for index in split
        for label in index.used_labels
        for found in index.labels[label].get(WORDNET_ID, ())
    }
    ids = dict(sorted(pairs))
    return ids if len(set(ids.values())) == len(pairs) else {}


def check_one_numbering(
    indexes: _Indexes, outputs: Outputs, classes: Sequence[str], files: ClassFiles
) -> None:
    roles = sorted(indexes, key=lambda role: role != "train")
    splits = [_split(role, indexes[role], outputs) for role in roles]
    for first, second in combinations(splits, 2):
        for kind in sorted(first.names.keys() & second.names.keys()):
            # A folder may be no class, so it does not count against each split's own file.
            if not files.are_by_split or kind == WORDNET_ID or kind.startswith(FIELD):
                _check_alike(kind, first, second)
    source = "the other shards" if files.main is None else str(files.main.path)
    confirmed = [_is_confirmed(split, classes, source) for split in splits]
    if roles[0] == "train" and not files.are_by_split:
        for split, is_confirmed in zip(splits[1:], confirmed[1:], strict=True):
            if not is_confirmed:
                _check_range(splits[0], split)


def _split(role: str, indexes: Sequence[ShardIndex], outputs: Outputs) -> _Split:
    labels: dict[int, str] = {}
    clues: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for index in indexes:
        for label in index.used_labels:
            labels.setdefault(output := outputs[index.shard][label], label)
            for kind, found in index.labels[label].items():
                # A label that is a name cannot have been numbered anew.
                if kind == WORDNET_ID or as_number(label) is not None:
                    clues[kind][output].update(name.casefold() for name in found)
    shard_names = {index.shard.stem.casefold() for index in indexes}
    names = {}
    for kind, by_output in clues.items():
        if any(len(found) > 1 for found in by_output.values()):
            continue
        named = {output: min(found) for output, found in by_output.items()}
        distinct = set(named.values())
        is_serial = all(
            _NO_CLASS.search(name) or (name in shard_names and name[-1].isdigit())
            for name in distinct
        )
        if len(distinct) >= _LEAST_DISTINCT * len(labels) and (kind == WORDNET_ID or not is_serial):
            names[kind] = named
    return _Split(role, labels, names)


def _check_alike(kind: str, first: _Split, second: _Split) -> None:
    """Refuse two splits in which the same clue goes with other labels."""
    ours, theirs = first.names[kind], second.names[kind]
    output_of = {name: output for output, name in ours.items()}
    is_field = kind.startswith(FIELD) and kind != f"{FIELD}name"
    if len(ours) < 2 or (not is_field and output_of.keys().isdisjoint(theirs.values())):
        return
    # Folders 0 and 1 with the labels 0 and 2 count something else: a new numbering has no gaps.
    if all(name.isdecimal() for name in theirs.values()) and not _is_counted(second):
        return
    remedy = _REMEDY.format(role=second.role)
    if kind.startswith(FIELD) or kind == TEXT:
        remedy = f"To go by those names, set data.label_key={kind.removeprefix(FIELD)}."
    for output, name in theirs.items():
        if name in output_of and ours.get(output) != name:
            raise UsageError(
                f"By {_place(kind)}, the images of {name!r} have the label "
                f"{first.labels[output_of[name]]} in the {first.role} shards and "
                f"{second.labels[output]} in the {second.role} shards. {remedy}"
            )
    for output, name in theirs.items():
        if ours.get(output, name) != name:
            raise UsageError(
                f"By {_place(kind)}, the label {second.labels[output]} is {ours[output]!r} in the "
                f"{first.role} shards and {name!r} in the {second.role} shards. {remedy}"
            )


def _is_confirmed(split: _Split, classes: Sequence[str], source: str) -> bool:
    """Whether the clues are the names of the classes. They must then be the right ones."""
    known = [name.casefold() for name in classes]
    words = {name for name in known if not name.isdecimal()}
    naming = {kind: named for kind, named in split.names.items() if words >= set(named.values())}
    for kind, named in naming.items():
        for output, name in named.items():
            # One name for all the samples, such as `image`, may be a class by chance.
            if name != known[output] and (len(named) > 1 or kind == WORDNET_ID):
                raise UsageError(
                    f"By {source}, the label {split.labels[output]} of the {split.role} shards is "
                    f"{classes[output]!r}, but by {_place(kind)} it is {name!r}. List the classes "
                    f"in the order of the labels, in {split.role}_classes.txt if that is this "
                    "split's own."
                )
    return any(all(known[n] == name for n, name in named.items()) for named in naming.values())


def _check_range(train: _Split, scored: _Split) -> None:
    """Refuse the labels 0, 1 and 2 beside training labels such as 5, 300 and 999."""
    untrained = scored.labels.keys() - train.labels.keys()
    if untrained and len(scored.labels) <= len(train.labels) and _is_counted(scored):
        shown = ", ".join(train.labels[output] for output in sorted(train.labels)[:5])
        raise UsageError(
            f"The {scored.role} shards seem to be numbered anew: their labels count up to "
            f"{scored.labels[max(scored.labels)]} without a gap, and the training labels ({shown}"
            f"{', …' if len(train.labels) > 5 else ''}) lack {len(untrained):,} of them. "
            f"{_REMEDY.format(role=scored.role)}"
        )


def _is_counted(split: _Split) -> bool:
    """Whether the labels run from 0 or 1 without a gap."""
    numbers = {as_number(label) for label in split.labels.values()}
    return numbers == set(range(len(numbers))) or (
        len(numbers) > 1 and numbers == set(range(1, len(numbers) + 1))
    )


def _place(kind: str) -> str:
    if kind.startswith(FIELD):
        return f"the field {kind.removeprefix(FIELD)!r} of .json"
    return "their .txt" if kind == TEXT else "their keys"
