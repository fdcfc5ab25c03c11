"""Running the planned jobs, each whatever becomes of the others."""

import io
import json
import signal
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console

from sparsetrain.analysis.runs_report import conclude_run
from sparsetrain.base import files, secrets
from sparsetrain.cli.messages import explain, noting_warnings, say
from sparsetrain.errors import Interrupted, UsageError
from sparsetrain.job.binding import bind_job
from sparsetrain.sweeps.grouping import Group
from sparsetrain.sweeps.launch_folder import Entry, Launch, new_launch, warnings_file
from sparsetrain.sweeps.launchers import Launcher
from sparsetrain.sweeps.planning import PlannedJob
from sparsetrain.sweeps.side_by_side import QueuedJob, run_side_by_side

_LACK_OF_MEMORY = (
    ", perhaps for lack of memory. If so, lower launcher.n_jobs or data.workers, or give a Slurm "
    "job more with launcher.mem_gb."
)
_SHARED_FAULT = (
    "It shared a process that could not go on, perhaps through another job. The same command "
    "resumes it, and with launcher=joblib only a job that is at fault fails."
)


def run_in_this_process(
    jobs: Sequence[PlannedJob], groups: Sequence[Group], console: Console
) -> list[str]:
    """Run the groups one after another, and return a line for each failure."""
    shown = [_ShownJob(job, number, len(jobs), console) for number, job in enumerate(jobs, 1)]
    for group in groups:
        members = [shown[number] for number in group.jobs]
        try:
            if len(members) == 1:
                members[0].run_alone()
            else:
                run_side_by_side(members)
        except Exception as error:
            secrets.scrub_error(error)
            reason = _reason_for(error)
            if not isinstance(error, UsageError):  # Such as a device that is not there.
                reason = f"{_SHARED_FAULT} {reason}"
            for job in members:
                job.failure = job.failure if job.has_ended else reason
    return [
        f"{job.label}: {ran.failure}" for job, ran in zip(jobs, shown, strict=True) if ran.failure
    ]


class _ShownJob(QueuedJob):
    """A job in the sweep's own process. Beside others, its lines begin with its number."""

    def __init__(self, job: PlannedJob, number: int, count: int, console: Console) -> None:
        super().__init__(job.sharing.most, job.sharing.memory)
        self._job, self._console = job, console
        self._heading, self._prefix = f"Job {number} of {count}: {job.label}", f"[{number}] "
        self.has_ended = False
        self.failure: str | None = None

    def run_alone(self) -> None:
        self.take()
        try:
            with noting_warnings(self._job.warnings.append), secrets.scrubbing_errors():
                bind_job(self.config()).run(self._console, conclude_run)
        except Exception as error:
            self.end(error)

    def config(self) -> dict[str, Any]:
        return self._job.config

    def take(self) -> bool:
        self._console.print(self._heading)
        return True

    def console(self) -> Console:
        """It is no terminal, so it shows lines in place of bars, which only one run could have."""
        lines: Any = _PrefixedLines(self._console, self._prefix)
        width = self._console.width - len(self._prefix)
        return Console(
            file=lines,
            width=width,
            force_terminal=False,
            force_jupyter=False,
            markup=False,
            highlight=False,
            soft_wrap=True,
        )

    def note(self, warning: str) -> None:
        self._job.warnings.append(warning)
        say(f"{self._prefix}Warning: {warning}")

    def end(self, error: BaseException | None) -> None:
        self.has_ended = True
        if error is not None and not isinstance(error, Interrupted):
            self.failure = _reason_for(error)


class _PrefixedLines(io.TextIOBase):
    def __init__(self, console: Console, prefix: str) -> None:
        self._console, self._prefix = console, prefix

    def write(self, text: str) -> int:
        for line in text.splitlines():
            self._console.print(self._prefix + line)
        return len(text)


def _reason_for(error: BaseException) -> str:
    if explain(error) is None:
        traceback.print_exception(error)
    return explain(error) or repr(error)


