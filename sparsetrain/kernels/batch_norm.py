"""BatchNorm over batch-last memory, optionally with the ReLU that follows it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparsetrain.base.torch_internals.tensors import is_latest_node
from sparsetrain.kernels.compiler import loops, prange, thread_count, threaded
from sparsetrain.kernels.layout import as_array, empty_in_kernel_layout, to_kernel_layout
from sparsetrain.kernels.simd import share
from sparsetrain.kernels.stock_gradients import is_ordinary, stock_gradients

Array = Any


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
        values, parts = as_array(inputs), thread_count()
        count = values.size // values.shape[1]
        if training:
            # Sums around a first guess of the mean lose nothing to cancellation.
            guess = values[len(values) // 2].mean(1)
            first, second = _moments(values, guess, parts).sum(0) / count
            mean, variance = guess + first, np.maximum(second - first**2, 0)
            for running, new in (
                (running_mean, mean),
                (running_var, variance * count / (count - 1)),
            ):
                if running is not None:
                    running.numpy()[:] = (1 - momentum) * running.numpy() + momentum * new
        else:
            assert running_mean is not None
            assert running_var is not None
            mean, variance = running_mean.numpy(), running_var.numpy()
        inverse_std = 1 / np.sqrt(variance + eps)
        scale = inverse_std if weight is None else inverse_std * weight.detach().numpy()
        shift = 0 * scale if bias is None else bias.detach().numpy()
        ctx.save_for_backward(inputs, weight, bias)
        ctx.affine = np.stack([mean, scale, shift]).astype(np.float32)
        ctx.inverse_std, ctx.training, ctx.eps = inverse_std, training, eps
        ctx.is_rectified = False
        outputs = empty_in_kernel_layout(inputs.shape)
        _normalise(values, ctx.affine, as_array(outputs), parts)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if not is_ordinary(gradient):
            return _stock_backward(ctx, gradient)
        inputs, _, _ = ctx.saved_tensors
        values, incoming, parts = (
            as_array(inputs),
            as_array(to_kernel_layout(gradient)),
            thread_count(),
        )
        # No gradient passes where the output was at most `floor`, which is a folded ReLU's work.
        floor = np.float32(0 if ctx.is_rectified else -np.inf)
        total, correlation = _gradient_sums(values, incoming, ctx.affine, floor, parts).sum(0)
        # In eval mode the statistics are constants, so the corrections for them are 0.
        fraction = ctx.training * values.shape[1] / values.size
        corrections = np.stack([total, correlation * ctx.inverse_std**2]) * fraction
        result = empty_in_kernel_layout(inputs.shape)
        _input_gradient(
            values,
            incoming,
            ctx.affine,
            floor,
            corrections.astype(np.float32),
            as_array(result),
            parts,
        )
        for_weight, for_bias = (
            torch.from_numpy(sums.astype(np.float32)) if needed else None
            for sums, needed in zip(
                (correlation * ctx.inverse_std, total), ctx.needs_input_grad[3:5], strict=True
            )
        )
        return result, None, None, for_weight, for_bias, None, None, None


def _stock_backward(ctx: Any, gradient: Tensor) -> Any:
    def dense(inputs: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        statistics = ctx.affine[0], ctx.inverse_std**-2 - ctx.eps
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
def _moments(values: Array, guess: Array, parts: int) -> Array:
    sums = np.empty((parts, 2, values.shape[1]))
    for part in prange(parts):
        _moments_part(share(values, part, parts), guess, sums[part])
    return sums


@threaded
def _normalise(values: Array, affine: Array, outputs: Array, parts: int) -> None:
    for part in prange(parts):
        _normalise_part(share(values, part, parts), affine, share(outputs, part, parts))


@threaded
def _gradient_sums(values: Array, incoming: Array, affine: Array, floor: Any, parts: int) -> Array:
    sums = np.empty((parts, 2, values.shape[1]))
    for part in prange(parts):
        _gradient_sums_part(
            share(values, part, parts), share(incoming, part, parts), affine, floor, sums[part]
        )
    return sums


@threaded
def _input_gradient(
    values: Array,
    incoming: Array,
    affine: Array,
    floor: Any,
    corrections: Array,
    result: Array,
    parts: int,
) -> None:
    for part in prange(parts):
        own = share(values, part, parts), share(incoming, part, parts), share(result, part, parts)
        _input_gradient_part(own[0], own[1], affine, floor, corrections, own[2])


@loops
def _moments_part(values: Array, guess: Array, sums: Array) -> None:
    """Sum each channel's distances from `guess`, and their squares.

    The loop runs backwards, to start with what the pass before has left in the cache.
    """
    sums[:] = 0
    for pixel in range(len(values) - 1, -1, -1):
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
            mean, scale, shift = affine[0, channel], affine[1, channel], affine[2, channel]
            for example in range(values.shape[2]):
                outputs[pixel, channel, example] = (
                    values[pixel, channel, example] - mean
                ) * scale + shift


@loops
def _gradient_sums_part(
    values: Array, incoming: Array, affine: Array, floor: Any, sums: Array
) -> None:
    sums[:] = 0
    for pixel in range(len(values) - 1, -1, -1):
        for channel in range(values.shape[1]):
            mean, scale, shift = affine[0, channel], affine[1, channel], affine[2, channel]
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
            mean, scale, shift = affine[0, channel], affine[1, channel], affine[2, channel]
            offset, slope = corrections[0, channel], corrections[1, channel]
            for example in range(values.shape[2]):
                centred, arrived = (
                    values[pixel, channel, example] - mean,
                    incoming[pixel, channel, example],
                )
                passed = np.float32(0) if centred * scale + shift <= floor else arrived
                result[pixel, channel, example] = (passed - offset - slope * centred) * scale
