"""Runs that share a process write what they would write alone."""

import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import yaml

from sparsetrain import reproduce, sweep
from sparsetrain import run as run_command
from sparsetrain.base import files
from sparsetrain.job import process
from sparsetrain.sweeps import side_by_side
from tests.support import QUICK, TOY_CONVNET, neighbours, run, torch_probes
from tests.support.held_jobs import log_of
from tests.support.neighbours import fault
from tests.support.own_problem import OWN_TASK
from tests.support.run_files import assert_same_run

WATCHED = (
    *(*QUICK, "data._target_=tests.support.neighbours.counted_data", "checkpoint.every=2it"),
    *("schedule=constant", "schedule._target_=tests.support.neighbours.eventful_rate"),
    "+schedule.job=${seed}",
    "callbacks=[{_target_:tests.support.neighbours.Watcher,job:${seed}}]",
)
RIGL = (*WATCHED, "method=rigl", "method.interval=2")
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def events():
    neighbours.events.clear()
    return neighbours.events


def together(*overrides, count=4):
    """Run in this process, and return the exit status."""
    return run_command.main(["-m", *overrides, f"launcher.side_by_side={count}", "out=sweep"])


def folder_of(seed):
    (folder,) = Path("sweep").glob(f"*-seed{seed}-*")
    return folder


def config_of(seed):
    return yaml.safe_load((folder_of(seed) / "config.yaml").read_text())


def processes(seed):
    return list(dict.fromkeys(Path(f"processes-{seed}").read_text().split()))


def assert_as_alone(overrides, *seeds):
    for path in Path().glob("fault-*"):
        path.unlink()
    for seed in seeds:
        alone, shared = run(*overrides, f"seed={seed}", out=f"alone{seed}"), folder_of(seed)
        assert_same_run(shared, alone)
        names = [{p.relative_to(folder) for p in folder.rglob("*")} for folder in (shared, alone)]
        assert names[0] == names[1]
        assert (config_of(seed)["concluded"], config_of(seed)["failure"]) == (True, None)


def test_runs_take_turns_and_the_next_job_takes_a_failed_ones_place(events, capsys):
    fault(1, "raise")
    assert together(*RIGL, "seed=0,1,2,3,4") == 1
    # The sweep's check has loaded the data once, and all of the runs load it once more.
    assert events[:10] == ["data", "data", 0, 1, 2, 3, 0, 1, 2, 3]
    assert events.count("data") == 2
    assert events.index(4) == 2 + 4 * 5 + 1
    output, error = capsys.readouterr()
    assert "5 jobs train side by side, up to 4" in output
    assert "[3] train: done" in output
    assert "1 of 5 jobs failed:\n  seed=1: ArithmeticError('It broke.')" in error
    assert "It broke" in config_of(1)["failure"]["reason"]
    assert config_of(0)["environment"]["side_by_side"] == 4
    assert_as_alone(RIGL, 0, 2, 3, 4)


EXPERIMENTS = {
    "lottery": ("+exp=lottery", *QUICK, "lottery.rounds=1", "lottery.controls=[reinit,shuffle]"),
    "instability": ("+exp=instability", *QUICK, "instability.points=3"),
    "scan": ("+exp=curve", *QUICK, "scan.sparsities=[0.5]"),
    "own task and data": (*OWN_TASK, "train.steps=8", "wandb.mode=disabled"),
    "global generators": (
        *(*QUICK, "train.log_every=1it"),
        "callbacks=[{_target_:tests.support.neighbours.Drawer,job:${seed}}]",
    ),
}


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_experiment_is_as_it_would_be_alone(name):
    assert together(*EXPERIMENTS[name], "seed=0,1") == 0
    assert config_of(1)["environment"]["side_by_side"] == 2
    assert_as_alone(EXPERIMENTS[name], 1)


