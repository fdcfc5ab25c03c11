"""Calibrated scores of one's own, RIA, and SparseGPT's quantisation."""

import copy

import pytest
import torch
from torch import nn

import sparsetrain as st
from sparsetrain.sparsity.calibration import input_scores
from tests.support import QUICK, run
from tests.support.comparisons import assert_same_tensors
from tests.support.language_models import language_model, tokens
from tests.support.run_files import stages


def layer_of(rows):
    layer = nn.Linear(len(rows[0]), len(rows), bias=False).double()
    layer.weight.data = torch.as_tensor(rows, dtype=torch.float64)
    return layer


def test_ria_by_hand():
    layer, seen = layer_of([[1, -2, 4, 8], [1, 6, -12, 1]]), []
    batches = [torch.diag(torch.tensor([4.0, 1, 1, 1]))]

    def noted(weight, inputs):
        seen.append(input_scores.ria(weight, inputs))
        return seen[-1]

    st.sparsify(copy.deepcopy(layer), None, st.methods.wanda(0.5, score=noted), calibration=batches)
    expected = torch.tensor([[1.133, 0.383, 0.517, 1.422], [1.1, 1.05, 1.35, 0.161]]).double()
    torch.testing.assert_close(seen[0], expected, atol=5e-4, rtol=0)
    # The whole layer is ranked, so the rows keep unequal numbers.
    masks = st.sparsify(layer, None, st.methods.ria(0.375), calibration=batches).masks
    assert masks["weight"].int().tolist() == [[1, 0, 0, 1], [1, 1, 1, 0]]


def test_ria_takes_empty_rows_and_columns():
    layer = layer_of([[0, 0, 0], [0, 2, 1]])
    masks = st.sparsify(layer, None, st.methods.ria(2 / 3), calibration=[torch.ones(1, 3)]).masks
    assert torch.equal(masks["weight"], layer.weight != 0)


def test_a_score_gets_the_moments_of_the_real_tokens():
    model, seen = language_model("llama").double().eval(), {}
    real = torch.arange(12) < torch.tensor([[12], [5], [9], [7]])
    block = model.model.layers[0]
    rows = block.input_layernorm(model.model.embed_tokens(tokens()))[real].detach()

    @st.parts.uses_input_products
    def noted(weight, inputs):
        seen[inputs.name] = inputs
        return weight

    batch = {"input_ids": tokens(), "attention_mask": real}
    with torch.inference_mode():
        st.sparsify(model, None, st.methods.wanda(0.5, score=noted), calibration=[batch])
    inputs = seen["model.layers.0.self_attn.k_proj.weight"]
    assert inputs.count == 33
    torch.testing.assert_close(
        (inputs.norms, inputs.mean, inputs.variance, inputs.products),
        (rows.norm(dim=0), rows.mean(0), rows.var(0, correction=0), rows.T @ rows),
    )


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda weight, inputs: inputs.norms, r"weight's shape, \(3, 4\), and not \(4,\)"),
        (lambda weight, inputs: None, "and not NoneType"),
        (lambda weight, inputs: weight > 0, "real numbers"),
        (lambda weight, inputs: weight / 0, "for 0.weight is not finite"),
        (lambda weight, inputs: weight.abs_(), "in place"),
        (lambda weight, inputs: weight * inputs.norms.sqrt_(), "in place"),
        (lambda weight, inputs: weight @ inputs.products, "uses_input_products"),
        (lambda network: network.weights, r"takes \(weight, inputs\)"),
        ("rya", "no calibrated score 'rya'.*ria"),
    ],
)
def test_a_bad_score_is_refused_and_changes_nothing(score, message):
    model = nn.Sequential(nn.Linear(4, 3))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(st.UsageError, match=message):
        st.sparsify(model, None, st.methods.wanda(0.5, score=score), calibration=[torch.eye(4)])
    assert_same_tensors(model.state_dict(), before)


def test_quantisation_by_hand_and_training_after_it():
    layer = layer_of([[-1, 0.1, 0.4, 1.4, 2]])
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.25)
    method = st.methods.sparsegpt(0.2, bits=2)
    masks = st.sparsify(layer, optimizer, method, calibration=[torch.eye(5)]).masks
    assert layer.weight.tolist() == [[-1, 0, 0, 1, 2]]
    assert masks["weight"].int().tolist() == [[1, 0, 1, 1, 1]]
    layer.weight.sum().backward()
    with pytest.warns(st.SparsetrainWarning, match="off the grid"):
        optimizer.step()
    assert layer.weight.tolist() == [[-1.25, 0, -0.25, 0.75, 1.75]]


@pytest.mark.parametrize(("sparsity", "pattern"), [(0, None), (0.5, None), (0.5, "2:4")])
def test_quantisation_equals_the_column_loop_of_the_paper(sparsity, pattern):
    layer, rows = nn.Linear(40, 6).double(), (torch.randn(99, 40) @ torch.randn(40, 40)).double()
    weight, hessian = layer.weight.detach().clone(), rows.T @ rows
    method = st.methods.sparsegpt(
        sparsity, pattern=pattern or "unstructured", block_size=24, bits=3
    )
    mask = st.sparsify(layer, None, method, calibration=[rows]).masks["weight"]
    hessian += 0.01 * hessian.diagonal().mean() * torch.eye(40)
    upper = torch.linalg.cholesky(hessian.inverse(), upper=True)
    low, high = weight.amin(1).clamp(max=0), weight.amax(1).clamp(min=0)
    step = (high - low) / 7
    zero = (-low / step).round()
    for j in range(40):
        rounded = step * (((weight[:, j] * mask[:, j] / step).round() + zero).clamp(0, 7) - zero)
        weight[:, j:] -= torch.outer((weight[:, j] - rounded) / upper[j, j], upper[j, j:])
    torch.testing.assert_close(layer.weight.data, weight)
    assert max(len(row.unique()) for row in layer.weight.data) <= 8


@pytest.mark.parametrize("bits", [0, 17, 2.5, True])
def test_bad_bits_are_refused(bits):
    with pytest.raises(st.UsageError, match="bits must be a whole number"):
        st.methods.sparsegpt(0.5, bits=bits)


@pytest.mark.filterwarnings("ignore:.*rows to fit them on")
def test_a_run_takes_a_score_by_its_path_and_keeps_the_masks_of_quantised_weights():
    start = (*QUICK, f"start.run={run(*QUICK, out='dense')}", "train.steps=0")
    own = ("method=wanda", f"method.score={input_scores.__name__}.ria", "method.compare=layer")
    results = [
        stages(run(*start, *keys, out=f"run{number}"))["train"]
        for number, keys in enumerate([own, ["method=ria"], ["method=sparsegpt", "method.bits=2"]])
    ]
    assert results[0]["test_loss"] == results[1]["test_loss"]
    assert len({result["sparsity"] for result in results}) == 1
