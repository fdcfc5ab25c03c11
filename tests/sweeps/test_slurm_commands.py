"""Slurm's commands, played by shell scripts."""

import os
from pathlib import Path

import pytest

from sparsetrain.errors import UsageError
from sparsetrain.sweeps import launchers
from sparsetrain.sweeps.launch_folder import Entry, Launch


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(launchers, "_SQUEUE_PAUSES", (0, 0, 0))

    def install(name, script):
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)

    return install


def test_a_busy_controller_is_asked_again(command):
    Path("submitit").mkdir()
    Path("submitit/17_0_submitted.pkl").touch()
    slurm = launchers.make_launcher({"plugin": "submitit_slurm"})
    command("squeue", "[ -e asked ] && echo 17 && exit; touch asked; exit 1")
    assert slurm.queued([Path()]) == {"17"}
    command("squeue", "echo timed out >&2; exit 1")
    with pytest.raises(UsageError, match="timed out"):
        slurm.queued([Path()])


def test_a_large_sweep_becomes_several_arrays(command, monkeypatch):
    command("sbatch", "")
    command("scontrol", "echo 'MaxArraySize            = 2'")
    arrays = []
    monkeypatch.setattr(
        launchers.Submitit, "_launch", lambda _, task, names, **__: arrays.append(list(names))
    )
    slurm = launchers.make_launcher({"plugin": "submitit_slurm"})
    slurm.run(Launch(Path(), Path()), {n: [Entry(n, "job")] for n in range(5)}, [])
    assert arrays == [[0, 1], [2, 3], [4]]
