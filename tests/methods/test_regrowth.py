"""The dynamic methods against slow plain versions that keep masks as sets of positions."""

import math

import pytest
import torch
from torch import nn

import sparsetrain as st
from sparsetrain.sparsity.parts.regrowth import share_out
from sparsetrain.sparsity.stepping.optimizer_state import seed_second_moments
from tests.support.comparisons import assert_same_tensors
from tests.support.small_models import loss_of, mlp, sgd, stored, train

LAYERS = (0, 2)


def top(values, count, among):
    values = values.flatten().tolist()
    return set(sorted(among, key=lambda position: (-values[position], position))[:count])


def positions(mask):
    return set(mask.flatten().nonzero().flatten().tolist())


def follow(method, update, steps=9, total=12):
    """Train with `method` beside a plain model that `update` rewires every third step.

    `update(step, weights, active, history)` yields one or more successive masks.
    """
    model = mlp()
    optimizer = sgd(model, weight_decay=0.01)
    sparsifier = st.sparsify(model, optimizer, method, total_steps=total)
    plain = st.bake(model)
    plain_optimizer = sgd(plain, weight_decay=0.01)
    weights = [plain[index].weight for index in LAYERS]
    active, history = [positions(mask) for mask in sparsifier.masks.values()], []

    def clear(tensors):
        for tensor, kept in zip(tensors, active, strict=True):
            tensor.detach().view(-1)[sorted(set(range(tensor.numel())) - kept)] = 0

    for step in range(1, steps + 1):
        train(model, optimizer, 1, first=step)
        plain_optimizer.zero_grad()
        loss_of(plain, step).backward()
        history.append([weight.grad.clone() for weight in weights])
        clear([weight.grad for weight in weights])
        plain_optimizer.step()
        for active in update(step, weights, active, history) if step % 3 == 0 else ():  # noqa: B007, B020
            clear(weights)
            clear([plain_optimizer.state[weight]["momentum_buffer"] for weight in weights])
        assert [positions(mask) for mask in sparsifier.masks.values()] == active
        torch.testing.assert_close([stored(model[index]) for index in LAYERS], weights)
    return sparsifier


def cosine(step, start, floor=0.0, end=12):
    return floor + (start - floor) / 2 * (1 + math.cos(math.pi * step / end))


def rewired(weight, kept, growth, dropped, grown=None):
    survivors = top(weight.abs(), len(kept) - dropped, kept)
    free = set(range(weight.numel())) - survivors
    return survivors | top(growth.abs(), dropped if grown is None else grown, free)


def rigl_update(step, weights, active, history):
    yield [
        rewired(weight, kept, gradient, math.floor(cosine(step, 0.5) * len(kept)))
        for weight, kept, gradient in zip(weights, active, history[-1], strict=True)
    ]


def test_rigl():
    sparsifier = follow(st.methods.rigl(0.6, drop_fraction=0.5, interval=3, end=12), rigl_update)
    assert sparsifier.last_update.step == 9
    assert sparsifier.last_update.grown == sparsifier.last_update.pruned > 0


def test_rigl_with_random_growth_fails_that_test():
    with pytest.raises(AssertionError):
        follow(
            st.methods.rigl(0.6, grow="random", drop_fraction=0.5, interval=3, end=12), rigl_update
        )


def test_a_dense_layer_stays_as_it_is():
    method = st.methods.rigl(0.6, {"last": 0.0}, drop_fraction=0.5, interval=3, end=12)
    assert follow(method, rigl_update).masks["2.weight"].all()


