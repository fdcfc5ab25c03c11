"""Models with PyTorch's own semi-structured tensor class, whose product is done densely here."""

import pytest
import torch
from torch import nn
from torch.sparse import SparseSemiStructuredTensor

import sparsetrain as st
from sparsetrain import deploy
from sparsetrain.deploy.semi_structured import compress_layers

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of SparseSemiStructuredTensor")


class OnTheCpu(torch.sparse.SparseSemiStructuredTensorCUSPARSELT):
    def _mm(self, dense, *, bias=None, should_transpose_dense=False, **_):
        product = self.packed @ (dense.T if should_transpose_dense else dense)
        product = product if bias is None else product + bias[:, None]
        return product.T if should_transpose_dense else product


def compress(weight):
    return OnTheCpu(weight.shape, weight.detach().clone(), None, None, None, None)


@pytest.fixture
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.sparse, "to_sparse_semi_structured", compress)


def converted(model, example=None):
    names = [name for name, why in deploy.semi_structured_layers(model).items() if why is None]
    copy = st.bake(model).half().eval().requires_grad_(False)
    compress_layers(copy, names, example)
    return copy


def llama():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=96, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    layers = ["*_proj", "lm_head"]
    st.sparsify(model, None, st.methods.magnitude(0.5, "uniform", pattern="2:4"), include=layers)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_llama_runs_and_generates(device, request):
    model, tokens = llama(), torch.randint(96, (3, 7), device=device)
    if device == "cpu":
        request.getfixturevalue("on_the_cpu")
        sparse = converted(model, tokens)
    elif torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no sparse tensor cores")
    else:
        sparse = deploy.to_semi_structured(model, example=tokens)
    assert isinstance(sparse.lm_head.weight, SparseSemiStructuredTensor)
    dense = st.bake(model).to(device).half().eval()
    for mode in (torch.no_grad, torch.inference_mode):
        for inputs, kept in ((tokens, 0), (tokens, 2), (tokens[:1], 1), (tokens[:1, :1], 0)):
            with mode():
                found, expected = (m(inputs, logits_to_keep=kept).logits for m in (sparse, dense))
            torch.testing.assert_close(found, expected, atol=0.01, rtol=0)
    assert sparse.generate(tokens[:1], max_new_tokens=2, min_new_tokens=2).shape == (1, 9)


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_layer_takes_any_strides_and_gives_plain_ones(has_bias):
    layer = nn.Linear(64, 32, bias=has_bias)
    st.sparsify(layer, None, st.methods.magnitude(0.5, "uniform", pattern="2:4"))
    sparse, values = converted(layer), torch.randn(2, 3, 5, 128).half()
    whole = values[..., ::2]
    for inputs in (whole, whole.transpose(1, 2), values[:1, 0, -1:, :64], whole[0, 0]):
        found = sparse(input=inputs)
        assert found.is_contiguous()
        torch.testing.assert_close(found.float(), layer(inputs.float()), atol=0.01, rtol=0)


@pytest.mark.usefixtures("on_the_cpu")
def test_a_copy_that_is_wrong_or_cannot_run_is_refused(monkeypatch):
    class Scaled(nn.Sequential):
        def forward(self, inputs):
            return self[0](inputs) / self[0].weight.norm()

    model = Scaled(nn.Linear(64, 32))
    st.sparsify(model, None, st.methods.magnitude(0.5, "uniform", pattern="2:4"))
    with pytest.raises(st.UsageError, match=r"The model does not run.*left out"):
        converted(model, torch.ones(2, 64))
    monkeypatch.setattr(torch.sparse, "to_sparse_semi_structured", lambda w: compress(w.flip(0)))
    with pytest.raises(st.UsageError, match="The layer '0' gives other outputs"):
        converted(model)
