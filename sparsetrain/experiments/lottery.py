"""Iterative pruning with rewinding (Frankle and Carbin 2019; Renda, Frankle and Carbin 2020)."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from sparsetrain import methods
from sparsetrain.durations import Duration
from sparsetrain.errors import UsageError, check_at_least, check_fraction
from sparsetrain.experiments.controls import (
    CONTROLS,
    LINE_NAMES,
    ControlName,
    Ticket,
    check_draws_anew,
)
from sparsetrain.experiments.stage_log import Stage
from sparsetrain.experiments.stages import StageRunner
from sparsetrain.experiments.workbench import MaskSelection, Workbench
from sparsetrain.sparsity.engine.first_masks import (
    follower_masks,
    followers_of,
    layouts_of,
    pattern_targets,
)
from sparsetrain.sparsity.inspection.ends import layer_order
from sparsetrain.sparsity.layers.names import Masks, find_slots, matching, named_tensors
from sparsetrain.sparsity.parts import rows
from sparsetrain.sparsity.parts.bounds import check_suits_pattern
from sparsetrain.sparsity.parts.budgets import ByHand, Global, Quotas, Uniform, kept_count
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.patterns import NOfM
from sparsetrain.sparsity.parts.schedulers import Prune
from sparsetrain.training.learning_rates import RateSchedule
from sparsetrain.training.scoring import Scoring
from sparsetrain.training.trainer import Trainer

NOT_ONE_SHOT = (
    "The lottery takes its score, budget and pattern from a one-shot method: magnitude, lamp, "
    "random, snip, grasp, synflow or obd, without at= or init=. For others use +exp=train."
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


class _NothingToRemoveError(Exception):
    """A round would have the masks of the one before it, and so would every later round."""


class Lottery:
    def __init__(self, bench: Workbench, method: object, settings: LotterySettings) -> None:
        self._bench, self._settings = bench, settings
        self._prune = _one_shot_scheduler(method, settings)
        assert isinstance(method, Method)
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
        selection, example = bench.selection, bench.task.example()
        layers = layer_order(model, find_slots(model), example)
        names = pattern_targets(model, method, selection.include, selection.exclude, layers)
        self._followers = followers_of(model, method, names, example)
        slots = find_slots(model)
        self._sizes = {name: slots[name].parameter.shape for name in names}
        self._layouts = layouts_of(method, {name: slots[name] for name in names})
        self._allowed = {name: self._given[name] for name in names if name in self._given}
        check_suits_pattern(self._allowed, self._prune.pattern, self._layouts)
        self._unpruned = sum(
            slot.parameter.numel()
            for n, slot in slots.items()
            if slot.is_layer_weight and n not in names
        )
        self._layer_rates = {
            name: rate
            for glob, rate in (settings.layer_rates or {}).items()
            for name in matching(glob, names, [name for name in layers if name in names] or names)
        }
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

    def run(self, runner: StageRunner) -> None:
        previous = runner.run(Stage(stage_name(0), rewind_step=self._rewind), self.first_trainer)
        for round in range(1, self._settings.rounds + 1):
            try:
                results = [
                    runner.run(
                        Stage(stage_name(round, control), round, control, parent=previous),
                        partial(self._trainer, runner, round, control),
                    )
                    for control in (None, *self._settings.controls_in(round))
                ]
            except _NothingToRemoveError as end:
                names = list(self._settings.stage_names())
                runner.skip(names[names.index(stage_name(round)) :], str(end))
                return
            previous = results[0]

    def _trainer(self, runner: StageRunner, round: int, control: ControlName | None) -> Trainer:
        rewinds = self._settings.has_tickets
        if control is None:
            last_trained = 0 if self._settings.retrain == "never" else round - 1
            trained = runner.load(stage_name(last_trained), "weights")
            before = self._masks(runner, round - 1)
            initial = (
                runner.load(stage_name(0), "rewind") if self._prune.uses_initial_weights else {}
            )
            masks = self._pruned(self._bench.model_with(trained), before, round, initial)
            if all(torch.equal(masks[name].cpu(), before[name]) for name in before):
                reason = f"At lottery.rate={self._settings.rate}, round {round} removes no weight"
                # One such round still shows what retraining alone does.
                if round > 1:
                    raise _NothingToRemoveError(f"{reason}, so the lottery ends here.")
                warnings.warn(f"{reason}, and only trains the dense network again.", stacklevel=1)
            weights = runner.load(stage_name(0), "rewind") if rewinds else trained
        else:
            unmasked = runner.load(stage_name(0), "rewind" if rewinds else "weights")
            ticket = Ticket(
                unmasked,
                self._masks(runner, round),
                self._prune.pattern,
                round,
                self._allowed,
                self._layouts,
            )
            ticket = CONTROLS[control](ticket, self._bench)
            weights, masks = dict(ticket.weights), ticket.masks
        return self._bench.trainer(
            self._bench.model_with(weights),
            methods.fixed(
                self._given | masks | follower_masks(masks, self._followers, self._layouts)
            ),
            round=round,
            start=self._rewind,
            stop=self._stop,
            rates=self._rates,
        )

    def _masks(self, runner: StageRunner, round: int) -> Masks:
        saved = runner.load(stage_name(round), "masks")
        return {
            n: saved.get(n, torch.ones(size, dtype=torch.bool)) for n, size in self._sizes.items()
        }

    def _pruned(
        self, trained: nn.Module, masks: Masks, round: int, initial: Mapping[str, Tensor]
    ) -> Masks:
        """The next round's masks, from the trained weights that are still kept."""
        bench = self._bench
        tensors = named_tensors(trained.to(bench.device))
        network = Network(
            trained,
            {name: tensors[name].detach() for name in masks},
            {name: mask.to(bench.device) for name, mask in masks.items()},
            seed=bench.seed,
            step=round,
            loss=Scoring(bench.data, bench.task, bench.recipe.settings, bench.seed),
            example=bench.task.example(),
            layouts=self._layouts,
            initial_weights={name: initial[name] for name in masks if name in initial},
        )
        view = rows.by_rows(network)
        pruned = self._prune.prune_to(view, self._quotas(view.masks))
        return {
            name: mask for part in rows.joined([pruned], network) for name, mask in part.items()
        }

    def _quotas(self, masks: Mapping[str, Tensor]) -> Quotas:
        rate, budget = self._settings.rate, self._prune.budget
        kept = {name: int(mask.count_nonzero()) for name, mask in masks.items()}
        rates = dict.fromkeys(kept, rate) if budget == Uniform() else {}
        for name, own in self._layer_rates.items():  # A stack of experts has a mask for each.
            rates |= {part: own for part in kept if name in (part, part.rpartition(".")[0])}
        quotas: Quotas = {(name,): kept_count(kept[name], own) for name, own in rates.items()}
        if rest := {name: mask.shape for name, mask in masks.items() if name not in rates}:
            active = sum(kept[name] for name in rest)
            target = kept_count(active, rate)
            if self._settings.counting == "open_lth":
                target = max(active - math.ceil(rate * (active + self._unpruned)) - 1, 0)
            quotas |= budget.quotas(rest, 1 - target / sum(size.numel() for size in rest.values()))
        return quotas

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
        masks = {name: torch.ones(size, dtype=torch.bool) for name, size in self._sizes.items()}
        masks |= self._allowed
        if self._settings.rounds:
            masks = {
                name: mask.cpu()
                for name, mask in self._pruned(model, masks, 1, named_tensors(model)).items()
            }
            for control in self._settings.controls:
                CONTROLS[control](
                    Ticket({}, masks, self._prune.pattern, 1, self._allowed, self._layouts),
                    self._bench,
                )


def _one_shot_scheduler(method: object, settings: LotterySettings) -> Prune:
    if not isinstance(method, Method) or method.sets_initial_values or not method.is_one_shot:
        raise UsageError(NOT_ONE_SHOT)
    prune, *others = method.schedulers
    if others or not isinstance(prune, Prune) or prune.uses_gradients:
        raise UsageError(NOT_ONE_SHOT)
    if isinstance(prune.pattern, NOfM):
        raise UsageError("An N:M pattern fixes the sparsity, so it has no rounds. Use +exp=train.")
    if isinstance(prune.budget, ByHand):
        raise UsageError(
            "In the lottery, lottery.layer_rates sets single layers, not method.budget."
        )
    if settings.counting == "open_lth" and (prune.budget != Global() or settings.layer_rates):
        raise UsageError("lottery.counting=open_lth needs a global budget and no layer_rates.")
    return prune
