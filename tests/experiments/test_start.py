import shutil

import pytest
import torch

from sparsetrain import analysis
from sparsetrain.run import main
from tests.support import TOY, refusal, run
from tests.support.comparisons import assert_same_tensors
from tests.support.run_files import stages, tensors

pytestmark = pytest.mark.slow

SMALL = (*TOY, "model.width=0.2", "train.epochs=1")


@pytest.fixture
def lottery():
    return run("+exp=lottery", *SMALL, "lottery.rounds=2", "lottery.rewind=2", out="lottery")


def test_each_take_starts_from_what_it_names(lottery):
    masks, trained = tensors(lottery, "round_02", "masks"), tensors(lottery, "round_02")
    fresh = tensors(run(*SMALL, "train.epochs=0", out="fresh"))
    sources = {"ticket": tensors(lottery, "round_00", "rewind"), "masks": fresh}
    for take in ("trained", "ticket", "weights", "masks"):
        run(*SMALL, "train.epochs=0", "start.run=lottery", f"start.take={take}", out=take)
        source = sources.get(take, trained)
        expected = {n: torch.where(masks[n], t, 0) if n in masks else t for n, t in source.items()}
        assert_same_tensors(tensors(take), expected)
        sparsity = 0 if take == "weights" else stages(lottery)["round_02"]["sparsity"]
        assert stages(take)["train"]["sparsity"] == sparsity


def test_a_ticket_trains_on_other_data_and_its_source_can_move(lottery, capsys):
    transfer = (*SMALL, "+data.seed=5", "start.stage=round_01", "start.take=ticket")
    run(*transfer, "start.run=lottery", "model.new_classifier=true")
    assert_same_tensors(tensors("out", kind="masks"), tensors(lottery, "round_01", "masks"))
    shutil.move(lottery, "moved")
    run(*transfer, "start.run=moved", "model.new_classifier=true")
    other = (*transfer, "start.run=moved", "model.new_classifier=true", "start.stage=round_02")
    assert "inputs.start.stage" in refusal(capsys, *other, "out=out")


def test_a_sweep_takes_each_seeds_own_pretraining_and_is_averaged():
    common = ["-m", *SMALL, "wandb.mode=disabled", "seed=0,1"]
    assert main([*common, "out=dense"]) == 0
    pruning = ["method=magnitude", "train.epochs=0", "start.run=dense", "out=pruned"]
    assert main([*common, *pruning]) == 0
    (dense,), (pruned,) = (analysis.group_runs(analysis.load_runs(p)) for p in ("dense", "pruned"))
    assert [each.seed for each in pruned.runs] == [0, 1]
    for source, result in zip(dense.runs, pruned.runs, strict=True):
        weight, mask = source.weights()["fc1.weight"], result.masks()["fc1.weight"]
        assert torch.equal(result.weights()["fc1.weight"], weight * mask)


def test_a_start_that_cannot_work_is_refused(lottery, capsys):
    for line, message in {
        "method=rigl method.sparsity=0.01 method.budget=global": "start.take=weights",
        "start.stage=round_2": "Did you mean 'round_02'",
        "start.stage=round_01_reinit start.take=ticket": "is no ticket",
        "start.stage=round_00 start.take=masks": "would do nothing",
        "model.width=0.3": "In start.run, 'fc1.bias' has shape",
        "start.run=. seed=4": "holds 0 runs with seed 4",
    }.items():
        assert message in refusal(capsys, *SMALL, "start.run=lottery", *line.split(), "out=new")
