"""Whole runs, several ranks and the benchmark on the block backend."""

import json
import runpy
from pathlib import Path

import pytest
import torch

from tests.support import ROOT, TOY, run
from tests.support.block_layers import BLOCKS, train_alike_under_ddp
from tests.support.forked_ranks import run_ranks
from tests.support.run_files import stages, tensors

pytestmark = pytest.mark.slow
SMALL_GPT = (
    *("+exp=rigl_gpt_blocks", "model.features=32", "model.heads=2", "model.layers=1"),
    *(f"method.pattern={BLOCKS}", "method.sparsity=0.5", "method.interval=2", "data.length=16"),
    *("train.batch_size=4", "train.steps=8", "train.eval_every=100%"),
)


def layer_backends(folder, stage):
    layers = json.loads((folder / "stages" / stage / "result.json").read_text())["layers"]
    return {name: layer["backend"] for name, layer in layers.items()}


def test_the_experiment_runs_small_on_a_cpu():
    folder = run(*SMALL_GPT, "device=cpu")
    pruned = [mask for mask in tensors(folder, kind="masks").values() if not mask.all()]
    assert len(pruned) == 4
    for mask in pruned:
        blocks = mask.unflatten(1, (-1, 16)).unflatten(0, (-1, 16)).float().mean((1, 3))
        assert set(blocks.unique().tolist()) == {0, 1}
        assert blocks.mean() == 0.5


def test_a_lottery_finds_the_masks_of_the_masked_backend(device):
    lottery = (
        *(*TOY, "+data.train=64", "+data.test=8", "+exp=lottery", "lottery.rounds=2"),
        *("lottery.controls=[]", "lottery.rewind=1it", "train.steps=2", "train.precision=bf16"),
        *("model._target_=tests.support.block_layers.classifier", f"method.pattern={BLOCKS}"),
        f"device={device.type}",
    )
    ours = run(*lottery, "train.backend=sparse")
    masked = run(*lottery, "train.backend=masked", out="masked")
    assert layer_backends(ours, "round_02")["1.weight"] == "block"
    assert stages(ours)["round_02"]["sparsity"] > stages(ours)["round_01"]["sparsity"] > 0
    for name, mask in tensors(masked, "round_02", "masks").items():
        assert torch.equal(tensors(ours, "round_02", "masks")[name], mask)
    torch.testing.assert_close(
        tensors(ours, "round_02"), tensors(masked, "round_02"), rtol=0, atol=0.01
    )


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_ranks_agree_with_the_masked_backend_under_ddp(device):
    run_ranks(2, train_alike_under_ddp)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_the_benchmark_times_the_kernels_or_says_why_not(device, monkeypatch, capsys):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(ROOT / "scripts")
    main = runpy.run_path(str(ROOT / "scripts/bench_blocks.py"))["main"]
    sizes = ["--width=32", "--mlp=32", "--layers=1", "--block=16", "--length=4", "--sparsities=.75"]
    assert main(["--device=cpu", *sizes, "--steps=1", "--rounds=1", "--json=out.json"]) == 0
    result = json.loads(Path("out.json").read_text())
    assert (list(result["speed_over_dense"]), result["targets"]) == (["dense", "75% sparse"], [])
    monkeypatch.delenv("TRITON_INTERPRET")
    assert main(["--device=cpu"]) == 0
    assert "need an NVIDIA GPU" in capsys.readouterr().out
