"""Progress bars on a terminal, and plain lines anywhere else."""

import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from sparsetrain.records.metrics_log import Row

_SECONDS_BETWEEN_LINES = 10


class ProgressDisplay:
    def __init__(self, console: Console, steps_to_do: int) -> None:
        self._console = console
        self._to_do, self._done = steps_to_do, 0
        self._began = self._last_line = time.monotonic()
        self._bars: Progress | None = None
        if console.is_terminal and not console.is_dumb_terminal:
            self._bars = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TaskProgressColumn(),
                TimeRemainingColumn(),
                TextColumn("{task.fields[scores]}"),
                console=console,
                transient=True,
                refresh_per_second=4,
            )
            self._overall = self._bars.add_task("run", total=steps_to_do, scores="")
            self._current = self._bars.add_task("", scores="")
            self._bars.start()

    def begin_stage(self, name: str, start: int, step: int, end: int) -> None:
        self._name, self._end, self._scores = name, end, ""
        self._to_do -= step - start
        if step > start:
            self._console.print(f"{name}: resuming from step {step:,} of {end:,}.")
        if self._bars is not None:
            self._bars.update(self._overall, total=self._to_do)
            self._bars.reset(
                self._current,
                total=end - start,
                completed=step - start,
                description=name,
                scores="",
            )

    def advance(self, step: int) -> None:
        self._done += 1
        if self._bars is not None:
            self._bars.advance(self._overall)
            self._bars.advance(self._current)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._line(f"step {step:,} of {self._end:,}", self._scores)

    def show(self, row: Row) -> None:
        scores = [f"sparsity {row['sparsity']:.2%}"]
        if row["train_loss"] is not None:
            scores.append(f"loss {row['train_loss']:.4f}")
        if "test_accuracy" in row:
            scores.append(f"test accuracy {row['test_accuracy']:.2%}")
        self._scores = ", ".join(scores)
        if row["final"]:
            self._line("done", self._scores)
        elif self._bars is not None:
            self._bars.update(self._current, scores=", ".join(scores[1:]))

    def close(self) -> None:
        if self._bars is not None:
            self._bars.stop()

    def _line(self, *parts: str) -> None:
        self._last_line = time.monotonic()
        if self._bars is None and 0 < self._done < self._to_do:
            left = (self._last_line - self._began) * (self._to_do / self._done - 1)
            parts += (f"{timedelta(seconds=round(left))} left",)
        self._console.print(f"{self._name}: {', '.join(filter(None, parts))}")
