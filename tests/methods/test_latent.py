"""The methods whose pruned weights or scores keep learning, against updates written by hand."""

import pytest
import torch
from torch import nn

import sparsetrain as st
from tests.support.comparisons import assert_same_tensors
from tests.support.small_models import mlp, sgd, stored, train

GRADIENT = torch.tensor([[-30.0, 1.0, 2.0, 3.0]])


def layer_under(method, optimizer=torch.optim.SGD, scaler=None, **options):
    layer = nn.Linear(4, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, -2.0, 3.0, -4.0]])
    optimizer = optimizer(layer.parameters(), **{"lr": 0.1, **options})
    sparsifier = st.sparsify(layer, optimizer, method, total_steps=10, scaler=scaler)

    def step(gradient=GRADIENT):
        optimizer.zero_grad()
        layer(gradient).sum().backward()
        optimizer.step()

    return layer, optimizer, sparsifier, step


def close(tensor, values):
    return tensor.flatten().tolist() == pytest.approx(values, rel=1e-5)


def test_dpf_updates_every_stored_weight_and_lets_one_return():
    layer, _, _, step = layer_under(st.methods.dpf(0.5, end=0, interval=1))
    assert close(layer.weight, [0, 0, 3, -4])
    step()
    assert close(stored(layer), [4, -2.1, 2.8, -4.3])
    assert close(layer.weight, [4, 0, 0, -4.3])
    assert close(st.bake(layer).weight, [4, 0, 0, -4.3])


def test_srste_decays_pruned_weights_once_a_step_and_after_unscaling():
    scaler = torch.amp.GradScaler("cpu")
    layer, optimizer, _, _ = layer_under(
        st.methods.srste(pruned_decay=0.5), scaler=scaler, fused=True
    )
    for _ in range(2):
        scaler.scale(layer(GRADIENT / 2).sum()).backward()
    scaler.step(optimizer)
    assert close(stored(layer), [4 - 0.05, -2.1 + 0.1, 2.8, -4.3])
    assert close(layer.weight, [3.95, 0, 0, -4.3])


def test_topkast_has_three_sets():
    method = st.methods.topkast(0.75, backward_sparsity=0.5)
    layer, _, _, step = layer_under(method, weight_decay=0.1, momentum=0.9)
    assert close(layer.weight, [0, 0, 0, -4])
    step()
    # Outside the backward set nothing moves; inside it, pruned weights decay four times as fast.
    assert close(stored(layer), [1, -2, 3 - 0.1 * (2 + 0.4 * 3), -4 - 0.1 * (3 - 0.1 * 4)])
    for _ in range(4):
        step()
    left_behind = stored(layer)[0, 2].item()
    assert abs(left_behind) < 2
    step()
    assert stored(layer)[0, 2] == left_behind  # Its momentum no longer moves it.
    assert stored(layer)[0, 1] != -2


def test_topkast_decays_apart_from_the_gradient_under_adamw():
    method = st.methods.topkast(0.75, backward_sparsity=0.5)
    layer, _, _, step = layer_under(method, torch.optim.AdamW, weight_decay=0.1)
    step(torch.zeros(1, 4))
    assert close(stored(layer), [1, -2, 3 * 0.97 * 0.99, -4 * 0.99])


def test_topkast_with_a_full_backward_set_is_straight_through():
    results = []
    for method in (
        st.methods.topkast(0.75, backward_sparsity=0.0, explore=False),
        st.methods.dpf(0.75, "uniform", end=0, interval=1),
    ):
        model = mlp()
        optimizer = sgd(model, weight_decay=0.01)
        st.sparsify(model, optimizer, method)
        train(model, optimizer, 10)
        results.append(st.bake(model).state_dict())
    assert_same_tensors(*results)


