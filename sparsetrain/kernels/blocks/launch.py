"""Starting the Triton programs. No grid and no argument depends on what the mask keeps."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from sparsetrain.kernels.blocks import programs
from sparsetrain.kernels.blocks.index import most_groups
from sparsetrain.kernels.blocks.support import is_interpreted
from sparsetrain.kernels.blocks.tuning import (
    GRADIENTS,
    PRODUCTS,
    PRODUCTS_WITH_TMA,
    TOKENS_IN_CACHE,
    TOKENS_IN_SHARE,
)

#: A program that only copies or adds takes this many rows of a block, which fit its registers.
_ROWS_OF_COPY = 32
#: TMA needs addresses that are multiples of this, and other loads are slow without them.
_ALIGNMENT = 16


def masked_cast(
    weight: Tensor, mask: Tensor, groups: Tensor, side: int, dtype: torch.dtype
) -> Tensor:
    result, rows = weight.new_empty(weight.shape, dtype=dtype), min(side, _ROWS_OF_COPY)
    _start(
        programs.masked_cast,
        (weight.numel() // side**2, side // rows),
        weight.device,
        *(_operand(weight), _operand(mask), result, groups),
        *(most_groups(weight.shape, side), weight.shape[1], side, rows, GRADIENTS[side].group),
    )
    return result


def product(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, lines: Tensor, side: int, transposes: bool
) -> Tensor:
    (tokens, in_width), out_width = inputs.shape, weight.shape[0 if transposes else 1]
    result = inputs.new_empty(tokens, out_width)
    if not tokens:
        return result
    uses_tma = has_tma(inputs.device)
    tile, step, warps, stages = (PRODUCTS_WITH_TMA if uses_tma else PRODUCTS)[side]
    operands: list[Any] = [_operand(inputs), _operand(weight), result]
    if uses_tma:
        from triton.tools.tensor_descriptor import TensorDescriptor

        _bind_context(inputs.device)
        boxes = [tile, step], [side, step] if transposes else [step, side], [tile, side]
        # A matrix of one row counts as contiguous with any first stride, so the strides are ours.
        operands = [
            TensorDescriptor(matrix, matrix.shape, (matrix.shape[1], 1), box)
            for matrix, box in zip(operands, boxes, strict=True)
        ]
    tiles = _parts(min(tokens, TOKENS_IN_CACHE), tile)
    _start(
        programs.product,
        (tiles, out_width // side, _parts(tokens, TOKENS_IN_CACHE)),
        inputs.device,
        *(*operands, None if bias is None else _operand(bias), lines),
        *(tokens, in_width, out_width, side, tile, step, transposes, uses_tma, is_interpreted()),
        num_warps=warps,
        num_stages=stages,
    )
    return result


def weight_gradient(
    of_rows: Tensor, of_columns: Tensor, mask: Tensor, groups: Tensor, side: int, dtype: torch.dtype
) -> Tensor:
    tokens, (height, width), device = len(of_rows), mask.shape, of_rows.device
    if not tokens:
        return of_rows.new_zeros(mask.shape, dtype=dtype)
    group, step, warps, stages, wanted = GRADIENTS[side]
    most, rows = most_groups(mask.shape, side), min(side, _ROWS_OF_COPY)
    started = min(max(wanted, most), most * _parts(tokens, TOKENS_IN_SHARE))
    # Each program has a place of its own, since atomic sums would differ from run to run.
    partials = of_rows.new_empty(started, side, group * side, dtype=torch.float32)
    _start(
        programs.partial_gradients,
        (started,),
        device,
        *(_operand(of_rows), _operand(of_columns), partials, groups, tokens, most, height, width),
        *(side, group, step, wanted, TOKENS_IN_SHARE, is_interpreted()),
        num_warps=warps,
        num_stages=stages,
    )
    result = of_rows.new_empty(mask.shape, dtype=dtype)
    _start(
        programs.summed_gradient,
        (mask.numel() // side**2, side // rows),
        device,
        *(partials, _operand(mask), result, groups, tokens, most, width),
        *(side, rows, group, wanted, TOKENS_IN_SHARE),
    )
    return result


@functools.cache
def has_tma(device: torch.device) -> bool:
    """Later GPUs have TMA too, but other limits on shared memory, and we have timed none."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def _parts(length: int, part: int) -> int:
    return -(-length // part)


def _operand(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and not tensor.data_ptr() % _ALIGNMENT:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _start(
    program: Callable[..., None],
    grid: tuple[int, ...],
    device: torch.device,
    *arguments: object,
    **options: int,
) -> None:
    kernel = _jitted(program, is_interpreted())[grid]
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton does not look at where its arguments are.
            kernel(*arguments, **options)
    else:
        kernel(*arguments, **options)


@functools.cache
def _jitted(program: Callable[..., None], _is_interpreted: bool) -> Any:
    """One binary serves all sizes, so none is compiled in the middle of a run or of a capture."""
    return triton.jit(program, do_not_specialize=["tokens", "most_groups"])


class _Thread(threading.local):
    def __init__(self) -> None:
        self.devices: set[torch.device] = set()


_thread = _Thread()


def _bind_context(device: torch.device) -> None:
    """Give this thread a CUDA context, without which the driver makes no tensor descriptor.

    Autograd's thread has none until it has started one of PyTorch's own kernels.
    """
    if device not in _thread.devices:
        torch.ones(1, device=device)
        _thread.devices.add(device)
