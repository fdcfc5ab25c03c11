"""`lora.rank=`: only masked low-rank products learn, and the result is the merged model."""

import pytest
import torch
from torch import nn

import sparsetrain as st
from sparsetrain.config.composing import compose_config
from sparsetrain.sparsity.parts.low_rank import LowRank
from tests.support import refusal, run
from tests.support.language_models import language_model, tokens, train_on_tokens
from tests.support.run_files import assert_same_run, stages, tensors
from tests.support.trainers import MLP, interrupt

LORA = ("lora.rank=2", "optim=adam", "optim.lr=0.003")


def adapting(model):
    method = st.parts.Method(st.parts.Prune(0.5, budget="uniform"), rule=LowRank(2, 6))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    return st.sparsify(model, optimizer, method), optimizer


def test_outputs_and_gradients_are_those_of_a_plain_version_and_no_weight_is_kept():
    weight, inputs, sizes = (
        (layer := nn.Linear(32, 16)).weight.detach().clone(),
        torch.randn(3, 32),
        [],
    )
    kept = adapting(layer)[0].masks["weight"]
    down, up = factors = list(layer.parametrizations.weight[0].parameters())
    nn.init.normal_(up)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        found = layer(inputs)
    assert max(sizes) == inputs.numel()
    expected = inputs @ ((weight + 3 * up @ down) * kept).T + layer.bias
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().mean(), factors) for y in (found, expected))
    )


@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss"])
def test_a_bfloat16_model_is_scored_exactly_as_it_is_shipped(kind):
    sparsifier, optimizer = adapting(model := language_model(kind).to(torch.bfloat16))
    before = st.bake(model).state_dict()
    train_on_tokens(model, optimizer, 2)
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    baked = st.bake(model).eval()
    assert torch.equal(baked(tokens()).logits, model.eval()(tokens()).logits)
    changed = {name for name, own in baked.state_dict().items() if not own.equal(before[name])}
    assert changed == sparsifier.masks.keys()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*rows to fit them on")
def test_a_pruned_model_recovers_in_one_run_or_in_a_second(monkeypatch):
    prune = (*MLP, "method=sparsegpt", "method.sparsity=0.9", "start.run=dense")
    run(*MLP, out="dense")
    run(*prune, "train.epochs=0", out="pruned")
    recover = (*LORA, "distill.teacher=dense", "distill.output_weight=0.05")
    assert interrupt(monkeypatch, (*prune, *recover), 10) > 0
    assert_same_run(run(*prune, *recover), run(*prune, *recover, out="whole"))
    run(*MLP, *recover, "start.run=pruned", out="second")
    before, masks = tensors("pruned"), tensors("pruned", kind="masks")
    for folder in ("out", "second"):
        result, after = stages(folder)["train"], tensors(folder)
        assert result["test_loss"] < stages("pruned")["train"]["test_loss"]
        assert result["parameters"] == stages("pruned")["train"]["parameters"]
        assert after.keys() == before.keys()
        assert {name for name in after if not after[name].equal(before[name])} == masks.keys()
        assert not any(after[name][~mask].any() for name, mask in masks.items())
    torch.testing.assert_close(tensors("second"), tensors("out"), rtol=0, atol=1e-6)
    again = run(*MLP, "start.run=out", "train.epochs=0", out="again")
    assert stages(again)["train"]["test_loss"] == pytest.approx(stages("out")["train"]["test_loss"])


@pytest.mark.slow
def test_a_new_head_trains_in_full_or_is_refused(capsys):
    start = (*MLP, f"start.run={run(*MLP, out='dense')}", "model.new_classifier=true")
    after = tensors(run(*start, *LORA))
    drawn = tensors(run(*start, *LORA, "optim.lr=0", out="drawn"))
    assert after["fc1.bias"].equal(drawn["fc1.bias"])
    assert not after["fc3.bias"].equal(drawn["fc3.bias"])
    assert torch.linalg.matrix_rank(after["fc1.weight"] - drawn["fc1.weight"], atol=1e-4) == 2
    assert torch.linalg.matrix_rank(after["fc3.weight"] - drawn["fc3.weight"], atol=1e-4) > 2
    assert "would stay random" in refusal(capsys, *start, "method=maskllm", "masks.include=fc1")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (("lora.rank=0",), "lora.rank"),
        (("lora.alpha=8",), "does nothing without lora.rank"),
        (("lora.rank=2",), "these are random"),
        (("lora.rank=2", "train.epochs=0"), "does nothing without training"),
        (("lora.rank=2", "method=gmp"), "made at the start and then stay"),
        (("lora.rank=2", "method=sparsegpt", "method.bits=4"), "off the grid"),
        (("lora.rank=2", "+exp=lottery"), "for a single run"),
    ],
)
def test_what_does_not_combine_is_refused(overrides, cause, capsys):
    assert cause in refusal(capsys, *MLP, *overrides)


def test_adapters_get_a_higher_rate_than_full_fine_tuning_unless_one_is_given():
    def rate(*overrides):
        return compose_config(["model=hf", "model.name=any", *overrides])["optim"]["lr"]

    assert [rate(), rate("lora.rank=8"), rate("lora.rank=8", "optim.lr=0.1")] == [5e-5, 2e-4, 0.1]
