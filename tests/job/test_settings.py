"""A setting acts or is an error, and a run's record says what it was trained with."""

from pathlib import Path

import pytest
import torch
import yaml

from sparsetrain import analysis, sweep
from sparsetrain.config.composing import compose_config
from sparsetrain.job.binding import bind_job
from sparsetrain.run import main
from sparsetrain.training.checkpoints import Checkpoints
from tests.support import QUICK, refusal, run
from tests.support.run_files import edit, stages, tensors

PRUNED = "model.weights=pruned/stages/train/weights.safetensors"


def saved(folder="out"):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def zeros(folder):
    weights = [weight for weight in tensors(folder).values() if weight.dim() > 1]
    return sum(int((weight == 0).sum()) for weight in weights) / sum(map(torch.numel, weights))


@pytest.mark.parametrize(
    "idle",
    [
        "train.score_examples=4",
        "train.calibration_examples=4",
        "train.calibration_order=first",
        "train.bn_batches=2",
        "train.mixup=0.2 task=regression",
        "train.label_smoothing=0.1 task=regression",
        "distill.temperature=3",
        "optim.decay_all=false",
        "schedule.gamma=0.5 schedule=step schedule.milestones=[]",
        "start.zeros=keep",
        "train.epochs=0",
        "train.mixup=0.2 train.steps=0",
        "distill.teacher=anywhere train.steps=0",
    ],
)
def test_a_key_that_would_do_nothing_is_refused(idle, capsys):
    error = refusal(capsys, *QUICK, *idle.split(), "out=out")
    assert idle.partition("=")[0] in error
    assert "does nothing" in error
    assert not Path("out").exists()


def test_an_idle_key_in_a_file_of_ones_own_is_refused_too(capsys):
    Path("mine/exp").mkdir(parents=True)
    Path("mine/exp/a.yaml").write_text("# @package _global_\ntrain:\n  score_examples: 4\n")
    assert "does nothing" in refusal(capsys, *QUICK, "+exp=a", "--config-dir", "mine")


def test_a_key_that_is_off_or_that_our_own_files_set_is_no_mistake():
    for line in (
        "train.score_examples=null distill.temperature=2",
        "optim=adamw optim.weight_decay=0",
    ):
        assert bind_job(compose_config(line.split())).idle_keys == {}


def test_a_saved_config_with_an_idle_key_is_repeated(capsys):
    edit(run(*QUICK) / "config.yaml", lambda config: config["train"].update(score_examples=4))
    assert main(["out/config.yaml", "out=again", "--allow-import"]) == 0
    assert stages("again") == stages("out")
    assert "does nothing" in refusal(
        capsys, "out/config.yaml", "train.calibration_examples=4", "--allow-import"
    )


@pytest.mark.slow
def test_a_sweep_may_set_a_key_that_only_some_of_its_jobs_use(capsys):
    words = [*QUICK, "train.score_examples=4", "method.sparsity=0.5", "launcher=basic"]
    assert sweep.main([*words, "method=snip,static", "out=some"]) == 0
    assert sweep.main([*words, "method=gmp,static", "out=none"]) == 1
    assert "does nothing" in capsys.readouterr().err


def test_a_typed_length_wins_over_one_from_our_files():
    config = bind_job(compose_config(["+exp=lottery_gpt", "train.epochs=2"])).config
    assert (config["train"]["epochs"], config["train"]["steps"]) == (2, None)


@pytest.mark.slow
def test_the_user_chooses_what_becomes_of_the_zeros_of_pruned_weights(capsys):
    run(*QUICK, "method=static", "method.sparsity=0.5", out="pruned")
    for method in ("method=dense", "method=gmp"):
        assert "start.zeros=keep" in refusal(capsys, *QUICK, PRUNED, method)
    assert zeros(run(*QUICK, PRUNED, "start.zeros=fill", out="filled")) < 0.3
    for name, words in (("kept", ["start.zeros=keep"]), ("scored", ["train.steps=0"])):
        folder = run(*QUICK, PRUNED, *words, out=name)
        assert stages(folder)["train"]["sparsity"] == pytest.approx(zeros(folder))
        assert zeros(folder) == zeros("pruned")
    further = run(*QUICK, PRUNED, "start.zeros=keep", "method=gmp", "method.sparsity=0.7")
    for name, mask in tensors(further, kind="masks").items():
        assert not (mask & ~tensors("pruned", kind="masks")[name]).any()


def test_a_finished_run_keeps_the_settings_that_it_was_trained_with():
    before = saved(run(*QUICK, "train.backend=auto"))
    run(*QUICK, "train.backend=masked", "train.accumulate=2", "train.tf32=false")
    assert saved() == before
    in_force = {key: before["environment"][key] for key in ("backend", "tf32", "accumulate")}
    assert in_force == {"backend": "sparse", "tf32": False, "accumulate": 1}


def test_a_run_that_is_resumed_with_other_settings_records_both(monkeypatch):
    def save_and_die(*arguments, save=Checkpoints.save):
        save(*arguments)
        raise SystemExit

    monkeypatch.setattr(Checkpoints, "save", save_and_die)
    with pytest.raises(SystemExit):
        run(*QUICK, "checkpoint.every=3it")
    assert analysis.load_runs("out")[0].failure is None
    assert saved(run(*QUICK, "train.accumulate=2"))["environment"]["accumulate"] == [1, 2]


def test_a_failure_is_recorded_until_the_run_succeeds(capsys, monkeypatch):
    assert "non-finite" in refusal(capsys, *QUICK, "optim.lr=1e30", "out=diverged")
    (diverged,) = analysis.load_runs("diverged")
    assert diverged.diverged
    assert "non-finite" in diverged.failure
    monkeypatch.setattr(Checkpoints, "save", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(*QUICK, "checkpoint.every=3it")
    (failed,) = analysis.load_runs("out")
    assert "ZeroDivisionError" in failed.failure
    assert not failed.diverged
    assert saved(run(*QUICK))["failure"] is None
