"""The CPU kernels under torch.compile, as a pair of `torch.library` operators.

A graph holds nothing of a mask but the buffer itself. The operators find that mask's index as they
run, and ask the cost rule then, so a mask update needs no new graph and leaves no stale index.
Where the rule says dense, or the mask is unknown, they compute the same with PyTorch's kernels.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx.experimental import symbolic_shapes

from sparsetrain.base.torch_internals.dispatch import while_tracing
from sparsetrain.kernels import costs
from sparsetrain.kernels.dense_layer import DenseLayer, Gradients
from sparsetrain.kernels.geometry import Geometry
from sparsetrain.kernels.index import SparseWeight
from sparsetrain.kernels.layers import geometry_of, suits_kernels
from sparsetrain.kernels.operators import bias_gradient
from sparsetrain.sparsity.backends import cpu_products
from sparsetrain.sparsity.backends.cpu_products import (
    NOT_FLOAT32,
    OUTSIDE_MASK,
    UNSUITED,
)
from sparsetrain.sparsity.backends.kernel import (
    ASIDE,
    EVALUATION,
    INTERCEPTED,
    TRAINING,
    MaskedLayer,
    is_pass_intercepted,
)
from sparsetrain.sparsity.masking.mask import Mask

_TOO_SMALL = "it is too small for the kernels to win inside a compiled graph"
#: A layer becomes an operator if it would win with one in this many weights kept, even at the cost
#: of this many more calls. The call itself then matters little while the mask is too dense to win.
_ONE_KEPT_IN, _SPARE_CALLS = 20, 4
#: What the rule is asked about in place of a dynamic size.
_USUAL_BATCH, _USUAL_SIDE = 128, 16
_is_static = getattr(symbolic_shapes, "has_static_value", lambda _: False)


class _CpuKernel(Protocol):
    """What the operators need of a layer's `CpuKernel`."""

    layer: MaskedLayer
    mask: Mask
    is_convolution: bool

    def priced_index(self, is_training: bool) -> SparseWeight | None: ...

    def why_it_lost(self, is_training: bool) -> str: ...

    def note(self, reason: str | None, rank: int) -> None: ...

    def note_pass(self, reason: str | None, is_training: bool) -> None: ...


_by_address: WeakValueDictionary[int, _CpuKernel] = WeakValueDictionary()


def announce(kernel: _CpuKernel) -> None:
    """Let the operators find this kernel from its mask."""
    _by_address[kernel.mask.mask.data_ptr()] = kernel


def traced(kernel: _CpuKernel, inputs: Tensor) -> Tensor | None:
    """Put the layer into the graph that is being traced, or return None to leave it dense."""
    if is_pass_intercepted():
        kernel.note(INTERCEPTED, ASIDE)
        return None
    layer, mask, is_training = kernel.layer, kernel.mask, torch.is_grad_enabled()
    weight, bias = layer.stored, layer.module.bias
    window: list[int] | None = []
    if kernel.is_convolution:
        geometry = geometry_of(layer.module)
        window = None if geometry is None else _flat(geometry, layer.module.groups)
    reason = mask.kernel_obstacle() or _obstacle(inputs, weight, window, layer.is_transposed)
    if reason is not None or window is None:
        kernel.note(reason, TRAINING if is_training else EVALUATION)
        return None
    is_computed = mask.keeps_pruned_values and (is_training or not mask.is_stored_where_kept)
    if is_computed:
        weight = mask.forward(weight)
    elif mask.capture is not None and not mask.captures(weight):
        # The operators would take a stand-in that shares the weight's memory for the weight itself.
        weight = mask.forward(weight)
    options = window, layer.is_transposed, is_computed, is_training
    if not window:
        return _product(inputs.contiguous(), weight, bias, mask.mask, *options)
    # Inductor keeps a network's maps channels-last, and so drops both of these copies.
    channels_last = inputs.contiguous(memory_format=torch.channels_last)
    outputs = _product(channels_last, weight, bias, mask.mask, *options)
    is_stock = _has_channels_inside(inputs) or _has_channels_inside(layer.stored)
    return outputs if is_stock else outputs.contiguous()


def _has_channels_inside(tensor: Tensor) -> bool:
    """Whether PyTorch's own convolution would answer this input or weight with channels-last."""
    _, channel, row, column = tensor.stride()
    return channel < row and channel <= column


