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

from sparsetrain.base.locks import locked
from sparsetrain.sweeps.job_server import POLL_SECONDS, ServerLostError, run_job
from sparsetrain.sweeps.launch_folder import Launch, warnings_file


@dataclass(frozen=True)
class Worker:
    """Hydra's task function. Its config holds only the job's number and name."""

    launch: Launch
    ranks: int
    working_directory: Path

    def _run(self, job: Any, environment: Mapping[str, str], ends: Callable[[], bool]) -> int:
        """Run the job in a new interpreter, and return its exit status."""
        launcher = [sys.executable, "-m"]
        if self.ranks > 1:
            launcher += ["torch.distributed.run", f"--nproc-per-node={self.ranks}", "--standalone"]
            launcher += ["--local-addr=127.0.0.1", "-m"]
        with self._log(job).open("ab") as log:
            child = subprocess.Popen(
                [*launcher, "sparsetrain.sweeps.child", *self._arguments(job)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.working_directory,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **environment},
            )
        while child.poll() is None and not ends():
            time.sleep(POLL_SECONDS)
        child.terminate()  # If it still runs, it saves a checkpoint.
        return child.wait()

    def _arguments(self, job: Any) -> tuple[Path, Path, Path]:
        lock = self.launch.logs / f".{job.name}.lock"
        return self.launch.config(job.number), lock, warnings_file(self.launch.logs, job.name)

    def _log(self, job: Any) -> Path:
        return self.launch.logs / f"{job.name}.log"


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
            if self.server is None:
                status = self._run(job, environment, self._must_stop)
            else:
                status = self._run_forked(job, environment, self.server)
        if status == 0 or not self._must_stop():
            self.launch.record(job.number, status)

    def _run_forked(self, job: Any, environment: Mapping[str, str], server: bytes) -> int:
        with suppress(ServerLostError):
            return run_job(
                server, self._arguments(job), self._log(job), environment, self._must_stop
            )
        if self._must_stop():
            return -signal.SIGTERM
        with self._log(job).open("a", encoding="utf-8") as log:
            log.write("The process that forks the jobs has died, so this job starts on its own.\n")
        # It waits for the first attempt, if that still runs, and resumes from where that ended.
        return self._run(job, environment, self._must_stop)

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
