"""What a launcher's worker does with a job: run it as a child process, and record how it ended."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

from filelock import Timeout

from sparsetrain.locks import locked

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Launch:
    """The folder through which a sweep and its workers talk. A job goes by its number."""

    path: Path
    logs: Path

    def config(self, job: int) -> Path:
        return self.path / f"{job}.json"

    def status(self, job: int) -> int | None:
        with suppress(FileNotFoundError, ValueError):
            return int((self.path / f"{job}.status").read_text())
        return None

    def record(self, job: int, status: int) -> None:
        (self.path / f"{job}.status").write_text(str(status))

    def stop(self, number: int, _frame: object = None) -> None:
        """Also a signal handler: running jobs save a checkpoint, and no others start."""
        with suppress(FileNotFoundError):
            (self.path / f"stop-{number}").touch()

    def stop_signal(self) -> int | None:
        stops = (n for n in (signal.SIGINT, signal.SIGTERM) if (self.path / f"stop-{n}").exists())
        return next(stops, None)


@dataclass(frozen=True)
class Task:
    """Hydra's task function. Its config holds only the job's number and name."""

    launch: Launch
    ranks: int
    working_directory: Path

    def _run(self, job: Any, environment: Mapping[str, str], ends: Callable[[], bool]) -> int:
        launcher = [sys.executable, "-m"]
        if self.ranks > 1:
            launcher += ["torch.distributed.run", f"--nproc-per-node={self.ranks}", "--standalone"]
            launcher += ["--local-addr=127.0.0.1", "-m"]
        paths = (self.launch.config(job.number), self.launch.logs / f".{job.name}.lock")
        with (self.launch.logs / f"{job.name}.log").open("ab") as log:
            child = subprocess.Popen(
                [*launcher, "sparsetrain.sweeps.child", *paths],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.working_directory,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **environment},
            )
        while child.poll() is None and not ends():
            time.sleep(_POLL_SECONDS)
        child.terminate()  # If it still runs, it saves a checkpoint.
        return child.wait()


@dataclass(frozen=True)
class LocalTask(Task):
    slots: list[dict[str, str]]
    """For each worker, the variables that give it its own GPUs and share of the cores."""
    slot_locks: Path
    sweep_process: int

    def __call__(self, job: Any) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.launch.stop)
        if self._must_stop():
            return
        with self._free_slot() as environment:
            status = self._run(job, environment, self._must_stop)
        if status == 0 or not self._must_stop():
            self.launch.record(job.number, status)

    def _must_stop(self) -> bool:
        orphaned = self.sweep_process not in (os.getpid(), os.getppid())
        return orphaned or self.launch.stop_signal() is not None

    @contextmanager
    def _free_slot(self) -> Iterator[dict[str, str]]:
        # They are on this machine's own disk, since a cluster's shared one may have no locks.
        with ExitStack() as stack:
            for index in cycle(range(len(self.slots))):
                with suppress(Timeout):
                    stack.enter_context(locked(self.slot_locks / str(index), timeout=0))
                    break
            yield self.slots[index]


@dataclass(frozen=True)
class SubmititTask(Task):
    """submitit requeues on SIGUSR2 and ignores SIGTERM. The child must save its state first."""

    environment: dict[str, str]

    def __call__(self, job: Any) -> None:
        received: list[int] = []
        with ExitStack() as stack:
            for number in (signal.SIGTERM, signal.SIGUSR2):
                theirs = signal.signal(number, lambda number, _: received.append(number))
                stack.callback(signal.signal, number, theirs)
            # Slurm signals every process of a job. The child inherits this mask.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            status = self._run(job, self.environment, lambda: bool(received or signal.sigpending()))
            if status == 0:
                signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Discards a pending one.
        if status != 0 and signal.SIGUSR2 in received:
            signal.raise_signal(signal.SIGUSR2)
        while status != 0 and received:  # To return would mark a preempted job as done.
            signal.pause()
        self.launch.record(job.number, status)
