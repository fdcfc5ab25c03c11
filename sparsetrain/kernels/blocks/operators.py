"""The block-sparse linear layer, and the `torch.library` operators that train it.

They trust their tables, so only a `BlockIndex` of the same mask may supply those.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsetrain.base.precision import without_autocast
from sparsetrain.kernels.blocks.index import BlockIndex, index_of

_library = torch.library.Library("sparsetrain", "FRAGMENT")
_library.define(
    "block_masked_cast(Tensor weight, Tensor mask, Tensor groups, int side, ScalarType dtype) "
    "-> Tensor"
)
_library.define(
    "block_product(Tensor input, Tensor weight, Tensor? bias, Tensor mask, Tensor lines, "
    "int side, bool transposes) -> Tensor"
)
_library.define(
    "block_weight_gradient(Tensor of_rows, Tensor of_columns, Tensor mask, Tensor groups, "
    "int side, ScalarType dtype) -> Tensor"
)


def linear(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: BlockIndex,
    is_transposed: bool = False,
) -> Tensor:
    """Apply the masked weight and the bias, in the dtype of `inputs`: bfloat16 or float16.

    The weight and the bias may be float32, and then so are their gradients. Whatever the weight
    holds at pruned entries is ignored. `is_transposed` says that it is stored as (inputs, outputs).
    """
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    # Compiled code may add to a gradient in place and leave no trace, so it vouches for none.
    note = None if torch.compiler.is_compiling() else index.note_gradient
    tables = index.mask, index.by_row, index.by_column, index.groups
    outputs: Tensor = _Linear.apply(rows, weight, bias, *tables, index.side, is_transposed, note)
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


def _run_masked_cast(weight: Tensor, mask: Tensor, groups: Tensor, *rest: Any) -> Tensor:
    from sparsetrain.kernels.blocks import launch

    # Each pass starts here, and compiled code runs no other Python that could notice an edit.
    # The mask would not lead to its index if its `.data` had been replaced.
    if (index := index_of(groups)) is not None:
        index.follow_edits()
    return launch.masked_cast(weight, mask, groups, *rest)


def _run_product(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor,
    lines: Tensor,
    side: int,
    transposes: bool,
) -> Tensor:
    """`weight` must come from `masked_cast`, and `lines` must go by the result's features."""
    from sparsetrain.kernels.blocks import launch

    if not _is_dense_faster(mask):
        return launch.product(inputs, weight, bias, lines, side, transposes)
    with without_autocast(inputs.device):
        bias = None if bias is None else bias.to(inputs.dtype)
        return functional.linear(inputs, weight if transposes else weight.T, bias)


def _run_weight_gradient(
    of_rows: Tensor, of_columns: Tensor, mask: Tensor, groups: Tensor, side: int, dtype: torch.dtype
) -> Tensor:
    from sparsetrain.kernels.blocks import launch

    if not _is_dense_faster(mask):
        return launch.weight_gradient(of_rows, of_columns, mask, groups, side, dtype)
    with without_autocast(mask.device):
        dense = of_rows.T @ of_columns
    return dense.masked_fill_(~mask & (groups[1] == 0), 0).to(dtype)


def _is_dense_faster(mask: Tensor) -> bool:
    return (index := index_of(mask)) is not None and index.is_dense_faster


def _fake_masked_cast(weight: Tensor, *rest: Any) -> Tensor:
    return weight.new_empty(weight.shape, dtype=rest[-1])


def _fake_product(inputs: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return inputs.new_empty(inputs.shape[0], weight.shape[0 if rest[-1] else 1])


def _fake_weight_gradient(of_rows: Tensor, _: Tensor, mask: Tensor, *rest: Any) -> Tensor:
    return of_rows.new_empty(mask.shape, dtype=rest[-1])


def _operator(name: str, run: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    for device in ("CUDA", "CPU"):  # The CPU is for Triton's interpreter.
        _library.impl(name, torch.compiler.disable(run), device)
    torch.library.register_fake(f"sparsetrain::{name}", fake, lib=_library)
    return getattr(torch.ops.sparsetrain, name).default


masked_cast = _operator("block_masked_cast", _run_masked_cast, _fake_masked_cast)
product = _operator("block_product", _run_product, _fake_product)
weight_gradient = _operator("block_weight_gradient", _run_weight_gradient, _fake_weight_gradient)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        mask: Tensor,
        by_row: Tensor,
        by_column: Tensor,
        groups: Tensor,
        side: int,
        is_transposed: bool,
        note: Callable[[Tensor], None] | None,
    ) -> Any:
        cast = masked_cast(weight, mask, groups, side, inputs.dtype)
        by_output, by_input = (by_column, by_row) if is_transposed else (by_row, by_column)
        for_inputs, for_weight = ctx.needs_input_grad[:2]
        # Keeping the copy of a weight that is already in half precision would double its memory.
        keeps_cast = for_inputs and weight.dtype != inputs.dtype
        ctx.save_for_backward(inputs if for_weight else None, weight, cast if keeps_cast else None)
        # These outlive the pass anyway, so hooks that offload saved tensors should not see them.
        ctx.mask, ctx.by_input, ctx.groups = mask, by_input, groups
        ctx.side, ctx.is_transposed, ctx.note = side, is_transposed, note
        ctx.bias_dtype = None if bias is None else bias.dtype
        return product(inputs, cast, bias, mask, by_output, side, not is_transposed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (inputs, weight, cast), gradient = ctx.saved_tensors, gradient.contiguous()
        for_inputs, for_weight, for_bias = ctx.needs_input_grad[:3]
        of_inputs = of_weight = of_bias = None
        # Under `create_graph=True` the products need gradients, which only PyTorch's have.
        is_differentiated = torch.is_grad_enabled()
        if for_inputs and is_differentiated:
            masked = torch.where(ctx.mask, weight.to(gradient.dtype), 0)
            of_inputs = gradient @ (masked.T if ctx.is_transposed else masked)
        elif for_inputs:
            if cast is None:
                cast = masked_cast(weight, ctx.mask, ctx.groups, ctx.side, gradient.dtype)
            tables = ctx.mask, ctx.by_input, ctx.side
            of_inputs = product(gradient, cast, None, *tables, ctx.is_transposed)
        if for_weight:
            of_rows, of_columns = (inputs, gradient) if ctx.is_transposed else (gradient, inputs)
            if is_differentiated:  # As for a stock layer, the mask's hook on the weight masks it.
                of_weight = (of_rows.T @ of_columns).to(weight.dtype)
            else:
                tables = ctx.mask, ctx.groups, ctx.side
                of_weight = weight_gradient(of_rows, of_columns, *tables, weight.dtype)
                if ctx.note is not None:
                    ctx.note(of_weight)
        if for_bias:
            of_bias = gradient.sum(0, dtype=torch.float32).to(ctx.bias_dtype)
        return of_inputs, of_weight, of_bias, *[None] * 7
