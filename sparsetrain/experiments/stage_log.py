"""What is recorded of a stage: its rows while it trains, and its result."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from sparsetrain.base import ranks
from sparsetrain.base.added_biases import bias_note
from sparsetrain.errors import UsageError, warn
from sparsetrain.experiments.early_stop import EarlyStop
from sparsetrain.experiments.full_size import against_full_size
from sparsetrain.experiments.intervals import Intervals
from sparsetrain.experiments.stopwatch import Stopwatch
from sparsetrain.records.history import INHERITED_FLOPS
from sparsetrain.records.metrics_log import Row
from sparsetrain.records.recorder import Recorder
from sparsetrain.records.run_folder import Result
from sparsetrain.sparsity.engine.shrunk_sizes import with_shrunk_sizes
from sparsetrain.sparsity.inspection.layer_report import LayerReport, Report
from sparsetrain.sparsity.parts.targeting import Targets
from sparsetrain.training.trainer import Trainer


@dataclass(frozen=True)
class Stage:
    name: str
    round: int = 0
    control: str | None = None
    parent: Result | None = None
    """The stage that this one's masks came from."""
    rewind_step: int | None = None
    """A step at which to save the weights, for later stages to start from."""
    measure: Callable[[Trainer], Result] | None = None
    """Adds to the result. Every rank calls it once the stage has trained."""
    targets: Targets | None = None
    """What its masks prune, if its method is only given those masks."""


