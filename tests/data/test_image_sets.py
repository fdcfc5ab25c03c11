import os
import re
import shutil
import struct
import tarfile
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image
from torchvision import transforms

from sparsetrain import UsageError, data
from sparsetrain.base.preprocessing import Preprocessing
from sparsetrain.data.images import streaming
from tests.support import refusal, run
from tests.support.run_files import stages

WNIDS = ["n01440764", "n01443537", "n15075141"]  # ImageNet's classes 0, 1 and 999.


def save(path, size=(8, 8), shade=None, mode="RGB", kind="PNG", **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(zlib.crc32(path.name.encode())).integers(
        256, size=(*size[::-1], 3)
    )
    pixels = noise if shade is None else np.full_like(noise, shade)
    Image.fromarray(pixels.astype(np.uint8)).convert(mode).save(path, kind, **options)
    return path


def tree(root="root", splits=("train", "test"), classes=("ant", "bee", "cat"), **options):
    for split in splits:
        for name in classes:
            for index in range(2):
                save(Path(root, split, name, f"{name}{index}.png"), **options)
    return Path(root)


def everything(split, seed=None, pieces=1):
    batches = split.batches(torch.arange(len(split)).tensor_split(pieces), seed)
    return torch.cat([images for images, _ in batches])


def test_files_as_people_have_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    root = tree("mes données (v2)", classes=("ant", "cat"), shade=128)
    save(root / "train/bée/UPPER.JPG", (20, 9), 128, "CMYK", "JPEG")
    save(root / "train/bée/really_png.JPEG", (8, 8), 128, "LA")
    save(root / "train/bée/deeper/grey.bmp", (5, 30), 128, "L", "BMP")
    Image.fromarray(np.full((8, 8), 128 * 257, np.uint16)).save(root / "train/bée/deep.png")
    save(root / "test" / unicodedata.normalize("NFD", "bée") / "a.png", shade=128, mode="RGBA")
    shutil.rmtree(root / "test/ant")
    for stray in ("train/.DS_Store", "train/ant/._a.png", "train/ant/notes.txt", "test/docs/a.md"):
        (root / stray).parent.mkdir(exist_ok=True)
        (root / stray).write_text("stray")
    for hidden in ("train/.ipynb_checkpoints/a.png", "train/__MACOSX/a.png", "train/cover.png"):
        save(root / hidden)
    found = data.folder("~/mes données (v2)")
    assert found.train.labels.tolist() == [0, 0, 1, 1, 1, 1, 2, 2]
    assert found.test.labels.tolist() == [1, 2, 2]
    assert found.train.images.shape == (8, 3, 8, 8)
    assert (found.train.images.int() - 128).abs().max() <= 1
    run(
        "+exp=train", "data=folder", "data.root=~/mes données (v2)", "train.steps=2", out="~/é, b=c"
    )
    assert stages("é, b=c")["train"]["test_examples"] == 3


def test_val_is_the_test_split_unless_there_is_a_test_folder():
    assert data.folder(str(tree("a", ("Train", "val")))).validation is None
    assert len(data.folder(str(tree("b", ("train", "valid", "test")))).validation) == 6


@pytest.mark.parametrize("root", ["above", "above/set/train"])
def test_a_root_one_level_off_works(root):
    tree("above/set")
    assert len(data.folder(root).train) == 6


def test_small_images_are_decoded_once(monkeypatch):
    first = data.folder(str(tree()))
    with monkeypatch.context() as patch:
        patch.setattr(streaming, "read_rgb", None)
        assert torch.equal(data.folder("root").train.images, first.train.images)
    save("root/train/ant/ant0.png", shade=9)
    changed = data.folder("root")
    assert (changed.train.images[0] == 9).all()
    assert changed.fingerprint() != first.fingerprint()
    assert data.folder(shutil.move("root", "moved")).fingerprint() == changed.fingerprint()


def huge_png(path):
    content = bytearray(save(path).read_bytes())
    content[16:24] = struct.pack(">II", 12_000, 12_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path(path).write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: os.truncate("root/train/bee/bee1.png", 90), "bee1.png is truncated"),
        (lambda: Path("root/test/bee/x.jpg").touch(), "x.jpg is truncated"),
        (lambda: huge_png("root/train/ant/huge.png"), "huge.png is over the limit of 100,000,000"),
        (lambda: save("root/test/Bee/a.png"), "class 'Bee'.*Did you mean 'bee'"),
        (lambda: shutil.rmtree("root/test"), "no val or test folder"),
        (lambda: shutil.rmtree("root/train"), "no train folder.*train.epochs=0"),
        (lambda: shutil.rmtree("root"), "root does not exist"),
        (
            lambda: (shutil.move("root", "x"), shutil.make_archive("root/x", "zip", "x")),
            "x.zip: unpack",
        ),
        (lambda: (shutil.move("root", "x"), tree("root/a"), tree("root/b")), "several datasets"),
    ],
)
def test_faults_are_named_before_training(spoil, message, capsys):
    tree()
    spoil()
    error = refusal(capsys, "+exp=train", "data=folder", "data.root=root", "out=out")
    assert re.search(message, error)
    assert not Path("out").exists()


