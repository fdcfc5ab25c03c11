"""Which runs need the files of other runs, to start from or to learn from.

Even a finished run needs its source, since its command reads those files again. A dependent may be
anywhere, so it leaves a note in its source's folder. One that left none, as when that folder was
read-only, is recognised by its config if a search of the likely places comes upon it.
"""

import json
import os
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pydantic

from sparsetrain.base import files, secrets
from sparsetrain.errors import UsageError
from sparsetrain.records.identity import Config, Identity, digest_of
from sparsetrain.records.run_folder import RunFolder, expanded, places_of, run_folders

if TYPE_CHECKING:
    from torch import Tensor

_NOTES = ".dependents"
_NOTE_FORMAT = 1
#: A search may meet a dataset or a whole home directory, so it is bounded by these.
_MOST_ENTRIES, _MOST_ENTRIES_OF_A_FOLDER = 300_000, 5_000
_Key = tuple[str, int]
"""A run's experiment and seed, by which its dependents name it."""


@dataclass(frozen=True)
class Dependent:
    folder: RunFolder
    needs: Collection[str]
    """The source's files that it reads, such as `stages/train/weights.safetensors`, or exports."""
    is_missing: bool = False
    """Whether only its note is left. It may have been deleted, or only moved."""


class _Note(pydantic.BaseModel):
    format: int
    run: str
    """The digest of the dependent's identity, by which it is known after a move."""
    places: list[str] = pydantic.Field(min_length=1)
    """Its folder as seen from the source, which holds if both are moved, and its full path."""
    needs: list[str] = pydantic.Field(min_length=1)


def leave_notes(folder: RunFolder, config: Config) -> None:
    """Tell each run whose files this one reads. Relative paths start at the working directory."""
    home, digest = _real(folder.path), Identity(config).digest
    needs: dict[Path, list[str]] = {}
    for path in sorted(set(map(_real, _files_read(config)))):
        if source := _run_that_wrote(path):
            needs.setdefault(source, []).append(path.relative_to(source).as_posix())
    for source, names in needs.items():
        places = [os.path.relpath(home, source), str(home)]
        note = {"format": _NOTE_FORMAT, "run": digest, "places": places, "needs": names}
        with suppress(OSError):  # Someone else's run, or a read-only copy.
            files.write_text(source / _NOTES / f"{digest_of(note)}.json", json.dumps(note) + "\n")


def notes_in(source: RunFolder) -> list[Path]:
    return sorted((source.path / _NOTES).glob(f"{'[0-9a-f]' * 10}.json"))


def runs_near(folders: Iterable[Path]) -> Iterator[RunFolder]:
    """The runs below these folders, the nearest first, as far as a bounded search goes."""
    waiting, visited, entries_seen = deque(map(_real, folders)), set[Path](), 0
    while waiting and entries_seen < _MOST_ENTRIES:
        if (path := waiting.popleft()) in visited:
            continue
        visited.add(path)
        entries = {}
        with suppress(OSError), os.scandir(path) as listing:
            entries = {entry.name: entry for entry in islice(listing, _MOST_ENTRIES_OF_A_FOLDER)}
        entries_seen += len(entries)
        if "config.yaml" in entries:
            yield RunFolder(path)
        if "pyvenv.cfg" in entries or "conda-meta" in entries:  # Installed packages.
            continue
        for name, entry in entries.items():
            with suppress(OSError):
                if not name.startswith(".") and entry.is_dir():
                    waiting.append(_real(path / name) if entry.is_symlink() else path / name)


