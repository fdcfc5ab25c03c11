"""The bias and norm entries that belong to a layer's output channels.

A zeroed filter still emits a constant through them, so they are pruned with it.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.examples import as_inputs
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.masking.baking import bake
from sparsetrain.sparsity.masking.preservation import preserved_generators
from sparsetrain.torch_internals import (
    version_of,
)

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def channel_followers(model: nn.Module, weights: Collection[str], example: Any) -> dict[str, str]:
    """Maps the biases and BatchNorm tensors that directly follow `weights` to those weights."""
    plain = bake(model).eval()
    slots = find_slots(plain)
    names = {slot.parameter: name for name, slot in slots.items()}
    layers: dict[Any, str] = {module: name for name in weights for module, _ in slots[name].owners}
    followers = {
        names[layer.bias]: name
        for layer, name in layers.items()
        if getattr(layer, "bias", None) is not None
    }
    norms = [module for module in plain.modules() if isinstance(module, _BATCH_NORMS)]
    if not norms:
        return followers
    if example is None:
        raise UsageError(
            "Channel pruning needs example=, an input for the model, to find the BatchNorm that "
            "follows each layer."
        )
    producers: dict[Tensor, tuple[str, int]] = {}

    def after_layer(layer: nn.Module, _inputs: Any, output: Tensor) -> None:
        producers[output] = layers[layer], version_of(output)

    def before_norm(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        name, version = producers.get(inputs[0], (None, None))
        # A new version means that a shortcut was added in place, so the channel is not silent.
        if name is None or version != version_of(inputs[0]):
            return
        if norm.weight is None:
            raise UsageError(
                f"The BatchNorm after {name!r} has no scale, so a pruned channel would still emit "
                "its running mean. Give it affine=True, or exclude the layer."
            )
        followers.update({names[parameter]: name for parameter in norm.parameters()})

    for layer in layers:
        layer.register_forward_hook(after_layer)
    for norm in norms:
        norm.register_forward_pre_hook(before_norm)
    with preserved_generators(), torch.no_grad():
        plain(*as_inputs(example, plain))
    return followers