def test_streamed_evaluation_equals_torchvisions():
    paths = [
        save(f"root/val/{WNIDS[0]}/{i}.png", size) for i, size in enumerate([(301, 260), (99, 400)])
    ]
    found = data.imagenet("root", workers=0)
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    theirs = transforms.Compose(
        [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalise]
    )
    expected = torch.stack([theirs(Image.open(path)) for path in paths])
    torch.testing.assert_close(everything(found.test), expected)


def test_streamed_augmentation_depends_on_the_seed_alone():
    tree(splits=("train", "val"), classes=WNIDS, size=(40, 30))
    alone, with_workers = (data.imagenet("root", size=16, workers=n).train for n in (0, 2))
    assert torch.equal(everything(alone, seed=1), everything(with_workers, seed=1, pieces=3))
    assert not torch.equal(everything(alone, seed=1), everything(alone, seed=2))
    os.truncate(f"root/train/{WNIDS[1]}/{WNIDS[1]}1.png", 90)
    with pytest.raises(UsageError, match=r"^root\S+1\.png is truncated"):
        everything(with_workers, seed=1, pieces=3)


def test_imagenet_labels_go_by_name_even_without_a_training_split():
    found = data.imagenet(str(tree(splits=["val"], classes=WNIDS[1:])))
    assert (found.classes, found.test.labels.tolist()) == (1000, [1, 1, 999, 999])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "LOC_val_solution.csv",
            "ImageId,PredictionString\nv_2,{0} 1 2 3 4\nv_1,{2} 1 2 3 4 {2} 5 6 7 8\n",
        ),
        ("val.txt", "\ufeffv_1.JPEG 999\r\nv_2.JPEG 0\r\n\r\n"),
        ("imagenet_2012_validation_synset_labels.txt", "{2}\n{0}\n"),
        ("ILSVRC2012_validation_ground_truth.txt", "1\n2\n"),
    ],
)
def test_a_flat_validation_folder(name, text):
    for index in (1, 2):
        save(f"root/val/v_{index}.JPEG")
    with pytest.raises(UsageError, match="needs a label file"):
        data.imagenet("root")
    Path("root", name).write_text(text.format(*WNIDS), encoding="utf-8")
    if "ground_truth" in name:
        with pytest.raises(UsageError, match=r"meta\.mat"):
            data.imagenet("root")
        synsets = np.array(
            [(1, WNIDS[2]), (2, WNIDS[0])], [("ILSVRC2012_ID", object), ("WNID", object)]
        )
        scipy.io.savemat("root/meta.mat", {"synsets": synsets})
    listing = data.imagenet("root").test.listing
    labels = {Path(listing.path(i)).name: int(listing.labels[i]) for i in range(2)}
    assert labels == {"v_1.JPEG": 999, "v_2.JPEG": 0}
    save("root/val/v_3.JPEG")
    with pytest.raises(UsageError, match=r"v_3\.JPEG|2 labels for 3 images"):
        data.imagenet("root")


