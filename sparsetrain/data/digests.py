"""A 64-bit digest of an example's content, by which it is recognised wherever it turns up.

Runs store these numbers and held-out splits follow from them, so they must never change.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

#: How far to follow the attributes of unknown objects, which may refer to each other.
_DEEPEST_OBJECT = 3


def digest(value: object) -> int:
    """Digest bytes, text, numbers, tensors, arrays, images, or containers and objects of those.

    Only the values count, and not their shape: an image and its pixels as a tensor are the same.
    """
    return _digest(_contents(value, _DEEPEST_OBJECT))


def digests(values: Iterable[object]) -> Tensor:
    """The `digest` of each value, as int64."""
    return torch.tensor([digest(value) for value in values], dtype=torch.long)


def row_digests(rows: Tensor) -> Tensor:
    """The same as `digests(rows)`, but quicker."""
    content = _bytes_of(rows).reshape(len(rows), -1) if len(rows) else ()
    return torch.tensor([_digest([row]) for row in content], dtype=torch.long)


def _digest(contents: Iterable[Any]) -> int:
    hashed = hashlib.sha256()
    for content in contents:
        hashed.update(len(content).to_bytes(8, "little"))
        hashed.update(content)
    return int.from_bytes(hashed.digest()[:8], "little", signed=True)


def _contents(value: Any, depth: int) -> Iterator[Any]:
    """Yield the runs of bytes that make up a value."""
    if isinstance(value, Image.Image):
        value = np.atleast_3d(np.asarray(value)).transpose(2, 0, 1)
    elif isinstance(value, int | float | np.generic) or is_list_of_numbers(value):
        value = np.asarray(value)
    if isinstance(value, bytes):
        yield value
    elif isinstance(value, Tensor):
        yield _bytes_of(value)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        # A model is given doubles as float32, so it sees no difference.
        narrowed = value.astype(np.float32) if value.dtype == np.float64 else value
        yield np.ascontiguousarray(narrowed).reshape(-1).view(np.uint8)
    elif isinstance(value, np.ndarray):
        yield str(value.tolist()).encode(errors="surrogatepass")
    elif isinstance(value, Mapping):
        yield from _contents([value[key] for key in sorted(value, key=str)], depth)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _contents(item, depth)
    elif hasattr(value, "__array__"):  # Such as a row of pandas.
        yield from _contents(np.asarray(value), depth)
    elif attributes := _attributes(value):
        if depth:
            yield from _contents(attributes, depth - 1)
    elif " at 0x" not in (text := str(value)) or isinstance(value, str):  # No memory address.
        yield text.encode(errors="surrogatepass")


def is_list_of_numbers(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, int | float) for item in value)


def _attributes(value: object) -> dict[str, Any]:
    if isinstance(value, str | type):
        return {}
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return dict(getattr(value, "__dict__", slots))


def _bytes_of(tensor: Tensor) -> Any:
    dense = tensor.detach().cpu().to_dense()
    narrowed = dense.float() if dense.dtype == torch.float64 else dense
    flat = narrowed.reshape(-1)
    # A single value counts as contiguous whatever its stride, which `view` then refuses.
    packed = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return packed.view(torch.uint8).numpy()
