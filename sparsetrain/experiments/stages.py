"""A stage is one idempotent call over the trainer: it returns, resumes or trains.

Stages and experiments are generators that pause after each step, so runs can take turns.
"""

import gc
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import chain
from typing import Protocol

from torch import Tensor, nn

from sparsetrain.base import ranks
from sparsetrain.base.added_biases import bias_note
from sparsetrain.errors import Interrupted, UsageError
from sparsetrain.experiments.intervals import Intervals
from sparsetrain.experiments.stage_log import Stage, StageLog
from sparsetrain.experiments.stopwatch import Stopwatch
from sparsetrain.records.recorder import Recorder
from sparsetrain.records.run_folder import Result
from sparsetrain.sparsity.masking.baking import stock_view
from sparsetrain.sparsity.replay.replayer import UnfaithfulReplayError
from sparsetrain.training.checkpoints import Checkpoints, CheckpointSettings
from sparsetrain.training.interruptions import Interruptions
from sparsetrain.training.trainer import Trainer


class Experiment(Protocol):
    def stage_lengths(self) -> dict[str, int]:
        """Every stage's name and steps."""

    def first_trainer(self) -> Trainer: ...

    def steps(self, runner: "StageRunner") -> Iterator[None]: ...


class StageRunner:
    def __init__(
        self,
        recorder: Recorder,
        checkpoint: CheckpointSettings,
        interruptions: Interruptions,
        after_stage: Callable[[str, Callable[[], nn.Module]], None] = lambda stage, model: None,
    ) -> None:
        """`after_stage` gets a stage that has just been saved: its name, and its live model."""
        self._after_stage = after_stage
        self._recorder, self._folder = recorder, recorder.folder
        self._checkpoint = checkpoint
        self._interruptions = interruptions

    def run(
        self, stage: Stage, make_trainer: Callable[[], Trainer]
    ) -> Generator[None, None, Result]:
        """Return a stage's result. Only if there is none yet, make its trainer and train."""
        result = ranks.on_main(lambda: self._folder.result(stage.name))
        if result is None:
            trainer = make_trainer()
            result = yield from self._train(stage, trainer)
            self._after_stage(stage.name, trainer.scored_model)
            del trainer
            gc.collect()  # Hooks tie a model to its optimizer in cycles, which hold its memory.
        return result

    def skip(self, stages: Sequence[str], reason: str) -> None:
        ranks.on_main(lambda: self._recorder.skip(stages, reason))

    def after_point(self, label: str, scores: Result) -> None:
        """For a long measurement: show one of its points, and stop if a signal has come."""
        ranks.on_main(lambda: self._recorder.show_point(label, scores))
        if signal := self._interruptions.agree()[0]:
            raise Interrupted(signal)

    def load(self, stage: str, kind: str) -> dict[str, Tensor]:
        """A finished stage's `weights`, `masks` or `rewind` tensors."""
        stored = ranks.on_main(lambda: self._folder.load_tensors(stage, kind))
        return dict(self._folder.names.todays(stored))

    def _train(self, stage: Stage, trainer: Trainer) -> Generator[None, None, Result]:
        intervals = Intervals(trainer.settings, self._checkpoint, trainer.timeline)
        checkpoints = Checkpoints(self._folder.stage(stage.name))
        if (state := ranks.on_main(checkpoints.load)) is not None:
            try:
                if self._folder.names.by_todays and isinstance(state["optimizer"], list):
                    raise UsageError(
                        "Its optimizer's state goes by the order of the parameters, which "
                        "transformers has renamed and may have reordered."
                    )
                trainer.load_state_dict(self._folder.names.todays(state))
            except (UsageError, RuntimeError, KeyError) as error:
                raise UsageError(
                    f"The checkpoint in {checkpoints.folder} does not fit this run. Delete that "
                    f"folder to start the stage again. {error!s:.300}"
                ) from None
        stopwatch = Stopwatch(
            getattr(trainer.task, "unit", "examples"), state["stopwatch"] if state else {}
        )
        owes_row = state["owes_row"] if state else False
        del state
        position = (stage.name, trainer.start, trainer.step - owes_row, trainer.end)
        ranks.on_main(lambda: self._recorder.begin_stage(*position))
        ranks.on_main(lambda: self._recorder.say_once(trainer.replay_note))
        if trainer.streams:
            note = f"The model stays on the CPU, and goes to {trainer.device} block by block."
            ranks.on_main(lambda: self._recorder.say_once(note))
        log = StageLog(stage, trainer, self._recorder, intervals, stopwatch)
        with self._interruptions.deferred():
            saved_at = time.monotonic()
            self._keep_rewind_point(stage, trainer)
            for step in chain([trainer.step] if owes_row else [], _steps(trainer, checkpoints)):
                self._recorder.advance(step)
                self._keep_rewind_point(stage, trainer)
                if step == trainer.end:
                    continue
                try:
                    log.after_step()
                except Interrupted:  # In an evaluation, which is repeated on resuming.
                    self._save(checkpoints, trainer, stopwatch, owes_row=True)
                    raise
                yield
                overdue = time.monotonic() - saved_at >= self._checkpoint.seconds
                signal, overdue = self._interruptions.agree(overdue)
                if (signal or overdue) and not trainer.is_vouched_for():
                    signal, overdue = 0, False  # Both still hold after the next step.
                if signal or overdue or intervals.saves(step):
                    self._save(checkpoints, trainer, stopwatch)
                    saved_at = time.monotonic()
                if signal:
                    yield  # The runs beside this one save too, before any waits for wandb.
                    raise Interrupted(signal)
            has_trained = trainer.end > trainer.start
            if stage.measure is not None and has_trained:
                self._save(checkpoints, trainer, stopwatch)  # The measurement may be stopped.
            try:
                result = log.finish()
            except Interrupted:
                if stage.measure is None and has_trained:
                    self._save(checkpoints, trainer, stopwatch)
                raise
            ranks.on_main(checkpoints.clear)
            if signal := self._interruptions.agree()[0]:
                raise Interrupted(signal)
        return result

    def _keep_rewind_point(self, stage: Stage, trainer: Trainer) -> None:
        if trainer.step == stage.rewind_step:
            weights, notes = stock_view(trainer.model).state_dict(), bias_note(trainer.model)
            ranks.on_main(lambda: self._folder.save_tensors(stage.name, "rewind", weights, **notes))

    def _save(
        self,
        checkpoints: Checkpoints,
        trainer: Trainer,
        stopwatch: Stopwatch,
        owes_row: bool = False,
    ) -> None:
        state = trainer.state_dict() | {"stopwatch": stopwatch.state_dict(), "owes_row": owes_row}
        ranks.on_main(self._recorder.flush)
        ranks.on_main(lambda: checkpoints.save(trainer.step, self._folder.names.stored(state)))


def _steps(trainer: Trainer, checkpoints: Checkpoints) -> Iterator[int]:
    try:
        yield from trainer.steps()
    except UnfaithfulReplayError as error:  # A resume must not build on steps that may be wrong.
        checkpoints.clear(after=trainer.step - error.doubtful_steps)
        raise
