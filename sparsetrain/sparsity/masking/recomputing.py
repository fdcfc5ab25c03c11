"""Running a layer whose weight is computed, without keeping that weight for the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sparsetrain.base.torch_internals.dispatch import is_under_torch_func
from sparsetrain.sparsity.layers.weight_kinds import stock_class_of


def recomputed(layer: nn.Module, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `run`, which does the work of `layer`, and keep only its inputs for the backward pass.

    That pass computes the weight again. It stops there, and does not repeat the layer's product.
    """
    if not torch.is_grad_enabled() or is_under_torch_func():
        return run(*args, **kwargs)
    return checkpoint(
        lambda *inputs: run(*inputs, **kwargs),
        *args,
        use_reentrant=False,
        preserve_rng_state=stock_class_of(layer) is None,  # Another kind of layer may have dropout.
    )


def recomputing_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of a masked layer whose mask asks to be recomputed."""
    return recomputed(layer, layer.stock_class.forward, layer, *args, **kwargs)
