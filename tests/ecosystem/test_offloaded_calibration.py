"""Pruning a model whose weights Accelerate keeps in memory or on disk."""

import copy
import gc
import tempfile

import accelerate
import pytest
import torch

import sparsetrain as st
from tests.support.comparisons import assert_same_tensors
from tests.support.language_models import language_model, tokens

BATCHES = [tokens(step) for step in range(3)]
pytestmark = pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")


def offloaded(model, where, folder):
    if where == "cpu":
        return accelerate.cpu_offload(copy.deepcopy(model), execution_device="cpu")
    if where == "disk":
        return accelerate.disk_offload(copy.deepcopy(model), folder, execution_device="cpu")
    model.save_pretrained(folder)
    places = {f"model.{part}": "cpu" for part in ("embed_tokens", "norm", "rotary_emb", "layers.1")}
    places |= {"model.layers.0": "disk", "lm_head": "cpu"}
    return type(model).from_pretrained(folder, device_map=places, offload_folder=folder / "more")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("where", ["cpu", "disk", "checkpoint"])
def test_it_gets_the_weights_of_a_resident_model_and_no_file_changes(where, tmp_path, monkeypatch):
    resident, method = language_model("llama").eval(), st.methods.sparsegpt(0.5, "owl")
    model, spilled = offloaded(resident, where, tmp_path / "in"), tmp_path / "temporary"
    spilled.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spilled))
    files = contents(tmp_path / "in")
    expected = st.sparsify(resident, None, method, calibration=BATCHES)
    sparsifier = st.sparsify(model, None, method, calibration=BATCHES)
    assert_same_tensors(sparsifier.masks, expected.masks)
    assert sparsifier.report().sparsity == expected.report().sparsity
    assert model.model.layers[0].mlp.up_proj.weight.is_meta
    torch.testing.assert_close(model(tokens()).logits, resident(tokens()).logits)
    if where == "checkpoint":
        model.save_pretrained(tmp_path / "out")
        saved, issues = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
        assert not issues["unexpected_keys"]
        torch.testing.assert_close(saved.state_dict(), st.plain_state_dict(resident))
    sparsifier.remove()
    torch.testing.assert_close(model(tokens()).logits, resident(tokens()).logits)
    assert contents(tmp_path / "in") == files
    del model, sparsifier
    gc.collect()
    assert not list(spilled.glob("sparsetrain-*"))


@pytest.mark.parametrize("where", ["cpu", "disk"])
def test_an_error_puts_the_offloaded_weights_back(where, tmp_path):
    resident = language_model("llama").eval()
    model = offloaded(resident, where, tmp_path)
    method = st.methods.wanda(0.5, score=lambda w, inputs: w / ("layers.1" not in inputs.name))
    with pytest.raises(st.UsageError, match="not finite"):
        st.sparsify(model, None, method, calibration=BATCHES)
    with pytest.raises(st.UsageError, match="Only wanda, ria and sparsegpt"):
        st.sparsify(model, None, st.methods.magnitude(0.5))
    assert torch.equal(model(tokens()).logits, resident(tokens()).logits)


def test_what_needs_the_weights_at_hand_is_refused(tmp_path):
    model, method = offloaded(language_model("llama"), "cpu", tmp_path), st.methods.wanda(0.5)
    sparsifier = st.sparsify(model, None, method, calibration=BATCHES, example=tokens())
    assert sparsifier.report().flops is None
    with pytest.raises(st.UsageError, match="FLOPs cannot be counted while Accelerate"):
        sparsifier.report(tokens())
    with pytest.raises(st.UsageError, match="Masks cannot be changed while Accelerate"):
        sparsifier.set_masks(sparsifier.masks)
