"""The folder that records one run."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pydantic
import yaml
from filelock import Timeout

from sparsetrain.base import bounded_yaml, files
from sparsetrain.base.locks import locked
from sparsetrain.errors import UsageError
from sparsetrain.records import migrations, schemas
from sparsetrain.records.identity import Config, Identity
from sparsetrain.records.migrations import RUN_FORMAT

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_PARENT = Path("results/runs")
Result = dict[str, Any]
_RECORDS = ("stages", "summary.json", "metrics.jsonl")
WANDB_ID = "wandb/id"
_CLASS_NAMES = "class_names.json"
_WRITTEN = (*_RECORDS, _CLASS_NAMES, WANDB_ID, "report.html", "curve.png")
#: An empty file that stands where `runs --free` has removed a stage's weights.
_FREED = "weights.freed"
_STAGE_FILE = re.compile(
    r"result\.json|weights\.freed|(weights|masks|rewind|checkpoint-\d+)\.safetensors"
)
_LOCK = ".lock"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def stage(self, name: str) -> Path:
        return self.path / "stages" / name

    @contextmanager
    def claimed(self, identity: Identity) -> Iterator[None]:
        """Hold the folder against other processes, if it is new or is this config's."""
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
        stages = self.path.glob("stages/*/*.safetensors")
        return any(stages) or any((self.path / n).exists() for n in _RECORDS if n != "stages")

    def is_run(self) -> bool:
        return (self.path / "config.yaml").exists()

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
            return {"stages": [self._migrated(each) for each in stored["stages"]]}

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
        except PermissionError:  # Someone else's folder, or a read-only copy.
            return False

    def finish_stage(
        self, result: Result, weights: Mapping[str, Tensor], masks: Mapping[str, Tensor]
    ) -> None:
        name = result["name"]
        self.save_tensors(name, "weights", weights)
        (self.stage(name) / _FREED).unlink(missing_ok=True)
        self.save_tensors(name, "masks", masks)
        self.write_result(result)

    def write_result(self, result: Result) -> None:
        files.write_text(self.stage(result["name"]) / "result.json", _as_json(result))
        self.write_summary()

    def write_summary(self) -> None:
        files.write_text(self.path / "summary.json", _as_json({"stages": self.results()}))

    def save_tensors(self, stage: str, kind: str, tensors: Mapping[str, Tensor]) -> None:
        files.save_tensors(
            self.stage(stage) / f"{kind}.safetensors", tensors, {"format": RUN_FORMAT}
        )

    def load_tensors(self, stage: str, kind: str) -> dict[str, Tensor]:
        if kind == "weights" and (self.stage(stage) / _FREED).exists():
            raise UsageError(
                f"The weights of {self.stage(stage)} were freed. To train the run again, start "
                f"with: sparsetrain runs {shlex.quote(str(self.path))} --redo"
            )
        try:
            return files.load_tensors(self.stage(stage) / f"{kind}.safetensors")[0]
        except files.DamagedFileError as error:
            raise UsageError(f"{error} {self._remedy(stage)}") from None

    def own_files_of(self, stage: str) -> list[Path]:
        """The files that the run wrote in a stage's folder. A link or a stranger's file is none."""
        paths = [path for path in self.stage(stage).glob("*") if _STAGE_FILE.fullmatch(path.name)]
        return sorted(
            path
            for path in paths
            if not (path.is_symlink() or path.parent.is_symlink())
            and (path.suffix != ".safetensors" or files.header_of(path) is not None)
        )

    def free_weights(self, stage: str) -> None:
        (self.stage(stage) / _FREED).touch()
        (self.stage(stage) / "weights.safetensors").unlink()

    def own_records(self) -> list[Path]:
        """Every file of the run's results. A copy that the user made of a stage is none of them."""
        planned, stages = self.config()["stages"], []
        for name in sorted(path.name for path in self.path.glob("stages/*/")):
            with suppress(files.DamagedFileError):
                if name in planned or (self.result(name) or {}).get("name") == name:
                    stages.append(name)
        of_stages = [path for stage in stages for path in self.own_files_of(stage)]
        others = [self.path / name for name in ("summary.json", "metrics.jsonl", WANDB_ID)]
        return [*of_stages, *(path for path in others if path.is_file())]

    def remove_records(self) -> None:
        """Leave only the config, so that the run's command trains it from the start."""
        # The results go first, so that after a crash no stage counts as finished without its files.
        for path in sorted(self.own_records(), key=lambda path: path.name != "result.json"):
            path.unlink()
            if path.parent != self.path and not any(path.parent.iterdir()):
                path.parent.rmdir()
        afresh = {"skipped_stages": [], "concluded": False, "failure": None}
        self.write_config(self.config() | afresh)

    def _migrated(self, result: Config) -> Result:
        return migrations.result(result, self.config)

    def _remedy(self, stage: str) -> str:
        return f"Delete {self.stage(stage)} to train it again, or redo the run with runs --redo."

    def _check_belongs_to(self, identity: Identity) -> None:
        saved = self.path / "config.yaml"
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"out={self.path} is a file. Choose a folder.")
        if not saved.exists():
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
        if changes:
            raise UsageError(
                f"{self.path} holds a different experiment, and was left as it is:\n"
                + "".join(f"  {change}\n" for change in changes)
                + "Choose another out=, or leave it out to get a new folder."
            )


def read_config(path: Path) -> dict[str, Any]:
    return _read_record(path, schemas.SavedConfig, migrations.config)


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[RunFolder]:
    """Every run folder at or below the paths, once. Each path must have one."""
    folders: dict[Path, RunFolder] = {}
    for path in paths:
        if not (found := run_folders(Path(path).expanduser())):
            raise UsageError(f"There is no run folder at or below {path}.")
        for folder in found:
            folders.setdefault(folder.path.resolve(), folder)
    return list(folders.values())


def run_folders(path: Path) -> list[RunFolder]:
    """The run folder at `path`, or all that lie below it."""
    if not path.is_dir():
        raise UsageError(f"{path} is not a folder." if path.exists() else f"{path} does not exist.")
    found, visited = [], set()
    for folder, below, names in os.walk(path, followlinks=True):
        is_run = "config.yaml" in names and not {*_RECORDS, _LOCK}.isdisjoint([*below, *names])
        is_new = (real := os.path.realpath(folder)) not in visited
        visited.add(real)
        if is_run and is_new:
            found.append(RunFolder(Path(folder)))
        below[:] = sorted(n for n in below if is_new and not is_run and not n.startswith("."))
    return found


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
