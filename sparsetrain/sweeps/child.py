"""`python -m sparsetrain.sweeps.child FILE`: the jobs of a sweep that this file lists."""

import gc
import importlib.util
import io
import json
import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import IO, Any
from unittest import mock

import threadpoolctl
import torch
from filelock import Timeout
from rich.console import Console

from sparsetrain.analysis.runs_report import conclude_run
from sparsetrain.base.locks import locked
from sparsetrain.base.secrets import scrubbed
from sparsetrain.cli.messages import is_first_process, make_console, noting_warnings, say
from sparsetrain.cli.statuses import exit_status
from sparsetrain.errors import Interrupted
from sparsetrain.job.binding import bind_job
from sparsetrain.sweeps.launch_folder import Entry, Launch, warnings_file
from sparsetrain.sweeps.side_by_side import QueuedJob, run_side_by_side

#: What a job would import only once it needs it.
_LATE_IMPORTS = (
    "torch._dynamo",
    "sparsetrain.sparsity.backends.cpu_layouts",
    "sparsetrain.analysis.styled_figure",
    "matplotlib.backends.backend_agg",
    "matplotlib.backends.backend_svg",
    "wandb",
)


def preload() -> None:
    """Do what every job would do first. It trains nothing and opens no GPU, so a fork is safe."""
    # Otherwise a library that asks whether there is a GPU would start CUDA's driver.
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        for module in _LATE_IMPORTS:
            importlib.import_module(module)
    if importlib.util.find_spec("pandas"):  # wandb imports it if it is there.
        importlib.import_module("pandas")
    # Numba sets itself up at its first compilation. Our own kernels would start its threads.
    importlib.import_module("numba").njit(lambda: 0)()


def adopt(environment: Mapping[str, str]) -> None:
    """Give a forked job its GPUs and threads, as if it had been started with these variables."""
    os.environ.update(environment)  # CUDA reads its variable only when the job first uses a GPU.
    threads = int(environment["OMP_NUM_THREADS"])  # This one was read at the imports.
    threadpoolctl.threadpool_limits(threads)
    torch.set_num_threads(threads)


def run(file: Path) -> int:
    """Run the jobs. The exit status is a lone job's, while several each record their own."""
    sys.stdout, sys.stderr = _Log(sys.stdout.fileno()), _Log(sys.stderr.fileno())
    content = json.loads(file.read_text(encoding="utf-8"))
    launch = Launch(file.parent, Path(content["logs"]))
    jobs = [_LoggedJob(Entry(**job), content["group"], launch) for job in content["jobs"]]
    return _status_of(jobs[0].run_alone if len(jobs) == 1 else lambda: _run_together(jobs), launch)


def _status_of(action: Callable[[], int], launch: Launch) -> int:
    """A worker passes any stop on as SIGTERM, so the log names the signal that the sweep got."""

    def with_sweeps_signal() -> int:
        try:
            return action()
        except Interrupted:
            if (number := launch.stop_signal()) is None:
                raise
            raise Interrupted(number) from None

    return exit_status(with_sweeps_signal)


def _run_together(jobs: Sequence["_LoggedJob"]) -> int:
    own_log = os.dup(sys.stdout.fileno())
    try:
        run_side_by_side(jobs)
    finally:
        _send_output_to(own_log)
    return 0


class _LoggedJob(QueuedJob):
    def __init__(self, entry: Entry, group: int, launch: Launch) -> None:
        super().__init__(entry.most, entry.memory)
        self._entry, self._group, self._launch = entry, group, launch
        self._log: IO[bytes] | None = None

    def run_alone(self) -> int:
        mark = self._launch.live_mark(self._entry.number, self._group)
        mark.touch()
        with noting_warnings(self._record_warning):
            job = bind_job(self.config())
            # A killed worker's job may still be running. Once it ends, this one has nothing to do.
            lock = self._launch.lock(self._entry.name)
            with locked(lock) if is_first_process() else nullcontext():
                job.run(make_console(), conclude_run)
        mark.unlink(missing_ok=True)
        return 0

    def config(self) -> dict[str, Any]:
        return dict(json.loads(self._launch.config(self._entry.number).read_text("utf-8")))

    def take(self) -> bool:
        number, launch = self._entry.number, self._launch
        if not launch.path.exists() or launch.status(number) is not None:
            return False
        if self._entry.is_common and not launch.take(number, self._group):
            return False
        launch.live_mark(number, self._group).touch()
        self._log = self._log or launch.log(self._entry.name).open("ab")
        return True

    def hold(self, stack: ExitStack) -> bool:
        with suppress(Timeout):
            stack.enter_context(locked(self._launch.lock(self._entry.name), timeout=0.01))
            return True
        return False

    def redirect(self) -> None:
        assert self._log is not None
        _send_output_to(self._log.fileno())

    def console(self) -> Console:
        return make_console()

    def note(self, warning: str) -> None:
        self._record_warning(warning)
        say(f"Warning: {warning}")

    def end(self, error: BaseException | None) -> None:
        """The log ends as that of a lone job would."""

        def outcome() -> int:
            if error is not None:
                raise error
            return 0

        try:
            status = _status_of(outcome, self._launch)
        except (Exception, SystemExit):
            traceback.print_exc()
            status = 1
        if not isinstance(error, Interrupted):
            self._launch.record(self._entry.number, status)
        assert self._log is not None
        self._log.close()

    def _record_warning(self, warning: str) -> None:
        if is_first_process():
            path = warnings_file(self._launch.logs, self._entry.name)
            with path.open("a", encoding="utf-8") as file:
                print(warning, file=file)


def _send_output_to(descriptor: int) -> None:
    """Also that of compiled libraries, which do not print through Python."""
    for standard in (1, 2):
        os.dup2(descriptor, standard)


class _Log(io.TextIOWrapper):
    """A job's output is stored, and the user's code or a library may print a secret."""

    def __init__(self, descriptor: int) -> None:
        stream = io.FileIO(descriptor, "w", closefd=False)
        super().__init__(stream, encoding="utf-8", errors="backslashreplace", write_through=True)

    def write(self, text: str) -> int:
        super().write(scrubbed(text))
        return len(text)


if __name__ == "__main__":
    gc.freeze()  # Walking PyTorch's modules again and again would slow a short job.
    status = run(Path(sys.argv[1]))
    gc.freeze()
    sys.exit(status)
