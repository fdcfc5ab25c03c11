"""Paths with braces and wildcards, such as `train-{0000..1023}.tar`."""

import fnmatch
import glob
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from sparsetrain.errors import UsageError

_RANGE = re.compile(r"([0-9]+)\.\.([0-9]+)")
_INNERMOST_BRACES = re.compile(r"\{([^{}]*)\}")
_MOST_NAMES = 1_000_000


@dataclass(frozen=True)
class Pattern:
    """The shards that the user has asked for."""

    folder: Path
    """The part of the path that exists as it is written."""
    names: frozenset[str]
    """Below `folder`, with braces expanded."""
    globs: frozenset[str]

    @classmethod
    def of(cls, text: str, base: Path) -> "Pattern":
        if re.match(r"pipe:|[a-z0-9]+://", text):
            raise UsageError(
                "Shards are read in random order, so they must be files and not addresses or "
                "pipes. Download them or mount their storage, and give that folder."
            )
        path = base / Path(text).expanduser()
        if os.path.lexists(path):
            return cls(path.parent, frozenset([path.name]), frozenset())
        # os.path's answer for a name that is too long is False, and that of pathlib an error.
        folder = next(parent for parent in path.parents if os.path.isdir(parent))  # noqa: PTH112
        names = set(expanded(str(path.relative_to(folder))))
        globs = {name for name in names if re.search(r"[*?\[]", name)}
        return cls(folder, frozenset(names - globs), frozenset(globs))

    def paths(self) -> list[Path]:
        """Those that are named, whether or not they exist, and those that match."""
        found = set(self.names)
        for wildcard in self.globs:
            matches = glob.glob(wildcard, root_dir=self.folder, recursive=True)  # noqa: PTH207
            if not matches:
                raise UsageError(f"No file matches {self.folder / wildcard}.")
            found.update(matches)
        return [self.folder / name for name in sorted(found)]

    def covers(self, path: Path) -> bool:
        """Whether a file, or a folder that holds it, is among those that were asked for."""
        if not path.is_relative_to(self.folder):
            return False
        below = path.relative_to(self.folder)
        return any(
            str(part) in self.names
            or any(fnmatch.fnmatchcase(str(part), g.replace("**/", "*")) for g in self.globs)
            for part in (below, *below.parents)
        )


def expanded(text: str) -> list[str]:
    """Expand `{08..11}` and `{train,val}`, also one within another, as a shell does."""
    if len(pieces := _INNERMOST_BRACES.split(text)) == 1:
        return [text]
    choices = [[piece] if n % 2 == 0 else list(_choices(piece)) for n, piece in enumerate(pieces)]
    if math.prod(map(len, choices)) > _MOST_NAMES:
        raise UsageError(f"{text} names more than {_MOST_NAMES:,} files. Give their folder.")
    names = (name for parts in product(*choices) for name in expanded("".join(parts)))
    return list(dict.fromkeys(names))


def _choices(inside: str) -> Iterator[str]:
    if (bounds := _RANGE.fullmatch(inside)) is None:
        yield from inside.split(",")
        return
    first, last = sorted(map(int, bounds.groups()))
    is_padded = any(len(bound) > 1 and bound[0] == "0" for bound in bounds.groups())
    width = max(map(len, bounds.groups())) if is_padded else 0
    for number in range(first, min(last, first + _MOST_NAMES) + 1):
        yield str(number).zfill(width)
