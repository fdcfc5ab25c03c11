"""Masks for a model that was pruned elsewhere."""

from torch import nn
from torch.nn.utils import prune

from sparsetrain.base.torch_internals.modules import torch_pruned_names
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.inspection.ends import chosen_targets
from sparsetrain.sparsity.layers.names import Masks, find_slots, plain_modules
from sparsetrain.sparsity.layers.targets import Globs


def nonzero_masks(model: nn.Module, *, include: Globs | None = None, exclude: Globs = ()) -> Masks:
    """Make masks that keep whatever is non-zero in `model` now.

    Pass them to `st.methods.fixed` to train a model that was pruned elsewhere without losing its
    zeros. The model is not changed.

    Args:
        model: The model whose zeros to find.
        include: Globs of the tensors to make masks for. By default, those that `st.sparsify` masks.
        exclude: Globs of tensors to leave out. `"first"` and `"last"` name those layers.

    Returns:
        For each tensor's plain name, a bool tensor that is True where it is non-zero.

    Examples:
        >>> model = nn.Linear(3, 1)
        >>> model.weight.data = torch.tensor([[0.5, 0.0, -2.0]])
        >>> st.nonzero_masks(model)
        {'weight': tensor([[ True, False,  True]])}
    """
    slots = find_slots(model)
    names = chosen_targets(model, include, exclude)
    return {name: getattr(*slots[name].owners[0]).detach() != 0 for name in names}


def take_torch_masks(model: nn.Module) -> Masks:
    """Remove `torch.nn.utils.prune` from `model`, and return the masks that it held.

    Pass them to `st.methods.fixed` to go on under the same masks. The parameters stay the same
    objects, with zeros where they were pruned, so an existing optimizer keeps working.

    Args:
        model: A model in which `torch.nn.utils.prune` masks at least one tensor.

    Returns:
        For each pruned tensor's plain name, a bool tensor that is True where kept.

    Raises:
        UsageError: If `torch.nn.utils.prune` masks nothing in the model.

    Examples:
        >>> from torch.nn.utils import prune
        >>> model = prune.l1_unstructured(nn.Linear(10, 10), "weight", amount=0.9)
        >>> method = st.methods.fixed(st.take_torch_masks(model))
        >>> st.sparsify(model, None, method).report().sparsity
        0.9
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
