"""What a launcher's worker does with a group of jobs: run them in child processes."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from filelock import Timeout

from sparsetrain.base import files
from sparsetrain.base.locks import locked
from sparsetrain.sweeps.job_server import POLL_SECONDS, ServerLostError, run_job
from sparsetrain.sweeps.launch_folder import Entry, Launch, with_company

Groups = Mapping[int, Sequence[Entry]]
"""The jobs that may share a process, by the number of their first."""
#: Runs a process from its file, with its output in a log, and returns its exit status.
_Start = Callable[[Path, Path], int]


@dataclass(frozen=True)
class Worker:
    """Hydra's task function. Its config holds only a group's number."""

    launch: Launch
    groups: Groups
    ranks: int
    working_directory: Path

    def left(self, group: int) -> list[Entry]:
        """The jobs that have not ended, and that no other group has taken."""
        if not self.launch.path.exists():  # The worker has outlived its sweep.
            return []
        return [
            job
            for job in self.groups[group]
            if self.launch.status(job.number) is None
            if not job.is_common or self.launch.is_open_to(job.number, group)
        ]

    def work(self, group: int, start: _Start, must_stop: Callable[[], bool]) -> None:
        """Run the group's jobs until each has ended.

        Nothing tells which job made a shared process crash. So those that it was running resume
        with half as many at a time, and only a job that has a process to itself can be blamed.
        """
        most = {job.number: job.most for job in self.groups[group]}
        while (left := self.left(group)) and not must_stop():
            together = [replace(job, most=most[job.number]) for job in left if most[job.number] > 1]
            if len(together) > 1:
                status = self._run_together(group, together, start)
                if not must_stop():
                    most |= self._after_crash(group, together, status)
            elif not (job := left[0]).is_common or self.launch.take(job.number, group):
                status = self._run_alone(group, job, start)
                if status == 0 or not must_stop():
                    self.launch.record(job.number, status)

    def _run_alone(self, group: int, job: Entry, start: _Start) -> int:
        status = start(self._described(group, [job]), log := self.launch.log(job.name))
        if status != 0 or not self.launch.live_mark(job.number, group).exists():
            return status
        with log.open("a", encoding="utf-8") as output:
            output.write("\nError: Its process exited with status 0 before the run had finished.\n")
        return 1

    def _run_together(self, group: int, jobs: Sequence[Entry], start: _Start) -> int:
        """The process records each job's status itself."""
        for job in jobs:
            self.launch.live_mark(job.number, group).unlink(missing_ok=True)
        self.launch.process_log(group).write_bytes(b"")
        return start(self._described(group, jobs), self.launch.process_log(group))

    def _after_crash(self, group: int, jobs: Sequence[Entry], status: int) -> dict[int, int]:
        """The new `most` of each job that the process left unfinished, if it left any."""
        numbers = {job.number for job in self.left(group)}
        left = [job for job in jobs if job.number in numbers]
        live = [job for job in left if self.launch.live_mark(job.number, group).exists()]
        output = self.launch.process_log(group).read_text("utf-8", "replace") if live else ""
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        most = {job.number: max(min(job.most, len(live)) // 2, 1) for job in live}
        for job in live:
            with self.launch.log(job.name).open("a", encoding="utf-8") as log:
                log.write(f"{output}The process that this job shared has ended, with {how}. ")
                log.write(f"The job resumes {with_company(most[job.number])}.\n")
        # If it died before it reached any of them, each shows why when it runs alone.
        return most or {job.number: 1 for job in left}

    def _described(self, group: int, jobs: Sequence[Entry]) -> Path:
        content = {"logs": str(self.launch.logs), "group": group, "jobs": list(map(asdict, jobs))}
        files.write_text(path := self.launch.process_file(group), json.dumps(content))
        return path

    def _run(
        self, file: Path, log: Path, environment: Mapping[str, str], ends: Callable[[], bool]
    ) -> int:
        """Run the process in a new interpreter, and return its exit status."""
        launcher = [sys.executable, "-m"]
        if self.ranks > 1:
            launcher += ["torch.distributed.run", f"--nproc-per-node={self.ranks}", "--standalone"]
            launcher += ["--local-addr=127.0.0.1", "-m"]
        with log.open("ab") as output:
            child = subprocess.Popen(
                [*launcher, "sparsetrain.sweeps.child", file],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.working_directory,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **environment},
            )
        while child.poll() is None and not ends():
            time.sleep(POLL_SECONDS)
        child.terminate()  # If it still runs, it saves a checkpoint.
        return child.wait()


@dataclass(frozen=True)
class LocalWorker(Worker):
    slots: list[dict[str, str]]
    """For each worker, the variables that give it its own GPUs and share of the cores."""
    slot_locks: Path
    sweep_process: int
    server: bytes | None = None
    """The address of the server that forks the jobs. Without one, each starts anew."""

    def __call__(self, job: Any) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.launch.stop)
        if self._must_stop():
            return
        with self._free_slot() as environment:
            self.work(job.number, partial(self._start, environment), self._must_stop)

    def _start(self, environment: Mapping[str, str], file: Path, log: Path) -> int:
        if self.server is not None:
            with suppress(ServerLostError):
                return run_job(self.server, file, log, environment, self._must_stop)
            if self._must_stop():
                return -signal.SIGTERM
            with log.open("a", encoding="utf-8") as output:
                output.write(
                    "The process that forks the jobs has died, so this job starts on its own.\n"
                )
        # It waits for a forked attempt, if that still runs, and resumes from where that ended.
        return self._run(file, log, environment, self._must_stop)

    def _must_stop(self) -> bool:
        orphaned = self.sweep_process not in (os.getpid(), os.getppid())
        return orphaned or self.launch.stop_signal() is not None

    @contextmanager
    def _free_slot(self) -> Iterator[dict[str, str]]:
        # The locks are on this machine's own disk, since a cluster's shared one may have none.
        with ExitStack() as stack:
            for index in cycle(range(len(self.slots))):
                with suppress(Timeout):
                    stack.enter_context(locked(self.slot_locks / str(index), timeout=0))
                    break
            yield self.slots[index]


@dataclass(frozen=True)
class SubmititWorker(Worker):
    """submitit requeues on SIGUSR2 and ignores SIGTERM. The child must save its state first."""

    environment: dict[str, str]

    def __call__(self, job: Any) -> None:
        received: list[int] = []

        def is_signalled() -> bool:
            return bool(received or signal.sigpending())

        with ExitStack() as stack:
            for number in (signal.SIGTERM, signal.SIGUSR2):
                theirs = signal.signal(number, lambda number, _: received.append(number))
                stack.callback(signal.signal, number, theirs)
            # Slurm signals every process of a job. The child inherits this mask.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            start = partial(self._run, environment=self.environment, ends=is_signalled)
            self.work(job.number, start, is_signalled)
            if is_done := not self.left(job.number):
                signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Discards a pending one.
        if not is_done and signal.SIGUSR2 in received:
            signal.raise_signal(signal.SIGUSR2)
        while not is_done and received:  # To return would mark a preempted job as done.
            signal.pause()
