import os
import signal
import subprocess
from pathlib import Path

import pytest

from sparsetrain import sweep
from sparsetrain.analysis import load_runs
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

pytestmark = pytest.mark.slow

LOCAL = ("launcher=submitit_local",)
SLURM = ("launcher=submitit_slurm", "launcher.gpus_per_node=null", "launcher.cpus_per_task=1")
NO_TIMED_CHECKPOINT = "checkpoint.seconds=999"


def slurm_job(seed):
    variables = Path(f"/proc/{pids(seed)[0]}/environ").read_text().split("\0")
    return dict(each.partition("=")[::2] for each in variables)


@pytest.mark.parametrize(
    "how",
    [
        "local",
        pytest.param("time limit", marks=pytest.mark.slurm),
        pytest.param("preemption", marks=pytest.mark.slurm),
    ],
)
def test_a_requeued_job_resumes_from_its_checkpoint(how):
    """Without Slurm, the two runs are side by side in one job, so both are requeued."""
    hold(0)
    launcher = (*LOCAL, "launcher.side_by_side=2") if how == "local" else SLURM
    with sweeping("seed=0,1", NO_TIMED_CHECKPOINT, *launcher) as process:
        wait_for(lambda: pids(0) and (how != "local" or pids(1)), process)
        if how == "local":
            assert pids(0) == pids(1)
            os.kill(pids(0)[1], signal.SIGUSR2)
        else:
            job = slurm_job(0)
            assert job["SLURM_ARRAY_TASK_COUNT"] == "2"
            ending = (
                ["scancel", "--signal=USR2"] if how == "time limit" else ["scontrol", "requeue"]
            )
            subprocess.run([*ending, f"{job['SLURM_ARRAY_JOB_ID']}_0"], check=True)
        wait_for(lambda: "A checkpoint is saved" in log_of(0), process)
        release()
        error = process.communicate()[1]
    assert process.returncode == 0, error
    assert "resuming from step" in log_of(0)
    assert ("resuming" in log_of(1)) == (how == "local")
    assert_as_if_undisturbed(0)


@pytest.mark.parametrize("launcher", [LOCAL, pytest.param(SLURM, marks=pytest.mark.slurm)])
def test_a_job_can_have_several_ranks(launcher, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert sweep.main([*HELD, "train.steps=20", *launcher, "launcher.ranks=2", "out=sweep"]) == 0
    (run,) = load_runs("sweep")
    assert (run.finished, run.config["environment"]["ranks"]) == (True, 2)


@pytest.mark.slurm
def test_launching_again_waits_for_the_queue_instead_of_submitting_twice():
    hold(0)
    with sweeping(*SLURM) as process:
        wait_for(lambda: pids(0), process)
        process.send_signal(signal.SIGINT)
        assert "The submitted jobs go on" in process.communicate()[0]
        with sweeping(*SLURM) as again:
            assert "Waiting for an earlier launch" in again.stdout.readline()
            release()
            assert "1 finished, 0 to run" in again.communicate()[0]
    assert (folder_of(0) / "report.html").exists()


@pytest.mark.slurm
def test_a_refusal_by_slurm_is_explained(capsys):
    assert sweep.main([*HELD, *SLURM, "launcher.partition=nowhere", "out=sweep"]) == 1
    assert "invalid partition" in capsys.readouterr().err.lower()