class Dependents:
    """The dependents of any run: those that left a note there, and those among `others`."""

    def __init__(self, others: Iterable[RunFolder]) -> None:
        folders = dict.fromkeys(RunFolder(_real(folder.path)) for folder in others)
        self._readers = [_Reader(f, config) for f in folders if (config := _config_of(f))]

    def of(self, source: RunFolder) -> list[Dependent]:
        """Their folders are real paths, with no link in them."""
        source = RunFolder(_real(source.path))
        itself = _Reader(source, source.config())
        twins = {reader.folder.path for reader in self._readers if reader.key == itself.key}
        paths = [*source.path.glob("stages/*/*.safetensors"), *source.path.glob("exports/**/*")]
        recognised = []
        for reader in self._readers:
            needs = list(reader.stages_of(itself, twins))
            needs += [path.relative_to(source.path).as_posix() for path in reader.read_among(paths)]
            if needs:
                recognised.append(Dependent(reader.folder, needs))
        found = [*self._noted(source), *recognised]
        return [dependent for dependent in found if dependent.folder != source]

    def _noted(self, source: RunFolder) -> Iterator[Dependent]:
        notes = [_read_note(path) for path in notes_in(source)]
        places = [[RunFolder(_real(source.path / p)) for p in note.places] for note in notes]
        # A dependent that was moved is at the place of a later note, or where the search met it.
        known = {reader.folder: reader.digest for reader in self._readers}
        for folder in {folder for folders in places for folder in folders} - known.keys():
            if config := _config_of(folder):
                known[folder] = Identity(config).digest
        for note, folders in zip(notes, places, strict=True):
            found = [folder for folder in (*folders, *known) if known.get(folder) == note.run]
            yield Dependent([*found, folders[-1]][0], note.needs, is_missing=not found)


@dataclass(frozen=True, eq=False)
class _Reader:
    """A run, as far as its config tells which files of other runs it reads."""

    folder: RunFolder
    config: Config

    @cached_property
    def digest(self) -> str:
        return Identity(self.config).digest

    @cached_property
    def key(self) -> _Key:
        return Identity(self.config).experiment, self.config["seed"]

    @cached_property
    def has_secrets(self) -> bool:
        return any(map(secrets.REFERENCE.search, _texts_in(self.config)))

    def stages_of(self, run: "_Reader", twins: Collection[Path]) -> Iterator[str]:
        """The weights that it needs of a run. `twins` are all the known runs with that key."""
        source = run.folder.path
        for origin in self._origins:
            # Concealing a value changes a run's key, so its dependents may know it by another.
            if origin.key != run.key and not (run.has_secrets and origin.was_read_from(source)):
                continue
            places = self._places(origin.typed_path)
            named = [twin for twin in twins if any(map(twin.is_relative_to, places))]
            if source in named or origin.may_have_moved_to(source, named, twins):
                yield origin.weights

    def read_among(self, paths: Sequence[Path]) -> Iterator[Path]:
        for named in self._named_files:
            yield from (path for path in paths if path in named.places or named.has_moved_to(path))

    def _places(self, typed: str) -> set[Path]:
        *from_its_own_folders, from_here = places_of(typed, self.folder, self.config)
        is_there = any(map(os.path.lexists, from_its_own_folders))
        return set(map(_real, [*from_its_own_folders, *([] if is_there else [from_here])]))

    @cached_property
    def _origins(self) -> list["_Origin"]:
        return list(_origins(self.config))

    @cached_property
    def _named_files(self) -> list["_NamedFile"]:
        checksums = set(_texts_in(self.config["inputs"]))
        return [
            _NamedFile(self._places(typed), checksums) for typed in _paths_of_files(self.config)
        ]


@dataclass(frozen=True)
class _Origin:
    """A stage of another run, which is named by its identity and so is known after any move."""

    typed_path: str
    key: _Key
    weights: str
    checksum: str
    """Of the tensors that were taken from it."""

    def may_have_moved_to(self, run: Path, named: Sequence[Path], twins: Collection[Path]) -> bool:
        """Whether `run` may be the source, though the path now leads to the runs in `named`."""
        header = files.header_of(run / self.weights)
        if any(
            files.header_of(twin / self.weights) == header or self.was_read_from(twin)
            for twin in named
        ):
            return False
        # Only proof that another twin is the source clears this one.
        return not any(map(self.was_read_from, set(twins) - {run})) or self.was_read_from(run)

    def was_read_from(self, run: Path) -> bool:
        """Try what each value of `start.take`, and a teacher, would have taken."""
        path = run / self.weights
        weights = [*_as_taken(path), *_as_taken(run / "stages/round_00/rewind.safetensors"), {}]
        masks = [*_as_taken(path.with_name("masks.safetensors")), {}]
        of_weights, of_masks = ([*map(files.tensors_checksum, part)] for part in (weights, masks))
        return self.checksum in (*of_weights, *map(files.checksum, product(of_weights, of_masks)))


