"""What the kernels know of this processor. Tile sizes and the choice of kernel follow from it."""

from collections.abc import Mapping
from typing import Any

import numba
import torch
from llvmlite import binding

FLOAT_BYTES = 4
CACHE_LINE = 64

_FEATURES = numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
#: How many floats a vector register holds, and how many such registers there are.
REGISTER_LANES, REGISTERS = next(
    (
        shape
        for feature, shape in (("+avx512f", (16, 32)), ("+avx", (8, 16)), ("+sse2", (4, 16)))
        if feature in _FEATURES.split(",")
    ),
    (4, 32),  # Arm's NEON.
)

# Older versions of PyTorch do not tell the sizes. Few processors have less than is assumed then.
_CAPABILITIES: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
#: The bytes of one core's first-level data cache, and of its second-level cache.
L1_BYTES: int = _CAPABILITIES.get("l1d_cache_size") or 32 << 10
L2_BYTES: int = _CAPABILITIES.get("l2_cache_size") or 512 << 10
