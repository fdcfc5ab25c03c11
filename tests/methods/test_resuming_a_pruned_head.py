"""A run that pruned a language model's head goes on doing so, though by default that is dense."""

import copy
import pickle

import pytest
import torch

import sparsetrain as st
from sparsetrain.integrations.transformers import SparsityCallback
from tests.ecosystem.test_callbacks import hugging_face
from tests.support.comparisons import assert_same_tensors
from tests.support.language_models import Untied, language_model

EVERY_LAYER = ["head", "up", "down"]
TOKENS = torch.arange(12).view(3, 4)


def started(method, seed=0, **options):
    torch.manual_seed(seed)
    optimizer = torch.optim.Adam((model := Untied()).parameters(), 0.01)
    return model, optimizer, st.sparsify(model, optimizer, method, total_steps=12, **options)


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(TOKENS).square().mean().backward()
        optimizer.step()


@pytest.mark.slow
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 0)])
@pytest.mark.parametrize("name", ["gmp", "granet", "rigl", "mest", "dpf", "topkast", "sste"])
def test_its_states_load_whole_in_any_order_and_train_on_as_it_would_have(name, order):
    method = getattr(st.methods, name)(0.5, interval=2)
    whole = started(method, include=EVERY_LAYER)
    train(*whole[:2], 5)
    states = [copy.deepcopy(part.state_dict()) for part in whole]
    resumed = started(method, seed=1)
    assert "head.weight" not in resumed[2].masks
    for index in order:
        resumed[index].load_state_dict(states[index])
    for model, optimizer, _ in (whole, resumed):
        train(model, optimizer, 7)
    assert_same_tensors(resumed[2].masks, whole[2].masks)
    assert_same_tensors(st.bake(resumed[0]).state_dict(), st.bake(whole[0]).state_dict())


def test_a_method_that_cannot_take_the_head_in_later_says_how_to_include_it():
    model, _, sparsifier = started(st.methods.movement(0.5), include=EVERY_LAYER)
    with pytest.raises(st.UsageError, match=r"masks 'head\.weight'.*include="):
        started(st.methods.movement(0.5))[0].load_state_dict(model.state_dict())
    state = sparsifier.state_dict()
    started(st.methods.movement(0.5), include=list(state["masks"]))[2].load_state_dict(state)


def test_a_starting_mask_on_the_head_is_still_only_held():
    method = st.methods.gmp(0.8).under({"head.weight": torch.arange(96).view(12, 8) % 2 == 0})
    states = [part.state_dict() for part in started(method)]
    for part, state in zip(resumed := started(method), states, strict=True):
        part.load_state_dict(state)
    train(*resumed[:2], 12)
    assert resumed[2].masks["head.weight"].sum() == 48


@pytest.mark.slow
def test_a_trainers_checkpoint_brings_the_heads_mask():
    method = st.methods.movement(0.8)
    whole, resumed = SparsityCallback(method, include=["*_proj", "last"]), SparsityCallback(method)
    hugging_face(language_model("llama"), [whole]).train()
    hugging_face(language_model("llama", seed=1), [resumed], "b").train("out/checkpoint-5")
    assert_same_tensors(resumed.sparsifier.masks, whole.sparsifier.masks)


def test_a_dense_head_leaves_no_trace_on_a_stock_model():
    model, _, sparsifier = started(st.methods.magnitude(0.5))
    assert b"sparsetrain" not in pickle.dumps(st.bake(model))
    sparsifier.remove()
    assert b"sparsetrain" not in pickle.dumps(model)
