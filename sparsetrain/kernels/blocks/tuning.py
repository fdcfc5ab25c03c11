"""How the kernels cut up their work. The settings were chosen by timing on an H100."""

from typing import NamedTuple


class ProductTuning(NamedTuple):
    tile: int
    """The tokens of one program."""
    step: int
    """The input features of one turn of its loop, at most one block."""
    warps: int
    stages: int


class GradientTuning(NamedTuple):
    group: int
    """The kept blocks of one program. They lie in one row of blocks, and so share an operand."""
    step: int
    """The tokens of one turn of its loop."""
    warps: int
    stages: int
    programs: int
    """The tokens are split until there are about this many programs."""


#: The sides of the blocks that have kernels, the fastest first.
SIDES = (128, 64, 32, 16)
PRODUCTS = {
    128: ProductTuning(128, 64, 4, 3),
    64: ProductTuning(128, 64, 4, 3),
    32: ProductTuning(256, 32, 4, 3),
    16: ProductTuning(256, 16, 4, 4),
}
#: For loads through the tensor memory accelerator (TMA) of compute capability 9.0.
PRODUCTS_WITH_TMA = PRODUCTS | {64: ProductTuning(256, 32, 4, 4)}
GRADIENTS = {
    128: GradientTuning(1, 64, 4, 3, 264),
    64: GradientTuning(2, 64, 4, 3, 396),
    32: GradientTuning(4, 64, 4, 3, 528),
    16: GradientTuning(8, 64, 4, 3, 528),
}
#: A product works through this many tokens at a time, which keeps their inputs in the L2 cache.
TOKENS_IN_CACHE = 1024
#: A program of the weight's gradient sums over a multiple of this many tokens.
TOKENS_IN_SHARE = 256
