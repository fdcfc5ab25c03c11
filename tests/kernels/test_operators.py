"""The kernels against dense PyTorch in float64."""

import gc
import weakref
from itertools import pairwise

import pytest
import torch
from hypothesis import assume, given, settings, strategies
from torch.nn import functional

from sparsetrain.kernels import memory, operators, plans, rows
from sparsetrain.kernels.geometry import Geometry
from sparsetrain.kernels.index import SparseWeight
from sparsetrain.kernels.layout import is_batch_last, to_kernel_layout, to_stock_layout
from sparsetrain.kernels.layout_mode import LayoutMode
from tests.support.comparisons import same_bits

pytestmark = pytest.mark.slow

BATCHES = strategies.sampled_from([1, 2, 7, 16, 23, 64, 87, 130])
LARGE_BATCHES = BATCHES.filter(lambda batch: batch >= 16)
DENSITIES = strategies.sampled_from([0.0, 0.05, 0.4, 1.0])
LAYOUTS = strategies.sampled_from(["contiguous", "channels_last", "batch_last", "sliced"])
THREADS = strategies.sampled_from([1, 2, 3])


def pairs(low, high):
    return strategies.tuples(strategies.integers(low, high), strategies.integers(low, high))


@pytest.fixture(autouse=True)
def one_thread_afterwards():
    yield
    torch.set_num_threads(1)


def laid_out(tensor, layout):
    if layout == "sliced":
        return torch.stack([tensor, tensor], -1)[..., 0]
    if layout == "batch_last":
        return tensor.permute(2, 3, 1, 0).contiguous().permute(3, 2, 0, 1)
    return (
        tensor.contiguous(memory_format=torch.channels_last)
        if layout == "channels_last"
        else tensor
    )


def results(function, tensors, dtype=torch.float32, layout="contiguous"):
    """The output, and the gradient of each tensor under a fixed random weighting of it."""
    leaves = [
        t if t is None else t.detach().to(dtype).requires_grad_(t.requires_grad) for t in tensors
    ]
    output = function(*leaves)
    weighting = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
    wanted = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    incoming = laid_out(weighting, layout) if output.dim() == 4 else weighting
    return [output.detach(), *torch.autograd.grad(output, wanted, incoming)]


def assert_close(ours, theirs):
    for found, expected in zip(ours, theirs, strict=True):
        tolerance = 2e-5 * max(1, expected.abs().max().item())
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=tolerance)


def random_weight(shape, density, has_bias):
    mask = torch.rand(shape) < density
    if density < 1:
        mask[0] = False  # An empty row.
    bias = torch.randn(shape[0], requires_grad=True) if has_bias else None
    return torch.randn(shape, requires_grad=True), bias, mask


@settings(max_examples=250)
@given(
    batch=BATCHES,
    size=strategies.one_of(pairs(1, 7), strategies.just((2, 70))),
    channels=strategies.one_of(
        pairs(1, 6), strategies.sampled_from([(100, 3), (2, 100), (290, 2), (2, 290)])
    ),
    groups=strategies.integers(1, 3),
    geometry=strategies.builds(Geometry, pairs(1, 3), pairs(1, 3), pairs(0, 3), pairs(1, 2)),
    density=DENSITIES,
    flags=strategies.tuples(strategies.booleans(), strategies.booleans(), strategies.booleans()),
    layouts=strategies.tuples(LAYOUTS, LAYOUTS),
    threads=THREADS,
)
def test_convolution(batch, size, channels, groups, geometry, density, flags, layouts, threads):
    assume(min(geometry.output_size(size)) > 0)
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    has_bias, for_input, channels_last = flags
    weight, bias, mask = random_weight(
        (channels[1] * groups, channels[0], *geometry.kernel), density, has_bias
    )
    weight = laid_out(weight, "channels_last") if channels_last else weight
    inputs = laid_out(torch.randn(batch, channels[0] * groups, *size), layouts[0]).requires_grad_(
        for_input
    )
    index = SparseWeight(mask, weight, geometry, groups)

    def sparse():
        tensors = (inputs, weight, bias)
        return results(lambda *t: operators.product(*t, index), tensors, layout=layouts[1])

    def dense(inputs, weight, bias):
        return functional.conv2d(
            inputs.contiguous(), (weight * mask).contiguous(), bias, *geometry[1:], groups
        )

    expected = results(dense, (inputs, weight, bias), torch.float64)
    assert_close(sparse(), expected)
    with torch.no_grad():
        assert_close([operators.product(inputs, weight, bias, index)], expected[:1])
    assert all(map(same_bits, sparse(), sparse()))


