"""Rules for the operators that have weights, and for attention."""

from collections.abc import Sequence

import numpy as np

from sparsetrain.sparsity.structure.couplings import (
    Axis,
    Balance,
    Couplings,
    Step,
    StoredAxis,
    Value,
    zero_of,
)
from sparsetrain.sparsity.structure.entrywise_rules import aligned_axes, passed_on
from sparsetrain.sparsity.structure.layout_rules import shared
from sparsetrain.sparsity.structure.zeros import Formula


def _written(
    found: Couplings, step: Step, rows: Axis | None, bias: Value | None, zero: Formula
) -> Axis | None:
    """The axis of a layer's outputs. `zero` says where they are zero before the bias."""
    found.give_role(rows, "writer")
    if rows is None:
        found.pin(step.reason("fixed"), *(bias.axes if bias else ()))
        return None
    if bias is not None:
        is_full = bias.shape[-1:] == rows.atoms.shape
        found.pin(step.reason("fixed"), *(bias.axes[:-1] if is_full else bias.axes))
        if is_full:
            found.tie(step, rows, bias.axes[-1])
            found.give_role(bias.axes[-1], "shift")
        zero = found.zeros.all_of([zero, zero_of(bias.axes[-1]) if is_full else None])
    return rows.computed(zero)


def _dense_layer(
    found: Couplings, step: Step, inputs: Value, weight: Sequence[Axis | None], bias: Value | None
) -> None:
    rows, columns = weight
    found.read(step, inputs.axes[-1], columns)
    others = passed_on(inputs.axes[:-1], keeps_zeros=False)
    if bias is not None and bias.ndim > 1:
        found.pin(step.reason("fixed"), *others)
    step.result.axes = [*others, _written(found, step, rows, bias, zero_of(rows))]


def linear(found: Couplings, step: Step) -> None:
    given = step.arguments
    if given["weight"].ndim == 2:
        _dense_layer(found, step, given["input"], given["weight"].axes, given["bias"])
    else:
        unknown(found, step)


def matrix_product(found: Couplings, step: Step) -> None:
    *added, left, right = step.inputs
    bias = added[0] if added else None
    if right.ndim == 2 and _is_stored(right):
        _dense_layer(found, step, left, right.axes[::-1], bias)
    elif left.ndim == 2 and _is_stored(left) and right.ndim > 1 and bias is None:
        rows, columns = left.axes
        found.read(step, right.axes[-2], columns)
        step.result.axes = passed_on(right.axes, keeps_zeros=False)
        step.result.axes[-2] = _written(found, step, rows, None, zero_of(rows))
    elif min(left.ndim, right.ndim) < 2:
        unknown(found, step)
    elif not added and (dim := _mixed_channels(left, right)) is not None:
        carrier = right if dim == -1 else left
        found.pin(step.reason("fixed"), left.axes[-1], right.axes[-2])
        step.result.axes[dim] = passed_on(carrier.axes, keeps_zeros=True)[dim]
    else:
        _attend(found, step, step.inputs, factors=[] if added else [left, right])


def _mixed_channels(left: Value, right: Value) -> int | None:
    """The axis of a product that mixes the positions of each channel by itself, if it is one.

    A graph convolution is one, and so is attention with a single head. With several heads, the
    heads are the units and their size stays.
    """
    if max(left.ndim, right.ndim) > 3 or any((*left.axes[:-2], *right.axes[:-2])):
        return None
    if _is_stored(left) or _is_stored(right) or bool(left.axes[-2]) == bool(right.axes[-1]):
        return None
    return -1 if right.axes[-1] else -2


def _is_stored(value: Value) -> bool:
    return any(axis and axis.stored for axis in value.axes)


def _attend(
    found: Couplings, step: Step, operands: Sequence[Value], factors: Sequence[Value]
) -> None:
    """Couple the heads of a batched product, whose result is zero where one of `factors` is.

    The last two axes stay as they are: the softmax's scale and the rotary pairs depend on the size
    of a head.
    """
    result = step.result
    found.pin(step.reason("fixed"), *(axis for value in operands for axis in value.axes[-2:]))
    for dim in range(-result.ndim, -2):
        if axis := found.tie(step, *aligned_axes(found, step, operands, dim)):
            zero = found.zeros.any_of(map(zero_of, aligned_axes(found, step, factors, dim)))
            result.axes[dim] = axis.computed(zero)
            found.heads.append(axis.atoms)


