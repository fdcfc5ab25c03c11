"""Finding the shards of each split, and seeing that none is missing."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from sparsetrain.base.files import read_text
from sparsetrain.data.images.scanning import SPLIT_ROLES, check_leads_somewhere, subfolders
from sparsetrain.data.images.shards.manifest import Manifest, manifest_in
from sparsetrain.data.images.shards.patterns import Pattern
from sparsetrain.errors import UsageError

Paths = str | Sequence[str]
"""One or more folders, files or patterns."""
#: What follows a shard's name while it is being downloaded.
_UNFINISHED = re.compile(r"\.(part|partial|incomplete|crdownload|download|aria2|tmp)$")
_SHARD = re.compile(r".*\.(tar(\.(gz|bz2|xz|zst|zstd|lz4))?|tgz|tbz2|txz)", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)([0-9]+)((?:[-_]of[-_]([0-9]+))?[^0-9]*)")
_LARGEST_NUMBER = 999_999  # A larger one is a date, or ImageNet's name of a class.
_DEEPEST_SEARCH = 3
_NAME_THEM = "Say which shards are which, as in data.train='a-*.tar' data.test='b-*.tar'."


@dataclass(frozen=True)
class ShardFiles:
    folder: Path
    """Where the files that describe the dataset lie."""
    manifest: Manifest | None
    by_role: dict[str, list[Path]]
    """For those of `train`, `val` and `test` that there are."""
    whole: set[str]
    """The splits of which the user has not picked only some shards."""


def find_shards(root: str | None, train: Paths | None, test: Paths | None) -> ShardFiles:
    """Sort the shards under `root` into splits. `train` and `test` take the place of those."""
    if root is None and train is None and test is None:
        raise UsageError("Set data.root to the folder that holds the shards.")
    base = Path(root or "").expanduser()
    named = {
        role: _patterns(given, base)
        for role, given in (("train", train), ("test", test))
        if given is not None
    }
    by_role = {role: _selected(patterns) for role, patterns in named.items()}
    if both := set(by_role.get("train", ())) & set(by_role.get("test", ())):
        raise UsageError(f"{min(both)} is in both data.train and data.test.")
    folder = home_of(min(by_role.values())[0].parent) if root is None else base
    if root is not None and len(named) < 2:
        folder, asked = _under_root(root, by_role)
        named = asked | named
    elif not folder.is_dir():
        folder = home_of(by_role["train"][0].parent)
    manifest = manifest_in(folder)
    by_role = {role: sorted(shards, key=_in_order) for role, shards in by_role.items()}
    _check_complete(by_role, named, manifest)
    return ShardFiles(folder, manifest, by_role, by_role.keys() - named.keys())


def _under_root(root: str, by_role: dict[str, list[Path]]) -> tuple[Path, dict[str, list[Pattern]]]:
    """Add the splits that `by_role` lacks. Returns their folder, and any patterns that chose."""
    given, patterns = Path(root).expanduser(), []
    if os.path.isdir(given):  # noqa: PTH112 (pathlib raises for a pattern that is long.)
        folder = _dataset_folder(given)
        shards = _shards_of(folder)
    else:
        patterns = _patterns(root, Path())
        shards = _selected(patterns)
        folder = home_of(Path(os.path.commonpath([shard.absolute().parent for shard in shards])))
        if not shards[0].is_absolute():
            folder = Path(os.path.relpath(folder))
    taken = {shard.absolute() for chosen in by_role.values() for shard in chosen}
    found = _by_role([shard for shard in shards if shard.absolute() not in taken], folder)
    if unnamed := found.pop(None, None):
        if not found and "train" not in by_role:
            found["train"] = unnamed
        elif "train" not in by_role:
            raise UsageError(f"The name of {unnamed[0]} does not say its split. {_NAME_THEM}")
    asked = dict.fromkeys(found, patterns) if patterns else {}
    if patterns and found.keys() == {"train"}:  # Some training shards, scored as all of them are.
        beside = _by_role(_shards_of(folder), folder)
        found |= {role: beside[role] for role in ("val", "test") if role in beside}
    replaced = {*by_role, "val"} if "test" in by_role else set(by_role)
    for role in sorted(filter(None, found.keys() - replaced)):
        if role not in asked:
            _check_one_dataset(found[role], folder)
        by_role[role] = found[role]
    return folder, {role: chosen for role, chosen in asked.items() if role}


def _patterns(given: Paths, base: Path) -> list[Pattern]:
    texts = [given] if isinstance(given, str) else given
    parts = [part for text in texts for part in text.split("::")]  # WebDataset joins with these.
    if not parts:
        raise UsageError("data.train and data.test cannot be empty lists. Leave them out.")
    return [Pattern.of(part, base) for part in parts]


def _selected(patterns: Sequence[Pattern]) -> list[Path]:
    shards = []
    for pattern in patterns:
        for path in pattern.paths():
            check_leads_somewhere(path)
            if path.is_dir():
                shards += _shards_below(path)
            elif not path.exists():
                raise UsageError(
                    f"{path} does not exist. Fetch it, or correct the path of the shards."
                )
            elif str(path.relative_to(pattern.folder)) in pattern.names or _is_shard(path.name):
                shards.append(path)
    if not shards:
        raise UsageError(f"There are no .tar files in {patterns[0].paths()[0]}.")
    return _usable(list(dict.fromkeys(shards)))


def home_of(folder: Path) -> Path:
    """The dataset's folder, if this is the folder of one of its splits."""
    if folder.absolute().name.lower() not in SPLIT_ROLES:
        return folder
    return folder.parent if folder.name else folder.absolute().parent


