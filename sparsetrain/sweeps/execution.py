"""Running the planned jobs, each whatever becomes of the others."""

import json
import signal
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from sparsetrain.analysis.runs_report import conclude_run
from sparsetrain.base import files, secrets
from sparsetrain.cli.messages import explain, noting_warnings
from sparsetrain.errors import Interrupted
from sparsetrain.job.binding import bind_job
from sparsetrain.sweeps.launch_folder import Launch, new_launch, warnings_file
from sparsetrain.sweeps.launchers import Launcher
from sparsetrain.sweeps.planning import PlannedJob


def run_in_this_process(jobs: Sequence[PlannedJob], console: Console) -> list[str]:
    """Run the jobs one after another, and return a line for each failure."""
    failures = []
    for number, job in enumerate(jobs, 1):
        console.print(f"Job {number} of {len(jobs)}: {job.label}")
        try:
            with noting_warnings(job.warnings.append), secrets.scrubbing_errors():
                bind_job(job.config).run(console, conclude_run)
        except Exception as error:
            if explain(error) is None:
                traceback.print_exc()
            failures.append(f"{job.label}: {explain(error) or repr(error)}")
    return failures


def run_in_workers(
    jobs: Sequence[PlannedJob],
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
        console.print(f"Each job's output goes to {home / 'logs'}")
        with _announcing(launch, jobs, console):
            try:
                launcher.run(launch, names, [job.config for job in sweep])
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
        hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        return f"Killed by {signal.Signals(-status).name}{hint}."
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines() or [""]
    if "torch.distributed.elastic" in "".join(lines[-60:]):  # torchrun's own trace comes last.
        lines = [line for line in lines if line.startswith("Error: ")] or [""]
    return lines[-1].removeprefix("Error: ") or f"Exit status {status}."
