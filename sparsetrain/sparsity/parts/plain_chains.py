"""Making up an input for a plain chain of PyTorch's own layers, whose structure none can change."""

from contextlib import suppress

import torch
from torch import Tensor, nn

from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.structure.resizing import meta_copy

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_LONGEST_SIDE = 300


def example_for_chain(model: nn.Module) -> Tensor | None:
    """Return an input for an `nn.Sequential` of stock layers, or None for any other model.

    An image gets the least size that the chain takes. At any size that it takes, a channel is
    flattened into the same columns.
    """
    layers = [module for module in model.modules() if isinstance(module, _LAYERS)]
    is_masked = any(slot.mask is not None for slot in find_slots(model).values())
    if not layers or is_masked or not _is_plain(model):
        return None
    if not isinstance(first := layers[0], nn.Linear):
        sides = range(1, _LONGEST_SIDE + 1)
        shapes = [(2, first.in_channels, *[side] * len(first.kernel_size)) for side in sides]
    elif any(hasattr(module, "num_features") for module in model.modules()):
        return None  # Which axis such a norm works on depends on whether the inputs are sequences.
    else:
        shapes = [(2, first.in_features)]
    weightless = meta_copy(model).eval()
    for shape in shapes:
        with suppress(RuntimeError, ValueError, IndexError), torch.no_grad():
            weightless(torch.empty(shape, dtype=first.weight.dtype, device="meta"))
            return torch.zeros(shape)
    return None


def _is_plain(module: nn.Module) -> bool:
    if type(module).forward is nn.Sequential.forward:
        return all(map(_is_plain, module.children()))
    return type(module).__module__.startswith("torch.nn.") and not list(module.children())