def test_str_shrinks_weights_and_learns_its_threshold():
    layer, _, sparsifier, step = layer_under(st.methods.str(logit=1.0, logit_decay=0.5))
    with st.editing(layer):
        layer.weight[0, 0] = 0.5
    threshold = torch.tensor(1.0).sigmoid().item()
    assert close(layer.weight, [0, -2 + threshold, 3 - threshold, -4 + threshold])
    step()
    slope = threshold * (1 - threshold)
    logit = 1 - 0.1 * (-slope * (-1 + 2 - 3) + 0.5 * 1)
    assert close(layer.parametrizations.weight[0].logit, [logit])
    assert close(stored(layer), [0.5, -2.1, 2.8, -4.3])
    threshold = torch.tensor(logit).sigmoid().item()
    assert close(st.bake(layer).weight, [0, -2.1 + threshold, 2.8 - threshold, -4.3 + threshold])
    assert sparsifier.masks["weight"].tolist() == [[False, True, True, True]]


def test_movement_keeps_the_weights_that_move_away_from_zero():
    layer, _, _, step = layer_under(st.methods.movement(0.5, start=0, end=1), weight_decay=0.1)
    scores = layer.parametrizations.weight[0].scores
    step(torch.tensor([[-1.0, 1.0, 2.0, -3.0]]))
    assert close(scores, [0.01, 0.02, -0.06, -0.12])
    assert close(layer.weight, [1.09, -2.08, 0, 0])  # The smallest two.
    step(torch.ones(1, 4))
    assert close(stored(layer)[0, 2:], [2.77 * 0.99, -3.66 * 0.99])  # No gradient, only decay.
    assert close(scores[0, 2:], [-0.06 - 0.0277, -0.12 + 0.0366])


def test_edge_popup_trains_absolute_scores_and_nothing_else():
    layer, _, _, step = layer_under(st.methods.edge_popup(0.5))
    scores = layer.parametrizations.weight[0].scores
    assert scores.abs().max() <= 0.5
    scores.data = torch.tensor([[-0.1, 0.2, -0.3, 0.4]])
    step(torch.tensor([[-9.0, 1.0, 1.0, -1.0]]))
    assert scores.allclose(torch.tensor([-1.0, 0.4, 0, 0]), atol=1e-6)
    assert close(layer.weight, [1, -2, 0, 0])

    model = mlp()
    optimizer = sgd(model, weight_decay=0.1)
    st.sparsify(model, optimizer, st.methods.edge_popup(init="signed_constant"))
    train(model, optimizer, 5)
    assert torch.equal(stored(model[0]).abs(), torch.full((12, 8), 0.5))
    assert torch.equal(model[0].bias, mlp()[0].bias)


@pytest.mark.parametrize("method", [st.methods.str(), st.methods.movement(0.5)])
def test_added_parameters_come_before_rate_schedulers(method):
    model = mlp()
    optimizer = sgd(model)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(st.UsageError, match="before you build the scheduler"):
        st.sparsify(model, optimizer, method, total_steps=10)
    assert_same_tensors(model.state_dict(), mlp().state_dict())


def test_added_parameters_join_a_fresh_optimizer_with_named_parameters():
    model = mlp()
    early = torch.optim.SGD(model.named_parameters(), lr=0.1)
    sparsifier = st.sparsify(model, early, st.methods.movement(0.5), total_steps=10)
    assert [group["lr"] for group in early.param_groups] == [0.1, 0.01]
    fresh = sgd(model)  # It finds the scores in model.parameters().
    sparsifier.attach(fresh)
    assert [(group["lr"], len(group["params"])) for group in fresh.param_groups] == [
        (0.1, 4),
        (0.01, 2),
    ]


@pytest.mark.parametrize("method", [st.methods.str(), st.methods.movement(0.5)])
def test_attaching_later_trains_as_giving_the_optimizer_at_once(method):
    at_once, later = mlp(), mlp()
    st.sparsify(at_once, first := sgd(at_once), method, total_steps=60)
    st.sparsify(later, None, method, total_steps=60).attach(second := sgd(later))
    train(at_once, first, 60)
    train(later, second, 60)
    assert_same_tensors(later.state_dict(), at_once.state_dict())
