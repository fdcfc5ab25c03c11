"""The optimizers that a config can name.

All take `layer_lr`, which maps globs (or `first`, `last`) to their own rates, and `decay_all`,
which when false spares biases and norms from weight decay.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsetrain.errors import UsageError, check_at_least
from sparsetrain.sparsity.inspection.ends import layer_order
from sparsetrain.sparsity.layers.names import find_slots, matching
from sparsetrain.sparsity.layers.targets import names_an_end

LayerRates = Mapping[str, float] | None


@dataclass(frozen=True)
class OptimizerRecipe:
    create: Callable[..., Optimizer]
    lr: float
    weight_decay: float
    decay_all: bool
    layer_lr: LayerRates

    def __post_init__(self) -> None:
        check_at_least("optim.lr", self.lr, 0)
        check_at_least("optim.weight_decay", self.weight_decay, 0)
        for glob, rate in (self.layer_lr or {}).items():
            check_at_least(f"optim.layer_lr.{glob}", rate, 0)

    def build(self, model: nn.Module, fused: bool) -> Optimizer:
        own = {"lr": self.lr, "weight_decay": self.weight_decay}
        groups = parameter_groups(model, own, self.decay_all, self.layer_lr)
        try:
            return self.create(groups, lr=self.lr, fused=fused or None)
        except ValueError as error:
            raise UsageError(f"optim: {error}.") from None


def parameter_groups(
    model: nn.Module, usual: Mapping[str, Any], decay_all: bool, layer_lr: LayerRates
) -> list[dict[str, Any]]:
    """A group for each set of options. Each has the `usual` ones, unless its layers differ."""
    slots = find_slots(model)
    layers = layer_order(model, slots, certain=names_an_end(list(layer_lr or ())))
    rates = {
        name: rate
        for glob, rate in (layer_lr or {}).items()
        for name in matching(glob, slots, layers)
    }
    grouped: dict[tuple[tuple[str, Any], ...], list[Tensor]] = {}
    for name, slot in slots.items():
        options = dict(usual)
        if name in rates:
            options["lr"] = rates[name]
        if not decay_all and slot.parameter.dim() < 2:
            options["weight_decay"] = 0.0
        grouped.setdefault(tuple(options.items()), []).append(slot.parameter)
    return [{"params": parameters, **dict(options)} for options, parameters in grouped.items()]


def sgd(
    lr: float,
    momentum: float = 0.9,
    nesterov: bool = False,
    weight_decay: float = 0.0,
    decay_all: bool = True,
    layer_lr: LayerRates = None,
) -> OptimizerRecipe:
    if not 0 <= momentum < 1:
        raise UsageError(f"optim.momentum must be from 0 to under 1, not {momentum}.")
    create = partial(torch.optim.SGD, momentum=momentum, nesterov=nesterov)
    return OptimizerRecipe(create, lr, weight_decay, decay_all, layer_lr)


def adam(
    lr: float = 1e-3,
    betas: Sequence[float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decay_all: bool = True,
    layer_lr: LayerRates = None,
) -> OptimizerRecipe:
    create = partial(torch.optim.Adam, betas=_pair(betas), eps=eps)
    return OptimizerRecipe(create, lr, weight_decay, decay_all, layer_lr)


def adamw(
    lr: float = 1e-3,
    betas: Sequence[float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    decay_all: bool = False,
    layer_lr: LayerRates = None,
) -> OptimizerRecipe:
    create = partial(torch.optim.AdamW, betas=_pair(betas), eps=eps)
    return OptimizerRecipe(create, lr, weight_decay, decay_all, layer_lr)


def _pair(betas: Sequence[float]) -> tuple[float, float]:
    if len(betas) != 2:
        raise UsageError(f"optim.betas needs two values, not {list(betas)}.")
    return float(betas[0]), float(betas[1])
