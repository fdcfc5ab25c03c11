"""Collecting the dense gradient that the masked tensors captured during a step."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sparsetrain import ranks
from sparsetrain.sparsity.masking.masked_tensor import MaskedTensor


def take_dense_gradients(tensors: Mapping[str, MaskedTensor], scale: float) -> dict[str, Tensor]:
    """Summed over micro-batches, unscaled and averaged over ranks. Unused tensors are left out."""
    captures = {name: tensor.parametrization.capture for name, tensor in tensors.items()}
    taken = {name: capture.take() if capture else None for name, capture in captures.items()}
    found = {name: gradient for name, gradient in taken.items() if gradient is not None}
    if ranks.world_size() > 1:  # A layer may have been used on some ranks only.
        (users,) = ranks.summed([torch.tensor([int(name in found) for name in tensors])])
        found = {
            name: found[name] if name in found else torch.zeros_like(tensor.mask).float()
            for (name, tensor), count in zip(tensors.items(), users.tolist(), strict=True)
            if count
        }
    means = ranks.averaged(list(found.values()))
    return {name: mean / scale for name, mean in zip(found, means, strict=True)}