@pytest.mark.slow
def test_the_imagenet_lottery_takes_real_steps():
    tree(splits=["train"], classes=WNIDS, size=(40, 30))
    tree(splits=["val"], classes=WNIDS, size=(30, 40))
    short = ("train.steps=5", "lottery.rounds=1", "train.batch_size=3", "optim.lr=0.001")
    run("+exp=lottery_imagenet", "data.root=root", "data.size=32", "model=resnet18", *short)
    assert stages("out")["round_01"]["steps"] == 4


@pytest.mark.slow
def test_pretrained_resnet18_scores_as_under_torchs_own_pruning(real_data, tmp_path):
    with tarfile.open(real_data / "imagenet-sample.tar.xz") as archive:
        archive.extractall(tmp_path / "sample", filter="data")
    evaluate = (
        "+exp=train",
        "data=imagenet",
        "data.root=sample",
        "model=resnet18",
        "train.epochs=0",
    )
    evaluate += ("model.weights=hf:timm/resnet18.a1_in1k",)
    pruned = stages(run(*evaluate, "method=magnitude", "method.sparsity=0.5"))["train"]
    assert pruned["test_accuracy"] == pytest.approx(0.362, abs=0.005)
    assert pruned["test_top5_accuracy"] > pruned["test_accuracy"]


@pytest.mark.parametrize("shape", [(60, 40), (40, 40)])
@pytest.mark.parametrize(
    ("size", "resize", "squashes"),
    [(32, 32, True), (32, 32, False), (32, 40, False), (32, 36, True), (112, 128, False)],
)
def test_small_images_are_cut_as_pretrained_weights_expect(shape, size, resize, squashes):
    root = tree(size=shape)
    wanted = Preprocessing(size, resize, "bilinear", (0.2, 0.5, 0.7), (0.3, 0.2, 0.4), squashes)
    reference = transforms.Compose(
        [
            transforms.Resize((resize, resize) if squashes else resize),
            transforms.CenterCrop(size),
            transforms.ToTensor(),
            transforms.Normalize(wanted.mean, wanted.std),
        ]
    )
    expected = torch.stack([reference(Image.open(p)) for p in sorted(root.glob("test/*/*"))])
    some = torch.tensor([4, 1, 2])
    split = data.folder("root", workers=0).test.subset(some).preprocessed(wanted)
    torch.testing.assert_close(everything(split), expected[some], atol=0.03, rtol=0)
    assert split.labels.tolist() == [2, 0, 1]
    assert everything(split, seed=0).shape == (3, 3, size, size)


def test_the_central_square_may_be_scaled_instead():
    tree(size=(60, 40))
    held = data.folder("root", fit_to_weights=False).test
    split = held.preprocessed(Preprocessing(40, 48, "bilinear", (0.0,) * 3, (1.0,) * 3, True))
    middle = np.array(Image.open("root/test/ant/ant0.png"))[:, 10:50] / np.float32(255)
    torch.testing.assert_close(everything(split)[0], torch.from_numpy(middle).permute(2, 0, 1))
    assert split.fingerprint() == held.fingerprint()


def test_a_test_folder_without_labels_is_passed_over_for_val():
    save(tree(splits=("train", "valid")) / "test/1.png")
    found = data.folder("root")
    assert (len(found.test), found.validation) == (6, None)
    assert "root/test is passed over" in found.note
    shutil.rmtree("root/valid")
    with pytest.raises(UsageError, match=r"no labels\. .* make a val folder"):
        data.folder("root")
