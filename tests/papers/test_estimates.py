"""The estimate of the time, against clocks and run folders whose times are known."""

import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from sparsetrain import reproduce
from sparsetrain.base import files
from sparsetrain.config.composing import compose_config, composer
from sparsetrain.papers import estimates, timing
from sparsetrain.papers.estimates import Estimator, as_duration, makespan
from sparsetrain.papers.timing import Pace
from sparsetrain.records.saved_run import load_run
from sparsetrain.run import main
from sparsetrain.sweeps.grouping import Sharing, grouped
from sparsetrain.sweeps.launchers import Capacity
from sparsetrain.sweeps.whole_sweep import Sweep
from sparsetrain.training.trainer import Trainer
from tests.support import QUICK, TOY
from tests.support.run_files import stages

LOTTERY = (*QUICK, "+exp=lottery", "lottery.controls=[]", "out=runs")


def planned(*overrides):
    with composer() as configs:
        return Sweep([*overrides, "launcher=basic"], configs).jobs


def estimator(runs, most=1, **capacity):
    """With up to `most` runs side by side in a process."""
    workers = capacity.get("workers", 1)
    return Estimator(
        runs, Capacity(**capacity), lambda jobs: grouped([Sharing(most)] * len(jobs), 1, workers)
    )


def test_jobs_go_to_the_first_free_worker():
    assert [makespan([4, 1, 1, 3], workers) for workers in (1, 2, 9)] == [9, 5, 4]
    durations = [as_duration(seconds) for seconds in (0.1, 100, 150, 5400, 9000, 1e6)]
    assert durations == ["1 s", "100 s", "2.5 min", "90 min", "2.5 h", "12 days"]


@pytest.mark.parametrize(("ranks", "together"), [(1, 1), (2, 3)])
def test_a_timing_leaves_out_the_warm_up_and_counts_evaluations(ranks, together, monkeypatch):
    clock, steps, evaluate_on = [0.0], Trainer.steps, Trainer.evaluate_on

    def timed_steps(trainer):
        for step in steps(trainer):
            clock[0] += 60 if step <= 6 else 0.25
            yield step

    def timed_evaluation(trainer, model, split, **options):
        clock[0] += 0.01 * len(split)
        return evaluate_on(trainer, model, split, **options)

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(Trainer, "steps", timed_steps)
    monkeypatch.setattr(Trainer, "evaluate_on", timed_evaluation)
    keys = ("train.steps=1000", "train.eval_every=10it", "train.eval_batch_size=10")
    config = compose_config([*(key for key in QUICK if "train.steps" not in key), *keys])
    pace = timing.time_job(config, None, ranks, together)
    # The test split has 101 examples, of which 40 are timed.
    assert pace.stage_seconds == pytest.approx(1.01 / ranks)
    assert pace.step_seconds == pytest.approx((0.25 + 0.101) / ranks)
    assert not Path("results").exists()


@pytest.mark.slow
def test_finished_stages_are_the_basis_only_where_they_ran_alike(monkeypatch):
    first, *others = jobs = planned(*LOTTERY, "lottery.rounds=2", "seed=0,1,2")
    assert main([*LOTTERY[:-1], "lottery.rounds=1", f"out={first.folder.path}"]) == 0
    assert list(stages(first.folder.path)) == ["round_00", "round_01"]
    for stage, seconds in (("round_00", 100), ("round_01", 40)):
        path = first.folder.stage(stage) / "result.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"wall_seconds": seconds}))
    run = load_run(first.folder)
    monkeypatch.setattr(estimates, "time_job", lambda *_: Pace(1, 2))

    def seconds(run, **capacity):
        return estimator([run], **capacity).seconds(jobs)

    def having(**environment):
        environment = run.config["environment"] | environment
        return replace(run, config=run.config | {"environment": environment})

    assert seconds(run) == 40 + 2 * 180
    assert seconds(run, workers=2) == 40 + 180
    assert seconds(run, most=3, workers=2) == 400  # On a CPU they only take turns.
    assert seconds(run, most=2) == 400
    assert seconds(having(side_by_side=2)) == 200  # Its times were those of two runs.
    assert seconds(having(hardware="Another")) == seconds(run, threads=7) == 7 * (8 + 2)
    summary = estimator([run], most=2, workers=2).summary(jobs)
    assert "56 steps in 7 stages of 3 runs, on 2 workers, with up to 2 runs side by side" in summary
    assert "rests on the times of earlier runs on" in summary

    # Half of the last round is logged.
    row = run.rows()[-1] | {"stage": "round_02", "step": 4, "total_step": 20}
    with (run.path / "metrics.jsonl").open("a") as log:
        print(json.dumps(row), file=log)
    run = replace(run, config=run.config | {"stages": list(first.stages)})
    assert estimator([run]).seconds([first]) == 20

    on_a_cluster = estimator([], on_this_machine=False).summary(others)
    assert "no estimate of the time, since nothing can be timed from here" in on_a_cluster


def test_a_timing_that_fails_is_reported_and_raises_nothing(monkeypatch):
    def failing(*_):
        raise MemoryError

    monkeypatch.setattr(estimates, "time_job", failing)
    summary = estimator([]).summary(planned(*QUICK))
    assert re.search("To run: 8 steps .* failed: There is not enough memory", summary)


def test_a_job_that_only_prunes_and_scores_gets_a_lower_bound():
    jobs = planned(*TOY[:1], "model.width=0.05", "train.epochs=0", "method=random")
    assert re.match("Estimate: at least .* evaluation alone", estimator([]).summary(jobs))


def test_the_estimate_alone_trains_and_writes_nothing(capsys, monkeypatch):
    params = dict(word.split("=") for word in (*QUICK, "method=dense,static", "seed=0,1"))
    claim = {"text": "Static", "of": {"method": "static"}, "published": 1}
    paper = {"title": "T", "cost": "C", "source": "S", "tolerance": 1, "claims": [claim]}
    content = json.dumps({"params": params, "paper": paper})
    files.write_text(Path("mine/sweep/papers/own.yaml"), content)
    monkeypatch.setattr(estimates, "time_job", lambda *_: Pace(1, 2))
    assert reproduce.main(["-cd", "mine", "own", "--estimate", "launcher=basic"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"Static +2 +16 +20 s +10 s *\n.*whole sweep +4 +32 +40 s +20 s", output)
    assert "rests on a short timing of real steps" in output
    assert not Path("results").exists()
