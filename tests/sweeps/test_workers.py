import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from sparsetrain import sweep
from sparsetrain.base import files
from sparsetrain.sparsity.parts import scores
from sparsetrain.sweeps import launchers
from tests.support import QUICK
from tests.support.held_jobs import (
    HELD,
    assert_as_if_undisturbed,
    folder_of,
    hold,
    log_of,
    pids,
    release,
    sweeping,
)
from tests.support.processes import wait_for
from tests.support.run_files import file_contents

pytestmark = pytest.mark.slow


def has_checkpoint(seed):
    return any(Path("sweep").glob(f"*-seed{seed}-*/stages/train/checkpoint-*"))


def test_a_killed_job_and_a_failing_one_stop_no_other(capsys):
    cases = "cases:\n  - seed: 0,1\n  - {seed: 2, optim.lr: 1e12}\n"
    files.write_text(Path("mine/sweep/three.yaml"), cases)
    chosen = ("--config-dir", "mine", "+sweep=three")
    hold(0)
    with sweeping(*chosen, "launcher.n_jobs=2") as process:
        wait_for(lambda: pids(0) and has_checkpoint(0), process)
        os.kill(pids(0)[0], signal.SIGKILL)
        output, error = process.communicate()
    assert process.returncode == 1
    assert "2 of 3 jobs failed" in error
    assert "seed=0: Killed by SIGKILL" in error
    assert "optim.lr=1000000000000.0: The loss became non-finite" in error
    logs = [line.removeprefix("    Log: ") for line in error.splitlines() if "Log: " in line]
    assert [Path(log).is_file() for log in logs] == [True, True]
    assert "done: seed=1" in output
    assert "Failed: seed=0" in Path("sweep/report.html").read_text()

    finished = file_contents(folder_of(1))
    assert sweep.main([*HELD, *chosen, "out=sweep", "--dry-run"]) == 0
    listed = capsys.readouterr().out
    assert (listed.count("partial, 0 of 1 stages"), listed.count(" finished ")) == (2, 1)
    assert sweep.main([*HELD, "seed=0,1", "out=sweep", "launcher.n_jobs=1"]) == 0
    assert file_contents(folder_of(1)) == finished
    assert log_of(1).count("train: done") == 1
    assert "resuming from step" in log_of(0)
    assert_as_if_undisturbed(0)


def test_an_interrupted_sweep_saves_its_jobs_and_resumes_them(capsys):
    hold(0, 1)
    with sweeping("seed=0,1,2", "launcher.n_jobs=2", "checkpoint.seconds=999") as process:
        wait_for(lambda: pids(0) and pids(1), process)
        os.killpg(process.pid, signal.SIGINT)  # As a terminal's Ctrl-C does.
        error = process.communicate()[1]
    assert process.returncode == 130
    assert "Run the same command again" in error
    assert "Traceback" not in error
    assert [has_checkpoint(seed) for seed in range(3)] == [True, True, False]
    assert "Stopped by SIGINT" in log_of(0)
    assert sweep.main([*HELD, "seed=0,1,2", "out=sweep", "launcher=basic"]) == 0
    assert capsys.readouterr().out.count("resuming from step") == 2
    assert_as_if_undisturbed(1)


