"""Methods that compute their weights, or need the dense gradient, run on the kernels too."""

import pytest
import torch
from torch import nn

import sparsetrain as st
from sparsetrain.kernels import index
from sparsetrain.sparsity.parts.low_rank import LowRank
from tests.support.backends import assert_same_passes, ran_on, sparsified

pytestmark = pytest.mark.slow

METHODS = {
    "rigl": st.methods.rigl(0.7, "uniform", interval=2),
    "snfs": st.methods.snfs(0.7, "uniform", interval=2),
    "dpf": st.methods.dpf(0.7, "uniform", interval=2),
    "topkast": st.methods.topkast(0.7, "uniform", backward_sparsity=0.4),
    "srste": st.methods.srste(),
    "sste": st.methods.sste(),
    "str": st.methods.soft_threshold(logit=-3.0),
    "movement": st.methods.movement(0.7, "uniform", interval=2),
    "edge_popup": st.methods.edge_popup(0.7, "uniform"),
    "lora": st.parts.Method(st.parts.Prune(0.7), rule=LowRank(2, 4.0)),
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", METHODS)
def test_outputs_and_all_gradients_are_the_masked_backends(name, channels_last, always_sparse):
    sparsifier = assert_same_passes(
        METHODS[name], batch=17 if channels_last else 5, channels_last=channels_last
    )
    assert ran_on(sparsifier) == {("cpu", None)}


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        (st.methods.variational_dropout(threshold=-4.0), "variational dropout trains on every"),
        (st.methods.maskllm(prior="magnitude"), "MaskLLM trains on a soft mask"),
    ],
)
def test_a_method_that_trains_on_every_weight_is_only_evaluated_sparse(
    method, reason, always_sparse
):
    options = {"optimizer": lambda p: torch.optim.Adam(p, eps=1e-2), "training_examples": 100}
    [(backend, why)] = ran_on(assert_same_passes(method, **options))
    assert backend == "masked"
    assert why.startswith(reason)
    model, _, sparsifier = sparsified(method, "sparse", **options)
    with torch.no_grad():
        model.eval()(torch.randn(5, 4, 6, 6))
    assert ran_on(sparsifier) == {("cpu", None)}


@pytest.mark.parametrize("name", ["snfs", "dpf", "str"])
def test_second_derivatives_agree(name, always_sparse):
    def penalised(backend):
        model, inputs = sparsified(METHODS[name], backend)[0], torch.randn(5, 4, 6, 6)
        loss = model(inputs.requires_grad_()).square().sum()
        torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(penalised("sparse"), penalised("masked"))


def test_a_weight_that_has_outgrown_its_derived_mask_runs_dense(always_sparse):
    model, _, sparsifier = sparsified(METHODS["str"], "sparse")
    for parameter in model.parameters():
        parameter.data.mul_(1.5)
    inputs = torch.randn(5, 4, 6, 6)
    torch.testing.assert_close(model(inputs), st.bake(model)(inputs))
    assert ran_on(sparsifier) == {
        ("masked", "its weight has changed since its mask was derived from it")
    }


def test_a_latent_mask_of_the_users_must_say_that_it_is_sparse(always_sparse):
    class Leaky(st.parts.LatentMask):
        def effective(self, weight):
            return 0.1 * weight + self.select(weight)

    class Tight(st.parts.LatentMask):
        def why_dense(self):
            return None

        def effective(self, weight):
            selected = st.parts.straight_through(self.select(weight.detach()), weight)
            return 2 * selected.transpose(0, 1).contiguous().transpose(0, 1)

    def ran_with(kind):
        class Rule(st.parts.GradientRule):
            keeps_pruned_values = True

            def parametrization(self, weight, generator):
                return kind(weight)

        return ran_on(assert_same_passes(st.parts.Method(st.parts.Prune(0.7), rule=Rule())))

    assert ran_with(Leaky) == {
        ("masked", "Leaky does not say that its weight is zero where pruned")
    }
    assert ran_with(Tight) == {("cpu", None)}


@pytest.mark.parametrize(("interval", "tokens", "wins"), [(1, 96, 0), (50, 96, 1), (1, 8192, 1)])
def test_an_index_is_built_only_if_it_serves_enough_work(interval, tokens, wins, monkeypatch):
    built, build = [], index.sparse_rows
    monkeypatch.setattr(index, "sparse_rows", lambda *a, **k: built.append(1) or build(*a, **k))
    model = nn.Linear(1024, 1024)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    method = st.methods.topkast(0.95, interval=interval)
    sparsifier = st.sparsify(model, optimizer, method, total_steps=200, backend="sparse")
    model(torch.randn(tokens, 1024))
    short_lived = "masked", "the dense kernel is faster, counting a new index for each mask"
    assert ran_on(sparsifier) == {("cpu", None) if wins else short_lived}
    assert len(built) == wins
    with torch.no_grad():
        model.eval()(torch.randn(96, 1024))
    assert len(built) == 1


def test_a_masks_lifetime_follows_from_the_step_alone():
    method = st.methods.gmp(0.5, start=40, end=52, interval=3)
    model, optimizer, sparsifier = sparsified(method, "sparse", steps=100)
    resumed, _, other = sparsified(method, "sparse", steps=100)
    for step in range(100):
        other.load_state_dict(sparsifier.state_dict())
        lifetimes = {m[0].parametrizations.weight[0].lifetime for m in (model, resumed)}
        assert lifetimes == {3 if 40 <= step < 52 else float("inf")}
        optimizer.step()