def attention(found: Couplings, step: Step) -> None:
    query, key, value, *mask = step.inputs
    keys_and_values = []
    for given in (key, value):
        repeated = Value(given.shape)
        repeated.axes = list(given.axes)
        if given.ndim > 2 and 1 < given.shape[-3] < query.shape[-3]:
            heads, axis = query.shape[-3], given.axes[-3]
            repeated.shape = (*given.shape[:-3], heads, *given.shape[-2:])
            repeated.axes[-3] = axis and shared(found, step, axis, heads // given.shape[-3])
        keys_and_values.append(repeated)
    _attend(found, step, [query, *keys_and_values, *mask], factors=keys_and_values[1:])


def einsum(found: Couplings, step: Step) -> None:
    equation = step.arguments["equation"].replace(" ", "")
    sides, _, output = equation.partition("->")
    terms = sides.split(",")
    if "->" not in equation or "." in equation or any(len(set(t)) < len(t) for t in terms):
        unknown(found, step)
        return
    operands = list(zip(terms, step.inputs, strict=True))
    weights = [term for term, value in operands if value.ndim == 2 and _is_stored(value)]
    is_layer = len(terms) == 2 and len(weights) == 1
    for letter in dict.fromkeys(sides.replace(",", "")):
        having = [(term, value) for term, value in operands if letter in term]
        having.sort(key=lambda operand: operand[0] in weights)
        axes = [value.axes[term.index(letter)] for term, value in having]
        sizes = {value.shape[term.index(letter)] for term, value in having}
        axis = None
        if len(sizes) > 1:
            found.pin(step.reason("fixed"), *axes)
        elif letter not in output and is_layer and len(axes) == 2:
            found.read(step, *axes)
        elif letter in output and is_layer and len(axes) == 1:
            axis = _written(found, step, axes[0], None, zero_of(axes[0]))
        elif letter in output and len(axes) == len(terms):
            if (axis := found.tie(step, *axes)) and len(axes) > 1 and not is_layer:
                found.heads.append(axis.atoms)
            axis = axis and axis.computed(found.zeros.any_of(map(zero_of, axes)))
        else:
            found.pin(step.reason("fixed"), *axes)
        if letter in output:
            step.result.axes[output.index(letter)] = axis


def convolution(found: Couplings, step: Step) -> None:
    given = step.arguments
    source, weight, groups = given["input"], given["weight"], given["groups"]
    is_transposed = given.get("transposed", "transpose" in step.name)
    dim = source.ndim - weight.ndim + 1  # That of the channels, with a batch axis or without.
    inputs, outputs = source.axes[dim], step.result.shape[dim]
    first, second = weight.axes[:2]
    found.pin(step.reason("fixed"), *source.axes[dim + 1 :], *weight.axes[2:])
    if groups > 1 and groups == source.shape[dim] and (outputs == groups or not is_transposed):
        # Depthwise: each filter goes with the one channel that it reads.
        inputs = found.taken(inputs, np.arange(groups).repeat(outputs // groups))
        found.tie(step, first, inputs)
        found.pin(step.reason("fixed"), second)
        rows, zero = first, found.zeros.any_of([zero_of(first), zero_of(inputs)])
    else:
        if groups > 1:
            second = _across_blocks(found, step, weight, groups)
            for axis in filter(None, (first, second)):
                found.balances.append(Balance(np.split(axis.atoms, groups), step.reason("fixed")))
        rows, columns = (second, first) if is_transposed else (first, second)
        found.read(step, inputs, columns)
        zero = zero_of(rows)
    step.result.axes[:dim] = passed_on(source.axes[:dim], keeps_zeros=False)
    step.result.axes[dim] = _written(found, step, rows, given["bias"], zero)


def _across_blocks(found: Couplings, step: Step, weight: Value, groups: int) -> Axis | None:
    """The second axis of a grouped convolution's weight, with atoms of its own in each block."""
    first, second = weight.axes[:2]
    found.pin(step.reason("fixed"), second)
    if not (first and first.stored and second and second.stored):
        return None
    name = second.stored.tensor
    is_whole = found.shapes[name] == weight.shape and (first.stored.axis, second.stored.axis) == (
        0,
        1,
    )
    return found.stored_axis(StoredAxis(name, 1, groups)) if is_whole else None


def embedding(found: Couplings, step: Step) -> None:
    table, indices = step.inputs
    entries, columns = table.axes
    found.pin(step.reason("fixed"), entries)
    written = _written(found, step, columns, None, zero_of(columns))
    step.result.axes = [*passed_on(indices.axes, keeps_zeros=False), written]


def _normalised(found: Couplings, step: Step, dims: Sequence[int]) -> None:
    """Couple a norm's tensors, which span the axes `dims` of its input."""
    given, result = step.arguments, step.result
    result.axes, result.is_normalised = passed_on(step.source.axes, keeps_zeros=False), True
    affine = [given[key] for key in ("weight", "bias") if given.get(key) is not None]
    for own, dim in enumerate(dims):
        axis = found.tie(step, result.axes[dim], *(value.axes[own] for value in step.inputs[1:]))
        for key in ("weight", "bias", "running_mean", "running_var"):
            if (value := given.get(key)) is None:
                continue
            if key.startswith("running"):
                found.give_role(value.axes[own], "statistic")
            else:
                role = "scale" if key == "weight" else "shift"
                found.give_role(value.axes[own], role, in_norm=True)  # type: ignore[arg-type]
        if axis and given.get("weight") is not None:
            zero = found.zeros.all_of([zero_of(value.axes[own]) for value in affine])
            result.axes[dim] = axis.computed(zero)


def channel_norm(found: Couplings, step: Step) -> None:
    """BatchNorm and InstanceNorm, which normalise each channel by itself."""
    axes = step.source.axes
    batch = axes[:1] if step.name == "batch_norm" else []
    found.pin(step.reason("statistics"), *batch, *axes[2:])
    _normalised(found, step, [1])


def layer_norm(found: Couplings, step: Step) -> None:
    count = len(step.arguments["normalized_shape"])
    found.pin(step.reason("statistics"), *step.source.axes[-count:])
    _normalised(found, step, range(-count, 0))


def group_norm(found: Couplings, step: Step) -> None:
    """The channels of one of its groups can go together, since no other group counts them."""
    channels, groups = step.source.axes[1], step.arguments["num_groups"]
    found.pin(step.reason("statistics"), *step.source.axes[2:], channels if groups == 1 else None)
    if channels and groups > 1:
        width = len(channels.atoms) // groups
        found.ties.append((channels.atoms, channels.atoms[::width].repeat(width)))
    _normalised(found, step, [1])


def prelu(found: Couplings, step: Step) -> None:
    source, slopes = step.inputs
    step.result.axes = passed_on(source.axes, keeps_zeros=True)
    if slopes.shape not in ((), (1,)):
        found.tie(step, source.axes[1], slopes.axes[0])


def unknown(found: Couplings, step: Step) -> None:
    axes = [axis for value in step.inputs for axis in value.axes if axis]
    found.pin(step.reason("unknown"), *axes)
    if any(not axis.stored or axis.stored.tensor in found.parameters for axis in axes):
        # Whatever is later added to its results stays too, and should name the same culprit.
        for result in step.results:
            result.axes = [found.new_axis(size) for size in result.shape]
            found.pin(step.reason("unknown"), *result.axes)


RULES = {
    name: rule
    for rule, names in {
        linear: "linear",
        matrix_product: "matmul mm bmm addmm baddbmm",
        attention: "scaled_dot_product_attention",
        einsum: "einsum",
        convolution: "convolution conv1d conv2d conv3d "
        "conv_transpose1d conv_transpose2d conv_transpose3d",
        embedding: "embedding",
        channel_norm: "batch_norm instance_norm",
        layer_norm: "layer_norm rms_norm",
        group_norm: "group_norm",
        prelu: "prelu",
    }.items()
    for name in names.split()
}
