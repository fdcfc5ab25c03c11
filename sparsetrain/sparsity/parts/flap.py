"""FLAP: pruning the units whose outputs vary least, and making up for them in their readers."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from sparsetrain.base import ranks
from sparsetrain.base.accelerators import widest_float
from sparsetrain.base.added_biases import add_biases
from sparsetrain.base.precision import without_autocast
from sparsetrain.errors import UsageError, check_fraction
from sparsetrain.sparsity.calibration import layer_inputs
from sparsetrain.sparsity.calibration.passes import Passes
from sparsetrain.sparsity.calibration.refitting import compensated
from sparsetrain.sparsity.calibration.statistics import InputStatistics
from sparsetrain.sparsity.layers.names import Masks, Slot, aliases_of, find_slots
from sparsetrain.sparsity.parts.budgets import as_budget
from sparsetrain.sparsity.parts.calibrating import (
    passes_over,
    statistics_by_block,
    warn_of_few_rows,
)
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.patterns import Pattern, Units, as_pattern
from sparsetrain.sparsity.parts.schedulers import PruningScheduler
from sparsetrain.sparsity.parts.schedules import Once
from sparsetrain.sparsity.parts.unit_budgets import check_prunes_units, choose_units, quotas_in
from sparsetrain.sparsity.parts.unit_groups import UnitGroups
from sparsetrain.sparsity.parts.unit_view import summed_by_unit
from sparsetrain.sparsity.structure.groups import Group, Member

_Readers = dict[str, list[tuple[Group, Member]]]
"""The weights that read the units, each with its members."""
_EVENLY = as_budget("uniform")


class Flap(PruningScheduler):
    """Scores the dense model in one pass, and then refits it block by block in a second."""

    may_use_loss = False
    refits_weights = sees_rows = True
    sparsity: float

    def __init__(self, sparsity: float, pattern: str | Pattern, refit: bool) -> None:
        super().__init__(Once())
        check_fraction("sparsity", sparsity)
        self.sparsity, self.pattern, self.refit = sparsity, as_pattern(pattern), refit
        if not isinstance(self.pattern, Units):
            raise UsageError(
                'FLAP prunes whole units, so its pattern is "channel", "head", "channel+head" or '
                'one such as "channel8". For single weights, use wanda or sparsegpt.'
            )

    @property
    def needs_calibration(self) -> bool:
        return True

    def description(self) -> list[object]:
        return [*super().description(), float(self.sparsity), "refit" if self.refit else "means"]

    def group_obstacle(self, group: Group) -> str | None:
        if group.kept is not None:  # Pruning one would change the others, behind the refit's back.
            return str(group.kept)
        return None if group.with_role("reader") else "no layer reads them"

    def add_tensors(self, context: Network, units: UnitGroups) -> tuple[UnitGroups, list[str]]:
        slots, readers = find_slots(context.model), _readers(units)
        for name, members in readers.items():
            if (why := _obstacle(slots[name])) is not None:
                raise UsageError(
                    f"FLAP cannot make up for the inputs that {name} would lose, since {why}. "
                    f"Exclude {members[0][0].name.partition('#')[0]}, which writes them."
                )
        # A convolution without a bias has a norm after it, and the refit can do without one.
        wanted = {
            _bias_of(name)
            for name in readers
            if not self.refit or isinstance(slots[name].module, nn.Linear)
        } - aliases_of(slots).keys()
        if wanted and self.sparsity:
            # The optimizer and DDP were set up without them, so they must get no gradient.
            added, take_away = add_biases(context.model, wanted, trainable=False)
            if context.calibration is not None:
                context.calibration.undo.after_error(take_away)
            units, slots = _with_biases(units, added), find_slots(context.model)
        return units, [_bias_of(name) for name in readers if _bias_of(name) in slots]

    def prepare(self, network: Network) -> None:
        super().prepare(network)
        check_prunes_units(network, quotas_in(network, _EVENLY, self.sparsity), self.sparsity)

    def updates(self, network: Network, amount: float) -> Iterator[Masks]:
        assert network.units is not None
        assert network.as_stored is not None
        readers, slots = _readers(network.units), find_slots(network.model)
        stored = network.as_stored.only(list(readers))
        with passes_over(stored, None, "FLAP") as passes:
            assert network.calibration is not None
            if network.calibration.is_rehearsal:
                return
            is_quiet = network.calibration.is_quiet
            # The passes have their blocks by now. They need the biases only to write them.
            biases = {b: slots[b] for name in readers if (b := _bias_of(name)) in slots}
            passes.slots = {**passes.slots, **biases}
            scores, means = _scores_and_means(passes, readers, stored.masks, is_quiet)
            kept = choose_units(network, scores, _EVENLY, self.sparsity)
            kept = {name: flags & network.masks[name] for name, flags in kept.items()}

            def make_up(name: str, statistics: InputStatistics) -> None:
                self._make_up(name, passes, stored.masks[name], readers[name], kept, statistics)

            if not self.refit and len(biases) == len(readers):
                for name, statistics in means.items():
                    make_up(name, statistics)
            else:
                widest = widest_float(passes.device_of(next(iter(readers))))
                sizes = {}
                for _, gathered in statistics_by_block(passes, widest, warns=False):
                    for name in list(gathered):
                        inputs = round(gathered[name].mean.shape[1] * (1 - self.sparsity))
                        sizes[name] = min(gathered[name].counts), inputs
                        make_up(name, gathered.pop(name))
                if not is_quiet:
                    warn_of_few_rows(sizes)
        yield kept

    def _make_up(
        self,
        name: str,
        passes: Passes,
        present: Tensor,
        members: list[tuple[Group, Member]],
        kept: Mapping[str, Tensor],
        statistics: InputStatistics,
    ) -> None:
        """Write a reader's new weight and bias. Its rows stay, since later layers may read them."""
        slot, stored, bias = passes.slots[name], passes.weight(name), _bias_of(name)
        mask = present = present.to(stored.device)
        for group, member in members:
            mask = mask & member.spread(member.kept_indices(~kept[group.name])).to(mask.device)
        if mask.equal(present):
            return
        weights = layer_inputs.as_matrices(stored * present, slot).to(statistics.mean)
        masks, products = layer_inputs.as_matrices(mask, slot), statistics.mean_products
        with without_autocast(weights.device):
            solved = [
                compensated(
                    weight,
                    masks[group],
                    statistics.mean[group],
                    None if products is None else products[group],
                    has_bias=bias in passes.slots,
                    refit=self.refit,
                )
                for group, weight in enumerate(weights)
            ]
        matrices, shifts = (torch.stack(each) for each in zip(*solved, strict=True))
        new = {name: layer_inputs.as_stored(matrices.to(stored.dtype), slot).contiguous()}
        if bias in passes.slots:
            old = passes.weight(bias)
            new[bias] = (old + shifts.flatten()).to(old.dtype)
        for key, values in new.items():
            (agreed,) = ranks.tensors_from_main([values])
            if not agreed.isfinite().all():
                raise UsageError(f"FLAP's new values for {key} overflow {agreed.dtype}.")
            passes.overwrite(key, agreed)


