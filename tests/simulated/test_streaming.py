"""Calibrating and evaluating with one block at a time on the accelerator."""

import copy
from collections import Counter

import accelerate
import pytest
import torch

import sparsetrain as st
from sparsetrain import models
from sparsetrain.base.torch_internals.modules import own_buffers, own_parameters
from sparsetrain.sparsity.calibration import skipping
from tests.support.language_models import language_model, tokens

BATCHES = [tokens(step) for step in range(3)]
pytestmark = pytest.mark.filterwarnings("ignore:.*rows to fit them on")


def watch(model):
    """Note, at each call of a layer, how many blocks are on the device, and each block's moves."""
    counts, copies = [], [[] for _ in model.blocks]

    def note(layer, inputs, _output):
        assert layer.weight.device.type == inputs[0].device.type == "sim"
        counts.append(sum(not block.up.weight.is_cpu for block in model.blocks))
        copies[[block.up for block in model.blocks].index(layer)].append(layer.weight)

    for block in model.blocks:
        block.up.register_forward_hook(note)
    return counts, copies


@pytest.mark.parametrize(
    "method",
    [st.methods.wanda(0.5, "owl"), st.methods.ria(0.5), st.methods.sparsegpt(0.5, bits=4)],
    ids=["wanda", "ria", "sparsegpt"],
)
def test_one_block_is_on_the_device_and_the_result_is_the_same(method, monkeypatch):
    model = models.gpt((12,), 64, layers=3, features=8).double()
    resident, parameters = copy.deepcopy(model), list(model.parameters())
    counts, copies = watch(model)
    devices, restored = Counter(), skipping.SavedOutput.restored

    def noted(saved):
        devices[vars(saved)["_output"].device.type] += 1
        return restored(saved)

    monkeypatch.setattr(skipping.SavedOutput, "restored", noted)
    st.sparsify(model, None, method, calibration=BATCHES, calibration_device="sim")
    assert set(counts) == {1}
    assert set(devices) == {"cpu"}
    # A block moves for the checks before the passes, and then once for all batches.
    assert max(len(set(own)) for own in copies) <= (8 if method.budgets[0] == st.parts.Owl() else 4)
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    st.sparsify(resident, None, method, calibration=BATCHES)
    torch.testing.assert_close(model.state_dict(), resident.state_dict())


@pytest.mark.parametrize("method", [st.methods.flap(0.5), st.methods.shortgpt(0.5)])
def test_units_and_blocks_are_pruned_as_on_the_cpu(method):
    model = language_model("llama").double()
    resident = copy.deepcopy(model)
    st.sparsify(model, None, method, calibration=BATCHES, calibration_device="sim")
    st.sparsify(resident, None, method, calibration=BATCHES)
    torch.testing.assert_close(model.state_dict(), resident.state_dict())


def test_a_masked_model_is_evaluated_block_by_block_and_comes_back_after_an_error():
    model = models.gpt((12,), 64, layers=3, features=8).eval()
    st.sparsify(model, None, st.methods.magnitude(0.5))
    expected = model(tokens())
    counts, _ = watch(model)
    with st.streamed(model, "sim"):
        torch.testing.assert_close(model(tokens()).cpu(), expected)
    assert set(counts) == {1}
    with pytest.raises(IndexError), st.streamed(model, "sim"):
        model(tokens() + 64)
    assert all(tensor.is_cpu for tensor in model.state_dict().values())
    with pytest.raises(st.UsageError, match="'gpu' cannot be used"), st.streamed(model, "gpu"):
        pass


def place(module, name, device, value=None, **_):
    """Stand in for Accelerate's function, which can build no parameter of the simulated class."""
    path, _, key = name.rpartition(".")
    owner = module.get_submodule(path)
    is_parameter = key in own_parameters(owner)
    tensors = own_parameters(owner) if is_parameter else own_buffers(owner)
    value = tensors[key] if value is None else value
    moved = torch.empty(value.shape, dtype=value.dtype, device=device)
    moved = moved if moved.is_meta else moved.copy_(value.detach())
    tensors[key] = torch.nn.Parameter(moved) if is_parameter else moved


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_a_padded_llama_is_calibrated_on_the_device(is_offloaded, monkeypatch):
    monkeypatch.setattr(accelerate.hooks, "set_module_tensor_to_device", place)
    resident, method = language_model("llama").double().eval(), st.methods.wanda(0.5)
    model, options = copy.deepcopy(resident), {"calibration_device": "sim"}
    if is_offloaded:
        model, options = accelerate.cpu_offload(model, execution_device=torch.device("sim", 0)), {}
    real = torch.arange(12) < torch.tensor([[12], [5], [9], [7]])
    batches = [{"input_ids": tokens(), "attention_mask": real}]
    masks = st.sparsify(model, None, method, calibration=batches, **options).masks
    torch.testing.assert_close(
        masks, st.sparsify(resident, None, method, calibration=batches).masks
    )
    with torch.no_grad():
        torch.testing.assert_close(model(tokens()).logits, resident(tokens()).logits)
