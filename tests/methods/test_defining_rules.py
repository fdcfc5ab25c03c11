"""The rule that defines each of OBD, MEST, slimming, S-STE, variational dropout and SuPar."""

import copy
import itertools
import math

import pytest
import torch
from hypothesis import given, strategies
from scipy import integrate, special, stats
from torch import nn
from torch.nn import functional

import sparsetrain as st
from sparsetrain import deploy, models
from sparsetrain.sparsity.parts.patterns import Transposable
from sparsetrain.sparsity.parts.soft_rules import kl_divergence
from sparsetrain.sparsity.sparsifier import engine_of
from tests.support.comparisons import assert_same_tensors
from tests.support.language_models import language_model
from tests.support.small_models import batch, convnet, loss_of, mlp, sgd, stored, train


def best(scores, count):
    return scores >= scores.flatten().topk(count).values[-1]


@pytest.mark.parametrize("form", [lambda losses: losses, iter])
def test_obd_squares_each_examples_gradient(form):
    model = nn.Linear(8, 4, bias=False).double()
    inputs, targets = torch.randn(9, 8).double(), torch.randn(9, 4).double()
    errors = (model(inputs) - targets).detach()
    scores = (errors[:, :, None] * inputs[:, None]).square().mean(0) * model.weight.square() / 2
    losses = lambda scored: form((scored(inputs) - targets).square().sum(1) / 2)  # noqa: E731
    assert torch.equal(
        st.sparsify(model, None, st.methods.obd(0.5), loss=losses).masks["weight"], best(scores, 16)
    )
    with pytest.raises(st.UsageError, match="one loss for each"):
        st.sparsify(mlp(), None, st.methods.obd(0.5), loss=loss_of)


def test_mest_drops_by_weight_and_gradient_and_grows_elsewhere_from_zero():
    model = mlp()
    optimizer = sgd(model, lr=0.0)
    method = st.methods.mest(0.5, mutation=0.125, gradient_weight=5, interval=1)
    sparsifier = st.sparsify(model, optimizer, method, total_steps=8)
    before, weight = sparsifier.masks["0.weight"], model[0].weight.detach().clone()
    gradient = torch.autograd.grad(loss_of(model), model[0].weight)[0]
    train(model, optimizer, 1)
    after, survivors = (
        sparsifier.masks["0.weight"],
        best((weight.abs() + 5 * gradient.abs()) * before, 36),
    )
    assert not torch.equal(survivors, best(weight.abs(), 36))
    assert torch.equal(after & before, survivors)
    assert (after & ~before).sum() == 12  # An eighth of all 96, and not of the kept 48.
    assert not model[0].weight[~survivors].any()
    assert engine_of(sparsifier).mask_set.captures == []  # So no step has a dense gradient.


@pytest.mark.parametrize(
    ("soft", "counts"), [(False, [48] * 8), (True, [60] * 4 + [54, 48, 48, 48])]
)
def test_mest_halves_its_mutation_and_ends_on_its_budget(soft, counts):
    model, seen = mlp(), []
    method = st.methods.mest(0.5, mutation=0.125, soft=soft, interval=1)
    sparsifier = st.sparsify(model, optimizer := sgd(model), method, total_steps=8)
    for step in range(8):
        train(model, optimizer, 1, first=step)
        seen.append(int(sparsifier.masks["0.weight"].sum()))
    assert seen == counts