def _dataset_folder(given: Path) -> Path:
    """`given`, or the dataset just above or below it, as in Hugging Face's cache."""
    # A dataset that is itself called `test` holds other splits than that.
    roles = {_role_in(path.name) for path in given.iterdir()}
    is_split = roles <= {None, _role_in(given.absolute().name)}
    level = [home_of(given) if is_split else given]
    for _ in range(_DEEPEST_SEARCH + 1):
        if len(found := [folder for folder in level if _shards_of(folder)]) == 1:
            return found[0]
        if found:
            names = ", ".join(map(str, found))
            raise UsageError(f"{given} holds several datasets. Set data.root to one of: {names}.")
        level = [sub for folder in level for sub in subfolders(folder) if not _role_in(sub.name)]
    raise UsageError(
        f"There are no .tar files in {given}. For folders of images, use data=imagenet or "
        "data=folder."
    )


def _shards_of(folder: Path) -> list[Path]:
    """The shards in a folder, in those of its folders that are named for a split, or listed."""
    shards = _shards_directly_in(folder)
    for below in subfolders(folder):
        if _role_in(below.name):
            shards += _shards_below(below)
    if manifest := manifest_in(folder):
        shards += [p for role in manifest.splits for p in manifest.shards(role) if p.exists()]
    if any(_role_in(shard.name) for shard in shards):  # ImageNet's devkit often lies beside them.
        shards = [s for s in shards if s.parent != folder or _is_tar(s) or _role_in(s.name)]
    return _usable(list(dict.fromkeys(shards)))


def _shards_below(folder: Path, depth: int = _DEEPEST_SEARCH) -> list[Path]:
    deeper = subfolders(folder) if depth else []
    below = [shard for sub in deeper for shard in _shards_below(sub, depth - 1)]
    return _shards_directly_in(folder) + below


