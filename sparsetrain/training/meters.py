"""What training adds up between two logged rows, on the device, without making the host wait."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from sparsetrain import ranks
from sparsetrain.sparsity.inspection.layer_report import Report
from sparsetrain.sparsity.layers.names import Masks
from sparsetrain.sparsity.mask_engine import MaskEngine


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


class FlopsMeter:
    """Theoretical training FLOPs, from the masks in force at each step.

    A step costs the sparse forward pass, as much again for the input gradient, and the weight
    gradient of every entry that needs one.
    """

    def __init__(
        self, engine: MaskEngine, uses: Mapping[str, float], sizes: Mapping[str, int], extra: int
    ) -> None:
        """`extra` is what else one example costs, such as a teacher's forward pass."""
        self._engine, self._extra = engine, extra
        self._uses = {name: round(count) for name, count in uses.items()}
        self._sizes = sizes
        self._settled = 0
        self._pending: Tensor | int = 0
        self._cost: Tensor | int = 0
        self._cost_valid_for: object = None

    def count_next_step(self, examples: int) -> Tensor | int:
        if self._cost_valid_for != self._engine.revision:
            self._cost_valid_for, self._cost = self._engine.revision, self._cost_per_example()
        return self._cost * examples

    def add(self, flops: Tensor | int) -> None:
        self._pending = self._pending + flops

    def total(self) -> int:
        self._settled += int(self._pending)
        self._pending = 0
        return self._settled

    def restore(self, total: int) -> None:
        self._settled, self._pending, self._cost_valid_for = total, 0, None

    def _cost_per_example(self) -> Tensor | int:
        cost: Tensor | int = self._extra
        for name, uses in self._uses.items():
            tensor = self._engine.tensors.get(name)
            products = 1 if tensor is None else getattr(tensor.latent, "dense_products", 0)
            if tensor is None or products:
                cost = cost + 2 * uses * 3 * products * self._sizes[name]
            else:
                cost = cost + 2 * uses * (2 * tensor.mask.count_nonzero() + tensor.learner_count())
        return int(cost) if isinstance(cost, Tensor) and cost.is_cpu else cost


class EverActive:
    """The entries that any of a stage's masks has kept."""

    def __init__(self, engine: MaskEngine) -> None:
        self._engine, self._seen = engine, engine.revision
        self.masks: Masks | None = engine.mask_set.copies()
        """None after a checkpoint that does not hold them: the share is then unknown."""

    def update(self) -> None:
        if self.masks is not None and self._seen != self._engine.revision:
            self._seen = self._engine.revision
            for name, tensor in self._engine.tensors.items():
                self.masks[name] = self.masks[name].to(tensor.mask.device) | tensor.mask

    def share(self, report: Report) -> float | None:
        """Of all conv and linear weights."""
        if (masks := self.masks) is None:
            return None
        sizes = {layer.name: layer.total for layer in report.layers if layer.is_layer_weight}
        active = (int(masks[n].count_nonzero()) if n in masks else sizes[n] for n in sizes)
        return sum(active) / max(sum(sizes.values()), 1)


class Window:
    """The loss and the mask updates since the last row."""

    def __init__(self, device: torch.device) -> None:
        self.summed_loss = torch.zeros((), dtype=widest_float(device), device=device)
        self.count = 0
        """The examples or tokens that the loss is summed over."""
        self._updates: list[dict[str, int]] = []

    def add(self, summed_loss: Tensor, count: int, engine: MaskEngine) -> None:
        self.summed_loss += summed_loss
        self.count += count
        update = engine.last_update
        if update is not None and update.step == engine.step:
            self._updates.append(asdict(update))

    def is_finite(self) -> bool:
        return bool(ranks.summed([self.summed_loss])[0].isfinite())

    def state_dict(self) -> dict[str, Any]:
        """Summed over ranks, so that a run can resume on another number of them."""
        loss = float(ranks.summed([self.summed_loss])[0])
        return {"loss": loss, "examples": self.count, "updates": list(self._updates)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.summed_loss.fill_(state["loss"] if ranks.is_main() else 0)
        self.count, self._updates = state["examples"], list(state["updates"])

    def take(self) -> dict[str, Any]:
        state = self.state_dict()
        self.load_state_dict({"loss": 0, "examples": 0, "updates": []})
        loss = round(state["loss"] / state["examples"], 8) if state["examples"] else None
        return {"train_loss": loss, "mask_updates": state["updates"]}
