"""The header that every exported safetensors file has."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from sparsetrain import models
from sparsetrain.base import files
from sparsetrain.errors import UsageError

FORMAT = 1
ONNX_FORMAT_KEY = "sparsetrain_format"
#: That key as protobuf stores it, so that a text which merely mentions it is not taken for ours.
_ONNX_MARK = b"\x0a%c%b\x12" % (len(ONNX_FORMAT_KEY), ONNX_FORMAT_KEY.encode())
PathLike = str | os.PathLike[str]
Architecture = Mapping[str, Any]
"""The `name` of a function in `sparsetrain.models`, and its `arguments`."""


def write_export(
    path: PathLike,
    kind: str,
    tensors: Mapping[str, Tensor],
    architecture: Architecture | None,
    **more: Any,
) -> None:
    header = {"format": FORMAT, "kind": kind, "architecture": architecture, **more}
    files.save_tensors(free_path(path), tensors, header)


def free_path(path: PathLike) -> Path:
    """Return `path` to write an export to, or raise if it holds anything but an earlier export."""
    target = Path(path).expanduser()
    if target.exists() and not (
        target.is_file() and (is_export(target) or not target.stat().st_size)
    ):
        raise UsageError(
            f"{target} exists and is no export of sparsetrain's, so it was kept. Move it, or "
            "write somewhere else."
        )
    files.remove_leftovers(target.parent, target.name.__eq__)
    return target


def is_export(path: Path) -> bool:
    if "kind" in (files.header_of(path) or {}):
        return True
    with path.open("rb") as file:  # An ONNX file ends with its metadata, apart from functions.
        file.seek(max(path.stat().st_size - (1 << 20), 0))
        return _ONNX_MARK in file.read()


def read_export(
    path: PathLike, kind: str, model: nn.Module | None
) -> tuple[dict[str, Tensor], dict[str, Any], nn.Module]:
    """Read a file's tensors and header, and return them with the model to load them into.

    That is `model`, or without one a new model of the architecture that the header names.
    """
    tensors, header = files.load_tensors(Path(path).expanduser())
    if header.get("kind") != kind:
        raise UsageError(
            f"{path} is no {kind} export: it holds {header.get('kind', 'plain tensors')}."
        )
    if header.get("format") != FORMAT:
        raise UsageError(
            f"{path} has format {header.get('format')!r}. Upgrade sparsetrain to read it."
        )
    if model is not None:
        return tensors, header, model
    architecture = header.get("architecture")
    known = [name for name in models.__all__ if getattr(models, name) not in models.FROM_ELSEWHERE]
    if not isinstance(architecture, dict) or architecture.get("name") not in known:
        raise UsageError(f"{path} does not name one of sparsetrain's architectures. Pass model=.")
    try:
        return tensors, header, getattr(models, architecture["name"])(**architecture["arguments"])
    except (TypeError, KeyError, RuntimeError) as error:
        raise files.DamagedFileError(f"{path} describes no valid model: {error}") from None
