"""FLAP, against hand-worked values and least squares, and with the biases that it adds."""

import copy
import re

import pytest
import torch
import transformers
from torch import nn

import sparsetrain as st
from sparsetrain import deploy, export
from sparsetrain.analysis import load_runs
from sparsetrain.models import weights
from sparsetrain.sparsity.calibration.refitting import compensated
from tests.support import run
from tests.support.hub_folders import WORDS, save_tokenizer
from tests.support.run_files import assert_same_run, stages
from tests.support.small_models import batch, convnet, mlp
from tests.support.tiny_families import tiny
from tests.support.trainers import interrupt

INPUTS = torch.tensor([[1.0, 3.0, 0.0], [3.0, 3.0, 4.0]])
TOKENS = torch.randint(2, len(WORDS), (8, 12), generator=torch.Generator().manual_seed(0))
GROUPED = {"num_attention_heads": 4, "head_dim": 4}


def worked(bias=True):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1, bias=bias))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    model[0].weight.data, model[1].weight.data = torch.eye(3), torch.tensor([[1.0, 5.0, 2.0]])
    return model


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize(
    ("sparsity", "refit", "weight", "bias"),
    [
        (1 / 3, False, [1, 0, 2], 15),
        (2 / 3, False, [0, 0, 2], 17),
        (2 / 3, True, [0, 0, 2 + 2 / 4.04], 17 - 4 / 4.04),  # It is 2.5 and 16 without damping.
    ],
)
def test_the_hand_worked_values(sparsity, refit, weight, bias, has_bias):
    method = st.methods.flap(sparsity, refit=refit)
    st.sparsify(model := worked(has_bias), None, method, calibration=INPUTS.split(1))
    assert model[1].weight[0].tolist() == pytest.approx(weight)
    assert model[1].bias.item() == pytest.approx(bias)


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("refit", [True, False])
def test_the_solver_is_least_squares(refit, has_bias):
    torch.manual_seed(0)
    inputs, weight = (
        (torch.randn(50, 6) @ torch.randn(6, 6) + 2).double(),
        torch.randn(3, 6).double(),
    )
    mask, mean = (torch.arange(6) < 4).expand(3, 6), inputs.mean(0)
    options = {"has_bias": has_bias, "refit": refit, "damping": 0}
    new, shift = compensated(weight, mask, mean, inputs.T @ inputs / 50, **options)
    wanted = (inputs if refit else inputs.where(mask[0], mean)) @ weight.T
    given = torch.cat([inputs[:, :4], torch.ones(50, int(has_bias))], 1)
    best = given @ torch.linalg.pinv(given) @ wanted
    torch.testing.assert_close(inputs @ new.T + shift * has_bias, best)


def test_under_earlier_masks_the_refit_keeps_them_and_lowers_every_rows_error():
    torch.manual_seed(0)
    inputs = torch.randn(99, 3) @ torch.randn(3, 8) + torch.randn(99, 8) / 9
    earlier = torch.rand(20, 8) < 0.6
    weight, mask = torch.randn(20, 8) * earlier, earlier & (torch.arange(8) < 5)
    errors = []
    for refit in (False, True):
        moments = inputs.mean(0), inputs.T @ inputs / 99
        new, shift = compensated(weight, mask, *moments, has_bias=True, refit=refit)
        assert not new[~mask].any()
        errors.append((inputs @ (new - weight).T + shift).square().sum(0))
    assert (errors[1] <= errors[0] + 1e-4).all()


@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_takes_over_the_channels_that_are_copies(groups):
    torch.manual_seed(0)
    reader = nn.Conv2d(4, 4, 3, padding=1, groups=groups, bias=False)
    model, images = nn.Sequential(nn.Conv2d(2, 4, 1), nn.ReLU(), reader), torch.randn(32, 2, 6, 6)
    model[0].bias.data.zero_()
    model[0].weight.data = torch.tensor([[1, 0], [0.3, 0], [0, 1], [0, 0.3]])[..., None, None]
    before = model(images)
    st.sparsify(model, None, st.methods.flap(0.5), calibration=[images])
    smaller = deploy.shrink(model, images)
    assert (smaller[2].in_channels, smaller[2].bias) == (2, None)
    assert (smaller(images) - before).norm() < 0.01 * before.norm()


def test_a_convnet_is_nearer_to_the_dense_one_than_under_the_same_masks_alone():
    model, images = convnet().eval(), batch(convnet())[0]
    plain, before = copy.deepcopy(model), model(images)
    masks = st.sparsify(model, None, st.methods.flap(0.5), calibration=[images]).masks
    st.sparsify(plain, None, st.methods.fixed(masks))
    assert (model(images) - before).norm() < (plain(images) - before).norm() / 3


@pytest.mark.parametrize(
    ("family", "pattern", "switches"),
    [
        ("llama", "channel+head", {"mlp_bias", "attention_bias"}),
        ("qwen3", "channel+head", {"attention_bias"}),
        ("gpt2", "channel", set()),
    ],
)
def test_a_language_model_trains_on_and_saves_as_a_stock_one(family, pattern, switches):
    model = tiny(family, **({} if family == "gpt2" else GROUPED))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    method = st.methods.flap(0.5, pattern=pattern)
    report = st.sparsify(model, optimizer, method, calibration=[TOKENS]).report()
    assert {key for key, on in vars(model.config).items() if "_bias" in key and on} == switches
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    assert all(parameter.grad is None for parameter in model.parameters())
    smaller = deploy.shrink(model, TOKENS)
    assert (report.unit_sparsity, report.shrunk_parameters) == (0.5, smaller.num_parameters())
    for name, each in (("masked", model), ("small", smaller)):
        each.save_pretrained(name)
        loaded, notes = type(smaller).from_pretrained(name, output_loading_info=True)
        assert not any(notes.values())
        torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits)


