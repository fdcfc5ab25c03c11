"""Finding the kept weights that lie on a path from the input to the output."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sparsetrain.base.torch_internals.tensors import leaves_of, map_leaves
from sparsetrain.sparsity.layers.examples import as_arguments, output_sum
from sparsetrain.sparsity.layers.names import Masks, find_slots
from sparsetrain.sparsity.masking.baking import bake
from sparsetrain.sparsity.masking.preservation import preserved_generators

_UNTRACEABLE = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.Embedding, nn.EmbeddingBag)
_PASS_THROUGH = {
    *("batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm", "normalize"),
    *("relu", "relu6", "hardtanh", "hardswish", "tanh", "gelu", "silu", "mish", "prelu", "elu"),
    *("softmax", "log_softmax", "softplus", "threshold", "hardshrink", "softshrink", "logsigmoid"),
    *("neg", "abs", "pow", "square", "sqrt", "rsqrt", "reciprocal", "exp", "log", "sin", "cos"),
    *("erf", "clamp", "clamp_min", "clamp_max", "clip", "sigmoid", "hardsigmoid"),
}
#: What these give is not zero even if no signal reaches them, so as a factor it blocks no path.
_GATES = ("sigmoid", "hardsigmoid")
_RESHAPES = ("view", "reshape", "expand", "expand_as", "unsqueeze", "getitem", "contiguous", "to")
_SUMS = ("add", "sub", "subtract", "rsub")
_QUOTIENTS = ("div", "divide", "true_divide", "rdiv", "rtruediv")
_PRODUCTS = {
    *("linear", "bilinear", "matmul", "rmatmul", "mm", "bmm", "mv", "addmm", "einsum"),
    *(f"conv{kind}{number}d" for kind in ("", "_transpose") for number in (1, 2, 3)),
}


def connected_masks(model: nn.Module, masks: Mapping[str, Tensor], example: Any) -> Masks:
    """For every conv and linear weight, mark the kept entries that link input to output.

    A copy with the masks as its weights runs on an input of ones, and an entry is connected if it
    gets a gradient. The result is empty for models with recurrence, attention or embeddings, whose
    paths depend on the data.
    """
    if any(isinstance(module, _UNTRACEABLE) for module in model.modules()):
        return {}
    # Convolutions in float64 are plain sums. Faster algorithms can give tiny values for zero.
    plain = bake(model).cpu().double().eval().requires_grad_(False)
    weights = {}
    for name, slot in find_slots(plain).items():
        if slot.is_layer_weight:
            weight = slot.parameter.copy_(masks[name]) if name in masks else slot.parameter.fill_(1)
            weights[name] = weight.requires_grad_(True)
        else:  # A bias must not pass for signal.
            slot.parameter.fill_(0 if name.endswith("bias") else 1)
    if not weights:
        return {}
    with preserved_generators(), torch.enable_grad():
        args, kwargs = map_leaves(_as_signal, as_arguments(example, plain, ones=True))
        with _OpenPaths() as paths:
            output = plain(*args, **kwargs)
        if paths.met_attention:
            return {}
        total = output_sum(output)
    flows = torch.autograd.grad(total, list(weights.values()), materialize_grads=True)
    return {n: (w != 0) & (f != 0) for (n, w), f in zip(weights.items(), flows, strict=True)}


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _as_signal(value: Any) -> Any:
    return value.requires_grad_().clone() if _is_float(value) else value


def _is_signal(value: Any) -> bool:
    """Whether it comes from the input or a weight, as opposed to a constant such as a buffer."""
    return isinstance(value, Tensor) and value.requires_grad


class _Reached(torch.autograd.Function):
    """Turns whatever is not zero into 1, in both passes."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return (values != 0).double()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return (gradient != 0).to(gradient.dtype)


def _reached(value: Any) -> Any:
    return _Reached.apply(value) if _is_float(value) else value


class _OpenPaths(TorchFunctionMode):
    """Replaces arithmetic by logic, so that a value tells only whether a path leads to it.

    Each sum and product works on zeros and ones. Nothing can then cancel or leave the range of a
    float, whatever the signs and sizes of the model's constants, and however deep it is.
    """

    def __init__(self) -> None:
        super().__init__()
        self.met_attention = False
        self._gates = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        spelling, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name = spelling.strip("_")
        self.met_attention |= name == "scaled_dot_product_attention"
        if not args or not any(map(_is_signal, leaves_of((args, kwargs)))):
            return func(*args, **kwargs)
        if name in _PRODUCTS:
            args, kwargs = map_leaves(_reached, (args, kwargs))
        elif name in _PASS_THROUGH and _is_signal(args[0]):
            return self._as_gate(args[0].view_as(args[0])) if name in _GATES else args[0]
        elif name in (*_SUMS, *_QUOTIENTS, "mul", "multiply") and len(args) > 1:
            result = self._combined(name, *args[:2])
            return args[0].copy_(result) if spelling == f"{name}_" else result
        elif name == "pad":
            kwargs = {**kwargs, "value": None}
        result = func(*args, **kwargs)
        if "max_pool" in name and isinstance(result, Tensor):
            return _mean_pool(name, result, *args, **kwargs)
        return self._as_gate(result) if name in _RESHAPES and args[0] in self._gates else result

    def _as_gate(self, values: Tensor) -> Tensor:
        self._gates[values] = True
        return values

    def _combined(self, name: str, first: Any, second: Any) -> Tensor:
        """The paths through a sum, quotient or product of two operands, entry by entry."""
        left, right = (_reached(torch.as_tensor(v, dtype=torch.float64)) for v in (first, second))
        if name in _SUMS:  # A constant that is added is a bias.
            joined: Tensor = left * _is_signal(first) + right * _is_signal(second)
        elif name in _QUOTIENTS:  # A divisor only normalises, unless it is the one signal.
            joined = left + 0 * right if _is_signal(first) else left * right
        else:
            is_open = [isinstance(v, Tensor) and v in self._gates for v in (first, second)]
            joined = (left + is_open[0]) * (right + is_open[1])
        return joined


def _mean_pool(name: str, pooled: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Replace a max pool by a mean pool, which passes a gradient to every input and not to one."""
    dimensions = name.partition("max_pool")[2][:2]
    if name.startswith("adaptive"):
        return getattr(functional, f"adaptive_avg_pool{dimensions}")(values, args[0])  # type: ignore[no-any-return]
    options = dict(zip(("kernel_size", "stride", "padding"), args, strict=False)) | kwargs
    shared = {
        k: options[k] for k in ("kernel_size", "stride", "padding", "ceil_mode") if k in options
    }
    mean: Tensor = getattr(functional, f"avg_pool{dimensions}")(values, **shared)
    return mean if mean.shape == pooled.shape else pooled
