"""Finding the splits, classes and image files under a folder."""

import logging
import os
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from sparsetrain.data.images.decoding import EXTENSIONS
from sparsetrain.errors import UsageError, suggest
from sparsetrain.files import checksum

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".xz", ".bz2", ".7z", ".rar")
logger = logging.getLogger(__name__)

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

    def path(self, index: int) -> str:
        return str(self.folder / os.fsdecode(self.names[index]))

    def subset(self, indices: Tensor) -> "Listing":
        return Listing(self.folder, self.names[indices.numpy()], self.labels[indices])

    def fingerprint(self) -> str:
        return checksum([torch.from_numpy(self.names.view(np.uint8)), self.labels])


def make_listing(folder: Path, files: ClassFiles, labels: Mapping[str, int]) -> Listing:
    """Labels go by class name, so a class that one split lacks shifts nothing."""
    for name in files:
        if name not in labels:
            raise UsageError(
                f"{folder} has the class {name!r}, which the training split lacks. "
                f"{suggest(name, labels)}"
            )
    classes = sorted(files)
    names = np.array([os.fsencode(file) for name in classes for file in files[name]])
    counts = torch.tensor([len(files[name]) for name in classes])
    return Listing(
        folder, names, torch.tensor([labels[n] for n in classes]).repeat_interleave(counts)
    )


def find_splits(root: str | None) -> dict[str, Path]:
    """The `train`, `val` and `test` folders, also when `root` is a level too high or too low."""
    if root is None:
        raise UsageError("Set data.root to the folder that holds train and val or test.")
    given = Path(root).expanduser()
    if not given.exists():
        raise UsageError(f"The folder {given} does not exist. Point data.root at your data.")
    if given.is_file():
        raise UsageError(f"{given} is a file. If it is an archive, unpack it and give the folder.")
    if splits := _splits_in(given):
        return splits
    if given.absolute().name.lower() in _SPLITS:
        candidates = [given.absolute().parent]
    else:
        below = [*_subfolders(given), given / "Data/CLS-LOC", given / "ILSVRC/Data/CLS-LOC"]
        candidates = [folder for folder in below if folder.is_dir() and _splits_in(folder)]
    if len(candidates) > 1:
        names = ", ".join(map(str, candidates))
        raise UsageError(f"{given} holds several datasets. Set data.root to one of: {names}.")
    if not candidates:
        raise UsageError(f"{given} has no train, val or test folder. {layout_advice(given)}")
    logger.info("%s has no train, val or test folder, so using %s.", given, candidates[0])
    return _splits_in(candidates[0])


def layout_advice(folder: Path) -> str:
    archives = sorted(p.name for p in folder.iterdir() if p.suffix.lower() in _ARCHIVES)
    if archives:
        return f"It holds archives, such as {archives[0]}: unpack them first."
    return "The layout is ROOT/train/CLASS/image.jpg, and the same under val or test."


def class_files(split: Path) -> ClassFiles:
    """Every subfolder that holds images is a class."""
    found: ClassFiles = {}
    for folder in _subfolders(split):
        if files := sorted(_images_below(str(folder), f"{folder.name}/")):
            # macOS and Linux spell the same accent differently.
            found.setdefault(unicodedata.normalize("NFC", folder.name), []).extend(files)
    return found


def loose_images(split: Path) -> list[str]:
    with os.scandir(split) as entries:
        return sorted(entry.name for entry in entries if _is_image(entry))


def _splits_in(folder: Path) -> dict[str, Path]:
    splits: dict[str, Path] = {}
    for path in _subfolders(folder):
        if role := _SPLITS.get(path.name.lower()):
            if role in splits:
                raise UsageError(f"Both {splits[role]} and {path} could be the {role} split.")
            splits[role] = path
    return splits


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(e.path) for e in entries if not _is_hidden(e.name) and e.is_dir())


def _images_below(folder: str, prefix: str) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_image(entry):
                yield prefix + entry.name
            elif not _is_hidden(entry.name) and entry.is_dir():
                yield from _images_below(entry.path, f"{prefix}{entry.name}/")


def _is_image(entry: os.DirEntry[str]) -> bool:
    named_so = entry.name.lower().endswith(EXTENSIONS) and not _is_hidden(entry.name)
    # Not is_file(): a dangling link must be reported when read, not dropped from the data.
    return named_so and not entry.is_dir()


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")
