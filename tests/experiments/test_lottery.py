import shutil
import statistics
from pathlib import Path

import pytest
import torch

import sparsetrain as st
from sparsetrain import analysis, models, sweep
from sparsetrain.experiments import workbench
from sparsetrain.parts import Network
from sparsetrain.sparsity.parts.budgets import FittedBudget
from sparsetrain.sparsity.parts.round_budget import RoundBudget
from sparsetrain.training.trainer import Trainer
from tests.support import QUICK, TOY, TOY_CONVNET, networks, refusal, run, toy_data
from tests.support.comparisons import assert_same_tensors
from tests.support.run_files import assert_same_run, file_contents, rows, stages, tensors

pytestmark = pytest.mark.slow

LOTTERY = ("+exp=lottery", *TOY, "model.width=0.2", "lottery.rounds=2")
HIDDEN = ("fc1.weight", "fc2.weight")


@pytest.fixture
def starts(monkeypatch):
    """The weights, step and optimizer state that each stage's trainer begins with."""
    seen, make = [], workbench.Workbench.trainer

    def recording(*args, **kwargs):
        trainer = make(*args, **kwargs)
        assert not trainer.optimizer.state
        seen.append((trainer.result().state_dict(), trainer.step))
        return trainer

    monkeypatch.setattr(workbench.Workbench, "trainer", recording)
    return seen


def masked(weights, stage):
    masks = tensors("out", stage, "masks")
    return {
        name: torch.where(masks[name], w, 0) if name in masks else w for name, w in weights.items()
    }


def kept(stage):
    return {name: layer["kept"] for name, layer in stages("out")[stage]["layers"].items()}