class StageLog:
    """Evaluates a stage and logs its rows. Every rank must make the same calls to it."""

    def __init__(
        self,
        stage: Stage,
        trainer: Trainer,
        recorder: Recorder,
        intervals: Intervals,
        stopwatch: Stopwatch,
    ) -> None:
        self._stage, self._trainer = stage, trainer
        self._recorder, self._intervals, self._stopwatch = recorder, intervals, stopwatch
        self._stops_early = trainer.settings.validate_every is not None
        resumes = self._stops_early and trainer.step > trainer.start
        earlier = ranks.on_main(lambda: recorder.rows_of(stage.name)) if resumes else []
        self._early_stop = EarlyStop(
            trainer.task.measures, (row for row in earlier if intervals.validates(row["step"]))
        )

    def after_step(self) -> None:
        trainer, step = self._trainer, self._trainer.step
        evaluates, validates = self._intervals.evaluates(step), self._intervals.validates(step)
        if not (evaluates or validates or self._intervals.logs(step) or trainer.callbacks.pending):
            return
        trainer.check_loss()
        with self._stopwatch.paused():
            scores = trainer.evaluate() if evaluates else {}
            if (
                validates and not evaluates
            ):  # The test split matters only where training might stop.
                scores = trainer.evaluate(["validation"])
                if self._early_stop.would_move_to(scores):
                    scores = trainer.evaluate(["test"]) | scores
        self._log(scores, validates)

    def finish(self) -> Result:
        trainer = self._trainer
        trainer.check_loss()
        with self._stopwatch.paused():
            scores = trainer.evaluate()
        row = self._log(scores, self._stops_early)
        measured = {
            **trainer.details,
            **(self._stage.measure(trainer) if self._stage.measure else {}),
            **({"callbacks": trainer.callbacks.latest} if trainer.callbacks else {}),
            **({"calibration": trainer.scoring.protocol()} if trainer.is_calibrated else {}),
            **self._stopwatch.result(),
        }
        weights = trainer.scored_model().state_dict()
        return ranks.on_main(lambda: self._write_result(row, measured, weights))

    def _log(self, scores: dict[str, float], may_stop_here: bool) -> Row:
        stage, trainer, report = self._stage, self._trainer, self._by_units(self._trainer.report())
        earlier = stage.parent or self._recorder.history.totals()
        row = {
            "stage": stage.name,
            "round": stage.round,
            "control": stage.control,
            "step": trainer.step,
            "epoch": trainer.step / (trainer.timeline.steps_per_epoch or 1),
            "total_step": earlier["total_steps"] + trainer.step - trainer.start,
            "final": trainer.step == trainer.end,
            "lr": trainer.rate,
            **self._stopwatch.row(trainer.window.count),
            **trainer.window.take(),
            **scores,
            **_sparsities(report),
            "inference_flops": round(report.flops or 0),
            "training_flops": trainer.flops.total(),
            "total_training_flops": earlier["total_training_flops"] + trainer.flops.total(),
            "layer_sparsity": {layer.name: layer.sparsity for layer in report.layers},
        }
        row = against_full_size(row, trainer.model, report)
        if taken := row.keys() & trainer.callbacks.pending:
            raise UsageError(
                f"A callback returns {min(taken)!r}, which every row has already. Rename it."
            )
        row |= trainer.callbacks.take()
        if may_stop_here:
            self._early_stop.see(row)
        ranks.on_main(lambda: self._recorder.log(row))
        return row

    def _write_result(self, row: Row, measured: Result, weights: dict[str, Any]) -> Result:
        stage, trainer = self._stage, self._trainer
        report = self._by_units(trainer.sparsifier.report())
        if report.empty_layers:
            emptied = ", ".join(report.empty_layers)
            warn(f"{stage.name} has no weights left in {emptied}.")
        result = {
            "name": stage.name,
            "round": stage.round,
            "control": stage.control,
            "measures": [measure.key for measure in trainer.task.measures],
            **_sparsities(report),
            "effective_sparsity": report.effective_sparsity,
            "ever_active": trainer.ever_active.share(report),
            **{
                k: v
                for k, v in row.items()
                if k.startswith(("test_", "validation_")) or "flops" in k
            },
            **self._early_stop.result(),
            "dense_inference_flops": round(report.dense_flops or 0),
            "effective_inference_flops": report.effective_flops and round(report.effective_flops),
            INHERITED_FLOPS: self._recorder.history.flops,
            "steps": trainer.step - trainer.start,
            "total_steps": row["total_step"],
            "parameters": report.parameters,
            **_groups(self._with_groups(report)),
            "empty_layers": report.empty_layers,
            **measured,
            "layers": {layer.name: _layer_entry(layer) for layer in report.layers},
        }
        result = against_full_size(result, trainer.model, report)
        dense = {layer.name: torch.tensor(True).expand(layer.shape) for layer in report.layers}
        self._recorder.flush()
        notes = bias_note(trainer.model)
        self._recorder.folder.finish_stage(result, weights, dense | trainer.masks, **notes)
        return result

    def _by_units(self, report: Report) -> Report:
        """Count biases and norms as following their units, as a method that prunes those does."""
        if (targets := self._stage.targets) is None or (units := targets.units) is None:
            return report
        layers = [
            replace(row, masked=row.masked and row.name not in units.followers)
            for row in report.layers
        ]
        return replace(report, layers=tuple(layers))

    def _with_groups(self, report: Report) -> Report:
        if (targets := self._stage.targets) is None or (units := targets.units) is None:
            return report
        masks = {name: torch.tensor(True).expand(shape) for name, shape in units.weights.items()}
        masks |= {name: mask.cpu() for name, mask in self._trainer.masks.items()}
        model = self._trainer.model
        return with_shrunk_sizes(report, model, targets, masks, lambda: {n: n for n in masks})


def _sparsities(report: Report) -> dict[str, float]:
    keys = ("sparsity", "masked_sparsity", "parameter_sparsity")
    return {key: getattr(report, key) for key in keys}


def _groups(report: Report) -> dict[str, Any]:
    if not report.groups:
        return {}
    return {
        "unit_sparsity": report.unit_sparsity,
        "shrunk_sparsity": report.shrunk_sparsity,
        "shrunk_parameters": report.shrunk_parameters,
        "groups": [asdict(group) for group in report.groups],
    }


def _layer_entry(layer: LayerReport) -> dict[str, Any]:
    entry: dict[str, Any] = {"kept": layer.kept, "total": layer.total, "kernel": layer.kernel}
    entry |= {"backend": layer.backend, "reason": layer.reason}
    if layer.dead_units is None:
        return entry
    return entry | {
        "units": layer.shape[0],
        "dead_units": layer.dead_units,
        "connected_inputs": layer.connected_inputs,
    }
