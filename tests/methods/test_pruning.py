"""Each pruning method against a hand-worked example or a slow plain version."""

import copy
import math

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

import sparsetrain as st
from sparsetrain import models
from sparsetrain.durations import Timeline
from sparsetrain.sparsity.parts import scores
from tests.support.comparisons import assert_same_tensors
from tests.support.small_models import batch, convnet, loss_of, mlp, sgd, stored, train


def chain(*weights):
    model = nn.Sequential(*(nn.Linear(len(w[0]), len(w), bias=False) for w in weights))
    for layer, weight in zip(model, weights, strict=True):
        layer.weight.data = torch.tensor(weight, dtype=torch.float32)
    return model


def masks_of(model, method, **options):
    return [
        mask.int().tolist() for mask in st.sparsify(model, None, method, **options).masks.values()
    ]


def view(model, **options):
    weights = {n: p.detach() for n, p in model.named_parameters() if p.dim() > 1}
    masks = {name: torch.ones_like(weight, dtype=torch.bool) for name, weight in weights.items()}
    return st.parts.Network(model, weights, masks, **options)


def best(values, count):
    flat = torch.cat([each.flatten() for each in values])
    return [(each >= flat.topk(count).values[-1]).int().tolist() for each in values]


def test_magnitude_global_and_layerwise():
    weights = [[1, -2], [3, -4]], [[-10, 20]]
    assert masks_of(chain(*weights), st.methods.magnitude(0.5)) == [[[0, 0], [0, 1]], [[1, 1]]]
    layerwise = st.methods.magnitude(0.5, "uniform")
    assert masks_of(chain(*weights), layerwise) == [[[0, 0], [1, 1]], [[0, 1]]]


def test_one_shot_pruning_during_training_ranks_the_trained_weights():
    model, dense = mlp(), mlp()
    optimizer = sgd(model)
    sparsifier = st.sparsify(model, optimizer, st.methods.magnitude(0.5, at="50%"), total_steps=10)
    train(model, optimizer, 10)
    train(dense, sgd(dense), 5)
    expected = best([dense[0].weight.abs(), dense[2].weight.abs()], 72)
    assert [mask.int().tolist() for mask in sparsifier.masks.values()] == expected


def test_lamp():
    found = scores.lamp(view(chain([[3, 1, -2]])))["0.weight"]
    assert found.tolist() == [pytest.approx([1, 1 / 14, 4 / 13])]
    # Magnitude would empty the first layer.
    assert masks_of(chain([[0.1], [0.2]], [[30, 40]]), st.methods.lamp(0.5)) == [
        [[0], [1]],
        [[0, 1]],
    ]


@pytest.mark.parametrize("method", [st.methods.random(0.5), st.methods.static(0.5)])
def test_random_masks_follow_the_seed_and_not_the_weights(method):
    first = masks_of(mlp(0), method, seed=1)
    assert first == masks_of(mlp(5), method, seed=1)
    assert first != masks_of(mlp(0), method, seed=2)
    layer = nn.Linear(200, 200)
    mask = st.sparsify(layer, None, method).masks["weight"].float()
    assert (mask.mean(0) - 0.5).abs().max() < 0.15
    assert (mask.mean(1) - 0.5).abs().max() < 0.15


def test_static_has_erk_counts_and_never_changes():
    model = mlp()
    optimizer = sgd(model)
    sparsifier = st.sparsify(model, optimizer, st.methods.static(0.75))
    first = sparsifier.masks
    assert [int(mask.sum()) for mask in first.values()] == [8 + 12, 12 + 4]
    train(model, optimizer, 20)
    assert_same_tensors(sparsifier.masks, first)


def test_sparsity_aware_initialisation_scales_each_unit():
    layer = nn.Linear(4000, 50)
    st.sparsify(layer, None, st.methods.static(0.9, init="sparse_fan_in"))
    assert layer.weight.square().sum(1).tolist() == pytest.approx([2] * 50, rel=0.25)


def test_gmp_follows_the_cubic_and_never_revives():
    model = mlp()
    optimizer = sgd(model)
    method = st.methods.gmp(0.75, start=2, end=12, interval=3)
    sparsifier = st.sparsify(model, optimizer, method, total_steps=15)
    expected = 96
    for step in range(1, 16):
        before, twin = sparsifier.masks["0.weight"], copy.deepcopy((model, optimizer))
        train(*twin, 1, first=step)
        train(model, optimizer, 1, first=step)
        if step in (2, 5, 8, 11, 12):  # The end is an update, although the interval misses it.
            expected = 96 - round(72 * (1 - (1 - (step - 2) / 10) ** 3))
        mask = sparsifier.masks["0.weight"]
        assert mask.sum() == expected
        assert not (mask & ~before).any()
        if (dropped := before & ~mask).any():
            assert twin[0][0].weight[dropped].abs().max() <= twin[0][0].weight[mask].abs().min()
    assert expected == 24


def test_monotone_pruning_prefers_a_kept_zero_to_a_pruned_one():
    model = chain([[5, 0, 0, 7]])
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    sparsifier = st.sparsify(model, optimizer, st.methods.magnitude(0.25, at=1))
    sparsifier.set_masks({"0.weight": torch.tensor([[False, True, True, True]])})
    optimizer.step()
    assert sparsifier.masks["0.weight"].tolist() == [[False, True, True, True]]


def test_acdc_has_the_phases_of_its_imagenet_recipe():
    plan = st.methods.acdc(0.9).schedulers[0].schedule.plan(Timeline(100))
    assert [step for step in range(101) if plan(step) == 1] == [10, 20, 30, 40, 50, 60, 70, 85]
    assert [step for step in range(101) if plan(step) == 0] == [15, 25, 35, 45, 55, 65, 75]


