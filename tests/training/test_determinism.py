"""PyTorch's switches for a run: deterministic kernels and TF32. The CPU plays the accelerator."""

import contextvars
import warnings
from contextlib import ExitStack
from itertools import product

import pytest
import torch
from torch.nn import functional

from sparsetrain.base import determinism
from sparsetrain.base.precision import allowing_tf32
from sparsetrain.errors import SparsetrainWarning
from sparsetrain.training import hardware
from sparsetrain.training.settings import TrainSettings

CUDA = torch.device("cuda")
HAS_NEWER_SWITCHES = hasattr(torch.backends, "fp32_precision")


def switches():
    return (
        torch.get_deterministic_debug_mode(),
        torch.utils.deterministic.fill_uninitialized_memory,
        torch.backends.cudnn.benchmark,
        torch.backends.cuda.cudnn_sdp_enabled(),
    )


def unrepeatable_operation():
    """PyTorch has no deterministic kernel for this on any device."""
    torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))


@pytest.fixture
def on_cuda(monkeypatch):
    monkeypatch.setattr(hardware, "_check_gpu", lambda *_: None)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    return lambda **keys: hardware.configured(CUDA, TrainSettings(**keys), None)


@pytest.mark.parametrize(
    ("choice", "expected", "is_repeatable"),
    [
        ("auto", (1, False, False, False), True),
        (True, (2, False, False, True), True),
        (False, (0, True, True, True), False),
    ],
)
def test_each_choice_sets_its_switches_and_takes_them_back(
    on_cuda, choice, expected, is_repeatable
):
    before = switches()
    with on_cuda(deterministic=choice):
        assert switches() == expected
        assert determinism.is_repeatable(CUDA) == is_repeatable
    assert switches() == before
    assert not determinism.is_repeatable(CUDA)


def test_nothing_is_switched_on_the_cpu():
    before, show = switches(), warnings.showwarning
    with hardware.configured(torch.device("cpu"), TrainSettings(deterministic="auto"), None):
        assert (switches(), warnings.showwarning) == (before, show)
        assert determinism.is_repeatable(torch.device("cpu"))


def test_an_operation_without_a_kernel_is_named_once_to_its_own_run(on_cuda):
    with warnings.catch_warnings(record=True) as heard, on_cuda(deterministic="auto"):
        warnings.simplefilter("always", SparsetrainWarning)
        warnings.filterwarnings("ignore", "put_ does not")  # As a module of the user may.
        runs = [(contextvars.copy_context(), ExitStack(), []) for _ in range(2)]
        for context, stack, recorded in runs:
            context.run(stack.enter_context, determinism.watching(recorded.append))
        for _ in range(3):
            runs[0][0].run(unrepeatable_operation)
        verdicts = [context.run(determinism.is_repeatable, CUDA) for context, _, _ in runs]
        for context, stack, _ in runs:
            context.run(stack.close)
    assert verdicts == [False, True]
    assert [recorded for _, _, recorded in runs] == [["put_"], []]
    (warning,) = heard
    assert str(warning.message).startswith("put_ has no deterministic form")


def test_the_strict_choice_stops_at_such_an_operation(on_cuda):
    with on_cuda(deterministic=True), pytest.raises(RuntimeError, match="put_ does not have"):
        unrepeatable_operation()


def test_the_gradient_of_attention_is_told_to_be_deterministic(on_cuda, monkeypatch):
    """The CPU's fused attention stands in for CUDA's, and a kernel of ours notes the mode."""
    name, modes = "_scaled_dot_product_flash_attention_for_cpu_backward", []
    for real in determinism._ATTENTION_GRADIENTS:  # noqa: SLF001
        assert hasattr(torch.ops.aten, real)
    monkeypatch.setattr(determinism, "_ATTENTION_GRADIENTS", [name])
    strictly = determinism._strictly  # noqa: SLF001

    def noting_mode(kernel, *args, **kwargs):
        def noted():
            modes.append(torch.get_deterministic_debug_mode())
            return kernel(*args, **kwargs)

        return strictly(noted)

    monkeypatch.setattr(determinism, "_strictly", noting_mode)
    tokens = torch.randn(2, 2, 8, 16, requires_grad=True)

    def gradient():
        attended = functional.scaled_dot_product_attention(tokens, tokens, tokens, scale=0.3)
        return torch.autograd.grad(attended.square().sum(), tokens)[0]

    with on_cuda(deterministic="auto"):
        found = gradient()
        modes.append(torch.get_deterministic_debug_mode())
    assert torch.equal(found, gradient())
    assert modes == [2, 1]


