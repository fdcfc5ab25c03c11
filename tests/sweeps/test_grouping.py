"""Which jobs share a process, and how many train at a time."""

import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as some

from sparsetrain import sweep
from sparsetrain.config.composing import compose_config, composer
from sparsetrain.job.binding import bind_job
from sparsetrain.job.footprint import Footprint
from sparsetrain.sweeps import launchers
from sparsetrain.sweeps.grouping import Sharing, count_that_fits, grouped, memory_needed
from sparsetrain.sweeps.launch_folder import Entry, Launch
from sparsetrain.sweeps.whole_sweep import Sweep
from sparsetrain.sweeps.worker import Worker
from tests.support import QUICK, QUICK_KEYS, run

MIB, GIB = 2**20, 2**30
FOUR = Sharing(4, "small")


@pytest.mark.parametrize(
    ("terms", "devices", "processes", "own", "common"),
    [
        ([FOUR] * 3, 1, 1, [[0, 1, 2]], []),
        ([FOUR] * 4, 4, 4, [[0], [1], [2], [3]], []),
        ([FOUR] * 5, 4, 4, [[0, 4], [1], [2], [3]], []),
        ([FOUR] * 10, 2, 2, [[0, 2, 4, 6], [1, 3, 5, 7]], [8, 9]),
        ([FOUR] * 5, 1, None, [[0, 2, 4], [1, 3]], []),
        ([FOUR, Sharing(4, "other")] * 2, 2, 2, [[0, 2], [1, 3]], []),
        ([FOUR, Sharing(), FOUR], 1, 1, [[0, 2], [1]], []),
    ],
)
def test_jobs_are_spread_over_the_devices_before_they_share_one(
    terms, devices, processes, own, common
):
    groups = grouped(terms, devices, processes)
    assert [group.own for group in groups] == own
    assert list(groups[0].common) == common


@given(
    some.lists(some.sampled_from([Sharing(), FOUR, Sharing(4, "other")]), max_size=40),
    some.integers(1, 8),
)
def test_every_job_has_one_place_and_no_device_is_idle(terms, devices):
    groups = grouped(terms, devices, devices)
    common = {number for group in groups for number in group.common}
    assert sorted([*common, *(n for group in groups for n in group.own)]) == [*range(len(terms))]
    assert len(groups) >= min(devices, len(terms))
    for group in groups:
        (sharing,) = {terms[number] for number in group.jobs}
        assert len(group.own) <= sharing.most


def test_a_footprint_counts_what_the_backward_pass_keeps():
    job = bind_job(compose_config(["train.batch_size=100", "train.accumulate=2"], []))
    # LeNet-300-100 keeps its input and two hidden layers. An image has 784 bytes, a label 8.
    weights = 4 * (785 * 300 + 301 * 100 + 101 * 10)
    data = job.load_data()
    examples = len(data.train) + len(data.test)
    assert job.footprint(data) == Footprint(weights, 50 * 4 * (784 + 300 + 100), examples * 792)


def test_the_default_suits_the_job_and_the_free_memory():
    vgg = Footprint(weights=64 * MIB, activations=256 * MIB, data=128 * MIB)
    assert memory_needed(vgg) == (6 * 64 + 2 * 256 + 128 + 512) * MIB == 1.5 * GIB
    counts = [count_that_fits(4, memory_needed(vgg), free * GIB) for free in (0, 3, 4, 6, 8, 80)]
    assert counts == [1, 1, 2, 3, 4, 4]
    assert memory_needed(Footprint(100 * MIB, 11 * GIB, 128 * MIB)) is None
    assert memory_needed(Footprint(GIB, MIB, MIB)) is None
    assert memory_needed(Footprint(MIB, MIB, data=None)) is None


def sharing(*overrides):
    with composer([]) as configs:
        return [job.sharing for job in Sweep(["launcher=basic", *overrides], configs).jobs]


