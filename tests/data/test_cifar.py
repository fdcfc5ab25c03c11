import hashlib
import os
import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from torchvision.transforms import functional as transforms

from sparsetrain import UsageError, data
from sparsetrain.data.images.in_memory import Augmentation
from tests.support import run
from tests.support.processes import served
from tests.support.run_files import stages

PIXELS = np.random.default_rng(0).integers(256, size=(2, 3072), dtype=np.uint8)
NAMES = {10: [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"], 100: ["train", "test"]}


def python2_pickle(key):
    """As the official files are: protocol 2, with Python 2's byte strings and NumPy 1's names."""

    def text(value):
        return b"T" + struct.pack("<i", len(value)) + value

    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
    dtype += b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R" + (
        b"(K\x01K\x02M\x00\x0c\x86" + dtype + b"\x89" + text(PIXELS.tobytes()) + b"tb"
    )
    return b"\x80\x02}(" + text(b"data") + array + text(key.encode()) + b"](K\x03K\x07eu."


def write(folder, classes, layout):
    folder.mkdir(parents=True)
    key = "labels" if classes == 10 else "fine_labels"
    for name in NAMES[classes]:
        if layout == "binary":
            coarse = b"\1" if classes == 100 else b""
            records = [
                coarse + bytes([n]) + row.tobytes() for n, row in zip((3, 7), PIXELS, strict=True)
            ]
            (folder / f"{name}.bin").write_bytes(b"".join(records))
        elif layout == "python":
            (folder / name).write_bytes(python2_pickle(key))
        else:
            (folder / name).write_bytes(pickle.dumps({"data": PIXELS, key: [3, 7]}, layout))
    return folder


def test_the_sample_is_a_real_pickle():
    assert (pickle.loads(python2_pickle("labels"), encoding="bytes")[b"data"] == PIXELS).all()


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("layout", ["python", "binary", 2, 4, 5])
@pytest.mark.parametrize("root", ["above", "above/cifar-files", ".", "archive"])
def test_layouts(classes, layout, root):
    write(Path("above/cifar-files"), classes, layout)
    if root == "archive":
        shutil.make_archive(f"archive/cifar-{classes}-official", "gztar", "above")
    found = getattr(data, f"cifar{classes}")(root, download=False)
    assert (found.classes, len(found.train)) == (classes, 2 * (len(NAMES[classes]) - 1))
    assert found.test.labels.tolist() == [3, 7]
    assert found.test.images[1, 2, 4, 5] == PIXELS[1, 2 * 1024 + 4 * 32 + 5]


def test_a_pickle_runs_no_code():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    (write(Path("root"), 10, "python") / "data_batch_3").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(UsageError, match=r"data_batch_3.*mkdir, which was refused"):
        data.cifar10("root")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("layout", "file"), [("python", "test_batch"), ("binary", "test_batch.bin")]
)
def test_a_truncated_or_missing_file_is_named(layout, file):
    path = write(Path("root"), 10, layout) / file
    os.truncate(path, 4000)
    with pytest.raises(UsageError, match=f"{file} is truncated"):
        data.cifar10("root")
    path.unlink()
    with pytest.raises(UsageError, match="lacks test_batch"):
        data.cifar10("root")


@pytest.mark.slow
def test_download_and_a_short_lottery(tmp_path, monkeypatch):
    write(Path("files/cifar-10-batches-py"), 10, "python")
    archive = Path(shutil.make_archive("mirror/cifar-10-python", "gztar", "files"))
    md5 = hashlib.md5(archive.read_bytes()).hexdigest()
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "tgz_md5", md5)
    with served(tmp_path / "mirror") as url:
        run("+exp=lottery_cifar10", f"data.url={url}", "train.steps=20", "lottery.rounds=1")
    assert stages("out")["round_01"]["steps"] == 19
    assert stages("out")["round_01"]["sparsity"] == pytest.approx(0.2, abs=1e-5)


@pytest.mark.parametrize("reflect", [False, True])
def test_batched_augmentation_equals_torchvisions(reflect):
    images = torch.randint(256, (400, 3, 6, 8), dtype=torch.uint8)
    augmentation = Augmentation(2, flip=True, reflect=reflect)
    draws = augmentation.draw(400, torch.Generator().manual_seed(0))
    assert len(draws.unique(dim=1).T) == 2 * 5 * 5
    for image, ours, (flip, top, left) in zip(
        images, augmentation.apply(images, draws), draws.T, strict=True
    ):
        padded = transforms.pad(image, 2, padding_mode="reflect" if reflect else "constant")
        assert torch.equal(
            ours, transforms.crop(transforms.hflip(padded) if flip else padded, top, left, 6, 8)
        )
