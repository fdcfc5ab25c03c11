"""One masked parameter: every write to its mask, and its dense gradient."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparsetrain.base import ranks
from sparsetrain.base.torch_internals.modules import own_parameters
from sparsetrain.base.torch_internals.tensors import local_part
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.batched import in_batches
from sparsetrain.sparsity.layers.names import Slot
from sparsetrain.sparsity.layers.sharding import (
    check_placement,
    is_sharded,
    placed_like,
)
from sparsetrain.sparsity.layers.weight_kinds import stock_class_of
from sparsetrain.sparsity.masking.baking import unmask
from sparsetrain.sparsity.masking.capture import GradientCapture
from sparsetrain.sparsity.masking.install import check_removable, install
from sparsetrain.sparsity.masking.latent_mask import LatentMask
from sparsetrain.sparsity.masking.mask import Mask, Owner
from sparsetrain.sparsity.masking.write_through import resize_refusal
from sparsetrain.sparsity.stepping.optimizer_state import Group, reset_entries

#: Stands in for a parameter that FSDP1 has taken away. No mask has its shape, so it is refused.
_GONE = torch.empty(0)
OptimizerGroups = Iterable[tuple[Optimizer, dict[Tensor, Group]]]
"""The optimizers that may hold a parameter, each with a map from its parameters to their groups."""


class MaskedTensor:
    """Installs a mask on a parameter, and keeps its values and optimizer state in line with it."""

    def __init__(
        self, slot: Slot, parametrization: Mask, owner: Owner, captures_gradient: bool
    ) -> None:
        self.parametrization = parametrization
        self.latent = parametrization if isinstance(parametrization, LatentMask) else None
        self.owners = slot.owners
        parametrization.owner, parametrization.is_tied = owner, len(slot.owners) > 1
        parametrization.capture = GradientCapture() if captures_gradient else None
        for module, key in slot.owners:
            install(module, key, parametrization)
        module, key = slot.owners[0]
        self._module, self._key = module, key
        parametrization.is_in_stock_layer = stock_class_of(module) is not None
        self._shard = slot.parameter if is_sharded(slot.parameter) else None

    @property
    def parameter(self) -> Tensor:
        """The stored parameter, or under FSDP2 its shard.

        It is looked up each time, since it may be replaced. FSDP2 does so whenever it gathers it.
        """
        stored: Tensor = own_parameters(self._module).get(self._key, _GONE)
        if self._shard is None or is_sharded(stored):
            return stored
        return self._shard

    def needs_sharding(self) -> bool:
        return self._shard is None and is_sharded(self.parameter)

    def follow_sharding(self) -> None:
        self._shard = self.parameter
        self.parametrization.shard_like(self._shard)
        self.parametrization.guard(self._shard)
        self.restrict_gradient()

    def check_placement(self, name: str) -> None:
        if self.parameter.shape != self.mask.shape:
            raise UsageError(f"{name!r}: {resize_refusal(self.mask.shape, self.parameter.shape)}")
        if self.needs_sharding():
            check_placement(name, self._module, self.parameter)

    def check_removable(self) -> None:
        for module, key in self.owners:
            check_removable(module, key)

    @property
    def mask(self) -> Tensor:
        return self.parametrization.mask

    def write(self, mask: Tensor, optimizer_groups: OptimizerGroups) -> None:
        """Change the mask. Entries that change start from zero, with fresh optimizer state."""
        parameter = self.parameter
        if self.latent is not None:
            self.latent.write(mask)
            self.latent.refresh(parameter.detach())
            return
        mask = placed_like(mask, self.mask)
        # A first mask is worked out in this very buffer, which kept everything until then.
        kept = local_part(mask)
        changed = ~kept if mask is self.mask else kept != local_part(self.mask)
        self.parametrization.write(mask)
        local_part(parameter).data.masked_fill_(changed, 0)
        self.restrict_gradient()
        for optimizer, groups in optimizer_groups:
            if parameter in groups:
                reset_entries(optimizer, parameter, groups[parameter], changed)

    def reset_pruned_state(self, optimizer: Optimizer, groups: dict[Tensor, Group]) -> None:
        if self.latent is None and self.parameter in groups:
            reset_entries(optimizer, self.parameter, groups[self.parameter], ~local_part(self.mask))

    def restrict_gradient(self) -> None:
        gradient = self.parameter.grad
        if gradient is None:
            return
        if self.latent is None:
            self.parametrization.zero_pruned(gradient)
        elif (held := self.latent.held()) is not None:
            gradient.masked_fill_(held, 0)

    def learners(self) -> Tensor | None:
        """The entries whose gradients the next step must compute, or None for all."""
        capture = self.parametrization.capture
        if capture is not None and capture.armed:
            return None
        return self.mask if self.latent is None else self.latent.learners()

    def remove(self) -> None:
        unmask(Slot(self.parameter, self.parametrization, owners=self.owners))
        self.parametrization.stop_guarding()
        self.parametrization.owner = self.parametrization.binding = self.parametrization.kernel = (
            None
        )


def take_dense_gradients(tensors: Mapping[str, MaskedTensor], scale: float) -> dict[str, Tensor]:
    """Take this step's dense gradients out of the captures, by name.

    They are summed over micro-batches, divided by the loss `scale` and averaged over ranks. A
    tensor that no backward pass reached is left out.
    """
    captures = {name: tensor.parametrization.capture for name, tensor in tensors.items()}
    found = {
        n: total
        for n, capture in captures.items()
        if capture and (total := capture.take()) is not None
    }
    # FSDP2 has averaged the gradients of the weights that it shards.
    whole_ones = [name for name, tensor in tensors.items() if not tensor.parametrization.is_sharded]
    if ranks.world_size() > 1 and whole_ones:  # A layer may have been used on some ranks only.
        (users,) = ranks.summed([torch.tensor([int(name in found) for name in whole_ones])])
        used = [name for name, count in zip(whole_ones, users.tolist(), strict=True) if count]
        for name in used:
            if name not in found:
                found[name] = torch.zeros_like(tensors[name].mask, dtype=torch.float32)
        for batch in in_batches({name: found.pop(name)} for name in used):
            found |= zip(batch, ranks.averaged(list(batch.values())), strict=True)
    return {name: found[name].div_(scale) for name in tensors if name in found}