@pytest.mark.figures
def test_each_round_prunes_the_smallest_trained_survivors():
    run(*LOTTERY)
    for previous, stage in (("round_00", "round_01"), ("round_01", "round_02")):
        trained, old, new = (
            tensors("out", previous),
            *(tensors("out", s, "masks") for s in (previous, stage)),
        )
        survivors = torch.cat([trained[name][old[name]].abs() for name in HIDDEN]).sort().values
        threshold = survivors[round(0.4 * len(survivors))]
        assert all(torch.equal(new[name], trained[name].abs() >= threshold) for name in HIDDEN)
        assert new["fc3.weight"].all()
        models.lenet_300_100((4, 8, 8), 4, width=0.2).load_state_dict(tensors("out", stage))
    results = stages("out")
    assert results["round_02"]["sparsity"] == 1 - sum(kept("round_02").values()) / (
        256 * 60 + 1200 + 80
    )
    assert results["round_02"]["total_training_flops"] == sum(
        results[f"round_0{round}"]["training_flops"] for round in range(3)
    )
    assert Path("out/curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("rewind", "step"), [("0", 0), ("5it", 5), ("2ep", 14)])
def test_rewinding_by_value(rewind, step, starts):
    shared = (*TOY_CONVNET, "schedule=step", "schedule.milestones=[17]")
    run("+exp=train", *shared, f"train.steps={step}", out="early")
    run(
        "+exp=lottery",
        *shared,
        "lottery.rounds=2",
        f"lottery.rewind={rewind}",
        "lottery.controls=[]",
    )
    for stage, (weights, first_step) in zip(("round_01", "round_02"), starts[2:], strict=True):
        assert_same_tensors(weights, masked(tensors("early"), stage))  # BatchNorm's buffers too.
        assert first_step == step
        assert stages("out")[stage]["steps"] == 21 - step
    assert [row["lr"] for row in rows("out") if row["final"]] == pytest.approx([0.005] * 3)


@pytest.mark.parametrize(
    ("retrain", "rates"), [("lr_rewind", [0.05, 0.005]), ("finetune", [0.005] * 2)]
)
def test_retraining_from_the_trained_weights(retrain, rates, starts):
    schedule = ("schedule=step", "schedule.milestones=[17]", "lottery.rewind=1ep")
    run(*LOTTERY, *schedule, f"lottery.retrain={retrain}", "lottery.controls=[]")
    assert_same_tensors(starts[2][0], masked(tensors("out", "round_01"), "round_02"))
    assert [row["lr"] for row in rows("out") if row["round"] == 2] == pytest.approx(rates)


def test_controls(starts):
    layerwise = ("method.budget=uniform", "lottery.layer_rates={fc2:0.1}")
    run(
        *LOTTERY,
        *layerwise,
        "lottery.controls=[reinit,shuffle,random]",
        "lottery.control_rounds=[2]",
    )
    assert list(stages("out"))[2:] == [
        "round_02",
        *(f"round_02_{c}" for c in ("random", "reinit", "shuffle")),
    ]
    assert kept("round_02") == {"fc1.weight": 5530, "fc2.weight": 972, "fc3.weight": 80}
    initial, _, _, reinit, shuffle, random = (weights for weights, _ in starts)
    ticket = tensors("out", "round_02", "masks")["fc1.weight"]

    assert torch.equal(reinit["fc1.weight"] != 0, ticket)
    old, new = initial["fc1.weight"][ticket], reinit["fc1.weight"][ticket]
    assert torch.stack([old, new]).corrcoef()[0, 1].abs() < 0.05
    assert new.std().item() == pytest.approx((2 / 256) ** 0.5, rel=0.05)

    assert kept("round_02_shuffle") == kept("round_02")
    assert_same_tensors(shuffle, masked(initial, "round_02_shuffle"))
    assert (shuffle["fc1.weight"][ticket] != 0).float().mean().item() == pytest.approx(
        0.36, abs=0.03
    )

    assert sum(kept("round_02_random").values()) == sum(kept("round_02").values())
    assert kept("round_02_random")["fc2.weight"] / 1200 == pytest.approx(6502 / 16560, abs=0.05)
    assert_same_tensors(random, masked(initial, "round_02_random"))


def test_open_lth_counts(real_data):
    run("+exp=papers/open_lth_lenet", f"data.root={real_data}", "train.steps=5", "lottery.rounds=3")
    assert [sum(kept(f"round_0{r}").values()) for r in range(4)] == [
        266_200,
        212_959,
        170_366,
        136_291,
    ]


@pytest.mark.parametrize("method", ["method=lamp", "method=snip", "method.pattern=block2x2"])
def test_other_scores_and_patterns(method):
    run(*LOTTERY, method, "lottery.controls=[shuffle]")
    plain = tensors(run(*LOTTERY, "lottery.controls=[]", out="plain"), "round_02", "masks")
    first, second = (
        tensors("out", stage, "masks")["fc1.weight"] for stage in ("round_01", "round_02")
    )
    assert stages("out")["round_02"]["masked_sparsity"] == pytest.approx(0.64, abs=1e-3)
    assert not (second & ~first).any()
    assert not torch.equal(second, plain["fc1.weight"])


def test_channel_tickets_and_their_controls_prune_batch_norm_too():
    run(
        "+exp=lottery",
        *TOY_CONVNET,
        "lottery.rounds=2",
        "method.pattern=channel",
        "method.budget=uniform",
        "lottery.controls=[shuffle]",
    )
    for stage in ("round_02", "round_02_shuffle"):
        weights = tensors("out", stage)
        live = weights["layer3.0.conv1.weight"].flatten(1).any(1)
        assert live.sum() == 6
        assert torch.equal(weights["layer3.0.bn1.weight"] != 0, live)


def test_a_run_is_skipped_extended_and_moved(starts):
    run(*LOTTERY, "lottery.rounds=1", "lottery.controls=[]", out="first")
    run(*LOTTERY, "lottery.rounds=1", "lottery.controls=[]", out="first")
    assert len(starts) == 2
    shutil.move("first", "out")
    run(*LOTTERY, "train.eval_batch_size=500", "optim.weight_decay=0", "threads=1")
    assert len(starts) == 5
    assert_same_run("out", run(*LOTTERY, out="whole"))


def test_another_config_is_refused_and_nothing_is_overwritten(capsys):
    before = file_contents(run(*LOTTERY))
    error = refusal(capsys, *LOTTERY, "optim.lr=0.2", "seed=1", "+data.seed=3", "out=out")
    assert "optim.lr: 0.05 there, 0.2 now" in error
    assert "seed: 0 there, 1 now" in error
    assert "inputs.data" in error
    assert file_contents("out") == before


def test_rounds_have_their_own_data_order_unless_a_data_seed_is_given(monkeypatch):
    seeds, steps = [], Trainer.steps
    monkeypatch.setattr(Trainer, "steps", lambda own: seeds.append(own.data_seed) or steps(own))
    run(*LOTTERY, "lottery.rounds=1", "train.steps=1")
    run(*LOTTERY, "lottery.rounds=1", "train.steps=1", "train.data_seed=4", out="shared")
    dense, ticket, control, *shared = seeds
    assert dense != ticket == control
    assert shared == [4, 4, 4]


def test_wanda_ranks_each_outputs_survivors_by_weight_times_input():
    protocol = ("train.calibration_examples=50", "train.calibration_order=first")
    run(*LOTTERY, "method=wanda", "lottery.rate=0.5", "lottery.controls=[shuffle]", *protocol)
    ((images, _),) = toy_data().train.batches([torch.arange(50)])
    for previous, stage, count in (("round_00", "round_01", 128), ("round_01", "round_02", 64)):
        scores = tensors("out", previous)["fc1.weight"].abs() * images.flatten(1).norm(dim=0)
        mask = scores >= scores.topk(count).values[:, -1:]
        assert torch.equal(tensors("out", stage, "masks")["fc1.weight"], mask)
    assert stages("out")["round_02"]["calibration"]["examples"] == 50


@pytest.mark.parametrize("method", ["magnitude", "wanda"])
def test_owl_removes_the_rate_in_every_round_and_not_evenly(method):
    keys = ("lottery.rounds=6", "lottery.rate=0.5", "lottery.controls=[]", "train.steps=4")
    run(*LOTTERY, f"method={method}", "method.budget=owl", *keys)
    counts = [sum(kept(stage)[name] for name in HIDDEN) for stage in stages("out")]
    assert counts[1:] == [count - round(count / 2) for count in counts[:-1]]
    assert abs(kept("round_01")["fc2.weight"] / 1200 - 0.5) > 0.1


def test_a_fitted_budget_that_wants_more_than_a_layer_has_left_still_meets_the_rate():
    class AllToTheFirst(FittedBudget):
        def quotas_for(self, network, sparsity):
            return {("a",): 10, ("b",): 0, ("c",): 3}

    masks = {name: torch.arange(10) < n for name, n in {"a": 4, "b": 10, "c": 8}.items()}
    quotas = RoundBudget(AllToTheFirst()).quotas_for(Network(None, masks, masks), 0.4)
    assert quotas == {("a",): 4, ("b",): 4, ("c",): 5}  # The 6 go back as 10 to 5.


def test_the_flops_budget_removes_the_rate_of_the_prunable_flops():
    keys = ("lottery.rounds=2", "lottery.controls=[]", "train.steps=2", "method.budget=flops")
    results = list(stages(run("+exp=lottery", *TOY_CONVNET, *keys)).values())
    classifier = 2 * results[0]["layers"]["fc.weight"]["total"]
    flops = [result["inference_flops"] - classifier for result in results]
    assert flops == pytest.approx([flops[0] * 0.6**round for round in range(3)], abs=128)
    assert results[2]["sparsity"] < 0.63  # The weights that cost most went first.


@pytest.mark.parametrize("method", ["magnitude", "wanda"])
def test_rounds_lead_to_an_n_of_m_pattern_and_end_there(method):
    keys = ("lottery.rounds=5", "lottery.controls=[shuffle]", "train.steps=2")
    results = stages(run(*LOTTERY, f"method={method}", "method.pattern=1:4", *keys))
    tickets = [result["masked_sparsity"] for result in results.values() if not result["control"]]
    assert tickets == pytest.approx([0, 0.4, 0.64, 0.75], abs=1e-3)
    for stage in ("round_03", "round_03_shuffle"):
        masks = tensors("out", stage, "masks")
        assert all((masks[name].view(-1, 4).sum(1) == 1).all() for name in HIDDEN)


@pytest.mark.filterwarnings("ignore:.*rows to fit them on")
def test_sparsegpt_hands_its_refitted_weights_to_a_round_that_does_not_rewind(starts):
    keys = ("lottery.rounds=1", "lottery.controls=[]", "train.calibration_order=first")
    run(*LOTTERY, "method=sparsegpt", "lottery.retrain=lr_rewind", *keys)
    model = analysis.load_runs("out")[0].model("round_00")
    batches = [images for images, _ in toy_data().train.batches(torch.arange(128).split(32))]
    st.sparsify(model, None, st.methods.sparsegpt(0.4), exclude="last", calibration=batches)
    assert_same_tensors(starts[1][0], dict(st.bake(model).state_dict()))


def test_the_default_finds_a_ticket(capsys):
    """Rounding alone moves one seed's gaps by up to 0.7 points, so this takes the mean of three.

    Measured: the ticket is 1.4 points under dense, and 3.2 over its control.
    """
    under_dense, over_control = [], []
    for seed in range(3):
        quicker = ("lottery.control_rounds=[8]", "train.eval_every=100%")
        results = stages(run("+exp=lottery", *quicker, f"seed={seed}", out=str(seed)))
        dense, ticket, control = (
            results[name]["test_accuracy"] for name in ("round_00", "round_08", "round_08_reinit")
        )
        assert results["round_08"]["sparsity"] == pytest.approx(0.98, abs=0.001)
        under_dense.append(dense - ticket)
        over_control.append(ticket - control)
    assert statistics.fmean(under_dense) <= 0.02
    assert statistics.fmean(over_control) >= 0.02
    shown = capsys.readouterr().out
    assert "data=fashion_mnist" in shown
    assert f"{control:.2%}" in shown.rpartition("density")[2]
    assert "\x1b" not in shown


@pytest.mark.filterwarnings("ignore:.*(No weight is left|has no weights left)")
def test_it_ends_once_a_round_removes_nothing_and_then_counts_as_finished(capsys):
    line = ["+exp=lottery", *QUICK, "train.steps=2", "lottery.rounds=200", "lottery.controls=[]"]
    line += ["launcher=basic", "out=sweep"]
    assert sweep.main(line) == 0
    assert "removes no weight, so the lottery ends" in capsys.readouterr().out
    (found,) = analysis.load_runs("sweep")
    sparsities = [stage["sparsity"] for stage in found.stages.values()]
    assert found.finished
    assert 10 < len(sparsities) == len(set(sparsities)) < 25
    assert sweep.main(line) == 0
    assert "1 finished, 0 to run" in capsys.readouterr().out


def test_reinit_is_a_new_draw_or_is_refused(capsys):
    own = ("+exp=lottery", *TOY, "~model.width", "~model.init", "lottery.rounds=1")
    torch.save(networks.flat().state_dict(), "pretrained.pt")
    loading = (*own, "model._target_=tests.support.networks.flat", "+model.file=pretrained.pt")
    assert "loads pretrained weights" in refusal(capsys, *loading)
    run(*loading, "lottery.controls=[shuffle]", out="shuffled")
    run(*own, "model._target_=tests.support.networks.drawn_by_numpy", "optim.lr=0")
    ticket, control = (tensors("out", s)["1.weight"] for s in ("round_01", "round_01_reinit"))
    assert (ticket != control)[ticket != 0].all()


def test_supermasks_are_cut_in_one_shot_from_the_dense_run_and_never_train():
    keys = ("retrain=never", "rounds=2", "rate=0.5", "controls=[signed_constant]")
    line = ("+exp=lottery", *QUICK, "method.budget=uniform", "method.score=same_sign")
    folder = run(*line, *(f"lottery.{key}" for key in keys))
    first, last = (tensors(folder, "round_00", k)["fc1.weight"] for k in ("rewind", "weights"))
    score = last * first.sign()
    kept = score >= score.flatten().topk(score.numel() // 4).values[-1]
    assert torch.equal(tensors(folder, "round_02")["fc1.weight"], first * kept)
    constants = tensors(folder, "round_02_signed_constant")["fc1.weight"]
    torch.testing.assert_close(constants, first.sign() * first.std(correction=0) * kept)
    assert [result["steps"] for result in stages(folder).values()] == [8, 0, 0, 0, 0]
