"""Everything that a run writes or shows. Only rank 0 does any of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from itertools import islice
from typing import Any

from rich.console import Console
from torch import Tensor

from sparsetrain.base import determinism, ranks, secrets
from sparsetrain.cli.progress import ProgressDisplay
from sparsetrain.errors import described
from sparsetrain.records import benchmark_scores
from sparsetrain.records.dependents import leave_notes
from sparsetrain.records.identity import Config
from sparsetrain.records.learnt_examples import write_learnt_examples
from sparsetrain.records.metrics_log import MetricsLog, Row
from sparsetrain.records.reservation import Reservation
from sparsetrain.records.run_folder import RunFolder
from sparsetrain.records.saved_run import load_run
from sparsetrain.records.wandb_mirror import WandbMirror, WandbSettings
from sparsetrain.training.checkpoints import Checkpoints
from sparsetrain.training.trainer import DivergedError

Presenter = Callable[[RunFolder, Console], None]
"""Shows the results of a run whose stages are all finished, and writes its figures."""
#: A run that is resumed with another value for one of these has been trained with both.
_ACCUMULATED = ("backend", "tf32", "accumulate", "side_by_side")


class Recorder:
    """Call its methods through `ranks.on_main`."""

    def __init__(
        self,
        reservation: Reservation,
        config: Config,
        learnt: Tensor,
        wandb: WandbSettings,
        console: Console,
        keep_files: Callable[[RunFolder, Config], None],
    ) -> None:
        self._keep_files = keep_files
        self.folder, self.history = reservation.folder, reservation.history
        self._reservation, self._learnt, self._console = reservation, learnt, console
        self._config = {**config, "sources": asdict(reservation.sources)}
        self._tested = [measure.on("test") for measure in reservation.measures]
        self._mirror = WandbMirror(
            wandb, reservation.folder.path, [measure.key for measure in self._tested]
        )
        self._stack = ExitStack()
        self._log: MetricsLog | None = None
        self._display: ProgressDisplay | None = None
        self._held_back: int | None = None
        self._steps_to_do = 0
        self._said: set[str] = set()

    @contextmanager
    def recording(
        self,
        stage_lengths: Mapping[str, int],
        present: Presenter | None,
        is_own_fault: Callable[[Exception], bool],
    ) -> Iterator[None]:
        """Hold the folder, and present the results if the block ends well."""
        succeeded = False
        with self._stack:
            ranks.on_main(lambda: self._begin(stage_lengths))
            self._stack.enter_context(determinism.watching(self._record_unrepeatable))
            try:
                yield
                ranks.on_main(lambda: self._conclude(present))
                succeeded = True
            except Exception as error:
                if is_own_fault(error):
                    self._record_failure(error)
                raise
            finally:
                if self._display is not None:
                    self._display.close()
                if ranks.is_main() and self._log is not None:
                    curve = self.folder.path / "curve.png"
                    self._mirror.finish(self.folder.results(), curve, succeeded)

    def begin_stage(self, name: str, start: int, step: int, end: int) -> None:
        """The first stage to get this far has a sound config, and so makes the folder a run."""
        # A checkpoint at the last step comes before the stage's last row.
        self._opened_log((name, min(step, end - 1) if step > start else -1))
        self._display = self._display or ProgressDisplay(
            self._console, self._steps_to_do, self._tested[0]
        )
        self._display.begin_stage(name, start, step, end)

    def say_once(self, line: str | None) -> None:
        if line is not None and line not in self._said:
            self._said.add(line)
            self._console.print(line)

    def advance(self, step: int) -> None:
        if self._display is not None:
            self._display.advance(step)

    def log(self, row: Row) -> None:
        log = self._opened_log()
        log.append(row)
        if row["final"] and self._reservation.benchmarks:
            self._held_back = log.count - 1
        else:
            self._mirror.log(log.count - 1, row)
        if self._display is not None:
            self._display.show(row)

    def add_scores(
        self, stage: str, task: str, protocol: benchmark_scores.Protocol, scores: Row
    ) -> None:
        """Add a benchmark's scores to a finished stage's last row, and to its result."""
        result = self.folder.result(stage)
        assert result is not None
        saved = self.folder.config()  # A run that is stopped here must know these measures.
        self.folder.write_config(saved | {"measures": self._config["measures"]})
        log = self._log or MetricsLog(self.folder.path / "metrics.jsonl")
        log.amend_final_row(stage, benchmark_scores.keys_of(result, [task]), scores)
        self.folder.write_result(benchmark_scores.with_scores(result, task, protocol, scores))

    def mirror_final_row(self) -> None:
        """Send the row that waited for its benchmarks. wandb takes a row only once."""
        if self._held_back is not None:
            number, self._held_back = self._held_back, None
            self._mirror.log(number, next(islice(self._opened_log().rows(), number, None)))

    def show_point(self, label: str, scores: Row) -> None:
        leading = self._tested[0]
        value = f"{scores[leading.key]:{leading.format}}" if leading.key in scores else "not finite"
        self._console.print(f"{label}: {leading.label} {value}")

    def skip(self, stages: Sequence[str], reason: str) -> None:
        """Record that planned stages will never be needed, so that the run can finish."""
        self._config["skipped_stages"] = list(stages)
        self._console.print(reason)

    def rows_of(self, stage: str) -> list[Row]:
        return [row for row in self._opened_log().rows() if row["stage"] == stage]

    def flush(self) -> None:
        self._opened_log().flush()

    def _begin(self, stage_lengths: Mapping[str, int]) -> None:
        self._stack.enter_context(self._reservation.held())
        finished = {result["name"] for result in self.folder.results()}
        for name in finished:  # In case the last run died just as a stage finished.
            Checkpoints(self.folder.stage(name)).clear()
        self._steps_to_do = sum(n for name, n in stage_lengths.items() if name not in finished)
        self._config = {
            **self._config,
            "measures": benchmark_scores.with_earlier_measures(
                self._config["measures"], self.folder
            ),
            "stages": list(stage_lengths),
            "skipped_stages": [],
            "concluded": False,
            "failure": None,
        }
        if self.folder.is_run() and self.folder.has_records():
            run = load_run(self.folder)
            self._config |= _as_trained(run.config, self._config, bool(run.missing(stage_lengths)))
        if done := len(finished & stage_lengths.keys()):
            self._console.print(f"{done} of {len(stage_lengths)} stages are finished already.")

    def _record_unrepeatable(self, operation: str) -> None:
        environment = self._config["environment"]
        names = sorted({*environment["nondeterministic_operations"], operation})
        facts = {"repeatable": False, "nondeterministic_operations": names}
        self._config["environment"] = environment | facts
        if ranks.is_main() and self._log is not None:  # At once, since the run may be killed.
            self.folder.write_config(self._config)

    def _record_failure(self, error: Exception) -> None:
        """So that a report counts the run as failed. One that never began stays no run."""
        if ranks.is_main() and self._log is not None:
            secrets.scrub_error(error)
            failure = {"reason": described(error), "diverged": isinstance(error, DivergedError)}
            with suppress(OSError):  # The disk may be what failed.
                self.folder.write_config({**self._config, "failure": failure})

    def _opened_log(self, resumes: tuple[str, int] | None = None) -> MetricsLog:
        log = self._log or MetricsLog(self.folder.path / "metrics.jsonl")
        if resumes is not None:
            log.forget_after(*resumes)
        if self._log is None:
            self._keep_files(self.folder, self._config)
            self._log = log
            self.folder.write_config(self._config)
            leave_notes(self.folder, self._config)
            write_learnt_examples(self.folder, self._learnt)
            if self._reservation.class_names is not None:
                self.folder.write_class_names(self._reservation.class_names)
            if destination := self._mirror.start(self._config, log.rows()):
                self._console.print(destination)
        return log

    def _conclude(self, present: Presenter | None) -> None:
        self._opened_log()
        self.folder.write_summary()
        if self._display is not None:
            self._display.close()
        if present is not None:
            present(self.folder, self._console)
        self.folder.write_config({**self._config, "concluded": True})


def _as_trained(saved: Config, now: Config, will_train: bool) -> dict[str, Any]:
    """The sections of a run's config that say how it was trained, when its command comes again."""
    if not will_train:
        return {key: saved[key] for key in ("environment", "train", "device", "threads")}
    environment = dict(now["environment"])
    for key in _ACCUMULATED:
        before = saved["environment"][key]
        values = list(
            dict.fromkeys([*(before if isinstance(before, list) else [before]), environment[key]])
        )
        environment[key] = values if len(values) > 1 else values[0]
    environment["repeatable"] &= saved["environment"]["repeatable"]
    environment["nondeterministic_operations"] = saved["environment"]["nondeterministic_operations"]
    return {"environment": environment}
