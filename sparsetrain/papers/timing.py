"""Timing a few real steps of a job, and its evaluation, without writing anything."""

import math
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from sparsetrain import methods
from sparsetrain.base.streams import Stream
from sparsetrain.data.dataset import Split
from sparsetrain.durations import Duration
from sparsetrain.experiments.workbench import Workbench
from sparsetrain.job.binding import bind_job
from sparsetrain.job.job import Job
from sparsetrain.training import compiling, hardware
from sparsetrain.training.trainer import Trainer

#: The first steps compile, choose kernels and capture the graph that later ones replay.
_WARM_UP_STEPS = 10
_FEWEST_STEPS = 5
_SECONDS = 1.0
_EVALUATED_BATCHES = 4


@dataclass(frozen=True)
class Pace:
    step_seconds: float
    """With a step's share of the evaluations on the way."""
    stage_seconds: float = 0.0
    """What a stage takes besides its steps."""


def time_job(
    config: Mapping[str, Any],
    threads: int | None,
    ranks: int,
    together: int,
    sparsity: float | None = None,
) -> Pace:
    """Time the job's first stage, as one of `together` runs side by side.

    With a `sparsity`, it trains under random masks instead, as a stand-in for a lottery's round.
    One process does the work of all `ranks`, which are then taken to share it evenly.
    """
    job = bind_job(config)
    with (
        warnings.catch_warnings(),
        compiling.shared() if together > 1 else nullcontext(),
        hardware.configured(job.device, job.recipe.settings, config["threads"] or threads),
    ):
        warnings.simplefilter("ignore")  # The job itself gives them.
        bench = job.workbench().with_settings(accumulate=job.recipe.settings.accumulate * ranks)
        bench = replace(bench, recipe=replace(bench.recipe, callbacks=()))  # They may write files.
        trainers = [_trainer(job, bench, sparsity) for _ in range(together)]
        step, trainer = _step_seconds(trainers), trainers[0]
        test = _evaluation_seconds(trainer, trainer.data.test)
        validation = _evaluation_seconds(trainer, trainer.data.validation)

    def for_each_step(seconds: float, interval: Duration | None) -> float:
        if interval is None or not step:
            return 0.0
        return seconds / max(trainer.timeline.steps(interval, "An interval"), 1)

    step += for_each_step(test + validation, trainer.settings.eval_every)
    step += for_each_step(validation, trainer.settings.validate_every)
    return Pace(step / ranks, (test + validation) / ranks)


def _trainer(job: Job, bench: Workbench, sparsity: float | None) -> Trainer:
    if sparsity is not None:
        return bench.trainer(bench.initial_model(), methods.static(sparsity, "uniform"))
    # Pruning in one shot, or calibrating, may be most of the job.
    if bench.timeline.total_steps == 0 or job.method.needs_calibration:
        return bench.trainer(bench.initial_model(), methods.dense())
    trainer = job.kind.experiment(bench, job.method, job.settings).first_trainer()
    if trainer.end <= _WARM_UP_STEPS < (bench.timeline.total_steps or 0):  # Such as a short trunk.
        return bench.trainer(bench.initial_model(), bench.starting(job.method))
    return trainer


def _step_seconds(trainers: Sequence[Trainer]) -> float:
    """The time for one step of one trainer, when they take turns, each on a stream of its own."""
    lanes = [(Stream(trainer.device), trainer.steps()) for trainer in trainers]

    def take_turns(most: int, seconds: float) -> int:
        count, deadline = 0, time.perf_counter() + seconds
        while count < most and (count < _FEWEST_STEPS or time.perf_counter() < deadline):
            for stream, steps in lanes:
                with stream.current():
                    next(steps)
            count += 1
        for (stream, _), trainer in zip(lanes, trainers, strict=True):
            with stream.current():
                trainer.check_loss()  # It waits for the device.
        return count

    if not (length := trainers[0].end):
        return 0.0
    # A stage that is over within the warm-up has at least its last step timed.
    warm_up = take_turns(min(_WARM_UP_STEPS, length - 1), math.inf)
    began = time.perf_counter()
    count = take_turns(length - warm_up, _SECONDS)
    return (time.perf_counter() - began) / (count * len(trainers))


def _evaluation_seconds(trainer: Trainer, split: Split | None) -> float:
    if split is None:
        return 0.0

    def timed(batches: int) -> tuple[float, int]:
        count = min(len(split), batches * trainer.settings.eval_batch_size)
        sample, began = split.subset(torch.arange(count)), time.perf_counter()
        trainer.evaluate_on(trainer.model, sample, may_diverge=True)
        return time.perf_counter() - began, count

    # The first batch warms up. If even that takes long, as in a language model, one more will do.
    seconds, count = timed(_EVALUATED_BATCHES if timed(1)[0] < _SECONDS else 1)
    return seconds * len(split) / count
