"""Writing files whole or not at all, and reading files as people save them.

PyTorch is imported only by the functions that handle tensors, since listing runs must not load it.
"""

from __future__ import annotations

import codecs
import itertools
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import psutil
import safetensors

from sparsetrain.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor

PARTIAL_SUFFIX = ".partial"
_PARTIAL_NAME = re.compile(r"\.(.+)\.(\d{1,9})\.partial")
_METADATA_KEY = "sparsetrain"
_LARGEST_HEADER = 100_000_000  # That of the safetensors format.


class DamagedFileError(UsageError):
    """A file that cannot be what it claims to be."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "sparsetrain"


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_leftovers(folder: Path, is_ours: Callable[[str], object]) -> None:
    """Remove the partial files that killed processes left in `folder`.

    `is_ours(name)` says whether the caller writes a file of that name.
    """
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        named = _PARTIAL_NAME.fullmatch(path.name)
        if named and is_ours(named[1]) and not psutil.pid_exists(int(named[2])):
            path.unlink(missing_ok=True)


def set_aside(path: Path) -> Path:
    """Move a file out of the way to a free name beside it, and return that."""
    suffixes = (f".set-aside{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
    names = (path.with_name(path.name + suffix) for suffix in suffixes)
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def read_text(path: Path) -> str:
    return decoded(path.read_bytes(), str(path))


def decoded(raw: bytes, place: str) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark, with any line endings."""
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise UsageError(f"{place} is not UTF-8 text (line {line:,}). Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"{path} is damaged: {error}") from None


def header_of(path: Path) -> dict[str, Any] | None:
    """The header that `save_tensors` wrote, even if the tensors after it are damaged."""
    with suppress(OSError, ValueError, KeyError, TypeError), path.open("rb") as file:
        size = min(int.from_bytes(file.read(8), "little"), _LARGEST_HEADER)
        return dict(json.loads(json.loads(file.read(size))["__metadata__"][_METADATA_KEY]))
    return None


def save_tensors(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """A safetensors file that also holds `header`, as JSON, and a checksum of both."""
    import safetensors.torch
    import torch

    plain = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    metadata = json.dumps({**header, "checksum": _checksum_with(header, plain)})
    write_bytes(path, safetensors.torch.save(plain, {_METADATA_KEY: metadata}))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the header that `save_tensors` wrote, verified."""
    try:
        tensors = _tensors_in(path)
        if (header := header_of(path)) is None:
            raise ValueError("sparsetrain did not write it")
        intact = header.pop("checksum") == _checksum_with(header, tensors)
    except FileNotFoundError:
        raise DamagedFileError(f"{path} is missing.") from None
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(f"{path} is damaged or foreign: {error}.") from None
    if not intact:
        raise DamagedFileError(f"{path} is damaged: its checksum does not match.")
    return tensors, header


def _tensors_in(path: Path) -> dict[str, Tensor]:
    import safetensors.torch

    if not str(path).isprintable():  # safetensors opens only paths that are valid UTF-8.
        return safetensors.torch.load(path.read_bytes())
    with safetensors.safe_open(path, "pt") as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def checksum(parts: Iterable[Tensor | str]) -> str:
    import torch

    value = 0
    for part in parts:
        if isinstance(part, str):
            value = zlib.crc32(part.encode(errors="surrogateescape"), value)
        else:
            value = zlib.crc32(part.contiguous().reshape(-1).view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


def tensors_checksum(tensors: Mapping[str, Tensor]) -> str:
    return checksum(
        part
        for name, tensor in sorted(tensors.items())
        for part in (f"{name}{tuple(tensor.shape)}{tensor.dtype}", tensor)
    )


def _checksum_with(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    return checksum([json.dumps(header), tensors_checksum(tensors)])
