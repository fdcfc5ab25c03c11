"""Small models, loops and comparisons that many tests share."""

import csv
import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from sparsetrain.config.group_files import groups
from sparsetrain.data import Dataset, TensorSplit
from sparsetrain.data.dataset import Normalisation
from sparsetrain.data.images.in_memory import Augmentation
from sparsetrain.run import main

ROOT = Path(__file__).parents[2]
RUN = [sys.executable, "-m", "sparsetrain.run"]


def mlp(seed=0, bias=True):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 12, bias=bias), nn.Tanh(), nn.Linear(12, 4, bias=bias))


def convnet(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        *(nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)),
    )


def batch(model, step=0):
    generator = torch.Generator().manual_seed(step)
    convolutional = any(isinstance(module, nn.Conv2d) for module in model.modules())
    inputs = torch.randn((16, 4, 5, 5) if convolutional else (16, 8), generator=generator)
    weight = next(model.parameters())
    return inputs.to(weight), torch.randint(4, (16,), generator=generator).to(weight.device)


def loss_of(model, step=0):
    inputs, labels = batch(model, step)
    return functional.cross_entropy(model(inputs), labels)


def train(model, optimizer, steps, first=0):
    for step in range(first, first + steps):

        def closure(step=step):
            optimizer.zero_grad()
            loss = loss_of(model, step)
            loss.backward()
            return loss

        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.1, "momentum": 0.9, **options})


def stored(module, key="weight"):
    return module.parametrizations[key].original


def coin_flips(tensor, seed=0):
    return torch.rand(tensor.shape, generator=torch.Generator().manual_seed(seed)) < 0.5


def same_bits(first, second):
    as_bytes = [
        each.detach().reshape(-1).contiguous().view(torch.uint8) for each in (first, second)
    ]
    return first.shape == second.shape and torch.equal(*as_bytes)


def assert_same_tensors(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not same_bits(first[name], second[name])] == []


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


TOY = ("data._target_=tests.support.toy_data", "train.batch_size=32", "train.epochs=3")
TOY_CONVNET = (*TOY, "model=resnet20", "model.depth=8", "model.width=0.25")


def run(*overrides, out="out"):
    """Run in this process, without wandb, and return the run folder."""
    assert main(["wandb.mode=disabled", *overrides, f"out={out}"]) == 0
    return Path(out)


def refusal(capsys, *overrides):
    capsys.readouterr()
    assert main(["wandb.mode=disabled", *overrides]) == 1
    return capsys.readouterr().err


def untimed(record):
    """Without the figures that differ from one run of a config to the next."""
    return {k: v for k, v in record.items() if not k.endswith(("_seconds", "_per_second"))}


def stages(folder):
    summary = json.loads((Path(folder) / "summary.json").read_text())
    return {stage["name"]: untimed(stage) for stage in summary["stages"]}


def rows(folder):
    lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [untimed(json.loads(line)) for line in lines]


def tensors(folder, stage="train", kind="weights"):
    return load_file(Path(folder) / "stages" / stage / f"{kind}.safetensors")


def assert_same_run(first, second):
    assert rows(first) == rows(second)
    assert stages(first) == stages(second)
    for stage in stages(first):
        for kind in ("weights", "masks"):
            assert_same_tensors(tensors(first, stage, kind), tensors(second, stage, kind))


def file_contents(folder):
    return {p: p.read_bytes() for p in Path(folder).rglob("*") if p.is_file() and p.name != ".lock"}


def start(command):
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for(condition, process, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, f"It ended early: {process.stderr.read()}"
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def served(handler):
    """The address of a loopback server. A path stands for a server of its files."""
    if isinstance(handler, Path):
        handler = partial(SimpleHTTPRequestHandler, directory=handler)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


#: A run of a second or so.
QUICK = (*TOY, "model.width=0.05", "train.steps=8", "train.backend=masked", "wandb.mode=disabled")
#: Every method that brings its own masks. `fixed` needs them given.
METHODS = [name for name in groups()["method"] if name != "fixed"]


def sheet(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def edit(path, change):
    """Apply `change` to the content of a JSON or YAML file."""
    path = Path(path)
    is_json = path.suffix == ".json"
    content = (json.loads if is_json else yaml.safe_load)(path.read_text())
    change(content)
    path.write_text((json.dumps if is_json else yaml.safe_dump)(content))
