"""What a stage records beyond its accuracy."""

import pytest
import torch
from torch.nn import functional

from sparsetrain import analysis, models
from sparsetrain.config.composing import compose_config
from sparsetrain.experiments.stage_log import StageLog
from sparsetrain.job.binding import bind_job
from tests.support import TOY, TOY_CONVNET, run, toy_data
from tests.support.run_files import assert_same_run, rows, stages, tensors

pytestmark = pytest.mark.slow

NOISY = (*TOY, "data.validation=40", "optim.lr=0.2", "schedule=constant", "train.epochs=8")


def predictions(weights):
    model = models.lenet_300_100((4, 8, 8), 4)
    model.load_state_dict(weights)
    ((inputs, labels),) = toy_data().test.batches([torch.arange(101)])
    return model(inputs).argmax(1), labels


def test_classes_dead_units_and_ever_active_agree_with_plain_versions():
    overrides = (*TOY, "method=set", "method.sparsity=0.99", "method.interval=3")
    result = stages(run(*overrides))["train"]
    guesses, labels = predictions(tensors("out"))
    right = [(guesses[labels == index] == index).double().mean().item() for index in range(4)]
    assert result["test_class_accuracy"] == pytest.approx(right)

    first, second, third = (
        tensors("out", kind="masks")[f"fc{n}.weight"].float() for n in (1, 2, 3)
    )
    alive = (first.sum(1) > 0) & ((third @ second).sum(0) > 0)
    assert result["layers"]["fc1.weight"]["dead_units"] == 300 - alive.sum() > 0

    job = bind_job(compose_config(overrides))
    trainer = (bench := job.workbench()).trainer(bench.initial_model(), job.method)
    history = [trainer.sparsifier.masks, *(trainer.sparsifier.masks for _ in trainer.steps())]
    assert result["ever_active"] == analysis.ever_active(history) > 0.015


def test_the_early_stop_is_the_first_lowest_validation_loss_and_survives_a_resume(monkeypatch):
    every_step = rows(run(*NOISY, "train.eval_every=1", out="plain"))
    best = min(every_step, key=lambda row: row["validation_loss"])
    result = stages(run(*NOISY, "train.validate_every=1", out="whole"))["train"]
    assert 1 < result["early_stop_step"] == best["step"] < 39
    assert result["early_stop_test_accuracy"] == best["test_accuracy"]
    assert sum("test_loss" in row for row in rows("whole")) < len(every_step)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(StageLog, "finish", lambda _: 1 / 0)
        run(*NOISY, "train.validate_every=1", "checkpoint.every=39")
    assert_same_run(run(*NOISY, "train.validate_every=1"), "whole")


INSTABILITY = ("+exp=instability", "instability.points=5", "instability.at=4", "method=static")


@pytest.mark.parametrize("bn_batches", [0, 2])
def test_copies_with_one_data_seed_have_no_instability(bn_batches):
    same = ["instability.data_seeds=[3,3]", f"train.bn_batches={bn_batches}"]
    same += [] if bn_batches else ["instability.at=0"]
    result = stages(run(*INSTABILITY, *TOY_CONVNET, *same))["copy_2"]
    assert result["test_instability"] == result["train_instability"] == 0
    assert result["interpolation"]["test_error"] == [1 - result["test_accuracy"]] * 5
    assert result["interpolation"]["batch_norm"] == (
        "reestimated" if bn_batches else "interpolated"
    )


def test_the_path_runs_between_two_different_copies_of_one_trunk():
    results = stages(run(*INSTABILITY, *TOY, "train.steps=7", "train.batch_size=2"))
    assert [results[name]["steps"] for name in ("trunk", "copy_1", "copy_2")] == [4, 3, 3]
    first, second = tensors("out", "copy_1"), tensors("out", "copy_2")
    assert functional.l1_loss(first["fc1.weight"], second["fc1.weight"]) > 0
    assert torch.equal(first["fc1.weight"] != 0, tensors("out", "trunk", "masks")["fc1.weight"])
    errors = []
    for alpha in (0, 0.25, 0.5, 0.75, 1):
        guesses, labels = predictions(
            {n: (1 - alpha) * first[n] + alpha * second[n] for n in first}
        )
        errors.append((guesses != labels).double().mean().item())
    assert len(set(errors)) > 1
    assert results["copy_2"]["interpolation"]["test_error"] == pytest.approx(errors)
    barrier = max(errors) - (errors[0] + errors[-1]) / 2
    assert results["copy_2"]["test_instability"] == pytest.approx(barrier)
