"""Saved models load without sparsetrain, and a schedule comes back with its optimizer."""

import copy
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.checkpoint import state_dict as distributed

import sparsetrain as st
from tests.support.comparisons import assert_same_tensors
from tests.support.language_models import language_model, tokens
from tests.support.small_models import mlp, sgd, train


@pytest.mark.parametrize(
    ("kind", "method", "include"),
    [
        ("gpt2", st.methods.magnitude(0.5), None),
        ("gpt2", st.methods.magnitude(0.5), "*"),
        ("gpt2", st.methods.dpf(0.5, end=0), "*"),
        ("llama", st.methods.str(logit=-4.0, logit_decay=0.1), None),
        ("mixtral", st.methods.static(0.5), None),
    ],
)
@pytest.mark.parametrize("how", ["whole", "a part", "a given state", "a copy"])
def test_from_pretrained_gives_the_masked_model(kind, method, include, how):
    model = language_model(kind).eval()
    part = model.base_model if how == "a part" else model
    st.sparsify(part, None, method, include=include)
    name, norm = next((n, p) for n, p in part.named_parameters() if p.dim() == 1)
    st.freeze(part, None, frozen={name: norm > 0})
    given = {"state_dict": model.state_dict()} if how == "a given state" else {}
    (copy.deepcopy(model) if how == "a copy" else model).save_pretrained("saved", **given)
    loaded, faults = type(model).from_pretrained("saved", output_loading_info=True)
    if how == "a part":  # The model around it is not known, so it saves the masks too.
        assert all("parametrizations" in k or "frozen" in k for k in faults.pop("unexpected_keys"))
    assert not any(faults.values())
    assert torch.equal(loaded(tokens()).logits, model(tokens()).logits)
    assert any("parametrizations" in key for key in model.state_dict())
    assert "save_pretrained" not in vars(st.bake(model))


@pytest.mark.filterwarnings("ignore:Every score is 0")
def test_a_plain_state_dict_is_the_baked_models():
    st.sparsify(model := mlp(), None, st.methods.movement(0.5, start=0, end=0))
    st.freeze(model, None, frozen={"0.bias": model[0].bias > 0})
    assert_same_tensors(st.plain_state_dict(model), st.bake(model).state_dict())


def started(method, with_optimizer=True):
    optimizer = torch.optim.Adam((model := mlp()).parameters(), 0.01)
    return (
        model,
        optimizer,
        st.sparsify(model, optimizer if with_optimizer else None, method, total_steps=20),
    )


@pytest.mark.parametrize("attached", ["before", "after"])
@pytest.mark.parametrize("name", ["gmp", "rigl", "snfs", "acdc"])
def test_the_model_and_the_optimizer_are_all_that_a_resume_needs(name, attached):
    method = getattr(st.methods, name)(0.7)
    model, optimizer, _ = started(method)
    train(model, optimizer, 7)
    torch.save([model.state_dict(), optimizer.state_dict()], "checkpoint.pt")
    train(model, optimizer, 13, first=7)
    resumed, second, sparsifier = started(method, with_optimizer=attached == "before")
    for part, state in zip((resumed, second), torch.load("checkpoint.pt"), strict=True):
        part.load_state_dict(state)
    sparsifier.attach(second)
    assert sparsifier.step == 7
    train(resumed, second, 13, first=7)
    assert_same_tensors(resumed.state_dict(), model.state_dict())


@pytest.mark.parametrize("other", [st.methods.gmp(0.8), st.methods.rigl(0.7), st.methods.dpf(0.7)])
def test_the_state_of_another_method_or_sparsity_is_refused(other):
    model, optimizer, sparsifier = started(st.methods.gmp(0.7))
    train(model, optimizer, 7)
    _, second, theirs = started(other)
    for loader, saved in ((theirs, sparsifier), (second, optimizer)):
        with pytest.raises(st.UsageError, match="another method or sparsity"):
            loader.load_state_dict(saved.state_dict())
    assert (theirs.step, second.state) == (0, {})


