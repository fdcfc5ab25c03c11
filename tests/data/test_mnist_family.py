import gzip
import hashlib
import shutil
import struct
from pathlib import Path

import pytest
import torch
import torchvision

from sparsetrain import UsageError, data
from sparsetrain.data.images.mnist_family import EMBEDDED, FILES
from tests.support.processes import served

PIXELS = bytes(range(3 * 4 * 4))


def write(folder, name=lambda file: file, pack=lambda content: content):
    folder.mkdir(parents=True, exist_ok=True)
    images, labels = (
        struct.pack(">4I", 2051, 3, 4, 4) + PIXELS,
        struct.pack(">2I", 2049, 3) + b"\7\0\2",
    )
    for file, content in zip(FILES, (images, labels) * 2, strict=True):
        (folder / name(file)).write_bytes(pack(content))
    return folder


def test_the_embedded_data_is_what_torchvision_reads_from_its_files():
    raw = Path("FashionMNIST/raw")
    raw.mkdir(parents=True)
    for file in FILES:
        (raw / file).write_bytes(gzip.decompress((EMBEDDED / f"{file}.gz").read_bytes()))
    ours = data.fashion_mini()
    for split, count in ((ours.train, 10_000), (ours.test, 2_000)):
        theirs = torchvision.datasets.FashionMNIST(".", train=split is ours.train)
        assert len(split) == count
        assert torch.equal(split.images[:, 0], theirs.data)
        assert torch.equal(split.labels, theirs.targets)
    pixels = next(ours.train.batches([torch.arange(10_000)]))[0]
    assert (pixels.mean().item(), pixels.std().item()) == pytest.approx((0, 1), abs=0.01)
    assert "Zalando" in (EMBEDDED / "LICENSE").read_text()


def test_real_mnist(real_data):
    found = data.mnist(str(real_data), download=False)
    assert (len(found.train), len(found.test)) == (60_000, 10_000)
    assert found.test.labels[:5].tolist() == [7, 2, 1, 0, 4]


@pytest.mark.parametrize("place", ["", "MNIST/raw", "mnist", "raw", "sets/MNIST/raw"])
@pytest.mark.parametrize(
    "form",
    [
        {},
        {"name": lambda file: f"{file}.gz", "pack": gzip.compress},
        {"name": lambda file: f"{file}.gz".upper()},  # Unpacked by a browser.
        {"name": lambda file: file.replace("-idx", ".idx")},
    ],
)
def test_layouts(place, form):
    write(Path("my dätä") / place, **form)
    found = data.mnist("my dätä", download=False)
    assert found.train.images.flatten().tolist() == list(PIXELS)
    assert found.test.labels.tolist() == [7, 0, 2]


def test_one_dataset_never_passes_for_the_other():
    shutil.copytree(EMBEDDED, "flat")
    with pytest.raises(UsageError, match="holds fashion_mnist, not mnist"):
        data.mnist("flat")
    write(Path("root/MNIST/raw"))
    with pytest.raises(UsageError, match="holds no fashion_mnist files"):
        data.fashion_mnist("root", download=False)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-1],
        lambda content: content[:6],
        lambda content: b"<html>",
        lambda content: gzip.compress(content)[:-12],
        lambda content: struct.pack(">4I", 2051, 2**32 - 1, 2**16, 2**16) + PIXELS,
    ],
)
def test_a_damaged_file_is_named(damage):
    file = write(Path("root")) / FILES[2]
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UsageError, match=FILES[2]):
        data.mnist("root")


def test_download(tmp_path, monkeypatch):
    mirror = write(tmp_path / "mirror", lambda file: f"{file}.gz", gzip.compress)
    with served(mirror) as url:
        with pytest.raises(UsageError, match="checksum does not match"):
            data.mnist("root", url=url)
        assert not [path for path in Path("root").rglob("*ubyte*") if path.suffix != ".lock"]
        sums = [
            (file.name, hashlib.md5(file.read_bytes()).hexdigest()) for file in mirror.iterdir()
        ]
        monkeypatch.setattr(torchvision.datasets.MNIST, "resources", sums)
        monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [f"{url}/gone", url])
        assert len(data.mnist("root").train) == 3
    assert len(data.mnist("root", download=False).test) == 3


def test_a_validation_split_is_taken_out_of_training():
    whole = data.fashion_mini()
    for amount in (0.1, 1000):
        held = whole.holding_out(amount)
        assert (len(held.train), len(held.validation)) == (9000, 1000)
    images = torch.cat([held.train.images, held.validation.images])
    assert torch.equal(images.unique(dim=0), whole.train.images.unique(dim=0))
    with pytest.raises(UsageError, match="leaves some on both sides"):
        whole.holding_out(10_000)


def test_pixels_can_stay_between_0_and_1():
    root = str(EMBEDDED)
    split = data.fashion_mnist(root, download=False, mean=0, std=1).test
    ((pixels, _),) = split.batches([torch.arange(5)])
    torch.testing.assert_close(pixels, split.images[:5] / 255)
    with pytest.raises(UsageError, match=r"data\.std must be above 0"):
        data.fashion_mnist(root, download=False, std=0)