def test_a_run_that_diverges_or_exits_stops_no_other(capsys):
    fault(1, "exit")
    assert together(*WATCHED, "seed=0,1", "optim.lr=0.05,1e12") == 1
    error = capsys.readouterr().err
    assert "3 of 4 jobs failed" in error
    assert "seed=0 optim.lr=1000000000000.0: The loss became non-finite" in error
    assert "seed=1 optim.lr=0.05: SystemExit" in error


def test_a_signal_saves_every_run_and_starts_no_other(events, capsys):
    fault(1, "sigterm", times=1)
    handler = signal.getsignal(signal.SIGTERM)
    assert together(*RIGL, "checkpoint.every=null", "seed=0,1,2", count=2) == 128 + signal.SIGTERM
    assert signal.getsignal(signal.SIGTERM) is handler
    saved = sorted(path.name for path in Path("sweep").rglob("checkpoint-*"))
    assert saved == ["checkpoint-000000006.safetensors"] * 2
    assert 2 not in events
    assert together(*RIGL, "seed=0,1,2", count=3) == 0
    assert capsys.readouterr().out.count("resuming from step 6") == 2
    assert config_of(0)["environment"]["side_by_side"] == [2, 3]
    assert_as_alone(RIGL, 0, 1)


def test_a_signal_does_not_wait_for_a_run_that_is_being_set_up(monkeypatch):
    bind_job = side_by_side.bind_job

    def slow_to_start(config):
        if config["seed"] == 1:
            signal.raise_signal(signal.SIGTERM)
            pytest.fail("It went on.")
        return bind_job(config)

    monkeypatch.setattr(side_by_side, "bind_job", slow_to_start)
    assert together(*QUICK, "seed=0,1") == 128 + signal.SIGTERM
    assert [path.name for path in Path("sweep").rglob("checkpoint-*")] == [
        "checkpoint-000000001.safetensors"
    ]


def test_a_run_that_lacks_memory_resumes_with_fewer_and_is_blamed_only_alone(capsys):
    fault(0, "memory", times=1)
    fault(2, "memory")
    assert together(*RIGL, "seed=0,1,2") == 1
    output, error = capsys.readouterr()
    assert "[1] The runs beside this one may be the cause, so it resumes with at most 2" in output
    assert "[1] train: resuming from step 4" in output
    assert "1 of 3 jobs failed:\n  seed=2: " in error
    assert config_of(2)["environment"]["side_by_side"][-1] == 1
    assert_as_alone(RIGL, 0, 1)


def test_no_run_is_blamed_for_a_device_that_has_failed(monkeypatch, capsys):
    def wait(_device):
        if not Path("fault-1").read_text():
            raise RuntimeError("CUDA error: device-side assert triggered")

    fault(1, "raise", times=1)
    with monkeypatch.context() as patch:
        patch.setattr(process.streams, "wait_for_current", wait)
        assert together(*RIGL, "seed=0,1") == 1
    assert capsys.readouterr().err.count("perhaps through another job") == 2
    assert [config_of(seed)["failure"] for seed in (0, 1)] == [None, None]
    assert together(*RIGL, "seed=0,1") == 0
    assert_as_alone(RIGL, 1)


def test_each_run_keeps_to_one_stream_and_passes_it_on(events, monkeypatch):
    class Stream:
        def __init__(self, device):
            pass

        @contextmanager
        def current(self):
            start = len(events)
            yield
            streams.update((job, self) for job in events[start:] if job != "data")

        def wait(self):
            events.append("data")

    streams = set()
    monkeypatch.setattr(side_by_side, "Stream", Stream)
    assert together(*WATCHED, "seed=0,1,2", count=2) == 0
    of_job = dict(streams)
    assert len(streams) == 3
    assert of_job[2] is of_job[0] is not of_job[1]
    assert events[2:6] == [0, "data", 1, "data"]  # The host waits once, after a run's set-up.


