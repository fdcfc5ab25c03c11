"""Iterative pruning with rewinding (Frankle and Carbin 2019; Renda, Frankle and Carbin 2020)."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from sparsetrain import methods
from sparsetrain.durations import Duration
from sparsetrain.errors import (
    UsageError,
    check_at_least,
    check_fraction,
    refuse_in_new_runs,
)
from sparsetrain.experiments.controls import (
    CONTROLS,
    LINE_NAMES,
    ControlName,
    Ticket,
    check_draws_anew,
)
from sparsetrain.experiments.method_fit import (
    check_is_trained,
    masks_for,
    rehearsed_masks,
    scoring_of,
)
from sparsetrain.experiments.stage_log import Stage
from sparsetrain.experiments.stages import StageRunner
from sparsetrain.experiments.workbench import MaskSelection, Workbench
from sparsetrain.records.run_folder import Result
from sparsetrain.sparsity.inspection.ends import layer_order
from sparsetrain.sparsity.layers.names import Masks, find_slots, matching
from sparsetrain.sparsity.layers.roles import is_conv_or_linear
from sparsetrain.sparsity.layers.targets import names_an_end
from sparsetrain.sparsity.parts.bounds import NothingToPruneError, check_suits_pattern
from sparsetrain.sparsity.parts.budgets import ByHand, Global
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.patterns import NOfM
from sparsetrain.sparsity.parts.round_budget import RoundBudget
from sparsetrain.sparsity.parts.targeting import check_ends_are_pruned, find_targets
from sparsetrain.sparsity.parts.unit_groups import UnitGroups
from sparsetrain.training.learning_rates import RateSchedule
from sparsetrain.training.trainer import Trainer

NOT_ONE_SHOT = (
    "The lottery takes its score, budget and pattern from a one-shot method: magnitude, lamp, "
    "random, snip, grasp, synflow, obd or wanda, without at= or init=. For others use +exp=train."
)


@dataclass(frozen=True)
class LotterySettings:
    """conf/exp/lottery.yaml explains each field."""

    rounds: int = 8
    rate: float = 0.4
    layer_rates: Mapping[str, float] | None = None
    counting: Literal["prunable", "open_lth"] = "prunable"
    retrain: Literal["rewind", "lr_rewind", "finetune", "never"] = "rewind"
    rewind: Duration = 0
    finetune_lr: float | None = None
    controls: Sequence[ControlName] = ("reinit",)
    control_rounds: Sequence[int] | None = None

    def __post_init__(self) -> None:
        check_at_least("lottery.rounds", self.rounds, 0)
        check_fraction("lottery.rate", self.rate)
        if self.rate in (0, 1):
            raise UsageError(f"lottery.rate must lie strictly between 0 and 1, not at {self.rate}.")
        for glob, rate in (self.layer_rates or {}).items():
            check_fraction(f"lottery.layer_rates.{glob}", rate)
        if self.finetune_lr is not None:
            check_at_least("lottery.finetune_lr", self.finetune_lr, 0)
            if self.retrain != "finetune":
                raise UsageError(
                    "lottery.finetune_lr does nothing without lottery.retrain=finetune."
                )
        if outside := [r for r in self.control_rounds or () if not 1 <= r <= self.rounds]:
            raise UsageError(f"lottery.control_rounds has {outside}, outside 1 to {self.rounds}.")

    @property
    def has_tickets(self) -> bool:
        return self.retrain in ("rewind", "never")

    def stage_names(self) -> Iterator[str]:
        for round in range(self.rounds + 1):
            for control in (None, *self.controls_in(round)):
                yield stage_name(round, control)

    def line_name(self, control: str | None) -> str | None:
        if control is None and self.retrain == "never":
            return "untrained"
        if control is None:
            return "ticket" if self.has_tickets else "pruned"
        return LINE_NAMES.get(control, control)

    def is_preliminary(self, stage: str) -> bool:
        return False

    def controls_in(self, round: int) -> list[ControlName]:
        chosen = round > 0 and (self.control_rounds is None or round in self.control_rounds)
        return list(dict.fromkeys(self.controls)) if chosen else []


def stage_name(round: int, control: str | None = None) -> str:
    return f"round_{round:02d}" + (f"_{control}" if control else "")


class Lottery:
    def __init__(self, bench: Workbench, method: Method, settings: LotterySettings) -> None:
        _check_method(method, settings)
        if not bench.timeline.total_steps and method.needs_trained_weights:
            check_is_trained(bench)
        self._bench, self._method, self._settings = bench, method, settings
        self._given = dict(bench.given_masks or {})
        self._total = bench.timeline.total_steps or 0
        self._rewind = bench.timeline.steps(settings.rewind, "lottery.rewind")
        if self._rewind > 0 and self._rewind >= self._total:
            raise UsageError(
                f"lottery.rewind={settings.rewind} is step {self._rewind:,}, which leaves nothing "
                f"of a run of {self._total:,} steps to retrain."
            )
        self._stop = self._rewind if settings.retrain == "never" else self._total
        self._rates = self._finetuning_rates() if settings.retrain == "finetune" else None
        model = bench.initial_model()
        selection, slots = bench.selection, find_slots(model)
        self._targets = find_targets(
            model, method, selection.include, selection.exclude, bench.task.example()
        )
        self._sizes = {name: slots[name].parameter.shape for name in self._targets.names}
        self._allowed = {name: self._given[name] for name in self._sizes if name in self._given}
        check_suits_pattern(self._allowed, method.pattern, self._targets.layouts)
        self._one_round = method.with_sparsity(settings.rate, self._round_budget(model))
        self._rehearse(model)
        if any("reinit" in settings.controls_in(round) for round in range(settings.rounds + 1)):
            check_draws_anew(bench)

    def stage_lengths(self) -> dict[str, int]:
        retrained = dict.fromkeys(self._settings.stage_names(), self._stop - self._rewind)
        return retrained | {stage_name(0): self._total}

    def first_trainer(self) -> Trainer:
        if not self._given:
            return self._bench.trainer(self._bench.initial_model(), methods.dense())
        # The selection says what later rounds prune. The given masks hold in every tensor.
        bench = replace(self._bench, selection=MaskSelection())
        return bench.trainer(bench.initial_model(), methods.fixed(self._given))

    def steps(self, runner: StageRunner) -> Iterator[None]:
        targets = self._targets
        dense = Stage(stage_name(0), rewind_step=self._rewind, targets=targets)
        previous = yield from runner.run(dense, self.first_trainer)
        measure = self._calibration_protocol if self._method.needs_calibration else None
        for round in range(1, self._settings.rounds + 1):
            results = []
            try:
                for control in (None, *self._settings.controls_in(round)):
                    name = stage_name(round, control)
                    stage = Stage(name, round, control, previous, measure=measure, targets=targets)
                    make_trainer = partial(self._trainer, runner, round, control)
                    results.append((yield from runner.run(stage, make_trainer)))
            except NothingToPruneError as end:
                names = list(self._settings.stage_names())
                runner.skip(names[names.index(stage_name(round)) :], str(end))
                return
            previous = results[0]

    def _trainer(self, runner: StageRunner, round: int, control: ControlName | None) -> Trainer:
        if control is None:
            weights, masks = self._next_ticket(runner, round)
        else:
            kind = "rewind" if self._settings.has_tickets else "weights"
            ticket = self._ticket(
                runner.load(stage_name(0), kind), self._masks(runner, round), round
            )
            ticket = CONTROLS[control](ticket, self._bench)
            weights, masks = ticket.weights, ticket.masks
        followers = self._targets.follower_masks(masks, self._given)
        return self._bench.trainer(
            self._bench.model_with(weights),
            methods.fixed(self._given | masks | followers),
            round=round,
            start=self._rewind,
            stop=self._stop,
            rates=self._rates,
        )

    def _next_ticket(self, runner: StageRunner, round: int) -> tuple[Mapping[str, Tensor], Masks]:
        """The weights that a round starts from, and its masks."""
        last_trained = 0 if self._settings.retrain == "never" else round - 1
        model = self._bench.model_with(runner.load(stage_name(last_trained), "weights"))
        rewind, before = runner.load(stage_name(0), "rewind"), self._masks(runner, round - 1)
        masks = before
        with suppress(NothingToPruneError):
            method = self._one_round.under(before)
            masks = masks_for(model, method, self._targets, self._bench, round, rewind)
        if all(torch.equal(masks[name], before[name]) for name in before):
            if round > 1:  # Nor would any later round.
                raise NothingToPruneError(
                    f"{self._removes_nothing(round)}, so the lottery ends here."
                )
            refuse_in_new_runs(f"{self._removes_nothing(round)}. Raise the rate.")
        return rewind if self._settings.has_tickets else model.state_dict(), masks

    def _masks(self, runner: StageRunner, round: int) -> Masks:
        return self._completed(runner.load(stage_name(round), "masks"))

    def _completed(self, masks: Masks) -> Masks:
        """A mask for each tensor that the rounds prune. One that has none yet is dense."""
        return {
            n: masks.get(n, torch.ones(size, dtype=torch.bool)) for n, size in self._sizes.items()
        }

    def _ticket(self, weights: Mapping[str, Tensor], masks: Masks, round: int) -> Ticket:
        pattern, targets = self._method.pattern, self._targets
        return Ticket(weights, masks, pattern, round, self._allowed, targets.layouts, targets.units)

    def _round_budget(self, model: nn.Module) -> RoundBudget:
        names, slots, by_glob = (
            self._targets.names,
            find_slots(model),
            self._settings.layer_rates or {},
        )
        example, all_matrices = self._bench.task.example(), self._bench.selection.all_matrices
        layers = layer_order(model, slots, example, names_an_end(list(by_glob)), all_matrices)
        check_ends_are_pruned("lottery.layer_rates", by_glob, names, layers)
        ordered = [name for name in layers if name in names] or names
        rates = {
            name: rate for glob, rate in by_glob.items() for name in matching(glob, names, ordered)
        }
        if self._targets.units is not None:
            _check_units(self._targets.units, self._settings, ordered)
        unpruned = [slots[name] for name in layers if name not in names]
        dense = sum(slot.parameter.numel() for slot in unpruned if is_conv_or_linear(slot))
        (budget,) = self._method.budgets
        return RoundBudget(budget, rates, dense if self._settings.counting == "open_lth" else None)

    def _calibration_protocol(self, trainer: Trainer) -> Result:
        return {"calibration": scoring_of(self._bench).protocol()}

    def _removes_nothing(self, round: int) -> str:
        return f"At lottery.rate={self._settings.rate}, round {round} removes no weight"

    def _finetuning_rates(self) -> RateSchedule:
        recipe, rate = self._bench.recipe, self._settings.finetune_lr
        if rate is not None and recipe.optimizer.lr is None:
            raise UsageError("lottery.finetune_lr needs the optimizer's learning rate in optim.lr.")
        if rate is not None:
            factor = rate / recipe.optimizer.lr if recipe.optimizer.lr else 0.0
        else:
            schedule = recipe.rates(self._bench.timeline)
            factor = schedule(max(self._total - 1, 0))
            if schedule(self._total) < 1e-12:
                raise UsageError(
                    "Fine-tuning keeps the schedule's last learning rate, and this schedule ends "
                    "at 0. Set lottery.finetune_lr."
                )
        return lambda timeline: lambda step: factor

    def _rehearse(self, model: nn.Module) -> None:
        """Prune and try the controls on the untrained model, so that no round fails late."""
        if not self._settings.rounds:
            return
        masks = self._completed(self._allowed)
        try:
            masks = rehearsed_masks(model, self._one_round.under(masks), self._targets, self._bench)
        except NothingToPruneError:
            refuse_in_new_runs(f"{self._removes_nothing(1)}. Raise the rate.")
        for control in self._settings.controls:
            CONTROLS[control](self._ticket({}, masks, 1), self._bench)


def _check_units(units: UnitGroups, settings: LotterySettings, weights: list[str]) -> None:
    if settings.counting == "open_lth":
        raise UsageError("lottery.counting=open_lth counts weights, and not channels or heads.")
    writers = {member.tensor for _, member in units.members("writer")}
    for glob in settings.layer_rates or {}:
        if writers.isdisjoint(matching(glob, weights, weights)):
            raise UsageError(f"lottery.layer_rates names {glob!r}, which writes no pruned units.")
    for name, group in units.groups.items():
        if group.kept is not None:  # A round's FLOPs are counted from its masks alone.
            raise UsageError(
                f"The lottery prunes only units that shrink can remove, and not those of {name}: "
                f"{group.kept}. Exclude it, or use method.pattern=rows."
            )


def _check_method(method: Method, settings: LotterySettings) -> None:
    if not method.takes_any_sparsity or not method.budgets:
        raise UsageError(NOT_ONE_SHOT)
    if method.refits_weights and settings.has_tickets:
        raise UsageError(
            f"SparseGPT cannot serve lottery.retrain={settings.retrain}, because rewinding would "
            "discard its weight updates. Use method=wanda, or lottery.retrain=lr_rewind."
        )
    if method.refits_weights and isinstance(method.pattern, NOfM):
        raise UsageError("SparseGPT reaches N:M in one pass, so it has no rounds. Use +exp=train.")
    (budget,) = method.budgets
    if isinstance(budget, ByHand):
        raise UsageError(
            "In the lottery, lottery.layer_rates sets single layers, not method.budget."
        )
    if settings.counting == "open_lth" and (budget != Global() or settings.layer_rates):
        raise UsageError("lottery.counting=open_lth needs a global budget and no layer_rates.")
