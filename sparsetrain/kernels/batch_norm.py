"""BatchNorm over batch-last memory, optionally with the ReLU that follows it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparsetrain.base.torch_internals.tensors import is_latest_node
from sparsetrain.kernels.compiler import (
    allocating,
    helper,
    inlined,
    loops,
    prange,
    thread_count,
    threaded,
)
from sparsetrain.kernels.layout import empty_in_kernel_layout, to_kernel_layout
from sparsetrain.kernels.simd import floats_at, share
from sparsetrain.kernels.stock_gradients import is_ordinary, stock_gradients

Array = Any
#: The rows of `affine`. The output is (input - mean) × scale + shift.
_MEAN, _SCALE, _SHIFT, _INVERSE_STD = range(4)
#: The sums left free after each thread's, so that no two threads write to one cache line.
_GAP = 16


def fold_relu(tensor: Tensor) -> bool:
    """Try to merge an in-place ReLU into the BatchNorm that has just made `tensor`.

    The values are rectified now, and BatchNorm's backward pass will apply the ReLU's gradient.
    Returns False, having done nothing, if any other operation came last.
    """
    node: Any = tensor.grad_fn
    if not (hasattr(node, "is_rectified") and is_latest_node(node)):
        return False
    node.is_rectified = True
    tensor.data.relu_()
    return True


def claim_relu(tensor: Tensor) -> bool:
    """Whether a BatchNorm made `tensor`, and so can apply the gradient of a ReLU of it.

    That ReLU leaves its incoming gradient and its output in the node's `from_relu`, which has room
    for one.
    """
    node: Any = tensor.grad_fn
    if getattr(node, "has_relu", True):
        return False
    node.has_relu = True
    return True


class BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        outputs = empty_in_kernel_layout(inputs.shape)
        ctx.save_for_backward(inputs, weight, bias)
        ctx.set_materialize_grads(False)
        ctx.affine, ctx.training = np.empty((4, inputs.shape[1]), np.float32), training
        ctx.eps, ctx.is_rectified, ctx.has_relu, ctx.from_relu = eps, False, False, None
        addresses = _addresses(inputs, outputs, running_mean, running_var, weight, bias)
        settings = bool(training), float(momentum), float(eps)
        _forward(addresses, _sizes(inputs), settings, ctx.affine, thread_count())
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        from_relu, ctx.from_relu, is_rectified = ctx.from_relu, None, ctx.is_rectified
        if gradient is None and from_relu is not None:
            gradient, is_rectified = from_relu[0], True
        elif from_relu is not None:
            gradient = gradient + torch.ops.aten.threshold_backward(*from_relu, 0)
        if gradient is None:
            return (None,) * 8
        if not is_ordinary(gradient):
            return _stock_backward(ctx, gradient)
        (inputs, _, _), gradient = ctx.saved_tensors, to_kernel_layout(gradient)
        result, (*_, for_weight, for_bias) = (
            empty_in_kernel_layout(inputs.shape),
            ctx.needs_input_grad[:5],
        )
        of_weight, of_bias = (inputs.new_empty(inputs.shape[1]) for _ in range(2))
        addresses = _addresses(inputs, gradient, result, of_weight, of_bias)
        # No gradient passes where the output was at most `floor`, which is a ReLU's work.
        floor = np.float32(0 if is_rectified else -np.inf)
        _backward(addresses, _sizes(inputs), ctx.affine, floor, bool(ctx.training), thread_count())
        of_affine = of_weight if for_weight else None, of_bias if for_bias else None
        return result, None, None, *of_affine, None, None, None


def channel_sums(maps: Tensor) -> Tensor:
    """Sum each channel of a batch-last tensor, for which PyTorch takes several times as long."""
    totals = maps.new_empty(maps.shape[1])
    _sum_channels(_addresses(maps, totals), _sizes(maps), thread_count())
    return totals


def _addresses(*tensors: Tensor | None) -> tuple[int, ...]:
    return tuple([0 if tensor is None else tensor.data_ptr() for tensor in tensors])


def _sizes(inputs: Tensor) -> tuple[int, int, int]:
    batch, channels, height, width = inputs.shape
    return height * width, channels, batch


def _stock_backward(ctx: Any, gradient: Tensor) -> Any:
    def dense(inputs: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        statistics = ctx.affine[_MEAN], ctx.affine[_INVERSE_STD].astype(float) ** -2 - ctx.eps
        mean, variance = (torch.tensor(values, dtype=inputs.dtype) for values in statistics)
        outputs = functional.batch_norm(
            inputs, mean, variance, weight, bias, ctx.training, 0, ctx.eps
        )
        return outputs.relu() if ctx.is_rectified else outputs

    for_input, _, _, for_weight, for_bias, *_ = ctx.needs_input_grad
    of_input, *others = stock_gradients(
        dense, ctx.saved_tensors, (for_input, for_weight, for_bias), gradient
    )
    return of_input, None, None, *others, None, None, None


@threaded
def _forward(addresses: Any, sizes: Any, settings: Any, affine: Array, parts: int) -> None:
    values, outputs = _maps(addresses[0], sizes), _maps(addresses[1], sizes)
    sums = np.empty((parts, 2, sizes[1] + _GAP))
    if settings[0]:
        _guess_means(values, affine[_MEAN])
        for part in prange(parts):
            _moments_part(share(values, part, parts), affine[_MEAN], sums[part])
    _find_affine(addresses, sizes, settings, sums, affine)
    for part in prange(parts):
        _normalise_part(share(values, part, parts), affine, share(outputs, part, parts))


@threaded
def _backward(
    addresses: Any, sizes: Any, affine: Array, floor: Any, training: bool, parts: int
) -> None:
    values, incoming = _maps(addresses[0], sizes), _maps(addresses[1], sizes)
    result, sums = _maps(addresses[2], sizes), np.empty((parts, 2, sizes[1] + _GAP))
    for part in prange(parts):
        _gradient_sums_part(
            share(values, part, parts), share(incoming, part, parts), affine, floor, sums[part]
        )
    corrections = np.empty((2, sizes[1]), np.float32)
    _find_corrections(addresses, sizes, training, sums, affine, corrections)
    for part in prange(parts):
        own = share(values, part, parts), share(incoming, part, parts), share(result, part, parts)
        _input_gradient_part(own[0], own[1], affine, floor, corrections, own[2])


@threaded
def _sum_channels(addresses: Any, sizes: Any, parts: int) -> None:
    values, totals = _maps(addresses[0], sizes), floats_at(addresses[1], sizes[1])
    sums = np.empty((parts, 2, sizes[1] + _GAP))
    for channel in range(len(totals)):
        totals[channel] = 0
    for part in prange(parts):  # A channel's sum is that of its distances from zero.
        _moments_part(share(values, part, parts), totals, sums[part])
    for channel in range(len(totals)):
        totals[channel] = _totals(sums, channel)[0]


@allocating
def _maps(address: int, sizes: Any) -> Array:
    """Batch-last memory as an array of (pixels, channels, batch)."""
    return floats_at(address, sizes)


@loops
def _guess_means(values: Array, means: Array) -> None:
    """Average one pixel. Sums around this guess lose nothing to cancellation."""
    for channel in range(values.shape[1]):
        total = np.float32(0)
        for example in range(values.shape[2]):
            total += values[len(values) // 2, channel, example]
        means[channel] = total / values.shape[2]


@helper
def _find_affine(addresses: Any, sizes: Any, settings: Any, sums: Array, affine: Array) -> None:
    """Fill `affine`, and update the running statistics. In training its means hold the guesses."""
    (pixels, channels, batch), (training, momentum, eps) = sizes, settings
    means, variances = floats_at(addresses[2], channels), floats_at(addresses[3], channels)
    weight, bias, count = addresses[4], addresses[5], pixels * batch
    for channel in range(channels):
        if training:
            first, second = _totals(sums, channel)
            mean = affine[_MEAN, channel] + first / count
            variance = second / count - (first / count) ** 2
            variance = 0.0 if variance < 0 else variance  # `max` could lose a NaN.
            if addresses[2]:
                means[channel] = (1 - momentum) * means[channel] + momentum * mean
                unbiased = variance * count / (count - 1)
                variances[channel] = (1 - momentum) * variances[channel] + momentum * unbiased
        else:
            mean, variance = means[channel], variances[channel]
        inverse_std = 1 / np.sqrt(variance + eps)
        affine[_MEAN, channel], affine[_INVERSE_STD, channel] = mean, inverse_std
        affine[_SCALE, channel] = inverse_std * (
            floats_at(weight, channels)[channel] if weight else 1
        )
        affine[_SHIFT, channel] = floats_at(bias, channels)[channel] if bias else 0


@helper
def _find_corrections(
    addresses: Any, sizes: Any, training: bool, sums: Array, affine: Array, corrections: Array
) -> None:
    """Write the gradients of weight and bias, and what the statistics take from the input's."""
    pixels, channels, batch = sizes
    of_weight, of_bias = floats_at(addresses[3], channels), floats_at(addresses[4], channels)
    for channel in range(channels):
        (total, correlation), inverse_std = _totals(sums, channel), affine[_INVERSE_STD, channel]
        of_weight[channel], of_bias[channel] = correlation * inverse_std, total
        # In eval mode the statistics are constants, so the corrections for them are 0.
        corrections[0, channel] = total / (pixels * batch) if training else 0
        corrections[1, channel] = correlation * inverse_std**2 / (pixels * batch) if training else 0