def test_slimming_adds_the_sign_of_each_scale_until_it_prunes():
    model, plain = convnet(), convnet()
    for each in (model, plain):
        each[1].weight.data = torch.linspace(-1, 1, 8)
    method = st.methods.slimming(0.25, penalty=0.3, at=1)
    optimizer = sgd(model, lr=0.0)
    st.sparsify(
        model.eval(), optimizer, method, exclude="last", total_steps=2, example=batch(model)[0]
    )
    train(model, optimizer, 1)
    loss_of(plain.eval()).backward()
    kept = torch.tensor([1, 1, 0, 0, 0, 0, 1, 1])  # The four smallest of all 16 scales are here.
    assert torch.equal(model[1].weight != 0, kept.bool())
    assert model[5].weight.all()
    torch.testing.assert_close(
        model[1].weight.grad, (plain[1].weight.grad + 0.3 * plain[1].weight.sign()) * kept
    )
    train(model, optimizer, 1)
    baked = st.bake(model)
    torch.testing.assert_close(
        model[5].weight.grad, torch.autograd.grad(loss_of(baked), baked[5].weight)[0]
    )
    assert not baked[:3](batch(model)[0])[:, 2:6].any()


def test_slimming_gives_a_residual_sum_one_decision_so_that_it_can_shrink():
    model, images = models.resnet(depth=14, init="open_lth"), torch.randn(2, 3, 8, 8)
    masks = st.sparsify(
        model, None, st.methods.slimming(0.5, at=0), exclude="last", example=images
    ).masks
    channels = {name: mask.flatten(1).any(1) for name, mask in masks.items() if mask.dim() == 4}
    assert sum(int(each.sum()) for each in channels.values()) == pytest.approx(
        sum(map(len, channels.values())) / 2, abs=1
    )
    for name in ("layer1.0.conv2.weight", "layer1.1.conv2.weight"):
        assert torch.equal(channels[name], channels["conv1.weight"])
    smaller = deploy.shrink(model, images)
    assert all(len(smaller.get_parameter(name)) == kept.sum() for name, kept in channels.items())


def test_slimming_can_start_its_scales_at_a_half_and_needs_norms():
    model = convnet()
    method = st.methods.slimming(initial_scale=0.5)
    st.sparsify(model, None, method, exclude="last", total_steps=4, example=batch(model)[0])
    assert model[1].weight.tolist() == [0.5] * 8
    with pytest.raises(st.UsageError, match="no norm with a scale"):
        st.sparsify(mlp(), None, method, total_steps=4, exclude="last")


def test_sste_by_hand():
    layer = nn.Linear(4, 1, bias=False).double()
    layer.weight.data = torch.tensor([[4.0, -1, 2, -3]]).double()
    optimizer = torch.optim.SGD(layer.parameters(), 1.0)
    st.sparsify(layer, optimizer, st.methods.sste())
    scale = (4 * 2 + 3 * 1) / (2**2 + 1**2)
    assert layer.weight[0].tolist() == pytest.approx([2 * scale, 0, 0, -scale])
    layer(torch.tensor([[1.0, 4, 0, 0]]).double()).backward()
    optimizer.step()  # The gradient reaches every weight, without the scale.
    assert stored(layer).tolist() == [[3, -5, 2, -3]]
    # The scale stays as it was, and a tie at the threshold leaves one weight.
    assert st.bake(layer).weight[0].tolist() == pytest.approx([0, -2 * scale, 0, 0])


@pytest.mark.parametrize("transposable", [False, True])
def test_sste_is_two_of_four_along_the_inputs_of_gpt2(transposable):
    model = language_model("gpt2")
    st.sparsify(model, None, st.methods.sste(transposable=transposable))
    weight = st.bake(model).transformer.h[0].mlp.c_fc.weight != 0
    assert weight.T.reshape(-1, 4).sum(1).max() == 2
    assert (weight.reshape(-1, 4).sum(1).max() == 2) == transposable