def _scores_and_means(
    passes: Passes, readers: _Readers, masks: Mapping[str, Tensor], is_quiet: bool
) -> tuple[dict[str, Tensor], dict[str, InputStatistics]]:
    """Score each unit by the sum, over the columns that read it, of variance × squared length."""
    rows, means = [], {}
    for block, gathered in statistics_by_block(passes, None, warns=not is_quiet):
        for name in block.weights:
            if name not in gathered:
                raise UsageError(
                    f"FLAP cannot see the inputs of {name}, since the model uses it in a function "
                    "that hides them. Exclude the layer that writes them."
                )
            slot, weight, own = passes.slots[name], passes.weight(name), gathered[name]
            if not weight.isfinite().all():
                raise UsageError(f"{name} has weights that are not finite (NaN or inf).")
            matrices = layer_inputs.as_matrices(weight * masks[name].to(weight.device), slot)
            variances = (own.mean_squares - own.mean.square()).clamp(min=0)
            entries = layer_inputs.as_stored(
                matrices.to(variances).square_().mul_(variances[:, None]), slot
            )
            rows += [(g, member, member.by_index(entries).sum(1)) for g, member in readers[name]]
            means[name] = own
    return summed_by_unit(rows), means


def _readers(units: UnitGroups) -> _Readers:
    readers: _Readers = {}
    for group, member in units.members("reader"):
        readers.setdefault(member.tensor, []).append((group, member))
    return readers


def _bias_of(weight: str) -> str:
    return f"{weight.removesuffix('weight')}bias"


def _obstacle(slot: Slot) -> str | None:
    if len({module for module, _ in slot.owners}) > 1:
        return "several layers share it"
    if slot.owners[0][1] != "weight":
        return "its layer is more than one product with its input"
    if isinstance(slot.module, nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d):
        return "it is a transposed convolution"
    return layer_inputs.obstacle(slot)


def _with_biases(units: UnitGroups, biases: list[str]) -> UnitGroups:
    """Make the added biases members of the groups that their layers write, so that they count."""

    def widened(group: Group) -> Group:
        added = (
            replace(member, tensor=bias, shape=member.shape[:1], role="other")
            for member in group.with_role("writer")
            if (bias := _bias_of(member.tensor)) in biases
        )
        return replace(group, members=(*group.members, *added))

    groups = {name: widened(group) for name, group in units.graph.groups.items()}
    chosen = {name: groups[name] for name in units.groups}
    return replace(units, graph=replace(units.graph, groups=groups), groups=chosen)
