"""Finding the splits, classes and image files under a folder."""

import logging
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import torch

from sparsetrain.data.images.caching import cache_file, one_at_a_time, recalled, remember, stamp
from sparsetrain.data.images.decoding import holds_image, image_extensions
from sparsetrain.data.images.listing import ClassFiles
from sparsetrain.data.renumbering import composed
from sparsetrain.errors import UsageError

SPLIT_ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


#: Files of these kinds lie beside images by the million, and are not opened to see what they are.
_SIDECARS = (".txt", ".xml", ".json", ".csv", ".md", ".yaml", ".npy", ".mat", ".pt")


_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".xz", ".bz2", ".7z", ".rar")
#: Fewer files than this are listed again in no time.
_FEWEST_REMEMBERED = 2_000
#: A folder that has changed this lately could change again within the same tick of its clock.
_SETTLED_SECONDS = 2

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
    if given.absolute().name.lower() in SPLIT_ROLES:
        candidates = [given.absolute().parent]
    else:
        below = [*subfolders(given), given / "Data/CLS-LOC", given / "ILSVRC/Data/CLS-LOC"]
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
        return (
            f"It holds archives, such as {archives[0]}: unpack them first. If they are "
            "WebDataset's, use data=shards."
        )
    return "The layout is ROOT/train/CLASS/image.jpg, and the same under val or test."


@dataclass
class SplitFiles:
    """What a split's folder holds."""

    by_class: ClassFiles = field(default_factory=dict)
    loose: list[str] = field(default_factory=list)
    """The images that are in no class folder, in name order."""
    passed_over: Counter[str] = field(default_factory=Counter)
    """How many other files and folders there are of each kind, such as `.txt files`."""
    stamps: dict[str, str] = field(default_factory=dict)
    """Those of every folder, and of every file that was judged by its content."""


def scan_split(split: Path, cache: Path) -> SplitFiles:
    """List a split's images. Every subfolder that holds images is a class.

    One process lists a large split. Other ranks and later runs take its list, for as long as no
    folder has changed.
    """
    cached = cache_file(
        cache, "listing", [str(split.resolve()), str(split), *sorted(image_extensions())]
    )
    if found := _remembered(cached):
        return found
    with one_at_a_time(cached, f"listing {split}"):
        if found := _remembered(cached):
            return found
        started = time.time()
        found = _scanned(split)
        names = [*found.loose, *(name for files in found.by_class.values() for name in files)]
        if len(names) >= _FEWEST_REMEMBERED and _were_settled(found, started):
            joined = torch.frombuffer(bytearray(os.fsencode("\0".join(names))), dtype=torch.uint8)
            counts = {name: len(files) for name, files in found.by_class.items()}
            header = {"counts": counts, "passed_over": found.passed_over, "stamps": found.stamps}
            remember(cached, {"names": joined}, header)
    return found


def _were_settled(found: SplitFiles, moment: float) -> bool:
    changes = (Path(path).stat().st_ctime for path in found.stamps)
    return all(abs(moment - changed) >= _SETTLED_SECONDS for changed in changes)


def _remembered(cached: Path) -> SplitFiles | None:
    if (stored := recalled(cached)) is None:
        return None
    tensors, header = stored
    with suppress(OSError):  # A folder that is gone has changed too.
        if all(stamp(path) == known for path, known in header["stamps"].items()):
            names = os.fsdecode(tensors["names"].numpy().tobytes()).split("\0")
            rest, counts = iter(names), header["counts"]
            loose = list(islice(rest, len(names) - sum(counts.values())))
            by_class = {name: list(islice(rest, count)) for name, count in counts.items()}
            return SplitFiles(by_class, loose, Counter(header["passed_over"]), header["stamps"])
    return None


def _scanned(split: Path) -> SplitFiles:
    found = SplitFiles()
    for entry in _entries(str(split), found):
        if not entry.is_dir():
            found.loose.append(entry.name)
        elif files := sorted(_images_below(entry, f"{entry.name}/", found)):
            found.by_class.setdefault(composed(entry.name), []).extend(files)
        else:
            found.passed_over["folders without images"] += 1
    return found


def _images_below(folder: os.DirEntry[str], prefix: str, found: SplitFiles) -> Iterator[str]:
    path = Path(folder.path)
    if folder.is_symlink() and path.parent.resolve().is_relative_to(path.resolve()):
        raise UsageError(f"The link {folder.path} leads to a folder that holds it. Remove it.")
    for entry in _entries(folder.path, found):
        if entry.is_dir():
            yield from _images_below(entry, f"{prefix}{entry.name}/", found)
        else:
            yield prefix + entry.name


def _entries(folder: str, found: SplitFiles) -> list[os.DirEntry[str]]:
    """A folder's images and subfolders, in name order. The rest is counted in `found`."""
    kept, others = [], found.passed_over
    found.stamps[folder] = stamp(folder)
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_hidden(entry.name):
                others["hidden files and folders"] += 1
            elif _is_image(entry, found) or entry.is_dir():
                kept.append(entry)
            else:
                others[f"{Path(entry.name).suffix.lower() or 'other'} files"] += 1
    return sorted(kept, key=lambda entry: entry.name)


def _is_image(entry: os.DirEntry[str], found: SplitFiles) -> bool:
    name = entry.name.lower()
    if name.endswith(_SIDECARS):
        return False
    check_leads_somewhere(entry)
    if not entry.is_file() or name.endswith(image_extensions()):
        return entry.is_file()
    found.stamps[entry.path] = stamp(entry.path)
    return holds_image(entry.path)


def check_leads_somewhere(link: Path | os.DirEntry[str]) -> None:
    if link.is_symlink() and not (path := Path(link)).exists():
        raise UsageError(
            f"The link {path} leads to {path.readlink()}, which does not exist. Mend or remove it."
        )


def _splits_in(folder: Path) -> dict[str, Path]:
    for path in folder.iterdir():
        if path.name.lower() in SPLIT_ROLES:
            check_leads_somewhere(path)
    splits: dict[str, Path] = {}
    for path in subfolders(folder):
        if role := SPLIT_ROLES.get(path.name.lower()):
            if role in splits:
                raise UsageError(f"Both {splits[role]} and {path} could be the {role} split.")
            splits[role] = path
    return splits


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(e.path) for e in entries if not _is_hidden(e.name) and e.is_dir())


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")
