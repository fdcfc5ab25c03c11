"""What a user's parts draw from the global generators follows from the run's seed."""

import random

import numpy as np
import pytest
import torch

from sparsetrain import methods, tasks
from sparsetrain.base.seeds import seed_every_library
from sparsetrain.config.composing import compose_config
from sparsetrain.job.binding import bind_job
from tests.support import QUICK, run

pytestmark = pytest.mark.slow
DRAWS: dict[str, list[float]] = {}


def draw(part):
    DRAWS.setdefault(part, []).extend([random.random(), np.random.rand(), torch.rand(()).item()])


def score(network):
    draw(f"score at {network.step}")
    return {name: weight.abs() for name, weight in network.weights.items()}


def method():
    draw("method")
    return methods.magnitude(0.5, score=score, at=2)


class Task(tasks.Classification):
    def __init__(self, data):
        super().__init__(data)
        draw("task")


def optimizer(params):
    draw("optimizer")
    return torch.optim.SGD(params, 0.1)


class Callback:
    def __init__(self):
        draw("callback")

    def on_step(self, moment):
        draw(f"hook at {moment.step}")


SCORE = ("method=magnitude", f"method.score={__name__}.score")
CASES = {
    "constructors": (
        *(*SCORE, f"task._target_={__name__}.Task", f"optim._target_={__name__}.optimizer"),
        f"callbacks=[{__name__}.Callback]",
    ),
    "lottery": ("+exp=lottery", "lottery.rounds=1", "lottery.controls=[]", *SCORE),
    "scan": ("+exp=curve", "scan.sparsities=[0.5]", *SCORE),
}


@pytest.mark.parametrize("case", CASES)
def test_draws_depend_on_the_seed_and_not_on_what_the_process_did_before(case, monkeypatch):
    monkeypatch.setattr("sparsetrain.analysis.runs_report.conclude_run", lambda *_: None)
    found = []
    for before, seed in enumerate([0, 0, 1]):
        DRAWS.clear()
        seed_every_library(before)
        run(*QUICK, "train.steps=2", *CASES[case], f"seed={seed}", out=f"out{before}")
        found.append({part: draws[-3:] for part, draws in DRAWS.items()})
    first, again, other = found
    assert first
    assert first == again
    assert all(set(first[part]).isdisjoint(other[part]) for part in first)


def test_a_score_in_mid_training_draws_the_same_after_a_resume():
    words = [*QUICK, "method=dense", f"method._target_={__name__}.method"]
    found = []
    for before in range(2):
        DRAWS.clear()
        seed_every_library(before)
        job = bind_job(compose_config(words))
        bench = job.workbench()
        steps = bench.trainer(bench.initial_model(), job.method).steps()
        next(steps)
        seed_every_library(before)  # A resumed process has other states.
        list(steps)
        found.append(dict(DRAWS))
    assert found[0].keys() >= {"method", "score at 2"}
    assert found[0] == found[1]
