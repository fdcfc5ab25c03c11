"""The rule that chooses between the sparse and the dense kernel.

It goes by counts and shapes alone, so that a run always makes the same choices. Costs are in units
of one multiply-add of a dense kernel.
"""

import math

from sparsetrain.kernels.index import SparseWeight
from sparsetrain.kernels.layout import SMALLEST_BATCH_LAST
from sparsetrain.kernels.linear import MOST_ONE_BY_ONE
from sparsetrain.kernels.tiles import LANES

_PRODUCT = 1.7  # One multiply-add of the sparse kernel.
_PRODUCT_OF_ONE = 32  # The same for a single example, which fills no vector.
_FIND = 5  # Finding and fetching one activation, for each channel and tap.
_TRANSPOSE = 18  # The same where channels lie side by side, and so must be transposed.
_RELAYOUT = 60  # Moving one activation from one layout to another.
_GATHER = 300  # Gathering one kept weight and scattering its gradient, in training.
_READ_DENSE = 14  # Reading one weight of the dense kernel from memory.
_FULL_VECTOR = 8  # No cost, but the number of input channels that fill a dense kernel's vector.
_CALL = 8e6  # The Python around one pass of a kernel.
_FLOW = 1.2e8  # What a LayoutMode adds to a pass that stays dense.
#: Leaving the kernels' layout and coming back takes two calls, which equal this many activations.
DETOUR = int(2 * _CALL / _RELAYOUT)


def linear_wins(index: SparseWeight, batch: int, is_training: bool) -> bool:
    if batch <= MOST_ONE_BY_ONE and not is_training:
        sparse = index.kept * batch * _PRODUCT_OF_ONE + _CALL / 2
    else:
        sparse = _in_tiles(index, batch, _TRANSPOSE, is_training)
    return sparse < _dense(index, batch, is_training)


def convolution_wins(
    index: SparseWeight,
    batch: int,
    pixels: int,
    relayouts: int,
    is_training: bool,
    slowed: float = 0,
) -> bool:
    """Whether the sparse kernel is expected to beat the dense one on this convolution.

    `relayouts` is how many more activations change layout for the sparse kernel, and may be
    negative. If it would start a LayoutMode, `slowed` is the share of the model that gains
    nothing from one.
    """
    if batch < SMALLEST_BATCH_LAST:  # The layout is a stock one, so staying in it gains nothing.
        sparse = _in_tiles(index, batch * pixels, _TRANSPOSE, is_training)
        sparse += _RELAYOUT * max(relayouts, 0)
    else:
        sparse = _in_tiles(index, batch * pixels, _move(batch), is_training)
        # The normalisation and the activation that follow then run through Python too.
        sparse += _RELAYOUT * relayouts + _CALL * (2 if is_training else 1)
        sparse += _FLOW * slowed
    return sparse < _dense(index, batch * pixels, is_training)


def _move(batch: int) -> float:
    """Return the cost of bringing one batch-last activation to the kernel.

    A tile that spans several pixels is copied together from pieces, and ragged ones fill no vector.
    """
    if batch % LANES == 0:
        return _FIND
    pieces = LANES / batch
    return _FIND + pieces if batch % SMALLEST_BATCH_LAST == 0 else _FIND + 3 + 2 * pieces


def may_win(index: SparseWeight, batch: int) -> bool:
    """Whether a convolution wins on the largest of images, with no change of layout."""
    return convolution_wins(index, batch, 1 << 20, 0, is_training=False)


def usually_wins(index: SparseWeight) -> bool:
    """Whether the sparse kernel wins in typical training: at batch 128, on maps of 8×8."""
    if index.mask.dim() == 2:
        return linear_wins(index, 128, is_training=True)
    return convolution_wins(index, 128, 64, 0, is_training=True)


def _in_tiles(index: SparseWeight, lanes: int, move: float, is_training: bool) -> float:
    moved = index.inputs * math.prod(index.geometry.kernel) + index.outputs
    for_each_lane = index.kept * _PRODUCT + moved * move
    for_each_call = index.kept * _GATHER + 2 * _CALL if is_training else _CALL
    return for_each_lane * LANES * math.ceil(lanes / LANES) + for_each_call


def _dense(index: SparseWeight, lanes: int, is_training: bool) -> float:
    # A dense kernel fills its vectors with channels, so it wastes most of them on a colour image.
    waste = max(_FULL_VECTOR / index.inputs, 1) if index.mask.dim() == 4 else 1
    return index.size * (waste * lanes + _READ_DENSE * (2 if is_training else 1))
