"""Where the block kernels beat the dense product, by what a prototype of them did on an H100.

The figures are the speed of a layer's three products over dense bfloat16. Between them we
interpolate. A layer, batch or sparsity below all that were measured is taken to lose.
"""

import math

import numpy as np

_SPARSITIES = (0.5, 0.75, 0.9, 0.95)
#: A 4096 × 4096 layer on 16,384 tokens, for each side of a block.
_LARGE_WEIGHTS = 4096 * 4096
_LARGE = {
    128: (1.56, 2.9, 5.7, 7.1),
    64: (1.04, 2.0, 4.5, 6.3),
    32: (0.45, 0.92, 2.4, 3.5),
    16: (0.14, 0.25, 0.58, 1.07),
}
#: A 3072 × 768 layer on 4,096 tokens, with blocks of 128. Others are taken to lose the same share.
_SMALL_WEIGHTS, _SMALL_TOKENS = 3072 * 768, 4096
_SMALL = (1.2, 1.6, 2.4, 2.9)
#: A smaller gain could be lost on another GPU, or to the passes that mask and add up.
_LEAST_GAIN = 1.15
#: An estimate of the weights × tokens whose dense products take an H100 as long as the host takes
#: to start our five kernels, about 0.25 ms. Below it an eager step would wait for the host. It
#: holds for replayed steps too, so that replaying a run does not change its rounding.
_LEAST_WORK = 3 * 10**10


def wins(side: int, weights: int, sparsity: float) -> bool:
    """Whether the kernels win, given enough tokens, if they can skip this share of the blocks."""
    if weights < _SMALL_WEIGHTS or sparsity < _SPARSITIES[0]:
        return False
    large = np.interp(sparsity, _SPARSITIES, _LARGE[side])
    share = np.interp(sparsity, _SPARSITIES, np.divide(_SMALL, _LARGE[128]))
    sizes = np.log([_SMALL_WEIGHTS, _LARGE_WEIGHTS])
    return bool(large * np.interp(math.log(weights), sizes, [share, 1]) >= _LEAST_GAIN)


def fewest_tokens(weights: int) -> int:
    return max(_SMALL_TOKENS, math.ceil(_LEAST_WORK / weights))
