"""Finding the splits, classes and image files under a folder."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from sparsetrain.data.images.decoding import holds_image, image_extensions
from sparsetrain.data.images.listing import ClassFiles
from sparsetrain.data.renumbering import composed
from sparsetrain.errors import UsageError

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


#: Files of these kinds lie beside images by the million, and are not opened to see what they are.
_SIDECARS = (".txt", ".xml", ".json", ".csv", ".md", ".yaml", ".npy", ".mat", ".pt")


_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".xz", ".bz2", ".7z", ".rar")


logger = logging.getLogger(__name__)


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


@dataclass
class SplitFiles:
    """What a split's folder holds."""

    by_class: ClassFiles = field(default_factory=dict)
    loose: list[str] = field(default_factory=list)
    """The images that are in no class folder, in name order."""
    passed_over: Counter[str] = field(default_factory=Counter)
    """How many other files and folders there are of each kind, such as `.txt files`."""


def scan_split(split: Path) -> SplitFiles:
    """List a split's images. Every subfolder that holds images is a class."""
    found = SplitFiles()
    for entry in _entries(str(split), found.passed_over):
        if not entry.is_dir():
            found.loose.append(entry.name)
        elif files := sorted(_images_below(entry, f"{entry.name}/", found.passed_over)):
            found.by_class.setdefault(composed(entry.name), []).extend(files)
        else:
            found.passed_over["folders without images"] += 1
    return found


def _images_below(folder: os.DirEntry[str], prefix: str, others: Counter[str]) -> Iterator[str]:
    path = Path(folder.path)
    if folder.is_symlink() and path.parent.resolve().is_relative_to(path.resolve()):
        raise UsageError(f"The link {folder.path} leads to a folder that holds it. Remove it.")
    for entry in _entries(folder.path, others):
        if entry.is_dir():
            yield from _images_below(entry, f"{prefix}{entry.name}/", others)
        else:
            yield prefix + entry.name


def _entries(folder: str, others: Counter[str]) -> list[os.DirEntry[str]]:
    """A folder's images and subfolders, in name order. The rest is counted in `others`."""
    kept = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_hidden(entry.name):
                others["hidden files and folders"] += 1
            elif _is_image(entry) or entry.is_dir():
                kept.append(entry)
            else:
                others[f"{Path(entry.name).suffix.lower() or 'other'} files"] += 1
    return sorted(kept, key=lambda entry: entry.name)


def _is_image(entry: os.DirEntry[str]) -> bool:
    name = entry.name.lower()
    if name.endswith(_SIDECARS):
        return False
    _check_leads_somewhere(entry)
    return entry.is_file() and (name.endswith(image_extensions()) or holds_image(entry.path))


def _check_leads_somewhere(link: Path | os.DirEntry[str]) -> None:
    if link.is_symlink() and not (path := Path(link)).exists():
        raise UsageError(
            f"The link {path} leads to {path.readlink()}, which does not exist. Mend or remove it."
        )


def _splits_in(folder: Path) -> dict[str, Path]:
    for path in folder.iterdir():
        if path.name.lower() in _SPLITS:
            _check_leads_somewhere(path)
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


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")
