"""Extra forward and backward passes that count for a chosen share, or not at all."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.names import unwrap
from sparsetrain.sparsity.layers.sharding import (
    reshard,
)
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.masking.preservation import (
    preserved_buffers,
    preserved_generators,
    preserved_gradients,
)


@contextmanager
def side_pass(
    model: nn.Module, grad_scale: float = 0.0, *, generators: Sequence[torch.Generator] = ()
) -> Iterator[None]:
    """Run extra passes in a `with` block, and scale or discard the gradients that they make.

    At a scale of 0 the passes leave no trace, even if the block raises. Gradients, buffers, train
    and eval modes and the global random generators return to what they were. An optimizer step
    inside the block is not undone. At any other scale, the gradients made inside are scaled and
    nothing is restored.

    Args:
        model: The model that the block runs.
        grad_scale: The factor on the gradients made inside the block. Under FSDP2 it must be 0.
        generators: Random generators of your own, to be restored too. It needs a scale of 0.

    Examples:
        >>> model = nn.Linear(1, 1)
        >>> model(torch.ones(1)).backward()
        >>> with st.side_pass(model, grad_scale=0.5):
        ...     model(torch.ones(1)).backward()
        >>> with st.side_pass(model):
        ...     model(torch.ones(1)).backward()
        >>> model.weight.grad.item()
        1.5
    """
    if not math.isfinite(grad_scale):
        raise UsageError(f"grad_scale must be finite, not {grad_scale}.")
    if generators and grad_scale != 0:
        raise UsageError("generators= does nothing here: only a grad_scale of 0 restores them.")
    model = unwrap(model)
    if reshard(model) and grad_scale != 0:
        raise UsageError("Under FSDP2, grad_scale can only be 0. Multiply the loss by it instead.")
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, Mask) and (capture := module.capture) is not None:
                stack.callback(setattr, capture, "scale", capture.scale)
                capture.scale *= grad_scale
        if grad_scale == 0:
            stack.enter_context(preserved_generators(generators))
            stack.enter_context(preserved_buffers(model))
            stack.enter_context(preserved_gradients(model.parameters()))
            model.zero_grad(set_to_none=True)
        else:
            for parameter in model.parameters():
                if parameter.requires_grad:
                    stack.callback(parameter.register_hook(lambda g: g * grad_scale).remove)
        yield
