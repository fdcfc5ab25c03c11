"""Several runs in one process. They take turns of one step, each on a stream of its own."""

import gc
import os
import random
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from typing import Any
from unittest import mock

import numpy as np
import torch
from rich.console import Console

from sparsetrain.analysis.runs_report import conclude_run
from sparsetrain.base import accelerators, secrets
from sparsetrain.base.streams import Stream
from sparsetrain.cli.messages import printable
from sparsetrain.config.consent import needing_consent
from sparsetrain.errors import Interrupted, described
from sparsetrain.job.binding import bind_job
from sparsetrain.job.process import Process, has_failed, is_own_fault
from sparsetrain.sweeps.grouping import count_that_fits
from sparsetrain.sweeps.launch_folder import with_company
from sparsetrain.training import compiling, hardware
from sparsetrain.training.settings import TrainSettings

#: The variable by which data loaders know their share of the cores.
_JOBS_AT_ONCE = "SPARSETRAIN_JOBS"
#: PyTorch has no more streams than this, and two graphs must not be captured on one.
_CUDA_STREAMS = 32
_warning_shown_by: ContextVar[Callable[[Warning | str], None]] = ContextVar("warning_shown_by")


class QueuedJob(ABC):
    """A job that waits for a place, and where its output and its outcome go."""

    def __init__(self, most: int, memory: int | None) -> None:
        """The arguments are those of its `Sharing`."""
        self.most, self.memory = most, memory

    @abstractmethod
    def config(self) -> dict[str, Any]: ...

    @abstractmethod
    def console(self) -> Console: ...

    @abstractmethod
    def note(self, warning: str) -> None: ...

    @abstractmethod
    def end(self, error: BaseException | None) -> None:
        """Take the job's own outcome. A job that a signal stopped gets `Interrupted`."""

    @abstractmethod
    def take(self) -> bool:
        """Claim the job, unless it has gone to another process."""

    def hold(self, stack: ExitStack) -> bool:
        """Keep other processes away until `stack` closes. False means: try again later."""
        return True

    def redirect(self) -> None:  # noqa: B027
        """Send the output of the process to this job's place, for its turn."""


def run_side_by_side(jobs: Sequence[QueuedJob]) -> None:
    """Run jobs of one family, each whatever becomes of the others.

    Raises `Interrupted` once all have saved their state, and any error after which the process
    cannot go on. Jobs that have had no `end` by then are not to blame.
    """
    config, process = jobs[0].config(), Process()
    device, settings = hardware.choose_device(config["device"]), TrainSettings(**config["train"])
    with ExitStack() as stack:
        stack.enter_context(_warnings_going_to_their_runs())
        stack.enter_context(hardware.configured(device, settings, config["threads"]))
        stack.enter_context(compiling.shared())
        is_cuda = device.type == "cuda"
        free = torch.cuda.mem_get_info(device)[0] if is_cuda else 0
        for job in jobs:
            if job.memory is not None:
                job.most = count_that_fits(job.most, job.memory, free)
            job.most = min(job.most, len(jobs), _CUDA_STREAMS if is_cuda else len(jobs))
        at_once = int(os.environ.get(_JOBS_AT_ONCE, 1)) * max(job.most for job in jobs)
        stack.enter_context(mock.patch.dict(os.environ, {_JOBS_AT_ONCE: str(at_once)}))
        loop = _Loop(jobs, process, device)  # Its runs begin outside the next block's context.
        with process.interruptions.deferred():
            loop.run()
    if process.interruptions.received:
        raise Interrupted(process.interruptions.received)


