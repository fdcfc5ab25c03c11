"""Naming backends, adding one's own, and the record of what each layer ran on."""

import subprocess
import sys

import pytest
import torch
import yaml
from torch import nn
from torch.nn import functional

import sparsetrain as st
from sparsetrain.sparsity.backends import registry
from sparsetrain.sparsity.parts.patterns import Block, Pattern
from sparsetrain.training.hardware import choose_backend
from sparsetrain.training.settings import TrainSettings
from tests.support import TOY_CONVNET, refusal, run
from tests.support.backends import assert_same_passes, ran_on
from tests.support.run_files import stages

HALF = st.methods.magnitude(0.5, "uniform")
NO_LINEAR = "it is no Linear"


class OwnIndex(st.parts.Kernel):
    """It goes by a copy of the mask, and so is wrong if it misses a change."""

    applies_mask = True

    def __init__(self, layer):
        super().__init__(layer)
        self.kept = torch.zeros_like(layer.stored)

    def refresh(self):
        self.kept.copy_(self.layer.mask)

    def forward(self, inputs, weight, bias):
        return functional.linear(inputs, weight * self.kept, bias)


def bind(layer):
    return OwnIndex(layer) if layer.stock_class is nn.Linear else NO_LINEAR


@pytest.fixture(autouse=True)
def own_backend(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    st.register_backend("own", bind)


@pytest.mark.parametrize("name", ["gmp", "set", "rigl"])
def test_a_users_backend_trains_as_the_masked_one_does(name):
    sparsifier = assert_same_passes(getattr(st.methods, name)(0.7, interval=2), "own")
    assert ran_on(sparsifier) == {("own", None), ("masked", NO_LINEAR)}
    lines = str(sparsifier.report()).splitlines()
    assert "Layers on the own backend: 1." in lines
    assert f"Dense, since {NO_LINEAR}: 0.weight, 2.weight, 7.weight." in lines


def test_it_is_spared_the_passes_that_need_the_dense_gradient():
    ran = ran_on(assert_same_passes(st.methods.dpf(0.7, interval=2), "own"))
    assert any(reason.startswith("the pass needs the dense gradient") for _, reason in ran)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_its_index_follows_writes_loads_and_conversions(is_compiled):
    torch.compiler.reset()
    model, other, inputs = nn.Linear(6, 5), nn.Linear(6, 5), torch.randn(3, 6)
    sparsifier = st.sparsify(model, None, HALF, backend="own")
    st.sparsify(other, None, HALF)
    forward = torch.compile(model, backend="eager", fullgraph=True) if is_compiled else model
    changes = [
        lambda: sparsifier.set_masks({"weight": torch.rand(5, 6) < 0.5}),
        lambda: sparsifier.load_with_masks(other.state_dict()),
        model.double,
    ]
    if not is_compiled:
        changes.append(model.parametrizations.weight[0].mask.logical_not_)
    for change in changes:
        change()
        for parameter in model.parameters():
            parameter.data.normal_()
        given = inputs.to(model.bias.dtype)
        torch.testing.assert_close(forward(given), st.bake(model)(given))
        assert ran_on(sparsifier) == {("own", None)}


def test_sparse_follows_the_model_to_where_the_kernels_can_take_it(always_sparse):
    model = nn.Linear(6, 5).double()
    sparsifier = st.sparsify(model, None, HALF, backend="sparse")
    assert ran_on(sparsifier) == {
        ("masked", "the CPU kernels take only float32 weights on the CPU")
    }
    model.float()(torch.randn(3, 6))
    assert ran_on(sparsifier) == {("cpu", None)}
    with torch.autocast("cpu"):
        model(torch.randn(3, 6))
    assert "outside autocast" in sparsifier.report().layers[0].reason


def test_a_layer_that_no_kernel_runs_is_never_reported_sparse(always_sparse):
    class Doubling(nn.Linear):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    model = nn.ModuleList(
        [nn.MultiheadAttention(4, 1), Doubling(4, 4), *(nn.Linear(4, 4) for _ in "ab")]
    )
    model[3].weight, inputs = model[2].weight, torch.randn(3, 4)
    sparsifier = st.sparsify(model, None, HALF, backend="sparse")
    model[3](model[1](model[0](inputs, inputs, inputs)[0]))
    assert {row.name: (row.kernel, row.reason[:22]) for row in sparsifier.report().layers} == {
        "0.in_proj_weight": ("dense", "kernels take only the "),
        "0.out_proj.weight": ("dense", "its forward method has"),
        "1.weight": ("dense", "its layer has a forwar"),
        "2.weight": ("dense", "its weight is tied to "),
    }


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("sprase", "no backend 'sprase'. Did you mean 'sparse'"),
        ("owm", "Did you mean 'own'"),
        ("nowhere.bind", "cannot be imported"),
        ("math.pi", "must be a function or a class"),
        (bind, "must be a name"),
    ],
)
def test_an_unknown_backend_is_refused_before_anything_changes(backend, message):
    model = nn.Linear(4, 4)
    with pytest.raises(st.UsageError, match=message):
        st.sparsify(model, None, HALF, backend=backend)
    assert type(model) is nn.Linear