def test_padding_is_left_out():
    padded = {
        "input_ids": nn.functional.pad(TOKENS, (0, 5)),
        "attention_mask": (torch.arange(17) < 12).long().expand(8, -1),
    }
    models = tiny("llama"), tiny("llama")
    for model, given in zip(models, (TOKENS, padded), strict=True):
        st.sparsify(model, None, st.methods.flap(0.25), calibration=[given])
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=1e-4, rtol=0)


def test_an_error_takes_the_added_biases_away():
    before = copy.deepcopy((model := mlp(bias=False)).state_dict())
    with pytest.raises(st.UsageError, match="not finite"):
        st.sparsify(model, None, st.methods.flap(0.5), calibration=[torch.full((9, 8), torch.nan)])
    torch.testing.assert_close(model.state_dict(), before)


def test_what_it_cannot_make_up_for_is_refused_by_name():
    with pytest.raises(st.UsageError, match="whole units"):
        st.methods.flap(0.5, pattern="2:4")
    normed = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2))
    upward = nn.Sequential(nn.Conv1d(4, 4, 1), nn.ConvTranspose1d(4, 2, 2))
    for model, cause in ((normed, "statistics"), (upward, r"1\.weight.*transposed")):
        with pytest.raises(st.UsageError, match=cause):
            st.sparsify(model, None, st.methods.flap(0.5), calibration=[torch.randn(9, 4, 4)])


@pytest.mark.parametrize("kind", ["state_dict", "packed", "shrunk"])
def test_only_a_file_that_flap_gave_biases_adds_them_to_a_model(kind):
    def loaded(model):
        getattr(deploy, f"save_{kind}")(model, "file")
        if kind != "state_dict":
            return getattr(deploy, f"load_{kind}")("file", mlp(bias=False))
        adds_biases, fresh = weights.has_added_biases("file"), mlp(bias=False)
        state = weights.fitted(weights.read_weights("file"), fresh, adds_biases=adds_biases)
        weights.load_weights(fresh, state)
        return fresh

    with pytest.raises(st.UsageError, match=r"another architecture.*0\.bias"):
        loaded(mlp(bias=True))
    model, inputs = mlp(bias=False), torch.randn(32, 8)
    st.sparsify(model, None, st.methods.flap(0.5), calibration=[inputs])
    smaller = deploy.shrink(model, inputs)
    assert smaller[2].bias.requires_grad
    again = loaded(loaded(smaller if kind == "shrunk" else model))
    torch.testing.assert_close(again(inputs), model(inputs))


@pytest.mark.parametrize("method", [st.methods.flap(0.25), st.methods.sparsegpt(0.5)])
def test_too_few_rows_are_one_warning_for_all_layers(method):
    model = nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 16), nn.Linear(16, 2))
    with pytest.warns(st.SparsetrainWarning) as caught:
        st.sparsify(model, None, method, calibration=[torch.randn(3, 2)])
    (message,) = [str(each.message) for each in caught]
    assert re.match(r"2.weight has 1[26] inputs.* only 3 rows.* for 1.weight as well", message)


@pytest.mark.slow
def test_a_runs_added_biases_are_resumed_stored_exported_and_trained_on(tmp_path, monkeypatch):
    tiny("llama").save_pretrained("llama")
    save_tokenizer("llama", pads=False)
    (tmp_path / "text.txt").write_text(" ".join(WORDS[n] for n in TOKENS.flatten().tolist() * 5))
    text = ("data=text", "data.train=text.txt", "data.length=8", "train.batch_size=4")
    common = ("model=hf", "model.name=llama", *text, "train.calibration_examples=8")
    pruning = (*common, "method=flap", "train.steps=4")
    (pruned,) = stages(run(*pruning, out="pruned")).values()
    assert interrupt(monkeypatch, pruning, at=2)
    assert_same_run(run(*pruning), "pruned")
    for take in ("trained", "shrunk"):
        keys = (*common[:-1], "start.run=pruned", f"start.take={take}", "train.steps=0")
        assert stages(run(*keys, out=take))["train"]["test_loss"] == pytest.approx(
            pruned["test_loss"]
        )
        further = (*common[:-1], f"start.run={take}", "train.steps=0")
        assert stages(run(*further, out=f"after_{take}"))["train"]["test_loss"] == pytest.approx(
            pruned["test_loss"]
        )
    assert export.main(["pruned", "--format", "hf", "--out", "small"]) == 0
    loaded = transformers.LlamaForCausalLM.from_pretrained("small")
    assert loaded.config.intermediate_size == 12
    assert loaded.model.layers[0].mlp.down_proj.bias.any()
    stored = load_runs("shrunk")[0].model(allow_import=True)
    torch.testing.assert_close(loaded(TOKENS).logits, stored(TOKENS).logits)
