"""How often each weight is used, from which theoretical FLOPs follow.

A forward pass costs 2 × kept weights × uses, summed over layers: multiplies and adds count
separately, and biases, norms and activations are ignored.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.sparsity.layers.examples import as_inputs, tensors_in
from sparsetrain.sparsity.layers.names import TRANSPOSED_CONVS, WEIGHT_LAYERS, named_tensors
from sparsetrain.sparsity.masking.baking import bake
from sparsetrain.sparsity.masking.preservation import preserved_generators

_COUNTED = (*WEIGHT_LAYERS, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)


def weight_uses(model: nn.Module, example: Any) -> dict[str, float]:
    """For each weight, the multiply-adds that one entry costs for one example.

    The first dimension of `example` is the batch.
    """
    plain = bake(model).eval()
    inputs = as_inputs(example, plain)
    names = {tensor: name for name, tensor in named_tensors(plain).items()}
    uses: dict[str, float] = {}

    def record(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        for weight, count in _uses(module, args, kwargs, output):
            if weight in names:
                uses[names[weight]] = uses.get(names[weight], 0) + count

    for module in plain.modules():
        if isinstance(module, _COUNTED):
            module.register_forward_hook(record, with_kwargs=True)
    with preserved_generators(), torch.no_grad():
        plain(*inputs)
    first = next(tensors_in(inputs))
    batch = len(first) if first.dim() > 1 else 1
    return {name: count / batch for name, count in uses.items()}


def _uses(module: Any, args: Any, kwargs: Any, output: Any) -> Iterator[tuple[Tensor, float]]:
    given = next(tensors_in([args, kwargs]))
    if isinstance(module, TRANSPOSED_CONVS):
        yield module.weight, given.numel() / module.in_channels
    elif isinstance(module, WEIGHT_LAYERS):
        yield module.weight, output.numel() / len(module.weight)
    elif isinstance(module, nn.MultiheadAttention):
        named = dict(zip(("query", "key", "value"), args, strict=False)) | kwargs
        tokens = [named[key].shape[:-1].numel() for key in ("query", "key", "value")]
        yield module.out_proj.weight, tokens[0]
        yield module.in_proj_weight, sum(tokens) / 3
        separate = (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight)
        yield from zip(separate, tokens, strict=True)
    else:
        for weight in module.parameters():
            if weight.dim() == 2:
                yield weight, given.shape[:-1].numel()
