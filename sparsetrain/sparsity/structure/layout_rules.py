"""Rules for the operators that only rearrange a tensor: reshapes, slices, joins and repeats."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from sparsetrain.sparsity.structure.couplings import (
    Axis,
    Balance,
    Couplings,
    Product,
    Sharing,
    Step,
    Value,
    zero_of,
)
from sparsetrain.sparsity.structure.zeros import Indices


def unchanged(found: Couplings, step: Step) -> None:
    step.result.axes = list(step.source.axes)


def permute(found: Couplings, step: Step) -> None:
    given, ndim = step.arguments, step.source.ndim
    order = list(range(ndim))
    if step.name == "permute":
        order = given["dims"]
    elif step.name in ("movedim", "moveaxis"):
        marked = np.empty([n + 1 for n in order], dtype=[])  # Axis `n` is known by its size.
        order = [n - 1 for n in np.moveaxis(marked, given["source"], given["destination"]).shape]
    elif step.name in ("t", "numpy_T"):
        order.reverse()
    elif ndim:
        first, second = (-2, -1) if step.name == "mT" else list(given.values())[1:3]
        order[first], order[second] = order[second], order[first]
    step.result.axes = [step.source.axes[dim] for dim in order]


def reshape(found: Couplings, step: Step) -> None:
    """Match runs of the old axes with runs of the new ones that hold equally many entries."""
    source, result = step.source, step.result
    if "dtype" in step.arguments:  # A view of the bits as another type.
        found.pin(step.reason("unknown"), *source.axes)
        return
    old = [dim for dim, size in enumerate(source.shape) if size > 1]
    new = [dim for dim, size in enumerate(result.shape) if size > 1]
    # A slice of length 1 has atoms, but its axis may vanish here.
    found.pin(step.reason("fixed"), *(a for d, a in enumerate(source.axes) if d not in old))
    while old:
        before, after = [old.pop(0)], [new.pop(0)]
        while gap := _entries(source, before) - _entries(result, after):
            if gap < 0:
                before.append(old.pop(0))
            else:
                after.append(new.pop(0))
        axes, sizes = [source.axes[d] for d in before], [source.shape[d] for d in before]
        whole = _merged(found, step, axes, sizes)
        factors = _factors(found, step, whole, [result.shape[dim] for dim in after])
        for dim, axis in zip(after, factors, strict=True):
            result.axes[dim] = axis


def _entries(value: Value, dims: Sequence[int]) -> int:
    return math.prod(value.shape[dim] for dim in dims)


def _positions(sizes: Sequence[int], dim: int) -> Indices:
    """For each entry of a flattened tensor of shape `sizes`, its position along `dim`."""
    inner, outer = math.prod(sizes[dim + 1 :]), math.prod(sizes[:dim])
    return np.tile(np.arange(sizes[dim]).repeat(inner), outer)


def _merged(
    found: Couplings, step: Step, axes: Sequence[Axis | None], sizes: Sequence[int]
) -> Axis | None:
    if len(axes) == 1 or not any(axes):
        return axes[0]
    if len(axes) == 2 and axes[0] and axes[1] and axes[1].is_repeat:
        found.pin(step.reason("fixed"), axes[1])
        return shared(found, step, axes[0], sizes[1])
    spread = [found.taken(a, _positions(sizes, dim)) for dim, a in enumerate(axes) if a]
    whole = spread[0] if len(spread) == 1 else found.new_axis(math.prod(sizes))
    assert whole is not None
    if len(spread) > 1:
        found.products.append(Product(whole.atoms.reshape(sizes), axes, step.reason("fixed")))
    return whole.computed(found.zeros.any_of(map(zero_of, spread)))


def _factors(
    found: Couplings, step: Step, whole: Axis | None, sizes: Sequence[int]
) -> Sequence[Axis | None]:
    if len(sizes) == 1 or whole is None:
        return [whole] * len(sizes)
    factors = []
    entries = np.arange(len(whole.atoms)).reshape(sizes)
    for dim, size in enumerate(sizes):
        axis = found.new_axis(size)
        assert axis is not None
        factors.append(axis.computed(found.zeros.taken(whole.zero, np.moveaxis(entries, dim, 0))))
    found.products.append(Product(whole.atoms.reshape(sizes), factors, step.reason("fixed")))
    return factors


def shared(found: Couplings, step: Step, axis: Axis, repeats: int) -> Axis:
    """The axis on which each position of `axis` stands `repeats` times in a row."""
    size = len(axis.atoms)
    copies = found.new_axis(size * repeats)
    assert copies is not None
    found.sharings.append(Sharing(axis.atoms, copies.atoms.reshape(size, -1), step.reason("fixed")))
    return copies.computed(found.zeros.taken(axis.zero, np.arange(size).repeat(repeats)))


def expand(found: Couplings, step: Step) -> None:
    """Also for `repeat` and `tile`, which can lay a longer axis end to end."""
    source, result = step.source, step.result
    for dim in range(-result.ndim, 0):
        size, axis = (source.shape[dim], source.axes[dim]) if -dim <= source.ndim else (1, None)
        if size == result.shape[dim]:
            result.axes[dim] = axis
        elif size == 1:
            found.pin(step.reason("fixed"), axis)
            result.axes[dim] = found.new_axis(result.shape[dim], is_repeat=True)
        else:
            result.axes[dim] = found.taken(axis, np.arange(result.shape[dim]) % size)


def repeat_interleave(found: Couplings, step: Step) -> None:
    source, repeats, dim = step.source, step.arguments["repeats"], step.arguments.get("dim")
    if dim is None or not isinstance(repeats, int):
        found.pin(step.reason("unknown"), *(a for value in step.inputs for a in value.axes))
        return
    step.result.axes = list(source.axes)
    if source.shape[dim] == 1:
        found.pin(step.reason("fixed"), source.axes[dim])
        step.result.axes[dim] = found.new_axis(repeats, is_repeat=True)
    elif repeats > 1 and (axis := source.axes[dim]):
        step.result.axes[dim] = shared(found, step, axis, repeats)


def select(found: Couplings, step: Step) -> None:
    """Also for `unbind`. The position is a number in the code, so its axis must stay as it is."""
    axes = list(step.source.axes)
    found.pin(step.reason("fixed"), axes.pop(step.arguments["dim"]))
    for result in step.results:
        result.axes = list(axes)


def split(found: Couplings, step: Step) -> None:
    dim = step.arguments["dim"]
    ends = list(accumulate((result.shape[dim] for result in step.results), initial=0))
    if ends[-1] != step.source.shape[dim]:  # The pieces of `tensor_split` can overlap.
        found.pin(step.reason("unknown"), *step.source.axes)
        return
    _cut(found, step, ends, [np.arange(start, end) for start, end in pairwise(ends)])


def slice_(found: Couplings, step: Step) -> None:
    """Also for `narrow`."""
    given = step.arguments
    dim, stride = given["dim"], given.get("step", 1)
    size, length = step.source.shape[dim], step.result.shape[dim]
    if length == size:
        unchanged(found, step)
    elif length == 0:
        unchanged(found, step)
        step.result.axes[dim] = None
    elif not isinstance(given["start"], int | None):
        found.pin(step.reason("unknown"), *step.source.axes)
    else:
        start = slice(given["start"], None).indices(size)[0]
        taken, axis = start + stride * np.arange(length), step.source.axes[dim]
        if stride > 1 and axis and size % stride == 0:
            # As in x[..., ::2] and x[..., 1::2]: only whole runs of `stride` positions can go.
            found.ties.append((axis.atoms, axis.atoms[::stride].repeat(stride)))
        elif stride > 1:
            found.pin(step.reason("fixed"), axis)
        end = min(size, (start // stride + length) * stride)
        _cut(found, step, [0, start // stride * stride, end, size], [taken])


def _cut(found: Couplings, step: Step, ends: Sequence[int], taken: Sequence[Indices]) -> None:
    dim = step.arguments["dim"]
    if axis := step.source.axes[dim]:
        pieces = [axis.atoms[start:end] for start, end in pairwise(ends) if end > start]
        is_chunk = step.name in ("chunk", "unsafe_chunk") or "sections" in step.arguments
        reason = step.reason("fixed" if is_chunk else "size")
        found.balances.append(Balance(pieces, reason, has_sizes=not is_chunk))
        if is_chunk and len({len(piece) for piece in pieces}) > 1:
            found.pin(step.reason("fixed"), axis)
    for result, indices in zip(step.results, taken, strict=True):
        result.axes = list(step.source.axes)
        result.axes[dim] = found.taken(axis, indices)


def concatenate(found: Couplings, step: Step) -> None:
    """Also for `stack`."""
    result, is_stack = step.result, step.name == "stack"
    along = step.arguments["dim"] % result.ndim
    parts = [value for value in step.inputs if 0 not in value.shape]
    for dim in range(result.ndim):
        if dim != along:
            axes = [part.axes[dim - (is_stack and dim > along)] for part in parts]
            for axis in axes:  # Such as a class token, which fills the channels as a bias does.
                found.give_role(axis, "shift")
            if axis := found.tie(step, *axes):
                result.axes[dim] = axis.computed(found.zeros.all_of([*map(zero_of, axes)]))
    if not is_stack:
        pieces = [(part.axes[along], part.shape[along]) for part in parts]
        result.axes[along] = joined(found, step, pieces)


def joined(found: Couplings, step: Step, pieces: Sequence[tuple[Axis | None, int]]) -> Axis | None:
    """Lay axes end to end. Each comes with its length."""
    if not any(axis for axis, _ in pieces):
        return None
    atoms = []
    for axis, length in pieces:
        if axis is None:
            axis = found.new_axis(2)
            assert axis is not None
            found.pin(step.reason("fixed"), axis)
            axis = replace(axis, atoms=axis.atoms[:1].repeat(length))
        atoms.append(axis.atoms)
    zero = found.zeros.joined([zero_of(axis) for axis, _ in pieces], [n for _, n in pieces])
    return Axis(np.concatenate(atoms), zero)


RULES = {
    name: rule
    for rule, names in {
        unchanged: "alias clone contiguous detach lift_fresh lift_fresh_copy to to_copy type_as",
        permute: "permute transpose swapaxes swapdims t numpy_T mT movedim moveaxis",
        reshape: "view reshape unsafe_view view_as reshape_as flatten unflatten squeeze unsqueeze",
        expand: "expand expand_as broadcast_to repeat tile",
        repeat_interleave: "repeat_interleave",
        select: "select unbind",
        split: "split split_with_sizes chunk unsafe_split unsafe_chunk tensor_split",
        slice_: "slice narrow",
        concatenate: "cat concat concatenate stack",
    }.items()
    for name in names.split()
}
