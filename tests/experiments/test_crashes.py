"""A command that crashes ends, and says why. One that is stopped while it evaluates resumes."""

import errno
import os
import signal
import subprocess
import sys

import pytest
from PIL import Image

from sparsetrain.run import main
from sparsetrain.tasks.classification import Classification
from sparsetrain.training import evaluation
from tests.support import TOY, run
from tests.support.processes import RUN, torchrun
from tests.support.run_files import assert_same_run, stages
from tests.support.trainers import MLP, RIGL

pytestmark = pytest.mark.slow

FAILING = ("model._target_=tests.support.own_problem.Failing", "wandb.mode=disabled", "out=out")
#: Only against a hang. Starting Python and PyTorch on a busy machine takes a good part of it.
SECONDS = 90


def ending_of(command):
    ended = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS)
    assert ended.returncode == 1
    return ended.stderr


def test_a_model_that_raises_on_streamed_data(tmp_path):
    for split in ("train", "val"):
        for number in range(16):
            (folder := tmp_path / "photos" / split / str(number % 2)).mkdir(
                parents=True, exist_ok=True
            )
            colour = (number, len(split), 0)
            Image.new("RGB", (100, 100), colour).save(folder / f"{number}.png")
    data = ("data=folder", "data.root=photos", "data.size=100", "data.workers=2")
    assert "It broke on rank 0" in ending_of([*RUN, *data, "train.batch_size=2", *FAILING])


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_one_rank_of_two_that_raises():
    command = torchrun("-m", "sparsetrain.run", *TOY, *FAILING, "+model.rank=1")
    assert "It broke on rank 1" in ending_of(command)


@pytest.mark.parametrize("evaluations", [0, 2])
def test_a_signal_cuts_a_long_evaluation_short(evaluations, monkeypatch):
    overrides = (*MLP, *RIGL, "train.eval_batch_size=10")
    sums, calls = Classification.sums, []

    def signalled(task, outputs, targets):
        calls.append(len(targets))
        if calls.count(10) == 10 * evaluations + 2 and len(targets) == 10:
            os.kill(os.getpid(), signal.SIGTERM)
        return sums(task, outputs, targets)

    with monkeypatch.context() as patch:
        patch.setattr(Classification, "sums", signalled)
        patch.setattr(evaluation, "_PATIENCE_SECONDS", -1)
        assert main([*overrides, "wandb.mode=disabled", "out=out"]) == 128 + signal.SIGTERM
    assert calls.count(10) == 10 * evaluations + 2
    assert_same_run(run(*overrides), run(*overrides, out="whole"))


@pytest.mark.filterwarnings("default:.*has no locks")
@pytest.mark.parametrize("number", [errno.ENOLCK, 524])
def test_a_file_system_without_locks(number, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(number, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    assert stages(run(*MLP, "train.steps=2"))["train"]["steps"] == 2
    assert "has no locks" in capsys.readouterr().err