def test_jobs_with_other_data_or_switches_do_not_get_each_others(events):
    switches = "train.precision=fp32,bf16"
    assert together(*WATCHED, switches, "data.validation=0,0.2", "train.steps=2") == 0
    assert events.count("data") == 2 + 4
    configs = [yaml.safe_load(path.read_text()) for path in Path("sweep").glob("*/config.yaml")]
    assert [config["environment"]["side_by_side"] for config in configs] == [2] * 4
    assert len({config["inputs"]["data"] for config in configs}) == 2


def test_runs_share_one_compilation(monkeypatch):
    lottery = ("+exp=lottery", *TOY_CONVNET, "lottery.rounds=1", "lottery.controls=[]")
    lottery += ("train.steps=3", "train.backend=masked", "wandb.mode=disabled")
    with torch_probes.counted_compilations() as counter:
        assert together(*lottery, "train.compile=counting", "seed=0,1,2", count=2) == 0
    assert counter.frame_count == 1
    assert_same_run(folder_of(2), run(*lottery, "seed=2"))


@pytest.mark.filterwarnings("default")
def test_after_a_crash_the_innocent_resume_and_only_the_culprit_fails(capsys):
    """The process is killed once. Job 2 then ends every process that it gets into."""
    fault(0, "sigkill", times=1)
    fault(2, "die")
    fault(3, "warn")
    fault(4, "print")
    fault(5, "raise")
    line = (*RIGL, "+data.warns=true")
    launcher = ("launcher.n_jobs=1", "launcher.side_by_side=4")
    assert sweep.main([*line, "seed=range(6)", *launcher, "out=sweep"]) == 1
    error = capsys.readouterr().err
    assert "2 of 6 jobs failed:\n  seed=2: Its process exited with status 0 before" in error
    assert "seed=5: ArithmeticError: It broke." in error
    assert "Every job: Two files were passed over." in error
    assert "  seed=3: This rate is odd." in error
    assert len({processes(seed)[0] for seed in range(4)}) == 1
    assert processes(0)[1] == processes(1)[1] != processes(0)[0]
    assert "ended, with SIGKILL. The job resumes with at most 2 runs" in log_of(1)
    assert "resuming from step 4" in log_of(1)
    for text, owner in (("rate is odd", 3), ("compiled library", 4), ("It broke", 5)):
        assert [seed for seed in range(6) if text in log_of(seed)] == [owner]
    assert not list(Path("sweep").glob(".launch-*"))
    assert_as_alone(line, 0, 1, 3, 4)


def test_reproduce_takes_the_key_for_no_change_of_the_paper(capsys):
    params = dict(override.split("=") for override in (*QUICK, "method=static", "seed=0,1"))
    claim = {"text": "", "measure": "sparsity", "of": {"method": "static"}, "published": 0.9}
    paper = {"title": "A toy", "source": "", "cost": "", "tolerance": 0.01, "claims": [claim]}
    content = yaml.safe_dump({"params": params, "paper": paper})
    files.write_text(Path("mine/sweep/papers/toy.yaml"), content)
    launcher = ("launcher=basic", "launcher.side_by_side=2")
    assert reproduce.main(["-cd", "mine", "toy", *launcher, "out=sweep"]) == 0
    assert config_of(1)["environment"]["side_by_side"] == 2
    assert "The record is in results/toy" in capsys.readouterr().out


@pytest.mark.cuda
@pytest.mark.parametrize("compiles", [False, True])
def test_on_cuda_runs_share_the_gpu_by_default_and_give_the_same_bits(compiles):
    line = ("model=resnet20", "model.depth=8", "method=rigl", "method.interval=10", "device=cuda")
    line += ("train.steps=60", "train.deterministic=true", f"train.compile={compiles}")
    assert run_command.main(["-m", *line, "wandb.mode=disabled", "seed=range(5)", "out=sweep"]) == 0
    assert config_of(0)["environment"]["side_by_side"] == 4
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert_as_alone(line, 0, 3, 4)
