"""A job's benchmarks: checking them before it trains, and scoring each of its stages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from sparsetrain import models
from sparsetrain.base import ranks
from sparsetrain.base.measures import Measure
from sparsetrain.config.binding import Section, bind, load_target
from sparsetrain.data.dataset import Dataset
from sparsetrain.data.texts.tokenizing import Pretrained
from sparsetrain.errors import UsageError, check_at_least, warn
from sparsetrain.job.benchmarks import harness
from sparsetrain.job.text_settings import described_by, source_of
from sparsetrain.records import benchmark_scores
from sparsetrain.records.benchmark_scores import Protocol
from sparsetrain.records.recorder import Recorder
from sparsetrain.records.run_folder import Result
from sparsetrain.records.saved_run import load_run
from sparsetrain.sparsity.calibration.streaming import streamed
from sparsetrain.training.placement import streams_blocks
from sparsetrain.training.settings import TrainSettings


@dataclass(frozen=True)
class BenchmarkSettings:
    """The `benchmarks` section of a config. conf/config.yaml explains each key."""

    tasks: str | Sequence[str] = ()
    limit: float | None = None
    include_path: str | None = None
    batch_size: int = 8

    def __post_init__(self) -> None:
        check_at_least("benchmarks.batch_size", self.batch_size, 1)
        if self.limit is not None and not (
            self.limit > 0 and (self.limit < 1 or self.limit % 1 == 0)
        ):
            raise UsageError(
                f"benchmarks.limit must be a count of examples or a fraction, not {self.limit}."
            )

    @property
    def names(self) -> tuple[str, ...]:
        return (self.tasks,) if isinstance(self.tasks, str) else tuple(dict.fromkeys(self.tasks))


def bind_benchmarks(config: Section) -> "Benchmarks":
    """Check what can be checked without the data. The `data` section must have been bound."""
    settings = bind(BenchmarkSettings, "benchmarks", config["benchmarks"])()
    if settings.names:
        if load_target("model", config["model"]) is not models.hf:
            raise UsageError("benchmarks.tasks needs a language model of transformers: model=hf.")
        if "scan" in config:
            raise UsageError(
                "benchmarks.tasks would score only the dense network of a scan, and none of its "
                "points. Sweep single runs instead, as in method.sparsity=0.5,0.7."
            )
        if (path := settings.include_path) is not None and not Path(path).expanduser().is_dir():
            raise UsageError(
                f"benchmarks.include_path={path} is no folder of lm-eval's task files."
            )
        harness.lm_eval()
    return Benchmarks(settings, config)


@dataclass(frozen=True, eq=False)
class Benchmarks:
    settings: BenchmarkSettings
    config: Section

    @cached_property
    def _tokenizer(self) -> str:
        """The one that the data is read with, which a continued run has from its parent."""
        section, source = self.config["data"], source_of(self.config)
        if "tokenizer" not in section:  # A user's own data can only have used the model's.
            Pretrained(name := described_by(source))  # It raises if there is none.
            return name
        if (given := source.inherited_tokenizer or section["tokenizer"]) in (None, "bytes"):
            raise UsageError(
                "benchmarks.tasks needs a model that reads a tokenizer's tokens, and this one "
                "reads bytes or characters. Name one in data.tokenizer."
            )
        return str(given)

    @cached_property
    def _loaded(self) -> Mapping[str, harness.Benchmark]:
        if not self.settings.names:
            return {}
        names, limit = self.settings.names, self.settings.limit
        # lm-eval would take the fraction 1.0 for a count, and score a single example.
        is_whole = isinstance(limit, float) and limit == 1
        return harness.load_benchmarks(
            names, None if is_whole else limit, self.settings.include_path
        )

    def check(self, data: Dataset) -> None:
        """Fetch the tasks and try them without a model, so that no fault shows after training."""
        if not self.settings.names:
            return
        if data.test.input_kind != "tokens" and data.task != "causal_lm":
            raise UsageError(
                f"benchmarks.tasks needs a model that predicts the next token, and {data.name} "
                "makes this one a classifier or a regressor. Use data=text."
            )
        _ = self._tokenizer, self._loaded

    @property
    def protocols(self) -> dict[str, Protocol]:
        return {name: benchmark.protocol for name, benchmark in self._loaded.items()}

    @property
    def measures(self) -> list[Measure]:
        return [measure for own in self._loaded.values() for measure in own.measures.values()]

    @property
    def notes(self) -> list[str]:
        return [
            f"Benchmark: {name}, zero-shot, {benchmark_scores.described_protocol(own.protocol)}."
            for name, own in self._loaded.items()
        ]

    def score_finished_stages(
        self, recorder: Recorder, device: torch.device, settings: TrainSettings
    ) -> None:
        """Score the stages that were trained before these benchmarks were asked for."""
        if not self._loaded:
            return
        folder = recorder.folder

        def owing() -> list[str]:
            names = [result["name"] for result in folder.results() if self._unscored(result)]
            if freed := [name for name in names if not benchmark_scores.has_weights(folder, name)]:
                warn(f"The weights of {', '.join(freed)} were freed, so they get no benchmarks.")
            return [name for name in names if name not in freed]

        for stage in ranks.on_main(owing):

            def saved_model(stage: str = stage) -> nn.Module:
                # The job has this run's identity, so the code that it names is the user's choice.
                model = load_run(folder).model(stage, allow_import=True, on_code_change="keep")
                streams = streams_blocks(model, device, settings, takes_steps=False)
                return model if streams else model.to(device)

            self.score(recorder, device, settings.precision, stage, saved_model)

    def score(
        self,
        recorder: Recorder,
        device: torch.device,
        precision: str,
        stage: str,
        model: Callable[[], nn.Module],
    ) -> None:
        """Add the scores that a finished stage lacks to its record. Every rank takes a share."""
        if not self._loaded:
            return
        names = ranks.on_main(lambda: self._unscored(recorder.folder.result(stage) or {}))
        tokenizer, size = Pretrained(self._tokenizer), self.settings.batch_size
        forces_bos = self.config["data"].get("bos") == "each"
        with (
            streamed(scored := model(), device),
            harness.language_model(scored, tokenizer, forces_bos, size, precision) as answering,
        ):
            for name in names:
                self._score_one(recorder, stage, self._loaded[name], answering)
        ranks.on_main(recorder.mirror_final_row)

    def _score_one(
        self, recorder: Recorder, stage: str, task: harness.Benchmark, model: harness.Answering
    ) -> None:
        ranks.on_main(lambda: recorder.say_once(f"Scoring {stage} on {task.name}."))
        scores = task.scores(model)
        shown = ", ".join(_shown(measure, scores) for measure in task.measures.values())
        ranks.on_main(lambda: recorder.add_scores(stage, task.name, task.protocol, scores))
        ranks.on_main(lambda: recorder.say_once(f"{stage}: {shown}"))

    def _unscored(self, result: Result) -> list[str]:
        return benchmark_scores.unscored(result, self.protocols)


def _shown(measure: Measure, scores: Mapping[str, float]) -> str:
    value = scores.get(measure.on("test").key)
    return f"{measure.label} {'not finite' if value is None else format(value, measure.format)}"
