"""Max pooling over batch-last memory."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsetrain.kernels.compiler import loops, prange, thread_count, threaded
from sparsetrain.kernels.geometry import Geometry, pixel_tables
from sparsetrain.kernels.layout import empty_in_kernel_layout, to_kernel_layout
from sparsetrain.kernels.stock_gradients import is_ordinary

Array = Any
MOST_TAPS = 256  # The tap that won each maximum is stored in one byte.


class MaxPool(torch.autograd.Function):
    """Max pooling. As in PyTorch, the first of equal values wins, and NaN wins over all."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, geometry: Geometry) -> Tensor:
        batch, channels, height, width = ctx.shape = inputs.shape
        ctx.reads, ctx.feeds = pixel_tables(geometry, (height, width))
        outputs = empty_in_kernel_layout((batch, channels, *geometry.output_size((height, width))))
        ctx.winners = np.empty((len(ctx.reads), channels * batch), np.uint8)
        thread_count()
        _pool(_by_pixel(inputs), ctx.reads, _by_pixel(outputs), ctx.winners)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if not is_ordinary(gradient):
            return _stock_backward(ctx, gradient), None
        incoming, result = _by_pixel(to_kernel_layout(gradient)), empty_in_kernel_layout(ctx.shape)
        _unpool(incoming, ctx.feeds, ctx.winners, _by_pixel(result))
        return result, None


def _stock_backward(ctx: Any, gradient: Tensor) -> Tensor:
    batch, channels, height, width = ctx.shape
    winning = np.take_along_axis(ctx.reads, ctx.winners.astype(np.int64), 1)
    pixels = torch.from_numpy(winning).long().view(-1, channels, batch).permute(2, 1, 0)
    blank = torch.zeros(batch, channels, height * width, dtype=gradient.dtype, device="cpu")
    return blank.scatter_add(2, pixels, gradient.reshape(pixels.shape)).view(ctx.shape)


def _by_pixel(tensor: Tensor) -> Array:
    """A batch-last tensor's memory as a NumPy array with a row for each pixel."""
    return tensor.detach().numpy().transpose(2, 3, 1, 0).reshape(-1, len(tensor) * tensor.shape[1])


@threaded
def _pool(values: Array, reads: Array, outputs: Array, winners: Array) -> None:
    for pixel in prange(len(reads)):
        _pool_pixel(values, reads[pixel], outputs[pixel], winners[pixel])


@threaded
def _unpool(incoming: Array, feeds: Array, winners: Array, result: Array) -> None:
    for pixel in prange(len(feeds)):
        _unpool_pixel(incoming, feeds[pixel], winners, result[pixel])


@loops
def _pool_pixel(values: Array, reads: Array, best: Array, winners: Array) -> None:
    first = True
    for tap in range(len(reads)):
        if reads[tap] < 0:
            continue
        candidates, label = values[reads[tap]], np.uint8(tap)
        for index in range(len(best)):
            value, so_far, winner = candidates[index], best[index], winners[index]
            wins = first | (value > so_far) | (value != value)
            best[index] = value if wins else so_far
            winners[index] = label if wins else winner
        first = False


@loops
def _unpool_pixel(incoming: Array, feeds: Array, winners: Array, result: Array) -> None:
    result[:] = 0
    for tap in range(len(feeds)):
        if feeds[tap] >= 0:
            arrived, won, label = incoming[feeds[tap]], winners[feeds[tap]], np.uint8(tap)
            for index in range(len(result)):
                value = arrived[index]
                result[index] += value if won[index] == label else np.float32(0)
