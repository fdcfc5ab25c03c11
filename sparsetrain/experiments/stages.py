"""A stage is one idempotent call over the trainer: it returns, resumes or trains."""

import gc
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsetrain import ranks
from sparsetrain.durations import Duration
from sparsetrain.errors import UsageError
from sparsetrain.experiments.early_stop import EarlyStop
from sparsetrain.experiments.metrics_log import Row
from sparsetrain.experiments.recorder import Recorder
from sparsetrain.experiments.run_folder import Result
from sparsetrain.sparsity.inspection.report import Report
from sparsetrain.sparsity.masking.plain import bake
from sparsetrain.training.checkpoints import Checkpoints, CheckpointSettings
from sparsetrain.training.interruptions import Interrupted, Interruptions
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


class StageRunner:
    def __init__(self, recorder: Recorder, checkpoint: CheckpointSettings) -> None:
        self._recorder, self._folder = recorder, recorder.folder
        self._checkpoint = checkpoint
        self._interruptions = Interruptions()

    def run(self, stage: Stage, make_trainer: Callable[[], Trainer]) -> Result:
        """`make_trainer` is called only if the stage is not finished."""
        result = ranks.on_main(lambda: self._folder.result(stage.name))
        if result is None:
            result = self._train(stage, make_trainer())
            gc.collect()  # Hooks tie a model to its optimizer in cycles, which hold its memory.
        return result

    def load(self, stage: str, kind: str) -> dict[str, Tensor]:
        """A finished stage's `weights`, `masks` or `rewind` tensors."""
        return ranks.on_main(lambda: self._folder.load_tensors(stage, kind))

    def _train(self, stage: Stage, trainer: Trainer) -> Result:
        settings = trainer.settings
        evaluates = _every(settings.eval_every, "train.eval_every", trainer)
        logs = _every(settings.log_every, "train.log_every", trainer)
        validates = _every(settings.validate_every, "train.validate_every", trainer)
        saves = _every(self._checkpoint.every, "checkpoint.every", trainer)
        checkpoints = Checkpoints(self._folder.stage(stage.name))
        if (state := ranks.on_main(checkpoints.load)) is not None:
            trainer.load_state_dict(state)
        del state
        position = (stage.name, trainer.start, trainer.step, trainer.end)
        ranks.on_main(lambda: self._recorder.begin_stage(*position))
        self._early_stop = EarlyStop(
            row
            for row in ranks.on_main(lambda: self._recorder.rows_of(stage.name))
            if validates(row["step"])
        )
        with self._interruptions.deferred():
            saved_at = time.monotonic()
            self._keep_rewind_point(stage, trainer)
            for step in trainer.steps():
                self._recorder.advance(step)
                self._keep_rewind_point(stage, trainer)
                if step == trainer.end:
                    continue
                if evaluates(step) or logs(step) or validates(step):
                    self._log(stage, trainer, evaluates(step), validates(step))
                overdue = time.monotonic() - saved_at >= self._checkpoint.seconds
                signal, overdue = self._interruptions.agree(overdue)
                if signal or overdue or saves(step):
                    self._save(checkpoints, trainer)
                    saved_at = time.monotonic()
                if signal:
                    raise Interrupted(signal)
            result = self._finish(stage, trainer)
            ranks.on_main(checkpoints.clear)
            if signal := self._interruptions.agree()[0]:
                raise Interrupted(signal)
        return result

    def _keep_rewind_point(self, stage: Stage, trainer: Trainer) -> None:
        if trainer.step == stage.rewind_step:
            weights = bake(trainer.model).state_dict()
            ranks.on_main(lambda: self._folder.save_tensors(stage.name, "rewind", weights))

    def _save(self, checkpoints: Checkpoints, trainer: Trainer) -> None:
        state = trainer.state_dict()
        ranks.on_main(self._recorder.flush)
        ranks.on_main(lambda: checkpoints.save(trainer.step, state))

    def _log(self, stage: Stage, trainer: Trainer, evaluate: bool, validate: bool) -> Row:
        trainer.check_loss()
        scores = trainer.evaluate() if evaluate else {}
        if validate and not evaluate:  # The test split matters only where training might stop.
            scores = trainer.evaluate(["validation"])
            if self._early_stop.would_move_to(scores):
                scores = trainer.evaluate(["test"]) | scores
        report = trainer.report()
        earlier = stage.parent or {"total_steps": 0, "total_training_flops": 0}
        row = {
            "stage": stage.name,
            "round": stage.round,
            "control": stage.control,
            "step": trainer.step,
            "epoch": trainer.step / (trainer.timeline.steps_per_epoch or 1),
            "total_step": earlier["total_steps"] + trainer.step - trainer.start,
            "final": trainer.step == trainer.end,
            "lr": trainer.rate,
            **trainer.window.take(),
            **scores,
            **_sparsities(report),
            "inference_flops": round(report.flops or 0),
            "training_flops": trainer.flops.total(),
            "total_training_flops": earlier["total_training_flops"] + trainer.flops.total(),
            "layer_sparsity": {layer.name: layer.sparsity for layer in report.layers},
        }
        if validate:
            self._early_stop.see(row)
        ranks.on_main(lambda: self._recorder.log(row))
        return row

    def _finish(self, stage: Stage, trainer: Trainer) -> Result:
        row = self._log(stage, trainer, True, trainer.settings.validate_every is not None)
        weights = trainer.result().state_dict()
        return ranks.on_main(lambda: self._write_result(stage, trainer, row, weights))

    def _write_result(
        self, stage: Stage, trainer: Trainer, row: Row, weights: dict[str, Any]
    ) -> Result:
        report = trainer.sparsifier.report()
        if report.empty_layers:
            emptied = ", ".join(report.empty_layers)
            warnings.warn(f"{stage.name} has no weights left in {emptied}.", stacklevel=2)
        result = {
            "name": stage.name,
            "round": stage.round,
            "control": stage.control,
            **_sparsities(report),
            "effective_sparsity": report.effective_sparsity,
            **{
                k: v
                for k, v in row.items()
                if k.startswith(("test_", "validation_")) or "flops" in k
            },
            **self._early_stop.result(),
            "dense_inference_flops": round(report.dense_flops or 0),
            "steps": trainer.step - trainer.start,
            "total_steps": row["total_step"],
            "parameters": report.parameters,
            "empty_layers": report.empty_layers,
            "layers": {
                each.name: {"kept": each.kept, "total": each.total, "kernel": each.kernel}
                for each in report.layers
            },
        }
        dense = {each.name: torch.ones(each.shape, dtype=torch.bool) for each in report.layers}
        self._recorder.flush()
        self._folder.finish_stage(result, weights, dense | trainer.sparsifier.masks)
        return result


def _sparsities(report: Report) -> dict[str, float]:
    keys = ("sparsity", "masked_sparsity", "parameter_sparsity")
    return {key: getattr(report, key) for key in keys}


def _every(interval: Duration | None, name: str, trainer: Trainer) -> Callable[[int], bool]:
    if interval is None:
        return lambda step: False
    steps = trainer.timeline.steps(interval, name)
    if steps < 1 and interval in (0, "0", "0it", "0ep", "0%"):
        raise UsageError(f"{name} must be at least one step.")
    return lambda step: step % max(steps, 1) == 0
