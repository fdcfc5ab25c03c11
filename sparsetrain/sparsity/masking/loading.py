"""Loading a state dict into a masked module, with or without the masks that it was saved with."""

from typing import Any

import torch
from torch import Tensor

from sparsetrain.base.torch_internals.modules import load_hooks, state_loader
from sparsetrain.sparsity.layers.names import masked_attributes
from sparsetrain.sparsity.layers.sharding import is_sharded
from sparsetrain.sparsity.masking.copies import StaleMaskCheck
from sparsetrain.sparsity.masking.mask import Loaded
from sparsetrain.sparsity.masking.saving import METADATA_KEY, STORED, is_computed, shown, take_out

_MASK = "0.mask"


def load_into_masked(
    module: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
) -> None:
    """Put into `state` what each masked weight and its chain should load, and let PyTorch do so."""
    # PyTorch gathers the missing keys in one list, which therefore tells one load from the next.
    _strict, load, *_ = rest
    stock_class = module.stock_class
    for hook in load_hooks(module).values():
        if getattr(hook, "changes_masks", False):  # PyTorch would call it only after our work.
            hook(module, state, prefix)
    chains = masked_attributes(module)
    for key, chain in chains.items():
        chain_prefix, mask = f"{prefix}parametrizations.{key}.", chain[0]
        saved = metadata.get(METADATA_KEY, {}).get(key, {}) if prefix + key in state else {}
        saved = saved | take_out(state, chain_prefix)
        stored, has_mask = saved.pop(STORED, None), _MASK in saved
        if (values := state.get(prefix + key, stored)) is not None:
            state[prefix + key] = values if stored is None else stored
            if _fits(mask.mask, [values, state[prefix + key], saved.get(_MASK, values)]):
                state[prefix + key] = _to_store(chain, load, values, stored, saved)
            if not has_mask:
                saved = chain.state_dict() | saved
        elif has_mask and mask.owner is not None and _fits(mask.mask, [saved[_MASK]]):
            kept = saved[_MASK].to(mask.mask.device, torch.bool)
            mask.owner.loads.see_mask_alone(load, mask, chain.original, kept)
            saved[_MASK] = mask.mask
        state.update({chain_prefix + name: value for name, value in saved.items()})
    # With `assign=True` PyTorch assigns each weight, and these are already the values to store.
    editing = {chain[0]: chain[0].editing for chain in chains.values()}
    try:
        for mask in editing:
            mask.editing = True
        state_loader(stock_class)(module, state, prefix, metadata, *rest)
    finally:
        for mask, was_editing in editing.items():
            mask.editing = was_editing


def _fits(mask: Tensor, given: list[Any]) -> bool:
    """Whether there is anything to work out. If shapes differ, PyTorch will name them."""
    return not mask.is_meta and all(
        isinstance(tensor, Tensor)
        and not tensor.is_meta
        and (tensor.shape, is_sharded(tensor)) == (mask.shape, is_sharded(mask))
        for tensor in given
    )


@torch.no_grad()
def _to_store(
    chain: Any, load: object, values: Tensor, stored: Tensor | None, saved: dict[str, Any]
) -> Tensor:
    """Return the values for the parameter, and put the mask that is to hold into `saved`.

    `values` is the weight of the forward pass, and `stored` what it was computed from, if the state
    has that.
    """
    mask, saved_mask = chain[0], saved.get(_MASK)
    if saved_mask is not None:
        saved_mask = saved_mask.to(mask.mask.device, torch.bool)
    loaded = Loaded(chain.original, values, saved_mask)
    if values is stored and saved_mask is not None:  # The state lacks the stock key.
        loaded = loaded._replace(values=torch.where(saved_mask.to(values.device), values, 0))
    if isinstance(mask.on_read, StaleMaskCheck) and saved_mask is not None:
        mask.on_read = None
    if mask.owner is not None and not mask.owner.loads.takes(load, mask, loaded):
        saved[_MASK] = mask.mask
    if not is_computed(chain):
        return torch.where(saved.get(_MASK, mask.mask).to(values.device, torch.bool), values, 0)
    if values is stored or len(chain) > 1:
        return values if stored is None else stored
    chain.load_state_dict(saved, strict=False)  # The weight may depend on it, as on a threshold.
    values = values.to(mask.mask.device)
    if stored is None:
        return _for_weights_alone(chain, values)
    # The stock key counts where someone has edited or averaged it.
    stored = stored.to(values)
    is_edited = values != shown(chain, stored)
    if saved_mask is not None:
        is_edited &= saved_mask
    return torch.where(is_edited, mask.storing(values, stored), stored)


def _for_weights_alone(chain: Any, values: Tensor) -> Tensor:
    """Store weights so that kept entries read as `values`, and pruned ones stay pruned."""
    mask, present = chain[0], chain.original.detach().to(values)
    if not values[~mask.mask].any():  # They say nothing of the pruned values, which stay.
        return torch.where(values == shown(chain, present), present, mask.storing(values, present))
    stored = mask.storing(values, values)
    # Under a learnt threshold, a large value at a pruned entry would revive it.
    return torch.where(~mask.mask & (shown(chain, stored) != 0), present, stored)
