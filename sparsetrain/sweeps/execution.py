"""Running the planned jobs, each whatever becomes of the others."""

import json
import shutil
import signal
import tempfile
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from sparsetrain.analysis.runs_report import conclude_run
from sparsetrain.base import files
from sparsetrain.cli.messages import explain
from sparsetrain.errors import Interrupted
from sparsetrain.job.binding import bind_job
from sparsetrain.sweeps.launchers import Launcher
from sparsetrain.sweeps.planning import PlannedJob
from sparsetrain.sweeps.worker import Launch

_LAUNCH_PREFIX = ".launch-"


def run_in_this_process(jobs: Sequence[PlannedJob], console: Console) -> list[str]:
    """Run the jobs one after another, and return a line for each failure."""
    failures = []
    for number, job in enumerate(jobs, 1):
        console.print(f"Job {number} of {len(jobs)}: {job.label}")
        try:
            bind_job(job.config).run(console, conclude_run)
        except Exception as error:
            if explain(error) is None:
                traceback.print_exc()
            failures.append(f"{job.label}: {explain(error) or repr(error)}")
    return failures


def earlier_launches(home: Path) -> list[Path]:
    return list(home.glob(f"{_LAUNCH_PREFIX}*"))


def run_in_workers(
    jobs: Sequence[PlannedJob],
    sweep: Sequence[PlannedJob],
    launcher: Launcher,
    home: Path,
    console: Console,
) -> list[str]:
    """Run `jobs`, which are those of `sweep` that are left. Returns a line for each failure."""
    (home / "logs").mkdir(parents=True, exist_ok=True)
    path = Path(tempfile.mkdtemp(prefix=_LAUNCH_PREFIX, dir=home))
    launch = Launch(path.absolute(), (home / "logs").absolute())
    for number, job in enumerate(jobs):
        files.write_text(launch.config(number), json.dumps(job.config))
    console.print(f"Each job's output goes to {home / 'logs'}")
    names = {number: job.folder.path.name for number, job in enumerate(jobs)}
    with _announcing(launch, jobs, console):
        try:
            launcher.run(launch, names, [job.config for job in sweep])
        except KeyboardInterrupt:  # Only a queue's launcher lets it through.
            console.print("The submitted jobs go on. To cancel them: scancel --name=sparsetrain")
            raise
    stopped, statuses = launch.stop_signal(), [launch.status(number) for number in names]
    if stopped is not None or None not in statuses:
        shutil.rmtree(launch.path, ignore_errors=True)
    if stopped is not None:
        raise Interrupted(stopped)
    failures = []
    for job, status in zip(jobs, statuses, strict=True):
        log = home / "logs" / f"{job.folder.path.name}.log"
        if status != 0:
            failures.append(f"{job.label}: {_reason(status, log, path)}\n    Log: {log}")
    return failures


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
