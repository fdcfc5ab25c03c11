"""A 64-bit digest of an example's content, by which it is recognised wherever it turns up.

Runs store these numbers and held-out splits follow from them, so they must never change.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image
from torch import Tensor

Array = npt.NDArray[Any]
Content = Array | bytes
#: How far to follow the attributes of unknown objects, which may refer to each other.
_DEEPEST_OBJECT = 3


def digest(value: object) -> int:
    """Digest bytes, text, numbers, tensors, arrays, images, or containers and objects of those.

    Only the values count, and not their shape: an image and its pixels as a tensor are the same.
    """
    return digest_of(contents(value))


def digests(values: Iterable[object]) -> Tensor:
    """The `digest` of each value, as int64."""
    return torch.tensor([digest(value) for value in values], dtype=torch.long)


def row_digests(rows: Tensor) -> Tensor:
    """The same as `digests(rows)`, but quicker."""
    content = _flat(_as_array(rows)).reshape(len(rows), -1) if len(rows) else ()
    return torch.tensor([digest_of([row]) for row in content], dtype=torch.long)


def digest_of(parts: Iterable[Content]) -> int:
    hashed = hashlib.sha256()
    for part in parts:
        size = len(part) if isinstance(part, bytes) else part.nbytes
        hashed.update(size.to_bytes(8, "little"))
        hashed.update(part if isinstance(part, bytes) else part.data)
    return int.from_bytes(hashed.digest()[:8], "little", signed=True)


def contents(value: Any, depth: int = _DEEPEST_OBJECT) -> Iterator[Content]:
    """Yield what a value is made of: its numbers as flat arrays, and the rest as bytes."""
    if isinstance(value, bytes | str):
        yield value if isinstance(value, bytes) else value.encode(errors="surrogatepass")
    elif isinstance(value, Tensor):
        yield _flat(_as_array(value))
    elif isinstance(value, Image.Image):
        yield _flat(np.atleast_3d(np.asarray(value)).transpose(2, 0, 1))
    elif isinstance(value, int | float) or is_list_of_numbers(value) or hasattr(value, "__array__"):
        array = np.asarray(value)
        yield _flat(array) if array.dtype.kind in "biufc" else ascii(array.tolist()).encode()
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from contents(value[key], depth)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from contents(item, depth)
    elif attributes := _attributes(value):
        if depth:
            yield from contents(attributes, depth - 1)
    elif " at 0x" not in (text := str(value)):  # A memory address differs from run to run.
        yield from contents(text)


def is_list_of_numbers(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, int | float) for item in value)


def _attributes(value: object) -> dict[str, Any]:
    if isinstance(value, type | PurePath):  # A path caches its hash, which differs between runs.
        return {}
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return dict(getattr(value, "__dict__", slots))


def _as_array(tensor: Tensor) -> Array:
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy(force=True)


def _flat(array: Array) -> Array:
    if array.dtype == np.float64:  # A model is given doubles as float32.
        with np.errstate(over="ignore"):
            array = array.astype(np.float32)
    return np.ascontiguousarray(array).reshape(-1)
