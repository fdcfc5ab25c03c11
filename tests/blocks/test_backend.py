"""The block backend against the masked one, under Triton's interpreter or on a GPU."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparsetrain as st
from sparsetrain.errors import SparsetrainWarning
from sparsetrain.kernels.blocks import costs, operators, support, trial
from sparsetrain.sparsity.masking.mask import Mask
from tests.support.block_layers import (
    BLOCKS,
    Loop,
    assert_near,
    assert_train_alike,
    backends,
    let_small_layers_win,
    network,
    reasons,
)

STATIC = st.methods.static(0.5, "uniform", pattern=BLOCKS)
RIGL = st.methods.rigl(0.5, "uniform", pattern=BLOCKS, interval=2, drop_fraction=0.9, end="100%")
METHODS = {
    "static": STATIC,
    "gmp": st.methods.gmp(0.6, "uniform", pattern=BLOCKS, interval=1),
    "rigl": RIGL,
    "set": st.methods.set(0.5, "uniform", pattern=BLOCKS, interval=2, drop_fraction=0.9),
    "dpf": st.methods.dpf(0.6, "uniform", pattern=BLOCKS, interval=1),
}


def conv1d(inputs, outputs):
    return pytest.importorskip("transformers.pytorch_utils").Conv1D(outputs, inputs)


def both(device, method, backend="sparse", second=nn.Linear, **options):
    return [Loop(network(device, second), method, name, **options) for name in (backend, "masked")]


@pytest.mark.parametrize("name", METHODS)
def test_a_method_trains_as_on_the_masked_backend(device, name):
    ours, masked = both(device, METHODS[name], second=conv1d)
    first = ours.sparsifier.masks
    assert_train_alike(ours, masked, steps=5)
    assert backends(ours.sparsifier) == ["block", "block"]
    has_moved = any(not torch.equal(first[key], m) for key, m in ours.sparsifier.masks.items())
    assert has_moved == (name != "static")


@pytest.mark.parametrize("dtype", support.DTYPES, ids=str)
def test_weights_in_half_precision_need_no_autocast(device, dtype):
    loops = [Loop(network(device).to(dtype), STATIC, b, dtype=dtype) for b in ("sparse", "masked")]
    assert_train_alike(*loops, steps=2)
    assert backends(loops[0].sparsifier) == ["block", "block"]


def test_rigl_sees_the_dense_gradient_of_all_micro_batches_under_a_scaler(device):
    seen = []

    class Watching(st.parts.Regrow):
        def observe(self, network):
            seen.append({name: dense.clone() for name, dense in network.gradients.items()})

    method = st.parts.Method(
        RIGL.schedulers[0], Watching(RIGL.schedulers[1].schedule, pattern=BLOCKS)
    )
    ours, masked = both(device, method, micro_batches=2, is_scaled=True)
    assert_train_alike(ours, masked, steps=3)
    for name, dense in seen[0].items():
        assert dense.count_nonzero() > 0.9 * dense.numel()
        assert_near(dense, seen[1][name])


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_activation_checkpointing(device, is_reentrant):
    ours, masked = both(device, RIGL)
    ours.forward = lambda inputs: checkpoint(ours.model, inputs, use_reentrant=is_reentrant)
    assert_train_alike(ours, masked, steps=3)
    assert backends(ours.sparsifier) == ["block", "block"]


def test_masks_that_cut_through_blocks_are_followed_however_they_come(device):
    ours, masked = both(device, STATIC)
    start = copy.deepcopy(ours.model.state_dict())
    shapes = {name: mask.shape for name, mask in ours.sparsifier.masks.items()}
    scattered = {name: torch.rand(shape).to(device) < 0.01 for name, shape in shapes.items()}

    def edit(loop):
        loop.model[2].parametrizations.weight[0].mask[::3] = True

    for change in (
        lambda loop: loop.sparsifier.set_masks(scattered),
        edit,
        lambda loop: loop.sparsifier.load_with_masks(start),
        lambda loop: loop.model.double().float(),
    ):
        change(ours), change(masked)
        assert_train_alike(ours, masked, steps=1)
        assert backends(ours.sparsifier) == ["block", "block"]


def test_only_a_gradient_that_others_add_to_is_masked_again(device, monkeypatch):
    ours, passes = Loop(network(device), STATIC, "sparse"), []
    ours.step()
    for name in ("select", "zero_pruned", "_resting_gate"):
        method = getattr(Mask, name)
        monkeypatch.setattr(Mask, name, lambda *a, run=method: passes.append(a) or run(*a))
    ours.backward()
    assert not passes
    weight = next(ours.model.parameters())
    with torch.autocast(device.type, torch.float16):
        (ours.model(torch.ones(2, 32, device=device)).sum() + weight.sum()).backward()
    assert not weight.grad[~ours.sparsifier.masks["0.weight"]].any()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "backend"), [("rigl", "sparse"), ("gmp", "auto")])
def test_one_compilation_serves_through_mask_updates(device, name, backend, monkeypatch):
    let_small_layers_win(monkeypatch)
    monkeypatch.setattr(trial, "_failures", {})  # The trial then runs while the compiler traces.
    torch.compiler.reset()
    ours, masked = both(device, METHODS[name], backend, conv1d)
    compiler = "inductor" if device.type == "cuda" else "aot_eager"
    ours.forward = torch.compile(ours.model, fullgraph=True, backend=compiler)
    assert_train_alike(ours, masked, steps=1)
    assert backends(ours.sparsifier) == ["block" if name == "rigl" else "masked"] * 2
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_train_alike(ours, masked, steps=4)
        for loop in (ours, masked):
            loop.model[0].parametrizations.weight[0].mask[:, ::5] = True
        assert_train_alike(ours, masked, steps=1)
    assert backends(ours.sparsifier) == ["block" if name == "rigl" else "masked", "block"]


def test_auto_takes_a_layer_once_it_is_sparse_enough(device, monkeypatch):
    assert "too small" in reasons(Loop(network(device), STATIC, "auto").sparsifier)[0]
    let_small_layers_win(monkeypatch)
    ours, masked = both(device, METHODS["gmp"], "auto")
    assert_train_alike(ours, masked, steps=1)
    assert "too many blocks" in reasons(ours.sparsifier)[0]
    assert_train_alike(ours, masked, steps=4)
    assert backends(ours.sparsifier) == ["block", "block"]
    monkeypatch.setattr(costs, "fewest_tokens", lambda _: 4096)
    (short := Loop(network(device), STATIC, "auto")).step()
    assert "too few tokens" in reasons(short.sparsifier)[0]


@pytest.mark.parametrize(
    ("make", "pattern", "reason"),
    [
        (lambda: nn.Linear(32, 96), "block32x16", None),
        (lambda: nn.Linear(32, 80), "block32x32", None),
        (lambda: nn.Linear(32, 40), BLOCKS, "sides of its 40×32 weight"),
        (lambda: nn.Linear(32, 32), "block16x8", "sides of its 16×8 blocks"),
        (lambda: nn.Linear(32, 32), "unstructured", "need a block pattern"),
        (lambda: nn.Conv2d(32, 32, 1), BLOCKS, "no convolutions"),
    ],
)
def test_a_shape_is_taken_or_declined_by_name(device, make, pattern, reason):
    layer = make().to(device)
    sparsifier = st.sparsify(
        layer, None, st.methods.magnitude(0.5, pattern=pattern), backend="block"
    )
    inputs = torch.randn(32, 1, 32, device=device)
    with torch.autocast(device.type, torch.float16), torch.inference_mode():
        found = layer(inputs)
    assert_near(found, st.bake(layer)(inputs))
    (given,) = reasons(sparsifier)
    assert given is None if reason is None else reason in given


def test_a_mask_whose_data_is_replaced_is_followed_at_once(device):
    layer = nn.Linear(32, 32).to(device)
    st.sparsify(layer, None, STATIC, backend="sparse")
    mask = layer.parametrizations.weight[0].mask
    mask.data = torch.ones_like(mask)
    with torch.autocast(device.type, torch.float16):
        layer(torch.ones(3, 32, device=device)).sum().backward()
    assert (next(layer.parameters()).grad == 3).all()


def test_an_interpreter_that_fails_with_this_numpy_is_named(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", "3.6.0")
    monkeypatch.setattr(support.np, "__version__", "2.4.0")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "fails with NumPy 2.4.0" in support.device_obstacle(torch.device("cpu"))
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert support.device_obstacle(torch.device("cuda")) is None


def test_a_call_is_declined_by_name(device, monkeypatch):
    monkeypatch.setattr(support, "most_tokens", lambda _: 4)
    layer = nn.Linear(32, 32).to(device)
    sparsifier = st.sparsify(layer, None, STATIC, backend="sparse")
    assert layer(torch.ones(1, 32, device=device)).dtype == torch.float32
    assert "bfloat16 or float16" in reasons(sparsifier)[0]
    with torch.autocast(device.type, torch.float16):
        layer(torch.ones(5, 32, device=device))
        assert "32-bit offsets" in reasons(sparsifier)[0]
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            layer(torch.ones(2, 16, device=device))


def test_an_old_gpu_or_a_missing_triton_is_named(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert "this GPU has 7.5" in support.device_obstacle(torch.device("cuda"))
    assert "NVIDIA GPU" in support.device_obstacle(torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(support.importlib.util, "find_spec", lambda _: None)
    assert "Triton, which is not installed" in support.device_obstacle(torch.device("cuda"))


@pytest.mark.parametrize(
    ("fault", "words"),
    [(lambda result: result * 1.01, "wrong gradient"), (lambda _: 1 / 0, "ZeroDivisionError")],
)
def test_kernels_that_fail_their_trial_are_not_used(device, monkeypatch, fault, words):
    right = operators.weight_gradient
    monkeypatch.setattr(trial, "_failures", {})
    monkeypatch.setattr(operators, "weight_gradient", lambda *given: fault(right(*given)))
    ours, masked = both(device, STATIC)
    with pytest.warns(SparsetrainWarning, match=words) as caught:
        assert_train_alike(ours, masked, steps=2)
    assert len(caught) == 1
    assert words in reasons(ours.sparsifier)[1]
