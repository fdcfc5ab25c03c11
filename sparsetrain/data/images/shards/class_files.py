"""The names of the classes, from the files beside the shards."""

import csv
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from sparsetrain.base.files import read_json, read_text
from sparsetrain.data.images.scanning import SPLIT_ROLES
from sparsetrain.data.images.shards.finding import ShardFiles, home_of
from sparsetrain.data.images.shards.manifest import Manifest, manifest_in
from sparsetrain.data.renumbering import composed
from sparsetrain.errors import UsageError

_KNOWN_NAMES = (
    *("classes.txt", "classnames.txt", "class_names.txt", "labels.txt", "synsets.txt"),
    *("classes.json", "class_names.json"),
)
_NUMBER_FIRST = re.compile(r"\{?\"?(?P<number>[0-9]+)\"?\s*[,;:|\s]\s*(?P<name>.+)")
_NUMBER_LAST = re.compile(r"(?P<name>.+?)\s*[,;:|\s]\s*\"?(?P<number>[0-9]+)\"?")
_WITH_WORDNET_ID = re.compile(r"(n[0-9]{8})[\s,;:].*")
_IMAGE_NAME = re.compile(r"\.(jpe?g|png|webp|bmp|tiff?)\b", re.IGNORECASE)
_PADDING = " \t,;"
_MOST_HEADINGS = 3


@dataclass(frozen=True)
class ClassFile:
    """Two are equal if they number the same classes in the same way."""

    path: Path = field(compare=False)
    names: list[str]
    first_number: int | None = None
    """The label of the first class, if the file numbers them."""


@dataclass(frozen=True)
class ClassFiles:
    main: ClassFile | None
    """The one whose classes are the dataset's."""
    others: Mapping[Path, ClassFile] = field(default_factory=dict)
    """For each shard that is numbered in another way, the file that says how."""
    are_by_split: bool = False
    """Whether each split has a file of its own."""


def class_files(found: ShardFiles, chosen: str | None) -> ClassFiles:
    """Find the file that is nearest to each shard. `chosen` replaces one that they all share."""
    given = None if chosen is None else Path(chosen).expanduser()
    if given is not None and not given.is_file():
        raise UsageError(f"The file of class names {given} does not exist.")
    nearest, read = cache(_nearest), cache(_read)
    roles = {shard: role for role, shards in found.by_role.items() for shard in shards}
    paths = {shard: nearest(shard.parent, found.folder, role) for shard, role in roles.items()}
    if given is not None and len(set(paths.values())) == 1:
        return ClassFiles(read(given))
    files = {shard: read(path) for shard, path in paths.items() if path}
    if not files:
        return ClassFiles(None)
    training = [file for shard, file in files.items() if roles[shard] == "train"]
    main = max(training or files.values(), key=lambda file: len(file.names))
    others = {shard: file for shard, file in files.items() if file != main}
    bare = [shard for shard in paths if shard not in files]
    uses = {(path, roles[shard]) for shard, path in paths.items()}
    are_by_split = not bare and len(uses) == len(set(paths.values()))
    if given is not None:
        is_shared = not others and (training or not bare)
        return ClassFiles(read(given), {} if is_shared else files, are_by_split)
    if others and bare:
        raise UsageError(
            f"{main.path} and {next(iter(others.values())).path} number the classes in two ways, "
            f"and nothing says which holds for {bare[0]}. Put a file of its classes beside it."
        )
    return ClassFiles(main, others, are_by_split)


def _nearest(folder: Path, dataset: Path, role: str) -> Path | None:
    """Look from a shard's folder up to that of its dataset."""
    top = dataset
    if os.path.relpath(folder, dataset).startswith(os.pardir):  # It is of another dataset.
        splits = (up for up in (folder, *folder.parents[:1]) if up.name.lower() in SPLIT_ROLES)
        top = home_of(next(splits, folder))
    steps = Path(os.path.relpath(folder, top))
    folders = [*(top / step for step in (steps, *steps.parents)), dataset]
    return next(filter(None, (_file_in(place, role) for place in folders)), None)


