"""Explicit vectors of float32 for Numba.

They are LLVM vector types of any length, which LLVM splits into the machine's registers, so the
same source serves AVX2, AVX-512 and NEON. Loads and stores take byte addresses.
"""

import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

FLOAT_BYTES = 4
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)

if sys.platform == "darwin":
    # There Numba's OpenMP would be a second copy beside PyTorch's, which is reported to crash.
    numba.config.THREADING_LAYER_PRIORITY = ["tbb", "workqueue", "omp"]

Kernel = Callable[..., Any]
_typed: Callable[[Kernel], Kernel] = intrinsic
_OPTIONS: dict[str, Any] = {"cache": True, "nogil": True, "error_model": "numpy"}
helper: Callable[[Kernel], Kernel] = numba.njit(**_OPTIONS)
#: Loops that LLVM vectorises by itself. Sums may be reordered, but always in the same way.
loops: Callable[[Kernel], Kernel] = numba.njit(fastmath={"reassoc", "contract"}, **_OPTIONS)
threaded: Callable[[Kernel], Kernel] = numba.njit(parallel=True, **_OPTIONS)
prange: Any = numba.prange


def thread_count() -> int:
    """How many parts to split work into. Results depend on this, not on who runs the parts."""
    global _threads
    if (count := torch.get_num_threads()) != _threads:
        numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(count)  # Starting Numba resets the OpenMP pool that we share.
        if not any(Path(floats_at.stats.cache_path).glob("*.nbi")):  # type: ignore[attr-defined]
            logging.getLogger(__name__).info("Compiling the sparse kernels. This happens once.")
        _threads = count
    return count


_threads = 0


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


def _fma(builder: Any, *operands: Any) -> Any:
    kind = operands[0].type
    signature, name = ir.FunctionType(kind, [kind] * 3), f"llvm.fmuladd.v{kind.count}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=FLOAT_BYTES, typ=kind)


def _store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, builder.inttoptr(address, vector.type.as_pointer()), align=FLOAT_BYTES)


@_typed
def _pointer(_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.float32)(types.int64), emit


@helper
def floats_at(address: int, count: int) -> Any:
    """A tensor's memory as an array. Its address crosses from Python faster than an array does."""
    return numba.carray(_pointer(address), count)


@helper
def share(array: Any, part: int, parts: int) -> Any:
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
def store(_context: Any, address: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _store(builder, *args)

    return types.void(types.int64, vector), emit


@_typed
def prefetch(_context: Any, address: Any) -> Any:
    """Ask for a cache line. Any address will do, valid or not."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        pointer = builder.inttoptr(args[0], cgutils.voidptr_t)
        builder.call(function, [pointer, *map(_INT, (0, 2, 1))])  # To read, into L2, as data.

    return types.void(types.int64), emit


@_typed
def fma(_context: Any, first: Any, second: Any, addend: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _fma(builder, *args)

    return first(first, second, addend), emit


@_typed
def dot(_context: Any, first: Any, second: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        width = min(first.lanes, 16)
        total = builder.fmul(*(_slice(builder, each, 0, width) for each in args))
        for start in range(width, first.lanes, width):
            total = _fma(builder, *(_slice(builder, each, start, width) for each in args), total)
        while (width := width // 2) > 0:
            total = builder.fadd(*(_slice(builder, total, at, width) for at in (0, width)))
        return builder.extract_element(total, _INT(0))

    return types.float32(first, second), emit


@_typed
def transpose8(_context: Any, source: Any, source_step: Any, target: Any, target_step: Any) -> Any:
    """Transpose an 8×8 block whose rows lie a step apart."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def row(base: Any, step: Any, index: int) -> Any:
            return builder.add(base, builder.mul(step, step.type(index)))

        rows = [
            _load(builder, row(args[0], args[1], i), ir.VectorType(_FLOAT, 8)) for i in range(8)
        ]
        for gap in (1, 2, 4):  # Swap ever larger blocks across the diagonal.
            for upper in (index for index in range(8) if not index & gap):
                pair = rows[upper], rows[upper + gap]
                left = [8 + lane - gap if lane & gap else lane for lane in range(8)]
                rows[upper] = _shuffle(builder, *pair, left)
                rows[upper + gap] = _shuffle(builder, *pair, [lane + gap for lane in left])
        for index, values in enumerate(rows):
            _store(builder, row(args[2], args[3], index), values)

    return types.void(types.int64, types.int64, types.int64, types.int64), emit
