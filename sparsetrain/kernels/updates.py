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


class _SgdRates(NamedTuple):
    rate: Any
    decay: Any
    momentum: Any
    fresh_share: Any


class _AdamRates(NamedTuple):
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
    """Update `weight` from its `.grad`. Returns False, having done nothing, where torch must.

    That includes the first step, in which the optimizer makes its state.
    """
    if any(options.get(key) for key in _UNUSUAL):
        return False
    state = optimizer.state.get(weight, {})
    if type(optimizer) is SGD:
        momentum = state.get("momentum_buffer") if options["momentum"] else weight.grad
        if addresses := _addresses(weight, momentum):
            _sgd(
                addresses, weight.numel(), positions, _sgd_rates(options), bool(options["nesterov"])
            )
    elif type(optimizer) in (Adam, AdamW):
        if addresses := _addresses(weight, state.get("exp_avg"), state.get("exp_avg_sq")):
            state["step"] += 1
            decoupled = options.get("decoupled_weight_decay", type(optimizer) is AdamW)
            _adam(
                addresses,
                weight.numel(),
                positions,
                _adam_rates(options, float(state["step"]), decoupled),
            )
    else:
        return False
    if addresses:
        torch.autograd.graph.increment_version(weight)
    return bool(addresses)


def _addresses(weight: Tensor, *state: Tensor | None) -> tuple[int, ...]:
    """Those of the weight, its gradient and the state, or none unless all are laid out alike."""
    found = []
    for each in (weight, weight.grad, *state):
        if each is None or not is_plain_float(each):
            return ()
        if each.shape != weight.shape or each.stride() != weight.stride():
            return ()
        found.append(each.data_ptr())
    thread_count()
    return tuple(found)


def _sgd_rates(options: Options) -> _SgdRates:
    rates = options["lr"], options["weight_decay"], options["momentum"], 1 - options["dampening"]
    return _SgdRates(*(np.float32(float(each)) for each in rates))


def _adam_rates(options: Options, step: float, decoupled: bool) -> _AdamRates:
    rate, decay = float(options["lr"]), float(options["weight_decay"])
    first, second = map(float, options["betas"])
    rates = _AdamRates(
        step_size=rate / (1 - first**step),
        shrink=1 - rate * decay if decoupled else 1,
        decay=0 if decoupled else decay,
        first_share=1 - first,
        second_share=1 - second,
        correction=1 / math.sqrt(1 - second**step),
        eps=options["eps"],
    )
    return _AdamRates(*map(np.float32, rates))


@threaded
def _sgd(addresses: Any, size: int, positions: Array, rates: _SgdRates, nesterov: bool) -> None:
    weight_at, gradient_at, state_at = addresses
    weight, gradient = floats_at(weight_at, size), floats_at(gradient_at, size)
    state, (rate, decay, momentum, fresh_share) = floats_at(state_at, size), rates
    for entry in prange(len(positions)):
        at = positions[entry]
        change = gradient[at] + decay * weight[at]
        if momentum != 0:
            velocity = momentum * state[at] + fresh_share * change
            state[at] = velocity
            change = change + momentum * velocity if nesterov else velocity
        weight[at] -= rate * change


@threaded
def _adam(addresses: Any, size: int, positions: Array, rates: _AdamRates) -> None:
    weight_at, gradient_at, means_at, squares_at = addresses
    weight, gradient = floats_at(weight_at, size), floats_at(gradient_at, size)
    means, squares = floats_at(means_at, size), floats_at(squares_at, size)
    step_size, shrink, decay, first_share, second_share, correction, eps = rates
    for entry in prange(len(positions)):
        at = positions[entry]
        change = gradient[at] + decay * weight[at]
        mean = means[at] + first_share * (change - means[at])
        square = squares[at] + second_share * (change * change - squares[at])
        means[at], squares[at] = mean, square
        weight[at] = shrink * weight[at] - step_size * mean / (np.sqrt(square) * correction + eps)