@pytest.mark.parametrize("method", [HALF, st.methods.rigl(0.5), st.methods.edge_popup()])
@pytest.mark.parametrize("answer", [lambda: 1 / 0, lambda: None])
def test_a_backend_that_fails_leaves_the_model_as_it_was(method, answer):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    before = {name: values.clone() for name, values in model.state_dict().items()}
    st.register_backend("bad", lambda layer: bind(layer) if layer.name == "0.weight" else answer())
    with pytest.raises((ZeroDivisionError, st.UsageError), match=r"division|returned None"):
        st.sparsify(model, optimizer, method, total_steps=1000, backend="bad")
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert all(type(layer) is nn.Linear and layer.weight.requires_grad for layer in model)
    st.sparsify(model, optimizer, method, total_steps=1000, backend="own")


def test_the_report_names_a_stand_in_and_an_empty_input(always_sparse):
    model = nn.Linear(4, 4)
    sparsifier = st.sparsify(model, None, HALF, backend="sparse")
    torch.func.functional_call(model, {"weight": torch.ones(4, 4)}, torch.ones(2, 4))
    assert "functional_call" in sparsifier.report().layers[0].reason
    model(torch.ones(0, 4))
    assert sparsifier.report().layers[0].reason == "its input is empty"


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_rigl_says_that_computed_stand_ins_give_it_no_dense_gradient(is_compiled):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    st.sparsify(model, optimizer, st.methods.rigl(0.5, interval=1), total_steps=10)

    def forward(weight):
        return torch.func.functional_call(model, {"weight": weight * 2}, torch.ones(2, 4))

    forward = torch.compile(forward, backend="eager", fullgraph=True) if is_compiled else forward
    with pytest.warns(st.SparsetrainWarning, match="nothing grows"):
        forward(model.weight)


def test_bad_registrations_are_refused():
    for name, given in (("sparse", bind), ("cpu", bind), ("a.b", bind), ("mine", "bind")):
        with pytest.raises(st.UsageError):
            st.register_backend(name, given)
    st.register_backend("silent", lambda layer: None)
    with pytest.raises(st.UsageError, match="For weight, the backend 'silent' returned None"):
        st.sparsify(nn.Linear(4, 4), None, HALF, backend="silent")


def test_given_masks_are_searched_for_blocks():
    def pattern(*masks):
        return registry.pattern_of(st.methods.fixed(dict(zip("abc", masks, strict=False))))

    tiles = torch.eye(4, dtype=torch.bool).repeat_interleave(32, 0).repeat_interleave(32, 1)
    whole = torch.ones_like(tiles)
    assert pattern(tiles, whole, torch.rand(10, 128) < 0.5) == Block(32, 32)
    assert pattern(whole) == pattern(tiles, torch.rand(128, 128) < 0.5) == Pattern()


@pytest.mark.parametrize(
    ("device", "settings", "pattern", "weights", "expected"),
    [
        ("cpu", {"compile": True}, "unstructured", torch.float32, "sparse"),
        ("cpu", {"precision": "bf16"}, "unstructured", torch.float32, "masked"),
        ("cuda", {"precision": "bf16"}, "block64x64", torch.float32, "sparse"),
        ("cuda", {}, "block64x64", torch.float16, "sparse"),
        ("cuda", {}, "block64x64", torch.float32, "masked"),
        ("cuda", {"precision": "bf16"}, "unstructured", torch.float32, "masked"),
        ("mps", {}, "unstructured", torch.float32, "masked"),
    ],
)
def test_what_auto_stands_for(device, settings, pattern, weights, expected, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    method = st.methods.rigl(0.5, pattern=pattern)
    found = choose_backend(torch.device(device), TrainSettings(**settings), method, weights)
    assert found == expected


@pytest.mark.slow
def test_the_runner_takes_an_import_path_and_records_each_layer(capsys):
    words = (*TOY_CONVNET, "method=static", "train.steps=2")
    folder = run(*words, f"train.backend={__name__}.bind")
    layers = stages(folder)["train"]["layers"].values()
    found = {(layer["kernel"], layer["backend"], layer["reason"]) for layer in layers}
    assert found == {("sparse", f"{__name__}.bind", None), ("dense", "masked", NO_LINEAR)}
    assert (
        yaml.safe_load((folder / "config.yaml").read_text())["environment"]["backend"]
        == f"{__name__}.bind"
    )
    assert "Did you mean 'own'" in refusal(capsys, *words, "train.backend=owm")
    halved = run(*words, "train.backend=auto", "train.precision=bf16", out="bf16")
    reasons = {layer["reason"] for layer in stages(halved)["train"]["layers"].values()}
    assert reasons == {"the kernels for cpu compute in float32"}


@pytest.mark.slow
def test_numba_and_triton_load_only_for_a_layer_that_needs_them():
    program = (
        "import sys, torch, sparsetrain as st\n"
        "for backend in ('masked', 'sparse', 'auto'):\n"
        "    model = torch.nn.Linear(4, 4).double()\n"
        "    st.sparsify(model, None, st.methods.magnitude(0.5), backend=backend)\n"
        "assert not {'numba', 'triton'} & sys.modules.keys()\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
