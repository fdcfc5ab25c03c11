"""A running average of the weights that the forward pass sees."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.tensors import lerp_each
from sparsetrain.sparsity.layers.names import find_slots, named_tensors


class WeightAverage:
    """An average of the weights over steps: exponential with a `decay`, or uniform.

    Float buffers, such as BatchNorm's statistics, are averaged too. Masks never are.
    """

    def __init__(self, model: nn.Module, decay: float | Literal["uniform"]) -> None:
        self._model = model
        self._decay = decay
        slots = find_slots(model).items()
        self._owners = {name: slot.owners[0] for name, slot in slots if not slot.added_by_method}
        self._count = 0
        self._values: dict[str, Tensor] = {}

    @property
    def has_begun(self) -> bool:
        return self._count > 0

    def share_of_update(self, number: int) -> float:
        """How far the average moves towards the weights in this update, counted from 1."""
        return 1 / max(number, 1) if self._decay == "uniform" else 1 - self._decay

    @torch.no_grad()
    def move(self, share: Tensor | None) -> None:
        """Do the device's part of an update. Given as a tensor, its share is safe from a graph."""
        live = {name: getattr(*owner) for name, owner in self._owners.items()}
        live |= {n: b for n, b in self._model.named_buffers() if b.is_floating_point()}
        if not self.has_begun:
            self._values = {name: tensor.detach().clone() for name, tensor in live.items()}
        elif share is not None and self._decay == "uniform":
            shares = {dtype: share.to(dtype) for dtype in {value.dtype for value in live.values()}}
            for name, tensor in live.items():
                self._values[name].lerp_(tensor, shares[tensor.dtype])
        else:
            ends = [live[name] for name in self._values]
            lerp_each(self.tensors(), ends, self.share_of_update(self._count + 1))

    def count(self) -> None:
        self._count += 1

    def tensors(self) -> list[Tensor]:
        return list(self._values.values())

    @torch.no_grad()
    def write_to(self, plain: nn.Module, masks: Mapping[str, Tensor]) -> None:
        """Put the average into a baked copy of the model, under the live `masks`."""
        targets = named_tensors(plain) | dict(plain.named_buffers())
        for name, value in self._values.items():
            targets[name].copy_(torch.where(masks[name], value, 0) if name in masks else value)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "values": self._values}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        like = named_tensors(self._model) | dict(self._model.named_buffers())
        self._count = state["count"]
        self._values = {n: torch.empty_like(like[n]).copy_(v) for n, v in state["values"].items()}
