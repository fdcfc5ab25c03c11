import copy
import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given, strategies
from matplotlib.figure import Figure
from scipy import stats
from torch import nn
from torch.nn import functional

import sparsetrain as st
from sparsetrain import analysis, report, reproduce, tasks
from sparsetrain.analysis.runs_report import RunsReport
from sparsetrain.base import files
from sparsetrain.data import from_torch
from sparsetrain.tasks.protocol import TaskWrapper
from tests.support import TOY, refusal, run, toy_data
from tests.support.own_problem import LANGUAGE, OWN_TASK, REGRESSION, counting, padded, squares
from tests.support.run_files import assert_same_run, rows, sheet, stages
from tests.support.trainers import MLP, RIGL, data_of_steps, finished, interrupt, trainer

OWN = "tests.tasks.test_tasks"


def plain_language_loss(model, texts):
    """Each sentence by itself, with no padding."""
    losses = [
        functional.cross_entropy(
            model(torch.tensor([t]))[0, :-1], torch.tensor(t[1:]), reduction="none"
        )
        for t in texts
    ]
    return torch.cat(losses)


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [1, 3])
def test_every_token_weighs_the_same_whatever_its_micro_batch(accumulate):
    whole_set = ("train.batch_size=56", "train.steps=1", "model.dropout=0", "train.clip_norm=null")
    made = trainer(*LANGUAGE, *whole_set, f"train.accumulate={accumulate}")
    plain = copy.deepcopy(made.model)
    expected = plain_language_loss(plain, counting(56, 0)).mean()
    expected.backward()
    list(made.steps())
    for ours, theirs in zip(made.model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    assert made.window.take()["train_loss"] == pytest.approx(expected.item())
    losses, scores = plain_language_loss(made.model, counting(21, 1)), made.evaluate()
    assert scores["test_perplexity"] == pytest.approx(losses.mean().exp().item())
    assert (scores["test_tokens"], scores["test_examples"]) == (len(losses), 21)


@pytest.mark.slow
@given(
    strategies.lists(
        strategies.lists(strategies.integers(0, 11), min_size=10, max_size=10),
        min_size=1,
        max_size=4,
    )
)
def test_the_three_forms_of_a_language_batch_agree(texts):
    tokens, model = torch.tensor(texts), nn.Embedding(12, 12)
    task = tasks.CausalLM(from_torch(None, list(tokens), classes=12))
    forms = (tokens, (tokens[:, :-1], tokens[:, 1:]), {"input_ids": tokens, "labels": tokens})
    expected = plain_language_loss(model, texts)
    for batch in forms:
        assert task.count(batch) == len(expected)
        torch.testing.assert_close(task.loss(model, batch), expected.sum())


def test_ignored_labels_and_padding_on_the_left_are_not_predicted():
    task = tasks.CausalLM(from_torch(None, counting(3, 0), collate=padded))
    tokens = torch.tensor([[0, 0, 5, 6, 7]])
    batch = {"input_ids": tokens, "attention_mask": tokens > 0}
    assert task.unpacked(batch)[1].tolist() == [[-100, -100, 6, 7, -100]]
    assert task.count(batch | {"labels": torch.tensor([[0, 0, 5, -100, 7]])}) == 1


def test_regression_scores_as_scipy_does():
    made = finished(*REGRESSION, "train.eval_batch_size=7")
    inputs, targets = next(made.data.test.batches([torch.arange(51)]))
    errors, scores = made.model(inputs).detach()[:, 0] - targets, made.evaluate()
    assert scores["test_rmse"] == pytest.approx(math.sqrt(stats.moment(errors, 2, center=0)), 1e-5)
    assert scores["test_mae"] == pytest.approx(errors.abs().mean().item(), 1e-5)
    unexplained = errors.square().mean().item() / stats.moment(targets, 2)
    assert scores["test_r2"] == pytest.approx(1 - unexplained, 1e-5)
    assert scores["test_r2"] > 0.5


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_penalty_is_added_to_the_mean_loss_once(accumulate):
    named = ("task.penalty=tests.support.own_problem.squares", f"train.accumulate={accumulate}")
    made = trainer(*MLP, *named, "train.steps=1", "optim.momentum=0")
    plain = copy.deepcopy(made.model)
    batch = next(data_of_steps(made))
    inputs, labels = map(torch.cat, zip(*batch.pieces, strict=True))
    (functional.cross_entropy(plain(inputs), labels) + squares(plain)).backward()
    list(made.steps())
    torch.testing.assert_close(made.model.fc1.weight.grad, plain.fc1.weight.grad)


def test_l1_by_hand_and_from_a_config():
    model = nn.Sequential(nn.Linear(2, 1), nn.LayerNorm(1))
    model[0].weight.data = torch.tensor([[3.0, -4.0]])
    assert tasks.l1(0.5)(model) == 3.5
    penalty = "task.penalty={_target_:sparsetrain.tasks.l1,strength:0.01}"
    sizes = [finished(*MLP, *RIGL, *more).model.fc1.weight.abs().sum() for more in ([penalty], [])]
    assert sizes[0] < 0.8 * sizes[1]


@pytest.mark.slow
@pytest.mark.parametrize("problem", [LANGUAGE, REGRESSION, OWN_TASK], ids=["lm", "values", "own"])
def test_each_task_resumes_bit_for_bit(problem, monkeypatch):
    overrides = (*problem, *RIGL, "data.validation=0.1", "train.accumulate=2")
    assert interrupt(monkeypatch, overrides, 10) > 0
    assert_same_run(run(*overrides), run(*overrides, out="whole"))


@pytest.mark.slow
def test_naming_the_usual_task_is_the_same_run(capsys):
    run(*TOY, "train.steps=2")
    run(*TOY, "train.steps=2", "task=classification")
    assert "finished already" in capsys.readouterr().out
    penalised = ("task.penalty=tests.support.own_problem.squares", "out=out")
    assert "task.penalty: null there" in refusal(capsys, *TOY, "train.steps=2", *penalised)


@pytest.mark.slow
def test_tables_and_figures_follow_the_tasks_measures(capsys):
    stopping = ("data.validation=20", "train.validate_every=3")
    run("+exp=lottery", *OWN_TASK, "lottery.rounds=1", *stopping)
    shown, result = capsys.readouterr().out, stages("out")["round_01"]
    assert f"test pinball loss {result['test_pinball']:.3f}" in shown
    assert f"{result['test_coverage']:.1%}" in shown
    own = [row for row in rows("out") if row["stage"] == "round_01" and row["step"] % 3 == 0]
    best = min(own, key=lambda row: row["validation_pinball"])
    assert result["early_stop_test_pinball"] == best["test_pinball"]

    assert report.main(["out", "--measure", "validation_coverage"]) == 0
    assert "validation_coverage_mean" in sheet("out/report/results.csv")[0]
    assert "accuracy" not in (shown + Path("out/report.html").read_text()).lower()
    RunsReport(analysis.load_runs("out"), "").curve.draw(figure := Figure(layout="constrained"))
    assert figure.axes[0].get_ylabel() == "Test pinball loss, lower is better"
    assert figure.axes[0].lines[0].get_ydata()[-1] == result["test_pinball"]
    assert report.main(["out", "--measure", "test_pinbal"]) == 1
    assert "Did you mean 'test_pinball'" in capsys.readouterr().err


@pytest.mark.slow
def test_a_report_over_two_tasks_has_the_leading_measure_of_each():
    run(*TOY, "train.steps=2", out="runs/images")
    run(*LANGUAGE, "train.steps=2", out="runs/text")
    assert report.main(["runs"]) == 0
    filled = [{k for k, v in row.items() if v} for row in sheet("runs/report/results.csv")]
    assert sorted("test_accuracy_mean" in each for each in filled) == [False, True]
    assert sorted("test_perplexity_mean" in each for each in filled) == [False, True]


def test_instability_is_in_the_leading_measure():
    result = stages(run("+exp=instability", *REGRESSION, "instability.points=3"))["copy_2"]
    assert result["interpolation"]["test_error"][-1] == result["test_rmse"]


@pytest.mark.slow
def test_a_claim_knows_that_lower_is_better(capsys):
    params = dict(each.split("=") for each in (*REGRESSION, "+exp=train", "wandb.mode=disabled"))
    claim = {"of": {"stage": "train"}, "bound": "no_worse"}
    claims = [claim | {"text": text, "published": n} for text, n in (("easy", 9), ("hard", 0))]
    paper = {"title": "T", "cost": "little", "source": "S", "tolerance": 0.01, "claims": claims}
    files.write_text(
        Path("mine/sweep/papers/own.yaml"), json.dumps({"params": params, "paper": paper})
    )
    for more in (["launcher=basic"], ["--recorded"]):
        assert reproduce.main(["--config-dir", "mine", "own", *more]) == 0
        lines = capsys.readouterr().out.splitlines()
        verdicts = {w[0]: w[-1] for w in map(str.split, lines) if w and w[0] in ("easy", "hard")}
        assert verdicts == {"easy": "held", "hard": "MISSED"}


class Averaged(tasks.Supervised):
    def summed_loss(self, outputs, targets):
        return functional.mse_loss(outputs[:, 0], targets)


class Unmeasured(tasks.Regression):
    measures = (tasks.Measure("f1"),)


class Broken(tasks.Supervised):
    def summed_loss(self, outputs, targets):
        return outputs[:, 7].sum()


class WithoutPositives(tasks.Regression):
    measures = (*tasks.Regression.measures, tasks.Measure("precision"))

    def scores(self, sums):
        return {**super().scores(sums), "precision": math.nan}


@pytest.mark.parametrize("value", [0.0, 0.1, 1234.567])
def test_r2_is_undefined_where_all_targets_are_the_same(value):
    task, targets = tasks.Regression(toy_data()), torch.full((1001,), value)
    sums = {"count": torch.tensor(1001.0), **task.sums(targets + 1, targets)}
    assert task.scores(sums)["r2"].isnan()


@pytest.mark.filterwarnings("default:precision is not finite")
def test_a_measure_that_is_undefined_is_left_out_and_stops_nothing(capsys):
    result = stages(run(*REGRESSION, f"task._target_={OWN}.WithoutPositives"))["train"]
    assert "test_precision" not in result
    assert ("precision" in result["measures"], result["test_examples"]) == (True, 51)
    assert "precision is not finite" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((*REGRESSION, f"task._target_={OWN}.Averaged"), "It must be a sum"),
        ((*REGRESSION, f"task._target_={OWN}.Unmeasured"), "declares the measure 'f1'"),
        ((*REGRESSION, f"task._target_={OWN}.Broken"), "(at test_tasks.py, line"),
        ((*REGRESSION, "task._target_=torch.nn.Identity"), "is no task: it lacks measures"),
        ((*REGRESSION, "task=classification"), "For values, use task=regression"),
        ((*REGRESSION, "model=resnet20"), "needs images"),
        ((*REGRESSION, "task.penalty=builtins.id"), "must return a tensor"),
        ((*TOY, "task.penalty=nowhere.l1"), "'nowhere.l1' cannot be imported"),
        ((*TOY, "task=regression"), "one output for each target value"),
        ((*TOY, "task=causal_lm"), "needs sequences of tokens"),
        ((*TOY, "model=gpt"), "model=gpt needs tokens"),
        (("data=tiny_shakespeare",), "Use model=gpt or model=hf"),
        ((*LANGUAGE, "task=classification"), "For plain text use task=causal_lm"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_is_written(overrides, message, capsys):
    assert message in refusal(capsys, *overrides, "out=out")
    assert not Path("out").exists()


class Smooth(tasks.Regression):
    def loss(self, model, batch):
        inputs = batch[0].clone().requires_grad_()
        outputs = model(inputs)
        (slopes,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
        return self.summed_loss(outputs, batch[1]) + slopes.square().sum()


def test_a_loss_may_take_a_gradient_itself():
    made = trainer(*REGRESSION, f"task._target_={OWN}.Smooth", "method=static", "train.steps=1")
    plain = st.bake(made.model)
    step = next(data_of_steps(made))
    (made.task.loss(plain, step.pieces[0]) / 32).backward()
    made.take_step(step)
    expected = plain.fc1.weight.grad * made.sparsifier.masks["fc1.weight"]
    torch.testing.assert_close(made.model.fc1.weight.grad, expected)


def test_a_wrapped_task_can_be_copied():
    wrapped = TaskWrapper(tasks.Classification(toy_data()))
    assert copy.deepcopy(wrapped).measures == tasks.Classification.measures