@given(strategies.integers(0, 10**6))
def test_a_transposable_tile_is_the_best_of_all_that_are_valid(seed):
    scores = torch.rand(4, 8, generator=torch.Generator().manual_seed(seed)).double()
    pairs = list(itertools.combinations(range(4), 2))
    valid = [
        rows
        for rows in itertools.product(pairs, repeat=4)
        if sorted(sum(rows, ())) == [0, 0, 1, 1, 2, 2, 3, 3]
    ]
    assert len(valid) == 90
    mask, tile = Transposable().best(scores)[:, 4:], scores[:, 4:].tolist()
    assert mask.sum(0).tolist() == mask.sum(1).tolist() == [2] * 4
    most = max(sum(tile[r][c] for r, columns in enumerate(rows) for c in columns) for rows in valid)
    assert scores[:, 4:][mask].sum().item() == pytest.approx(most)


@pytest.mark.parametrize("log_alpha", [-4.0, 0.0, 3.0])
def test_the_kl_term_is_near_its_integral(log_alpha):
    """KL = E log|e| − log(a)/2 + C for e ~ N(1, a), with C such that it vanishes as a grows."""
    noise = stats.norm(1, math.exp(log_alpha / 2))
    mean_log = integrate.quad(lambda x: math.log(abs(x)) * noise.pdf(x), -60, 60, points=[0, 1])[0]
    exact = mean_log - log_alpha / 2 - (special.digamma(0.5) + math.log(2)) / 2
    assert kl_divergence(torch.tensor(log_alpha)).item() == pytest.approx(exact, abs=0.01)


def noisy(layer, **options):
    optimizer = torch.optim.Adam(layer.parameters(), 0.0)
    method = st.methods.variational_dropout(**{"start": 0, "end": 0, **options})
    st.sparsify(layer, optimizer, method, training_examples=10)
    return layer.parametrizations.weight[0].log_variance, optimizer


@pytest.mark.parametrize("kind", [nn.Linear, lambda *sizes, bias: nn.Conv1d(*sizes, 1, bias=bias)])
def test_variational_dropout_draws_noise_for_each_example_and_prunes_by_it(kind):
    layer = kind(2, 1, bias=False)
    layer.weight.data.view(-1).copy_(torch.tensor([2.0, 0.1]))
    log_variance, optimizer = noisy(layer)
    log_variance.data.view(-1).copy_(torch.tensor([1.0, 0.25]).log())
    inputs = torch.tensor([1.0, 4]).view(layer.weight.shape).expand(20_000, *layer.weight.shape[1:])
    outputs = layer(inputs)
    assert (outputs.mean().item(), outputs.var().item()) == pytest.approx(
        (2.4, 1 + 16 * 0.25), rel=0.04
    )
    outputs.sum().backward()
    optimizer.step()  # log(0.25 / 0.1²) is 3.2, which is over the threshold.
    for model in (st.bake(layer), layer.eval()):
        assert model(inputs).unique().tolist() == [2.0]


@pytest.mark.parametrize(("step", "share"), [(0, 0), (2, 0.5), (4, 1)])
def test_the_kl_gradient_is_over_the_training_set_and_warms_up(step, share):
    layer = nn.Linear(3, 2, bias=False)
    log_variance, optimizer = noisy(layer, start=1, end=3)
    log_variance.data.fill_(-3)
    for _ in range(step + 1):
        optimizer.zero_grad()
        (0 * layer(torch.ones(1, 3)).sum()).backward()
        optimizer.step()
    weight, own = stored(layer).detach().requires_grad_(), log_variance.detach().requires_grad_()
    (share / 10 * kl_divergence(own - weight.square().log()).sum()).backward()
    torch.testing.assert_close((stored(layer).grad, log_variance.grad), (weight.grad, own.grad))


