"""One masked parameter, and every write to its mask."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sparsetrain.sparsity.layers.names import Slot, masked_attributes
from sparsetrain.sparsity.masking.baking import unmask
from sparsetrain.sparsity.masking.capture import GradientCapture
from sparsetrain.sparsity.masking.install import install
from sparsetrain.sparsity.masking.mask import LatentMask, Mask
from sparsetrain.sparsity.stepping.optimizer_state import Group, reset_entries
from sparsetrain.torch_internals import (
    own_parameters,
)

Homes = Iterable[tuple[Optimizer, dict[Tensor, Group]]]
"""Optimizers, each with the groups of its parameters."""


class MaskedTensor:
    def __init__(self, slot: Slot, parametrization: Mask, captures_gradient: bool) -> None:
        self.parametrization = parametrization
        self.latent = parametrization if isinstance(parametrization, LatentMask) else None
        self._owners = slot.owners
        for module, key in slot.owners:
            install(module, key, parametrization)
        module, key = slot.owners[0]
        self._chain: Any = masked_attributes(module)[key]
        parametrization.caches_gate = True
        if captures_gradient:
            select = parametrization.select if self.latent is None else lambda gradient: gradient
            parametrization.capture = GradientCapture(self.parameter, select)

    @property
    def parameter(self) -> Tensor:
        # Looked up each time, since moving a model to some devices replaces its parameters.
        parameter: Tensor = own_parameters(self._chain)["original"]
        return parameter

    @property
    def mask(self) -> Tensor:
        return self.parametrization.mask

    def plain_layer(self) -> tuple[nn.Module, Mask] | None:
        """The module, if this is its own `weight` and only kept entries learn."""
        (module, key), *others = self._owners
        plain = key == "weight" and not others and self.latent is None
        return (module, self.parametrization) if plain else None

    def write(self, mask: Tensor, homes: Homes) -> None:
        """Change the mask. Entries that change start from zero, with fresh optimizer state."""
        parameter = self.parameter
        if self.latent is not None:
            self.latent.write(mask)
            self.latent.refresh(parameter.detach())
            return
        changed = mask != self.mask
        self.parametrization.write(mask)
        parameter.data.masked_fill_(changed, 0)
        self.restrict_gradient()
        for optimizer, groups in homes:
            if parameter in groups:
                reset_entries(optimizer, parameter, groups[parameter], changed)

    def reset_pruned_state(self, optimizer: Optimizer, groups: dict[Tensor, Group]) -> None:
        if self.latent is None and self.parameter in optimizer.state:
            reset_entries(optimizer, self.parameter, groups[self.parameter], ~self.mask)

    def project(self) -> None:
        if self.latent is None:
            self.parametrization.zero_pruned(self.parameter)

    def restrict_gradient(self) -> None:
        gradient = self.parameter.grad
        if gradient is None:
            return
        if self.latent is None:
            self.parametrization.zero_pruned(gradient)
        elif (held := self.latent.held()) is not None:
            gradient.masked_fill_(held, 0)

    def learner_count(self) -> Tensor | int:
        """How many entries' gradients the next step must compute."""
        capture = self.parametrization.capture
        learners = self.mask if self.latent is None else self.latent.learners()
        if learners is None or (capture is not None and capture.armed):
            return self.mask.numel()
        return learners.count_nonzero()

    def remove(self) -> None:
        if self.parametrization.capture is not None:
            self.parametrization.capture.remove()
        unmask(Slot(self.parameter, self.parametrization, owners=self._owners))
