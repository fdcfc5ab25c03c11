"""The sparse backend is the same experiment as the masked one."""

import copy
import io

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

import sparsetrain as st
from sparsetrain import models
from sparsetrain.base.torch_internals.dispatch import function_modes
from sparsetrain.kernels import index, updates
from tests.support import TOY_CONVNET, run
from tests.support.comparisons import same_bits
from tests.support.networks import Tutorial
from tests.support.run_files import assert_same_run, stages, tensors
from tests.support.small_models import coin_flips, stored
from tests.support.trainers import interrupt

pytestmark = pytest.mark.slow

MODELS = {
    "tutorial": Tutorial,
    "resnet": lambda: models.resnet(depth=8),
    "wide": lambda: models.wide_resnet(depth=10, widen=1),
    "vgg": lambda: nn.Sequential(*models.vgg(width=0.125)[:14], nn.Flatten(), nn.Linear(256, 10)),
    "torchvision": lambda: torchvision.models.ResNet(
        torchvision.models.resnet.BasicBlock, [1] * 4, 10
    ).eval(),
    "lenet": lambda: models.lenet_300_100((3, 16, 16)),
}


def trained(make, method, backend, optimizer=None, steps=4, channels_last=False, batch=21):
    torch.manual_seed(0)
    model = make().to(memory_format=torch.channels_last) if channels_last else make()
    optimizer = (optimizer or (lambda p: torch.optim.SGD(p, 0.01, 0.9, weight_decay=0.01)))(
        model.parameters()
    )
    sparsifier = st.sparsify(model, optimizer, method, total_steps=steps, backend=backend)
    for _ in range(steps):
        optimizer.zero_grad()
        functional.cross_entropy(
            model(torch.randn(batch, 3, 16, 16)), torch.randint(10, (batch,))
        ).backward()
        optimizer.step()
    return model, optimizer, sparsifier


