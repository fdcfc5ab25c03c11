"""Backward passes that the kernels cannot do, such as those for second derivatives."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsetrain.base.torch_internals.tensors import has_own_memory
from sparsetrain.kernels.compiler import can_run_kernels


def is_ordinary(gradient: Tensor) -> bool:
    """Whether the kernels can take this gradient: not under `create_graph=True` or `vmap`."""
    return not torch.is_grad_enabled() and has_own_memory(gradient) and can_run_kernels()


def stock_gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    gradient: Tensor,
) -> list[Tensor | None]:
    """Repeat the forward pass with PyTorch's own operations, and let autograd differentiate it."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Aliases keep the inputs' hooks from firing twice, and inputs that depend on one another
        # from being counted twice.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        output = function(*aliases)
    wanted = [
        alias for alias, need in zip(aliases, needed, strict=False) if need and alias is not None
    ]
    found = iter(torch.autograd.grad(output, wanted, gradient, create_graph=keeps_graph))
    return [next(found) if need else None for need in needed[: len(inputs)]]