@dataclass(frozen=True)
class _NamedFile:
    """A file that a config names by a path, which may be relative or out of date."""

    places: Collection[Path]
    checksums: set[str]
    """Those of the run's inputs, one of which is of what it took from the file."""

    def has_moved_to(self, path: Path) -> bool:
        is_named_alike = any(place.parts[-2:] == path.parts[-2:] for place in self.places)
        return is_named_alike and self._is_lost and self._was_read_from(path)

    @cached_property
    def _is_lost(self) -> bool:
        return not any(map(self._was_read_from, self.places))

    def _was_read_from(self, path: Path) -> bool:
        return not self.checksums.isdisjoint(map(files.tensors_checksum, _as_taken(path)))


def _as_taken(path: Path) -> list[dict[str, "Tensor"]]:
    """What a run may have taken from a stage's file. Empty if that cannot be read."""
    if not path.is_file():
        return []
    with suppress(UsageError, OSError):
        tensors = files.load_tensors(path)[0]
        result = RunFolder(path.parent.parent.parent).result(path.parent.name)
        last = next(reversed((result or {}).get("layers", ())), "")
        head = (last, last.removesuffix("weight") + "bias")
        if path.name == "masks.safetensors":  # Only those that prune something count.
            tensors = {name: mask for name, mask in tensors.items() if not mask.all()}
        # Under `model.new_classifier`, the last layer is left out.
        return [tensors, {name: tensor for name, tensor in tensors.items() if name not in head}]
    return []


def _run_that_wrote(path: Path) -> Path | None:
    """The run that has this among the files of its stages, or among its exports."""
    tops = [folder for folder in path.parents if folder.name == "exports" and path.exists()]
    tops += [path.parents[1]] if path.match("stages/*/*") else []
    return next((top.parent for top in tops if RunFolder(top.parent).is_run()), None)


def _files_read(config: Config) -> Iterator[Path]:
    yield from map(expanded, _paths_of_files(config))
    for origin in _origins(config):
        path = expanded(origin.typed_path)
        for source in run_folders(path) if path.is_dir() else ():
            if _config_of(source).get("seed") == origin.key[1]:
                yield source.path / origin.weights


def _origins(config: Config) -> Iterator[_Origin]:
    typed_paths = {"start": config["start"]["run"], "teacher": config["distill"]["teacher"]}
    for role, typed in typed_paths.items():
        if "experiment" in (origin := config["inputs"].get(role, {})):
            # In a folder of runs, each seed has its own source.
            seed = config["seed"] if origin["seed"] is None else origin["seed"]
            weights = f"stages/{origin['stage']}/weights.safetensors"
            yield _Origin(str(typed), (origin["experiment"], seed), weights, origin["checksum"])


def _paths_of_files(config: Config) -> set[str]:
    """Our keys that take a path, and any argument of the user's code that looks like a run's."""
    ours = (
        config["model"].get("weights"),
        config["model"].get("name"),
        config["data"].get("tokenizer"),
        config["method"].get("masks"),
        config["distill"]["teacher"],
    )
    others = (text for text in _texts_in(config) if text.endswith(".safetensors"))
    return {typed for typed in (*ours, *others) if isinstance(typed, str)}


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)


def _read_note(path: Path) -> _Note:
    with suppress(pydantic.ValidationError):
        if (note := _Note.model_validate(files.read_json(path))).format == _NOTE_FORMAT:
            return note
    raise files.DamagedFileError(f"{path} is damaged, or from a newer sparsetrain.")


def _config_of(folder: RunFolder) -> Config:
    """Empty for a folder that holds no run, or a damaged one."""
    with suppress(UsageError, OSError):
        return folder.config()
    return {}


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Unlike `resolve`, it takes a loop of links too.
