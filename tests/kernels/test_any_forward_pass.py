"""Whatever a forward pass does, it cannot tell the sparse backend from the masked one."""

import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies

import sparsetrain as st
from tests.support.operations import CHANNELS, HEIGHT, LAYERS, OPERATIONS, WIDTH, Layers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("always_sparse")]


@dataclass
class Box:
    features: torch.Tensor


#: How a model returns its last activation, and how the caller gets at it.
OUTPUTS = {
    "tensor": (lambda x: x, lambda output: output),
    "view": (lambda x: x.flatten(2), lambda output: output),
    "nested": (lambda x: {"maps": [(x, None)]}, lambda output: output["maps"][0][0]),
    "dataclass": (Box, lambda output: output.features),
    "object": (lambda x: SimpleNamespace(x=x), lambda output: output.x),
    "closure": (lambda x: lambda: x, lambda output: output()),
}


class Program(Layers):
    """Each step is an operation, and how far back its two operands lie."""

    def forward(self, inputs, steps, wrap):
        made = [self.stem(inputs)]
        for name, *operands in steps:
            made.append(OPERATIONS[name](self, *(made[-1 - back % len(made)] for back in operands)))
        return wrap(made[-1]), made[len(made) // 2]


def observed(backend, seed, steps, batch, channels_last, output, mode):
    """All that the pass shows of itself, or the error with which PyTorch refuses it."""
    torch.manual_seed(seed)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = Program().to(memory_format=layout).train(mode != "eval")
    st.sparsify(model, None, st.methods.static(0.5, "uniform"), backend=backend, seed=0)
    inputs = torch.randn(batch, CHANNELS, HEIGHT, WIDTH).contiguous(memory_format=layout)
    wrap, unwrap = OUTPUTS[output]
    try:
        with torch.set_grad_enabled(mode != "no_grad"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A checkpoint may find no input that needs gradients.
            wrapped, middle = model(inputs.requires_grad_(), steps, wrap)
        last = unwrap(wrapped)
        seen = {
            "strides": [last.stride(), middle.stride()],
            "aliased": last.untyped_storage().data_ptr() == middle.untyped_storage().data_ptr(),
            "outputs": [last.detach().clone(), middle.detach().clone()],
            "next draw": torch.rand(1),
            "statistics": [model.norm.running_mean, model.norm.running_var],
        }
        loss = sum((output * torch.randn(output.shape)).sum() for output in (last, middle))
        if loss.requires_grad:
            loss.backward()
    except RuntimeError as error:
        return error
    gradients = [leaf.grad for leaf in (inputs, *model.parameters())]
    return {**seen, "gradients": gradients, "noted": model.noted}


def assert_same_view(seed, *program):
    masked, sparse = (observed(backend, seed, *program) for backend in ("masked", "sparse"))
    if isinstance(masked, RuntimeError):
        # The sparse backend may hold a copy of what the masked one finds overwritten.
        assert isinstance(sparse, RuntimeError) or "modified by an inplace" in str(masked)
        return
    if isinstance(sparse, RuntimeError):
        raise sparse
    for key, expected in masked.items():
        tensors = (
            [value for value in expected if torch.is_tensor(value)] if key != "aliased" else []
        )
        largest = max([1, *(tensor.abs().max().item() for tensor in tensors)])
        torch.testing.assert_close(
            sparse[key], expected, rtol=0, atol=2e-4 * largest, msg=lambda m, k=key: f"{k}: {m}"
        )


def assert_backends_agree(*program):
    try:
        assert_same_view(0, *program)
    except AssertionError:
        # Once in millions, rounding moves a value across a ReLU's corner. A fault shows each time.
        assert_same_view(1, *program)


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_between_two_sparse_layers(name):
    steps = [("point", 0, 0), (name, 0, 1), ("conv", 0, 0)]
    for batch in (3, 17):
        assert isinstance(observed("masked", 0, steps, batch, False, "tensor", "train"), dict)
        for channels_last in (False, True):
            assert_backends_agree(steps, batch, channels_last, "tensor", "train")


NAMES = strategies.one_of(
    strategies.sampled_from(list(OPERATIONS)), strategies.sampled_from(list(LAYERS))
)
OPERANDS = strategies.sampled_from([0, 0, 0, 1, 2, 3])


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    steps=strategies.lists(strategies.tuples(NAMES, OPERANDS, OPERANDS), min_size=3, max_size=9),
    batch=strategies.sampled_from([17, 64, 1, 3]),
    channels_last=strategies.booleans(),
    output=strategies.sampled_from(list(OUTPUTS)),
    mode=strategies.sampled_from(["train", "train", "eval", "no_grad"]),
)
def test_any_sequence_of_operations(steps, batch, channels_last, output, mode):
    assert_backends_agree(steps, batch, channels_last, output, mode)
