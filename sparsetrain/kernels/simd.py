"""Explicit vectors of float32 for Numba.

They are LLVM vector types of any length, which LLVM splits into the machine's registers, so the
same source serves AVX2, AVX-512 and NEON. Loads and stores take byte addresses.
"""

import sys
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

from sparsetrain.kernels.compiler import Kernel, allocating
from sparsetrain.kernels.machine import FLOAT_BYTES, REGISTER_LANES

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_typed: Callable[[Kernel], Kernel] = intrinsic


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(
        first, second, ir.Constant(ir.VectorType(_INT, len(lanes)), lanes)
    )


def _slice(builder: Any, vector: Any, start: int, count: int) -> Any:
    return _shuffle(builder, vector, vector, list(range(start, start + count)))


def _call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, operands)


def _fma(builder: Any, *operands: Any) -> Any:
    kind = operands[0].type
    return _call(builder, f"fmuladd.v{kind.count}f32", kind, *operands)


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=FLOAT_BYTES, typ=kind)


def _store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, builder.inttoptr(address, vector.type.as_pointer()), align=FLOAT_BYTES)


@_typed
def _pointer(_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.float32)(types.int64), emit


@allocating
def floats_at(address: int, shape: Any) -> Any:
    """A tensor's memory as an array. Its address crosses from Python faster than an array does."""
    return numba.carray(_pointer(address), shape)


