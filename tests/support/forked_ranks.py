"""Ranks that are forked from one server, which spares each of them the import of PyTorch."""

import gc
import multiprocessing
import os
import sys

from tests.support.processes import free_port

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["sparsetrain.run", "torch._dynamo", "matplotlib.figure", "numba"])


def start_ranks(count, function, *arguments):
    """Each calls `function` in the environment that torchrun gives, and prints to rankN.log."""
    shared = {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    environment = {**os.environ, **shared, "GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        _FORKS.Process(target=_as_rank, args=(rank, environment, function, arguments), daemon=True)
        for rank in range(count)
    ]
    for process in processes:
        process.start()
    return processes


def run_ranks(count, function, *arguments):
    processes = start_ranks(count, function, *arguments)
    for process in processes:
        process.join(300)
    assert [process.exitcode for process in processes] == [0] * count


def _as_rank(rank, environment, function, arguments):
    gc.freeze()  # A collection would otherwise copy every page of the server's imports.
    own = {"RANK": rank, "LOCAL_RANK": rank}
    os.environ.update({key: str(value) for key, value in (environment | own).items()})
    with open(f"rank{rank}.log", "w") as sys.stdout:  # noqa: PTH123
        sys.exit(function(*arguments))
