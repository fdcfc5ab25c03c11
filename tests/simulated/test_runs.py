"""Whole runs on the simulated device.

Replayed, interrupted and resumed, they equal eager runs on the CPU, or else on the device itself.
"""

import pytest
import torch
import yaml

from sparsetrain.run import run as run_from_python
from tests.support import METHODS, TOY_CONVNET, deep_enough, run
from tests.support.own_problem import LANGUAGE, OWN_TASK, REGRESSION
from tests.support.run_files import assert_same_run, tensors
from tests.support.simulated_device import counted
from tests.support.trainers import MLP, RIGL, composed, interrupt, start_for

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(rows to fit them on|cannot take the pattern|[Nn]o weights? (is )?left)"
)
SHORT = (
    "train.steps=20",
    "train.eval_every=8it",
    "train.fused=true",
    "train.batch_size=20",
    "train.backend=masked",
    "train.channels_last=false",
)
CALLBACKS = "callbacks=[sparsetrain.callbacks.GradientNorms,sparsetrain.callbacks.MaskFlips]"
CASES = {
    "language": (*LANGUAGE, *RIGL, "optim=sgd", "train.drop_last=true"),
    "regression": (*REGRESSION, *RIGL),
    "own task": (*OWN_TASK, *RIGL),
    "lottery": ("+exp=lottery", *MLP, "lottery.rounds=1", "lottery.controls=[reinit,shuffle]"),
    "channels": ("+exp=lottery", *TOY_CONVNET, "lottery.rounds=1", "method.pattern=channel"),
    "instability": ("+exp=instability", *MLP, "instability.points=3"),
    "curve": ("+exp=curve", *MLP, "method=wanda", "scan.sparsities=[0.5,0.8]"),
    "sensitivity": ("+exp=sensitivity", *MLP, "scan.sparsities=[0.5]"),
    "blocks": (*TOY_CONVNET, *RIGL, "method.pattern=block2x2", "train.accumulate=2", CALLBACKS),
    "averaged": (
        *TOY_CONVNET,
        *RIGL,
        "train.weight_average=0.9",
        "train.bn_batches=1",
        "optim=adamw",
    ),
    "augmented": (*TOY_CONVNET, "train.mixup=0.2", "train.cutmix=1", "train.random_erasing=0.5"),
}


#: The CPU has another kernel for attention, gives S-STE's weights another layout, and takes Adam's
#: learning rate in float64.
ROUNDED_OTHERWISE = {"model=gpt", "method=sste", "method=variational_dropout", "optim=adamw"}
ROUNDED_OTHERWISE |= {"method=maskllm"}


def assert_as_on_the_cpu(monkeypatch, *overrides, replays=True):
    on_device = (*overrides, *SHORT, "device=sim")
    with counted() as before:
        assert interrupt(monkeypatch, on_device, 10) > 0
    with counted() as after:
        resumed = run(*on_device)
    # One launch is the check of the graph.
    assert min(before.operations["graph"], after.operations["graph"]) > 1 or not replays
    on_cpu = run(*overrides, *SHORT, "device=cpu", out="cpu")
    if ROUNDED_OTHERWISE.isdisjoint(overrides):
        assert_same_run(resumed, on_cpu)
    else:
        assert_same_run(resumed, run(*on_device, "train.replay=false", out="eager"))
        torch.testing.assert_close(tensors(resumed), tensors(on_cpu), rtol=0, atol=0.02)


@pytest.mark.parametrize("name", METHODS)
def test_a_method(name, monkeypatch):
    is_periodic = composed(f"method={name}")["method"].get("interval", 1) != 1
    options = ["method.interval=4"] if is_periodic else []
    options += ["method.phase=5"] if name == "acdc" else []
    options += ["method.iterations=2"] if name == "synflow" else []
    is_calibrated = name in ("wanda", "ria", "sparsegpt", "flap", "shortgpt")
    options += ["train.calibration_examples=8"] if is_calibrated else []
    options += ["train.score_examples=4"] if name in ("snip", "grasp", "obd") else []
    options += deep_enough(name)
    options += start_for(name, *TOY_CONVNET, *deep_enough(name), *SHORT, "device=cpu")
    assert_as_on_the_cpu(monkeypatch, *TOY_CONVNET, f"method={name}", *options)


@pytest.mark.parametrize("name", CASES)
def test_a_task_or_experiment(name, monkeypatch):
    assert_as_on_the_cpu(monkeypatch, *CASES[name], replays=name != "own task")


def test_distillation_and_pruning_further(monkeypatch):
    run(*MLP, *SHORT, out="teacher")
    run(*MLP, *SHORT, "method=magnitude", "method.sparsity=0.5", out="half")
    further = ("start.run=half", "method=gmp", "method.interval=4")
    assert_as_on_the_cpu(monkeypatch, *MLP, "distill.teacher=teacher", *further)


def test_lora(monkeypatch):
    run(*MLP, *SHORT, "method=magnitude", "method.sparsity=0.5", out="half")
    assert_as_on_the_cpu(monkeypatch, *MLP, "start.run=half", "lora.rank=2")


def test_auto_takes_it_and_says_so(capsys):
    result = run_from_python(*MLP, *SHORT, "wandb.mode=disabled", "out=out")
    assert "Device: sim:0" in capsys.readouterr().out
    config = yaml.safe_load((result.path / "config.yaml").read_text())
    assert config["environment"]["device"] == "sim:0"
    assert next(result.model().parameters()).is_cpu
