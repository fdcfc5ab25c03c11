"""LoRA as a gradient rule: the weights stay fixed, and a masked low-rank product learns."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sparsetrain.base.precision import without_autocast
from sparsetrain.sparsity.layers.weight_kinds import Layout
from sparsetrain.sparsity.masking.latent_mask import LatentMask
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.parts.rules import GradientRule


@dataclass(frozen=True)
class LowRank(GradientRule):
    """A masked weight reads as mask × (weight + alpha / rank × up @ down). Only the factors learn.

    The sum is taken in the weight's dtype, so every pass runs on the weight that is later saved.
    """

    rank: int
    alpha: float
    new_tensors: frozenset[str] = frozenset()
    """The tensors that were never trained, such as a new head's. They learn in full."""
    trains_weights = False
    keeps_pruned_values = True

    def parametrization(self, weight: Tensor, generator: torch.Generator) -> Mask:
        return Mask(weight) if weight.dim() < 2 else _LowRankMask(weight, self, generator)

    def trains(self, name: str) -> bool:
        return name in self.new_tensors


class _LowRankMask(LatentMask):
    is_recomputed = True

    def __init__(self, weight: Tensor, rule: LowRank, generator: torch.Generator) -> None:
        super().__init__(weight)
        self._rank, self._scale = rule.rank, rule.alpha / rule.rank
        self._seed, self._layout = generator.initial_seed(), Layout()

    def start(self, weight: Tensor, first_mask: Tensor, layout: Layout) -> None:
        """Make the factors, a pair for each expert of a stack. Their product starts at zero."""
        self._layout, rows = layout, layout.to_rows(weight)
        outputs, inputs = len(rows[0]), rows[0].shape[1:].numel()
        wide, bound = torch.promote_types(weight.dtype, torch.float32), 1 / math.sqrt(inputs)
        down = torch.empty(len(rows) * self._rank, inputs, dtype=wide)
        down.uniform_(-bound, bound, generator=torch.Generator().manual_seed(self._seed))
        # Both are matrices, since Muon takes nothing else.
        self.down = nn.Parameter(down.to(weight.device))
        self.up = nn.Parameter(weight.new_zeros(len(rows) * outputs, self._rank, dtype=wide))

    def why_dense(self) -> None:
        return None

    def effective(self, weight: Tensor) -> Tensor:
        return torch.where(self.mask, weight + self._product(weight), 0)

    def stored_for(self, values: Tensor) -> Tensor:
        return values - self._product(values).detach()

    def learners(self) -> Tensor:
        return self.mask

    def _product(self, weight: Tensor) -> Tensor:
        shapes = [rows.shape for rows in self._layout.to_rows(self.mask)]
        pairs = zip(self.up.chunk(len(shapes)), self.down.chunk(len(shapes)), shapes, strict=True)
        with without_autocast(self.up.device):
            products = [((up * self._scale) @ down).view(shape) for up, down, shape in pairs]
        return self._layout.from_rows(products).to(weight)
