"""The GPU path. These are skipped without a CUDA device."""

import subprocess
from itertools import product
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import sparsetrain as st
from sparsetrain.base.determinism import deterministic_kernels
from sparsetrain.training.hardware import seed_global_generators
from tests.support import METHODS, TOY, TOY_CONVNET, run
from tests.support.processes import torchrun
from tests.support.run_files import assert_same_run, stages
from tests.support.small_models import convnet, loss_of, sgd, stored, train
from tests.support.trainers import RIGL, start_for, trainer

pytestmark = pytest.mark.cuda


def skip_without(precision):
    if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    "method", [name for name in METHODS if name not in ("slimming", "shortgpt")]
)
def test_every_method_trains(method, precision):
    skip_without(precision)
    overrides = ("device=cuda", f"method={method}", f"train.precision={precision}")
    overrides += start_for(method, "train.epochs=1", "device=cuda")
    assert stages(run("+exp=train", "train.epochs=2", *overrides))["train"]["test_accuracy"] > 0.6


@pytest.mark.parametrize("method", [st.methods.magnitude(0.7), st.methods.static(0.7)])
def test_masks_equal_those_on_the_cpu(method):
    on_cpu = st.sparsify(convnet(), None, method).masks
    on_gpu = st.sparsify(convnet().cuda(), None, method).masks
    assert all(torch.equal(mask, on_gpu[name].cpu()) for name, mask in on_cpu.items())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "method", [RIGL, ("method=srste",), ("method=topkast",), ("method=movement",)]
)
def test_an_ordinary_step_does_not_synchronise(method, precision):
    skip_without(precision)
    eager = ("device=cuda", f"train.precision={precision}", "train.replay=false")
    steps = trainer(*TOY_CONVNET, *method, *eager).steps()
    next(steps)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert [next(steps), next(steps)] == [2, 3]
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("choice", ["auto", "true"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "problem",
    [
        (*TOY_CONVNET, *RIGL),
        (*TOY_CONVNET, *RIGL, "train.compile=true"),
        ("model=gpt", "data=tiny_shakespeare", "optim=adamw", "method=srste", "train.steps=12"),
    ],
    ids=["convolutions", "compiled", "attention"],
)
@pytest.mark.filterwarnings("ignore:These cannot take the pattern")
def test_the_same_seed_repeats_a_run(problem, precision, choice):
    keys = ("device=cuda", f"train.precision={precision}", f"train.deterministic={choice}")
    assert_same_run(*(run("+exp=train", *problem, *keys, out=out) for out in "ab"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_long_attention_has_a_repeatable_gradient(dtype):
    tokens = torch.randn(1, 2, 2048, 64, device="cuda", dtype=dtype, requires_grad=True)

    def gradient():
        attended = nn.functional.scaled_dot_product_attention(tokens, tokens, tokens)
        return torch.autograd.grad(attended, tokens, tokens.detach())[0]

    with deterministic_kernels(tokens.device, is_strict=False):
        first = gradient()
        assert all(torch.equal(first, gradient()) for _ in range(5))


def test_cudnns_recurrent_dropout_follows_the_seed_of_the_step():
    layer, inputs = nn.LSTM(8, 8, 2, dropout=0.5).cuda(), torch.ones(5, 3, 8, device="cuda")
    outputs = []
    for seed in (1, 2, 1):
        seed_global_generators(seed, inputs.device, every_library=False)
        outputs.append(layer(inputs)[0])
    assert [torch.equal(outputs[0], output) for output in outputs] == [True, False, True]


def test_adaptive_pooling_trains_deterministically():
    vgg = ("model=vgg11", "data=folder", "data.root=photos")
    for split, number in product(("train", "val"), range(4)):
        (folder := Path("photos", split, str(number % 2))).mkdir(parents=True, exist_ok=True)
        Image.effect_noise((64, 64), 50).save(folder / f"{number}.png")
    options = ("device=cuda", "train.deterministic=true", "train.steps=2", "optim.lr=1e-4")
    assert stages(run(*vgg, *options))["train"]["steps"] == 2


@pytest.mark.parametrize("mode", ["true", "reduce-overhead"])
@pytest.mark.parametrize("experiment", [RIGL, ("+exp=lottery", "lottery.rounds=1")])
def test_a_compiled_run_learns_as_an_eager_one(experiment, mode):
    overrides = (*experiment, *TOY, "device=cuda", "train.drop_last=true", "train.tf32=false")
    compiled, eager = run(*overrides, f"train.compile={mode}"), run(*overrides, out="eager")
    for name, stage in stages(eager).items():
        assert stages(compiled)[name]["sparsity"] == stage["sparsity"]
        assert stages(compiled)[name]["test_loss"] == pytest.approx(stage["test_loss"], abs=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_batched_zeroing_clears_any_value(dtype):
    model = convnet().to("cuda", dtype, memory_format=torch.channels_last)
    mask = st.sparsify(model, None, st.methods.magnitude(0.5, "uniform")).masks["4.weight"]
    before = stored(model[4]).detach().clone()
    stored(model[4]).data.masked_fill_(~mask, torch.nan)
    assert loss_of(model).isfinite()
    assert torch.equal(stored(model[4]), before)


def test_a_side_pass_restores_the_cuda_generator():
    model = convnet().cuda()
    train(model, sgd(model), 1)
    before = torch.cuda.get_rng_state()
    with st.side_pass(model):
        loss_of(model).backward()
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_ranks_over_nccl():
    overrides = ["+exp=train", *TOY_CONVNET, *RIGL, "wandb.mode=disabled", "out=out"]
    subprocess.run(torchrun("-m", "sparsetrain.run", *overrides), check=True)
    assert stages("out")["train"]["test_examples"] == 101