def assert_same_training(*arguments, **options):
    make, method = arguments
    sparse, masked = (trained(make, method, backend, **options) for backend in ("sparse", "masked"))
    torch.testing.assert_close(sparse[0].state_dict(), masked[0].state_dict(), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(
        *(run[1].state_dict()["state"] for run in (sparse, masked)), rtol=1e-2, atol=3e-3
    )
    return sparse


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_any_model_trains_the_same(name, channels_last, always_sparse):
    if channels_last and name == "tutorial":
        pytest.skip("its view needs the contiguous layout, on dense kernels too")
    sparsifier = assert_same_training(
        MODELS[name], st.methods.static(0.7), channels_last=channels_last
    )[2]
    dense = [layer.name for layer in sparsifier.report().layers if layer.kernel == "dense"]
    assert dense == (["mirrored.weight"] if name == "tutorial" else [])


@pytest.mark.parametrize("name", ["gmp", "set", "rigl", "snfs", "dpf"])
def test_methods_make_the_same_masks(name, always_sparse):
    assert_same_training(Tutorial, getattr(st.methods, name)(0.7, interval=2), steps=8)


@pytest.mark.parametrize(
    ("optimizer", "has_sparse_update"),
    [
        (lambda p: torch.optim.SGD(p, 0.01), True),
        (lambda p: torch.optim.SGD(p, 0.01, 0.9, nesterov=True, fused=True), True),
        (lambda p: torch.optim.SGD(p, 0.01, 0.9, dampening=0.5, maximize=True), False),
        (lambda p: torch.optim.SGD(p, 0.01, 0.9, dampening=0.5), True),
        (lambda p: torch.optim.AdamW(p, eps=1e-4, weight_decay=5), True),
        (lambda p: torch.optim.AdamW(p, eps=1e-4, fused=True), True),
        (lambda p: torch.optim.Adam(p, betas=(0.6, 0.8), eps=1e-4, weight_decay=0.3), True),
        (lambda p: torch.optim.Adam(p, eps=1e-4, amsgrad=True), False),
        (lambda p: torch.optim.RMSprop(p, 1e-4, eps=1e-4), False),
    ],
)
def test_optimizers_agree(optimizer, has_sparse_update, always_sparse, monkeypatch):
    answers, update = [], updates.update
    monkeypatch.setattr(updates, "update", lambda *a: answers.append(update(*a)) or answers[-1])
    model = assert_same_training(Tutorial, st.methods.static(0.7), optimizer=optimizer)[0]
    assert any(answers) == has_sparse_update
    assert stored(model.fc).grad.any()


def test_sparse_and_dense_layers_mix_by_the_rule():
    budget = {"layer3.0.conv1": 0.0}
    method, batch = st.methods.static(0.95, budget), 512
    report = assert_same_training(MODELS["resnet"], method, steps=1, batch=batch)[2].report()
    kernels = {layer.name.removesuffix(".weight"): layer.kernel for layer in report.layers}
    assert (kernels["layer1.0.conv1"], kernels["layer3.0.conv2"]) == ("sparse", "sparse")
    assert (kernels["layer3.0.conv1"], kernels["fc"]) == ("dense", "dense")
    assert "sparse" in str(report).splitlines()[2]


def test_a_layer_that_lost_is_asked_again_for_another_batch_or_mask():
    model = nn.Sequential(nn.Conv2d(64, 64, 3))
    sparsifier = st.sparsify(model, None, st.methods.static(0.1), backend="sparse")

    def kernel_for(batch):
        for _ in range(2):
            model(torch.randn(batch, 64, 8, 8))
        return sparsifier.report().layers[0].kernel

    assert kernel_for(128) == "dense"
    sparsifier.set_masks({"0.weight": torch.rand(64, 64, 3, 3) < 0.05})
    assert [kernel_for(batch) for batch in (128, 1, 128)] == ["sparse", "dense", "sparse"]


def test_frozen_entries_hold(always_sparse):
    model, optimizer, _ = trained(Tutorial, st.methods.static(0.5), "sparse")
    frozen, before = coin_flips(model.fc.weight), model.fc.weight.detach().clone()
    st.freeze(model, optimizer, frozen={"fc.weight": frozen})
    model(torch.randn(8, 3, 16, 16)).sum().backward()
    optimizer.step()
    assert same_bits(model.fc.weight[frozen], before[frozen])
    assert not torch.equal(model.fc.weight, before)


@pytest.mark.parametrize("name", ["tutorial", "lenet"])
def test_pruning_between_the_passes_works_and_a_step_there_is_an_error(name, always_sparse):
    model, optimizer, sparsifier = trained(MODELS[name], st.methods.static(0.5), "sparse")
    pruned, moved = (model(torch.randn(8, 3, 16, 16)).sum() for _ in range(2))
    sparsifier.set_masks({key: coin_flips(mask) for key, mask in sparsifier.masks.items()})
    pruned.backward()
    optimizer.step()
    for key, mask in sparsifier.masks.items():
        assert not stored(model.get_submodule(key.removesuffix(".weight")))[~mask].any()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        moved.backward()


def test_indices_are_rebuilt_only_when_a_mask_changes(always_sparse, monkeypatch):
    built, build = [], index.sparse_rows
    monkeypatch.setattr(index, "sparse_rows", lambda *a, **k: built.append(1) or build(*a, **k))
    model = trained(MODELS["lenet"], st.methods.set(0.7, interval=5, end=9), "sparse", steps=9)[0]
    assert len(built) == 5 * 2  # Two masks. The first layer needs no index for an input gradient.
    other = trained(MODELS["lenet"], st.methods.magnitude(0.5), "masked")[0]
    model.load_state_dict(other.state_dict())
    inputs = torch.randn(5, 3, 16, 16)
    torch.testing.assert_close(model(inputs), other(inputs))


def test_other_dtypes_and_transforms_run_dense(always_sparse):
    model = trained(Tutorial, st.methods.static(0.7), "sparse")[0].eval()
    plain, inputs = st.bake(model), torch.randn(4, 3, 16, 16)
    with torch.autocast("cpu"):
        assert torch.equal(model(inputs), plain(inputs))
    torch.testing.assert_close(torch.func.vmap(model)(inputs[None]), plain(inputs)[None])
    assert torch.equal(model.double()(inputs.double()), plain.double()(inputs.double()))


def test_outputs_copies_and_errors_leave_nothing_odd(always_sparse):
    model, inputs = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), torch.randn(4, 3, 6, 6)
    sparsifier = st.sparsify(model, None, st.methods.static(0.5), backend="sparse")
    expected, twin, baked = model(inputs), copy.deepcopy(model), st.bake(model)
    assert expected.is_contiguous()
    with pytest.raises(RuntimeError, match="channels"):
        model(torch.randn(4, 5, 6, 6))
    assert function_modes() == []
    sparsifier.set_masks({"0.weight": torch.zeros(4, 3, 3, 3, dtype=torch.bool)})
    sparsifier.remove()
    for other in (twin, baked, st.bake(twin)):
        torch.testing.assert_close(other(inputs), expected)
    for other in (model, baked):
        assert "forward" not in vars(other)
        torch.save(other, io.BytesIO())


@pytest.mark.parametrize(
    "experiment", [("+exp=train", "method=rigl"), ("+exp=lottery", "lottery.rounds=1")]
)
def test_a_run_resumes_exactly_and_on_either_backend(experiment, always_sparse, monkeypatch):
    overrides = (*experiment, *TOY_CONVNET, "train.steps=12", "optim.lr=0.01")
    sparse, masked = ((*overrides, f"train.backend={name}") for name in ("sparse", "masked"))
    whole = run(*sparse, out="whole")
    for second in (sparse, masked):
        interrupt(monkeypatch, sparse, 5)
        if second is sparse:
            assert_same_run(run(*second), whole)
        last = list(stages(run(*second)))[-1]
        assert stages("out")[last]["test_loss"] == pytest.approx(
            stages(whole)[last]["test_loss"], rel=0.01
        )
        assert tensors("out", last, "masks").keys() == tensors(whole, last, "masks").keys()
        run(*second).rename(f"done_{second[-1]}")
