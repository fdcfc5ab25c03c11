"""The operations that may run on tensors in the kernels' layout, each with its rule.

A rule gives the values that the operation would give on settled tensors, and tells the tracker
which stock layout the result would have. It returns `NotImplemented` if it cannot vouch for a call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsetrain.base.torch_internals.tensors import as_pair, looks_channels_last
from sparsetrain.kernels.batch_norm import BatchNorm, claim_relu, fold_relu
from sparsetrain.kernels.elementwise import Relu, Sum
from sparsetrain.kernels.geometry import Geometry
from sparsetrain.kernels.layout import entered, is_plain_float
from sparsetrain.kernels.layout_tracker import LayoutTracker
from sparsetrain.kernels.pooling import MOST_TAPS, MaxPool

Function = Callable[..., Any]


def _is_in_place(func: Function, kwargs: dict[str, Any]) -> bool:
    return func in _IN_PLACE or bool(kwargs.get("inplace"))


def _has_tensors(args: Any, kwargs: dict[str, Any]) -> bool:
    return any(isinstance(value, Tensor | complex) for value in (*args, *kwargs.values()))


def _elementwise(
    tracker: LayoutTracker, func: Function, inputs: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if not tracker.holds(inputs) or _has_tensors(args, kwargs):
        return NotImplemented
    if not _is_in_place(func, kwargs):
        result = func(tracker.lend(inputs), *args, **kwargs)
        return tracker.adopt(result, tracker.is_channels_last(inputs))
    if not tracker.may_overwrite(inputs):
        return NotImplemented
    return func(inputs, *args, **kwargs)


def _relu(tracker: LayoutTracker, func: Function, inputs: Tensor, inplace: bool = False) -> Any:
    in_place = inplace or func in _IN_PLACE
    if not in_place:  # It saves only its output, so the input need not be lent.
        is_hidden = tracker.stays_unsettled(inputs) if claim_relu(inputs) else None
        return tracker.adopt(Relu.apply(inputs, False, is_hidden), tracker.is_channels_last(inputs))
    if not tracker.may_overwrite(inputs):
        return NotImplemented
    return inputs if fold_relu(inputs) else Relu.apply(inputs, True, None)


def _sum(tracker: LayoutTracker, func: Function, first: Any, *args: Any, **kwargs: Any) -> Any:
    """Add two unsettled tensors. Autograd saves neither for a sum, so they need not be lent."""
    second = args[0] if len(args) == 1 and not kwargs else None
    if not (tracker.holds(first) and tracker.holds(second) and first.shape == args[0].shape):
        return _arithmetic(tracker, func, first, *args, **kwargs)
    if func not in _IN_PLACE:
        return tracker.adopt(Sum.apply(first, second), tracker.is_channels_last(first))
    return func(first, second) if tracker.may_overwrite(first) else NotImplemented


def _arithmetic(
    tracker: LayoutTracker, func: Function, first: Any, *args: Any, **kwargs: Any
) -> Any:
    """Combine two operands. The result's stock layout is that of the first with the full shape."""
    if not _has_tensors(args, kwargs):
        return _elementwise(tracker, func, first, *args, **kwargs)
    if len(args) != 1 or _has_tensors((), kwargs):
        return NotImplemented
    second, in_place = args[0], _is_in_place(func, kwargs)
    shape = (first if tracker.holds(first) else second).shape
    if not (_broadcasts_plainly(first, shape) and _broadcasts_plainly(second, shape)):
        return NotImplemented
    if not tracker.holds(first) and first.shape == shape:
        return func(first, tracker.stock_copy(second), **kwargs)
    if in_place and (first is second or not tracker.may_overwrite(first)):
        return NotImplemented
    if in_place:
        return func(first, _as_operand(tracker, second), **kwargs)
    result = func(_as_operand(tracker, first), _as_operand(tracker, second), **kwargs)
    return tracker.adopt(
        result, tracker.is_channels_last(first if tracker.holds(first) else second)
    )


def _broadcasts_plainly(operand: Any, shape: torch.Size) -> bool:
    """Whether it has the full shape, or a value for each example, each channel, or both."""
    if not (isinstance(operand, Tensor) and is_plain_float(operand)):
        return False
    batch, channels = shape[:2]
    by_map = ((batch, channels, 1, 1), (batch, 1, 1, 1), (1, channels, 1, 1), (channels, 1, 1))
    if operand.shape in by_map:
        return operand.is_contiguous()
    return operand.shape in (shape, (), (1,))


def _as_operand(tracker: LayoutTracker, operand: Tensor) -> Tensor:
    if tracker.holds(operand):
        return tracker.lend(operand)
    if operand.dim() < 4 or operand.numel() in operand.shape:
        return operand
    return entered(operand, looks_channels_last(operand))


