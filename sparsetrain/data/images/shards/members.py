"""The files inside one shard, and how they make up samples."""

import posixpath
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from sparsetrain.base.files import DamagedFileError
from sparsetrain.data.digests import digest
from sparsetrain.data.images.decoding import image_extensions
from sparsetrain.errors import UsageError

#: The endings of the members that may hold a label, the most usual first.
LABEL_ENDINGS = ("cls", "cls2", "class", "label", "json", "txt")
#: How the files of each compression begin, and the command that undoes it.
_COMPRESSIONS = {
    b"\x1f\x8b": "gunzip",
    b"BZh9": "bunzip2",
    b"\xfd7zXZ": "unxz",
    b"\x28\xb5\x2f\xfd": "unzstd",
    b"\x04\x22\x4d\x18": "unlz4",
}
#: A tar file ends in two empty blocks, and is then padded to a whole record.
_LONGEST_END = 2 * tarfile.BLOCKSIZE + tarfile.RECORDSIZE
_AGAIN = "Download or write it again."


class Member(NamedTuple):
    name: str
    offset: int
    size: int


Sample = dict[str, Member]
"""The members that share a key, by what follows the key in lower case, such as `jpg`."""


@dataclass(frozen=True)
class PackedImage:
    """An image at a known place in a shard."""

    shard: Path
    offset: int
    size: int
    digest: int

    def read_bytes(self) -> bytes:
        try:
            with self.shard.open("rb") as file:
                file.seek(self.offset)
                content = file.read(self.size)
        except OSError as error:
            raise unreadable(self.shard, error) from None
        if digest(content) != self.digest:
            raise DamagedFileError(
                f"{self.shard} has changed since it was indexed. Restore it, and resume the run."
            )
        return content

    def __str__(self) -> str:
        # Only a message needs the name, so it is looked up here and not kept for a million images.
        with self.shard.open("rb") as file:
            names = [m.name for m in members_in(file, self.shard) if m.offset == self.offset]
        return f"{names[0] if names else 'An image'} in {self.shard}"


def unreadable(shard: Path, error: OSError) -> UsageError:
    return UsageError(f"{shard} cannot be read: {error.strerror}.")


def members_in(file: BinaryIO, shard: Path) -> list[Member]:
    """List the files in a shard, once it is known to be a whole, uncompressed tar file."""
    members: dict[str, Member] = {}
    for entry in _entries(file, shard):
        name = posixpath.normpath(entry.name)
        if entry.isdir():
            continue
        if entry.islnk() and (target := members.get(posixpath.normpath(entry.linkname))):
            member = target._replace(name=name)  # tar stores the content of hard links once.
        elif entry.isreg() and not entry.issparse():
            member = Member(name, entry.offset_data, entry.size)
        else:
            raise UsageError(
                f"{shard} does not hold the content of {name}, which is a link or a special file. "
                "Write it again, with tar --dereference and without --sparse."
            )
        if members.setdefault(name, member) is not member and not _is_metadata(name):
            raise UsageError(
                f"{shard} holds {name} twice, so it is not known which label goes with which "
                "image. Write it again, with a key of its own for each sample."
            )
    return [member for name, member in members.items() if not _is_metadata(name)]


def samples_of(members: list[Member]) -> dict[str, Sample]:
    """Group members by key, wherever they lie in the shard.

    A key ends at the first dot of a file's name, as in WebDataset. But `a.1.jpg` with `a.1.cls`
    is plainly a sample too, so a key runs on as far as an image and its label agree.
    """
    parts = [member.name.rpartition(".") for member in members]
    labelled = {stem for stem, _, ending in parts if ending.lower() in LABEL_ENDINGS}
    long_keys = {
        stem
        for stem, dot, ending in parts
        if is_image(ending) and (stem in labelled or stem + dot + ending in labelled)
    }
    samples: dict[str, Sample] = {}
    for member in members:
        folder, slash, name = member.name.rpartition("/")
        key = name
        while "." in key:
            key = key.rpartition(".")[0]
            if folder + slash + key in long_keys:
                break
        sample = samples.setdefault(folder + slash + key, {})
        suffix = name[len(key) + 1 :]
        sample[suffix if suffix.lower() in sample else suffix.lower()] = member
    return samples


def is_image(suffix: str) -> bool:
    return f".{suffix.lower()}".endswith(image_extensions())


def _is_metadata(name: str) -> bool:
    """Whether macOS, a file manager or WebDataset itself has added this file."""
    base = posixpath.basename(name)
    is_webdatasets = name.startswith("__") and name.partition("/")[0].endswith("__")
    return base.startswith(".") or base == "Thumbs.db" or "__MACOSX/" in name or is_webdatasets


def _entries(file: BinaryIO, shard: Path) -> Iterator[tarfile.TarInfo]:
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
            yield from archive
            end = archive.offset
    except tarfile.TarError:
        file.seek(0)
        raise _not_a_whole_tar(file.read(tarfile.BLOCKSIZE), shard) from None
    # tarfile stops without a word at a header that is missing, cut short or blank.
    file.seek(end)
    rest = file.read(_LONGEST_END + 1)
    if len(rest) < tarfile.BLOCKSIZE:
        raise DamagedFileError(f"{shard} is truncated, or is still being written. {_AGAIN}")
    if len(rest) > _LONGEST_END or any(rest):
        raise DamagedFileError(
            f"{shard} is damaged after {end:,} of its {shard.stat().st_size:,} bytes. It may be "
            f"partly downloaded, or be several tar files joined by cat. {_AGAIN}"
        )


def _not_a_whole_tar(start: bytes, shard: Path) -> UsageError:
    for magic, command in _COMPRESSIONS.items():
        if start.startswith(magic):
            return UsageError(
                f"{shard} is compressed, so its images cannot be read in random order. Decompress "
                f"the shards with {command}, and leave them as .tar files. They will hardly grow."
            )
    if start.startswith(b"version https://git-lfs"):
        return UsageError(f"{shard} is a Git LFS pointer. Fetch the shards with git lfs pull.")
    if start[257:262] == b"ustar":
        return DamagedFileError(f"{shard} is truncated, or is still being written. {_AGAIN}")
    found = f"is no tar file: it begins with {start[:40]!r}" if start else "is empty"
    return DamagedFileError(f"{shard} {found}. {_AGAIN}")
