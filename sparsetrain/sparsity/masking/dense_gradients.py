"""Collecting the dense gradient that the masked tensors captured during a step."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sparsetrain.base import ranks
from sparsetrain.sparsity.layers.batched import in_batches
from sparsetrain.sparsity.masking.masked_tensor import MaskedTensor


def take_dense_gradients(tensors: Mapping[str, MaskedTensor], scale: float) -> dict[str, Tensor]:
    """Take this step's dense gradients out of the captures, by name.

    They are summed over micro-batches, divided by the loss `scale` and averaged over ranks. A
    tensor that no backward pass reached is left out.
    """
    captures = {name: tensor.parametrization.capture for name, tensor in tensors.items()}
    found = {
        n: total for n, each in captures.items() if each and (total := each.take()) is not None
    }
    # FSDP2 has averaged the gradients of the weights that it shards.
    whole_ones = [name for name, tensor in tensors.items() if not tensor.parametrization.is_sharded]
    if ranks.world_size() > 1 and whole_ones:  # A layer may have been used on some ranks only.
        (users,) = ranks.summed([torch.tensor([int(name in found) for name in whole_ones])])
        used = [name for name, count in zip(whole_ones, users.tolist(), strict=True) if count]
        for name in used:
            if name not in found:
                found[name] = torch.zeros_like(tensors[name].mask, dtype=torch.float32)
        for batch in in_batches({name: found.pop(name)} for name in used):
            found |= zip(batch, ranks.averaged(list(batch.values())), strict=True)
    return {name: found[name].div_(scale) for name in tensors if name in found}
