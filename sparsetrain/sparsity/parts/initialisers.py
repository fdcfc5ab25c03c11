"""Ways to redraw a weight once its first mask is known."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sparsetrain.errors import UsageError, suggest

Initialiser = Callable[[Tensor, torch.Generator], Tensor]
"""New values for a weight, from its mask laid out as (outputs, fan-in) on the CPU."""


def sparse_fan_in(mask: Tensor, generator: torch.Generator) -> Tensor:
    """Normal values whose variance is 2 over the unit's number of kept inputs."""
    fan_in = mask.sum(1, keepdim=True).clamp(min=1)
    return torch.randn(mask.shape, generator=generator) * (2 / fan_in).sqrt()


def signed_constant(mask: Tensor, generator: torch.Generator) -> Tensor:
    """Plus or minus the root of 2 over the dense fan-in."""
    signs = torch.randint(2, mask.shape, generator=generator) * 2.0 - 1
    return signs * math.sqrt(2 / mask.shape[1])


_NAMED: dict[str, Initialiser] = {draw.__name__: draw for draw in (sparse_fan_in, signed_constant)}


def as_initialiser(init: str | Initialiser) -> Initialiser:
    if callable(init):
        return init
    if init not in _NAMED:
        raise UsageError(f"There is no init {init!r}. {suggest(str(init), _NAMED)}")
    return _NAMED[init]
