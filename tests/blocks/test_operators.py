"""The block kernels against dense products in float64, under the interpreter or on a GPU."""

import itertools
import random

import pytest
import torch

from sparsetrain.kernels.blocks import costs, operators, support, tuning
from sparsetrain.kernels.blocks.index import BlockIndex
from tests.support.block_layers import assert_near, expanded

WITH_EMPTY_LINES = [[1, 0, 1], [0, 0, 0], [0, 0, 1]]


def assert_as_dense(
    index, shape, dtype=torch.float16, stored=torch.float32, is_transposed=False, has_bias=True
):
    """Return the weight's gradient. Pruned entries hold NaN, which nothing may read."""
    mask = index.mask
    outputs, width = mask.T.shape if is_transposed else mask.shape
    inputs = torch.randn(*shape, width).to(mask.device, dtype).requires_grad_()
    weight = torch.randn(mask.shape).to(mask.device, stored).masked_fill(~mask, torch.nan)
    bias = torch.randn(outputs).to(mask.device, stored).requires_grad_()
    leaves = [inputs, weight.requires_grad_(), bias][: 2 + has_bias]
    found = operators.linear(inputs, weight, bias if has_bias else None, index, is_transposed)
    gradient = torch.randn_like(found)
    gradients = torch.autograd.grad(found, leaves, gradient)

    exact = [leaf.detach().nan_to_num().double().requires_grad_() for leaf in leaves]
    expected = exact[0] @ (exact[1] if is_transposed else exact[1].T) + sum(exact[2:])
    wanted = list(torch.autograd.grad(expected, exact, gradient.double()))
    if not index.gives_dense_gradient:
        wanted[1] *= mask
        assert not gradients[1][~mask].any()
    assert [t.dtype for t in (found, *gradients)] == [dtype, *(leaf.dtype for leaf in leaves)]
    for ours, theirs in zip((found, *gradients), (expected, *wanted), strict=True):
        assert_near(ours, theirs, dtype)
    return gradients[1]


@pytest.mark.parametrize("uses_tma", [False, True])
@pytest.mark.parametrize("side", tuning.SIDES)
def test_each_block_size_with_empty_rows_and_columns(device, side, uses_tma, monkeypatch):
    from sparsetrain.kernels.blocks import launch

    if uses_tma and device.type == "cuda" and not launch.has_tma(device):
        pytest.skip("needs compute capability 9.0")
    monkeypatch.setattr(launch, "has_tma", lambda _: uses_tma)
    index = BlockIndex(expanded(WITH_EMPTY_LINES, side).to(device), side)
    assert_as_dense(index, (131,), torch.bfloat16 if uses_tma else torch.float16)
    ones = torch.ones(index.mask.shape, device=device)
    column = ones[0, :, None].half()  # Transposed, its one row has a stride of 1.
    assert_near(operators.linear(column.T, ones, None, index), index.mask.sum(1)[None])


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (1,), (3, 5, 2), (1025,)], ids=str)
def test_any_number_of_tokens(device, shape):
    assert_as_dense(BlockIndex(expanded([[1, 0], [1, 1]]).to(device), 16), shape)


@pytest.mark.parametrize("seed", range(12))
def test_any_mask_layout_and_dtype(device, seed):
    """The index is made for one mask and rewritten for another, which may cut through blocks."""
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    blocks = torch.rand(draw.randint(1, 3), draw.choice([1, 3, 9])) < [0, 0.3, 0.6, 1][seed % 4]
    mask = expanded(~blocks).to(device)
    index = BlockIndex(mask, 16)
    tables = [table.data_ptr() for table in (index.by_row, index.by_column, index.groups)]
    index.ask_for_dense_gradient(seed % 3 == 0)
    index.is_dense_faster = seed in (5, 6)
    mask.copy_(expanded(blocks) & (torch.rand(mask.shape) < draw.choice([0.01, 0.5, 1])))
    dtype = draw.choice(support.DTYPES)
    stored, tokens = draw.choice([dtype, torch.float32]), draw.randint(1, 300)
    assert_as_dense(index, (tokens,), dtype, stored, draw.random() < 0.5, draw.random() < 0.5)
    assert tables == [table.data_ptr() for table in (index.by_row, index.by_column, index.groups)]


@pytest.mark.parametrize("programs", [1, 5, 100])
def test_the_gradient_is_repeatable_however_the_tokens_are_shared(device, programs, monkeypatch):
    monkeypatch.setitem(tuning.GRADIENTS, 16, tuning.GradientTuning(8, 64, 4, 3, programs))
    index, gradients = BlockIndex(expanded([[0, 1], [1, 1]]).to(device), 16), []
    for _ in range(2):
        torch.manual_seed(0)
        gradients.append(assert_as_dense(index, (700,)))
    assert torch.equal(*gradients)


