"""The folder that records one run."""

from __future__ import annotations

import glob
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pydantic
import yaml
from filelock import Timeout

from sparsetrain.base import bounded_yaml, files
from sparsetrain.base.locks import locked
from sparsetrain.errors import UsageError, warn
from sparsetrain.records import migrations, schemas
from sparsetrain.records.identity import Config, Identity
from sparsetrain.records.migrations import RUN_FORMAT
from sparsetrain.records.stored_names import StoredNames

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_PARENT = Path("results/runs")
Result = dict[str, Any]
WANDB_ID = "wandb/id"
_CLASS_NAMES = "class_names.json"
_RESULTS = ("summary.json", "metrics.jsonl")
#: The files beside the stages that come of training, and go when a run is redone.
RECORD_FILES = (*_RESULTS, _CLASS_NAMES, "learnt_examples.safetensors", WANDB_ID)
_WRITTEN = ("stages", *RECORD_FILES, "report.html", "curve.png")
#: An empty file that stands where `runs --free` has removed a stage's weights.
FREED = "weights.freed"
_STAGE_FILE = re.compile(
    r"result\.json|weights\.freed|(weights|masks|rewind|checkpoint-\d+)\.safetensors"
)
_LOCK = ".lock"
#: Masks of more entries than this are stored as bits. Smaller ones stay as anyone can read them.
_MOST_PLAIN_MASKS = 1 << 20


