"""The updates of torch.optim's SGD, Adam and AdamW, over the kept entries alone."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from sparsetrain.kernels.compiler import prange, thread_count, threaded
from sparsetrain.kernels.layout import is_plain_float
from sparsetrain.kernels.simd import floats_at

Array = Any
Options = Mapping[str, Any]
_UNUSUAL = ("maximize", "differentiable", "amsgrad", "capturable")


class _SgdFactors(NamedTuple):
    lr: Any
    decay: Any
    momentum: Any
    fresh_share: Any


class _AdamFactors(NamedTuple):
    step_size: Any
    shrink: Any
    """The factor of decoupled weight decay."""
    decay: Any
    first_share: Any
    second_share: Any
    """How much of each moment a new gradient replaces."""
    correction: Any
    eps: Any


def update(optimizer: Optimizer, options: Options, weight: Tensor, positions: Array) -> bool:
    """Update `weight` from its `.grad`, or return False, having done nothing, if PyTorch must.

    It must for other optimizers and unusual options, and in the first step, where it makes its
    state.
    """
    if any(options.get(key) for key in _UNUSUAL):
        return False
    state = optimizer.state.get(weight, {})
    if type(optimizer) is SGD:
        momentum = state.get("momentum_buffer") if options["momentum"] else weight.grad
        if addresses := _addresses(weight, momentum):
            _sgd(
                addresses,
                weight.numel(),
                positions,
                _sgd_factors(options),
                bool(options["nesterov"]),
            )
    elif type(optimizer) in (Adam, AdamW):
        if addresses := _addresses(weight, state.get("exp_avg"), state.get("exp_avg_sq")):
            state["step"] += 1
            decoupled = options.get("decoupled_weight_decay", type(optimizer) is AdamW)
            _adam(
                addresses,
                weight.numel(),
                positions,
                _adam_factors(options, float(state["step"]), decoupled),
            )
    else:
        return False
    if addresses:
        torch.autograd.graph.increment_version(weight)
    return bool(addresses)


def _addresses(weight: Tensor, *state: Tensor | None) -> tuple[int, ...]:
    """Return the addresses of the weight, its gradient and the state, if all are laid out alike."""
    found = []
    for tensor in (weight, weight.grad, *state):
        if tensor is None or not is_plain_float(tensor):
            return ()
        if tensor.shape != weight.shape or tensor.stride() != weight.stride():
            return ()
        found.append(tensor.data_ptr())
    thread_count()
    return tuple(found)


def _sgd_factors(options: Options) -> _SgdFactors:
    factors = options["lr"], options["weight_decay"], options["momentum"], 1 - options["dampening"]
    return _SgdFactors(*(np.float32(float(factor)) for factor in factors))


def _adam_factors(options: Options, step: float, decoupled: bool) -> _AdamFactors:
    lr, decay = float(options["lr"]), float(options["weight_decay"])
    first, second = map(float, options["betas"])
    factors = _AdamFactors(
        step_size=lr / (1 - first**step),
        shrink=1 - lr * decay if decoupled else 1,
        decay=0 if decoupled else decay,
        first_share=1 - first,
        second_share=1 - second,
        correction=1 / math.sqrt(1 - second**step),
        eps=options["eps"],
    )
    return _AdamFactors(*map(np.float32, factors))


@threaded
def _sgd(addresses: Any, size: int, positions: Array, factors: _SgdFactors, nesterov: bool) -> None:
    weight_at, gradient_at, state_at = addresses
    weight, gradient = floats_at(weight_at, size), floats_at(gradient_at, size)
    state, (lr, decay, momentum, fresh_share) = floats_at(state_at, size), factors
    for entry in prange(len(positions)):
        at = positions[entry]
        change = gradient[at] + decay * weight[at]
        if momentum != 0:
            velocity = momentum * state[at] + fresh_share * change
            state[at] = velocity
            change = change + momentum * velocity if nesterov else velocity
        weight[at] -= lr * change


@threaded
def _adam(addresses: Any, size: int, positions: Array, factors: _AdamFactors) -> None:
    weight_at, gradient_at, means_at, squares_at = addresses
    weight, gradient = floats_at(weight_at, size), floats_at(gradient_at, size)
    means, squares = floats_at(means_at, size), floats_at(squares_at, size)
    step_size, shrink, decay, first_share, second_share, correction, eps = factors
    for entry in prange(len(positions)):
        at = positions[entry]
        change = gradient[at] + decay * weight[at]
        mean = means[at] + first_share * (change - means[at])
        square = squares[at] + second_share * (change * change - squares[at])
        means[at], squares[at] = mean, square
        weight[at] = shrink * weight[at] - step_size * mean / (np.sqrt(square) * correction + eps)
