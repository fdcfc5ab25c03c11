"""A stage's two newest checkpoints, as safetensors files with no pickle in them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsetrain.base import files
from sparsetrain.durations import Duration
from sparsetrain.errors import UsageError, check_at_least, warn
from sparsetrain.records import migrations

FORMAT = 1
FILE_NAME = re.compile(r"checkpoint-\d{9,}\.safetensors")
#: A value of a type that JSON lacks is saved as a mapping with one of these as its only key.
_TENSOR, _ARRAY, _TUPLE, _PAIRS = "$tensor", "$array", "$tuple", "$pairs"


@dataclass(frozen=True)
class CheckpointSettings:
    seconds: float = 30
    every: Duration | None = None

    def __post_init__(self) -> None:
        check_at_least("checkpoint.seconds", self.seconds, 0)


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        """Write a checkpoint, and only then delete old ones, so that a full disk loses nothing."""
        tensors: dict[str, Tensor] = {}
        header = {"format": FORMAT, "state": _split_off_tensors(state, "", tensors)}
        path = self.folder / f"checkpoint-{step:09d}.safetensors"
        if path.exists() and not _is_checkpoint(path):
            _set_aside(path, f"{path} is no checkpoint of sparsetrain's.")
        files.save_tensors(path, tensors, header)
        for old in list(filter(_is_checkpoint, self._newest_first()))[2:]:
            old.unlink()

    def load(self) -> dict[str, Any] | None:
        """The newest intact state. A file that cannot be read is set aside, with a warning."""
        paths = self._newest_first()
        for path in paths:
            try:
                if not _is_checkpoint(path):
                    raise files.DamagedFileError(f"{path} is damaged, or is another program's.")
                tensors, header = files.load_tensors(path)
            except files.DamagedFileError as error:
                then = "Starting the stage again" if path == paths[-1] else "Using the previous one"
                _set_aside(path, f"A checkpoint cannot be read: {error} {then}.")
                continue
            if header["format"] > FORMAT:
                raise UsageError(f"A newer sparsetrain wrote {path}. Upgrade to resume from it.")
            return migrations.checkpoint(_put_tensors_back(header["state"], tensors))
        return None

    def clear(self, after: int = -1) -> None:
        """Delete the checkpoints, or those of later steps than `after`."""
        for path in filter(_is_checkpoint, self._newest_first()):
            if int(path.stem.removeprefix("checkpoint-")) > after:
                path.unlink()

    def _newest_first(self) -> list[Path]:
        """List the files with names like `save`'s. A user's checkpoint-best is not one."""
        paths = [p for p in self.folder.glob("checkpoint-*") if FILE_NAME.fullmatch(p.name)]
        return sorted(paths, reverse=True)


def _is_checkpoint(path: Path) -> bool:
    if not path.is_file():
        return False
    path.open("rb").close()  # A file that we may not read is an error, and is not damaged.
    return "state" in (files.header_of(path) or {})


def _set_aside(path: Path, fact: str) -> None:
    warn(f"{fact} The file is kept as {files.set_aside(path).name}.")


def as_reloaded(state: Any, owner: str) -> Any:
    """Return `state` as it would come back from a checkpoint, or raise if none can hold it.

    `owner` is what the error message calls the state.
    """
    tensors: dict[str, Tensor] = {}
    rest = json.dumps(_split_off_tensors(state, owner, tensors))
    return _put_tensors_back(json.loads(rest), {k: v.detach().clone() for k, v in tensors.items()})


def _split_off_tensors(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Return `value` in a form that JSON takes, and put its tensors in `tensors` by their paths."""
    if isinstance(value, Tensor | np.ndarray):
        while path in tensors:  # Keys that hold a slash can spell the same path.
            path += "'"
        tensors[path] = value if isinstance(value, Tensor) else torch.tensor(value)
        return {_TENSOR if isinstance(value, Tensor) else _ARRAY: path}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {k: _split_off_tensors(v, f"{path}/{k}", tensors) for k, v in value.items()}
        return {_PAIRS: _split_off_tensors([list(item) for item in value.items()], path, tensors)}
    if isinstance(value, list | tuple):
        items = [_split_off_tensors(v, f"{path}/{i}", tensors) for i, v in enumerate(value)]
        return items if isinstance(value, list) else {_TUPLE: items}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise UsageError(
        f"A checkpoint cannot hold {path.strip('/')}, a {type(value).__name__}. A state may have "
        "tensors, arrays, numbers and text, in lists, tuples and mappings."
    )


def _put_tensors_back(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_put_tensors_back(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if _TENSOR in value:
        return tensors[value[_TENSOR]]
    if _ARRAY in value:
        return tensors[value[_ARRAY]].numpy()
    if _TUPLE in value:
        return tuple(_put_tensors_back(value[_TUPLE], tensors))
    if _PAIRS in value:
        return dict(_put_tensors_back(value[_PAIRS], tensors))
    return {key: _put_tensors_back(item, tensors) for key, item in value.items()}
