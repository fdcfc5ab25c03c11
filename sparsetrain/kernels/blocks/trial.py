"""Trying the block kernels against dense products, once for each device, dtype and block.

What Triton compiles depends on its version and on the GPU, and it needs a C compiler at run time.
So a kernel is trusted only after it has run here, and has given the right result.
"""

import torch
from torch import Tensor

from sparsetrain.base import graphs
from sparsetrain.base.precision import without_autocast
from sparsetrain.errors import described, warn
from sparsetrain.kernels.blocks import operators
from sparsetrain.kernels.blocks.index import BlockIndex

#: It has an empty row, an empty column, and a row that fills more than a group of most sizes.
_BLOCKS = ((1, 0, 1, 1, 1, 1), (0, 0, 0, 0, 0, 0), (0, 0, 1, 0, 0, 1))
#: No tile divides it, and the weight's gradient takes it in two shares.
_TOKENS = 300
_failures: dict[tuple[torch.device, torch.dtype, torch.dtype, int], str | None] = {}


def failure(device: torch.device, dtype: torch.dtype, stored: torch.dtype, side: int) -> str | None:
    """Say why these kernels must not be used, or return None if they have passed their trial.

    They compute in `dtype`, with a weight and a bias that are `stored` in that or another.
    """
    key = device, dtype, stored, side
    if key not in _failures:
        if graphs.is_capturing(device):  # The trial has to read its results.
            return "a CUDA graph was captured before the block kernels had run once"
        try:
            with torch.no_grad(), without_autocast(torch.device("cpu")):
                wrong = _wrong_results(device, dtype, stored, side)
            found = f"the block kernels gave a wrong {wrong[0]} in their trial" if wrong else None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's compiler and launcher raise errors of many classes.
            found = f"the block kernels failed in their trial ({described(error)})"
        _failures[key] = found
        if found is not None:
            warn(f"Layers with blocks of {side} run dense in {dtype}, since {found}.")
    return _failures[key]


def _wrong_results(
    device: torch.device, dtype: torch.dtype, stored: torch.dtype, side: int
) -> list[str]:
    """Name the results that differ from the CPU's.

    The operands are small integers, so every sum is exact in float32 in any order. A product must
    therefore match up to its one rounding at the end.
    """
    generator = torch.Generator().manual_seed(0)  # The run's own random draws stay as they are.

    def integers(*shape: int) -> Tensor:
        return torch.randint(-2, 3, shape, generator=generator, dtype=torch.float32, device="cpu")

    blocks = torch.tensor(_BLOCKS, dtype=torch.bool, device="cpu")
    mask = blocks.repeat_interleave(side, 0).repeat_interleave(side, 1)
    mask[0, 1] = False
    height, width = mask.shape
    weight, inputs = integers(height, width), integers(_TOKENS, width)
    gradient, masked = integers(_TOKENS, height), weight * mask

    index = BlockIndex(mask.to(device), side)
    cast = operators.masked_cast(weight.to(device, stored), index.mask, index.groups, side, dtype)
    pairs = {"masked weight": (cast, masked)}
    for name, given, lines, matrix in (
        ("product with the transposed weight", inputs, index.by_row, masked.T),
        ("product with the weight", gradient, index.by_column, masked),
    ):
        for suffix, bias in (("", None), (" and a bias", integers(matrix.shape[1]))):
            sent = given.to(device, dtype), cast, None if bias is None else bias.to(device, stored)
            found = operators.product(*sent, index.mask, lines, side, given is inputs)
            pairs[name + suffix] = found, given @ matrix + (0 if bias is None else bias)
    operands, dense = (gradient.to(device, dtype), inputs.to(device, dtype)), gradient.T @ inputs
    for name, expected in (("gradient", dense * mask), ("dense gradient", dense)):
        index.ask_for_dense_gradient(expected is dense)
        found = operators.weight_gradient(*operands, index.mask, index.groups, side, stored)
        pairs[name] = found, expected
    return [
        name
        for name, (found, expected) in pairs.items()
        if not torch.allclose(found.cpu().float(), expected, torch.finfo(found.dtype).eps, atol=0)
    ]