@pytest.mark.slow
def test_variational_dropout_finds_the_inputs_that_matter():
    inputs, layer = torch.randn(200, 20), nn.Linear(20, 1)
    targets, optimizer = (
        inputs[:, :2].sum(1) + 0.5 * torch.randn(200),
        torch.optim.Adam(layer.parameters(), 0.03),
    )
    sparsifier = st.sparsify(
        layer, optimizer, st.methods.variational_dropout(), total_steps=600, training_examples=200
    )
    for step in range(600):
        for group in optimizer.param_groups:  # A weight must come to rest near 0 to be pruned.
            group["lr"] = 0.05 * (1 - step / 600)
        optimizer.zero_grad()
        (2 * functional.mse_loss(layer(inputs)[:, 0], targets)).backward()
        optimizer.step()
    (mask,) = sparsifier.masks["weight"]
    # It keeps a weight about where the data puts that over one standard error from 0.
    design = functional.pad(inputs, (0, 1), value=1)
    covariance = (design.T @ design).inverse()
    errors = ((covariance @ design.T @ targets).abs() / (0.5 * covariance.diagonal().sqrt()))[:20]
    assert mask[errors > 1.6].all()
    assert mask[errors < 0.6].float().mean() < 0.2


def test_supar_equals_scaled_weights_and_a_rate_for_each_layer():
    model, plain = mlp().double(), mlp().double()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    method = st.methods.static(0.5, {"0": 0.75}, supar=True)
    masks = st.sparsify(model, optimizer, method).masks
    plain[0].weight.data *= 2
    plain[2].weight.data *= 2**0.5
    groups = [
        ([plain[0].weight], 0.04),
        ([plain[2].weight], 0.02),
        ([plain[0].bias, plain[2].bias], 0.01),
    ]
    by_hand = torch.optim.AdamW([{"params": own, "lr": rate} for own, rate in groups])
    st.sparsify(plain, by_hand, st.methods.fixed(masks))
    train(model, optimizer, 5)
    train(plain, by_hand, 5)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    with pytest.raises(st.UsageError, match="wrong for SGD"):
        st.sparsify(other := mlp(), sgd(other), method)


def test_under_supar_a_gpts_activations_do_not_follow_its_sparsity():
    tokens = torch.randint(65, (8, 32))

    def size(sparsity, supar):
        torch.manual_seed(0)
        model, seen = models.gpt((32,), features=128), []
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        st.sparsify(
            model, optimizer, st.methods.static(sparsity, "uniform", supar=supar), exclude="head"
        )
        model.blocks[0].down.register_forward_hook(
            lambda _, __, out: seen.append(out.abs().mean().item())
        )
        for _ in range(4):
            optimizer.zero_grad()
            functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
            optimizer.step()
        return seen[-1]

    assert 0.5 < size(0.875, True) / size(0, True) < 2
    assert size(0.875, False) / size(0, False) < 0.2


def test_the_supermask_score_sees_the_initial_weights_also_after_a_resume():
    def started(seed):
        model = mlp(seed)
        method = st.methods.magnitude(0.5, "uniform", score="same_sign", at=4)
        optimizer = sgd(model, lr=1.0)
        return model, optimizer, st.sparsify(model, optimizer, method)

    initial, dense = mlp()[0].weight, mlp()
    train(dense, sgd(dense, lr=1.0), 4)
    first, resumed = started(0), started(1)
    train(*first[:2], 2)
    for saved, loading in zip(first, resumed, strict=True):
        loading.load_state_dict(copy.deepcopy(saved.state_dict()))
    train(*resumed[:2], 2, first=2)
    final = dense[0].weight
    expected = best(final.abs() * (final.sign() == initial.sign()), 48)
    assert not torch.equal(expected, best(final.abs(), 48))
    assert torch.equal(resumed[2].masks["0.weight"], expected)


def test_snips_switch_sets_batch_norm_alone_and_leaves_the_model_be():
    def masks(mode, model):
        model[3].p = 0
        return st.sparsify(model, None, st.methods.snip(0.5, batch_norm=mode), loss=loss_of).masks

    training = convnet()
    assert_same_tensors(masks("eval", training), masks(None, convnet().eval()))
    assert_same_tensors(masks("train", convnet().eval()), masks(None, convnet()))
    assert not torch.equal(masks("eval", convnet())["0.weight"], masks(None, convnet())["0.weight"])
    assert training[1].training