def _obstacle(
    inputs: Tensor, weight: Tensor, window: list[int] | None, is_transposed: bool
) -> str | None:
    if window is None:
        return UNSUITED
    is_plain = inputs.is_cpu and inputs.layout == torch.strided and not inputs.is_nested
    if not is_plain or inputs.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return NOT_FLOAT32
    sizes = [int(size) for size in weight.shape]
    width = sizes[0] if is_transposed else sizes[1] * (window[-1] if window else 1)
    channels = 1 if window else -1
    is_batch = inputs.dim() == 4 if window else inputs.dim() > 0
    if not is_batch or inputs.shape[channels] != width:  # PyTorch's layer says what is wrong.
        return "its input is no batch that fits its weight"
    geometry = _dense_layer(window, is_transposed).geometry
    # Channels-last, oneDNN would get such a layer's dense weight gradient wrong (its report 6035).
    if geometry and geometry.kernel == (1, 1) and max(geometry.stride) > 1 and sizes[1] < 16:
        return "a strided 1×1 convolution with so few inputs is unsafe in the operators' layout"
    shape = [
        int(size) if _is_static(size) else _USUAL_SIDE if window and axis else _USUAL_BATCH
        for axis, size in enumerate(inputs.shape)
    ]
    shape[channels] = width
    is_training = torch.is_grad_enabled()
    return None if _may_win(shape, sizes, window, is_transposed, is_training) else _TOO_SMALL


@while_tracing
def _may_win(
    shape: list[int], sizes: list[int], window: list[int], is_transposed: bool, is_training: bool
) -> bool:
    """Judge a layer by its shapes alone, so that the graph suits every mask that it will have."""
    geometry, groups, _ = _dense_layer(window, is_transposed)
    mask = torch.zeros(sizes, dtype=torch.bool, device="cpu")
    mask.view(-1)[::_ONE_KEPT_IN] = True
    index = SparseWeight(mask, mask, geometry or Geometry(), groups, is_transposed)
    index.surcharge = _SPARE_CALLS * costs.CALL
    is_empty = 0 in shape or 0 in sizes
    return not is_empty and cpu_products.wins(index, shape, True, is_training, False)


def _flat(geometry: Geometry, groups: int) -> list[int]:
    return [*(side for pair in geometry for side in pair), groups]


def _dense_layer(window: Sequence[int], is_transposed: bool) -> DenseLayer:
    if not window:
        return DenseLayer(None, 1, is_transposed)
    pairs = zip(window[:-1:2], window[1::2], strict=True)
    return DenseLayer(Geometry(*pairs), window[-1], is_transposed)


class _Call:
    """One call of an operator, with the choice of kernel for it."""

    def __init__(
        self, inputs: Tensor, weight: Tensor, mask: Tensor, options: Sequence[Any]
    ) -> None:
        window, is_transposed, self._is_computed, self._is_training = options
        self._inputs, self._weight, self._mask = inputs, weight, mask
        self.dense = _dense_layer(window, is_transposed)
        kernel = _by_address.get(mask.data_ptr())
        self.kernel = kernel if kernel and mask.is_set_to(kernel.mask.mask) else None
        self.is_stored = self.is_dense_gradient = False
        self.is_own = False
        """Whether the weight is the stored one, and has the hook that masks its gradient."""
        if self.kernel is not None:
            stored, own = self.kernel.layer.stored, self.kernel.mask
            self.is_stored = weight.is_set_to(stored)
            self.is_own = self.is_stored and own.can_hand_out(stored)
            is_seen = self.is_own or self._is_computed
            self.is_dense_gradient = self._is_training and is_seen and own.needs_dense_gradient()

    def index(self, bias: Tensor | None) -> SparseWeight | str:
        """Return the index if the kernels should take this call, or else why not."""
        kernel, inputs = self.kernel, self._inputs
        if kernel is None or (index := kernel.priced_index(self._is_training)) is None:
            return UNSUITED
        if DenseLayer.of(index) != self.dense or not suits_kernels(inputs, bias, index):
            return UNSUITED
        gathers = self._is_training or not self.is_stored
        if not cpu_products.wins(index, inputs.shape, True, gathers, self.is_dense_gradient):
            return kernel.why_it_lost(self._is_training)
        if kernel.mask.may_lag and cpu_products.strays(self._weight, index):
            return OUTSIDE_MASK
        return index

    def dense_weight(self) -> Tensor:
        """Return the weight for PyTorch's kernels, which is zero where pruned."""
        if self.kernel is not None and self.is_own:
            zeroed: Tensor = self.kernel.layer.module.weight
            return zeroed.detach()
        return self._weight if self._is_computed else self._masked(self._weight)

    def dense_gradients(self, gradient: Tensor, needed: Sequence[bool]) -> Gradients:
        weight = self.dense_weight() if needed[0] else self._weight
        of_input, of_weight = self.dense.gradients(gradient, self._inputs, weight, *needed)
        if of_weight is None or self._is_computed or self.is_dense_gradient:
            return of_input, of_weight
        # Even the stored weight's may be bound for a detached alias, which has no hook to mask it.
        if self.kernel is not None and self.is_own:
            self.kernel.mask.zero_pruned(of_weight)
            return of_input, of_weight
        return of_input, self._masked(of_weight)

    def _masked(self, values: Tensor) -> Tensor:
        return torch.where(self._mask, values, 0)