@pytest.fixture
def gpus(monkeypatch):
    """Two of them, as far as the launchers can tell."""
    monkeypatch.setattr(launchers.accelerators, "registered", lambda: torch.device("cuda"))
    monkeypatch.setattr(launchers.accelerators, "count", lambda _: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.slow
def test_by_default_only_our_own_code_shares_and_only_a_gpu(request):
    line = (*QUICK_KEYS, "method=static", "seed=0,1")
    assert sharing(*line) == [Sharing()] * 2
    request.getfixturevalue("gpus")
    first, second = sharing(*line)
    assert first == second
    assert (first.most, first.memory > 0) == (4, True)
    assert sharing(*QUICK, "seed=0,1") == [Sharing()] * 2


@pytest.mark.parametrize(
    ("section", "device", "jobs", "expected"),
    [
        ({"plugin": "joblib"}, "auto", 3, None),
        ({"plugin": "joblib", "n_jobs": 1}, "cuda:1", 3, None),
        ({"plugin": "joblib"}, "auto", 2, 1),
        ({"plugin": "joblib"}, "cpu", 300, 1),
        ({"plugin": "joblib", "n_jobs": 4}, "auto", 9, 1),
        ({"plugin": "joblib", "ranks": 2}, "auto", 9, 1),
        ({"plugin": "joblib", "side_by_side": 3}, "cpu", 9, 3),
        ({"plugin": "submitit_local"}, "auto", 9, 1),
        ({"plugin": "submitit_slurm", "gpus_per_node": 1, "array_parallelism": 9}, "auto", 9, 1),
        ({"plugin": "submitit_slurm", "gpus_per_node": 1, "array_parallelism": 2}, "auto", 9, None),
    ],
)
def test_a_launcher_shares_a_gpu_only_where_jobs_would_wait(section, device, jobs, expected, gpus):
    configs = [{"device": device, "threads": None}] * jobs
    assert launchers.make_launcher(section).side_by_side(configs) == expected


@pytest.mark.slow
def test_jobs_that_cannot_share_are_kept_apart(capsys):
    asked = (*QUICK, "launcher.side_by_side=2")
    plain, compiled = sharing(*asked, "model.width=0.05,0.1"), ("train.compile=eager", *asked)
    assert plain[0] == plain[1]
    assert len(set(sharing(*compiled, "model.width=0.05,0.1"))) == 2
    assert [terms.most for terms in sharing(*compiled, "method=rigl,dpf")] == [2, 1]
    assert sweep.main([*asked, "train.compile=reduce-overhead", "seed=0,1", "--dry-run"]) == 0
    assert "2 of the jobs must train alone, since train.compile" in capsys.readouterr().out


@pytest.mark.slow
def test_a_job_that_reads_anothers_run_does_not_train_beside_it():
    with composer([]) as configs:
        folder = Sweep([*QUICK, "out=sweep"], configs).jobs[0].folder.path
    run(*QUICK, out=folder)
    teachers = f"distill.teacher=null,{folder}"
    found = sharing(*QUICK, teachers, "seed=0,1", "launcher.side_by_side=2", "out=sweep")
    assert [terms.most for terms in found] == [1, 2, 1, 1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("launcher.side_by_side=0", "from 1 to 256, or auto. It cannot be 0"),
        ("launcher=basic launcher.side_by_side=true", "It cannot be True"),
        ("launcher=submitit_local launcher.side_by_side=2.5", "It cannot be 2.5"),
        ("launcher.side_by_side=2 launcher.ranks=2", "these have 2 ranks"),
        ("launcher.side_by_sid=2", "Did you mean 'side_by_side'"),
    ],
)
def test_a_wrong_count_is_refused(keys, message, capsys):
    assert sweep.main([*QUICK, *keys.split(), "--dry-run"]) == 1
    assert message in capsys.readouterr().err


def test_a_common_job_goes_to_one_group():
    launch = Launch(Path(), Path())
    launch.offer(7)
    worker = Worker(launch, dict.fromkeys((0, 1), (Entry(7, "job", is_common=True),)), 1, Path())
    assert [len(worker.left(group)) for group in (0, 1)] == [1, 1]
    assert [launch.take(7, group) for group in (1, 0, 1)] == [True, False, True]
    assert [len(worker.left(group)) for group in (0, 1)] == [0, 1]


def test_a_process_that_never_starts_is_tried_once_and_then_for_each_job():
    launch, started = Launch(Path(), Path()), []
    worker = Worker(launch, {0: [Entry(n, f"job{n}", most=4) for n in range(3)]}, 1, Path())
    worker.work(0, lambda _, log: started.append(log.name) or -signal.SIGSEGV, lambda: False)
    assert started == ["0.log", "job0.log", "job1.log", "job2.log"]
    assert [launch.status(number) for number in range(3)] == [-signal.SIGSEGV] * 3
