"""A masked module's state dict: the keys of a stock module, and its masks beside them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.sparsity.layers.names import masked_attributes, unwrap
from sparsetrain.sparsity.layers.sharding import is_sharded
from sparsetrain.sparsity.masking import frozen_sets, peft_layers
from sparsetrain.sparsity.masking.copies import StaleMaskCheck
from sparsetrain.sparsity.masking.pretrained import is_saving_pretrained

#: The key in a chain's state for the stored weight, where that is not the one of the forward pass.
STORED = "original"
METADATA_KEY = "sparsetrain"


def plain_state_dict(model: nn.Module, state: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return a state dict that the stock model loads, with zeros where it is pruned.

    It has no masks and no frozen sets. Unlike `st.bake(model).state_dict()` it does not copy the
    model, and it works under FSDP2. As in any state dict, its tensors may share memory with the
    model's.

    Args:
        model: The masked or frozen model.
        state: A state dict of `model` to convert, such as one gathered from all ranks. By default,
            `model.state_dict()`.

    Examples:
        >>> model = nn.Linear(10, 10)
        >>> sparsifier = st.sparsify(model, None, st.methods.magnitude(0.5))
        >>> list(model.state_dict())
        ['weight', 'bias', 'parametrizations.weight.0.mask']
        >>> nn.Linear(10, 10).load_state_dict(st.plain_state_dict(model))
        <All keys matched successfully>
    """
    model = unwrap(model)
    plain = dict(model.state_dict() if state is None else state)
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for key, chain in masked_attributes(module).items():
            beside = take_out(plain, f"{prefix}parametrizations.{key}.")
            if prefix + key not in plain and STORED in beside:  # The chain is one of PyTorch's.
                plain[prefix + key] = chain().detach()
            if beside and chain[0].owner is not None:
                chain[0].owner.note_plain_save()
        frozen_sets.leave_out(module, plain, prefix)
    if state is None:
        peft_layers.fold_state(model, plain)
    return plain


def state_dict_of_masked(module: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The `state_dict` of a masked module. A stock key holds the weight of the forward pass."""
    state: dict[str, Any] = module.stock_class.state_dict(module, *args, **kwargs)
    prefix = kwargs.get("prefix", args[1] if len(args) > 1 else "")
    for key, chain in masked_attributes(module).items():
        mask, stored, chain_prefix = chain[0], chain.original, f"{prefix}parametrizations.{key}."
        if stored.is_meta and is_saving_pretrained.get():  # Offloaded weights are fetched later.
            take_out(state, chain_prefix)
        if prefix + key not in state or stored.is_meta or stored.shape != mask.mask.shape:
            continue
        if isinstance(mask.on_read, StaleMaskCheck):
            mask.on_read(stored)
        if is_computed(chain):
            _add_computed(module, state, prefix, key)
        elif is_sharded(stored) == mask.is_sharded and not stored.is_inference():
            # The stored tensor itself is given, since averages are updated through a state dict.
            mask.zero_pruned(stored)
        if mask.owner is not None and mask.owner.saves_plain and not is_saving_pretrained.get():
            # Copies and `torch.save` keep the metadata, and a stock model ignores it.
            metadata = getattr(state, "_metadata", {}).get(prefix[:-1], {})
            metadata.setdefault(METADATA_KEY, {})[key] = take_out(state, chain_prefix)
        elif is_saving_pretrained.get():
            take_out(state, chain_prefix)
            if mask.owner is not None:
                mask.owner.note_plain_save()
    return state


@torch.no_grad()
def _add_computed(module: nn.Module, state: dict[str, Any], prefix: str, key: str) -> None:
    """Put the weight of the forward pass under the stock key, and the stored one beside it."""
    chain, stored_key = masked_attributes(module)[key], f"{prefix}parametrizations.{key}.{STORED}"
    mask, stored = chain[0], state[prefix + key]
    # Savers drop all but one of the tensors that share memory, and loaders then expect the rest to
    # be missing. The computed weights of tied layers share none, so what is beside them must not.
    earlier = [value for name, value in state.items() if mask.is_tied and name.endswith(STORED)]
    if any(value.data_ptr() == stored.data_ptr() for value in earlier):
        stored, mask_key = stored.clone(), f"{stored_key.removesuffix(STORED)}0.mask"
        state[mask_key] = state[mask_key].clone()
    elif isinstance(module, nn.Embedding) and mask.owner is not None and not mask.is_tied:
        stored = stored.clone()  # It may be tied to a head outside the part that was masked.
    state[prefix + key], state[stored_key] = shown(chain, stored), stored


def is_computed(chain: Any) -> bool:
    """Whether the weight of the forward pass may differ from the stored one."""
    return bool(len(chain) > 1 or chain[0].keeps_pruned_values or chain[0].holds_average)


def shown(chain: Any, stored: Tensor) -> Tensor:
    """Compute the weight of the forward pass from a stored one, also inside `st.editing`."""
    mask, *others = chain
    weight: Tensor = mask.effective(stored)
    for link in others:
        weight = link(weight)
    return weight


def take_out(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Remove the entries under a prefix, and return them without it."""
    keys = [key for key in state if key.startswith(prefix)]
    return {key.removeprefix(prefix): state.pop(key) for key in keys}
