"""A split's image files with their labels, and checksums of them."""

import math
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from sparsetrain.base.files import checksum
from sparsetrain.data.images.decoding import ImageFile, WhiteLevels
from sparsetrain.data.images.file_digests import file_digests
from sparsetrain.errors import UsageError, refuse_in_new_runs, suggest

_MOST_FILES_READ, _MOST_BYTES_READ = 5_000, 500_000_000

ClassFiles = dict[str, list[str]]
"""For each class name, its images' paths relative to the split's folder."""


class LabelledImages(Protocol):
    """Image files with their labels, in a folder or in shards."""

    @property
    def labels(self) -> Tensor: ...

    @property
    def whites(self) -> WhiteLevels: ...

    @property
    def digests(self) -> Tensor: ...

    @property
    def contents_checksum(self) -> str: ...

    def path(self, index: int) -> ImageFile: ...

    def sample(self, count: int) -> Sequence[ImageFile]: ...

    def subset(self, indices: Tensor) -> "LabelledImages": ...

    def fingerprint(self) -> str: ...


@dataclass(frozen=True, eq=False)
class Listing:
    """A split's files and labels.

    The names are one array, not a million strings, which each worker process would copy.
    """

    folder: Path
    names: npt.NDArray[np.bytes_]
    labels: Tensor
    cache: Path | None = None
    """The folder in which the files' digests are remembered, if not the usual one."""
    whites: WhiteLevels = field(default_factory=WhiteLevels)
    """Shared by the splits of a dataset."""

    def path(self, index: int) -> str:
        return str(self.folder / os.fsdecode(self.names[index]))

    def sample(self, count: int) -> list[str]:
        """The paths of about `count` files, evenly spread."""
        size = len(self.labels)
        return [self.path(index) for index in range(0, size, max(1, size // count))]

    def subset(self, indices: Tensor) -> "Listing":
        return replace(self, names=self.names[indices.numpy()], labels=self.labels[indices])

    def fingerprint(self) -> str:
        return checksum([torch.from_numpy(self.names.view(np.uint8)), self.labels])

    @cached_property
    def digests(self) -> Tensor:
        paths = [f"{self.folder}/{os.fsdecode(name)}" for name in self.names]
        return file_digests(paths, self.folder, self.cache)

    @cached_property
    def contents_checksum(self) -> str:
        """A checksum of every file's size, and of the bytes of an even sample of the files."""
        folder = os.fsencode(self.folder) + b"/"
        try:
            sizes = np.fromiter((os.stat(folder + name).st_size for name in self.names), np.int64)  # noqa: PTH116
        except OSError as error:
            place = os.fsdecode(error.filename)
            raise UsageError(f"{place} cannot be read: {error.strerror}.") from None
        stride = math.ceil(max(len(sizes) / _MOST_FILES_READ, sizes.sum() / _MOST_BYTES_READ, 1))
        value = zlib.crc32(sizes.data)
        for index in range(0, len(sizes), stride):
            value = zlib.crc32(Path(self.path(index)).read_bytes(), value)
        return f"{value:08x}"


def check_class_names(names: Sequence[str], place: object) -> None:
    """Refuse class folders that are one class in two spellings, or hold unlabelled images."""
    spellings: dict[str, str] = {}
    for name in names:
        plain = re.sub(r"^(-?\d+)\.0+$", r"\1", name.strip())
        if (other := spellings.setdefault(plain, name)) != name:
            refuse_in_new_runs(
                f"{place} has the class folders {other!r} and {name!r}. Merge them, or rename one "
                "if they are two classes."
            )
    negative = [name for name in spellings if re.fullmatch(r"-\d+", name)]
    if negative == ["-1"] and spellings.keys() not in ({"-1", "1"}, {"-1", "+1"}):
        refuse_in_new_runs(
            f"{place} has the class folder {spellings['-1']!r}, which usually marks images that "
            "have no label. Move it away, or rename it if it is a class."
        )


def make_listing(
    folder: Path, files: ClassFiles, labels: Mapping[str, int], whites: WhiteLevels
) -> Listing:
    """List a split's files. Labels go by class name, so a class that it lacks shifts none."""
    if unknown := [name for name in files if name not in labels]:
        raise UsageError(
            f"{folder} has the class {unknown[0]!r}, which the training split lacks. "
            f"{suggest(unknown[0], labels)}"
        )
    classes = sorted(files)
    names = np.array([os.fsencode(file) for name in classes for file in files[name]])
    counts = torch.tensor([len(files[name]) for name in classes])
    numbers = torch.tensor([labels[name] for name in classes]).repeat_interleave(counts)
    return Listing(folder, names, numbers, whites=whites)
