"""One training run with any method."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import nn

from sparsetrain.errors import UsageError
from sparsetrain.experiments.adapters import LoraSettings, check_trains_new_tensors
from sparsetrain.experiments.method_fit import check_can_start, narrowing_selection
from sparsetrain.experiments.stage_log import Stage
from sparsetrain.experiments.stages import StageRunner
from sparsetrain.experiments.workbench import MaskSelection, Workbench
from sparsetrain.methods import small_dense
from sparsetrain.records.identity import Config, choice
from sparsetrain.records.run_folder import Result
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.training.any_optimizer import AnyOptimizer
from sparsetrain.training.flop_budget import (
    TRIAL_STEPS,
    check_takes_one_pass,
    steps_for,
    warn_if_missed,
)
from sparsetrain.training.trainer import Trainer

_STAGE = Stage("train")


@dataclass(frozen=True)
class SingleRunSettings:
    """A single run has no section of its own, but it alone takes `lora`."""

    lora: LoraSettings = field(default_factory=LoraSettings)
    has_tickets = False

    def stage_names(self) -> Iterator[str]:
        yield _STAGE.name

    def line_name(self, control: str | None) -> str | None:
        return None

    def is_preliminary(self, stage: str) -> bool:
        return False


class SingleRun:
    def __init__(self, bench: Workbench, method: Method, settings: SingleRunSettings) -> None:
        self._stage = _STAGE
        if method.narrows_to is not None:
            if bench.start is not None or bench.given_masks:
                raise UsageError(
                    "method=small_dense changes the model, so given weights or masks cannot fit."
                )
            self._stage = replace(_STAGE, measure=partial(_full_width_cost, bench))
            architecture = narrowed(bench.architecture, method, bench.selection)
            bench, method = replace(bench, architecture=architecture), Method()
        check_can_start(bench, method)
        self._bench, self._method = bench, settings.lora.applied_to(bench.starting(method), bench)
        check_trains_new_tensors(self._method, bench)
        if (flops := bench.recipe.settings.flops) is not None:
            trial = bench.with_settings(steps=TRIAL_STEPS, compile=False, backend="masked")
            trial = replace(trial, recipe=replace(trial.recipe, callbacks=()))
            trainer = trial.trainer(trial.initial_model(), self._method)
            self._bench = bench.with_settings(steps=steps_for(flops, trainer))
            if isinstance(bench.recipe.optimizer, AnyOptimizer) and not bench.recipe.is_rehearsal:
                check_takes_one_pass(trainer)

    def stage_lengths(self) -> dict[str, int]:
        return {_STAGE.name: self._bench.timeline.total_steps or 0}

    def first_trainer(self) -> Trainer:
        return self._bench.trainer(self._bench.initial_model(), self._method)

    def steps(self, runner: StageRunner) -> Iterator[None]:
        result = yield from runner.run(self._stage, self.first_trainer)
        if (flops := self._bench.recipe.settings.flops) is not None:
            warn_if_missed(flops, result["training_flops"], result["steps"])


def _full_width_cost(bench: Workbench, _: Trainer) -> Result:
    """What reports set a narrowed network's FLOPs against."""
    bench = bench.with_settings(compile=False, backend="masked")
    bench = replace(bench, recipe=replace(bench.recipe, callbacks=()))
    report = bench.trainer(bench.initial_model(), Method()).sparsifier.report()
    return {"full_width_inference_flops": round(report.dense_flops or 0)}


def narrowed(
    architecture: Callable[..., nn.Module], method: Method, selection: MaskSelection
) -> "partial[nn.Module]":
    width = inspect.signature(architecture).parameters.get("width")
    if width is None:
        raise UsageError("method=small_dense needs a model with a width key.")
    with torch.device("meta"):
        selection = narrowing_selection(architecture(), selection)
    factor = method.width(
        lambda factor: architecture(width=factor * width.default),
        selection.include,
        selection.exclude,
    )
    return partial(architecture, width=factor * width.default)


def narrowed_sparsity(config: Config) -> float | None:
    """For a saved run of a narrowed dense network, the sparsity that it stands for."""
    method = config["method"]
    return method.get("sparsity") if choice(config, "method") == small_dense.__name__ else None
