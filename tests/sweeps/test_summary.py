"""What a sweep says at its end, and what it leaves behind."""

import errno
import os
from pathlib import Path

import pytest

from sparsetrain import sweep
from sparsetrain.base import files
from sparsetrain.sweeps import launch_folder
from tests.support import QUICK, run
from tests.support.run_files import stages

WARNER = """
import warnings
def rate(job, warmup=0):
    def factor(step):
        if step == 5:
            warnings.warn("Said by all.")
            if job == 1:
                warnings.warn("Said by\\none.")
        return 1.0
    return lambda timeline: factor
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("default:Said by")
@pytest.mark.parametrize("launcher", ["launcher=basic", "launcher.n_jobs=1"])
def test_the_summary_and_the_report_show_the_jobs_warnings(launcher, own_code, monkeypatch, capsys):
    files.write_text(Path("my_warner.py"), WARNER)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.environ["PYTHONPATH"], str(Path.cwd())]))
    warner = ("schedule=constant", "schedule._target_=my_warner.rate", "+schedule.job=${seed}")
    expected = ["Every job: Said by all.", "seed=1: Said by one."]
    for _ in range(1 if launcher == "launcher=basic" else 2):  # A log outlasts its launch.
        assert sweep.main([*QUICK, *warner, "seed=0,1", launcher, "out=grid"]) == 0
        summary = capsys.readouterr().err.partition("The jobs' warnings:\n")[2]
        assert [line.strip() for line in summary.splitlines()] == expected
        assert all(line in Path("grid/report.html").read_text() for line in expected)


@pytest.mark.slow
def test_the_report_counts_a_job_that_diverged(capsys):
    line = [*QUICK, "optim.lr=0.01,1e12", "launcher=basic", "out=grid", "--columns", "optim.lr"]
    assert sweep.main(line) == 1
    assert "diverged" in Path("grid/report/results.md").read_text()
    assert "1 of 2 jobs failed" in capsys.readouterr().err


def test_only_the_folders_of_ended_launches_are_removed():
    home = Path("grid")
    left = {
        "killed": ("0.json", "0.status", "lock", "hydra/0/x"),
        "on_slurm": ("0.json", "submitit/7_submission.sh"),
        "my_notes": ("0.json", "notes.txt"),
    }
    for name, contents in left.items():
        for path in contents:
            files.write_text(home / f".launch-{name:_<8}" / path, "")

    def remaining(asked_slurm):
        launch_folder.remove_ended(launch_folder.earlier_launches(home), asked_slurm)
        return {path.name for path in home.glob(".launch-*")}

    with launch_folder.new_launch(home) as running:
        assert remaining(False) == {running.path.name, ".launch-on_slurm", ".launch-my_notes"}
    assert remaining(True) == {".launch-my_notes"}


@pytest.mark.filterwarnings("default:.*has no locks")
def test_where_flock_is_not_implemented_runs_start_and_no_launch_is_taken_for_ended(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    assert stages(run(*QUICK))["train"]["steps"] == 8
    with launch_folder.new_launch(Path("grid")) as one:
        launch_folder.remove_ended([one.path], asked_slurm=False)
    assert one.path.exists()
