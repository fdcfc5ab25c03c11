"""Batched masking and postponed checks change nothing that a user can see."""

import copy
import math

import pytest
import torch
from hypothesis import given, strategies
from torch import nn

import sparsetrain as st
from sparsetrain.base.torch_internals.modules import forward_hooks
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers import batched
from tests.support.comparisons import assert_same_tensors, same_bits
from tests.support.small_models import batch, mlp, sgd, stored, train


def on_both(method, prepare=lambda model: None):
    for device in ("sim", "cpu"):
        model = mlp().to(device)
        optimizer = sgd(model)
        sparsifier = st.sparsify(model, optimizer, method, total_steps=1000)
        optimizer.step()  # Zeroing is batched from the first step on.
        prepare(model)
        yield model, optimizer, sparsifier


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("junk", [-1.0, math.inf, math.nan])
def test_whatever_is_written_to_a_pruned_entry_becomes_a_positive_zero(junk, dtype):
    model = mlp().to("sim", dtype)
    mask = st.sparsify(model, optimizer := sgd(model), st.methods.magnitude(0.5)).masks["2.weight"]
    optimizer.step()
    before = stored(model[2]).detach().cpu()
    stored(model[2]).data.masked_fill_(~mask, junk)
    assert model(batch(model)[0]).isfinite().all()
    assert same_bits(stored(model[2]).cpu(), before)


def add_to_all(module, *_):
    for parameter in module.parameters():
        parameter.data.add_(0.1)


@torch.no_grad()
def add_to_last(model):
    stored(model[2]).add_(0.1)


def add_through_the_attribute(model):
    model[2].weight.data.add_(0.1)


def between_the_layers(model, write):
    def forward(features):
        write(model)
        return features

    model[1].forward = forward


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model: model.register_forward_pre_hook(add_to_all),
        lambda model: model[2].register_forward_pre_hook(add_to_all),
        lambda model: model[1].register_forward_hook(lambda *_: add_to_all(model)),
        lambda model: between_the_layers(model, add_to_last),
        lambda model: between_the_layers(model, add_through_the_attribute),
    ],
)
def test_a_write_during_a_forward_pass_is_masked(prepare):
    outputs = [m(batch(m)[0]).cpu() for m, _, _ in on_both(st.methods.magnitude(0.5), prepare)]
    assert torch.equal(*outputs)


def test_a_forward_pass_that_raises_leaves_no_weight_trusted():
    model, _, sparsifier = next(on_both(st.methods.magnitude(0.5)))
    with pytest.raises(RuntimeError):
        model(torch.ones(2, 3, device="sim"))
    add_to_all(model)
    assert not model[2].weight[~sparsifier.masks["2.weight"]].any()


def test_copies_work_and_stock_models_keep_no_hook():
    model, _, sparsifier = next(on_both(st.methods.magnitude(0.5)))
    inputs = batch(model)[0]
    assert torch.equal(copy.deepcopy(model)(inputs), model(inputs))
    baked = st.bake(model)
    assert forward_hooks(model, before=True)
    sparsifier.remove()
    for stock in (baked, model):
        assert [*forward_hooks(stock, before=True), *forward_hooks(stock, before=False)] == []


def test_a_model_that_moves_later_is_masked_there():
    results = []
    for device in ("sim", "cpu"):
        model = mlp()
        sparsifier = st.sparsify(model, None, st.methods.rigl(0.5, interval=2), total_steps=9)
        sparsifier.attach(optimizer := sgd(model.to(device)))
        train(model, optimizer, 5)
        results.append({key: value.cpu() for key, value in model.state_dict().items()})
    assert_same_tensors(*results)


def test_the_counts_of_an_update_are_there_when_asked_for():
    updates = []
    for model, optimizer, sparsifier in on_both(st.methods.srste()):
        optimizer.param_groups[0]["lr"] = 5
        train(model, optimizer, 2)
        updates.append(sparsifier.last_update)
    assert updates[0] == updates[1]
    assert updates[0].grown > 0


def test_scores_that_are_not_finite_leave_the_masks_as_they_were():
    model, optimizer, sparsifier = next(on_both(st.methods.gmp(0.5, start=0, interval=1)))
    train(model, optimizer, 1)
    before = sparsifier.masks
    optimizer.zero_grad()
    stored(model[2]).data.fill_(math.nan)
    with pytest.raises(UsageError, match=r"'2\.weight' are not finite"):
        optimizer.step()
    assert_same_tensors(sparsifier.masks, before)


def test_a_method_that_never_waits_still_reports_divergence():
    model, optimizer, _ = next(on_both(st.methods.srste()))
    stored(model[2]).data.fill_(math.nan)
    with pytest.raises(UsageError, match="not finite"):
        train(model, optimizer, 101)


@given(
    strategies.lists(strategies.tuples(*[strategies.integers(0, 3)] * 4), min_size=1, max_size=5),
    strategies.booleans(),
)
def test_batched_operations_equal_those_on_each_mask(shapes, channels_last):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    firsts, seconds = (
        [(torch.rand(shape) < 0.5).contiguous(memory_format=layout) for shape in shapes]
        for _ in range(2)
    )
    moved, others = ([mask.to("sim") for mask in masks] for masks in (firsts, seconds))
    assert batched.kept_counts(moved).tolist() == [int(mask.sum()) for mask in firsts]
    both = batched.intersections(moved, others)
    batched.include(moved, others)
    for first, second, shared, joined in zip(firsts, seconds, both, moved, strict=True):
        assert torch.equal(shared.cpu(), first & second)
        assert torch.equal(joined.cpu(), first | second)


def test_a_large_layer_keeps_no_copy_of_its_mask():
    model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 2)).to("sim")
    sparsifier = st.sparsify(model, None, st.methods.random(0.5, "uniform"))
    add_to_all(model)
    model(torch.ones(1, 1024, device="sim"))
    assert model[0].parametrizations.weight[0].integer_gate(stored(model[0])) is None
    assert torch.equal(stored(model[0]) != 0, sparsifier.masks["0.weight"])
    assert batched.kept_counts(list(sparsifier.masks.values())).tolist() == [1 << 19, 1024]
