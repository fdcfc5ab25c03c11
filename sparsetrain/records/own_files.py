"""Writing reports into a folder that may also hold the user's files.

A ledger in the folder has a checksum of each file that sparsetrain wrote there. Only a file that
still matches it is replaced or removed, so a table that the user has edited is safe too.
"""

import hashlib
import json
import os
import warnings
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from sparsetrain.base import files
from sparsetrain.errors import UsageError
from sparsetrain.records.unlisted_files import is_from_first_release

FORMAT = 1
_LEDGER = ".sparsetrain-files.json"


class OwnFiles:
    """Files go by their paths relative to the folder, such as `report/results.csv`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ledger = _read_ledger(folder / _LEDGER)

    def refuse_foreign(self, names: Iterable[str], remedy: str) -> None:
        if foreign := self._foreign(names):
            raise UsageError(f"Nothing was written. {self._described(foreign)} {remedy}")

    def write(self, contents: Mapping[str, bytes], outdated: Collection[str] = ()) -> list[str]:
        """Write `contents`, and remove our files in `outdated`. Returns the names written.

        A file of the user's that is in the way is kept, with a warning.
        """
        if foreign := self._foreign(contents):
            advice = "Kept, and not brought up to date. Move what you need, and run this again."
            warnings.warn(f"{self._described(foreign)} {advice}", stacklevel=2)
        written = {name: data for name, data in contents.items() if name not in foreign}
        # The ledger is saved first, with both checksums, so that a crash disowns no file.
        for name, data in written.items():
            self._ledger[name] = [*filter(None, [self._checksum(name)]), _checksum(data)]
        self._save_ledger()
        for name, data in written.items():
            files.write_bytes(self._folder / name, data)
            self._ledger[name] = [_checksum(data)]
        for name in outdated:
            if name not in contents and self._checksum(name) in self._ledger.pop(name, ()):
                (self._folder / name).unlink()
        self._save_ledger()
        paths = {self._folder / name for name in (*contents, *outdated, _LEDGER)}
        for parent in {path.parent for path in paths}:
            names = {path.name for path in paths if path.parent == parent}
            files.remove_leftovers(parent, names.__contains__)
        return list(written)

    def remove(self, names: Iterable[str]) -> None:
        """Remove those of these files that are still as sparsetrain wrote them."""
        for name in [name for name in names if self._is_free_or_ours(name)]:
            (self._folder / name).unlink(missing_ok=True)

    def _foreign(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self._is_free_or_ours(name)]

    def _is_free_or_ours(self, name: str) -> bool:
        path = self._folder / name
        if not os.path.lexists(path):
            return path.parent.is_dir() or not os.path.lexists(path.parent)
        if (checksum := self._checksum(name)) is None:
            return False
        if name in self._ledger:
            return checksum in self._ledger[name]
        return is_from_first_release(self._folder, name, listed=self._ledger)

    def _checksum(self, name: str) -> str | None:
        """Returns None for anything but a plain file, since sparsetrain writes no links."""
        path = self._folder / name
        return _checksum(path.read_bytes()) if path.is_file() and not path.is_symlink() else None

    def _described(self, foreign: list[str]) -> str:
        paths = ", ".join(str(self._folder / name) for name in foreign)
        return f"In the way, and edited or not written by sparsetrain: {paths}."

    def _save_ledger(self) -> None:
        text = json.dumps({"format": FORMAT, "files": self._ledger}, indent=1, sort_keys=True)
        files.write_text(self._folder / _LEDGER, text + "\n")


def _read_ledger(path: Path) -> dict[str, list[str]]:
    if not os.path.lexists(path):
        return {}
    with suppress(files.DamagedFileError, AttributeError, KeyError, TypeError):
        if (content := files.read_json(path))["format"] == FORMAT:
            return {name: list(checksums) for name, checksums in content["files"].items()}
    raise files.DamagedFileError(
        f"{path} is damaged, or from a newer sparsetrain. It lists the reports that may be "
        "replaced. Delete it, and those reports, to go on."
    )


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