def _on_a_copy(
    tracker: LayoutTracker, func: Function, inputs: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Run an operation that only reads its input on a copy in the stock layout.

    The input itself stays unsettled, for any sparse layer that reads it too.
    """
    if not tracker.holds(inputs) or any(map(tracker.holds, args)):
        return NotImplemented
    return func(tracker.stock_copy(inputs), *args, **kwargs)


def _batch_norm(
    tracker: LayoutTracker,
    func: Function,
    inputs: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    statistics = [tensor for tensor in (running_mean, running_var) if tensor is not None]
    given = [tensor for tensor in (*statistics, weight, bias) if tensor is not None]
    if (
        not all(is_plain_float(tensor) and tensor.is_contiguous() for tensor in given)
        or any(tensor.shape != inputs.shape[1:2] for tensor in given)
        or any(tensor.requires_grad for tensor in statistics)
        or len(statistics) not in ((0, 2) if training else (2,))
        or eps <= 0
    ):
        return NotImplemented
    settings = running_mean, running_var, weight, bias, training, momentum, eps
    return tracker.adopt(
        BatchNorm.apply(tracker.lend(inputs), *settings), tracker.is_channels_last(inputs)
    )


def _max_pool(
    tracker: LayoutTracker,
    func: Function,
    inputs: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    given = (kernel_size, stride or kernel_size, padding, dilation)
    geometry = Geometry(*((as_pair(sides) * 2)[:2] for sides in given))
    if (
        ceil_mode
        or return_indices
        or min(*geometry.kernel, *geometry.stride) < 1
        or not all(0 <= 2 * p <= k for p, k in zip(geometry.padding, geometry.kernel, strict=True))
        or geometry.dilation != (1, 1)
        or geometry.kernel[0] * geometry.kernel[1] > MOST_TAPS
        or min(geometry.output_size((inputs.shape[2], inputs.shape[3]))) < 1
    ):
        return _on_a_copy(
            tracker, func, inputs, *given, ceil_mode=ceil_mode, return_indices=return_indices
        )
    pooled = MaxPool.apply(tracker.lend(inputs), geometry)
    return tracker.adopt(pooled, tracker.is_channels_last(inputs))


def _mean_of_maps(inputs: Tensor) -> Tensor:
    """Average each map in the order of memory, so the gradient has the kernels' layout."""
    return inputs.permute(2, 3, 1, 0).mean((0, 1)).t()


def _adaptive_mean(tracker: LayoutTracker, func: Function, inputs: Tensor, output_size: Any) -> Any:
    if as_pair(output_size) != (1, 1):
        return _on_a_copy(tracker, func, inputs, output_size)
    means = _mean_of_maps(tracker.lend(inputs))[:, :, None, None]
    return means.clone(memory_format=_stock_format(tracker, inputs))


def _mean(
    tracker: LayoutTracker,
    func: Function,
    inputs: Tensor,
    dim: Any = None,
    keepdim: bool = False,
    **others: Any,
) -> Any:
    if others or not isinstance(dim, list | tuple) or sorted(dim) not in ([2, 3], [-2, -1]):
        return NotImplemented
    means = _mean_of_maps(tracker.lend(inputs))
    means = means[:, :, None, None] if keepdim else means
    return means.clone(memory_format=torch.contiguous_format)


def _dropout(
    tracker: LayoutTracker,
    func: Function,
    inputs: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Any:
    """Draw the dropout mask in the stock layout, since draws follow the order of memory."""
    if not 0 <= p < 1 or (inplace and not tracker.may_overwrite(inputs)):
        return NotImplemented
    if not training or p == 0:
        return inputs
    ones = torch.ones_like(inputs, memory_format=_stock_format(tracker, inputs))
    factors = func(ones, p, True, inplace)
    return _arithmetic(tracker, Tensor.mul_ if inplace else Tensor.mul, inputs, factors)


def _stock_format(tracker: LayoutTracker, tensor: Tensor) -> torch.memory_format:
    return torch.channels_last if tracker.is_channels_last(tensor) else torch.contiguous_format


def _spellings(names: str, suffix: str = "") -> set[Function]:
    """Find each named operation in torch, in torch.nn.functional, and among a tensor's methods."""
    namespaces = (torch, functional, Tensor)
    found = (getattr(space, name + suffix, None) for space in namespaces for name in names.split())
    return {function for function in found if function is not None}


_ACTIVATIONS = (
    "relu6 leaky_relu elu gelu silu mish hardswish hardsigmoid hardtanh sigmoid tanh clamp"
)
_ARITHMETIC = "add sub mul div"
_IN_PLACE = _spellings(f"relu {_ACTIVATIONS} {_ARITHMETIC}", "_")

RULES: dict[Function, Function] = {
    **dict.fromkeys(_spellings(_ACTIVATIONS) | _spellings(_ACTIVATIONS, "_"), _elementwise),
    **dict.fromkeys(_spellings(_ARITHMETIC) | _spellings(_ARITHMETIC, "_"), _arithmetic),
    **dict.fromkeys(_spellings("relu relu_"), _relu),
    **dict.fromkeys(_spellings("add add_"), _sum),
    **dict.fromkeys(_spellings("conv2d conv_transpose2d avg_pool2d group_norm"), _on_a_copy),
    **dict.fromkeys(_spellings("mean"), _mean),
    functional.batch_norm: _batch_norm,
    functional.max_pool2d: _max_pool,
    functional.adaptive_avg_pool2d: _adaptive_mean,
    functional.dropout: _dropout,
}
#: These only read properties of a tensor that do not depend on its layout.
METADATA_QUERIES: set[Function] = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad")
    ),
}