def _file_in(folder: Path, role: str) -> Path | None:
    """A split's own file, such as `val_classes.txt`, comes before one for all splits."""
    own = [
        folder / name
        for word in SPLIT_ROLES
        if SPLIT_ROLES[word] == role
        for stem, ending in (known.split(".") for known in _KNOWN_NAMES if "class" in known)
        for joint in "_-."
        for name in (f"{word}{joint}{stem}.{ending}", f"{stem}{joint}{word}.{ending}")
    ]
    manifest = manifest_in(folder)
    stating = [manifest.path] if manifest and isinstance(manifest.classes, list | dict) else []
    paths = [*own, *stating, *(folder / name for name in _KNOWN_NAMES)]
    return next((path for path in paths if path.is_file() and not _lists_samples(path)), None)


def _lists_samples(path: Path) -> bool:
    """A `labels.txt` may have a line for each image, and not for each class."""
    if path.name != "labels.txt" or not (lines := read_text(path).strip().splitlines()):
        return False
    return bool(_IMAGE_NAME.search(lines[-1])) or 2 * len(set(lines)) <= len(lines)


def _read(path: Path) -> ClassFile:
    if path.suffix.lower() == ".json":
        content = read_json(path)
        inner = Manifest(path, content).classes if isinstance(content, dict) else None
        return _from_json(inner if isinstance(inner, list | dict) else content, path)
    lines = [line.strip().strip(_PADDING) for line in read_text(path).split("\n")]
    lines = [line for line in lines if line and not line.startswith("# ")]
    if not lines:
        raise UsageError(f"{path} names no classes. Write one name on each line.")
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        matches = [pattern.fullmatch(line) for line in lines]
        rows = [(int(row["number"]), _unquoted(row["name"])) for row in matches if row]
        is_table = all(matches[min(_MOST_HEADINGS, len(lines) - len(rows)) :])
        # `1 star` and `2 stars`, or `class 0` and `class 1`, are names and no table.
        has_names = 2 * len({name.rstrip("s") for _, name in rows}) > len(rows) > 1
        if is_table and has_names and (numbered := _numbered(rows, path)):
            return numbered
        if is_table and has_names and all(re.search(r"[,;:|\t]", line) for line in lines):
            raise _misnumbered(path)
    return ClassFile(path, [_plain(_unquoted(line)) for line in lines])


def _from_json(stated: object, path: Path) -> ClassFile:
    if isinstance(stated, list) and stated and all(isinstance(n, str | int) for n in stated):
        return ClassFile(path, [_plain(str(name)) for name in stated])
    if isinstance(stated, Mapping) and stated:
        if all(isinstance(number, int) for number in stated.values()):
            rows = [(number, name) for name, number in stated.items()]
        else:  # ImageNet's usual file has a WordNet id and a word for each number.
            names = {key: v[0] if v and isinstance(v, list) else v for key, v in stated.items()}
            rows = [(int(key), n) for key, n in names.items() if key.isdecimal()]
        if len(rows) == len(stated) and all(isinstance(name, str) for _, name in rows):
            if (numbered := _numbered(rows, path)) is None:
                raise _misnumbered(path)
            return numbered
    raise UsageError(
        f"The classes in {path} must be a list of names, or map numbers to names or the reverse."
    )


def _numbered(rows: Sequence[tuple[int, str]], path: Path) -> ClassFile | None:
    numbers = sorted(number for number, _ in rows)
    if numbers[0] > 1 or numbers != list(range(numbers[0], numbers[0] + len(rows))):
        return None
    return ClassFile(path, [_plain(name) for _, name in sorted(rows)], numbers[0])


def _misnumbered(path: Path) -> UsageError:
    return UsageError(f"{path} must number its classes from 0 or 1, with no gap and none twice.")


def _unquoted(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] == '"'
    return next(csv.reader([text]))[0] if is_quoted else text


def _plain(name: str) -> str:
    """A class as `data=imagenet` calls it, if its WordNet id is followed by words."""
    name = composed(name.strip())
    return match[1] if (match := _WITH_WORDNET_ID.fullmatch(name)) else name