@allocating
def share(array: Any, part: int, parts: int) -> Any:
    """Return the slice of `array` that falls to one of `parts` threads."""
    return array[len(array) * part // parts : len(array) * (part + 1) // parts]


@_typed
def zeros(_context: Any, lanes: Any) -> Any:
    if not isinstance(lanes, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return ir.Constant(context.get_value_type(signature.return_type), None)

    return _Vector(lanes.literal_value)(lanes), emit


@_typed
def splat(_context: Any, value: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(args[1], args[0], _INT(0))
        return _shuffle(builder, first, first, [0] * like.lanes)

    return like(types.float32, like), emit


@_typed
def load(_context: Any, address: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(builder, args[0], args[1].type)

    return like(types.int64, like), emit


@_typed
def value_at(_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(builder, args[0], _FLOAT)

    return types.float32(types.int64), emit


@_typed
def two_shorts(_context: Any, address: Any) -> Any:
    """Two unsigned 16-bit numbers, from one load."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        pointer = builder.inttoptr(args[0], _INT.as_pointer())
        both = builder.zext(builder.load(pointer, align=2, typ=_INT), word)
        halves = [builder.and_(both, word(0xFFFF)), builder.lshr(both, word(16))]
        in_order = halves if sys.byteorder == "little" else halves[::-1]
        return context.make_tuple(builder, signature.return_type, in_order)

    return types.UniTuple(types.int64, 2)(types.int64), emit


@_typed
def store(_context: Any, address: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _store(builder, *args)

    return types.void(types.int64, vector), emit


@_typed
def prefetch(_context: Any, address: Any) -> Any:
    """Ask for a cache line. Any address will do, valid or not."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.inttoptr(args[0], cgutils.voidptr_t)
        to_read_into_l2_as_data = map(_INT, (0, 2, 1))
        _call(builder, "prefetch.p0", ir.VoidType(), pointer, *to_read_into_l2_as_data)

    return types.void(types.int64), emit


@_typed
def fma(_context: Any, first: Any, second: Any, addend: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _fma(builder, *args)

    return first(first, second, addend), emit


@_typed
def add(_context: Any, first: Any, second: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(*args)

    return first(first, second), emit


@_typed
def partial_dot(_context: Any, first: Any, second: Any) -> Any:
    """One register of products, whose lanes add up to the dot product."""
    width = REGISTER_LANES

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = builder.fmul(*(_slice(builder, vector, 0, width) for vector in args))
        for start in range(width, first.lanes, width):
            total = _fma(
                builder, *(_slice(builder, vector, start, width) for vector in args), total
            )
        return total

    return _Vector(width)(first, second), emit


@_typed
def sum_each(_context: Any, vectors: Any) -> Any:
    """The sums of one, two or four vectors, as one vector. Together they need fewer shuffles."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts, width = cgutils.unpack_tuple(builder, args[0]), vectors.dtype.lanes
        # Each round folds two vectors into one, with their sums interleaved. It picks lanes within
        # groups of four, which every instruction set does with its cheapest shuffles.
        for picks in ((0, width, 1, width + 1), (0, 1, width, width + 1))[: vectors.count // 2]:
            lanes = [group + pick for group in range(0, width, 4) for pick in picks]
            others = [lane + 2 for lane in lanes]
            parts = [
                builder.fadd(_shuffle(builder, *pair, lanes), _shuffle(builder, *pair, others))
                for pair in zip(parts[::2], parts[1::2], strict=True)
            ]
        (total,) = parts
        while (width := width // 2) >= vectors.count:
            total = builder.fadd(*(_slice(builder, total, at, width) for at in (0, width)))
        return total

    return _Vector(vectors.count)(vectors), emit


@_typed
def copy_first(_context: Any, source: Any, target: Any, count: Any) -> Any:
    """Copy fewer than 16 floats, and touch no memory beyond them."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        limit = builder.insert_element(
            ir.Constant(ir.VectorType(_INT, 16), None), builder.trunc(args[2], _INT), _INT(0)
        )
        lanes = ir.Constant(limit.type, list(range(16)))
        wanted = builder.icmp_signed("<", lanes, _shuffle(builder, limit, limit, [0] * 16))
        floats = ir.Constant(ir.VectorType(_FLOAT, 16), None)
        read, write = (builder.inttoptr(address, floats.type.as_pointer()) for address in args[:2])
        alignment = _INT(FLOAT_BYTES)
        loaded = _call(
            builder, "masked.load.v16f32.p0", floats.type, read, alignment, wanted, floats
        )
        _call(builder, "masked.store.v16f32.p0", ir.VoidType(), loaded, write, alignment, wanted)

    return types.void(types.int64, types.int64, types.int64), emit


def _transposed(builder: Any, reads: list[Any], writes: list[Any]) -> None:
    side = len(reads)
    rows = [_load(builder, address, ir.VectorType(_FLOAT, side)) for address in reads]
    gap = side
    while gap := gap // 2:  # Swap ever smaller blocks across the diagonal.
        left = [side + lane - gap if lane & gap else lane for lane in range(side)]
        for upper in (index for index in range(side) if not index & gap):
            pair = rows[upper], rows[upper + gap]
            rows[upper] = _shuffle(builder, *pair, left)
            rows[upper + gap] = _shuffle(builder, *pair, [lane + gap for lane in left])
    for address, values in zip(writes, rows, strict=True):
        _store(builder, address, values)


@_typed
def transpose_square(_context: Any, sources: Any, targets: Any) -> Any:
    """Transpose a square whose side is one register. Each argument is a tuple for `_rows_at`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        reads, writes = (
            _rows_at(context, builder, *rows) for rows in zip(signature.args, args, strict=True)
        )
        _transposed(builder, reads, writes)

    return types.void(sources, targets), emit


def _rows_at(context: Any, builder: Any, kind: Any, rows: Any) -> list[Any]:
    """Emit the address of each row of a square.

    `rows` is (address, step), or (array of addresses, first index, offset to add to each).
    """
    fields, word = cgutils.unpack_tuple(builder, rows), ir.IntType(64)
    if len(fields) == 2:
        start, step = fields
        return [builder.add(start, builder.mul(step, word(n))) for n in range(REGISTER_LANES)]
    array, first, offset = fields
    table = context.make_array(kind[0])(context, builder, array).data
    places = (builder.gep(table, [builder.add(first, word(n))]) for n in range(REGISTER_LANES))
    return [builder.add(builder.load(place), offset) for place in places]