def _forward(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor, *options: Any
) -> Tensor:
    call, is_training = _Call(inputs, weight, mask, options), options[-1]
    index = call.index(bias)
    if call.kernel is not None:
        call.kernel.note_pass(index if isinstance(index, str) else None, is_training)
    if isinstance(index, str):
        outputs = call.dense.output(inputs, call.dense_weight(), bias)
    else:
        is_resting = call.is_stored and not is_training
        outputs = cpu_products.output(inputs, weight, bias, index, True, call.is_own, is_resting)
    return outputs.contiguous(memory_format=_format(call.dense))


def _backward(
    gradient: Tensor,
    inputs: Tensor,
    weight: Tensor,
    mask: Tensor,
    needed: list[bool],
    *options: Any,
) -> tuple[Tensor, Tensor]:
    call = _Call(inputs, weight, mask, options)
    if isinstance(index := call.index(None), str):
        of_input, of_weight = call.dense_gradients(gradient, needed)
    else:
        of_input, of_weight = cpu_products.gradients(
            gradient, inputs, weight, index, True, needed, call.is_dense_gradient
        )
    if of_input is not None:
        of_input = of_input.contiguous(memory_format=_format(call.dense))
    if of_weight is not None and of_weight.stride() != weight.stride():
        of_weight = torch.empty_like(weight).copy_(of_weight)
    return _or_empty(of_input, inputs), _or_empty(of_weight, inputs)


def _or_empty(gradient: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0) if gradient is None else gradient


def _format(layer: DenseLayer) -> torch.memory_format:
    return torch.contiguous_format if layer.geometry is None else torch.channels_last


def _empty(shape: Sequence[int], like: Tensor, layer: DenseLayer) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=_format(layer))


def _fake_output(inputs: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    layer = _dense_layer(*rest[1:3])
    if layer.geometry is None:
        return _empty((*inputs.shape[:-1], weight.shape[int(layer.is_transposed)]), inputs, layer)
    # These may be symbols, which `Geometry.output_size` cannot remember.
    sides = [
        (side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        for side, kernel, stride, padding, dilation in zip(
            inputs.shape[2:], *layer.geometry, strict=True
        )
    ]
    return _empty((inputs.shape[0], weight.shape[0], *sides), inputs, layer)


def _fake_gradients(_: Tensor, inputs: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    for_input, for_weight = rest[1]
    of_input = _empty(inputs.shape, inputs, _dense_layer(*rest[2:4])) if for_input else None
    of_weight = torch.empty_like(weight) if for_weight else None
    return _or_empty(of_input, inputs), _or_empty(of_weight, inputs)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    given, weight, _, mask, *ctx.options = inputs
    ctx.save_for_backward(given, weight, mask)


def _differentiate(ctx: Any, gradient: Tensor) -> Any:
    for_input, for_weight, for_bias = ctx.needs_input_grad[:3]
    (inputs, weight, mask), layer = ctx.saved_tensors, _dense_layer(*ctx.options[:2])
    gradient = gradient.contiguous(memory_format=_format(layer))
    of_input = of_weight = None
    if for_input or for_weight:
        needed = [for_input, for_weight]
        of_input, of_weight = _gradients(gradient, inputs, weight, mask, needed, *ctx.options)
    return (
        of_input if for_input else None,
        of_weight if for_weight else None,
        bias_gradient(gradient, layer.geometry is None) if for_bias else None,
        *[None] * (1 + len(ctx.options)),
    )


# `window` is a convolution's geometry and groups, and is empty for a linear layer. A weight that
# `is_computed` is used as it is, and any other only where the mask keeps it.
_OPTIONS = "int[] window, bool is_transposed, bool is_computed, bool is_training"
_library = torch.library.Library("sparsetrain", "FRAGMENT")
_library.define(
    f"masked_product(Tensor input, Tensor weight, Tensor? bias, Tensor mask, {_OPTIONS}) -> Tensor"
)
_library.define(
    "masked_gradients(Tensor gradient, Tensor input, Tensor weight, Tensor mask, bool[] needed, "
    f"{_OPTIONS}) -> (Tensor, Tensor)"
)
_library.impl("masked_product", _forward, "CPU")
_library.impl("masked_gradients", _backward, "CPU")
torch.library.register_fake("sparsetrain::masked_product", _fake_output, lib=_library)
torch.library.register_fake("sparsetrain::masked_gradients", _fake_gradients, lib=_library)
torch.library.register_autograd(
    "sparsetrain::masked_product", _differentiate, setup_context=_save, lib=_library
)
_product: Callable[..., Tensor] = torch.ops.sparsetrain.masked_product.default
_gradients = torch.ops.sparsetrain.masked_gradients.default
