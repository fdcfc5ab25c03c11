"""The sparse backend among the code around a model: derivatives, hooks, writes and processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import optimizer as optimizer_module

import sparsetrain as st
from sparsetrain import kernels
from tests.support.small_models import stored

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("always_sparse")]


def sparsified(backend, optimizer=torch.optim.SGD):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, padding=1),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(128, 160),
        nn.Tanh(),
        nn.Linear(160, 4),
    )
    optimizer = optimizer(model.parameters(), lr=0.05)
    st.sparsify(model, optimizer, st.methods.static(0.6, "uniform"), backend=backend, seed=0)
    return model, optimizer


def images(batch=16):
    return torch.randn(batch, 3, 8, 8)


def loss_of(model, inputs):
    return functional.cross_entropy(model(inputs), torch.arange(len(inputs)) % 4)


def train(model, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model, images()).backward()
        optimizer.step()


def assert_backends_agree(use):
    masked, sparse = (use(*sparsified(backend)) for backend in ("masked", "sparse"))
    torch.testing.assert_close(sparse, masked, rtol=1e-3, atol=1e-4)


def hessian_vector_product(model, inputs):
    parameters = list(model.parameters())
    first = torch.autograd.grad(loss_of(model, inputs), parameters, create_graph=True)
    return torch.autograd.grad(sum(gradient.sum() for gradient in first), parameters)


def gradient_penalty(model, inputs):
    (slope,) = torch.autograd.grad(model(inputs.requires_grad_()).sum(), inputs, create_graph=True)
    slope.square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def batched_jacobian(model, inputs):
    return torch.autograd.functional.jacobian(lambda x: model(x)[0], inputs, vectorize=True)


def forward_derivative(model, inputs):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(inputs, torch.ones_like(inputs))
        return torch.autograd.forward_ad.unpack_dual(model(dual)).tangent


def two_backward_passes(model, inputs):
    loss = loss_of(model, inputs)
    loss.backward(retain_graph=True)
    loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def added_penalty(model, inputs):
    (loss_of(model, inputs) + (stored(model[7]) - 1).square().sum()).backward()
    return stored(model[7]).grad


def class_activation_map(model, inputs):
    seen = []
    model[4].register_forward_hook(lambda _, __, output: seen.append(output))
    model[4].register_full_backward_hook(lambda _, __, gradients: seen.append(gradients[0]))
    loss_of(model, inputs).backward()
    return [tensor.view(-1) for tensor in seen]


@pytest.mark.parametrize("batch", [2, 16])
@pytest.mark.parametrize(
    "derivative",
    [
        hessian_vector_product,
        gradient_penalty,
        batched_jacobian,
        forward_derivative,
        two_backward_passes,
        added_penalty,
        class_activation_map,
    ],
)
def test_derivatives(derivative, batch):
    assert_backends_agree(lambda model, _: derivative(model, images(batch)))


@pytest.mark.parametrize("kind", ["own", "global"])
@pytest.mark.parametrize("when", ["pre", "post"])
def test_a_step_hook_finds_the_weights_and_gradients_that_it_expects(kind, when):
    def seen_by_hook(model, optimizer):
        seen = []

        def clip(*_):
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            seen.append((norm, stored(model[7]).clone()))

        if kind == "own":
            handle = getattr(optimizer, f"register_step_{when}_hook")(clip)
        else:
            handle = getattr(optimizer_module, f"register_optimizer_step_{when}_hook")(clip)
        with handle:
            train(model, optimizer)
        return seen, model.state_dict()

    assert_backends_agree(seen_by_hook)


def test_a_subclass_of_an_optimizer_does_its_own_step():
    class Signed(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad.mul_(30).tanh_()
            super().step()

    def trained(backend):
        model, optimizer = sparsified(backend, Signed)
        train(model, optimizer)
        return model.state_dict()

    torch.testing.assert_close(trained("sparse"), trained("masked"), rtol=1e-3, atol=1e-3)


WRITES = {
    "in place": lambda weight: weight.detach().add_(0.1),
    "through data": lambda weight: weight.data.add_(0.1),
    "new data": lambda weight: setattr(weight, "data", weight.data + 0.1),
    "through numpy": lambda weight: weight.detach().numpy().__iadd__(0.1),
    "foreach": lambda weight: torch._foreach_add_([weight.data], 0.1),
}


@pytest.mark.parametrize("backend", ["masked", "sparse"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_model_at_rest_notices_every_write(write, backend):
    model, inputs = sparsified(backend)[0].eval(), images()
    with torch.no_grad():
        for _ in range(3):
            before = model(inputs)
            write(stored(model[4]))
            write(stored(model[7]))
            after = model(inputs)
            assert not torch.allclose(before, after)
            torch.testing.assert_close(after, st.bake(model)(inputs), rtol=1e-4, atol=1e-4)


class Features(torch.utils.data.Dataset):
    def __init__(self, model, inputs):
        self.model, self.inputs = model, inputs

    def __len__(self):
        return 1

    def __getitem__(self, _):
        with torch.no_grad():
            return self.model(self.inputs)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_loader_worker_can_run_the_model():
    features = Features(sparsified("sparse")[0].eval(), images())
    expected = features[0]
    loader = torch.utils.data.DataLoader(
        features, None, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    torch.testing.assert_close(next(iter(loader)), expected)


def output_of(script, **environment):
    command, environment = [sys.executable, "-c", script], os.environ | environment
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def test_the_kernels_compile_where_no_cache_can_be_written():
    script = """
import numba.core.caching, numpy, torch
def refuse(_): raise PermissionError
numba.core.caching._CacheLocator.ensure_cache_path = refuse
from sparsetrain.kernels import kept_values
weight = torch.ones(3)
kept_values.gathered(weight, numpy.array([0, 2], "uint32"), zeroes_pruned=True)
print(weight.tolist())
"""
    output = output_of(script)
    assert "[1.0, 0.0, 1.0]" in output
    assert "NUMBA_CACHE_DIR" in output


def test_an_edit_to_a_function_that_a_cached_kernel_calls_is_noticed(tmp_path):
    folder = tmp_path / "sparsetrain" / "kernels"
    shutil.copytree(Path(kernels.__file__).parent, folder, ignore=lambda *_: ["__pycache__"])
    head = "from sparsetrain.kernels.compiler import helper, threaded\n"
    caller = "from sparsetrain.kernels.inner import inner\n@threaded\ndef outer(): return inner()"
    (folder / "outer.py").write_text(head + caller)
    for value in ("41", "42"):
        (folder / "inner.py").write_text(f"{head}@helper\ndef inner(): return {value}")
        script = "from sparsetrain.kernels.outer import outer; print(outer())"
        (folder.parent / "__init__.py").touch()
        assert output_of(script, PYTHONDONTWRITEBYTECODE="1").startswith(value)
    assert any(folder.glob("__pycache__/outer*.nbi")) or "NUMBA_CACHE_DIR" in os.environ
