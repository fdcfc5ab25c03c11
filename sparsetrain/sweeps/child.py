"""`python -m sparsetrain.sweeps.child CONFIG LOCK WARNINGS`: one job of a sweep, as checked."""

import gc
import importlib.util
import io
import json
import os
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import threadpoolctl
import torch

from sparsetrain.analysis.runs_report import conclude_run
from sparsetrain.base.locks import locked
from sparsetrain.base.secrets import scrubbed
from sparsetrain.cli.messages import is_first_process, make_console, noting_warnings
from sparsetrain.cli.statuses import exit_status
from sparsetrain.job.binding import bind_job

#: What a job would import only once it needs it.
_LATE_IMPORTS = (
    "torch._dynamo",
    "sparsetrain.sparsity.sparse_backend",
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


def run(config: Path, lock: Path, warnings: Path) -> int:
    """Run the job, and return its exit status."""
    sys.stdout, sys.stderr = _Log(sys.stdout.fileno()), _Log(sys.stderr.fileno())
    return exit_status(lambda: _run(config, lock, warnings))


def _run(config: Path, lock: Path, warnings: Path) -> int:
    def note(message: str) -> None:
        if is_first_process():
            with warnings.open("a", encoding="utf-8") as file:
                print(message, file=file)

    with noting_warnings(note):
        job = bind_job(json.loads(config.read_text(encoding="utf-8")))
        # A killed worker's job may still be running. Once it ends, this one has nothing to train.
        with locked(lock) if is_first_process() else nullcontext():
            job.run(make_console(), conclude_run)
    return 0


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
    status = run(*map(Path, sys.argv[1:]))
    gc.freeze()
    sys.exit(status)
