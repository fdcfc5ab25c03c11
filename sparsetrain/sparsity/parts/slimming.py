"""Network slimming: an L1 penalty on the norms' scales, and pruning the channels by those."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from sparsetrain.base import accelerators
from sparsetrain.durations import Duration, Timeline
from sparsetrain.errors import UsageError, check_at_least, check_fraction
from sparsetrain.sparsity.layers.names import Masks, named_tensors
from sparsetrain.sparsity.masking.channels import channel_followers, summed_layers
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.patterns import Channel
from sparsetrain.sparsity.parts.schedulers import PruningScheduler
from sparsetrain.sparsity.parts.schedules import Once


class Slim(PruningScheduler):
    """Penalises the norms' scales until `at`, and then prunes the channels with the smallest.

    `sparsity` counts channels. Layers that meet in a residual sum lose the same ones.
    """

    pattern = Channel()
    sees_rows = True
    may_use_loss = False
    edits_gradients = True
    sparsity: float

    def __init__(
        self, sparsity: float, penalty: float, at: Duration, initial_scale: float | None
    ) -> None:
        super().__init__(Once(at))
        check_fraction("sparsity", sparsity)
        check_at_least("penalty", penalty, 0)
        self.sparsity, self.penalty, self._at = sparsity, penalty, at
        self.initial_scale, self.sets_initial_values = initial_scale, initial_scale is not None

    @property
    def needs_trained_weights(self) -> bool:
        return not self.updates_masks  # An untrained network's scales are all the same.

    def obstacles(self, network: Network) -> Mapping[str, str | None]:
        scales = _scales(channel_followers(network.model, list(network.weights), network.example))
        reason = "no norm with a scale for each channel follows it"
        return {name: None if name in scales else reason for name in network.weights}

    def fit_to(self, timeline: Timeline) -> None:
        super().fit_to(timeline)
        self._last = timeline.steps(self._at, "at")

    def prepare(self, network: Network) -> None:
        super().prepare(network)
        self._scales = _scales(network.followers)
        tensors = named_tensors(network.model)
        self._tensors = {name: tensors[scale] for name, scale in self._scales.items()}
        self._groups = summed_layers(network.model, list(network.weights), network.example)

    def initial_values(self) -> Mapping[str, Tensor]:
        if self.initial_scale is None:
            return {}
        return {
            self._scales[n]: torch.full_like(t, self.initial_scale)
            for n, t in self._tensors.items()
        }

    def edit_gradient(self, name: str, parameter: Tensor, mask: Mask, step: int) -> None:
        if step < self._last and name in self._scales.values() and parameter.grad is not None:
            parameter.grad.add_(parameter.detach().sign(), alpha=self.penalty)

    def kind_of_step(self, step: int) -> Hashable:
        return None if self.is_due(step) else step <= self._last

    def description(self) -> list[object]:
        return [*super().description(), float(self.sparsity)]

    def update(self, network: Network, amount: float) -> Masks:
        worths = [self._worth(group, network) for group in self._groups]
        scores = accelerators.sent_together(worths, torch.device("cpu"))
        for group, worth in zip(self._groups, scores, strict=True):
            if not (worth < torch.inf).all():
                raise UsageError(
                    f"The scales after {group[0]} are not finite. Training has diverged."
                )
        sizes = torch.cat(
            [torch.full((len(s),), len(g)) for s, g in zip(scores, self._groups, strict=True)]
        )
        # Each group keeps its best channel, so that no layer is emptied.
        ranked = torch.cat([worth.index_fill(0, worth.argmax(), torch.inf) for worth in scores])
        order = ranked.argsort(descending=True, stable=True)
        wanted = int(sizes.sum()) - round(self.sparsity * int(sizes.sum()))
        # A channel counts once for each layer of its group, and is taken if half of those fit.
        taken = int((2 * sizes[order].cumsum(0) - sizes[order] <= 2 * wanted).sum())
        kept = torch.zeros_like(ranked, dtype=torch.bool)
        kept[order[: max(taken, len(scores))]] = True
        masks, kept = {}, kept.to(worths[0].device)
        for group, channels in zip(
            self._groups, kept.split([len(worth) for worth in scores]), strict=True
        ):
            for name in group:
                mask = network.masks[name]
                masks[name] = self.pattern.from_units(channels.to(mask.device), mask.shape) & mask
        return masks

    def _worth(self, group: list[str], network: Network) -> Tensor:
        """Score a group's channels by their mean |scale|, or -inf where already pruned."""
        scales = torch.stack(
            [self._tensors[name].detach().flatten().abs().float() for name in group]
        )
        is_live = torch.stack([network.masks[name].flatten(1).any(1) for name in group]).any(0)
        return scales.mean(0).where(is_live, -torch.inf)


def _scales(followers: Mapping[str, str]) -> dict[str, str]:
    """Map each weight to the name of the scale of the norm after it, if it has one."""
    return {leader: name for name, leader in followers.items() if not name.endswith("bias")}
