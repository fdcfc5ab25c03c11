"""Reading batches in worker processes."""

import atexit
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils import data as torch_data

from sparsetrain.base.torch_internals.loaders import stop_loader_workers
from sparsetrain.base.torch_internals.tensors import map_leaves
from sparsetrain.data.dataset import Batch
from sparsetrain.errors import UsageError

_MOST_DEFAULT_WORKERS = 16
#: The devices that can copy from page-locked memory while the host goes on.
_PINNING = ("cuda", "xpu")


def loaded_batches(
    read: Callable[[list[int]], Batch],
    indices: Sequence[Tensor],
    workers: int | None,
    device: torch.device,
) -> Iterator[Batch]:
    """Yield `read(batch)` on the device, for each tensor of `indices` in order."""
    workers = _default_workers() if workers is None else workers
    workers = min(workers, len(indices)) if len(indices) > 1 else 0
    start_method = _start_method() if workers else None
    if start_method == "spawn":  # Plain pickle refuses lambdas, and classes from a notebook.
        import joblib  # Slow to import.

        read = joblib.wrap_non_picklable_objects(read, keep_wrapper=False)
    loader = torch_data.DataLoader(
        _Reader(read),
        batch_size=None,
        sampler=[batch.tolist() for batch in indices],
        collate_fn=_unchanged,
        num_workers=workers,
        multiprocessing_context=start_method,
        pin_memory=device.type in _PINNING,
        worker_init_fn=_leave_signals_to_the_trainer,
        generator=torch.Generator(),  # Otherwise the loader draws from the global one.
    )
    batches = iter(loader)
    # A traceback keeps this generator alive until Python exits. Python would then send its workers
    # SIGTERM, which they ignore, and wait for them for ever.
    stop = atexit.register(partial(stop_loader_workers, batches))
    try:
        for loaded in batches:
            if isinstance(loaded, UsageError):
                raise loaded
            yield moved(loaded, device)
    finally:
        atexit.unregister(stop)
        stop()


def moved(batch: Batch, device: torch.device) -> Batch:
    """Move each part of a batch that has a `to` method, such as a tokenizer's output or a graph."""

    def move(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=device.type in _PINNING)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_leaves(move, batch)


@dataclass(frozen=True, eq=False)
class _Reader(torch_data.Dataset[Batch]):
    read: Callable[[list[int]], Batch]

    def __getitem__(self, indices: list[int]) -> Batch:
        try:
            return self.read(indices)
        except UsageError as error:
            return error  # Raised here, it would reach the user wrapped in a traceback.


def _unchanged(batch: Batch) -> Batch:
    return batch


def _start_method() -> str:
    """Fork on Linux, unless the program has asked for spawning.

    Workers start anew for each pass over a split. Under Python 3.14's default, each of them would
    then import PyTorch and receive a copy of the dataset.
    """
    must_spawn = sys.platform != "linux" or multiprocessing.get_start_method(True) == "spawn"
    return "spawn" if must_spawn else "fork"


def _default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Set by torchrun, and by a sweep that runs several jobs at once.
    ranks, jobs = (
        int(os.environ.get(name, 1)) for name in ("LOCAL_WORLD_SIZE", "SPARSETRAIN_JOBS")
    )
    share = (cores or 1) // (ranks * jobs)
    return max(1, min(share, _MOST_DEFAULT_WORKERS))


def _leave_signals_to_the_trainer(_worker: int) -> None:
    """Make a worker ignore the signals on which the trainer saves a checkpoint.

    Terminals and job schedulers signal every process, and a dead worker would abort the trainer.
    """
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
