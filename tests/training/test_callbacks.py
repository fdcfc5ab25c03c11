import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, strategies

from sparsetrain import report
from sparsetrain.callbacks import Callback
from sparsetrain.training.checkpoints import as_reloaded
from tests.support import refusal, run
from tests.support.comparisons import assert_same_tensors
from tests.support.own_problem import LANGUAGE
from tests.support.run_files import assert_same_run, rows, sheet, stages, tensors
from tests.support.trainers import MLP, RIGL, finished, interrupt, trainer

OWN = "tests.training.test_callbacks"
NORMS = "{_target_:sparsetrain.callbacks.GradientNorms,every:5}"
FLIPS = "sparsetrain.callbacks.MaskFlips"


class Tally:
    def __init__(self):
        self.state = {"steps": 0, "by_number": {1: np.zeros(2)}, "draws": (0.0,)}

    def on_step(self, moment):
        self.state["steps"] += 1
        self.state["by_number"][1] += 1
        self.state["draws"] = (self.state["draws"][0] + random.random() + torch.rand(()).item(),)

    def on_evaluation(self, moment):
        assert not moment.model.training
        return {
            "tally/steps": self.state["steps"],
            "tally/draws": np.float32(self.state["draws"][0]),
            "twice": 2 * moment.scores["test_loss"],
            "listed": self.state["by_number"][1],
            "undefined": float("nan"),
            "text": "=<b>",
        }

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def largest(moment):
    return {"largest": moment.weights["fc1.weight"].max()} if moment.step == 3 else None


@pytest.mark.slow
def test_callbacks_are_logged_checkpointed_and_change_no_result(monkeypatch):
    overrides = (*MLP, *RIGL, f"callbacks=[{OWN}.Tally,{NORMS},{FLIPS},{OWN}.largest]")
    assert interrupt(monkeypatch, overrides, 10) > 0
    assert_same_run(run(*overrides), run(*overrides, out="whole"))
    assert_same_tensors(tensors("out"), tensors(run(*MLP, *RIGL, out="unwatched")))
    logged, last = rows("out"), rows("out")[-1]
    assert [row["step"] for row in logged if "gradient_norm" in row] == [1, 5, 10, 15, 20]
    assert [row["step"] for row in logged if "largest" in row] == [3]
    assert [row["tally/steps"] for row in logged if "tally/steps" in row] == [7, 14, 21]
    assert (last["twice"], last["listed"], last["undefined"]) == (
        2 * last["test_loss"],
        [21, 21],
        None,
    )
    changed = sum(u["pruned"] + u["grown"] for row in logged for u in row["mask_updates"])
    assert sum(v for key, v in last.items() if key.startswith("mask_flips/")) == changed > 0

    assert report.main(["out"]) == 0
    table = {row["logged"]: row for row in sheet("out/report/callbacks.csv")}
    assert (table["tally/steps"]["last_mean"], table["text"]["text"]) == ("21.0", "'=<b>")
    assert "Logged by callbacks" in (page := Path("out/report.html").read_text())
    assert "<b>" not in page


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_gradient_norms_are_those_of_the_unscaled_mean_loss_before_clipping(precision):
    one_step = (*MLP, "train.steps=1", "optim.momentum=0")
    made = trainer(
        *one_step, f"callbacks=[{NORMS}]", "train.clip_norm=0.01", f"train.precision={precision}"
    )
    if made.scaler is not None:  # The first tries overflow, and must not be shown.
        made.scaler.load_state_dict({**made.scaler.state_dict(), "scale": 2.0**26})
    list(made.steps())
    expected = finished(*one_step).model.fc1.weight.grad.norm().item()
    assert made.callbacks.take()["gradient_norm/fc1.weight"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("method", ["str", "dpf"])
def test_mask_flips_equal_a_count_by_hand(method):
    made = trainer(*MLP, f"method={method}", f"callbacks=[{FLIPS}]")
    history = [made.sparsifier.masks["fc1.weight"]]
    history += [made.sparsifier.masks["fc1.weight"] for _ in made.steps()]
    made.evaluate()
    flips = torch.stack(history).diff(dim=0).sum().item()
    assert made.callbacks.take()["mask_flips/fc1.weight"] == flips > 0


def test_each_stage_has_a_new_callback():
    results = stages(run("+exp=lottery", *MLP, "lottery.rounds=1", f"callbacks=[{OWN}.Tally]"))
    assert [each["callbacks"]["tally/steps"] for each in results.values()] == [21, 21, 21]


def test_wall_time_adds_up_over_a_resume_and_throughput_is_in_the_tasks_unit(monkeypatch):
    interrupt(monkeypatch, LANGUAGE, 10)
    run(*LANGUAGE)
    logged = [json.loads(line) for line in Path("out/metrics.jsonl").read_text().splitlines()]
    result = json.loads(Path("out/stages/train/result.json").read_text())
    times = [each["wall_seconds"] for each in (*logged, result)]
    assert times == sorted(times)
    assert times[0] > 0
    rates = [row["tokens_per_second"] for row in logged]
    assert min(rates) <= result["tokens_per_second"] <= max(rates)


leaves = (
    strategies.none()
    | strategies.booleans()
    | strategies.integers()
    | strategies.floats(allow_nan=False)
    | strategies.text()
)
keys = strategies.integers() | strategies.text("ab/") | strategies.tuples(strategies.integers())


@given(
    strategies.recursive(
        leaves,
        lambda inner: (
            strategies.lists(inner)
            | strategies.tuples(inner)
            | strategies.dictionaries(keys, inner)
        ),
    )
)
def test_a_checkpoint_gives_back_any_plain_state(state):
    assert as_reloaded(state, "") == state


class Misspelt:
    def on_eval(self, moment): ...


class Unsavable(Tally):
    def state_dict(self):
        return {"seen": set()}


class Colliding(Callback):
    def on_step(self, moment):
        return {"lr": 1}


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (f"{OWN}.Misspelt", "on_eval would never be called. Did you mean 'on_evaluation'"),
        (f"{OWN}.Unsavable", "cannot hold the state of Unsavable/seen, a set"),
        (f"{OWN}.Colliding", "'lr', which every row has already"),
        (f"{OWN}.Nothing", "cannot be imported"),
        ("sparsetrain.callbacks.Callback", "is no callback"),
        ("{_target_:sparsetrain.callbacks.GradientNorms,evry:5}", "Did you mean 'every'"),
    ],
)
def test_mistakes_are_named(callback, message, capsys):
    assert message in refusal(capsys, *MLP, f"callbacks=[{callback}]", "out=out")
