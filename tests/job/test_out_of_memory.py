"""Whatever runs out of memory, the message ends with what helps there."""

import pytest
import torch
from torch import nn

import sparsetrain as st
from sparsetrain.cli.messages import explain
from sparsetrain.run import run
from sparsetrain.sparsity.calibration.statistics import InputStatistics
from sparsetrain.training import evaluation
from sparsetrain.training.trainer import Trainer
from tests.support import QUICK, refusal

OF_CUDA = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 9 MiB free. " + "More. " * 150


def run_out(*_, **__):
    raise torch.OutOfMemoryError(OF_CUDA)


@pytest.mark.parametrize(
    ("owner", "name", "keys", "remedy"),
    [
        (Trainer, "take_step", (), "Raise train.accumulate"),
        (evaluation, "evaluation_data", (), "Lower train.eval_batch_size."),
        (InputStatistics, "add", ("method=wanda",), "or train.calibration_examples"),
    ],
)
def test_a_run_names_the_key_that_helps(owner, name, keys, remedy, monkeypatch, capsys):
    monkeypatch.setattr(owner, name, run_out)
    if keys:
        keys += (f"start.run={run(*QUICK, 'out=dense').folder.path}",)
    message = refusal(capsys, *QUICK, *keys, "out=out").splitlines()[-1]
    assert "Tried to allocate 2.00 GiB" in message
    assert remedy in message
    assert len(message) < 350


def test_from_python_the_error_keeps_its_type(monkeypatch):
    monkeypatch.setattr(Trainer, "take_step", run_out)
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory.*train\.accumulate"):
        run(*QUICK, "out=out")


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be reported later."),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("MPS backend out of memory (MPS allocated: 9.02 GB)."),
    ],
)
def test_each_allocator_is_recognised(error):
    assert "train.accumulate" in explain(error)
    assert explain(RuntimeError("mat1 and mat2 shapes cannot be multiplied")) is None


def test_calibration_does_not_blame_the_batch_and_leaves_the_weights():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    before = model[0].weight.clone()
    model[1].register_forward_hook(lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match=r"allocate.*SparseGPT's calibration.*smaller batches"):
        st.sparsify(model, None, st.methods.sparsegpt(0.5), calibration=[torch.randn(16, 4)])
    assert torch.equal(model[0].weight, before)