@dataclass(frozen=True)
class RunFolder:
    path: Path
    names: StoredNames = field(default_factory=StoredNames, compare=False)
    """How a job that goes on with this run names the tensors that it writes here."""

    def stage(self, name: str) -> Path:
        return self.path / "stages" / name

    @contextmanager
    def claimed(self, identity: Identity) -> Iterator[None]:
        """Hold the folder against other processes, if it is new or is this config's."""
        self._take_over_emptied_folder(identity)
        self._check_belongs_to(identity)
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        lock, had_lock_file = ExitStack(), (self.path / _LOCK).exists()
        lock.enter_context(self.held("Wait for it, or choose another out=."))
        try:
            self._check_belongs_to(identity)
            files.remove_leftovers(self.path, ("config.yaml", *_WRITTEN).__contains__)
            for stage in self.path.glob("stages/*/"):
                files.remove_leftovers(stage, _STAGE_FILE.fullmatch)
            yield
        finally:
            lock.close()
            if not (had_lock_file or self.is_run()):  # It never began.
                with suppress(OSError):
                    (self.path / _LOCK).unlink(missing_ok=True)
                    for folder in created:
                        folder.rmdir()

    @contextmanager
    def held(self, remedy: str = "Wait for it.") -> Iterator[None]:
        """Keep other processes out of the folder."""
        with ExitStack() as stack:
            try:
                # The wait outlasts another process's `is_held`.
                stack.enter_context(locked(self.path / _LOCK, timeout=0.2))
            except Timeout:
                raise UsageError(f"Another process is running in {self.path}. {remedy}") from None
            yield

    def has_records(self) -> bool:
        """Whether anything has been trained here. A run that is being redone has nothing."""
        if any((self.path / name).exists() for name in _RESULTS):
            return True
        return self.is_run() and any(map(self.own_files_of, self.config()["stages"]))

    def is_run(self) -> bool:
        return (self.path / "config.yaml").exists()

    def holds_a_run(self) -> bool:
        """Like `is_run`, but not fooled by another program's config.yaml."""
        return self.is_run() and any((self.path / n).exists() for n in ("stages", *_RESULTS, _LOCK))

    def config(self) -> dict[str, Any]:
        if not (self.path / "config.yaml").is_file():
            below = sorted(str(path.parent) for path in self.path.glob("*/config.yaml"))
            advice = f" Did you mean {below[0]}?" if below else ""
            raise UsageError(f"{self.path} is no run folder: it has no config.yaml.{advice}")
        return read_config(self.path / "config.yaml")

    def write_config(self, config: Config) -> None:
        text = yaml.safe_dump({"format": RUN_FORMAT, **config}, sort_keys=False, allow_unicode=True)
        files.write_text(self.path / "config.yaml", text)

    def class_names(self) -> list[str] | None:
        """Read the classes' names, or return None if the run has saved none."""
        path = self.path / _CLASS_NAMES
        return list(_read_record(path, schemas.ClassNames)["names"]) if path.exists() else None

    def write_class_names(self, names: Sequence[str]) -> None:
        if self.class_names() != list(names):  # Reading first refuses a file that is not ours.
            files.write_text(self.path / _CLASS_NAMES, _as_json({"names": list(names)}))

    def result(self, stage: str) -> Result | None:
        """The result of a finished stage. It is written last, and so marks the stage as done."""
        path = self.stage(stage) / "result.json"
        if not path.exists():
            return None
        return _read_record(path, schemas.StageResult, self._migrated, self._remedy(stage))

    def results(self) -> list[Result]:
        """The finished stages' results, in order. A user's copy of a stage's folder is left out."""
        found = {path.name: self.result(path.name) for path in self.path.glob("stages/*/")}
        finished = [each for name, each in found.items() if each and each["name"] == name]
        return sorted(finished, key=lambda r: (r["round"], r["control"] or ""))

    def summary(self) -> list[Result]:
        """The copy of the results in summary.json, which is for the user and may be behind."""
        path = self.path / "summary.json"
        if not path.exists():
            return []

        def migrated(stored: Config) -> dict[str, Any]:
            return {"stages": [self._migrated(entry) for entry in stored["stages"]]}

        return list(_read_record(path, schemas.Summary, migrated)["stages"])

    def is_held(self) -> bool:
        """Whether a process is running here."""
        if not (self.path / _LOCK).exists():
            return False
        try:
            with locked(self.path / _LOCK, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # Locking writes, which someone else's folder or a read-only mount forbids.
            return False

    def finish_stage(
        self,
        result: Result,
        weights: Mapping[str, Tensor],
        masks: Mapping[str, Tensor],
        **notes: bool,
    ) -> None:
        """Write a stage's files. The `notes` go into the header of its weights."""
        name = result["name"]
        self.save_tensors(name, "weights", weights, **notes)
        (self.stage(name) / FREED).unlink(missing_ok=True)
        self.save_tensors(name, "masks", masks)
        self.write_result(result | {"layers": self.names.stored(result["layers"])})

    def write_result(self, result: Result) -> None:
        files.write_text(self.stage(result["name"]) / "result.json", _as_json(result))
        self.write_summary()

    def write_summary(self) -> None:
        files.write_text(self.path / "summary.json", _as_json({"stages": self.results()}))

    def save_tensors(
        self, stage: str, kind: str, tensors: Mapping[str, Tensor], **notes: bool
    ) -> None:
        path = self.stage(stage) / f"{kind}.safetensors"
        if path.exists() and files.header_of(path) is None:
            moved = files.set_aside(path)
            warn(f"{path} was not this run's, and is now {moved.name}.")
        is_many = kind == "masks" and sum(m.numel() for m in tensors.values()) > _MOST_PLAIN_MASKS
        files.save_tensors(
            path, self.names.stored(tensors), {"format": RUN_FORMAT, **notes}, as_bits=is_many
        )

    def load_tensors(self, stage: str, kind: str) -> dict[str, Tensor]:
        return dict(self.load_compactly(stage, kind))

    def load_compactly(self, stage: str, kind: str) -> Mapping[str, Tensor]:
        """As `load_tensors`, but large masks are unpacked one by one, as they are asked for."""
        path = self.stage(stage) / f"{kind}.safetensors"
        if kind == "weights" and (self.stage(stage) / FREED).exists() and not path.exists():
            raise UsageError(
                f"The weights of {self.stage(stage)} were freed. To train the run again, start "
                f"with: sparsetrain runs {shlex.quote(str(self.path))} --redo"
            )
        try:
            return files.load_compactly(path)[0]
        except files.DamagedFileError as error:
            raise UsageError(f"{error} {self._remedy(stage)}") from None

    def own_files_of(self, stage: str) -> list[Path]:
        """The files that the run wrote in a stage's folder."""
        paths = [path for path in self.stage(stage).glob("*") if _STAGE_FILE.fullmatch(path.name)]
        return sorted(filter(self.is_own, paths))

    def is_own(self, path: Path) -> bool:
        """Whether a file with one of our names is ours, and is not reached through a link."""
        return (
            path.is_file()
            and path.resolve() == self.path.resolve() / path.relative_to(self.path)
            and (path.suffix != ".safetensors" or files.header_of(path) is not None)
        )

    def _migrated(self, result: Config) -> Result:
        return migrations.result(result, self.config)

    def _remedy(self, stage: str) -> str:
        return f"Delete {self.stage(stage)} to train it again, or redo the run with runs --redo."

    def _take_over_emptied_folder(self, identity: Identity) -> None:
        """Rename the folder that this run had before it was redone, which would stay empty.

        The digest in a folder's name changes if the run's source has come out otherwise this time.
        """
        if self.path.exists() or not self.path.name.endswith(f"-{identity.digest}"):
            return
        stem = glob.escape(self.path.name.removesuffix(identity.digest))
        for old in map(RunFolder, self.path.parent.glob(stem + "?" * len(identity.digest))):
            with suppress(UsageError, OSError):
                is_idle = not (old.path.is_symlink() or old.has_records() or old.is_held())
                if is_idle and Identity(old.config()).experiment == identity.experiment:
                    old.path.rename(self.path)
                    return

    def _check_belongs_to(self, identity: Identity) -> None:
        saved = self.path / "config.yaml"
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"out={self.path} is a file. Choose a folder.")
        if not saved.exists():
            self._check_is_place_for_a_run()
            taken = [name for name in _WRITTEN if os.path.lexists(self.path / name)]
            if (self.path / _LOCK).exists() and (self.path / _LOCK).stat().st_size:
                taken.append(_LOCK)  # Locking empties the file, and ours is empty already.
            if taken:
                raise UsageError(
                    f"{self.path} has {', '.join(taken)} but no config.yaml. It is no run's "
                    "folder, and a run would write over that. Choose another out=."
                )
            return
        try:
            changes = identity.differences(self.config())
        except files.DamagedFileError as error:
            raise UsageError(f"{error} Choose another out=.") from None
        if not self.has_records():  # It is being redone, and its source may have been as well.
            changes = [change for change in changes if not change.startswith("inputs.")]
        if changes:
            raise UsageError(
                f"{self.path} holds a different experiment, and was left as it is:\n"
                + "".join(f"  {change}\n" for change in changes)
                + "Choose another out=, or leave it out to get a new folder."
            )

    def _check_is_place_for_a_run(self) -> None:
        real = self.path.resolve()
        for folder in (real, *real.parents):
            if folder.name == "stages" and RunFolder(folder.parent).holds_a_run():
                raise UsageError(
                    f"out={self.path} lies among the stages of the run {folder.parent}, which "
                    "would take it for its own. Choose another out=."
                )
        for inner in (RunFolder(path.parent) for path in self.path.glob("*/config.yaml")):
            if inner.holds_a_run():
                raise UsageError(
                    f"{self.path} is a folder of runs, such as {inner.path.name}, and commands "
                    f"that name it would then mean the new run. Choose out={self.path / 'NAME'}."
                )


