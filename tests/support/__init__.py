"""The toy problem, and running it in this process."""

from pathlib import Path

import torch

from sparsetrain.config.group_files import groups
from sparsetrain.data import Dataset, TensorSplit
from sparsetrain.data.dataset import Normalisation
from sparsetrain.data.images.in_memory import Augmentation
from sparsetrain.run import main
from tests.support.small_models import convnet

ROOT = Path(__file__).parents[2]
TOY = ("data._target_=tests.support.toy_data", "train.batch_size=32", "train.epochs=3")
TOY_CONVNET = (*TOY, "model=resnet20", "model.depth=8", "model.width=0.25")
#: They make a run of a second or so, on any data.
QUICK_KEYS = ("model.width=0.05", "train.steps=8", "train.backend=masked", "wandb.mode=disabled")
QUICK = (*TOY, *QUICK_KEYS)
#: Every method that brings its own masks. `fixed` needs them given.
METHODS = [name for name in groups()["method"] if name != "fixed"]
#: Their sparsity is a share of the units or blocks, and they mask biases and norms too.
STRUCTURED = {"flap", "shortgpt"}


def deep_enough(name):
    """The keys that give a method on images blocks to drop, if it needs them."""
    return ("model=resnet20", "model.depth=14", "model.width=0.25") * (name == "shortgpt")


def toy_data(train: int = 200, test: int = 101, seed: int = 0):
    """Four classes of noisy 8×8 images, with augmentation. Configs name it as a `_target_`."""
    generator = torch.Generator().manual_seed(seed)
    tints = torch.rand(4, 4, 1, 1, generator=generator) * 150

    def split(count):
        labels = torch.randint(4, (count,), generator=generator)
        images = tints[labels] + 100 * torch.rand(count, 4, 8, 8, generator=generator)
        return TensorSplit(
            images.byte(), labels, Normalisation([0.5] * 4, [0.25] * 4), Augmentation(1, True)
        )

    return Dataset("toy", 4, split(train), split(test))


def toy_convnet():
    return convnet(torch.initial_seed())


def run(*overrides, out="out"):
    """Run in this process, without wandb, and return the run folder."""
    assert main(["wandb.mode=disabled", *overrides, f"out={out}"]) == 0
    return Path(out)


def refusal(capsys, *overrides):
    capsys.readouterr()
    assert main(["wandb.mode=disabled", *overrides]) == 1
    return capsys.readouterr().err