@settings(max_examples=150)
@given(
    leading=strategies.sampled_from([(), (1,), (3,), (7,), (87,), (256,), (3, 128), (2, 3, 5)]),
    features=strategies.one_of(
        pairs(1, 40), strategies.sampled_from([(900, 24), (24, 900), (300, 300)])
    ),
    density=DENSITIES,
    flags=strategies.tuples(*[strategies.booleans()] * 5),
    threads=THREADS,
)
def test_linear(leading, features, density, flags, threads):
    has_bias, for_input, for_weight, sliced, transposed = flags
    assume(has_bias or for_input or for_weight)
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    weight, bias, mask = random_weight(features, density, has_bias)
    if transposed:
        weight, mask = weight.detach().t().contiguous(), mask.t().contiguous()
    inputs = laid_out(torch.randn(*leading, features[1]), "sliced" if sliced else "contiguous")
    tensors = inputs.requires_grad_(for_input), weight.requires_grad_(for_weight), bias
    index = SparseWeight(mask, weight, Geometry(), is_transposed=transposed)

    def dense(inputs, weight, bias):
        return functional.linear(inputs, (weight * mask).t() if transposed else weight * mask, bias)

    ours = results(lambda *t: operators.product(*t, index), tensors)
    expected = results(dense, tensors, torch.float64)
    assert_close(ours, expected)
    assert ours[0].is_contiguous()
    with torch.no_grad():
        assert_close([operators.product(*tensors, index)], expected[:1])


@given(
    LARGE_BATCHES, strategies.integers(1, 20), pairs(1, 9), LAYOUTS, strategies.booleans(), THREADS
)
def test_layout_changes_keep_every_value(batch, channels, size, layout, channels_last, threads):
    torch.set_num_threads(threads)
    tensor = torch.randn(batch, channels, *size)
    there = to_kernel_layout(laid_out(tensor, layout))
    back = to_stock_layout(there, channels_last)
    assert is_batch_last(there)
    assert back.is_contiguous(
        memory_format=torch.channels_last if channels_last else torch.contiguous_format
    )
    assert torch.equal(there, tensor)
    assert torch.equal(back, tensor)


def in_flow(function):
    def flowing(inputs, *rest):
        with LayoutMode() as mode:
            return function(mode.tracker.adopt(inputs.clone(), channels_last=False), *rest)

    return flowing


@given(
    LARGE_BATCHES,
    pairs(1, 5),
    strategies.booleans(),
    strategies.booleans(),
    strategies.sampled_from([None, False, True]),
    THREADS,
)
def test_batch_norm(batch, size, training, affine, relu_in_place, threads):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    inputs = (10 + torch.randn(batch, 3, *size)).requires_grad_()
    tensors = (inputs, *(torch.randn(3, requires_grad=True) if affine else None for _ in "wb"))
    statistics = []

    def normalise(inputs, weight, bias):
        running = [torch.full((3,), value, dtype=inputs.dtype) for value in (10, 2)]
        statistics.append(running)
        outputs = functional.batch_norm(inputs, *running, weight, bias, training, 0.3)
        return outputs if relu_in_place is None else functional.relu(outputs, inplace=relu_in_place)

    ours = results(in_flow(normalise), tensors)
    assert_close(ours, results(normalise, tensors, torch.float64))
    assert_close(*statistics)
    assert ours[0].is_contiguous()


@given(
    LARGE_BATCHES,
    pairs(3, 7),
    pairs(2, 3),
    pairs(1, 3),
    pairs(0, 1),
    strategies.booleans(),
    THREADS,
)
def test_max_pool_breaks_ties_as_pytorch_does(
    batch, size, kernel, stride, padding, ceil_mode, threads
):
    torch.set_num_threads(threads)
    inputs = (torch.randint(3, (batch, 2, *size)) - 3.0).requires_grad_()

    def pool(inputs):
        return functional.max_pool2d(inputs, kernel, stride, padding, ceil_mode=ceil_mode)

    assert_close(results(in_flow(pool), [inputs]), results(pool, [inputs], torch.float64))


def test_nan_passes_through_pooling_and_batch_norm():
    inputs = torch.ones(16, 2, 2, 2)
    inputs[1, 1, 0, 1] = torch.nan
    assert in_flow(lambda x: functional.max_pool2d(x, 2))(inputs).isnan().nonzero().tolist() == [
        [1, 1, 0, 0]
    ]
    normalised = in_flow(lambda x: functional.batch_norm(x, None, None, training=True).relu_())(
        inputs
    )
    assert normalised.isnan().all((0, 2, 3)).tolist() == [False, True]


