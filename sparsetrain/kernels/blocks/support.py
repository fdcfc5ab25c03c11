"""Where the block kernels can run. Each obstacle is a reason that a report can show."""

import importlib.util
import math
import os
from collections.abc import Sequence

import numpy as np
import torch

from sparsetrain.kernels.blocks.index import most_groups
from sparsetrain.kernels.blocks.tuning import GRADIENTS, SIDES, TOKENS_IN_CACHE

DTYPES = (torch.bfloat16, torch.float16)
#: The kernels' offsets are 32-bit.
_MOST_ENTRIES = 2**31 - 1
#: CUDA's limit on the second and third axes of a grid.
_LONGEST_AXIS = 65_535
#: The first version with tensor descriptors that the host makes.
_OLDEST_TRITON = (3, 4)
#: Up to this Triton, the interpreter takes `int` of a vector, which this NumPy no longer allows.
_CLASHING_TRITON, _CLASHING_NUMPY = (3, 6), (2, 4)


def is_interpreted() -> bool:
    """Whether Triton runs its programs in Python, as for tests. They then take CPU tensors too."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def side_for(block: Sequence[int], shape: Sequence[int]) -> int:
    """Return the side of the largest square that tiles both, if there is no `shape_obstacle`."""
    return math.gcd(*block, *shape, SIDES[0])


def shape_obstacle(block: Sequence[int], shape: Sequence[int]) -> str | None:
    """Say why the kernels cannot take a weight of `shape` whose mask keeps tiles of `block`."""
    for name, (rows, columns) in (("blocks", block), ("weight", shape)):
        if math.gcd(rows, columns) % SIDES[-1] or not rows * columns:
            return f"the sides of its {rows}×{columns} {name} are not both multiples of {SIDES[-1]}"
    side = side_for(block, shape)
    padded = most_groups(shape, side) * GRADIENTS[side].group * side**2
    if padded > _MOST_ENTRIES or max(shape) // side > _LONGEST_AXIS:
        return "its weight is too large for the block kernels' 32-bit offsets"
    return None


def most_tokens(shape: Sequence[int]) -> int:
    """Return how many tokens one call may have. The last programs reach past the last token."""
    return min(_MOST_ENTRIES // max(shape) - TOKENS_IN_CACHE, _LONGEST_AXIS * TOKENS_IN_CACHE)


def device_obstacle(device: torch.device) -> str | None:
    if is_interpreted() and device.type != "meta":
        return _triton_obstacle()
    if device.type != "cuda" or torch.version.hip is not None:
        return "the block kernels need an NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"the block kernels need compute capability 8.0, and this GPU has {major}.{minor}"
    return _triton_obstacle()


def _triton_obstacle() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "the block kernels need Triton, which is not installed"
    import triton

    version = _version(triton.__version__)
    if version < _OLDEST_TRITON:
        oldest = ".".join(map(str, _OLDEST_TRITON))
        return f"the block kernels need Triton {oldest} or later, and this is {triton.__version__}"
    clashes = version <= _CLASHING_TRITON and _version(np.__version__) >= _CLASHING_NUMPY
    if clashes and is_interpreted():
        return f"the interpreter of Triton {triton.__version__} fails with NumPy {np.__version__}"
    return None


def _version(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")[:2]))
