"""A masked module's state dict: with its masks, or with the keys of a stock module."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.modules import state_loader
from sparsetrain.sparsity.layers.names import masked_attributes, unwrap
from sparsetrain.sparsity.layers.sharding import is_sharded
from sparsetrain.sparsity.masking import frozen_sets
from sparsetrain.sparsity.masking.pretrained import is_saving_pretrained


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
        >>> sorted(model.state_dict())
        ['bias', 'parametrizations.weight.0.mask', 'parametrizations.weight.original']
        >>> nn.Linear(10, 10).load_state_dict(st.plain_state_dict(model))
        <All keys matched successfully>
    """
    model = unwrap(model)
    plain = dict(model.state_dict() if state is None else state)
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        _use_plain_keys(module, plain, prefix)
        frozen_sets.leave_out(module, plain, prefix)
    return plain


class SavePretrained:
    """Stands in for one model's `save_pretrained`, to convert a state dict that is passed to it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        save: Any = inspect.getattr_static(type(self._model), "save_pretrained")
        call = inspect.signature(save).bind(self._model, *args, **kwargs)
        for arguments in (call.arguments, call.arguments.get("kwargs", {})):
            if arguments.get("state_dict") is not None:
                arguments["state_dict"] = plain_state_dict(self._model, arguments["state_dict"])
        return save(*call.args, **call.kwargs)


def wrap_save_pretrained(model: nn.Module) -> None:
    for module in model.modules():
        is_method = inspect.isfunction(
            inspect.getattr_static(type(module), "save_pretrained", None)
        )
        if is_method and "save_pretrained" not in vars(module):
            vars(module)["save_pretrained"] = SavePretrained(module)


def unwrap_save_pretrained(model: nn.Module) -> None:
    """Undo `wrap_save_pretrained`, unless something in the model is still masked or frozen."""
    if any(masked_attributes(module) or frozen_sets.names_in(module) for module in model.modules()):
        return
    for module in model.modules():
        if isinstance(vars(module).get("save_pretrained"), SavePretrained):
            del vars(module)["save_pretrained"]


def state_dict_of_masked(module: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The `state_dict` of a masked module."""
    chains = masked_attributes(module).values()
    for chain in chains:
        mask, stored = chain[0], chain.original
        if mask.can_hand_out(stored) or (mask.is_sharded and is_sharded(stored)):
            mask.zero_pruned(stored)  # Something may have been written since the last read.
    state: dict[str, Any] = module.stock_class.state_dict(module, *args, **kwargs)
    owners = [chain[0].owner for chain in chains]
    if any(owner and owner.saves_plain for owner in owners) or is_saving_pretrained():
        _use_plain_keys(module, state, kwargs.get("prefix", args[1] if len(args) > 1 else ""))
    return state


def load_plain_or_masked(
    module: Any, state: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
) -> None:
    """Accept a dense checkpoint's `weight` for a masked one, and keep the present mask."""
    for key, chain in masked_attributes(module).items():
        stored = f"{prefix}parametrizations.{key}."
        if prefix + key not in state or f"{stored}original" in state:
            continue
        value, mask = state.pop(prefix + key), chain[0]
        if value.shape == mask.mask.shape and is_sharded(value) == mask.is_sharded:
            if mask.owner is not None:
                value = mask.owner.note_plain_load(mask, value)
            if not mask.keeps_pruned_values:
                value = torch.where(mask.mask.to(value.device), value, 0)
        state.update({**chain.state_dict(prefix=stored), f"{stored}original": value})
    state_loader(module.stock_class)(module, state, prefix, *args, **kwargs)


@torch.no_grad()
def _use_plain_keys(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Replace a masked module's entries in `state` by its effective weights under stock keys."""
    for key, chain in masked_attributes(module).items():
        stored, mask = f"{prefix}parametrizations.{key}.", chain[0]
        if (value := state.get(f"{stored}original")) is None:
            continue
        # The stored tensor itself is kept where it is the weight, so that ties stay visible.
        is_weight = (
            is_sharded(chain.original) or mask.is_sharded or mask.can_hand_out(chain.original)
        )
        if len(chain) > 1 or not is_weight:
            value = chain().to(value.device)
        for name in chain.state_dict(prefix=stored):
            state.pop(name, None)
        state[prefix + key] = value
        if mask.owner is not None:
            mask.owner.note_plain_save()
