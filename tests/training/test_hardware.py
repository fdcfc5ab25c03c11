"""Choosing and checking a GPU, with PyTorch's answers about it played by mocks."""

from unittest import mock

import pytest
import torch

from sparsetrain.errors import UsageError
from sparsetrain.sweeps import launchers
from sparsetrain.training import hardware, process_group
from sparsetrain.training.settings import TrainSettings


@pytest.fixture
def unusable_gpu(monkeypatch):
    monkeypatch.setattr(hardware.accelerators, "registered", lambda: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")


def test_a_slurm_job_with_a_gpu_never_trains_on_the_cpu_unasked(unusable_gpu, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_GPUS", "2")
    with pytest.raises(UsageError, match=r"holds a GPU.*driver.*device=cpu"):
        hardware.choose_device("auto")
    assert hardware.choose_device("cpu").type == "cpu"


def test_any_other_unusable_gpu_gets_a_warning(unusable_gpu, monkeypatch, recwarn):
    assert hardware.choose_device("auto").type == "cpu"
    assert "cannot use" in str(recwarn.pop().message)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    hardware.choose_device("auto")
    assert not recwarn


def test_each_rank_takes_its_own_xpu(monkeypatch):
    monkeypatch.setattr(hardware.accelerators, "registered", lambda: torch.device("xpu"))
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert hardware.choose_device("auto") == torch.device("xpu:1")
    with pytest.raises(UsageError, match="needs GPU 2, but PyTorch sees 2"):
        hardware.choose_device("xpu:2")


def test_a_sweep_puts_one_job_at_a_time_on_apples_gpu(monkeypatch):
    monkeypatch.setattr(launchers, "choose_device", lambda _: torch.device("mps"))
    monkeypatch.setattr(launchers.joblib, "cpu_count", lambda: 8)
    launcher = launchers.make_launcher({"plugin": "joblib"})
    (slot,) = launcher.slots([{"device": "auto", "threads": None}] * 20)
    assert slot.keys() == {"OMP_NUM_THREADS", "SPARSETRAIN_JOBS"}


@pytest.mark.parametrize(
    ("failure", "message"),
    [(None, "no bf16"), (RuntimeError("no kernel image is available"), "no kernels for the T4")],
)
def test_a_gpu_that_cannot_do_the_job_is_refused(failure, message, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=failure))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "T4")
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation
    )
    settings = TrainSettings(precision="bf16")
    with (
        pytest.raises(UsageError, match=message),
        hardware.configured(torch.device("cuda:0"), settings, None),
    ):
        pass


@pytest.mark.parametrize(
    ("backend", "has_failed", "destroys"),
    [("nccl", True, False), ("nccl", False, True), ("gloo", True, True)],
)
def test_a_failed_rank_does_not_wait_for_nccl(backend, has_failed, destroys, monkeypatch):
    monkeypatch.setattr(process_group, "dist", dist := mock.Mock(get_backend=lambda: backend))
    process_group.leave_ranks(has_failed)
    assert dist.destroy_process_group.called == destroys
