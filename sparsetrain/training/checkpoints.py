"""A stage's two newest checkpoints, as safetensors files with no pickle in them."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from sparsetrain import files
from sparsetrain.durations import Duration
from sparsetrain.errors import UsageError, check_at_least

FORMAT = 1
FILE_NAME = re.compile(r"checkpoint-\d{9,}\.safetensors")
_TENSOR = "$tensor"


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
        """Older files go only once the new one is whole, so a full disk loses nothing."""
        tensors: dict[str, Tensor] = {}
        header = {"format": FORMAT, "state": _split_off_tensors(state, "", tensors)}
        path = self.folder / f"checkpoint-{step:09d}.safetensors"
        files.save_tensors(path, tensors, header)
        for old in self._newest_first()[2:]:
            old.unlink()

    def load(self) -> dict[str, Any] | None:
        """The newest intact state. Damaged files are passed over and deleted, with a warning."""
        paths = self._newest_first()
        for path in paths:
            try:
                tensors, header = files.load_tensors(path)
            except files.DamagedFileError as error:
                then = "Starting the stage again" if path == paths[-1] else "Using the previous one"
                warnings.warn(f"A checkpoint cannot be read: {error} {then}.", stacklevel=2)
                path.unlink()
                continue
            if header["format"] > FORMAT:
                raise UsageError(f"A newer sparsetrain wrote {path}. Upgrade to resume from it.")
            state: dict[str, Any] = _put_tensors_back(header["state"], tensors)
            return state
        return None

    def clear(self) -> None:
        for path in self._newest_first():
            path.unlink()

    def _newest_first(self) -> list[Path]:
        """Only names that `save` gives, so that a copy such as checkpoint-best is left alone."""
        paths = [p for p in self.folder.glob("checkpoint-*") if FILE_NAME.fullmatch(p.name)]
        return sorted(paths, reverse=True)


def _split_off_tensors(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[path] = value
        return {_TENSOR: path}
    if isinstance(value, Mapping):
        return {k: _split_off_tensors(v, f"{path}/{k}", tensors) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_split_off_tensors(v, f"{path}/{i}", tensors) for i, v in enumerate(value)]
    return value


def _put_tensors_back(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, dict):
        if _TENSOR in value:
            return tensors[value[_TENSOR]]
        return {key: _put_tensors_back(item, tensors) for key, item in value.items()}
    if isinstance(value, list):
        return [_put_tensors_back(item, tensors) for item in value]
    return value
