"""A researcher's code that watches, disturbs or breaks runs which share a process."""

import os
import random
import signal
from pathlib import Path

import numpy as np
import torch

from sparsetrain.errors import warn
from tests.support import toy_data

#: The events of this process, in order: a job's number for each of its steps, and "data".
events = []


def counted_data(warns: bool = False):
    events.append("data")
    if warns:
        warn("Two files were passed over.")
    return toy_data()


def fault(job, what, times=1000):
    """Make a job do `what` at its sixth step, so many times."""
    Path(f"fault-{job}").write_text(f"{what} " * times)


def eventful_rate(job: int, warmup: int = 0):
    """A constant learning rate, which commits the faults that a test has asked for."""

    def factor(step):
        if step == 5 and (path := Path(f"fault-{job}")).exists() and path.read_text():
            what, _, rest = path.read_text().partition(" ")
            path.write_text(rest)
            _FAULTS[what]()
        return 1.0

    return lambda timeline: factor


class Watcher:
    """A callback that notes each step, and the process that took it."""

    def __init__(self, job: int):
        self.job = job

    def on_step(self, view):
        events.append(self.job)
        with Path(f"processes-{self.job}").open("a") as file:
            print(os.getpid(), file=file)


class Drawer:
    """A callback that seeds Python's and NumPy's generators once, and reports a draw each step."""

    def __init__(self, job: int):
        self.job, self.is_seeded = job, False

    def on_step(self, view):
        if not self.is_seeded:
            random.seed(self.job)
            np.random.seed(self.job)
            self.is_seeded = True
        return {"draw": random.random() + np.random.rand()}


def _raising(error):
    def action():
        raise error

    return action


_FAULTS = {
    "raise": _raising(ArithmeticError("It broke.")),
    "exit": _raising(SystemExit(0)),
    "memory": _raising(torch.OutOfMemoryError("CUDA out of memory.")),
    "device": _raising(RuntimeError("CUDA error: an illegal memory access was encountered")),
    "warn": lambda: warn("This rate is odd."),
    "print": lambda: os.write(1, b"From a compiled library.\n"),
    "sigterm": lambda: signal.raise_signal(signal.SIGTERM),
    "sigkill": lambda: signal.raise_signal(signal.SIGKILL),
    "die": lambda: os._exit(0),
}
