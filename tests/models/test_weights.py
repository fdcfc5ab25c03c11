import argparse
import os
from pathlib import Path

import pytest
import torch
import torchvision
from safetensors.torch import save_file

from sparsetrain import UsageError, models
from sparsetrain.models.weights import fitted, read_weights
from tests.support import refusal, run
from tests.support.comparisons import assert_same_tensors
from tests.support.run_files import stages, tensors


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: prefixed(state, "module._orig_mod."),
        lambda state: {
            "epoch": 3,
            "args": argparse.Namespace(),
            "state_dict": prefixed(state, "net."),
        },
        lambda state: {"model": state, "optimizer": {"state": {}}},
    ],
)
def test_state_dicts_as_people_save_them(wrap):
    state = models.lenet5().state_dict()
    torch.save(wrap(state), "wéights 1.pth")
    assert_same_tensors(fitted(read_weights("wéights 1.pth"), models.lenet5()), state)


@pytest.mark.slow
def test_a_run_starts_from_a_file_and_is_known_by_its_content(capsys):
    trained = run("+exp=train", "train.steps=20", out="first")
    file = Path("first/stages/train/weights.safetensors")
    again = run("+exp=train", "train.epochs=0", f"model.weights={file}")
    assert_same_tensors(tensors(again), tensors(trained))
    assert stages(again)["train"]["test_accuracy"] == stages(trained)["train"]["test_accuracy"]
    run("+exp=train", "train.epochs=0", f"model.weights={file.rename('moved.bin')}")
    save_file(models.lenet_300_100().state_dict(), "moved.bin")
    message = refusal(capsys, "+exp=train", "train.epochs=0", "model.weights=moved.bin", "out=out")
    assert "inputs.weights" in message


def test_what_does_not_fit_is_named():
    other_classes = models.lenet5(classes=3).state_dict()
    with pytest.raises(UsageError, match=r"'fc2\.weight' has shape \(3, 500\).*new_classifier"):
        fitted(other_classes, models.lenet5())
    assert "fc2.weight" not in fitted(other_classes, models.lenet5(), new_classifier=True)
    with pytest.raises(UsageError, match=r"lacks fc3\.weight.*has extra conv1\.weight"):
        fitted(other_classes, models.lenet_300_100())
    with pytest.raises(UsageError, match="holds the model twice"):
        fitted(prefixed(other_classes, "a.") | prefixed(other_classes, "b."), models.lenet5())


def test_a_pickle_runs_no_code():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"state_dict": Payload()}, "weights.pt")
    with pytest.raises(UsageError, match="could run code"):
        read_weights("weights.pt")
    assert not Path("ran").exists()


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_a_truncated_file_is_named(save):
    save(models.lenet5().state_dict(), "weights")
    os.truncate("weights", 5000)
    with pytest.raises(UsageError, match="weights is truncated"):
        read_weights("weights")


def test_torchvision_weights_come_from_its_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    state = torchvision.models.squeezenet1_1().state_dict()
    file = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2]
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(state, tmp_path / "hub/checkpoints" / file)
    assert_same_tensors(read_weights("torchvision:DEFAULT", "squeezenet1_1"), state)
    with pytest.raises(UsageError, match="IMAGENET1K_V1"):
        read_weights("torchvision:IMAGENET1K_V9", "squeezenet1_1")
