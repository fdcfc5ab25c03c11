"""The IDX files of MNIST and its kin."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

from sparsetrain.base.files import DamagedFileError

_UNSIGNED_BYTES = b"\0\0\x08"


def read_idx(path: Path, dimensions: int) -> Tensor:
    """A uint8 array, from a file that may be gzipped whatever its name."""
    with path.open("rb") as raw:
        zipped = raw.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(path) if zipped else path.open("rb") as file:
            header = file.read(4 + 4 * dimensions)
            if header[:4] != _UNSIGNED_BYTES + bytes([dimensions]):
                raise DamagedFileError(f"{path} is no IDX file with {dimensions} dimensions.")
            shape = struct.unpack(f">{dimensions}I", header[4:])
            size, content = math.prod(shape), bytearray()
            # In pieces, so that a header's claim never sizes an allocation.
            while len(content) <= size and (piece := file.read(1 << 22)):
                content += piece
    except (EOFError, gzip.BadGzipFile, zlib.error, struct.error) as error:
        raise DamagedFileError(f"{path} is truncated or corrupt: {error}.") from None
    if len(content) != size or not size:
        found = "more" if len(content) > size else f"{len(content):,}"
        raise DamagedFileError(
            f"{path} is truncated or corrupt: its header claims {size:,} bytes, and it "
            f"holds {found}."
        )
    return torch.frombuffer(content, dtype=torch.uint8).view(shape)


def idx_bytes(array: Tensor) -> bytes:
    shape = struct.pack(f">{array.dim()}I", *array.shape)
    return _UNSIGNED_BYTES + bytes([array.dim()]) + shape + array.numpy().tobytes()