def read_config(path: Path) -> dict[str, Any]:
    return _read_record(path, schemas.RunConfig, migrations.config)


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[RunFolder]:
    """Every run folder at or below the paths, once. Each path must have one."""
    folders: dict[Path, RunFolder] = {}
    for path in paths:
        if not (found := run_folders(Path(path).expanduser(), inner_too=True)):
            raise UsageError(f"There is no run folder at or below {path}.")
        for folder in found:
            folders.setdefault(folder.path.resolve(), folder)
    return list(folders.values())


def run_folders(path: Path, inner_too: bool = False) -> list[RunFolder]:
    """The run folder at `path`, or all that lie below it. `inner_too` adds runs inside of runs."""
    if not path.is_dir():
        raise UsageError(f"{path} is not a folder." if path.exists() else f"{path} does not exist.")
    found, visited, links = [], set(), [path]
    for top in links:  # Links come last, so that a run that has one to it goes by its own name.
        for name, below, _ in os.walk(top):
            folder, is_new = RunFolder(Path(name)), (real := os.path.realpath(name)) not in visited
            visited.add(real)
            if is_run := is_new and folder.holds_a_run():
                found.append(folder)
            goes_on = is_new and (inner_too or not is_run)
            below[:] = sorted(n for n in below if goes_on and not n.startswith("."))
            links += [folder.path / n for n in below if (folder.path / n).is_symlink()]
    return sorted(found, key=lambda folder: folder.path)


def places_of(typed: str, folder: RunFolder, config: Config) -> list[Path]:
    """Where a path in a run's config may lead, with the likeliest place first.

    A relative one starts where the command was typed. If that is unknown or has been moved, it is
    most often a folder above the run. The last guess is the present working directory.
    """
    typed_in = [Path(recorded)] if (recorded := config["working_directory"]) else []
    starts = [*typed_in, *folder.path.absolute().parents, Path.cwd()]
    return [start / expanded(typed) for start in starts]


def expanded(typed: str) -> Path:
    """With `~` spelt out, unless it names a user whom this machine does not know."""
    with suppress(RuntimeError):
        return Path(typed).expanduser()
    return Path(typed)


def _as_json(content: Mapping[str, Any]) -> str:
    return json.dumps({"format": RUN_FORMAT, **content}, indent=2, allow_nan=False) + "\n"


def _read_record(
    path: Path,
    schema: type[pydantic.BaseModel],
    migrated: Callable[[Config], dict[str, Any]] = dict,
    remedy: str = "",
) -> dict[str, Any]:
    """Read a file, bring it up to today's format, and check it."""
    if path.suffix == ".json":
        content = files.read_json(path)
    else:
        try:
            content = bounded_yaml.load(files.read_text(path), "it")
        except (ValueError, yaml.YAMLError) as error:
            raise files.DamagedFileError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise files.DamagedFileError(f"{path} is damaged, or sparsetrain did not write it.")
    if content["format"] > RUN_FORMAT:
        raise UsageError(f"A newer sparsetrain wrote {path} (format {content['format']}). Upgrade.")
    try:
        content = migrated(content)
    except (KeyError, TypeError, AttributeError) as error:
        fault = f"it lacks {error.args[0]}" if isinstance(error, KeyError) else error
        raise files.DamagedFileError(f"{path} is damaged: {fault}. {remedy}".strip()) from None
    content.pop("format", None)
    schemas.check(schema, content, path, remedy)
    return content
