"""Rules for the operators without weights that treat each entry, or each slice, by itself."""

import re
from collections.abc import Collection, Sequence

import numpy as np
from torch import nn

from sparsetrain.sparsity.structure.couplings import Axis, Couplings, Step, Value, zero_of
from sparsetrain.sparsity.structure.groups import Cause
from sparsetrain.sparsity.structure.layout_rules import joined

_DROPOUTS = {"dropout", "feature_dropout"}
#: The functions of one tensor that leave a zero as it is.
_KEEP_ZEROS = _DROPOUTS | {
    *("relu", "relu6", "leaky_relu", "rrelu", "elu", "selu", "celu", "gelu", "silu", "mish"),
    *("hardswish", "tanh", "neg", "abs", "square", "sqrt", "sin", "erf", "hardshrink"),
}
_SUMS = {"add", "sub", "subtract"}
_PRODUCTS = {"mul", "multiply"}
_QUOTIENTS = {"div", "divide", "true_divide"}
#: Entrywise operators that PyTorch does not tag as such, in every version or for every overload.
ENTRYWISE = (
    *(*_KEEP_ZEROS, *_SUMS, *_PRODUCTS, *_QUOTIENTS),
    *("hardtanh", "hardsigmoid", "softplus", "log_sigmoid", "softshrink", "threshold", "rsub"),
    *("alpha_dropout", "feature_alpha_dropout", "where", "masked_fill", "clip", "clamp", "pow"),
    *("copy", "fill", "zero", "bernoulli", "uniform", "normal", "floor", "floor_divide", "and"),
    *("zeros_like", "ones_like", "full_like", "empty_like", "rand_like", "randn_like", "or"),
)
#: Pooling and resizing, which work on as many of the last axes as their names say.
SPATIAL = re.compile(r"(?:\w*pool|upsample_[a-z_]+|(?:reflection|replication)_pad)(\d)d\w*")


def passed_on(axes: Sequence[Axis | None], *, keeps_zeros: bool) -> list[Axis | None]:
    """The axes of a result whose slices are each computed from the same slice of `axes`."""
    return [axis and axis.computed(axis.zero if keeps_zeros else None) for axis in axes]


def aligned_axes(
    found: Couplings, step: Step, operands: Sequence[Value], dim: int
) -> list[Axis | None]:
    """The operands' axes at the negative `dim` of the result, but for those that are broadcast."""
    having = [value for value in operands if value.ndim >= -dim]
    size = step.result.shape[dim]
    found.pin(step.reason("fixed"), *(v.axes[dim] for v in having if v.shape[dim] != size))
    return [value.axes[dim] for value in having if value.shape[dim] == size]


def entrywise(found: Couplings, step: Step) -> None:
    operands, result, name = step.inputs, step.result, step.name
    is_scaled = name in _PRODUCTS or (name in _QUOTIENTS and operands[0] is step.arguments["self"])
    if len(operands) == 1 and is_scaled:
        result.axes = list(step.source.axes)  # A multiple of a weight can stand for the weight.
    else:
        for dim in range(-result.ndim, 0):
            axes = aligned_axes(found, step, operands, dim)
            if axis := found.tie(step, *axes):
                result.axes[dim] = axis.computed(_zero_after(found, step, axes, dim))
    stored = [value for value in operands if any(a and a.stored for a in value.axes)]
    others = [value for value in operands if value not in stored]
    result.is_statistic = bool(others) and all(value.is_statistic for value in others)
    if name in _PRODUCTS | _QUOTIENTS and len(others) == 2:
        result.is_normalised = others[0].is_statistic != others[1].is_statistic
    elif name in _PRODUCTS | _SUMS | _DROPOUTS and len(others) == 1:
        result.is_normalised = others[0].is_normalised
        for axis in (axis for value in stored for axis in value.axes):
            if name in _PRODUCTS:
                found.give_role(axis, "scale", in_norm=result.is_normalised)
            else:
                found.give_role(axis, "shift", in_norm=result.is_normalised)


def _zero_after(found: Couplings, step: Step, axes: Sequence[Axis | None], dim: int) -> int | None:
    name, given, zeros = step.name, step.arguments, [zero_of(axis) for axis in axes]
    if name in _PRODUCTS:
        return found.zeros.any_of(zeros)
    if name in _SUMS:
        return found.zeros.all_of(zeros) if len(axes) == 2 else None
    if name in _QUOTIENTS:
        return found.zeros.any_of(map(zero_of, aligned_axes(found, step, [given["self"]], dim)))
    if len(step.inputs) > 1:
        return None
    if name in ("hardtanh", "clamp", "clip"):
        _, low, high = given.values()
        return zeros[0] if (low or 0) <= 0 <= (high or 0) else None
    is_power = (
        name == "pow" and isinstance(given["exponent"], int | float) and given["exponent"] > 0
    )
    return zeros[0] if name in _KEEP_ZEROS or is_power else None


def _along(
    found: Couplings, step: Step, dims: Collection[int], cause: Cause, *, keeps_zeros: bool
) -> None:
    """Pin the axes along which an operator mixes entries, and pass on the others."""
    source = step.source
    mixed = {dim % max(source.ndim, 1) for dim in dims}
    found.pin(step.reason(cause), *(a for dim, a in enumerate(source.axes) if dim in mixed))
    found.pin(step.reason(cause), *(a for value in step.inputs[1:] for a in value.axes))
    for result in step.results:
        axes = passed_on(source.axes, keeps_zeros=keeps_zeros and result is step.result)
        result.axes = [
            None if dim in mixed else axis
            for dim, axis in enumerate(axes)
            if result.ndim == source.ndim or dim not in mixed
        ]


