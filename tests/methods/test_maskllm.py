"""MaskLLM against hand-worked values, autograd, and the prior that it starts from."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparsetrain as st
from sparsetrain.integrations.transformers import SparsityCallback
from tests.support import QUICK, run
from tests.support.language_models import language_model, tokens, train_on_tokens
from tests.support.run_files import stages, tensors

PRIOR = {"weight": torch.tensor([[True, True, False, False]])}


def masked(model, total_steps=10, pattern="2:4", **options):
    optimizer = torch.optim.Adam(model.parameters())
    method = st.methods.maskllm(pattern, **options)
    return st.sparsify(model, optimizer, method, total_steps=total_steps, seed=0), optimizer


def mask_of(layer):
    return layer.parametrizations.weight[0]


def test_the_prior_adds_three_deviations_for_each_shared_entry():
    masked(without := nn.Linear(4, 1), prior_strength=0)
    masked(given := nn.Linear(4, 1), prior=PRIOR)
    under = st.methods.maskllm().under(PRIOR)
    st.sparsify(started := nn.Linear(4, 1), None, under, total_steps=1, seed=0)
    by_magnitude = nn.Linear(4, 1)
    by_magnitude.weight.data = torch.tensor([[3.0, -4.0, 1.0, 2.0]])
    masked(by_magnitude)
    for layer in (given, started, by_magnitude):
        gain = mask_of(layer).logits - mask_of(without).logits
        torch.testing.assert_close(gain, torch.tensor([[0.03, 0, 0, 0, 0, -0.03]]))
        assert layer.parametrizations.weight.original.all()


@pytest.mark.filterwarnings("ignore:.*rows to fit them on")
@pytest.mark.parametrize(("name", "kind"), [("sparsegpt", "gpt2"), ("wanda", "llama")])
def test_a_named_prior_is_that_methods_masks_on_the_dense_weights(name, kind):
    given, pruned, named = (copy.deepcopy(m) for m in [language_model(kind)] * 3)
    options, one_shot = {"total_steps": 2, "seed": 0}, getattr(st.methods, name)(0.5, pattern="2:4")
    masks = st.sparsify(pruned, None, one_shot, calibration=[tokens()]).masks
    st.sparsify(given, None, st.methods.maskllm(prior=masks), **options)
    method = st.methods.maskllm(prior=name)
    with pytest.raises(st.UsageError, match="needs calibration="):
        st.sparsify(named, None, method, **options)
    with pytest.raises(st.UsageError, match="two priors"):
        method.under(masks)
    st.sparsify(named, None, method, calibration=[tokens()], **options)
    torch.testing.assert_close(named.state_dict(), given.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("prior", ["wanda", "masks"])
def test_trainer_resumes_it_from_a_checkpoint_of_pruned_weights(prior, tmp_path):
    rows, dense = [{"input_ids": row, "labels": row} for row in tokens()], language_model("llama")
    options = {"calibration": [tokens()]}
    if prior == "masks":  # Its zeros must stay pruned after the resume too.
        sparsifier = st.sparsify(dense, None, st.methods.magnitude(0.3, "uniform"))
        prior, options = sparsifier.masks, {}
        sparsifier.remove()

    def train(checkpoint=None):
        arguments = transformers.TrainingArguments(
            str(tmp_path), max_steps=3, save_steps=1, use_cpu=True, disable_tqdm=True
        )
        callback = SparsityCallback(st.methods.maskllm(prior=prior, logit_lr=0.05), **options)
        model = copy.deepcopy(dense)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[callback])
        trainer.train(checkpoint)
        return callback.sparsifier.masks, dict(model.named_parameters())

    torch.testing.assert_close(train(), train(str(tmp_path / "checkpoint-1")), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*rows to fit them on")
def test_the_runner_calibrates_a_prior_and_keeps_the_dense_weights():
    start = (
        *QUICK,
        f"start.run={run(*QUICK, out='dense')}",
        "method.pattern=2:4",
        "masks.include=fc1",
    )
    run(*start, "method=sparsegpt", "train.steps=null", "train.epochs=0", out="pruned")
    held = ("method.prior_strength=100", "train.steps=2")
    run(*start, "method=maskllm", "method.prior=sparsegpt", *held)
    mask = tensors("pruned", kind="masks")["fc1.weight"]
    assert tensors("out")["fc1.weight"].equal(tensors("dense")["fc1.weight"] * mask)
    assert stages("out")["train"]["calibration"] == stages("pruned")["train"]["calibration"]


def test_equal_logits_without_noise_keep_half_of_every_weight(monkeypatch):
    masked(layer := nn.Linear(8, 2))
    mask_of(layer).logits.data.zero_()
    monkeypatch.setattr(mask_of(layer), "noise", lambda: torch.zeros(4, 6))
    torch.testing.assert_close(layer.weight, layer.parametrizations.weight.original / 2)


def test_half_way_the_soft_mask_and_the_rewards_gradient_are_those_of_a_plain_version():
    weight = (layer := nn.Linear(4, 1)).weight.detach().clone()
    _, optimizer = masked(layer, weight_reward=0.5, logit_lr=0)
    for _ in range(5):
        optimizer.step()
    logits = mask_of(layer).logits.detach().requires_grad_()
    table = [list(map(float, row)) for row in ("1100", "1010", "1001", "0110", "0101", "0011")]
    soft = ((300 * logits + mask_of(layer).noise()) / 2.025).softmax(1) @ torch.tensor(table)
    torch.testing.assert_close(layer.weight, weight * soft)
    ((weight * soft).sum() - 0.25 * (weight * soft).square().sum()).backward()
    layer.weight.sum().backward()
    optimizer.step()
    torch.testing.assert_close(mask_of(layer).logits.grad, logits.grad)


def test_the_noise_is_gumbel_and_new_in_each_step_and_layer():
    _, optimizer = masked(model := nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128)))
    draws = [mask_of(layer).noise().flatten() for layer in model]
    optimizer.step()
    draws += [mask_of(model[0]).noise().flatten(), draws[0].roll(1)]
    assert draws[0].mean() == pytest.approx(0.5772, abs=0.03)
    assert draws[0].var() == pytest.approx(torch.pi**2 / 6, abs=0.08)
    assert (torch.stack(draws).corrcoef() - torch.eye(4)).abs().max() < 0.03


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_activation_checkpointing_changes_no_gradient(is_reentrant):
    masked(layer := nn.Linear(8, 8))
    inputs, found = torch.randn(3, 8, requires_grad=True), []
    for call in (layer, lambda x: checkpoint(layer, x, use_reentrant=is_reentrant)):
        layer.zero_grad()
        call(inputs).square().sum().backward()
        found.append(mask_of(layer).logits.grad)
    assert torch.equal(*found)


@pytest.mark.parametrize(("kind", "n", "m"), [("gpt2", 1, 4), ("gpt_oss", 4, 8)])
def test_other_layouts_and_patterns_end_with_n_of_m_of_the_first_weights(kind, n, m):
    dense = copy.deepcopy(model := language_model(kind).to(torch.bfloat16))
    sparsifier, optimizer = masked(model, 2, f"{n}:{m}")
    train_on_tokens(model, optimizer, 2)
    masks = sparsifier.masks
    for name, weight in st.bake(model).named_parameters():
        assert torch.equal(weight, dense.get_parameter(name) * masks.get(name, True))
    for name, mask in masks.items():
        by_inputs = mask if "self_attn" in name else mask.mT
        assert (by_inputs.reshape(-1, m).sum(1) == n).all()


def test_it_improves_on_its_prior_in_a_trained_model():
    torch.manual_seed(0)
    inputs = torch.randn(256, 16) * torch.logspace(-1, 0.5, 16)[torch.randperm(16)]
    targets = torch.tanh(inputs @ torch.randn(16, 4) / 4)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))

    def loss(model):
        return (model(inputs) - targets).square().mean()

    def train(optimizer):
        for _ in range(200):
            optimizer.zero_grad()
            loss(model).backward()
            optimizer.step()

    train(torch.optim.Adam(model.parameters(), 0.01))
    st.sparsify(prior := copy.deepcopy(model), None, st.methods.magnitude(0.5, pattern="2:4"))
    train(masked(model, 200)[1])
    assert loss(st.bake(model)) < 0.5 * loss(prior)


def test_what_it_cannot_learn_is_refused():
    for pattern, cause in (("unstructured", "needs an N:M"), ("8:16", "12,870 logits")):
        with pytest.raises(st.UsageError, match=cause):
            st.methods.maskllm(pattern)
    with pytest.raises(st.UsageError, match=r"no prior 'sparsgpt'.*sparsegpt"):
        st.methods.maskllm(prior="sparsgpt")
    st.sparsify(layer := nn.Linear(4, 2), None, st.methods.magnitude(0.5, pattern="2:4")).remove()
    with pytest.raises(st.UsageError, match="2:4 already"):
        masked(layer)
    with pytest.raises(st.UsageError, match="total_steps"):
        st.sparsify(nn.Linear(4, 2), None, st.methods.maskllm())