def _shards_directly_in(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        found = [folder / e.name for e in entries if _is_shard(e.name) and not e.is_dir()]
    for shard in found:
        check_leads_somewhere(shard)
    return sorted(found)


def _is_shard(name: str) -> bool:
    return not name.startswith(".") and bool(_SHARD.fullmatch(_UNFINISHED.sub("", name)))


def _is_tar(shard: Path) -> bool:
    return shard.suffix.lower() == ".tar"


def _usable(shards: list[Path]) -> list[Path]:
    """Leave out the compressed or unfinished copies of shards that are there."""
    whole = {shard.with_suffix("") for shard in shards if _is_tar(shard)}
    usable = []
    for shard in shards:
        stem = shard.with_name(re.sub(r"\.t(ar\..*|gz|bz2|xz)$", "", shard.name))
        # aria2 keeps its file beside one that already has its full name and size.
        if shard.suffix == ".aria2" or (_UNFINISHED.search(shard.name) and stem not in whole):
            raise UsageError(f"{shard} is from a download that has not finished. Finish it.")
        if _is_tar(shard) or stem not in whole:
            usable.append(shard)
    return usable


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _role_in(name: str) -> str | None:
    """The split that a name speaks of. In `my_test-train-0.tar`, it is the last."""
    return next((SPLIT_ROLES[w] for w in reversed(_words(name)) if w in SPLIT_ROLES), None)


def _sole_role_in(name: str) -> str | None:
    """None for `train_val-0.tar`, which may be both splits together, or a part of the first."""
    roles = [SPLIT_ROLES.get(word) for word in _words(name) if word not in ("and", "plus")]
    last = max((place for place, role in enumerate(roles) if role), default=0)
    return None if last and roles[last - 1] == "train" != roles[last] else _role_in(name)


def _by_role(shards: Sequence[Path], folder: Path) -> dict[str | None, list[Path]]:
    listed = {}
    if manifest := manifest_in(folder):
        listed = {path: role for role in manifest.splits for path in manifest.shards(role)}
    found: dict[str | None, list[Path]] = {}
    for shard in shards:
        found.setdefault(listed.get(shard) or _role_of(shard, folder), []).append(shard)
    return found


def _role_of(shard: Path, folder: Path) -> str | None:
    *folders, name = Path(os.path.relpath(shard, folder)).parts
    role = _sole_role_in(name)
    for part in folders:
        if role and SPLIT_ROLES.get(part.lower(), role) != role:
            raise UsageError(f"The name and the folder of {shard} say other splits. {_NAME_THEM}")
        role = role or _sole_role_in(part)
    return role


def _check_one_dataset(shards: Sequence[Path], folder: Path) -> None:
    """Refuse to join `cifar10-train-0.tar` and `cifar100-train-0.tar`, or `test` and `test_v2`."""
    series: dict[str, Path] = {}
    for shard in shards:
        first = Path(os.path.relpath(shard, folder)).parts[0]
        words = [word for word in re.split(r"[-_. ]", first.lower()) if not word.isdigit()]
        ends = (place for place, word in enumerate(words, 1) if _role_in(word))
        name = words if first != shard.name else words[: next(ends, 0)]
        series.setdefault(" ".join(name).rstrip("0123456789"), shard)
    if len(different := list(series.values())) > 1:
        raise UsageError(
            f"{different[0]} and {different[1]} seem to be of two datasets. Name the shards that "
            f"you want by a pattern, even if that is all of them: data.root='{folder}/**/*.tar'."
        )


def _in_order(shard: Path) -> list[str | int]:
    """So that 9.tar comes before 10.tar."""
    parts = re.split(r"([0-9]+)", str(shard))
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def _check_complete(
    by_role: Mapping[str, list[Path]],
    patterns: Mapping[str, list[Pattern]],
    manifest: Manifest | None,
) -> None:
    for role, shards in by_role.items():
        others = [shard for other in by_role.keys() - {role} for shard in by_role[other]]
        missing = [
            (path, evidence)
            for path, evidence in _expected(shards, others, manifest)
            if not path.exists()
            and (role not in patterns or any(pattern.covers(path) for pattern in patterns[role]))
        ]
        if missing:
            (path, evidence), count = missing[0], len(dict(missing)) - 1
            more = f", as are {count:,} more" if count else ""
            raise UsageError(
                f"{path} is missing{more}, going by {evidence}. Fetch what is missing. To use "
                "only some shards, name them, as in data.train='train-{0000..0009}.tar'."
            )
    if manifest and by_role.keys() == {"train"} and manifest.splits.keys() - {"train"}:
        raise UsageError(
            f"{manifest.path} tells of shards to score on, and none of them is there. Fetch them, "
            "or name others in data.test."
        )


def _expected(
    shards: Sequence[Path], others: Sequence[Path], manifest: Manifest | None
) -> Iterator[tuple[Path, str]]:
    """Yield the files that belong with these shards, each with what shows that."""
    unlisted = set(shards)
    for role in manifest.splits if manifest else ():
        if manifest and not (listed := manifest.shards(role)).keys().isdisjoint(shards):
            yield from ((path, str(manifest.path)) for path in listed)
            unlisted -= listed.keys()
    series: dict[tuple[Path, str, str, str | None], list[str]] = {}
    for shard in sorted(unlisted):
        if parts := _NUMBERED.fullmatch(shard.name):
            series.setdefault((shard.parent, parts[1], parts[3], parts[4]), []).append(parts[2])
    elsewhere = {int(parts[2]) for shard in others if (parts := _NUMBERED.fullmatch(shard.name))}
    for (folder, prefix, suffix, total), written in series.items():
        numbers, evidence = sorted(map(int, written)), "the numbers of the others"
        if total is None and len(series) == 1 and (counted := folder / "nshards.txt").is_file():
            total, evidence = read_text(counted).strip(), str(counted)
        for number in _whole_sequence(numbers, total, elsewhere):
            name = f"{prefix}{number:0{min(map(len, written))}}{suffix}"
            yield folder / name, evidence


def _whole_sequence(numbers: list[int], total: str | None, elsewhere: set[int]) -> list[int]:
    """The numbers that are missing from a series, of which `total` may give the length."""
    step = math.gcd(*(later - earlier for earlier, later in pairwise(numbers)))
    if numbers[-1] > _LARGEST_NUMBER or (step and step % 100 == 0):  # Those count samples.
        return []
    if total and total.isdecimal() and int(total) <= _LARGEST_NUMBER:
        first = 1 if numbers[0] and numbers[-1] == int(total) else 0
        return sorted(set(range(first, first + int(total))) - set(numbers))
    # Splits may be cut from one numbered series, and then share no number.
    known = set(numbers) | (elsewhere if elsewhere.isdisjoint(numbers) else set())
    first = numbers[0] if len(numbers) == 1 or numbers[0] == 1 else min(1, *known)
    return sorted(set(range(first, numbers[-1])) - known)
