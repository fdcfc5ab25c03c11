"""Reading and assigning a masked attribute, such as `module.weight`."""

from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.dispatch import is_jit_tracing, is_under_torch_func
from sparsetrain.base.torch_internals.modules import (
    is_fsdp_managed,
    is_offloaded,
    own_modules,
    own_parameters,
    refresh_recurrent_caches,
)
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.sharding import is_sharded
from sparsetrain.sparsity.masking.capture import GradientGuard
from sparsetrain.sparsity.masking.write_through import WriteThrough, resize_refusal
from sparsetrain.sparsity.masking.zeroing import zero_for_reading


def read(module: nn.Module, key: str) -> Tensor:
    """The weight that the forward pass uses, as a tensor on which writes last.

    As a rule that is the stored parameter itself: its gradient is masked by a hook, and whatever
    was written to its pruned entries is zeroed here. Unlike torch's own property, this one ignores
    `parametrize.cached()`, whose entries leak between copies of a model.
    """
    # The modules' dictionaries are read directly. Ordinary calls and attribute lookups would cost
    # a small network several percent a step.
    links = own_modules(own_modules(own_modules(module)["parametrizations"])[key])
    mask, stored = links["0"], own_parameters(module)[key]
    weight: Tensor
    if len(links) > 1 and not stored.is_meta:  # Accelerate reads a weight before it fetches it.
        weight = stored
        for link in links.values():
            weight = link(weight)
    elif torch.compiler.is_compiling():
        weight = mask.forward(stored)
    elif mask.resting is not None and not mask.editing and mask.resting.settle(stored):
        weight = stored
    elif is_jit_tracing():
        weight = mask.forward(stored)
    elif mask.can_hand_out(stored):
        weight = stored
        zero_for_reading(mask, weight)
    elif is_under_torch_func():
        weight = mask.forward(stored)
    elif mask.editing or is_sharded(stored) != mask.is_sharded:
        # Outside `editing`, FSDP2 has gathered it from masked shards, or has only just sharded it.
        weight = stored
    elif stored.shape != mask.mask.shape:
        raise UsageError(resize_refusal(mask.mask.shape, stored.shape))
    elif mask.is_sharded:
        weight = stored
        mask.zero_pruned(weight)
    elif stored.is_meta:
        mask.resting = None  # It would keep an offloaded weight in memory.
        if mask.keeps_pruned_values and is_offloaded(module):
            raise UsageError(
                "Accelerate offloads the weights of the forward pass, in place of those that this "
                "method stores. Offload st.bake(model)."
            )
        weight = stored
    elif mask.mask.device != stored.device and not mask.mask.is_meta and is_offloaded(module):
        weight = stored.masked_fill(~mask.mask.to(stored.device), 0)  # The mask waits on the CPU.
    elif mask.mask.is_meta or not isinstance(stored, nn.Parameter):
        weight = mask(stored)  # The call lets Accelerate fetch a mask that it has offloaded.
    else:
        weight = WriteThrough.of(mask.forward(stored), stored, mask)
    if mask.on_read is not None and not (torch.compiler.is_compiling() or is_under_torch_func()):
        mask.on_read(stored)
    return weight


def assign(module: nn.Module, key: str, value: Any) -> None:
    """Handle `module.weight = value` on a masked module.

    A parameter takes the place of the stored one, as on a stock module. Any other tensor is copied
    in.
    """
    mask, stored = own_modules(module)["parametrizations"][key][0], own_parameters(module)[key]
    if value is stored or (
        isinstance(value, WriteThrough) and value.source.stored is stored and not value.is_view
    ):
        return
    if not isinstance(value, Tensor):
        raise UsageError(removal_refusal(key))
    if value.shape != stored.shape:
        raise UsageError(
            f"{key!r} has shape {tuple(stored.shape)}. {resize_refusal(stored.shape, value.shape)}"
        )
    if isinstance(value, nn.Parameter) and (is_sharded(value) or is_fsdp_managed(module)):
        own_parameters(module)[key] = value  # FSDP2 swaps in a shard, or what it has gathered.
    elif isinstance(value, nn.Parameter) and not isinstance(value, WriteThrough):
        if GradientGuard.is_on(value) and not mask.guards(value):
            raise UsageError(
                f"{key!r} cannot be tied to a weight that has a mask of its own. Tie them before "
                "st.sparsify, which then gives them one mask."
            )
        own_parameters(module)[key] = value
        mask.guard(value)
        if mask.keeps_pruned_values and not (mask.editing or value.is_meta):
            value.data = mask.storing(value.data, value.data)
        refresh_recurrent_caches(module)
    else:
        stored.detach().copy_(value.detach())
        if not mask.keeps_pruned_values:
            mask.zero_pruned(stored)


def removal_refusal(key: str) -> str:
    return (
        f"{key!r} is masked. To remove it, first call sparsifier.remove() or st.bake. To shard it, "
        "use FSDP2, not FSDP1."
    )
