"""The rule that chooses between the sparse and the dense kernel.

It goes by counts, shapes and the processor's registers and caches. It times nothing, so a run
always makes the same choices on one machine. Costs are cycles for one pass, of a core that starts
two vector loads and two multiply-adds in each cycle. A training step counts as three passes.
"""

import math

from sparsetrain.kernels.index import SparseWeight
from sparsetrain.kernels.layout import SMALLEST_BATCH_LAST
from sparsetrain.kernels.machine import FLOAT_BYTES, REGISTER_LANES
from sparsetrain.kernels.operators import MOST_ONE_BY_ONE
from sparsetrain.kernels.rows import COLUMNS_IN_CACHE, block_width
from sparsetrain.kernels.tiles import LANES

_VECTORS = LANES // REGISTER_LANES  # In one run.
_MULTIPLY_ADD = 1 / (2 * REGISTER_LANES)  # One of a dense kernel, which is bound by these alone.
#: A sparse entry is bound by its loads: the run, its value, its slot and at times its address.
_ENTRY = (_VECTORS + 2.5) / 2
#: Both gradients together are bound by two multiply-adds for each vector, and the sum of lanes.
_ENTRY_BACKWARD = _VECTORS + 1.75 * max(1, _VECTORS // 4)
_ENTRY_OF_ONE = 1  # For a single example, which fills no vector.
_FROM_L2 = 8  # Fetching a run from the second-level cache, or writing it back.
#: Transposing a run: a load and a store for each vector, and a shuffle for each halving.
_TRANSPOSE = _FROM_L2 + _VECTORS * (math.log2(REGISTER_LANES) + 1)
_FROM_MEMORY = FLOAT_BYTES / 8  # Streaming one number from memory.
_RELAYOUT = 4 * _FROM_MEMORY  # Moving one activation from one layout to another.
_GATHER = 8  # Gathering one kept weight and scattering its gradient, in training.
_FULL_VECTOR = 8  # No cost, but the number of input channels that fill a dense kernel's vector.
#: The Python around one pass of a kernel.
CALL = 2.5e5
_FLOW = 15 * CALL  # What a LayoutMode adds to a pass that stays dense.
#: Leaving the kernels' layout and coming back takes two calls, which equal this many activations.
DETOUR = int(2 * CALL / _RELAYOUT)


def linear_wins(index: SparseWeight, batch: int, is_training: bool) -> bool:
    if batch <= MOST_ONE_BY_ONE and not is_training:
        sparse = index.kept * batch * _ENTRY_OF_ONE + CALL / 2
    else:
        sparse = _in_tiles(index, batch, _TRANSPOSE, is_training)
    return sparse + index.surcharge < _dense(index, batch, is_training)


def small_batch_wins(
    index: SparseWeight, lanes: int, channels_last: bool, is_training: bool
) -> bool:
    """Judge a convolution in its stock layout, whose output has `lanes` pixels in all examples."""
    # Too few channels to transpose, or pixels a stride apart, move one number at a time.
    fills_vectors = (
        index.inputs >= REGISTER_LANES if channels_last else index.geometry.stride[1] == 1
    )
    sparse = _in_tiles(index, lanes, _TRANSPOSE if fills_vectors else 2 * LANES, is_training)
    return sparse + index.surcharge < _dense(index, lanes, is_training)


def convolution_wins(
    index: SparseWeight,
    batch: int,
    pixels: int,
    relayouts: int,
    is_training: bool,
    slowed: float = 0,
) -> bool:
    """Whether the sparse kernel is expected to beat the dense one on a batch-last convolution.

    `relayouts` is how many more activations change layout for the sparse kernel, and may be
    negative. If it would start a LayoutMode, `slowed` is the share of the model that gains
    nothing from one.
    """
    sparse = _in_tiles(index, batch * pixels, _move(batch), is_training)
    # The normalisation and the activation that follow then run through Python too.
    sparse += _RELAYOUT * relayouts + CALL * (2 if is_training else 1) + _FLOW * slowed
    return sparse + index.surcharge < _dense(index, batch * pixels, is_training)


def indexing(index: SparseWeight) -> float:
    """Return what building the index of a new mask adds to each pass of one training step."""
    return index.size + 100 * index.kept + 10 * CALL


def may_win(index: SparseWeight, batch: int) -> bool:
    """Whether a batch-last convolution wins on the largest of images, with no change of layout."""
    return batch >= SMALLEST_BATCH_LAST and convolution_wins(
        index, batch, 1 << 20, 0, is_training=False
    )


def _move(batch: int) -> float:
    """Return the cost of bringing one batch-last run to the kernel.

    A tile that spans several pixels is copied together from pieces, and ragged ones fill no vector.
    """
    if batch % LANES == 0:
        return _FROM_L2
    pieces = LANES / batch
    return _FROM_L2 + (2 * pieces if batch % SMALLEST_BATCH_LAST == 0 else 6 + 4 * pieces)


def _in_tiles(index: SparseWeight, lanes: int, move: float, is_training: bool) -> float:
    columns = index.inputs * math.prod(index.geometry.kernel)
    width = block_width(index.kept, index.outputs, columns, backward=False)
    # In a block that is wider than the first-level cache, some runs come from the second.
    misses = max(0, 1 - COLUMNS_IN_CACHE / min(width, columns))
    entry = _ENTRY + misses * max(0, _FROM_L2 - _ENTRY)
    spans = index.outputs * math.ceil(columns / width)
    for_each_tile = index.kept * entry + spans * _FROM_L2 + (columns + index.outputs) * move
    for_each_call = CALL
    if is_training:  # One more walk, which moves and computes more, serves two passes.
        for_each_tile *= (1 + _ENTRY_BACKWARD / _ENTRY) / 3
        for_each_call = index.kept * _GATHER + 2 * CALL
    return for_each_tile * math.ceil(lanes / LANES) + for_each_call


def _dense(index: SparseWeight, lanes: int, is_training: bool) -> float:
    # A dense kernel fills its vectors with channels, so it wastes most of them on a colour image.
    waste = 1 if index.is_linear else max(_FULL_VECTOR / index.inputs, 1)
    return index.size * (waste * lanes * _MULTIPLY_ADD + _FROM_MEMORY * (2 if is_training else 1))
