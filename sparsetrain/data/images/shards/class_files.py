"""The names of the classes, from a file beside the shards."""

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sparsetrain.base.files import read_json, read_text
from sparsetrain.data.images.shards.finding import ShardFiles
from sparsetrain.data.images.shards.manifest import Manifest
from sparsetrain.data.renumbering import composed
from sparsetrain.errors import UsageError

_KNOWN_NAMES = (
    *("classes.txt", "classnames.txt", "class_names.txt", "labels.txt", "synsets.txt"),
    *("classes.json", "class_names.json"),
)
_NUMBER_FIRST = re.compile(r"\{?\"?(?P<number>[0-9]+)\"?\s*[,;:|\s]\s*(?P<name>.+)")
_NUMBER_LAST = re.compile(r"(?P<name>.+?)\s*[,;:|\s]\s*\"?(?P<number>[0-9]+)\"?")
_WITH_WORDNET_ID = re.compile(r"(n[0-9]{8})[\s,;:].*")
_PADDING = " \t,;"
_MOST_HEADINGS = 3


@dataclass(frozen=True)
class ClassFile:
    path: Path
    names: list[str]
    first_number: int | None = None
    """The label of the first class, if the file numbers them."""


def class_file(found: ShardFiles, chosen: str | None) -> ClassFile | None:
    if chosen is not None:
        if not (path := Path(chosen).expanduser()).is_file():
            raise UsageError(f"The file of class names {path} does not exist.")
        return _read(path)
    if found.manifest and isinstance(stated := found.manifest.classes, list | dict):
        return _from_json(stated, found.manifest.path)
    paths = (found.folder / name for name in _KNOWN_NAMES)
    return next((_read(path) for path in paths if path.is_file()), None)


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
