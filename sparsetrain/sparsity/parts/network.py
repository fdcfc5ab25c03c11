"""What scores and schedulers see of a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.durations import Timeline
from sparsetrain.seeds import seeded_generator
from sparsetrain.sparsity.layers.names import named_tensors
from sparsetrain.sparsity.masking.baking import bake
from sparsetrain.sparsity.masking.mask import Mask

Loss = Callable[[nn.Module], Tensor]


@dataclass(frozen=True)
class Network:
    """A read-only view of the masked tensors at one step. Mappings go by plain name."""

    model: nn.Module
    weights: Mapping[str, Tensor]
    """Stored values. Pruned entries are 0, unless the gradient rule keeps them."""
    masks: Mapping[str, Tensor]
    seed: int = 0
    step: int = 0
    timeline: Timeline = field(default_factory=Timeline)
    gradients: Mapping[str, Tensor] = field(default_factory=dict)
    """This step's dense gradient, unscaled and averaged over ranks, if it was asked for."""
    parametrizations: Mapping[str, Mask] = field(default_factory=dict)
    loss: Loss | None = None
    example: Any = None
    output_layer: str | None = None
    """The name of the model's last conv or linear weight."""

    @property
    def sizes(self) -> dict[str, torch.Size]:
        return {name: weight.shape for name, weight in self.weights.items()}

    def generator(self, *stream: object) -> torch.Generator:
        """A CPU generator that is the same on every rank and after every resume."""
        return seeded_generator(self.seed, "masks", self.step, *stream)

    def plain_copy(self) -> tuple[nn.Module, dict[str, Tensor]]:
        """A masked stock copy that is safe to run, and its tensors that stand for `weights`."""
        plain = bake(self.model).requires_grad_(False)
        tensors = named_tensors(plain)
        weights = {name: tensors[name] for name in self.weights}
        for name, weight in weights.items():
            weight.masked_fill_(~self.masks[name], 0).requires_grad_(True)
        return plain, weights
