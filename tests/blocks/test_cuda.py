"""What only a GPU shows of the block backend. The other files here have cases for one too."""

import json
import threading

import pytest
import torch
from torch import nn

import sparsetrain as st
from sparsetrain.base import graphs
from sparsetrain.kernels.blocks import support, trial, tuning
from tests.support import run
from tests.support.block_layers import BLOCKS, Loop, assert_train_alike, backends, network
from tests.support.block_replays import BlockReplays
from tests.support.run_files import assert_same_run

pytestmark = pytest.mark.cuda
DEVICE = torch.device("cuda", 0)
GPT = ("+exp=rigl_gpt_blocks", "model.layers=1", "train.steps=24", "method.interval=8")


@pytest.fixture(autouse=True)
def supported(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    if (obstacle := support.device_obstacle(DEVICE)) is not None:
        pytest.skip(obstacle)


class TestOnCuda(BlockReplays):
    device = "cuda"


@pytest.mark.parametrize("dtype", support.DTYPES, ids=str)
@pytest.mark.parametrize("side", tuning.SIDES)
def test_the_kernels_pass_their_trial(side, dtype):
    assert trial.failure(DEVICE, dtype, torch.float32, side) is None


def test_a_product_can_be_the_first_work_of_a_thread():
    layer = nn.Linear(256, 256).to(DEVICE).requires_grad_(False)
    st.sparsify(layer, None, st.methods.magnitude(0.5, pattern="block128x128"), backend="sparse")
    inputs = torch.randn(8, 256, device=DEVICE).half().requires_grad_()
    gradient, found = torch.randn_like(inputs), []
    with torch.autocast("cuda", torch.float16):
        outputs = layer(inputs)

    def backward():
        with torch.autograd.set_multithreading_enabled(False):
            found.extend(torch.autograd.grad(outputs, inputs, gradient))

    (thread := threading.Thread(target=backward)).start()
    thread.join()
    torch.testing.assert_close(found[0], gradient @ layer.weight.half(), rtol=0.01, atol=0.01)


def test_no_step_waits_for_the_host():
    layer = nn.Linear(256, 256)
    method = st.methods.magnitude(0.5, pattern="block128x128")
    sparsifier = st.sparsify(layer, None, method, backend="sparse")
    layer.to(DEVICE)
    inputs = torch.randn(300, 256, device=DEVICE, requires_grad=True)
    for _ in range(2):  # The first has the kernels' trial.
        with graphs.noting_waits(DEVICE) as waits, torch.autocast("cuda", torch.bfloat16):
            layer.parametrizations.weight[0].mask.logical_not_()
            layer(inputs).sum().backward()
    assert (waits, backends(sparsifier)) == ([], ["block"])


def test_rigl_gets_its_dense_gradient_from_the_compilers_own_graphs():
    torch.compiler.reset()
    method = st.methods.rigl(0.5, pattern=BLOCKS, interval=4, drop_fraction=0.9, end="100%")
    ours, masked = (Loop(network(DEVICE), method, name, steps=40) for name in ("sparse", "masked"))
    ours.forward = torch.compile(ours.model, fullgraph=True, mode="reduce-overhead")
    assert_train_alike(ours, masked, steps=6)
    assert ours.sparsifier.last_update.grown
    assert backends(ours.sparsifier) == ["block", "block"]


@pytest.mark.parametrize("compiles", ["false", "true"])
def test_auto_takes_the_experiments_layers_and_replays_them_exactly(compiles):
    given = (*GPT, "device=cuda", "train.eval_every=100%", f"train.compile={compiles}")
    replayed = run(*given, "train.replay=true")
    layers = json.loads((replayed / "stages/train/result.json").read_text())["layers"]
    assert [layer["backend"] for layer in layers.values()].count("block") == 4
    assert_same_run(replayed, run(*given, "train.replay=false", out="eager"))
