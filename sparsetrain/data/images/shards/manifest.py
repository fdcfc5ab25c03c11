"""The `_info.json` that lies beside shards, and says which there should be."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydantic

from sparsetrain.base.files import read_json
from sparsetrain.data.images.scanning import SPLIT_ROLES
from sparsetrain.data.images.shards.patterns import expanded
from sparsetrain.errors import UsageError

_FILE_NAMES = ("_info.json", "info.json")
_CLASS_FIELD = re.compile(
    r"classes|class_?names|labels|label_?names|names|id2label|label2id|class_to_idx|idx_to_class"
)


class SplitInfo(pydantic.BaseModel):
    filenames: list[str] | str = []
    shard_lengths: list[int] | None = None
    num_samples: int | None = None
    alt_label: str | None = None
    """The field of each sample's JSON that holds this split's labels."""

    @property
    def names(self) -> list[str]:
        given = [self.filenames] if isinstance(self.filenames, str) else self.filenames
        return [name for pattern in given for name in expanded(pattern)]


@dataclass(frozen=True)
class Manifest:
    path: Path
    content: Mapping[str, Any] = field(default_factory=dict)
    splits: Mapping[str, SplitInfo] = field(default_factory=dict)
    """By role."""

    def shards(self, role: str) -> dict[Path, int | None]:
        """The files of a split, each with its number of samples if that is stated."""
        split = self.splits[role]
        paths = [self.path.parent / name for name in split.names]
        lengths = split.shard_lengths or ()
        if len(lengths) != len(paths):
            return dict.fromkeys(paths)
        return dict(zip(paths, lengths, strict=True))

    @property
    def classes(self) -> object:
        """The names of the classes as a list or a mapping, or their number, or None."""
        stated = [value for key, value in self.content.items() if _CLASS_FIELD.fullmatch(key)]
        names = (value for value in stated if value and isinstance(value, list | dict))
        return next(names, None) or self.content.get("num_classes")


def manifest_in(folder: Path) -> Manifest | None:
    path = next((folder / name for name in _FILE_NAMES if (folder / name).is_file()), None)
    if path is None:
        return None
    if not isinstance(content := read_json(path), dict):
        raise UsageError(f"{path} must hold a JSON object, such as one with 'splits'.")
    splits = {}
    stated = content.get("splits")
    for name, split in stated.items() if isinstance(stated, dict) else ():
        if role := SPLIT_ROLES.get(name.lower()):
            fields = {"num_samples": split} if isinstance(split, int) else split
            try:
                splits[role] = SplitInfo.model_validate(fields)
            except pydantic.ValidationError as error:
                fault = error.errors()[0]
                place = ".".join(map(str, ("splits", name, *fault["loc"][:1])))
                raise UsageError(f"{path} has a wrong {place}: {fault['msg']}.") from None
    return Manifest(path, content, splits)