def test_the_tables_of_a_worked_example():
    index = BlockIndex(expanded([[1, 1, 1], [0, 0, 0], [0, 1, 0]], 64), 64)
    assert index.by_row[:8].tolist() == [0, 3, 3, 4, *(0, 1, 2, 1)]
    assert index.by_column[:8].tolist() == [0, 1, 3, 4, *(0, 0, 2, 0)]
    header, rows, columns, slots = index.groups.split([2, 6, 12, 9])
    assert (header.tolist(), rows[:3].tolist()) == ([3, 0], [0, 0, 2])
    assert columns[:6].tolist() == [0, 1, 2, -1, 1, -1]
    assert slots.tolist() == [0, 1, 2, -1, -1, -1, -1, 4, -1]
    assert index.kept_count().tolist() == [4]


def test_operands_may_be_strided_or_start_anywhere(device):
    mask = expanded([[1, 0], [1, 1]]).to(device).T
    weight = torch.randn(32, 32, device=device).T.requires_grad_()
    inputs = torch.randn(1 + 5 * 32, device=device).half()[1:].view(5, 32)
    bias = torch.randn(64, device=device)[::2]
    found = operators.linear(inputs, weight, bias, BlockIndex(mask, 16))
    assert_near(found, inputs.float() @ (weight * mask).T + bias)
    found.sum().backward()
    assert_near(weight.grad, inputs.float().sum(0) * mask)


def test_a_weight_in_half_precision_is_not_kept_twice(device):
    weight, saved = torch.randn(16, 16, device=device).half(), []
    inputs = torch.randn_like(weight).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        operators.linear(inputs, weight, None, BlockIndex(weight > 0, 16))
    assert [tensor.data_ptr() for tensor in saved] == [weight.data_ptr()]


def test_second_derivatives(device):
    mask = expanded([[1, 0], [1, 1]]).to(device)
    index, results = BlockIndex(mask, 16), []
    inputs = torch.randn(5, 32, device=device).half().requires_grad_()
    weight = (0.2 * torch.randn(32, 32, device=device)).requires_grad_()
    for found in (
        operators.linear(inputs, weight, None, index),
        inputs.float() @ (weight * mask).T,
    ):
        first = torch.autograd.grad(found.tanh().sum(), [inputs, weight], create_graph=True)
        penalty = first[0].square().sum() + (first[1] * mask).square().mean()
        results.append(torch.autograd.grad(penalty, [inputs, weight]))
    for ours, theirs in zip(*results, strict=True):
        assert_near(ours, theirs, torch.bfloat16)


def test_the_operators_keep_the_contract_of_torch_library(device):
    index = BlockIndex(expanded([[1, 0]]).to(device), 16)
    weight, inputs = torch.randn(16, 32, device=device), torch.randn(3, 32, device=device).half()
    for operator, arguments in (
        (operators.masked_cast, (weight, index.mask, index.groups, 16, torch.float16)),
        (operators.product, (inputs, weight.half(), None, index.mask, index.by_row, 16, True)),
        (
            operators.weight_gradient,
            (inputs[:, :16], inputs, index.mask, index.groups, 16, torch.float32),
        ),
    ):
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


def test_sizes_past_32_bit_offsets_are_declined():
    assert "32-bit" in support.shape_obstacle((128, 128), (2**16, 2**15))
    assert support.shape_obstacle((128, 128), (2**16 - 128, 2**15)) is None
    assert 2**31 - 2**25 < support.most_tokens((2**14, 128)) * 2**14 < 2**31


def test_the_choice_follows_the_measured_table():
    large, small, sparsities = 4096 * 4096, 3072 * 768, (0.25, 0.5, 0.75, 0.9, 0.95)
    first_win = {
        side: next((s for s in sparsities if costs.wins(side, large, s)), None)
        for side in tuning.SIDES
    }
    assert first_win == {128: 0.5, 64: 0.75, 32: 0.9, 16: None}
    assert costs.wins(128, small, 0.5)
    assert not any(
        costs.wins(s, small - 1, x) for s, x in itertools.product(tuning.SIDES, [0.9, 1])
    )
    assert costs.fewest_tokens(large) == 4096 < costs.fewest_tokens(2048 * 2048) < 16_384


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", support.DTYPES, ids=str)
@pytest.mark.parametrize("side", tuning.SIDES)
@pytest.mark.parametrize("density", [0.1, 0.6])
def test_a_large_layer_on_a_gpu_is_right_and_repeatable(side, dtype, density):
    blocks = torch.rand(5632 // side, 2048 // side) < density
    index, gradients = BlockIndex(expanded(blocks, side).cuda(), side), []
    for _ in range(2):
        torch.manual_seed(0)
        gradients.append(assert_as_dense(index, (3, 1111), dtype, is_transposed=density > 0.5))
    assert torch.equal(*gradients)