@pytest.mark.parametrize(
    ("shape", "pooled"),
    [((2, 3, 7, 7), 7), ((2, 3, 1, 1), 7), ((2, 3, 13, 9), (6, 4)), ((3, 5, 8), (None, 3))],
)
def test_adaptive_pooling_gets_pytorchs_gradient_from_products(on_cuda, shape, pooled):
    layouts = [torch.contiguous_format, torch.channels_last][: len(shape) - 2]
    for layout in layouts:
        images = torch.randn(shape).contiguous(memory_format=layout)
        output = functional.adaptive_avg_pool2d(images.requires_grad_(), pooled)
        arriving = torch.randn_like(output)
        (expected,) = torch.autograd.grad(output, images, arriving, retain_graph=True)
        with on_cuda(deterministic=True), torch.profiler.profile() as profile:
            (found,) = torch.autograd.grad(output, images, arriving)
        assert "aten::matmul" in {event.name for event in profile.events()}
        torch.testing.assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_model_gets_that_gradient_too(on_cuda, dynamic):
    torch.compiler.reset()
    pool, images = torch.nn.AdaptiveAvgPool2d(3), torch.randn(2, 3, 7, 5, requires_grad=True)
    expected = torch.autograd.grad(pool(images).square().sum(), images)
    with on_cuda(deterministic="auto"):
        output = torch.compile(pool, backend="aot_eager", fullgraph=True, dynamic=dynamic)(images)
        with torch.profiler.profile() as profile:
            found = torch.autograd.grad(output.square().sum(), images)
    assert "aten::matmul" in {event.name for event in profile.events()}
    torch.testing.assert_close(found, expected)


def tf32_switches():
    """Each switch's value, or None where PyTorch refuses to tell it."""
    backends, values = torch.backends, []
    readers = [
        torch.get_float32_matmul_precision,
        lambda: backends.cuda.matmul.allow_tf32,
        lambda: backends.cudnn.allow_tf32,
    ]
    for read in readers:
        try:
            values.append(read())
        except RuntimeError:
            values.append(None)
    if HAS_NEWER_SWITCHES:
        newer = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
        values += [operation.fp32_precision for operation in (*newer, backends.mkldnn.matmul)]
    return values


OLDER_WAYS = {
    "untouched": lambda: None,
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "no_cudnn": lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
}
NEWER_WAYS = {
    "untouched": lambda: None,
    "everywhere": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "matmul": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "conv": lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
}


@pytest.fixture
def fresh_tf32_switches():
    with allowing_tf32(False):
        torch.backends.cudnn.allow_tf32 = True
        if HAS_NEWER_SWITCHES:
            torch.backends.cuda.matmul.fp32_precision = "none"
            torch.backends.mkldnn.matmul.fp32_precision = "none"
        yield
        if HAS_NEWER_SWITCHES:
            torch.backends.fp32_precision = "none"


@pytest.mark.usefixtures("fresh_tf32_switches")
@pytest.mark.parametrize(
    ("older", "newer"),
    list(product(OLDER_WAYS, NEWER_WAYS if HAS_NEWER_SWITCHES else ["untouched"])),
)
def test_tf32_is_set_and_put_back_however_the_user_had_set_it(on_cuda, older, newer):
    OLDER_WAYS[older]()
    NEWER_WAYS[newer]()
    before = tf32_switches()
    on = ["high", True, True, "tf32", "tf32", "tf32", "ieee"][: len(before)]
    off = ["highest", False, False, "ieee", "ieee", "ieee", "ieee"][: len(before)]
    for _ in range(2):  # The second run of a process meets what the first has left.
        with on_cuda(tf32=True, deterministic=False):
            assert tf32_switches() == on
            with allowing_tf32(False):
                assert tf32_switches() == off
            assert tf32_switches() == on
        assert tf32_switches() == before


@pytest.mark.parametrize(
    ("has_the_mode", "expected"), [(True, []), (False, ["torch.compile's autotuning"])]
)
@pytest.mark.filterwarnings("ignore:torch.compile's autotuning")
def test_a_compiler_that_times_its_kernels_is_named(on_cuda, has_the_mode, expected, monkeypatch):
    monkeypatch.setattr(determinism, "compiles_deterministically", lambda: has_the_mode)
    recorded = []
    with on_cuda(deterministic="auto"), determinism.watching(recorded.append):
        determinism.note_compilation(torch.device("cpu"))
        assert not recorded
        determinism.note_compilation(CUDA)
    assert recorded == expected