@inlined
def _affine_of(affine: Array, channel: int) -> tuple[Any, Any, Any]:
    return affine[_MEAN, channel], affine[_SCALE, channel], affine[_SHIFT, channel]


@helper
def _totals(sums: Array, channel: int) -> tuple[float, float]:
    first = second = 0.0
    for part in range(len(sums)):
        first, second = first + sums[part, 0, channel], second + sums[part, 1, channel]
    return first, second


@loops
def _moments_part(values: Array, guess: Array, sums: Array) -> None:
    """Sum each channel's distances from `guess`, and their squares."""
    sums[:] = 0
    for pixel in range(len(values)):
        for channel in range(values.shape[1]):
            first = second = np.float32(0)
            for example in range(values.shape[2]):
                centred = values[pixel, channel, example] - guess[channel]
                first += centred
                second += centred * centred
            sums[0, channel] += first
            sums[1, channel] += second


@loops
def _normalise_part(values: Array, affine: Array, outputs: Array) -> None:
    for pixel in range(values.shape[0]):
        for channel in range(values.shape[1]):
            mean, scale, shift = _affine_of(affine, channel)
            for example in range(values.shape[2]):
                outputs[pixel, channel, example] = (
                    values[pixel, channel, example] - mean
                ) * scale + shift


@loops
def _gradient_sums_part(
    values: Array, incoming: Array, affine: Array, floor: Any, sums: Array
) -> None:
    sums[:] = 0
    for pixel in range(len(values)):
        for channel in range(values.shape[1]):
            mean, scale, shift = _affine_of(affine, channel)
            total = correlation = np.float32(0)
            for example in range(values.shape[2]):
                centred, arrived = (
                    values[pixel, channel, example] - mean,
                    incoming[pixel, channel, example],
                )
                passed = np.float32(0) if centred * scale + shift <= floor else arrived
                total += passed
                correlation += passed * centred
            sums[0, channel] += total
            sums[1, channel] += correlation


@loops
def _input_gradient_part(
    values: Array, incoming: Array, affine: Array, floor: Any, corrections: Array, result: Array
) -> None:
    for pixel in range(values.shape[0]):
        for channel in range(values.shape[1]):
            mean, scale, shift = _affine_of(affine, channel)
            offset, slope = corrections[0, channel], corrections[1, channel]
            for example in range(values.shape[2]):
                centred, arrived = (
                    values[pixel, channel, example] - mean,
                    incoming[pixel, channel, example],
                )
                passed = np.float32(0) if centred * scale + shift <= floor else arrived
                result[pixel, channel, example] = (passed - offset - slope * centred) * scale
