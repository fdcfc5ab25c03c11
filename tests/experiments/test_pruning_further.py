import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, strategies

import sparsetrain as st
from sparsetrain.config.composing import compose_config
from tests.support import METHODS, STRUCTURED, TOY_CONVNET, refusal, run
from tests.support.run_files import assert_same_run, stages, tensors
from tests.support.small_models import coin_flips, mlp, sgd, train
from tests.support.trainers import MLP, interrupt, trainer

FURTHER = (*MLP, "start.run=half")


@pytest.fixture(scope="module")
def made_once(tmp_path_factory):
    return run(
        *MLP,
        "method=magnitude",
        "method.sparsity=0.4",
        "method.budget=uniform",
        out=tmp_path_factory.mktemp("half") / "run",
    )


@pytest.fixture
def half(made_once):
    return tensors(shutil.copytree(made_once, "half"), kind="masks")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(start sparser|rows to fit them on|cannot take the pattern)")
@pytest.mark.parametrize(
    "name", sorted(set(METHODS) - STRUCTURED - {"dense", "small_dense", "slimming"})
)
def test_every_method_stays_under_the_starting_masks_at_every_step(name, half):
    keys = compose_config([f"method={name}"])["method"]
    wanted = {"sparsity": 0.8, "budget": "uniform", "init": "null"}
    options = [f"method.{k}={v}" for k, v in wanted.items() if k in keys and "ste" not in name]
    made = trainer(*FURTHER, f"method={name}", *options)
    for _ in made.steps():
        assert not any((mask & ~half[key]).any() for key, mask in made.sparsifier.masks.items())
    assert not any(made.result().state_dict()[key][~mask].any() for key, mask in half.items())
    if name not in ("str", "variational_dropout", "srste", "sste", "srigl", "maskllm"):
        assert made.report().sparsity == pytest.approx(0.8, abs=2e-4)


def test_gradual_pruning_ramps_from_the_starting_sparsity(half):
    ramp = ("method.sparsity=0.8", "method.start=0", "method.end=10", "method.interval=5")
    made = trainer(*FURTHER, "method=gmp", *ramp)
    sparsities = {step: made.report().sparsity for step in made.steps()}
    assert [sparsities[step] for step in (1, 5, 10)] == pytest.approx([0.4, 0.75, 0.8], abs=2e-4)


@pytest.mark.slow
def test_an_excluded_layer_keeps_its_mask_through_a_resume(half, monkeypatch):
    overrides = (*FURTHER, "method=gmp", "masks.exclude=[last]")
    assert interrupt(monkeypatch, overrides, 10) > 0
    assert_same_run(run(*overrides), run(*overrides, out="whole"))
    assert torch.equal(tensors("out", kind="masks")["fc3.weight"], half["fc3.weight"])
    assert not tensors("out")["fc3.weight"][~half["fc3.weight"]].any()


@pytest.mark.slow
def test_a_lottery_and_its_controls_go_on_from_a_sparse_stage(half):
    run("+exp=lottery", *FURTHER, "lottery.rounds=1", "lottery.controls=[reinit,shuffle,random]")
    kept = {
        n: r["layers"]["fc1.weight"]["kept"] + r["layers"]["fc2.weight"]["kept"]
        for n, r in stages("out").items()
    }
    assert kept.pop("round_00") == 0.6 * (7680 + 300)
    assert set(kept.values()) == {round(0.6 * 0.6 * (7680 + 300))}
    for stage in stages("out"):
        masks = tensors("out", stage, "masks")
        assert not any((masks[name] & ~mask).any() for name, mask in half.items())
        assert torch.equal(masks["fc3.weight"], half["fc3.weight"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*cannot take the pattern")
def test_channels_are_pruned_further_with_their_norms():
    channels = (*TOY_CONVNET, "method=magnitude", "method.pattern=channel", "train.steps=2")
    before = tensors(run(*channels, "method.sparsity=0.3", out="a"), kind="masks")
    after = tensors(run(*channels, "method.sparsity=0.6", "start.run=a"), kind="masks")
    assert not any((after[name] & ~mask).any() for name, mask in before.items())
    assert torch.equal(after["bn1.weight"], after["conv1.weight"].flatten(1).any(1))
    assert stages("out")["train"]["sparsity"] > stages("a")["train"]["sparsity"]


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (("method.sparsity=0.3",), "40.00% sparse already"),
        (("method.pattern=block2x2",), "not made of this pattern's whole blocks"),
    ],
)
def test_what_cannot_be_pruned_further_is_refused(method, message, half, capsys):
    assert message in refusal(capsys, *FURTHER, "method=gmp", *method, "out=out")
    assert not Path("out").exists()


@pytest.mark.slow
@given(strategies.integers(0, 99), strategies.sampled_from(["magnitude", "dpf", "gmp"]))
def test_in_the_library_the_count_is_exact_and_nothing_returns(seed, name):
    model = mlp(seed)
    bounds = {"0.weight": coin_flips(model[0].weight, seed)}
    method = getattr(st.methods, name)(0.75, "global").under(bounds)
    sparsifier = st.sparsify(model, optimizer := sgd(model), method, total_steps=4)
    train(model, optimizer, 4)
    assert sum(int(mask.sum()) for mask in sparsifier.masks.values()) == 36
    assert not model[0].weight[~bounds["0.weight"]].any()
