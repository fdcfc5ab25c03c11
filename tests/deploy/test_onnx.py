import onnxruntime
import pytest
import torch
import transformers
from torch import nn

import sparsetrain as st
from sparsetrain import deploy
from sparsetrain.deploy import onnx_files
from sparsetrain.errors import UsageError
from tests.support.tiny_families import tiny

pytestmark = pytest.mark.slow


def _run(path, **inputs):
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(["output"], arrays)[0])


def test_a_text_classifier_takes_padded_pairs_of_any_length(tmp_path):
    config = transformers.BertConfig(
        vocab_size=30,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        initializer_range=0.5,
    )
    model = transformers.BertForSequenceClassification(config).eval()
    st.sparsify(model, None, st.methods.magnitude(0.5))
    ones = torch.ones(1, 6, dtype=torch.long)
    example = {"token_type_ids": 0 * ones, "input_ids": 2 * ones, "attention_mask": ones}
    deploy.save_onnx(model, tmp_path / "m.onnx", example)
    ids, types, lengths = torch.randint(30, (3, 21)), torch.randint(2, (3, 21)), [21, 1, 9]
    mask = (torch.arange(21) < torch.tensor(lengths)[:, None]).long()
    found = _run(tmp_path / "m.onnx", input_ids=ids, token_type_ids=types, attention_mask=mask)
    for row, length in enumerate(lengths):
        alone = model(ids[row, None, :length], token_type_ids=types[row, None, :length]).logits
        torch.testing.assert_close(found[row], alone[0], atol=1e-4, rtol=1e-4)


def test_bfloat16_is_written_in_float32(tmp_path):
    model, inputs = nn.Linear(4, 3).bfloat16(), torch.rand(5, 4)
    deploy.save_onnx(model, tmp_path / "m.onnx", inputs.bfloat16())
    assert model.weight.dtype == torch.bfloat16
    torch.testing.assert_close(_run(tmp_path / "m.onnx", input=inputs), model.float()(inputs))


def test_large_weights_get_a_file_of_their_own_that_replaces_only_ours(tmp_path, monkeypatch):
    model, inputs, path = nn.Linear(40, 30), torch.rand(2, 40), tmp_path / "m.onnx"
    data = tmp_path / "m.onnx.data"
    with monkeypatch.context() as patch:
        patch.setattr(onnx_files, "LARGEST_INLINE_WEIGHTS", 1000)
        data.write_text("mine")
        with pytest.raises(UsageError, match=r"m\.onnx\.data exists"):
            deploy.save_onnx(model, path, inputs)
        assert data.read_text() == "mine"
        data.unlink()
        deploy.save_onnx(model, path, inputs)
        assert data.stat().st_size >= 4 * 40 * 30 > path.stat().st_size
        torch.testing.assert_close(_run(path, input=inputs), model(inputs))
    deploy.save_onnx(model, path, inputs)
    assert list(tmp_path.iterdir()) == [path]


class _Tokens(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.embedding, self.finish = nn.Embedding(5, 3), finish

    def forward(self, tokens):
        return self.finish(self.embedding(tokens))


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda x: x.sum(1) if x.shape[1] > 6 else x.mean(1), r"differs .* shape \(1, 4\)"),
        (lambda x: x if x.sum() > 0 else -x, "cannot write this model as ONNX"),
    ],
)
def test_a_branch_that_the_graph_cannot_hold_is_refused(tmp_path, capfd, finish, message):
    with pytest.raises(UsageError, match=message):
        deploy.save_onnx(_Tokens(finish), tmp_path / "m.onnx", torch.randint(5, (2, 8)))
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


def test_a_model_for_one_length_gets_a_fixed_axis(tmp_path):
    model = _Tokens(nn.Sequential(nn.Flatten(), nn.Linear(24, 2)))
    deploy.save_onnx(model, tmp_path / "m.onnx", torch.randint(5, (2, 8)))
    assert onnxruntime.InferenceSession(tmp_path / "m.onnx").get_inputs()[0].shape == ["batch", 8]


def test_a_mixture_of_experts_routes_any_batch(tmp_path):
    model = tiny("mixtral", num_hidden_layers=1, use_cache=False)
    deploy.save_onnx(model, tmp_path / "m.onnx", torch.full((1, 4), 3))
    # One token leaves two of the experts idle, and many reach them all.
    for tokens in (torch.tensor([[5]]), torch.arange(60).view(3, 20) % 11):
        found = _run(tmp_path / "m.onnx", input=tokens)
        torch.testing.assert_close(found, model(tokens).logits, atol=1e-4, rtol=1e-4)
