"""Writing reports and exports into a folder that may also hold the user's files.

A ledger in the folder has a checksum of each file that sparsetrain wrote there. Only a file that
still matches it is replaced or removed, so a table that the user has edited is safe too. In a
folder without a ledger, our reports are known by their form and time.

Other files are known to be ours in other ways. A checkpoint, a stage's tensors and an export from
Python have sparsetrain's metadata. An offline wandb run has the run's id. A leftover
`.NAME.PID.partial` lies where we write `NAME`, and its process is gone.
"""

import hashlib
import io
import json
import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from sparsetrain.base import files
from sparsetrain.errors import UsageError, warn
from sparsetrain.records import migrations

FORMAT = 1
_LEDGER = ".sparsetrain-files.json"
Content = bytes | Path
"""What a file is to hold, or another file that holds it."""


class OwnFiles:
    """Files go by their paths relative to the folder, such as `report/results.csv`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ledger = _read_ledger(folder / _LEDGER)

    @property
    def names(self) -> list[str]:
        """The files that sparsetrain has written here, whatever has become of them."""
        return list(self._ledger)

    def refuse_foreign(self, names: Iterable[str], remedy: str) -> None:
        if foreign := self._foreign(names):
            raise UsageError(f"Nothing was written. {self._described(foreign)} {remedy}")

    def write(self, contents: Mapping[str, Content], outdated: Collection[str] = ()) -> list[str]:
        """Write `contents`, and remove our files in `outdated`. Returns the names written.

        A file of the user's that is in the way is kept, with a warning.
        """
        new = {name: _checksum(content) for name, content in contents.items()}
        old = {name: self._checksum(name) for name in contents}
        if foreign := self._foreign(name for name in contents if old[name] != new[name]):
            advice = "Kept, and not brought up to date. Move what you need, and run this again."
            warn(f"{self._described(foreign)} {advice}")
        written = [name for name in contents if name not in foreign]
        # The ledger is saved first, with both checksums, so that a crash disowns no file.
        for name in written:
            self._ledger[name] = [*filter(None, [old[name]]), new[name]]
        self._save_ledger()
        for name in written:
            with _opened(contents[name]) as source, files.atomic(self._folder / name) as file:
                shutil.copyfileobj(source, file)
            self._ledger[name] = [new[name]]
        for name in outdated:
            if name not in contents and self._checksum(name) in self._ledger.pop(name, ()):
                (self._folder / name).unlink()
        self._save_ledger()
        paths = {self._folder / name for name in (*contents, *outdated, _LEDGER)}
        for parent in {path.parent for path in paths}:
            names = {path.name for path in paths if path.parent == parent}
            files.remove_leftovers(parent, names.__contains__)
        return written

    def unchanged(self, names: Iterable[str]) -> list[str]:
        """Those of these files that exist, and are still as sparsetrain wrote them."""
        return [n for n in names if (self._folder / n).exists() and self._is_free_or_ours(n)]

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
        return migrations.is_unlisted_report(self._folder, name, listed=self._ledger)

    def _checksum(self, name: str) -> str | None:
        """Returns None for anything but a plain file, since sparsetrain writes no links."""
        path = self._folder / name
        return _checksum(path) if path.is_file() and not path.is_symlink() else None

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
        f"{path} is damaged, or from a newer sparsetrain. It lists the reports and exports that "
        "may be replaced. Delete it, and those, to go on."
    )


def _checksum(content: Content) -> str:
    digest = hashlib.sha256()
    with _opened(content) as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()[:16]


def _opened(content: Content) -> BinaryIO:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")
