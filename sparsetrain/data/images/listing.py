"""A split's image files with their labels, and checksums of them."""

import math
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from sparsetrain.base.files import checksum
from sparsetrain.data.images.file_digests import file_digests
from sparsetrain.errors import UsageError, suggest

_MOST_FILES_READ, _MOST_BYTES_READ = 5_000, 500_000_000

ClassFiles = dict[str, list[str]]
"""For each class name, its images' paths relative to the split's folder."""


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

    def path(self, index: int) -> str:
        return str(self.folder / os.fsdecode(self.names[index]))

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
        sizes = np.fromiter((os.stat(folder + name).st_size for name in self.names), np.int64)  # noqa: PTH116
        stride = math.ceil(max(len(sizes) / _MOST_FILES_READ, sizes.sum() / _MOST_BYTES_READ, 1))
        value = zlib.crc32(sizes.data)
        for index in range(0, len(sizes), stride):
            value = zlib.crc32(Path(self.path(index)).read_bytes(), value)
        return f"{value:08x}"


def make_listing(folder: Path, files: ClassFiles, labels: Mapping[str, int]) -> Listing:
    """List a split's files. Labels go by class name, so a class that it lacks shifts none."""
    if unknown := [name for name in files if name not in labels]:
        raise UsageError(
            f"{folder} has the class {unknown[0]!r}, which the training split lacks. "
            f"{suggest(unknown[0], labels)}"
        )
    classes = sorted(files)
    names = np.array([os.fsencode(file) for name in classes for file in files[name]])
    counts = torch.tensor([len(files[name]) for name in classes])
    return Listing(
        folder, names, torch.tensor([labels[n] for n in classes]).repeat_interleave(counts)
    )
