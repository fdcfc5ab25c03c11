"""The GPU path. These are skipped without a CUDA device."""

import subprocess
import sys

import pytest
import torch

import sparsetrain as st
from tests.support import (
    METHODS,
    TOY_CONVNET,
    assert_same_run,
    convnet,
    loss_of,
    run,
    sgd,
    stages,
    train,
)
from tests.support.trainers import RIGL, trainer

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains(method, precision):
    overrides = ("device=cuda", f"method={method}", f"train.precision={precision}")
    assert stages(run("+exp=train", "train.epochs=2", *overrides))["train"]["test_accuracy"] > 0.6


@pytest.mark.parametrize("method", [st.methods.magnitude(0.7), st.methods.static(0.7)])
def test_masks_equal_those_on_the_cpu(method):
    on_cpu = st.sparsify(convnet(), None, method).masks
    on_gpu = st.sparsify(convnet().cuda(), None, method).masks
    assert all(torch.equal(mask, on_gpu[name].cpu()) for name, mask in on_cpu.items())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_ordinary_step_does_not_synchronise(precision):
    steps = trainer(*TOY_CONVNET, *RIGL, "device=cuda", f"train.precision={precision}").steps()
    next(steps)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert [next(steps), next(steps)] == [2, 3]
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_deterministic_switch_repeats_a_run():
    overrides = ("+exp=train", *TOY_CONVNET, *RIGL, "device=cuda", "train.deterministic=true")
    assert_same_run(run(*overrides, out="a"), run(*overrides, out="b"))


def test_a_compiled_run_reaches_its_sparsity():
    run("+exp=train", *TOY_CONVNET, *RIGL, "device=cuda", "train.compile=true")
    assert stages("out")["train"]["sparsity"] == pytest.approx(0.7, abs=1e-3)


def test_a_side_pass_restores_the_cuda_generator():
    model = convnet().cuda()
    train(model, sgd(model), 1)
    before = torch.cuda.get_rng_state()
    with st.side_pass(model):
        loss_of(model).backward()
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_ranks_over_nccl():
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    overrides = ["+exp=train", *TOY_CONVNET, *RIGL, "wandb.mode=disabled", "out=out"]
    subprocess.run([*launch, "-m", "sparsetrain.run", *overrides], check=True)
    assert stages("out")["train"]["test_examples"] == 101
