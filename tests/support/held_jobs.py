"""Jobs that train slowly for as long as a test needs to catch them at it."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from sparsetrain.analysis import load_runs
from tests.support import TOY, run
from tests.support.run_files import assert_same_run

SWEEP = [sys.executable, "-m", "sparsetrain.sweep"]
HELD = (
    *(*TOY, "model.width=0.05", "train.steps=200", "train.eval_every=100it", "method=rigl"),
    *("train.backend=masked", "wandb.mode=disabled", "checkpoint.seconds=0.4", "schedule=constant"),
    *("schedule._target_=tests.support.held_jobs.held_rate", "+schedule.job=${seed}"),
)


def held_rate(job: int, warmup: int = 0):
    def factor(step):
        if step == 10:
            Path(f"pids-{job}").write_text(f"{os.getpid()} {os.getppid()}")
        if step >= 10 and Path(f"hold-{job}").exists():
            time.sleep(0.5)
        return 1.0

    return lambda timeline: factor


def hold(*jobs):
    for job in jobs:
        Path(f"hold-{job}").touch()


def release():
    for path in Path().glob("hold-*"):
        path.unlink()


def pids(job):
    """The process of a job that has reached step 10, and its parent. Empty before that."""
    path = Path(f"pids-{job}")
    return [int(each) for each in path.read_text().split()] if path.exists() else []


def folder_of(seed, home="sweep"):
    (folder,) = Path(home).glob(f"train-*-seed{seed}-*")
    return folder


def log_of(seed, home="sweep"):
    (log,) = Path(home).glob(f"logs/*-seed{seed}-*.log")
    return log.read_text()


def assert_as_if_undisturbed(seed):
    (found,) = load_runs(folder_of(seed))
    assert found.finished
    assert_same_run(
        found.path, run(*HELD, f"seed={seed}", "checkpoint.every=null", out=f"ref{seed}")
    )


@contextmanager
def sweeping(*overrides):
    command = [*SWEEP, *HELD, *overrides, "out=sweep"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            release()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, 9)
