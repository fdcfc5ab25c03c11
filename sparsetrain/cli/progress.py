"""Progress bars on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from sparsetrain.base.measures import Measure

_SECONDS_BETWEEN_LINES = 10
#: So many of the longest steps are left out of the estimate. Those are the ones that compiled
#: kernels, which happens whenever a layer first turns sparse, and not only in the first step.
_OUTLIERS = 5
_LONGEST_ESTIMATE = 1e12


class Pace:
    """The usual time of a step, with evaluations and checkpoints shared out among the steps."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._steps, self._seconds = 0, 0.0
        self._longest: list[float] = []

    def count_step(self) -> None:
        now = time.monotonic()
        self._steps, self._seconds = self._steps + 1, self._seconds + now - self._last
        self._longest = sorted([*self._longest, now - self._last])[-_OUTLIERS:]
        self._last = now

    def time_for(self, steps: int) -> str:
        """Estimate the time for so many steps, as text that is empty at first."""
        if self._steps < 2 * _OUTLIERS or steps <= 0:
            return ""
        each = (self._seconds - sum(self._longest)) / (self._steps - _OUTLIERS)
        return f"{timedelta(seconds=round(min(each * steps, _LONGEST_ESTIMATE)))} left"


class ProgressDisplay:
    def __init__(self, console: Console, steps_to_do: int, shown: Measure) -> None:
        self._console, self._shown = console, shown
        self._to_do, self._done = steps_to_do, 0
        self._pace, self._last_line = Pace(), time.monotonic()
        self._bars: Progress | None = None
        if console.is_terminal and not console.is_dumb_terminal:
            self._bars = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TaskProgressColumn(),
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
        self._pace.count_step()
        if self._bars is not None:
            self._bars.update(self._overall, advance=1, scores=self._time_left())
            self._bars.advance(self._current)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._line(f"step {step:,} of {self._end:,}", self._scores)

    def show(self, row: Mapping[str, Any]) -> None:
        scores = [f"sparsity {row['sparsity']:.2%}"]
        if row["train_loss"] is not None:
            scores.append(f"loss {row['train_loss']:.4f}")
        if (shown := self._shown).key in row:
            scores.append(f"{shown.label} {row[shown.key]:{shown.format}}")
        self._scores = ", ".join(scores)
        if row["final"]:
            self._line("done", self._scores)
        elif self._bars is not None:
            self._bars.update(self._current, scores=", ".join(scores[1:]))

    def close(self) -> None:
        if self._bars is not None:
            self._bars.stop()

    def _time_left(self) -> str:
        return self._pace.time_for(self._to_do - self._done)

    def _line(self, *parts: str) -> None:
        self._last_line = time.monotonic()
        if self._bars is None:
            parts += (self._time_left(),)
        self._console.print(f"{self._name}: {', '.join(filter(None, parts))}")