def test_set_drops_the_smallest_and_grows_evenly_without_a_gradient():
    layer = nn.Linear(100, 100, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    method = st.methods.set(0.9, drop_fraction=0.5, interval=1, end=3)
    sparsifier = st.sparsify(layer, optimizer, method)
    before, weight = sparsifier.masks["weight"], layer.weight.detach()
    optimizer.step()
    after = sparsifier.masks["weight"]
    assert top(weight.abs(), 1000 - 375, positions(before)) <= positions(after)
    assert after.sum() == 1000
    grown = after & ~before
    assert 345 < grown.sum() <= 375  # A few of the dropped are drawn again, and keep their value.
    assert torch.equal(layer.weight, weight * after)
    quarters = grown.reshape(2, 50, 2, 50).sum((1, 3))
    assert quarters.min() > 60


def test_snfs():
    def update(step, weights, active, history):
        momenta = [
            sum(0.9**age * past[layer] for age, past in enumerate(reversed(history))).abs()
            for layer in range(2)
        ]
        means = [m.flatten()[sorted(kept)].mean() for m, kept in zip(momenta, active, strict=True)]
        dropped = [math.ceil(cosine(step, 0.3, 0.005) * len(kept)) for kept in active]
        first = round(float(means[0] / sum(means)) * sum(dropped))
        grown = [first, sum(dropped) - first]
        yield list(map(rewired, weights, active, momenta, dropped, grown))

    masks = follow(st.methods.snfs(0.75, drop_fraction=0.3, interval=3), update).masks
    assert masks["2.weight"].sum() > 12
    assert masks["0.weight"].sum() + masks["2.weight"].sum() == 36


def test_snfs_shares_out_what_a_full_layer_cannot_take():
    assert share_out([0.8, 0.1, 0.1], [21, 1000, 1000], 100) == [20, 40, 40]
    assert share_out([0.5, 0.5], [3, 1], 4) == [3, 1]


def test_srigl():
    ablated = []

    def layer_update(step, weight, kept, gradient, is_output):
        rows, width = weight.shape
        quota, dropped = weight.numel() // 2, math.floor(cosine(step, 0.5) * len(kept))
        everywhere = range(weight.numel())
        salient = top(weight.abs(), len(kept) - dropped, kept) | top(
            gradient.abs(), dropped, everywhere
        )
        bar = math.floor(0.8 * (quota // rows))
        live = [r for r in range(rows) if is_output or sum(p // width == r for p in salient) >= bar]
        ablated.append(rows - len(live))
        fan_in, result = quota // len(live), set()
        survivors = top(weight.abs(), len(kept) - dropped, [p for p in kept if p // width in live])
        for row in live:
            own = set(range(row * width, (row + 1) * width))
            staying = top(weight.abs(), fan_in, own & survivors)
            result |= staying | top(gradient.abs(), fan_in - len(staying), own - staying)
        return result

    def update(step, weights, active, history):
        yield list(map(layer_update, [step] * 2, weights, active, history[-1], [False, True]))

    method = st.methods.srigl(
        0.5, "uniform", min_salient=0.8, drop_fraction=0.5, interval=3, end=12
    )
    follow(method, update)
    assert max(ablated) > 0


def test_granet():
    def update(step, weights, active, history):
        count = 144 - round(108 * (1 - (1 - min(step, 6) / 6) ** 3))
        flat = torch.cat([weight.abs().flatten() for weight in weights])
        chosen = top(flat, count, active[0] | {position + 96 for position in active[1]})
        active = [{p for p in chosen if p < 96}, {p - 96 for p in chosen if p >= 96}]
        yield active
        dropped = [math.ceil(cosine(step, 0.5, 0.005) * len(kept)) for kept in active]
        yield list(map(rewired, weights, active, history[-1], dropped))

    assert follow(st.methods.granet(0.75, end=6, interval=3), update).report().sparsity == 0.75


def test_granet_can_start_sparse():
    model = mlp()
    optimizer = sgd(model)
    method = st.methods.granet(0.75, initial_sparsity=0.5)
    sparsifier = st.sparsify(model, optimizer, method, total_steps=20)
    assert sparsifier.report().sparsity == 0.5
    train(model, optimizer, 20)
    assert sparsifier.report().sparsity == 0.75


def recording(seen):
    @st.parts.uses_gradients
    def score(network):
        seen.append((network.step, network.gradients["0.weight"].clone()))
        return {name: gradient.abs() for name, gradient in network.gradients.items()}

    return score


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_the_dense_gradient_is_summed_unscaled_and_unclipped(fused, set_to_none):
    model, seen = mlp(), []
    optimizer, scaler = sgd(model, momentum=0, fused=fused), torch.amp.GradScaler("cpu")
    method = st.methods.rigl(0.5, grow=recording(seen), interval=1, end=9)
    sparsifier = st.sparsify(model, optimizer, method, scaler=scaler)
    plain = st.bake(model)
    for overflows in (True, False):
        optimizer.zero_grad(set_to_none)
        torch.autograd.grad(loss_of(model, 7), stored(model[0]))  # No part of the step.
        for micro in (1, 2):
            scaler.scale(loss_of(model, micro)).backward()
        if overflows:  # In a bias, so that the discarded dense gradient is finite.
            model[0].bias.grad[0] = torch.inf
        else:
            scaler.unscale_(optimizer)
            assert not stored(model[0]).grad[~sparsifier.masks["0.weight"]].any()
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        scaler.step(optimizer)
        scaler.update()
    (loss_of(plain, 1) + loss_of(plain, 2)).backward()
    ((step, gradient),) = seen
    assert step == 1
    torch.testing.assert_close(gradient, plain[0].weight.grad)


def test_the_dense_gradient_is_captured_only_when_needed():
    model = mlp()
    optimizer = sgd(model)
    st.sparsify(model, optimizer, st.methods.rigl(0.5, interval=3, end=7))
    capture, captured = model[0].parametrizations.weight[0].capture, []
    optimizer.register_step_pre_hook(lambda *_: captured.append(capture.total is not None))
    train(model, optimizer, 10)
    assert [step for step, held in enumerate(captured, 1) if held] == [3, 6]


def test_an_update_waits_for_a_finite_gradient():
    layer = nn.Linear(4, 1, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    sparsifier = st.sparsify(
        layer, optimizer, st.methods.rigl(0.5, drop_fraction=1, interval=2, end=9)
    )
    before = sparsifier.masks
    for at_pruned in (9.0, torch.inf, 9.0):
        assert_same_tensors(sparsifier.masks, before)
        optimizer.zero_grad()
        layer.weight.backward(torch.where(before["weight"], 1.0, at_pruned))
        if at_pruned == torch.inf:
            with pytest.warns(UserWarning, match="waits for the next step"):
                optimizer.step()
        else:
            optimizer.step()
    assert (sparsifier.last_update.step, sparsifier.last_update.grown) == (3, 1)


def test_growth_without_a_backward_pass_is_an_error():
    model = mlp()
    optimizer = sgd(model)
    st.sparsify(model, optimizer, st.methods.rigl(0.5, interval=1, end=9))
    with pytest.raises(st.UsageError, match="needs the dense gradient"):
        optimizer.step()


@pytest.mark.parametrize(
    ("kind", "options", "seeding", "largest"),
    [
        ("Adam", {}, {}, 6.5),
        ("Adam", {}, {"seed_moments": True}, 1.0),
        ("AdamW", {"fused": True}, {"seed_moments": True}, 1.0),
        ("Adam", {"amsgrad": True, "foreach": True}, {"seed_moments": True}, 1.0),
        ("Adam", {"betas": (0.9, 0.95)}, {}, 1.1),
        ("RMSprop", {}, {}, 10.0),
        ("RMSprop", {}, {"seed_moments": True}, 1.0),
        ("Adamax", {}, {}, 1.0),
    ],
)
def test_the_largest_step_of_a_revived_weight(kind, options, seeding, largest):
    """Unseeded, Adam's nth step under a steady gradient is (1 - β₁ⁿ) / √(1 - β₂ⁿ) times its lr."""
    layer = nn.Linear(4, 1, bias=False)
    optimizer = getattr(torch.optim, kind)(layer.parameters(), lr=1e-3, **options)
    method = st.methods.rigl(0.5, drop_fraction=1, interval=5000, end=90_000, **seeding)
    sparsifier = st.sparsify(layer, optimizer, method)
    pruned, steps = ~sparsifier.masks["weight"], []
    for step in range(1, 41):
        if step == 2:  # Skip ahead to just before the update.
            sparsifier.load_state_dict({**sparsifier.state_dict(), "step": 4999})
            optimizer.state[stored(layer)]["step"].fill_(4999)
        before = layer.weight.detach().clone()
        optimizer.zero_grad()
        layer.weight.backward(torch.where(pruned, 2.0, 1.0))
        optimizer.step()
        steps.append(float((layer.weight.detach() - before)[pruned].abs().max()) / 1e-3)
    assert max(steps) == pytest.approx(largest, rel=0.05)


def test_a_weight_without_a_gradient_is_seeded_with_its_layers_mean_even_in_half_precision():
    weight = nn.Parameter(torch.zeros(70_001, dtype=torch.float16))  # More than float16 can count.
    optimizer, weight.grad = torch.optim.Adam([weight]), torch.zeros_like(weight)
    optimizer.state[weight]["exp_avg_sq"] = moment = torch.full_like(weight, 2.0)
    moment[0] = 0
    seed_second_moments(optimizer, weight, torch.ones_like(weight, dtype=torch.bool))
    assert moment.unique().tolist() == [2.0]
