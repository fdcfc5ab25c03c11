"""Writing files whole or not at all, and reading files as people save them.

PyTorch is imported only by the functions that handle tensors, since listing runs must not load it.
"""

from __future__ import annotations

import codecs
import itertools
import json
import math
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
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
#: Tensors are read, written and checked in pieces of about this many bytes, and never all at once.
_PIECE_BYTES = 1 << 22
_BITS = ":bits"
#: What the safetensors format calls each of PyTorch's dtypes.
_DTYPE_NAMES = {
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{"bool": "BOOL", "complex64": "C64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
}


class DamagedFileError(UsageError):
    """A file that cannot be what it claims to be."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "sparsetrain"


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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


class LazyTensors(Mapping[str, "Tensor"]):
    """Tensors that are made whenever they are asked for, so that only one need be in memory."""

    def __init__(self, makers: Mapping[str, Callable[[], Tensor]]) -> None:
        self._makers = makers

    def __getitem__(self, name: str) -> Tensor:
        return self._makers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


def save_tensors(
    path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any], as_bits: bool = False
) -> None:
    """Write a safetensors file that also holds `header`, as JSON, and a checksum of both.

    With `as_bits`, the tensors are masks, and each is stored as `NAME:bits`.
    """
    if as_bits:
        masks = tensors
        header = {**header, "bits": {name: list(mask.shape) for name, mask in masks.items()}}
        tensors = LazyTensors({name + _BITS: partial(packed_bits, masks[name]) for name in masks})
    # The library's own writer needs all the tensors at once, and refuses those that share memory.
    forms: dict[str, tuple[int, str, list[int]]] = {}

    def noting_form(name: str) -> Tensor:
        tensor = tensors[name]
        if (dtype := _DTYPE_NAMES.get(str(tensor.dtype).removeprefix("torch."))) is None:
            raise UsageError(f"A safetensors file cannot hold {name}, which is {tensor.dtype}.")
        forms[name] = tensor.element_size(), dtype, list(tensor.shape)
        return tensor

    whole = _checksum_with(header, LazyTensors({n: partial(noting_form, n) for n in tensors}))
    index: dict[str, Any] = {
        "__metadata__": {_METADATA_KEY: json.dumps({**header, "checksum": whole})}
    }
    # The widest entries come first, so that every tensor starts at a multiple of its entry's size.
    order, start = sorted(forms, key=lambda name: (-forms[name][0], name)), 0
    for name in order:
        width, dtype, shape = forms[name]
        end = start + width * math.prod(shape)
        index[name], start = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}, end
    text = json.dumps(index, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with atomic(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in order:
            file.writelines(_pieces_of(tensors[name]))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the header that `save_tensors` wrote, verified."""
    tensors, header = load_compactly(path)
    return dict(tensors), header


def load_compactly(path: Path) -> tuple[Mapping[str, Tensor], dict[str, Any]]:
    """As `load_tensors`, but a mask that is stored as bits stays so until it is asked for."""
    try:
        tensors = dict(each_tensor(path))
        if (header := header_of(path)) is None:
            raise ValueError("sparsetrain did not write it")
        intact = header.pop("checksum") == _checksum_with(header, tensors)
        shapes = header.pop("bits", {})
        masks = {n: partial(unpacked_bits, tensors[n + _BITS], shapes[n]) for n in shapes}
    except FileNotFoundError:
        raise DamagedFileError(f"{path} is missing.") from None
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(f"{path} is damaged or foreign: {error}.") from None
    if not intact:
        raise DamagedFileError(f"{path} is damaged: its checksum does not match.")
    return LazyTensors(masks) if masks else tensors, header


def each_tensor(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Read any safetensors file, one tensor at a time and by name. Each has its own memory."""
    import safetensors.torch

    if not str(path).isprintable():  # safetensors opens only paths that are valid UTF-8.
        yield from sorted(safetensors.torch.load(path.read_bytes()).items())
        return
    with safetensors.safe_open(path, "pt") as file:
        names = sorted(file.keys(), reverse=True)
    while names:
        # The pages of a mapped file count as memory until it is closed.
        with safetensors.safe_open(path, "pt") as file:
            mapped = 0
            while names and mapped < _PIECE_BYTES:
                tensor = file.get_tensor(name := names.pop()).clone()
                mapped += tensor.nbytes
                yield name, tensor


def packed_bits(mask: Tensor) -> Tensor:
    """One bit for each entry in row-major order, with the first in a byte's highest bit."""
    import numpy as np
    import torch

    return torch.from_numpy(np.packbits(mask.detach().to("cpu", copy=True).numpy()))


def unpacked_bits(bits: Tensor, shape: Sequence[int]) -> Tensor:
    import numpy as np
    import torch

    entries = np.unpackbits(bits.numpy(), count=math.prod(shape))
    return torch.from_numpy(entries.view(bool)).view(tuple(shape))


def checksum(parts: Iterable[Tensor | str]) -> str:
    value = 0
    for part in parts:
        if isinstance(part, str):
            value = zlib.crc32(part.encode(errors="surrogateescape"), value)
            continue
        for piece in _pieces_of(part):
            value = zlib.crc32(piece, value)
    return f"{value:08x}"


def tensors_checksum(tensors: Mapping[str, Tensor]) -> str:
    return checksum(
        part
        for name, tensor in ((name, tensors[name]) for name in sorted(tensors))
        for part in (f"{name}{tuple(tensor.shape)}{tensor.dtype}", tensor)
    )


def checksum_of_file(path: Path) -> str:
    """The `tensors_checksum` of an intact file's tensors, none of which is loaded."""
    dtypes, value = {stored: name for name, stored in _DTYPE_NAMES.items()}, 0
    with path.open("rb") as file:
        index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        first = file.tell()
        for name in sorted(index.keys() - {"__metadata__"}):
            entry = index[name]
            form = f"{name}{tuple(entry['shape'])}torch.{dtypes[entry['dtype']]}"
            value, (start, end) = zlib.crc32(form.encode(), value), entry["data_offsets"]
            file.seek(first + start)
            for place in range(start, end, _PIECE_BYTES):
                value = zlib.crc32(file.read(min(end - place, _PIECE_BYTES)), value)
    return f"{value:08x}"


def _pieces_of(tensor: Tensor) -> Iterator[memoryview]:
    """Yield the bytes of a tensor in row-major order, wherever and however it is stored."""
    import torch

    if not tensor.numel():
        return
    rows = torch.atleast_1d(tensor.detach())
    row_bytes = rows.numel() // len(rows) * rows.element_size()
    for part in rows.split(max(_PIECE_BYTES // row_bytes, 1)):
        # NumPy gets a copy, since a tensor that was lent to it cannot be watched for writes.
        own = torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part)
        yield own.view(-1).view(torch.uint8).numpy().data


def _checksum_with(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    return checksum([json.dumps(header), tensors_checksum(tensors)])
