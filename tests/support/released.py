"""What the first release is pinned by. tests/samples/release_1 holds what it gave for each."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import sparsetrain as st
from sparsetrain.data.images.idx import idx_bytes
from tests.support import ROOT
from tests.support.small_models import mlp, sgd

SAMPLES = ROOT / "tests/samples/release_1"


def pinned(name):
    return json.loads((SAMPLES / f"{name}.json").read_text(encoding="utf-8"))


def ramp(*shape):
    """Bytes that depend on no random generator, and so on no library's version."""
    return (np.arange(np.prod(shape)) * 7 % 251).astype(np.uint8).reshape(shape)


def write_every_dataset():
    """A few examples in the layout of each shipped dataset, under the working directory."""
    Path("idx").mkdir()
    for split in ("train", "t10k"):
        images, labels = torch.tensor(ramp(12, 28, 28)), torch.tensor(ramp(12) % 10)
        Path(f"idx/{split}-images-idx3-ubyte").write_bytes(idx_bytes(images))
        Path(f"idx/{split}-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    Path("cifar").mkdir()
    for name in (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch", "train", "test"):
        label_bytes = 2 if name in ("train", "test") else 1
        records = np.hstack([ramp(4, label_bytes) % 10, ramp(4, 3072)])
        Path(f"cifar/{name}.bin").write_bytes(records.tobytes())
    for split in ("train", "val"):
        for number, name in enumerate(("n01440764", "n01443537")):
            Path("images", split, name).mkdir(parents=True)
            for index, pixels in enumerate(ramp(2, 3, 8, 8, 3)[number]):
                Image.fromarray(pixels).save(f"images/{split}/{name}/{index}.png")


def sparsified(name):
    """A model, its optimizer and its Sparsifier under the named method, before any step."""
    model = mlp()
    optimizer = sgd(model)
    method = getattr(st.methods, name)(*(() if name in ("dense", "str") else (0.5,)))
    inputs = torch.ones(2, 8)
    options = {"example": inputs, "loss": lambda scored: scored(inputs).square().sum()}
    return model, optimizer, st.sparsify(model, optimizer, method, total_steps=20, **options)


def from_plain(value):
    """Rebuild a state from the form in which JSON holds it, so that the samples need no pickle."""
    if isinstance(value, dict) and "tensor" in value:
        return torch.tensor(value["tensor"], dtype=getattr(torch, value["dtype"]))
    if isinstance(value, dict):
        return {key: from_plain(item) for key, item in value["items"]}
    return [from_plain(item) for item in value] if isinstance(value, list) else value
