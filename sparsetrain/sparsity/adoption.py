"""Masks for a model that was pruned elsewhere."""

from torch import nn
from torch.nn.utils import prune

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.inspection.ends import chosen_targets
from sparsetrain.sparsity.layers.names import Masks, find_slots, plain_modules
from sparsetrain.sparsity.layers.targets import Globs
from sparsetrain.torch_internals import (
    torch_pruned_names,
)


def nonzero_masks(model: nn.Module, *, include: Globs | None = None, exclude: Globs = ()) -> Masks:
    """Masks that keep what is non-zero now, for the tensors that `sparsify` would select."""
    slots = find_slots(model)
    names = chosen_targets(model, include, exclude)
    return {name: getattr(*slots[name].owners[0]).detach() != 0 for name in names}


def take_torch_masks(model: nn.Module) -> Masks:
    """Remove `torch.nn.utils.prune` from `model` and return the masks that it held.

    The parameters stay the same objects, so an existing optimizer keeps working.
    """
    masks: Masks = {}
    for prefix, module in plain_modules(model):
        for key in torch_pruned_names(module):
            masks[prefix + key] = module.get_buffer(f"{key}_mask") != 0
            prune.remove(module, key)
    if not masks:
        raise UsageError(
            "torch.nn.utils.prune masks nothing in this model. If its pruning was made "
            "permanent, use st.nonzero_masks(model)."
        )
    return masks
