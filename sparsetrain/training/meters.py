"""What training adds up between two logged rows, on the device, without making the host wait."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from sparsetrain.base import ranks
from sparsetrain.base.accelerators import widest_float
from sparsetrain.sparsity.engine.mask_engine import MaskEngine
from sparsetrain.sparsity.engine.update_counts import UpdateCounts
from sparsetrain.sparsity.inspection.layer_report import Report
from sparsetrain.sparsity.layers import batched
from sparsetrain.sparsity.layers.names import Masks


class FlopsMeter:
    """Theoretical training FLOPs, from the masks in force at each step.

    A step costs the sparse forward pass, as much again for the input gradient, and the weight
    gradient of every entry that needs one.
    """

    def __init__(
        self,
        engine: MaskEngine,
        uses: Mapping[str, float],
        sizes: Mapping[str, int],
        extra: int,
        device: torch.device,
    ) -> None:
        """Start counting from zero.

        By weight, `uses` is how often one example uses each entry, and `sizes` the number of
        entries. `extra` is what else one example costs, such as a teacher's forward pass.
        """
        self._engine, self._extra = engine, extra
        self._uses = {name: round(count) for name, count in uses.items()}
        self._sizes = dict(sizes)
        self._settled = 0
        """The FLOPs up to the last call of `total`."""
        self._pending: Tensor | int = 0
        """The FLOPs since then under earlier masks. Reading it would wait for the device."""
        self._cost: Tensor | int = 0
        """The FLOPs of one example under the present masks."""
        self._cost_valid_for: object = None
        self._examples = 0
        """The examples taken at that cost. A plain int, so a step needs no tensor operation."""
        self.on_device = torch.zeros((), dtype=torch.long, device=device)
        """The FLOPs since then of steps that move the masks, and so price themselves."""
        self._prices: dict[tuple[int, ...], Tensor] = {}

    def note_next_step(self) -> None:
        """Price the coming step. Call it before the step, which may end by changing the masks."""
        if self._cost_valid_for != self._engine.revision:
            self._pending, self._examples = self._pending + self._cost * self._examples, 0
            self._cost_valid_for, self._cost = self._engine.revision, self.cost_per_example()

    def add(self, examples: int) -> None:
        self._examples += examples

    def total(self) -> int:
        self._settled += int(self._pending + self._cost * self._examples + self.on_device)
        self.on_device.zero_()
        self._pending = self._examples = 0
        return self._settled

    def restore(self, total: int) -> None:
        self._settled, self._pending, self._examples, self._cost_valid_for = total, 0, 0, None
        self.on_device.zero_()

    def forward_cost(self, masks: Mapping[str, Tensor]) -> int:
        """Return the FLOPs of one example's forward pass under `masks`, with the rest dense."""
        kept = self._sizes | {name: int(mask.count_nonzero()) for name, mask in masks.items()}
        return sum(2 * uses * kept[name] for name, uses in self._uses.items())

    def cost_per_example(self) -> Tensor | int:
        """Return the training FLOPs of one example in the next step.

        The result is a fixed part, plus each mask's count of kept entries times a price. An entry
        costs 2 FLOPs a use in each of three products: the forward pass and the two gradients.
        """
        fixed, masks, prices = self._extra, [], []
        for name, uses in self._uses.items():
            tensor = self._engine.tensors.get(name)
            products = 1 if tensor is None else getattr(tensor.latent, "dense_products", 0)
            if tensor is None or products:
                fixed += 2 * uses * 3 * products * self._sizes[name]
                continue
            masks.append(tensor.mask)
            prices.append(2 * uses * 2)
            if (learners := tensor.learners()) is None:
                fixed += 2 * uses * self._sizes[name]
            elif learners is masks[-1]:
                prices[-1] += 2 * uses
            else:
                masks.append(learners)
                prices.append(2 * uses)
        counts = batched.kept_counts(masks)
        if (key := tuple(prices)) not in self._prices:
            self._prices[key] = torch.tensor(prices, dtype=torch.long).to(counts.device)
        cost: Tensor = (counts * self._prices[key]).sum() + fixed
        return int(cost) if cost.is_cpu else cost


class EverActive:
    """Tracks the entries that have been kept at any time during a stage."""

    def __init__(self, engine: MaskEngine, takes_steps: bool) -> None:
        self._engine, self._seen = engine, engine.revision
        present = {name: tensor.mask for name, tensor in engine.tensors.items()}
        self.masks: Masks | None = engine.mask_set.copies() if takes_steps else present
        """The union of all masks so far. None after resuming from a checkpoint that lacks it."""

    def update(self) -> None:
        if self._seen != self._engine.revision:
            self.include_present()
            self.note_included()

    def note_included(self) -> None:
        self._seen = self._engine.revision

    def include_present(self) -> None:
        if self.masks is not None:
            tensors = self._engine.tensors.items()
            batched.include([self.masks[n] for n, _ in tensors], [t.mask for _, t in tensors])

    def restore(self, masks: Masks | None) -> None:
        if masks is None or self.masks is None:
            self.masks = None
            return
        for name, own in self.masks.items():
            own.copy_(masks[name])

    def share(self, report: Report) -> float | None:
        """Return the share of all weight matrices that was ever kept, if it is known."""
        if (masks := self.masks) is None:
            return None
        sizes = {layer.name: layer.total for layer in report.layers if layer.is_layer_weight}
        active = (int(masks[n].count_nonzero()) if n in masks else sizes[n] for n in sizes)
        return sum(active) / max(sum(sizes.values()), 1)


class LossMeter:
    """The loss and the mask updates since the last row of metrics was logged."""

    def __init__(self, device: torch.device) -> None:
        self.summed_loss = torch.zeros((), dtype=widest_float(device), device=device)
        self.count = 0
        """The examples or tokens that the loss is summed over."""
        self._updates: list[dict[str, int]] = []
        self._tallies: list[UpdateCounts] = []

    def count_step(self, count: int, engine: MaskEngine) -> None:
        """Do the host's part of a step, whose loss has been added to `summed_loss`."""
        self.count += count
        tally = engine.scheduling.latest
        if tally is not None and tally.step == engine.step:
            self._tallies.append(tally)

    def is_finite(self) -> bool:
        return bool(ranks.summed([self.summed_loss])[0].isfinite())

    def state_dict(self) -> dict[str, Any]:
        """Sum the loss over the ranks, so that a run can resume on another number of them."""
        loss = float(ranks.summed([self.summed_loss])[0])
        updates = [*self._updates, *(asdict(tally.result()) for tally in self._tallies)]
        return {"loss": loss, "examples": self.count, "updates": updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.summed_loss.fill_(state["loss"] if ranks.is_main() else 0)
        self.count, self._updates = state["examples"], list(state["updates"])
        self._tallies = []

    def take(self) -> dict[str, Any]:
        """Return the values for a row of metrics, and start again from zero."""
        state = self.state_dict()
        self.load_state_dict({"loss": 0, "examples": 0, "updates": []})
        loss = round(state["loss"] / state["examples"], 8) if state["examples"] else None
        return {"train_loss": loss, "mask_updates": state["updates"]}