class _Loop:
    def __init__(self, jobs: Sequence[QueuedJob], process: Process, device: torch.device) -> None:
        self._process, self._device = process, device
        self._waiting = deque(jobs)
        self._live: deque[_Run] = deque()
        # Freed memory is kept for the stream that used it, so a run passes its stream on.
        self._streams = [Stream(device) for _ in range(max(job.most for job in jobs))]
        self._start = _generator_states(device), copy_context()

    def run(self) -> None:
        try:
            while self._admit() or self._live:
                run = self._live[0]
                if run.take_turn():
                    self._live.rotate(-1)
                else:
                    self._settle(self._live.popleft())
                    del run
                    self._free_memory()
        finally:
            for run in self._live:
                run.abandon()

    def _free_memory(self) -> None:
        gc.collect()  # A failed run's traceback has held its tensors until now.
        if self._device.type == "cuda":  # Later stages judge by the peak whether a graph fits.
            torch.cuda.reset_peak_memory_stats(self._device)

    def _admit(self) -> bool:
        """Give the next job the next turn, if there is a place for it."""
        while self._waiting and not self._process.interruptions.received:
            jobs = [self._waiting[0], *(run.job for run in self._live)]
            if len(jobs) > min(job.most for job in jobs):
                break
            if (job := self._waiting.popleft()).take():
                stream = self._streams.pop()
                run = _Run(job, self._process, self._device, stream, *self._start)
                self._live.appendleft(run)
                return True
        return False

    def _settle(self, run: "_Run") -> None:
        """Pass an ended run's outcome on, or let it try again if others may be the cause."""
        job, error = run.job, run.error
        with run.stream.current():
            is_usable = not has_failed(self._device)  # It also waits for the run's last work.
        self._streams.append(run.stream)
        if not isinstance(error, Exception) or is_own_fault(error, job.most, self._device):
            job.end(error)
        elif is_usable:
            job.most = max(min(job.most - 1, len(self._live)), 1)
            job.console().print(
                f"{printable(described(error))}\nThe runs beside this one may be the cause, so it "
                f"resumes {with_company(job.most)}."
            )
            self._waiting.appendleft(job)
        if not is_usable:
            raise error or RuntimeError("The device has failed.")


class _Run:
    """A job in training, with all that Python and PyTorch would keep for it in its own process."""

    def __init__(
        self,
        job: QueuedJob,
        process: Process,
        device: torch.device,
        stream: Stream,
        generators: "_States",
        context: Context,
    ) -> None:
        self.job, self.stream = job, stream
        self.error: BaseException | None = None
        self._process, self._device = process, device
        # Our code seeds the global generators at each step. A user's may draw at any time.
        self._generators = generators if needing_consent(job.config()) else None
        self._context = context.copy()
        self._context.run(_warning_shown_by.set, self._show_warning)
        self._steps = self._train()
        self._warned: set[str] = set()
        self._is_new = True

    def take_turn(self) -> bool:
        """Train for a step. Returns whether the run goes on."""
        try:
            with self._turn():
                self._context.run(next, self._steps)
                if self._is_new:  # Others may use what it has set up, such as compiled code.
                    self.stream.wait()
                    self._is_new = False
        except StopIteration:
            return False
        except (Exception, Interrupted, SystemExit) as error:
            secrets.scrub_error(error)
            self.error = error
            self.abandon()  # The error may be from between its steps.
            return False
        return True

    def abandon(self) -> None:
        """Release the run's folder, wandb run and loaders, without a checkpoint."""
        with suppress(Exception, Interrupted), self._turn():
            self._context.run(self._steps.close)

    def _train(self) -> Generator[None, None, None]:
        job, process = self.job, self._process
        with ExitStack() as stack:
            while not job.hold(stack):  # To wait here would keep the other runs' locks for good.
                yield
                if signal := process.interruptions.received:
                    raise Interrupted(signal)
            yield from bind_job(job.config()).steps(job.console(), conclude_run, process, job.most)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        self.job.redirect()
        if self._generators is not None:
            _set_generators(self._generators, self._device)
        with warnings.catch_warnings():  # It makes Python forget which ones other runs have shown.
            pass
        with self.stream.current():
            yield
        if self._generators is not None:
            self._generators = _generator_states(self._device)

    def _show_warning(self, message: Warning | str) -> None:
        if (line := printable(" ".join(str(message).split()))) not in self._warned:
            self._warned.add(line)
            self.job.note(line)


@contextmanager
def _warnings_going_to_their_runs() -> Iterator[None]:
    show = warnings.showwarning

    def show_in_run(message: Warning | str, *arguments: Any, **options: Any) -> None:
        if (of_run := _warning_shown_by.get(None)) is None:
            show(message, *arguments, **options)
        else:
            of_run(message)

    with warnings.catch_warnings():
        warnings.showwarning = show_in_run
        yield


_States = tuple[Any, ...]


def _generator_states(device: torch.device) -> _States:
    own = None if device.type == "cpu" else accelerators.module_of(device).get_rng_state(device)
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), own


def _set_generators(states: _States, device: torch.device) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    if states[3] is not None:
        accelerators.module_of(device).set_rng_state(states[3], device)