def run_in_workers(
    jobs: Sequence[PlannedJob],
    groups: Sequence[Group],
    sweep: Sequence[PlannedJob],
    launcher: Launcher,
    home: Path,
    console: Console,
) -> list[str]:
    """Run `jobs`, which are those of `sweep` that are left. Returns a line for each failure."""
    names = {number: job.folder.path.name for number, job in enumerate(jobs)}
    with new_launch(home) as launch:
        for number, job in enumerate(jobs):
            files.write_text(launch.config(number), json.dumps(job.config))
            if not job.folder.has_records():  # What an earlier attempt said is of no result.
                warnings_file(launch.logs, names[number]).unlink(missing_ok=True)
        for number in {number for group in groups for number in group.common}:
            launch.offer(number)
        entries = {group.own[0]: _entries(group, jobs) for group in groups}
        console.print(f"Each job's output goes to {home / 'logs'}")
        with _announcing(launch, jobs, console):
            try:
                launcher.run(launch, entries, [job.config for job in sweep])
            except KeyboardInterrupt:  # Only a queue's launcher lets it through.
                console.print(
                    "The submitted jobs go on. To cancel them: scancel --name=sparsetrain"
                )
                raise
        stopped, statuses = launch.stop_signal(), [launch.status(number) for number in names]
    if stopped is not None or None not in statuses:
        launch.remove()
    if stopped is not None:
        raise Interrupted(stopped)
    failures = []
    for job, status in zip(jobs, statuses, strict=True):
        log = home / "logs" / f"{job.folder.path.name}.log"
        if status != 0:
            reason = _reason(status, log, home / launch.path.name)
            failures.append(f"{job.label}: {reason}\n    Log: {log}")
    return failures


def _entries(group: Group, jobs: Sequence[PlannedJob]) -> list[Entry]:
    return [
        Entry(n, jobs[n].folder.path.name, jobs[n].sharing.most, jobs[n].sharing.memory, is_common)
        for numbers, is_common in ((group.own, False), (group.common, True))
        for n in numbers
    ]


def warnings_of(jobs: Sequence[PlannedJob], home: Path) -> list[str]:
    """A line for each distinct warning, with the jobs that gave it in this launch or an earlier."""
    labels: dict[str, list[str]] = {}
    for job in jobs:
        path = warnings_file(home / "logs", job.folder.path.name)
        logged = path.read_text("utf-8", "replace").splitlines() if path.is_file() else []
        for message in dict.fromkeys([*logged, *job.warnings]):
            labels.setdefault(message, []).append(job.label)
    return [f"{_some(these, len(jobs))}: {message}" for message, these in labels.items()]


def _some(labels: Sequence[str], total: int) -> str:
    if len(labels) == total > 1:
        return "Every job"
    return "; ".join(labels[:3]) + (f"; and {len(labels) - 3} more" if len(labels) > 3 else "")


@contextmanager
def _announcing(launch: Launch, jobs: Sequence[PlannedJob], console: Console) -> Iterator[None]:
    """Print each job as it ends, while the launcher blocks."""
    waiting, over = dict(enumerate(jobs)), threading.Event()

    def announce() -> None:
        for number in list(waiting):
            if (status := launch.status(number)) is not None:
                label, ended = waiting.pop(number).label, len(jobs) - len(waiting)
                console.print(f"{ended} of {len(jobs)} {'FAILED' if status else 'done'}: {label}")

    def watch() -> None:
        while not over.wait(max(0.5, len(waiting) / 200)):
            announce()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
        announce()


def _reason(status: int | None, log: Path, launch: Path) -> str:
    if status is None:
        return f"Its worker was killed, cancelled or out of time. The launcher's files: {launch}"
    if status < 0:
        hint = _LACK_OF_MEMORY if status == -signal.SIGKILL else "."
        return f"Killed by {signal.Signals(-status).name}{hint}"
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines() or [""]
    if "torch.distributed.elastic" in "".join(lines[-60:]):  # torchrun's own trace comes last.
        lines = [line for line in lines if line.startswith("Error: ")] or [""]
    return lines[-1].removeprefix("Error: ") or f"Exit status {status}."
