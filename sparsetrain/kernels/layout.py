"""The kernels' layout of activations, and moving them into and out of it.

It is batch-last, which needs a batch that fills a vector. A smaller batch keeps its stock layout,
and the kernels fill their vectors with its pixels.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from sparsetrain.base.torch_internals.tensors import has_own_memory
from sparsetrain.kernels.memory import allocate
from sparsetrain.kernels.stock_gradients import is_ordinary
from sparsetrain.kernels.transposing import Strides, transpose

SMALLEST_BATCH_LAST = 16


def is_plain_float(tensor: Tensor) -> bool:
    return has_own_memory(tensor) and tensor.is_cpu and tensor.dtype == torch.float32


def is_batch_last(tensor: Tensor) -> bool:
    return tensor.dim() == 4 and _is_batch_last(tensor.shape, tensor.stride())


@lru_cache(maxsize=1024)
def _is_batch_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return torch.empty_strided(shape, strides, device="meta").permute(2, 3, 1, 0).is_contiguous()


def strides_of(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    """Return the strides that the kernels work with, for a tensor that has this stock layout."""
    is_small = shape[0] < SMALLEST_BATCH_LAST
    return _stock_strides(shape, channels_last) if is_small else _batch_last_strides(shape)


def _batch_last_strides(shape: Sequence[int]) -> tuple[int, ...]:
    batch, channels, _, width = shape
    return 1, batch, width * channels * batch, channels * batch


def _stock_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    _, channels, height, width = shape
    if channels_last:
        return channels * height * width, 1, width * channels, channels
    return channels * height * width, height * width, width, 1


def empty_in_kernel_layout(shape: Sequence[int]) -> Tensor:
    return allocate(shape, _batch_last_strides(shape))


def to_kernel_layout(tensor: Tensor) -> Tensor:
    """Copy a tensor into the kernels' layout if it is not in it. Autograd does not see this."""
    if is_batch_last(tensor):
        return tensor
    batch, channels, height, width = tensor.shape
    pixels, result = height * width, empty_in_kernel_layout(tensor.shape)
    example = channels * pixels
    if tensor.is_contiguous(memory_format=torch.channels_last):
        transpose(tensor, result, Strides(0, example), Strides(0, batch), (1, batch, example))
    else:
        steps = Strides(pixels, example), Strides(batch, channels * batch)
        transpose(tensor.contiguous(), result, *steps, (channels, batch, pixels))
    return result


def to_stock_layout(tensor: Tensor, channels_last: bool) -> Tensor:
    """Copy a tensor from the kernels' layout into a stock one. Autograd does not see this."""
    batch, channels, height, width = tensor.shape
    pixels = height * width
    example = channels * pixels
    result = allocate(tensor.shape, _stock_strides(tensor.shape, channels_last))
    if channels_last:
        transpose(tensor, result, Strides(0, batch), Strides(0, example), (1, example, batch))
    else:
        steps = Strides(batch, channels * batch), Strides(pixels, example)
        transpose(tensor, result, *steps, (channels, pixels, batch))
    return result


def entered(tensor: Tensor, channels_last: bool) -> Tensor:
    """Bring a tensor into the kernels' layout. Its gradient returns in the named stock layout."""
    if is_batch_last(tensor):
        return tensor
    result: Tensor = _Relayout.apply(tensor, channels_last, True)
    return result


def left(tensor: Tensor, channels_last: bool) -> Tensor:
    """Bring a tensor into a stock layout. Its gradient returns in the kernels' layout."""
    result: Tensor = _Relayout.apply(tensor, channels_last, False)
    return result


def gradient_for_kernels(gradient: Tensor) -> Tensor:
    return to_kernel_layout(gradient) if is_ordinary(gradient) else gradient


def gradient_for_others(gradient: Tensor, channels_last: bool) -> Tensor:
    if is_ordinary(gradient):
        return to_stock_layout(gradient, channels_last) if is_batch_last(gradient) else gradient
    return gradient.contiguous() if is_batch_last(gradient) else gradient


class _Relayout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, channels_last: bool, inward: bool) -> Tensor:
        ctx.inward, ctx.channels_last = inward, channels_last
        return to_kernel_layout(tensor) if inward else to_stock_layout(tensor, channels_last)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if ctx.inward:
            return gradient_for_others(gradient, ctx.channels_last), None, None
        return gradient_for_kernels(gradient), None, None
