"""The CPU kernels inside torch.compile's graphs."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparsetrain as st
from sparsetrain.kernels import costs
from tests.support import TOY_CONVNET, run, torch_probes
from tests.support.backends import assert_same_passes, ran_on, sparsified
from tests.support.run_files import stages

pytestmark = pytest.mark.slow

STATIC = st.methods.static(0.7, "uniform")
RIGL = st.methods.rigl(0.7, "uniform", interval=2)
ARMED_RIGL = st.methods.rigl(0.7, "uniform", interval=1)
compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def operators_in(model, inputs):
    graphs = []
    compiled(model, backend=lambda graph, _: graphs.append(graph) or graph)(inputs)
    return str(graphs[0].code).count("sparsetrain.masked_product")


@pytest.mark.parametrize(
    "method", [RIGL, st.methods.dpf(0.7, interval=2), st.methods.soft_threshold(logit=-3.0)]
)
def test_mask_updates_need_no_new_graph_and_leave_no_stale_index(method, always_sparse):
    with torch_probes.graphs_limited_to(2):  # One to train, and one to evaluate.
        assert ran_on(assert_same_passes(method, wrap=compiled)) == {("cpu", None)}


def test_inductor_agrees_while_the_rule_changes_its_mind(always_sparse, monkeypatch):

    for name in ("linear_wins", "convolution_wins", "small_batch_wins"):
        monkeypatch.setattr(costs, name, lambda index, *_: index.kept < index.size / 2)
    method = st.methods.gmp(0.8, "uniform", start=1, end=4, interval=1)
    inductor = partial(compiled, backend="inductor")
    with torch_probes.graphs_limited_to(2):
        assert ran_on(assert_same_passes(method, wrap=inductor, batch=17)) == {("cpu", None)}


def test_dynamic_shapes_and_checkpointing_keep_the_kernels(always_sparse):
    model, _, sparsifier = sparsified(STATIC, "sparse")
    plain = st.bake(model)
    forward = compiled(lambda x: checkpoint(model, x, use_reentrant=False), dynamic=True)
    with torch_probes.graphs_limited_to(1):
        for batch in (5, 19):
            inputs = torch.randn(batch, 4, 6, 6, requires_grad=True)
            found = (
                torch.autograd.grad(f(inputs).square().sum(), inputs) for f in (forward, plain)
            )
            torch.testing.assert_close(*found)
    assert ran_on(sparsifier) == {("cpu", None)}


def test_shapes_choose_the_operators_and_the_mask_chooses_their_kernel():
    model, inputs = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 4)), torch.randn(512, 1024)
    sparsifier = st.sparsify(model, None, st.methods.static(0.05, "uniform"), backend="sparse")
    assert operators_in(model, inputs) == 1
    large, small = sparsifier.report().layers
    assert large.reason == "the dense kernel is faster"
    assert small.reason == "it is too small for the kernels to win inside a compiled graph"
    torch.compiler.reset()
    forward = compiled(model)
    forward(inputs)
    sparsifier.set_masks({"0.weight": torch.rand(1024, 1024) < 0.05})
    with torch_probes.recompiles_forbidden():
        torch.testing.assert_close(forward(inputs), st.bake(model)(inputs))
    assert sparsifier.report().layers[0].backend == "cpu"


def test_other_weights_and_masks_may_stand_in(always_sparse):
    def gradients(backend, replaces_masks):
        model, inputs = sparsified(STATIC, backend)[0], torch.randn(5, 4, 6, 6)
        given = {n: torch.randn_like(p).requires_grad_() for n, p in model.named_parameters()}
        masks = {n: ~mask for n, mask in model.named_buffers() if replaces_masks}
        forward = model if backend == "masked" else compiled(model)
        prefix = "" if backend == "masked" else "_orig_mod."
        tensors = {prefix + name: tensor for name, tensor in (given | masks).items()}
        loss = torch.func.functional_call(forward, tensors, inputs).tanh().sum()
        return torch.autograd.grad(loss, list(given.values()))

    for replaces_masks in (False, True):
        found = (gradients(backend, replaces_masks) for backend in ("sparse", "masked"))
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*nothing grows")
@pytest.mark.parametrize(
    ("backend", "method", "wins"),
    [("masked", ARMED_RIGL, True), ("sparse", ARMED_RIGL, True), ("sparse", STATIC, False)],
)
def test_a_detached_stand_in_gets_the_masked_gradient(
    backend, method, wins, always_sparse, monkeypatch
):
    model, inputs = nn.Linear(8, 8, bias=False), torch.randn(5, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sparsifier = st.sparsify(model, optimizer, method, total_steps=10, backend=backend)
    forward = compiled(lambda w: torch.func.functional_call(model, {"weight": w}, inputs))
    alias = model.weight.detach().requires_grad_()
    forward(model.weight), forward(alias)
    monkeypatch.setattr(costs, "linear_wins", lambda *_, **__: wins)
    forward(alias).sum().backward()
    torch.testing.assert_close(alias.grad, inputs.sum(0) * sparsifier.masks["weight"])


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_only_stock_operators(strict, always_sparse):
    model, inputs = sparsified(STATIC, "sparse")[0], torch.randn(5, 4, 6, 6)
    program = torch.export.export(model[5], (torch.randn(5, 72),), strict=strict)
    assert "sparsetrain.masked" not in str(program.graph)
    assert operators_in(model, inputs) == 4


@pytest.mark.parametrize("window", [[], [3, 3, 2, 1, 1, 0, 1, 1, 2]])
def test_the_operators_keep_pytorchs_rules(window):
    sparsified(STATIC, "sparse")  # It registers them.
    shape, sizes = ((2, 4, 6, 6), (6, 2, 3, 3)) if window else ((2, 3, 4), (6, 4))
    tensors = [torch.randn(each, requires_grad=True) for each in (shape, sizes, (6,))]
    arguments = (*tensors, torch.rand(sizes) < 0.5, window, False, False, True)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.sparsetrain.masked_product, arguments, test_utils=checks)


def test_the_rounds_of_a_compiled_lottery_share_a_graph_on_the_kernels(always_sparse):
    lottery = ("+exp=lottery", *TOY_CONVNET, "train.drop_last=true", "train.steps=4")
    lottery += ("lottery.rounds=2", "lottery.controls=[]", "optim.lr=0.01")
    with torch_probes.counted_compilations() as counter:
        found = stages(run(*lottery, "train.compile=counting", "train.backend=auto"))["round_02"]
    assert counter.frame_count == 2  # The dense round has no masks, and so no operators.
    expected = stages(run(*lottery, "train.backend=masked", out="masked"))["round_02"]
    assert found["test_loss"] == pytest.approx(expected["test_loss"], rel=1e-3)
    pruned = [layer for layer in found["layers"].values() if layer["kept"] < layer["total"]]
    assert {layer["backend"] for layer in pruned} == {"cpu", "masked"}
    assert all("strided 1×1" in layer["reason"] for layer in pruned if layer["backend"] != "cpu")