@pytest.mark.parametrize("victim", ["server", "worker"])
def test_a_killed_worker_loses_no_job(victim):
    hold(0, 1)
    with sweeping("seed=0,1", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2") as process:
        wait_for(lambda: pids(0) and pids(1), process)
        children = psutil.Process(process.pid).children()
        workers = [each.pid for each in children if "LokyProcess" in " ".join(each.cmdline())]
        os.kill(pids(0)[1] if victim == "server" else workers[0], signal.SIGKILL)
        release()
        error = process.communicate()[1]
    assert process.returncode == 0, error
    for seed in (0, 1):
        assert_as_if_undisturbed(seed)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SPARSETRAIN_TEST_KILLS", 1))))
def test_a_sweep_survives_sigkill_at_random_moments(seed):
    """First one of its processes is killed, and then all of them. Set the variable for more."""
    chance, line = random.Random(seed), ("seed=0,1,2", "launcher.n_jobs=2")
    with sweeping(*line) as process:
        wait_for(lambda: any(Path("sweep").glob("logs/*.log")), process)
        time.sleep(chance.uniform(0, 1.5))
        with suppress(psutil.Error):
            chance.choice([main := psutil.Process(process.pid), *main.children(True)]).kill()
        time.sleep(chance.uniform(0, 1.5))
    assert sweep.main([*HELD, *line, "out=sweep"]) == 0
    assert not list(Path("sweep").glob(".launch-*"))
    for job in range(3):
        assert_as_if_undisturbed(job)


def test_forked_jobs_share_no_state_and_have_their_slots_variables(own_code, monkeypatch):
    files.write_text(
        Path("my_probe.py"),
        "import os, torch\n"
        "def rate(job, warmup):\n"
        "    with open(f'seen-{job}', 'w') as file:\n"
        "        print(hasattr(torch, 'mark'), os.environ.get('GPU'), file=file, end=' ')\n"
        "        print(torch.get_num_threads(), os.getppid(), os.getpid(), file=file)\n"
        "    if 'GPU' in os.environ:\n"
        "        torch.left_open = open(f'open-{job}', 'w')\n"
        "        torch.left_open.write('flushed')\n"
        "        torch.mark = True\n"
        "    return lambda timeline: lambda step: 1.0\n",
    )
    slot = {"GPU": "7", "OMP_NUM_THREADS": "2"}
    monkeypatch.setattr(launchers.Joblib, "slots", lambda *_: [slot])
    probe = ("schedule=constant", "schedule._target_=my_probe.rate", "+schedule.job=${seed}")
    assert sweep.main([*QUICK, *probe, "seed=0,1"]) == 0
    first, second = (Path(f"seen-{job}").read_text().split() for job in (0, 1))
    assert first[:4] == second[:4] == ["False", "7", "2", first[3]]
    assert first[4] != second[4]
    assert Path("open-0").read_text() == "flushed"
    assert not psutil.pid_exists(int(first[3]))


def test_what_is_loaded_before_a_fork_starts_no_gpu_driver_and_no_thread():
    program = (
        "import threading, torch\n"
        "torch._C._cuda_getDeviceCount = torch._C._cuda_init = None\n"
        "from sparsetrain.sweeps import child\n"
        "child.preload()\n"
        "from numba.np.ufunc import parallel\n"
        "assert threading.active_count() == 1 and not parallel._is_initialized\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_check_scores_once_and_the_job_does_all_iterations(monkeypatch):
    scored, evaluate = [], scores.evaluate
    monkeypatch.setattr(scores, "evaluate", lambda *both: scored.append(1) or evaluate(*both))
    assert sweep.main([*QUICK, "method=synflow", "method.iterations=20", "launcher=basic"]) == 0
    assert len(scored) == 1 + 20


@pytest.mark.parametrize(
    ("gpus", "settings", "jobs", "expected"),
    [
        (None, {}, 20, [(None, "1")] * 8),
        (None, {}, 2, [(None, "4")] * 2),
        (None, {"n_jobs": 3}, 20, [(None, "2")] * 3),
        (None, {"ranks": 4}, 20, [(None, "1")] * 2),
        ("2,3,5,7", {}, 20, [(gpu, "2") for gpu in "2357"]),
        ("2,3,5,7", {"ranks": 2}, 20, [("2,3", "2"), ("5,7", "2")]),
        ("4,6", {"n_jobs": 4}, 20, [(gpu, "2") for gpu in "4646"]),
    ],
)
def test_workers_share_out_eight_cores_and_the_gpus(gpus, settings, jobs, expected, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus or "")
    monkeypatch.setattr(launchers.joblib, "cpu_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus.split(",")))
    launcher = launchers.make_launcher({"plugin": "joblib", **settings})
    slots = launcher.slots([{"device": "auto", "threads": None}] * jobs)
    assert [(s.get("CUDA_VISIBLE_DEVICES"), s["OMP_NUM_THREADS"]) for s in slots] == expected
