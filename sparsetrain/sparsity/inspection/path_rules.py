"""How paths run through each operator for which that is known.

In place of its value, each entry of a tensor has a level: 0 if it is always zero, 1 if it is
another constant, and `SIGNAL` if it varies with the input. Sums and products of levels cannot
cancel, and round to the level of the true sum or product. So a rule is the operator written with
those two alone, and the rule's gradient is zero just where no path leads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsetrain.base.torch_internals.operators import Operator
from sparsetrain.base.torch_internals.tensors import leaves_of, map_leaves

#: So large that no sum of constants comes near it, and no mean of signals near a constant.
SIGNAL = 1e60


class UnknownPaths(Exception):
    """The model does something through which paths cannot be followed for certain."""


def is_signal(levels: Tensor) -> Tensor:
    return levels.gt(SIGNAL**0.5)


def rounded(levels: Tensor) -> Tensor:
    return (levels != 0).double().masked_fill_(is_signal(levels), SIGNAL)


@dataclass(frozen=True)
class Traced:
    """An operand that is known by its levels. Any other tensor is a constant, with its values."""

    levels: Tensor
    dtype: torch.dtype


@dataclass(frozen=True)
class Call:
    operator: Operator
    arguments: dict[str, Any]
    shape: torch.Size
    """Of the first result."""

    def __getitem__(self, name: str) -> Tensor:
        """The levels of an argument."""
        return _levels(self.arguments[name])

    @cached_property
    def tensors(self) -> list[Tensor | Traced]:
        return [leaf for leaf in leaves_of(self.arguments) if isinstance(leaf, Tensor | Traced)]

    def unknown(self, detail: str = "") -> UnknownPaths:
        return UnknownPaths(f"it uses {self.operator.name}{detail}")


def levels_after(call: Call) -> list[Tensor]:
    """The levels of a call's results. Later results that have none are left out."""
    is_unary = call.operator.is_pointwise and len(call.tensors) == 1
    if (rule := _RULES.get(call.operator.name, _entrywise if is_unary else None)) is None:
        raise call.unknown()
    if call.operator.written not in ([], ["self"]):
        raise call.unknown(" with out=")
    levels = rule(call).expand(call.shape)
    return [levels, levels] if rule is _reduction else [levels]


def _levels(operand: Any) -> Tensor:
    if isinstance(operand, Traced):
        return operand.levels
    return torch.as_tensor(operand != 0, dtype=torch.float64, device="cpu")


def _entrywise(call: Call) -> Tensor:
    """Each entry depends on that entry of all operands. It may be a constant where they are 0."""

    def at_zero(operand: Any) -> Any:
        if isinstance(operand, Traced):
            return torch.zeros_like(operand.levels, dtype=operand.dtype)
        return operand

    offset = call.operator(map_leaves(at_zero, call.arguments))
    traced = [operand.levels for operand in call.tensors if isinstance(operand, Traced)]
    return sum(traced, _levels(leaves_of(offset)[0]))


def _on_levels(call: Call) -> Tensor:
    """For an operator that only moves, adds and multiplies entries, with no negative factor."""
    arguments = dict(call.arguments)
    for name, value in call.arguments.items():
        if name in ("index", "indices"):
            if any(isinstance(leaf, Traced) for leaf in leaves_of(value)):
                raise call.unknown(" with indices that it computes from the data")
        elif name in ("alpha", "beta", "value"):
            arguments[name] = float(value != 0)
        elif name == "dtype":
            arguments[name] = None
        else:
            arguments[name] = map_leaves(
                lambda leaf: _levels(leaf).clone() if isinstance(leaf, Tensor | Traced) else leaf,
                value,
            )
    levels: Tensor = call.operator(arguments)
    return levels


def _reduction(call: Call) -> Tensor:
    """Any entry can be the largest, so a maximum has the paths of a sum."""
    total = call["self"].sum(call.arguments.get("dim")).reshape(call.shape)
    return total + (call.operator.name == "logsumexp")


def _choice(call: Call, condition: str, if_true: str, if_false: str) -> Tensor:
    if isinstance(call.arguments[condition], Traced):
        return (call[condition] + 1) * (call[if_true] + call[if_false])
    return torch.where(call.arguments[condition], call[if_true], call[if_false])


def _gated_unit(call: Call) -> Tensor:
    values, gate = call["self"].chunk(2, call.arguments["dim"])
    return values * (gate + 1)


def _softmax(call: Call) -> Tensor:
    return call["self"].sum(call.arguments["dim"], keepdim=True) + 1