def _named_dims(step: Step) -> Sequence[int]:
    dims = step.arguments.get("dim", step.arguments.get("dims"))
    return [dims] if isinstance(dims, int) else dims or range(step.source.ndim)


def spatial(found: Couplings, step: Step) -> None:
    match = SPATIAL.fullmatch(step.name)
    assert match is not None
    if "unpool" in step.name:  # Its indices have the channels too.
        for dim in range(step.source.ndim - int(match[1])):
            if axis := found.tie(step, *(value.axes[dim] for value in step.inputs)):
                step.result.axes[dim] = axis.computed()
        last = [axis for value in step.inputs for axis in value.axes[-int(match[1]) :]]
        found.pin(step.reason("fixed"), *last)
    else:
        _along(found, step, range(-int(match[1]), 0), "fixed", keeps_zeros=True)


def reduction(found: Couplings, step: Step) -> None:
    if "other" in step.arguments:  # The maximum of two tensors.
        entrywise(found, step)
    elif step.is_used or not issubclass(step.module_class, nn.MultiheadAttention):
        # That layer averages its heads' weights by default, for callers who mostly drop them.
        keeps_zeros = step.name in ("mean", "sum", "amax", "amin", "max", "min")
        _along(found, step, _named_dims(step), "statistics", keeps_zeros=keeps_zeros)
        for result in step.results:
            result.is_statistic = True


def softmax(found: Couplings, step: Step) -> None:
    _along(found, step, _named_dims(step), "statistics", keeps_zeros=False)
    # The positions stay, so that the classes of a model that ends here are known as its outputs.
    step.result.axes = passed_on(step.source.axes, keeps_zeros=False)


def reordering(found: Couplings, step: Step) -> None:
    dims = (-2, -1) if step.name in ("tril", "triu") else _named_dims(step)
    _along(found, step, dims, "fixed", keeps_zeros=True)


def index(found: Couplings, step: Step) -> None:
    """Indexing by tensors, as into a table that has a bias for each head."""
    source, result = step.source, step.result
    dims = [dim for dim, given in enumerate(step.arguments["indices"]) if given is not None]
    found.pin(step.reason("fixed"), *(a for value in step.inputs[1:] for a in value.axes))
    # A bool index spans as many axes as it has, and always gives a size that depends on the data.
    if dims != list(range(dims[0], dims[-1] + 1)):
        found.pin(step.reason("unknown"), *source.axes)
        return
    found.pin(step.reason("fixed"), *(source.axes[dim] for dim in dims))
    before, after = source.axes[: dims[0]], source.axes[dims[-1] + 1 :]
    result.axes = [*before, *[None] * (result.ndim - len(before) - len(after)), *after]


def pad(found: Couplings, step: Step) -> None:
    source, given = step.source, step.arguments
    is_constant = given.get("mode", "constant") == "constant"
    step.result.axes = passed_on(source.axes, keeps_zeros=not given.get("value"))
    widths = list(zip(given["pad"][::2], given["pad"][1::2], strict=True))
    for dim, (before, after) in zip(range(-1, -source.ndim - 1, -1), widths, strict=False):
        axis = source.axes[dim]
        if is_constant and min(before, after) >= 0:
            pieces = [(None, before), (axis, source.shape[dim]), (None, after)]
            step.result.axes[dim] = joined(found, step, [p for p in pieces if p[1]])
        elif before or after:
            found.pin(step.reason("fixed"), axis)
            step.result.axes[dim] = None


def glu(found: Couplings, step: Step) -> None:
    dim = step.arguments["dim"]
    halves = np.arange(step.source.shape[dim]).reshape(2, -1)
    axes = list(step.source.axes)
    axes[dim] = found.tie(step, *(found.taken(axes[dim], half) for half in halves))
    step.result.axes = passed_on(axes, keeps_zeros=True)


def pixel_shuffle(found: Couplings, step: Step) -> None:
    """Also for `pixel_unshuffle`. The channels that make up one larger image go together."""
    _along(found, step, (-2, -1), "fixed", keeps_zeros=False)
    old, new = step.source.shape[-3], step.result.shape[-3]
    if axis := step.source.axes[-3]:
        if new < old:
            found.ties.append((axis.atoms, axis.atoms[:: old // new].repeat(old // new)))
        step.result.axes[-3] = Axis(axis.atoms[np.arange(new) * old // new])


def filled(found: Couplings, step: Step) -> None:
    """A new tensor whose entries are all alike, so that it could have any size."""
    step.result.axes = [found.new_axis(size) for size in step.result.shape]


RULES = {
    name: rule
    for rule, names in {
        entrywise: " ".join(ENTRYWISE),
        reduction: "mean sum amax amin max min var std var_mean std_mean norm linalg_vector_norm "
        "logsumexp prod any all argmax argmin",
        softmax: "softmax log_softmax safe_softmax",
        reordering: "flip roll cumsum index_select tril triu",
        index: "index",
        pad: "pad constant_pad_nd",
        glu: "glu",
        pixel_shuffle: "pixel_shuffle pixel_unshuffle",
        filled: "zeros ones full empty rand randn new_zeros new_ones new_full new_empty",
    }.items()
    for name in names.split()
}