def test_acdc_restarts_pruned_weights_from_zero_without_momentum():
    model = mlp()
    optimizer = sgd(model)
    method = st.methods.acdc(0.5, start=2, phase=2, end=6, final=8)
    sparsifier = st.sparsify(model, optimizer, method, total_steps=10)
    train(model, optimizer, 3)
    pruned = ~sparsifier.masks["0.weight"]
    assert sparsifier.report().sparsity == 0.5
    train(model, optimizer, 1)
    assert sparsifier.report().sparsity == 0
    assert torch.equal(model[0].weight == 0, pruned)
    assert not any(state["momentum_buffer"].any() for state in optimizer.state.values())
    train(model, optimizer, 1)
    assert model[0].weight[pruned].count_nonzero() > 0.5 * pruned.sum()
    train(model, optimizer, 5)
    assert sparsifier.report().sparsity == 0.5


def test_snip_is_the_gradient_with_respect_to_the_mask():
    model = mlp()
    inputs, labels = batch(model)
    gates = [torch.ones_like(model[i].weight, requires_grad=True) for i in (0, 2)]
    hidden = functional.linear(inputs, model[0].weight * gates[0], model[0].bias).tanh()
    logits = functional.linear(hidden, model[2].weight * gates[1], model[2].bias)
    sensitivities = torch.autograd.grad(functional.cross_entropy(logits, labels), gates)
    expected = best([each.abs() for each in sensitivities], 36)
    assert masks_of(model, st.methods.snip(0.75), loss=loss_of) == expected


def test_grasp_keeps_the_largest_signed_weight_times_hessian_gradient():
    model = mlp().double()
    inputs, labels = batch(model)

    def gradients(shifts):
        moved = copy.deepcopy(model)
        for index, shift in zip((0, 2), shifts, strict=True):
            moved[index].weight.data += shift
        loss = functional.cross_entropy(moved(inputs) / 200, labels)
        return torch.autograd.grad(loss, [moved[0].weight, moved[2].weight])

    at_rest = gradients([0, 0])
    ahead, behind = (gradients([sign * 1e-3 * g for g in at_rest]) for sign in (1, -1))
    expected = [
        model[i].weight * (a - b) / 2e-3 for i, a, b in zip((0, 2), ahead, behind, strict=True)
    ]
    found = scores.grasp(view(model, loss=loss_of))
    torch.testing.assert_close(list(found.values()), expected, rtol=1e-5, atol=1e-16)
    assert masks_of(model, st.methods.grasp(0.75), loss=loss_of) == best(expected, 36)


def test_synflow_against_products_of_absolute_weights():
    model = nn.Sequential(nn.Linear(8, 12, bias=False), nn.ReLU(), nn.Linear(12, 4, bias=False))
    first, second = (model[i].weight.detach().double().abs() for i in (0, 2))
    total = (second @ first).sum().item()
    found = scores.synflow(view(model, example=torch.zeros(1, 8)))
    assert [each.sum().item() for each in found.values()] == pytest.approx([total, total])
    for iteration in range(1, 11):
        flows = [first * second.sum(0)[:, None], second * first.sum(1)]
        masks = best(flows, round(144 * 0.125 ** (iteration / 10)))
        first, second = first * torch.tensor(masks[0]), second * torch.tensor(masks[1])
    method = st.methods.synflow(0.875, iterations=10)
    assert masks_of(model, method, example=torch.zeros(1, 8)) == masks


@pytest.mark.slow
def test_synflow_scores_are_finite_on_resnet50():
    found = scores.synflow(view(torchvision.models.resnet50(), example=torch.zeros(1, 3, 32, 32)))
    assert all(each.isfinite().all() for each in found.values())
    assert max(each.sum() for each in found.values()) > torch.finfo(torch.float32).max


@pytest.mark.slow
def test_iterating_keeps_synflow_from_emptying_a_layer():
    def empty_layers(iterations):
        torch.manual_seed(0)
        method = st.methods.synflow(0.999, iterations=iterations)
        sparsifier = st.sparsify(
            models.vgg(width=0.125), None, method, example=torch.ones(1, 3, 32, 32)
        )
        return sparsifier.report().empty_layers

    with pytest.warns(UserWarning, match="No weight is left"):
        assert empty_layers(1)
    assert not empty_layers(100)


@pytest.mark.parametrize("name", ["snip", "grasp", "synflow"])
def test_scoring_leaves_no_trace(name):
    model = convnet()
    generator_state = torch.get_rng_state()
    st.sparsify(model, None, getattr(st.methods, name)(0.5), loss=loss_of, example=batch(model)[0])
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert_same_tensors(model[1].state_dict(), convnet()[1].state_dict())
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    survivors = model[0].weight != 0
    assert torch.equal(stored(model[0])[survivors], convnet()[0].weight[survivors])


def test_a_loss_that_ignores_its_argument_is_refused():
    model = mlp()
    with pytest.raises(st.UsageError, match="the model it is given"):
        st.sparsify(model, None, st.methods.snip(0.5), loss=lambda _: loss_of(model))


def test_small_dense_has_the_sparse_networks_parameter_count():
    def parameters(width):
        return sum(each.numel() for each in models.lenet_300_100(width=width).parameters())

    width = st.methods.small_dense(0.9).width(lambda factor: models.lenet_300_100(width=factor))
    assert math.isclose(parameters(width), 26_620 + 410, abs_tol=400)  # One unit has about 800.
