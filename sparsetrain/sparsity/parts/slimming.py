"""Network slimming: an L1 penalty on the norms' scales, and pruning the channels by those."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from sparsetrain.base import accelerators
from sparsetrain.durations import Duration, Timeline
from sparsetrain.errors import UsageError, check_at_least, check_fraction
from sparsetrain.sparsity.layers.names import Masks, named_tensors
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.parts.budgets import Global
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.patterns import Rows, Units
from sparsetrain.sparsity.parts.row_followers import row_links
from sparsetrain.sparsity.parts.schedulers import PruningScheduler
from sparsetrain.sparsity.parts.schedules import Once
from sparsetrain.sparsity.parts.unit_budgets import check_prunes_units, choose_units, quotas_in
from sparsetrain.sparsity.parts.unit_view import norm_scales, summed_by_unit
from sparsetrain.sparsity.structure.groups import Group

_NO_SCALE = "no norm with a scale for each channel follows it"


class _Slimming(PruningScheduler):
    """Penalises the norms' scales until `at`. A subclass then prunes the channels by them."""

    sees_rows = True
    may_use_loss = False
    edits_gradients = True
    sparsity: float
    #: The scales by name, which a subclass finds in `prepare`.
    _scales: dict[str, Tensor]

    def __init__(
        self,
        sparsity: float,
        pattern: Units | Rows,
        penalty: float,
        at: Duration,
        initial_scale: float | None,
    ) -> None:
        super().__init__(Once(at))
        check_fraction("sparsity", sparsity)
        check_at_least("penalty", penalty, 0)
        self.sparsity, self.pattern, self.penalty, self._at = sparsity, pattern, penalty, at
        self.initial_scale, self.sets_initial_values = initial_scale, initial_scale is not None

    @property
    def needs_trained_weights(self) -> bool:
        return not self.updates_masks  # An untrained network's scales are all the same.

    def fit_to(self, timeline: Timeline) -> None:
        super().fit_to(timeline)
        self._last = timeline.steps(self._at, "at")

    def initial_values(self) -> Mapping[str, Tensor]:
        if self.initial_scale is None:
            return {}
        return {name: torch.full_like(t, self.initial_scale) for name, t in self._scales.items()}

    def edit_gradient(self, name: str, parameter: Tensor, mask: Mask, step: int) -> None:
        if step < self._last and name in self._scales and parameter.grad is not None:
            parameter.grad.add_(parameter.detach().sign(), alpha=self.penalty)

    def kind_of_step(self, step: int) -> Hashable:
        return None if self.is_due(step) else step <= self._last

    def description(self) -> list[object]:
        return ["Slim", *super().description()[1:], float(self.sparsity)]


class SlimGroups(_Slimming):
    """Ranks the channels of all groups together, by the mean |scale| of their norms."""

    def group_obstacle(self, group: Group) -> str | None:
        return None if norm_scales(group) else _NO_SCALE

    def prepare(self, network: Network) -> None:
        super().prepare(network)
        assert network.units is not None
        tensors, groups = named_tensors(network.model), network.units.groups.values()
        self._members = [(group, member) for group in groups for member in norm_scales(group)]
        self._scales = {member.tensor: tensors[member.tensor] for _, member in self._members}
        check_prunes_units(network, quotas_in(network, Global(), self.sparsity), self.sparsity)

    def update(self, network: Network, amount: float) -> Masks:
        sizes = {name: scale.detach().abs().float() for name, scale in self._scales.items()}
        sums = summed_by_unit(
            [(g, m, m.by_index(sizes[m.tensor]).mean(1)) for g, m in self._members]
        )
        counts = summed_by_unit([(g, m, torch.ones(m.length)) for g, m in self._members])
        for name, own in sums.items():
            _check_is_finite(own, name)
        means = {name: own / counts[name].clamp(min=1) for name, own in sums.items()}
        return choose_units(network, means, Global(), self.sparsity)


class SlimRows(_Slimming):
    """Ranks the rows of all layers together. Layers that meet in a sum lose the same ones."""

    def obstacles(self, network: Network) -> Mapping[str, str | None]:
        scales = row_links(network.model, list(network.weights), network.example).scales
        return {name: None if name in scales else _NO_SCALE for name in network.weights}

    def prepare(self, network: Network) -> None:
        super().prepare(network)
        self._links = row_links(network.model, list(network.weights), network.example)
        tensors = named_tensors(network.model)
        self._scales = {scale: tensors[scale] for scale in self._links.scales.values()}

    def update(self, network: Network, amount: float) -> Masks:
        groups = self._links.summed
        worths = [self._worth(group, network) for group in groups]
        scores = accelerators.sent_together(worths, torch.device("cpu"))
        for group, worth in zip(groups, scores, strict=True):
            _check_is_finite(worth, group[0])
        sizes = torch.cat(
            [torch.full((len(s),), len(g)) for s, g in zip(scores, groups, strict=True)]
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
        for group, channels in zip(groups, kept.split(list(map(len, scores))), strict=True):
            for name in group:
                mask = network.masks[name]
                masks[name] = self.pattern.from_units(channels.to(mask.device), mask.shape) & mask
        return masks

    def _worth(self, group: list[str], network: Network) -> Tensor:
        """Score a group's channels by their mean |scale|, or -inf where already pruned."""
        tensors = (self._scales[self._links.scales[name]] for name in group)
        scales = torch.stack([scale.detach().flatten().abs().float() for scale in tensors])
        is_live = torch.stack([network.masks[name].flatten(1).any(1) for name in group]).any(0)
        return scales.mean(0).where(is_live, -torch.inf)


def _check_is_finite(worths: Tensor, layer: str) -> None:
    if not (worths < torch.inf).all():
        raise UsageError(f"The scales after {layer} are not finite. Training has diverged.")