def _max_pool(call: Call) -> Tensor:
    options = call.arguments
    if any(step != 1 for step in leaves_of(options["dilation"])):
        raise call.unknown(" with dilation")
    pool = functional.avg_pool2d if "2d" in call.operator.name else functional.avg_pool3d
    window = (options[name] for name in ("kernel_size", "stride", "padding", "ceil_mode"))
    return pool(call["self"], *window)


def _adaptive_max_pool(call: Call) -> Tensor:
    pool = getattr(functional, call.operator.name.replace("max", "avg"))
    levels: Tensor = pool(call["self"], call.arguments["output_size"])
    return levels


def _affine(call: Call, levels: Tensor, shape: list[int]) -> Tensor:
    """Apply a norm's weight and bias, which have this shape against `levels`."""
    if call.arguments["weight"] is not None:
        levels = levels * call["weight"].reshape(shape)
    return levels if call.arguments["bias"] is None else levels + call["bias"].reshape(shape)


def _by_channel(call: Call) -> list[int]:
    return [-1] + [1] * (len(call.shape) - 2)


def _batch_norm(call: Call) -> Tensor:
    if call.arguments["training"]:  # Instance norm is computed so too.
        levels = call["input"].sum([0, *range(2, len(call.shape))], keepdim=True)
    else:
        levels = call["input"] + call["running_mean"].reshape(_by_channel(call))
    return _affine(call, levels, _by_channel(call))


def _layer_norm(call: Call) -> Tensor:
    shape = call.arguments["normalized_shape"]
    return _affine(call, call["input"].sum(list(range(-len(shape), 0)), keepdim=True), shape)


def _group_norm(call: Call) -> Tensor:
    groups = call["input"].reshape(call.shape[0], call.arguments["group"], -1)
    levels = groups.sum(2, keepdim=True).expand_as(groups).reshape(call.shape)
    return _affine(call, levels, _by_channel(call))


#: The operators in which a layer's weight meets its input.
PRODUCTS = ("mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv", "convolution", "trilinear")
_MOVES_AND_SUMS = (
    *("cat", "stack", "flip", "roll", "repeat", "tril", "triu", "cumsum", "im2col", "col2im"),
    *("index", "unsafe_index", "index_select", "gather", "index_put", "index_add", "scatter_add"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "constant_pad_nd"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
    *(f"{kind}{n}d" for kind in ("avg_pool", "adaptive_avg_pool") for n in (2, 3)),
    *(f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)),
    *(f"upsample_{kind}{n}d" for kind in ("nearest", "nearest_exact") for n in (1, 2, 3)),
)
_REDUCTIONS = (
    *("sum", "mean", "max", "min", "amax", "amin", "argmax", "argmin", "median", "logsumexp"),
    *("std", "var", "std_mean", "var_mean", "linalg_vector_norm"),
)
#: Those with several operands, and the activations that PyTorch does not tag as pointwise.
_ENTRYWISE = (
    *("add", "sub", "rsub", "maximum", "minimum", "hypot", "atan2", "pow"),
    *("eq", "ne", "lt", "le", "gt", "ge", "clamp", "clamp_min", "clamp_max", "prelu_kernel"),
    *("gelu", "silu", "mish", "elu", "celu", "leaky_relu", "softplus", "log_sigmoid_forward"),
    *("hardtanh", "hardswish", "hardsigmoid", "hardshrink", "softshrink", "threshold"),
)
_RULES: dict[str, Callable[[Call], Tensor]] = {
    **dict.fromkeys((*PRODUCTS, *_MOVES_AND_SUMS), _on_levels),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(_ENTRYWISE, _entrywise),
    **dict.fromkeys(("softmax", "log_softmax", "safe_softmax"), _softmax),
    **dict.fromkeys(("max_pool2d_with_indices", "max_pool3d_with_indices"), _max_pool),
    **dict.fromkeys(("adaptive_max_pool2d", "adaptive_max_pool3d"), _adaptive_max_pool),
    **dict.fromkeys(("clone", "to_copy"), lambda call: call["self"]),
    "copy": lambda call: call["src"],
    "fill": lambda call: call["value"],
    "zero": lambda call: 0 * call["self"],
    "mul": lambda call: call["self"] * call["other"],
    "div": lambda call: call["self"] * (call["other"] + 1),
    "where": lambda call: _choice(call, "condition", "self", "other"),
    "masked_fill": lambda call: _choice(call, "mask", "value", "self"),
    "glu": _gated_unit,
    "native_batch_norm": _batch_norm,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
}
