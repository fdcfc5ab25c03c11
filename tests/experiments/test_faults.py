import errno
import gc
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sparsetrain.base import files
from sparsetrain.run import main
from tests.support import ROOT, TOY, TOY_CONVNET, refusal, run
from tests.support.processes import RUN, start, wait_for
from tests.support.run_files import assert_same_run, file_contents, rows, stages
from tests.support.trainers import interrupt

pytestmark = pytest.mark.slow

LOTTERY = (
    "+exp=lottery",
    *TOY_CONVNET,
    "lottery.rounds=2",
    "lottery.rewind=3",
    "checkpoint.every=4",
)
TRAIN = ("+exp=train", *TOY_CONVNET, "method=rigl", "checkpoint.every=4")


def checkpoints(stage="train"):
    return sorted(Path("out/stages", stage).glob("checkpoint-*"))


def test_sigkill_in_the_middle_of_a_round():
    overrides = (*LOTTERY, "train.epochs=6")
    process = start([*RUN, *overrides, "wandb.mode=disabled", "out=out"])
    wait_for(
        lambda: checkpoints("round_01") and '"round_01"' in Path("out/metrics.jsonl").read_text(),
        process,
    )
    process.kill()
    process.communicate()
    assert "round_01" not in stages("out")
    assert_same_run(run(*overrides), run(*overrides, out="whole"))
    assert len({(row["stage"], row["step"]) for row in rows("out")}) == len(rows("out")) == 30
    assert not list(Path("out").rglob("checkpoint-*"))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_twenty_sigkills_at_random_moments():
    overrides = (
        *LOTTERY,
        "train.epochs=12",
        "lottery.rounds=3",
        "checkpoint.every=2",
        "train.backend=masked",
    )
    whole = run(*overrides, out="whole")
    subprocess.run([sys.executable, "-m", "tests.experiments.test_faults", *overrides], check=True)
    assert_same_run(run(*overrides), whole)


def kill_twenty_times(overrides):
    """Forks, to spare twenty imports of torch. Each child dies soon after it makes progress."""
    run(*overrides, "train.steps=5", "lottery.rounds=0", out="warm")
    gc.freeze()  # A collection in a child would otherwise copy every page of the imports.
    draw = random.Random(0)
    for _ in range(20):
        before = set(Path("out").glob("stages/*/*"))
        if (child := os.fork()) == 0:
            run(*overrides)
            os._exit(0)
        while draw.random() > 0.0005 and set(Path("out").glob("stages/*/*")) == before:
            time.sleep(0.001)
        time.sleep(draw.uniform(0, 0.1))
        os.kill(child, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
    assert list(Path("out").glob("stages/*/*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_writes_a_checkpoint_and_exits(number, monkeypatch, capsys):
    handler = signal.getsignal(number)
    assert interrupt(monkeypatch, TRAIN, 10, number) == 128 + number
    assert "same command again" in capsys.readouterr().err
    assert signal.getsignal(number) is handler
    assert [path.stem[-2:] for path in checkpoints()] == ["08", "10"]
    run(*TRAIN)
    assert "resuming from step 10" in capsys.readouterr().out
    assert_same_run("out", run(*TRAIN, out="whole"))


def test_checkpoints_are_timed(monkeypatch):
    interrupt(monkeypatch, (*TRAIN, "checkpoint.every=null", "checkpoint.seconds=0"), 3)
    assert [path.stem[-2:] for path in checkpoints()] == ["02", "03"]


@pytest.mark.parametrize("damaged", [1, 2])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]]
)
@pytest.mark.filterwarnings("default:.*cannot be read")
def test_a_damaged_checkpoint_falls_back_with_a_warning(damage, damaged, monkeypatch, capsys):
    interrupt(monkeypatch, TRAIN, 15)
    for path in checkpoints()[-damaged:]:
        path.write_bytes(damage(path.read_bytes()))
    run(*TRAIN)
    shown = capsys.readouterr()
    assert "checkpoint-000000015.safetensors is damaged" in shown.err
    assert ("resuming from step 12" in shown.out) == (damaged == 1)
    assert_same_run("out", run(*TRAIN, out="whole"))


def test_a_full_disk_leaves_the_last_good_state(monkeypatch, capsys):
    interrupt(monkeypatch, TRAIN, 9)
    before, fsync = file_contents("out/stages"), os.fsync

    def full(descriptor):
        if os.fstat(descriptor).st_size > 30_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "disk is full" in refusal(capsys, *TRAIN, "out=out")
    assert file_contents("out/stages") == before
    with Path("out/metrics.jsonl").open("a") as log:
        log.write('{"stage": "tr')
    assert_same_run(run(*TRAIN), run(*TRAIN, out="whole"))


def test_a_second_process_is_refused(capsys):
    overrides = (*TRAIN, "train.epochs=9999", "out=out")
    process = start([*RUN, *overrides, "wandb.mode=disabled"])
    try:
        wait_for(checkpoints, process)
        assert "Another process is running" in refusal(capsys, *overrides)
    finally:
        process.terminate()
    assert "A checkpoint is saved" in process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM


@pytest.mark.parametrize("name", ["config.yaml", "summary.json"])
def test_a_folder_with_someone_elses_files_is_refused(name, capsys):
    files.write_text(Path("out", name), "mine: 1")
    assert "Choose another out=" in refusal(capsys, *TRAIN, "out=out")
    assert [path.name for path in Path("out").iterdir()] == [name]


def test_damaged_weights_of_a_finished_stage_are_named(capsys):
    run(*LOTTERY, "lottery.rounds=0")
    os.truncate("out/stages/round_00/weights.safetensors", 100)
    assert "round_00 to train it again" in refusal(capsys, *LOTTERY, "out=out")


def test_the_default_folder_follows_the_scientific_config():
    for more in ("seed=0", "train.accumulate=2", "seed=1"):
        assert main(["+exp=train", *TOY, "train.epochs=0", "wandb.mode=disabled", more]) == 0
    names = sorted(path.name for path in Path("results/runs").iterdir())
    assert [name[:-11] for name in names] == [
        f"train-toy_data-lenet_300_100-dense-seed{s}" for s in (0, 1)
    ]


SAMPLE = (
    "+exp=lottery",
    "model.width=0.02",
    "train.steps=12",
    "lottery.rounds=1",
    "lottery.controls=[]",
)


def test_a_run_folder_of_format_1_resumes(capsys):
    """The sample was stopped in step 5 of round 1."""
    shutil.copytree(ROOT / "tests/samples/run_format_1", "out")
    before = file_contents("out/stages/round_00")
    run(*SAMPLE)
    assert "round_01: resuming from step 5" in capsys.readouterr().out
    assert stages("out")["round_01"]["ever_active"] is None  # Its checkpoint did not track that.
    assert file_contents("out/stages/round_00") == before
    fresh = stages(run(*SAMPLE, out="fresh"))["round_01"]
    assert stages("out")["round_01"]["test_loss"] == pytest.approx(fresh["test_loss"], rel=1e-3)


def test_a_newer_format_is_refused(capsys):
    config = run(*SAMPLE) / "config.yaml"
    config.write_text(config.read_text().replace("format: 2", "format: 3"))
    assert "newer sparsetrain" in refusal(capsys, *SAMPLE, "out=out")


if __name__ == "__main__":
    kill_twenty_times(sys.argv[1:])
