"""Masks act at once inside an autocast region, which caches each weight's half-precision copy."""

import copy

import pytest
import torch
from torch import nn

import sparsetrain as st

INPUTS = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))
METHODS = {"plain": st.methods.magnitude(0.5), "latent": st.methods.dpf(0.5, end=0)}


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))


def region():
    return torch.autocast("cpu", torch.bfloat16)


def assert_runs_on_its_present_weights(model, found):
    stock = network()
    stock.load_state_dict(st.plain_state_dict(model))
    with region():
        assert torch.equal(found, stock(INPUTS))


def set_masks(_model, sparsifier, other):
    sparsifier.set_masks(other.masks)


def load_sparsifier(_model, sparsifier, other):
    sparsifier.load_state_dict(other.state_dict())


def remove(_model, sparsifier, _other):
    sparsifier.remove()


def edit(model, _sparsifier, _other):
    with st.editing(model):
        model[0].weight.fill_(1)
        model(INPUTS)


@pytest.mark.parametrize("has_gradients", [True, False])
@pytest.mark.parametrize("kind", METHODS)
@pytest.mark.parametrize("change", [set_masks, load_sparsifier, remove, edit, "load_model"])
def test_a_change_acts_on_the_next_pass(change, kind, has_gradients):
    model, other_model = network(), network(seed=1)
    other = st.sparsify(other_model, None, METHODS[kind])
    with region(), torch.set_grad_enabled(has_gradients):
        model(INPUTS)
        sparsifier = st.sparsify(model, None, METHODS[kind])
        first, first_weights = model(INPUTS), st.bake(model)
        if change == "load_model":
            model.load_state_dict(other_model.state_dict())
        else:
            change(model, sparsifier, other)
        second = model(INPUTS)
    assert_runs_on_its_present_weights(first_weights, first)
    assert_runs_on_its_present_weights(model, second)


def test_a_scheduled_update_acts_on_the_next_pass():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    sparsifier = st.sparsify(model, optimizer, st.methods.gmp(0.9, start=0, end=2, interval=1))
    with region():
        for _ in range(2):
            model(INPUTS).sum().backward()
            optimizer.step()
        found = model(INPUTS)
    assert sparsifier.report().sparsity == pytest.approx(0.9, abs=0.01)
    assert_runs_on_its_present_weights(model, found)


def test_sparsegpt_solves_in_full_precision_and_fits_later_layers_to_the_pruned_ones():
    inside, outside = network(), network()
    with region():
        inside(INPUTS)
        st.sparsify(inside, None, st.methods.sparsegpt(0.7, block_size=4), calibration=[INPUTS])
        found = inside(INPUTS)
    found.sum().backward()
    assert all(parameter.grad is not None for parameter in inside.parameters())
    assert_runs_on_its_present_weights(inside, found)

    head = copy.deepcopy(outside[2])
    st.sparsify(outside, None, st.methods.sparsegpt(0.7, block_size=4), calibration=[INPUTS])
    assert torch.equal(inside[0].weight, outside[0].weight)
    with region():
        hidden = outside[:2](INPUTS).float()
    st.sparsify(head, None, st.methods.sparsegpt(0.7, block_size=4), calibration=[hidden])
    assert torch.equal(inside[2].weight, head.weight)
