"""Putting a Mask on a module and taking it off again.

`torch.nn.utils.parametrize` gives each parametrized module a class of its own. The fixes that
masks need live on that class, so they vanish with it and leave a stock module behind.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.names import masked_attributes
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.torch_internals import (
    own_modules,
    own_parameters,
    recurrent_caches,
    refresh_recurrent_caches,
    set_state_loader,
    state_loader,
)


def install(module: nn.Module, key: str, mask: Mask) -> None:
    order = getattr(type(module), "stock_order", tuple(own_parameters(module)))
    # Registering resets the parameter's gradient accumulator, on which an existing DDP waits. So
    # a stand-in goes through it.
    parameter = module.get_parameter(key)
    own_parameters(module)[key] = nn.Parameter(parameter.detach(), requires_grad=False)
    parametrize.register_parametrization(module, key, mask, unsafe=True)
    masked_attributes(module)[key].original = parameter
    generated: Any = type(module)
    generated.stock_order = order
    generated.__deepcopy__ = _independent_copy
    set_state_loader(generated, _load_dense_or_masked)
    setattr(generated, key, _masked_attribute(key))


def uninstall(module: nn.Module, key: str) -> None:
    """Hand the stored parameter back to the module, at its old place in `parameters()`."""
    order = getattr(type(module), "stock_order", ())
    parametrize.remove_parametrizations(module, key, leave_parametrized=False)
    for name in order:
        if name in own_parameters(module):
            own_parameters(module)[name] = own_parameters(module).pop(name)
    refresh_recurrent_caches(module)


def _masked_attribute(key: str) -> property:
    # Unlike torch's property, this one ignores parametrize.cached(), whose entries leak between
    # copies of a model and lose their gradient when first read under no_grad.
    def read(module: Any) -> Tensor:
        # Module calls and attribute lookups would cost a small network several percent a step.
        chain = own_modules(own_modules(module)["parametrizations"])[key]
        links = own_modules(chain)
        if len(links) == 1:
            weight: Tensor = links["0"].forward(own_parameters(chain)["original"])
        else:
            weight = chain()
        return weight

    def write(module: Any, value: Tensor) -> None:
        chain = module.parametrizations[key]
        if value.shape != chain.original.shape:
            raise UsageError(
                f"{key!r} has shape {tuple(chain.original.shape)}, not {tuple(value.shape)}."
            )
        chain.original.detach().copy_(value.detach())
        if not chain[0].keeps_pruned_values:
            chain[0].zero_pruned(chain.original)

    return property(read, write)


def _independent_copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A deep copy with its own generated class, since unmasking a module edits its class."""
    shared = type(module)
    own: Any = type(shared.__name__, shared.__bases__, dict(vars(shared)))
    replica: nn.Module = own.__new__(own)
    memo[id(module)] = replica
    # A recurrent module caches its masked weights, which are graph nodes and cannot be copied.
    caches = recurrent_caches(module)
    state = {key: value for key, value in vars(module).items() if key not in caches}
    vars(replica).update(copy.deepcopy(state, memo))
    refresh_recurrent_caches(replica)
    return replica


def _load_dense_or_masked(
    module: nn.Module, state: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
) -> None:
    """Accept a dense checkpoint's `weight` for a masked one, and keep the present mask."""
    for key, chain in masked_attributes(module).items():
        stored = f"{prefix}parametrizations.{key}."
        if prefix + key not in state or f"{stored}original" in state:
            continue
        value, mask = state.pop(prefix + key), chain[0]
        if value.shape == mask.mask.shape and not mask.keeps_pruned_values:
            value = torch.where(mask.mask.to(value.device), value, 0)
        state.update({**chain.state_dict(prefix=stored), f"{stored}original": value})
    state_loader(type(module).__bases__[0])(module, state, prefix, *args, **kwargs)
