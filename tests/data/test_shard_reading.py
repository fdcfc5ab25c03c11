"""Shards give the batches of a folder, are indexed once, and resume exactly."""

import multiprocessing
import os
import pickle
import shutil
import time
from pathlib import Path

import pytest
import torch
from PIL import Image

from sparsetrain import UsageError, data
from sparsetrain.base.preprocessing import Preprocessing
from sparsetrain.config.composing import compose_config
from sparsetrain.data.images import scanning
from sparsetrain.data.images.class_names import imagenet_classes
from sparsetrain.data.images.shards import indexing
from sparsetrain.errors import SparsetrainWarning
from sparsetrain.run import main
from tests.support import QUICK_KEYS, refusal, run
from tests.support.forked_ranks import run_ranks
from tests.support.run_files import assert_same_run, stages
from tests.support.shards import picture, samples, write_shards, write_tar
from tests.support.trainers import interrupt

WNIDS = [imagenet_classes()[number] for number in (0, 217, 999)]
SMALL = ("+exp=train", *QUICK_KEYS, "data.size=8", "data.workers=0", "train.batch_size=4")


def write_both_ways(classes=WNIDS, **options):
    """The same images in `folders` and in `root`, whose shards are of uneven lengths."""
    for split, first, each in (("train", 0, 4), ("val", 20, 2)):
        members = []
        for number in range(3 * each):
            name, image = classes[number // each], picture(first + number, "jpeg", **options)
            (folder := Path("folders", split, name)).mkdir(parents=True, exist_ok=True)
            (folder / f"{number:02}.jpg").write_bytes(image)
            members += [(f"{name}_{number}.jpg", image), (f"{name}_{number}.cls", number // each)]
        write_tar(f"root/{split}-0.tar", members[:10])
        write_tar(f"root/{split}-1.tar", members[10:])


def assert_same_batches(first, second, seed):
    order = torch.randperm(len(first)).split(4)
    for ours, theirs in zip(first.batches(order, seed), second.batches(order, seed), strict=True):
        assert all(map(torch.equal, ours, theirs))


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


def test_imagenet_as_shards_gives_what_it_gives_as_folders():
    write_both_ways(exif=turned())
    packed = data.shards("root", size=8, workers=2).holding_out(2)
    loose = data.imagenet("folders", size=8, workers=0).holding_out(2)
    assert packed.class_names == loose.class_names == WNIDS
    for ours, theirs in zip(packed.splits().values(), loose.splits().values(), strict=True):
        assert_same_batches(ours, theirs, seed=3)
        assert torch.equal(ours.example_digests(), theirs.example_digests())
    wanted = Preprocessing(6, 9, "bicubic", (0.5,) * 3, (0.2,) * 3)
    copied = pickle.loads(pickle.dumps(packed.test))  # As a spawned worker gets it.
    assert_same_batches(copied.preprocessed(wanted), loose.test.preprocessed(wanted), seed=None)


def test_other_photos_are_turned_upright_as_in_folders():
    write_both_ways(["ant", "bee", "cat"], exif=turned())
    packed = data.shards("root", size=100, flip=False, workers=0)
    assert_same_batches(packed.train, data.folder("folders", 100, flip=False, workers=0).train, 1)


def test_the_fingerprint_follows_the_samples_and_not_their_files():
    before = data.shards(write_shards()).fingerprint_by_name()
    write_tar("other/train.tar", samples(0, [0, 1, 2] * 2))
    shutil.copy("root/val-0.tar", "other")
    assert data.shards("other").fingerprint_by_name() == before
    for changed in (samples(0, [0, 1, 2, 0, 2, 1]), samples(10, [0, 1, 2] * 2)):
        write_tar("other/train.tar", changed)
        assert data.shards("other").fingerprint_by_name() != before


@pytest.fixture
def indexed_shards(monkeypatch):
    """Returns the names of the shards that any process has indexed since it was last called."""
    index_of, log = indexing._index_of, Path("indexed")  # noqa: SLF001

    def logged(file, shard, keys):
        with log.open("a") as lines:
            print(shard.name, file=lines)
        time.sleep(0.02)  # So that processes which start together do overlap.
        return index_of(file, shard, keys)

    def taken():
        names = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return sorted(names)

    monkeypatch.setattr(indexing, "_index_of", logged)
    return taken


def at_once(count, function, *arguments):
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=function, args=arguments) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * count


def test_each_shard_is_indexed_by_one_process_and_again_only_when_it_changes(indexed_shards):
    names = sorted(os.listdir(write_shards()))  # noqa: PTH208
    at_once(3, data.shards, "root")
    assert indexed_shards() == names == sorted(os.listdir("root"))  # noqa: PTH208
    data.shards(str(Path("root").absolute()), train="train-1.tar", size=32)
    assert indexed_shards() == []
    before = Path("root/train-1.tar").stat()
    write_tar("root/train-1.tar", samples(3, [2, 2, 1]))
    os.utime("root/train-1.tar", ns=(before.st_atime_ns, before.st_mtime_ns))  # As cp -p does.
    assert data.shards("root").train.labels.tolist() == [0, 1, 2, 2, 2, 1]
    assert indexed_shards() == ["train-1.tar"]


def test_workers_make_the_same_index_and_report_a_fault_plainly(monkeypatch):
    alone = data.shards(write_shards(), cache="first")
    monkeypatch.setattr(indexing, "_BYTES_WORTH_WORKERS", 0)
    assert data.shards("root", workers=2, cache="second").fingerprint() == alone.fingerprint()
    os.truncate("root/train-1.tar", 2000)
    with pytest.raises(UsageError, match=r"^root/train-1\.tar is truncated"):
        data.shards("root", workers=2, cache="third")


def test_a_cache_that_is_damaged_or_cannot_be_written_changes_no_result():
    expected = data.shards(write_shards(), cache="cache").fingerprint()
    for index in Path("cache").glob("*.safetensors"):
        index.write_bytes(index.read_bytes()[:-1] + b"\7")
    assert data.shards("root", cache="cache").fingerprint() == expected
    with pytest.warns(SparsetrainWarning, match=r"Set data\.cache"):
        assert data.shards("root", cache="root/val-0.tar/cache").fingerprint() == expected


def test_a_shard_that_changes_during_a_run_is_not_read_at_its_old_offsets():
    split = data.shards(write_shards(), size=8).train
    write_tar("root/train-1.tar", samples(10, range(3)))
    with pytest.raises(UsageError, match=r"train-1\.tar has changed since it was indexed"):
        next(split.batches([torch.arange(6)]))


def test_an_image_that_breaks_off_is_named_when_it_is_decoded():
    write_shards()
    write_tar("root/train-2.tar", [("a/b.cls", 0), ("a/b.png", picture(9)[:200])])
    with pytest.raises(UsageError, match=r"^a/b\.png in root/train-2\.tar is truncated"):
        next(data.shards("root", size=8).train.batches([torch.arange(7)]))


def test_shards_take_the_recipe_of_imagenet():
    for experiment in ("train", "lottery_imagenet", "papers/evci2020_resnet50"):
        ours, theirs = (
            compose_config([f"+exp={experiment}", f"data={name}"])
            for name in ("shards", "imagenet")
        )
        assert ours.pop("data")["size"] == theirs.pop("data")["size"]
        assert ours == theirs


@pytest.mark.slow
def test_a_run_on_shards_resumes_to_the_bits_of_one_on_folders(monkeypatch, capsys):
    write_both_ways()
    line = (*SMALL, "method=set", "optim.lr=0.01")
    run(*line, "data=imagenet", "data.root=folders", out="folders_run")
    interrupt(monkeypatch, [*line, "data=shards", "data.root=root", "out=out"], at=4)
    run(*line, "data=shards", f"data.root={shutil.move('root', 'moved')}", "data.workers=2")
    assert_same_run("out", "folders_run")
    leaking = ("data=shards", "data.root=moved", "data.test=../copy.tar", "out=leak")
    shutil.copy("moved/train-0.tar", "copy.tar")
    assert "are training examples too" in refusal(capsys, *line, *leaking)


@pytest.mark.slow
def test_two_ranks_train_on_shards_as_on_folders():
    write_both_ways()
    run_ranks(2, main, [*SMALL, "data=shards", "data.root=root", "out=packed"])
    run_ranks(2, main, [*SMALL, "data=imagenet", "data.root=folders", "out=loose"])
    assert_same_run("packed", "loose")
    assert stages("packed")["train"]["test_examples"] == 6


def test_a_large_folder_is_listed_by_one_process_until_it_changes(monkeypatch):
    write_both_ways()
    Path("folders/train/notes.txt").touch()
    (unnamed := Path("folders/train", WNIDS[0], "no_ending")).touch()
    fresh = data.imagenet("folders")
    monkeypatch.setattr(scanning, "_FEWEST_REMEMBERED", 0)
    monkeypatch.setattr(scanning, "_SETTLED_SECONDS", 0.02)
    scanned, log = scanning._scanned, Path("listed")  # noqa: SLF001

    def logged(split):
        with log.open("a") as lines:
            print(split.name, file=lines)
        return scanned(split)

    monkeypatch.setattr(scanning, "_scanned", logged)
    time.sleep(0.03)
    at_once(3, data.imagenet, "folders")
    again = data.imagenet("folders")
    assert (again.fingerprint(), again.note) == (fresh.fingerprint(), fresh.note)
    assert log.read_text().split() == ["train", "val"]
    unnamed.write_bytes(picture(50))
    time.sleep(0.03)
    assert len(data.imagenet("folders").train) == 13
    Path("folders/train", WNIDS[2], "new.png").write_bytes(picture(51))
    assert data.imagenet("folders").train.labels.bincount().tolist() == [5, 4, 5]