def test_an_in_place_relu_joins_the_batch_norm_before_it():
    normalise = in_flow(lambda x: functional.batch_norm(x, None, None, training=True).relu_())
    assert normalise(torch.randn(16, 2, 2, 2, requires_grad=True)).grad_fn.is_rectified


@pytest.mark.parametrize("use", ["alone", "twice", "added", "hooked", "kept", "changed"])
def test_a_relu_whose_gradient_batch_norm_applies_is_right_for_every_reader(use):
    torch.manual_seed(0)
    inputs = torch.randn(16, 3, 2, 2, requires_grad=True)

    def block(inputs):
        normalised = functional.batch_norm(inputs, None, None, training=True)
        outputs = normalised.relu()
        if use == "hooked":
            normalised.register_hook(seen.append)
        elif use == "kept":
            held.append(normalised)
        elif use == "changed":
            outputs = outputs + normalised.mul_(3)
        elif use != "alone":
            outputs = outputs + (normalised.relu() if use == "twice" else normalised)
        return outputs

    found = []
    for function in (in_flow(block), block):
        seen, held = [], []
        loss = function(inputs).pow(3).sum()
        for _ in range(2):
            seen += torch.autograd.grad(loss, [inputs, *held], retain_graph=True)
        found.append(seen)
    assert_close(found[0], [tensor.double() for tensor in found[1]])


@pytest.mark.parametrize("cache", [1 << 16, 1 << 19, 1 << 24])
@pytest.mark.parametrize(("batch", "stride"), [(64, 1), (128, 2), (512, 1), (48, 1), (3, 2)])
def test_any_size_of_cache_gives_the_same_convolution(cache, batch, stride, monkeypatch):
    monkeypatch.setattr(plans, "L2_BYTES", cache)
    monkeypatch.setattr(rows, "COLUMNS_IN_CACHE", cache >> 12)
    torch.manual_seed(0)
    torch.set_num_threads(2)
    weight, bias, mask = random_weight((140, 20, 3, 3), 0.3, True)
    tensors = torch.randn(batch, 20, 3, 7, requires_grad=True), weight, bias
    index = SparseWeight(mask, weight, Geometry((3, 3), (stride, stride), (1, 1)))
    expected = results(
        lambda x, w, b: functional.conv2d(x, w * mask, b, stride, 1), tensors, torch.float64
    )
    assert_close(results(lambda *t: operators.product(*t, index), tensors), expected)


@given(strategies.sampled_from([0.0, 0.001, 0.3, 1.0]), strategies.sampled_from([0.0, 0.01, 1.0]))
def test_gathering_zeroes_every_pruned_entry_and_no_other(density, strays):
    torch.manual_seed(0)
    mask, values = torch.rand(64, 40) < density, torch.randn(64, 40).relu()
    values[3, 5] = torch.nan
    weight = torch.where(mask | (torch.rand(mask.shape) < strays), values, 0)
    kept = SparseWeight(mask, weight, Geometry()).kept_values(weight, may_write=True)
    assert kept.tobytes() == values[mask].numpy().tobytes()
    assert same_bits(weight, torch.where(mask, values, 0))


@pytest.fixture
def own_arenas(monkeypatch):
    monkeypatch.setattr(memory, "_arenas", weakref.WeakKeyDictionary())
    monkeypatch.setattr(memory, "_kept", set())
    gc.collect()  # Or an earlier test's kernels could release the arenas midway.


def test_outputs_that_outlive_their_models_share_an_arena_and_free_it(own_arenas):
    outputs = []
    for _ in range(3):
        outputs.append(memory.allocate([1 << 18], [1]))
        memory.release_spare_memory()
    assert len(memory._arenas) == 1  # noqa: SLF001
    outputs.clear()
    assert not memory._arenas  # noqa: SLF001


@pytest.mark.usefixtures("own_arenas")
@given(strategies.lists(strategies.integers(-8, 9), max_size=40))
def test_recycled_tensors_never_overlap_and_all_memory_comes_back(actions):
    first, alive = memory.allocate([60 << 20], [1]).data_ptr(), []
    for action in actions:
        if action > 0:
            alive.append(memory.allocate([(action << 18) + action], [1])[1:])
        elif alive:
            del alive[action % len(alive)]
        bounds = sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t in alive)
        assert all(a[1] <= b[0] for a, b in pairwise(bounds))
    alive.clear()
    assert memory.allocate([60 << 20], [1]).data_ptr() == first
