"""Compiling the block kernels for a GPU that is not here, with the arguments of real calls."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from sparsetrain.kernels.blocks import launch
from sparsetrain.kernels.blocks.index import BlockIndex


@contextmanager
def compiling_for(capability):
    """Yield a list that gets each kernel which the block would start. None of them runs."""
    compiled, target = [], GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps its kernels apart by this.
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    run = triton.JITFunction.run

    def compile_only(kernel, *arguments, **options):
        compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "0")
        patch.setattr(triton.runtime.driver, "_active", driver)
        patch.setattr(triton.JITFunction, "run", compile_only)
        patch.setattr(launch, "has_tma", lambda _: capability // 10 == 9)
        yield compiled


def kernels_of_a_step(capability, side, dtype, stored, has_bias, tokens=300):
    """Return the cast, both products, and the two kernels of the weight's gradient."""
    index = BlockIndex(torch.ones(2 * side, 3 * side, dtype=torch.bool), side)
    weight, bias = torch.empty(index.mask.shape, dtype=stored), torch.empty(2 * side, dtype=stored)
    inputs = torch.empty(tokens, 3 * side, dtype=dtype)
    with compiling_for(capability) as compiled:
        cast = launch.masked_cast(weight, index.mask, index.groups, side, dtype)
        outputs = launch.product(inputs, cast, bias if has_bias else None, index.by_row, side, True)
        launch.product(outputs, cast, None, index.by_column, side, False)
        launch.weight_gradient(outputs, inputs, index.mask, index.groups, side, stored)
    return compiled
