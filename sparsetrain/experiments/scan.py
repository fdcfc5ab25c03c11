"""Pruning one network in many ways and scoring each, with no training in between."""

import gc
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from glob import escape
from pathlib import Path
from typing import Any

from torch import nn

from sparsetrain import methods
from sparsetrain.base import files
from sparsetrain.base.seeds import derive_seed
from sparsetrain.errors import UsageError, check_fraction, refuse_in_new_runs
from sparsetrain.experiments.full_size import against_full_size
from sparsetrain.experiments.method_fit import (
    check_score_sees_change,
    rehearsed_masks,
    starts_trained,
)
from sparsetrain.experiments.stage_log import Stage
from sparsetrain.experiments.stages import StageRunner
from sparsetrain.experiments.workbench import MaskSelection, Workbench
from sparsetrain.models.large_models import is_large
from sparsetrain.records.run_folder import Result
from sparsetrain.sparsity.parts.bounds import NothingToPruneError
from sparsetrain.sparsity.parts.budgets import ByHand
from sparsetrain.sparsity.parts.fitted_budgets import Owl
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.patterns import NOfM
from sparsetrain.sparsity.parts.targeting import find_targets
from sparsetrain.sparsity.sparsifier import Sparsifier, sparsify
from sparsetrain.training.trainer import Trainer

_STAGE = "dense"
NOT_ONE_SHOT = (
    "A scan needs a method that prunes in one shot: magnitude, lamp, random, snip, grasp, synflow, "
    "obd, wanda, ria, sparsegpt, flap or shortgpt, without at=, init= or an N:M pattern, which has "
    "only one sparsity."
)


@dataclass(frozen=True)
class ScanSettings:
    """conf/exp/curve.yaml explains each field."""

    sparsities: Sequence[float] = (0.3, 0.5, 0.7, 0.9)
    by_layer: bool = False

    has_tickets = False

    def __post_init__(self) -> None:
        if not self.sparsities:
            raise UsageError("scan.sparsities needs at least one sparsity.")
        for sparsity in self.sparsities:
            check_fraction("Each of scan.sparsities", sparsity)

    def stage_names(self) -> Iterator[str]:
        yield _STAGE

    def line_name(self, control: str | None) -> str | None:
        return None

    def is_preliminary(self, stage: str) -> bool:
        return False


class Scan:
    """An experiment with one stage, the dense network, whose result holds the pruned points."""

    def __init__(self, bench: Workbench, method: Method, settings: ScanSettings) -> None:
        if not method.takes_any_sparsity or isinstance(method.pattern, NOfM):
            raise UsageError(NOT_ONE_SHOT)
        if bench.given_masks:
            are_of_run = bench.origin and bench.origin["masked"]
            remedy = "start.take=weights" if are_of_run else "start.zeros=fill"
            raise UsageError(f"A scan starts from a dense network. Set {remedy}.")
        if not bench.timeline.total_steps and not starts_trained(bench):
            refuse_in_new_runs(
                "A scan needs a trained network. Give start.run, model.weights or a pretrained "
                "model, or train one first with train.epochs."
            )
        if method.needs_calibration and bench.data.train is None:
            raise UsageError("This method calibrates on training examples, and the data has none.")
        if settings.by_layer and any(isinstance(b, ByHand | Owl) for b in method.budgets):
            refuse_in_new_runs(
                "scan.by_layer prunes one layer at a time, so this method.budget has nothing to "
                "share out. Use method.budget=uniform."
            )
        check_score_sees_change(method)
        self._bench, self._method, self._settings = bench, method, settings
        selection, example = bench.selection, bench.task.example()
        targets = find_targets(
            bench.inspected_model(), method, selection.include, selection.exclude, example
        )
        self._names, self._is_by_units = targets.names, targets.units is not None
        if targets.blocks:
            self._names = [names[0] for names in targets.blocks.values()]
        if targets.units is not None:  # Each group goes by the first weight that writes it.
            firsts = (group.with_role("writer")[0] for group in targets.units.groups.values())
            self._names = list(dict.fromkeys(member.tensor for member in firsts))
        if bench.timeline.total_steps and not settings.by_layer:
            hardest = method.with_sparsity(max(settings.sparsities))
            rehearsed_masks(bench.drawn_model(), hardest, targets, bench)

    def stage_lengths(self) -> dict[str, int]:
        return {_STAGE: self._bench.timeline.total_steps or 0}

    def first_trainer(self) -> Trainer:
        return self._bench.trainer(self._bench.initial_model(), methods.dense())

    def steps(self, runner: StageRunner) -> Iterator[None]:
        yield from runner.run(
            Stage(_STAGE, measure=lambda trainer: self._points(runner, trainer)), self.first_trainer
        )

    def _points(self, runner: StageRunner, trainer: Trainer) -> Result:
        """The network is pruned for each point, and then given its weights back from a file."""
        model, points = trainer.scored_model(), []
        with tempfile.TemporaryDirectory() as folder:
            files.save_tensors(dense := Path(folder, "dense"), model.state_dict(), {})
            for layer in self._names if self._settings.by_layer else [None]:
                for sparsity in sorted(set(self._settings.sparsities)):
                    try:
                        points.append(self._point(trainer, model, layer, sparsity))
                    finally:
                        state = model.state_dict()
                        for name, tensor in files.each_tensor(dense):
                            state.pop(name).copy_(tensor)
                        for bias in state.values():  # The method has added these.
                            bias.zero_()
                    if is_large(model):
                        gc.collect()  # The point's masks are held in cycles.
                    runner.after_point(f"{layer or 'All layers'} at {sparsity:.1%}", points[-1])
        protocol = (
            {"calibration": trainer.scoring.protocol()} if self._method.needs_calibration else {}
        )
        return {"scan": points, **protocol}

    def _pruned(
        self, trainer: Trainer, model: nn.Module, layer: str | None, method: Method
    ) -> Sparsifier:
        chosen = MaskSelection([*map(escape, self._names if layer is None else [layer])])
        if self._is_by_units and layer is None:
            chosen = self._bench.selection
        with self._bench.seeded("scan"):
            return sparsify(
                model,
                None,
                method,
                include=chosen.include,
                exclude=chosen.exclude,
                seed=derive_seed(self._bench.seed, "round", 0),
                **trainer.scoring.options_for(method, is_quiet=True),
            )

    def _point(
        self, trainer: Trainer, model: nn.Module, layer: str | None, sparsity: float
    ) -> Result:
        try:
            sparsifier = self._pruned(trainer, model, layer, self._method.with_sparsity(sparsity))
        except NothingToPruneError:  # A small share of a few heads rounds to none.
            sparsifier = self._pruned(trainer, model, layer, self._method.with_sparsity(0))
        report = sparsifier.report()
        sparsifier.remove()
        trainer.settle_batch_norm(model)
        point: dict[str, Any] = {"layer": layer, "target": sparsity, "sparsity": report.sparsity}
        point["inference_flops"] = round(report.flops or 0)
        for name, split in (("test", trainer.data.test), ("validation", trainer.data.validation)):
            if split is not None:
                scores = trainer.evaluate_on(model, split, may_diverge=True).scores
                point |= {f"{name}_{key}": value for key, value in scores.items()}
        return against_full_size(point, trainer.model, report)