def test_rewinding_an_optimizer_leaves_the_masks_alone():
    model, optimizer, sparsifier = started(st.methods.magnitude(0.2))
    initial = copy.deepcopy((st.bake(model).state_dict(), optimizer.state_dict()))
    ticket = st.sparsify(mlp(1), None, st.methods.magnitude(0.8)).masks
    sparsifier.set_masks(ticket)
    model.load_state_dict(initial[0])
    optimizer.load_state_dict(initial[1])
    assert_same_tensors(sparsifier.masks, ticket)
    started(st.methods.fixed(ticket))[1].load_state_dict(initial[1])


def test_a_dense_runs_optimizer_state_finds_its_parameters():
    train(dense := mlp(), first := sgd(dense), 3)
    sparsifier = st.sparsify(model := mlp(), None, st.methods.magnitude(0.5))
    sparsifier.attach(second := sgd(model))
    second.load_state_dict(first.state_dict())
    for name, parameter in dense.named_parameters():
        assert_same_tensors(second.state[model.get_parameter(name)], first.state[parameter])


def with_masked_norm():
    """Masking the norm's weight swaps it with a bias of the same shape in `parameters()`."""
    model = nn.Sequential(nn.LayerNorm(8))
    method = st.methods.fixed({"0.weight": torch.arange(8) > 1})
    return model, st.sparsify(model, None, method)


@pytest.mark.parametrize("is_followed", [True, False])
def test_nameless_optimizer_state_in_the_released_order_finds_its_parameters(is_followed):
    model = mlp()
    released = [p for layer in (model[0], model[2]) for p in (layer.bias, layer.weight)]
    train(model, saved := torch.optim.Adam(released), 2)
    sparsifier = st.sparsify(model, None, st.methods.magnitude(0.0))
    optimizer = torch.optim.Adam(model.parameters())
    sparsifier.attach(optimizer if is_followed else None)
    optimizer.load_state_dict(copy.deepcopy(saved.state_dict()))
    sparsifier.attach(optimizer)
    for parameter in released:
        assert torch.equal(optimizer.state[parameter]["exp_avg"], saved.state[parameter]["exp_avg"])


def test_a_distributed_checkpoint_loads_though_its_shapes_fit_two_orders():
    (model, sparsifier), (resumed, second_sparsifier) = with_masked_norm(), with_masked_norm()
    sparsifier.attach(first := sgd(model))
    second_sparsifier.attach(second := sgd(resumed))
    train(model, first, 2)
    state = distributed.get_optimizer_state_dict(model, first)
    distributed.set_optimizer_state_dict(resumed, second, state)
    assert_same_tensors(second.state[resumed[0].bias], first.state[model[0].bias])
    assert second_sparsifier.step == 2


LOAD_ALONE = """
import sys, torch, transformers
sys.modules["sparsetrain"] = None
model = transformers.AutoModelForCausalLM.from_pretrained("merged")
masks, text = torch.load("checks.pt")
assert all(torch.equal(model.get_parameter(name) != 0, mask) for name, mask in masks.items())
print(model(text, labels=text).loss.item())
"""


@pytest.mark.slow
def test_distilgpt2_is_pruned_tuned_merged_and_loaded_without_sparsetrain():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    sentence = "A winning ticket is a sparse subnetwork that trains as well as the dense one."
    text = tokenizer(sentence, return_tensors="pt").input_ids
    sparsifier = st.sparsify(model, None, st.methods.magnitude(0.5, "uniform"))
    assert len(sparsifier.masks) == 24
    torch.save((sparsifier.masks, text), "checks.pt")
    before = model(text, labels=text).loss.item()
    config = peft.LoraConfig(target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    adapted = peft.get_peft_model(model, config)
    optimizer = torch.optim.AdamW([p for p in adapted.parameters() if p.requires_grad], 3e-3)
    for _ in range(6):
        optimizer.zero_grad()
        adapted(text, labels=text).loss.backward()
        optimizer.step()
    adapted.merge_and_unload().save_pretrained("merged")
    after = float(subprocess.check_output([sys.executable, "-c", LOAD_ALONE]))
    assert after < before - 0.1
