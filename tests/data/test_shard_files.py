"""Shards as people have them are found and read whole, or refused by name before training."""

import gzip
import json
import os
import random
import shutil
import tarfile
from pathlib import Path

import pytest

from sparsetrain import UsageError, data
from sparsetrain.config.composing import compose_config
from sparsetrain.data.digests import digest
from sparsetrain.data.images.shards.patterns import expanded
from tests.support.shards import picture, samples, write_shards, write_tar


def pictures_in(split):
    """Which picture each example is."""
    numbers = {digest(picture(number)): number for number in range(40)}
    return [numbers[value] for value in split.example_digests().tolist()]


def assert_clean(found):
    assert (pictures_in(found.train), pictures_in(found.test)) == ([0, 1, 2, 3, 4, 5], [6, 7, 8])
    assert (found.train.labels.tolist(), found.test.labels.tolist()) == ([0, 1, 2] * 2, [0, 1, 2])


def write_info(train=("train-0.tar", "train-1.tar"), lengths=(3, 3), **more):
    splits = {
        "train": {"filenames": train, "shard_lengths": lengths, "num_samples": sum(lengths)},
        "validation": {"filenames": ["val-0.tar"], "shard_lengths": [3], "num_samples": 3},
    }
    Path("root/_info.json").write_text(json.dumps({"splits": splits, **more}))


@pytest.mark.parametrize(
    "names",
    [
        "imagenet1k-train-0000.tar imagenet1k-train-0001.tar imagenet1k-validation-00.tar",
        "train/0.tar train/1.tar test/0.tar",
        "Train/shards/a.tar Train/shards/b.tar val_shards/a.tar",
        "my_test-train-1.tar my_test-train-2.tar my_test-valid.tar",
        "train-00000-of-00002.tar train-00001-of-00002.tar test-00000-of-00001.tar",
        "train-1.tar train-2.tar val-0.tar",
        "train_0.tar train_1000.tar val_0.tar",
        "données/été-train-0.tar données/été-train-1.tar données/été-val-0.tar",
    ],
)
def test_splits_are_known_by_the_names_of_shards_or_of_their_folders(names):
    *train, val = names.split()
    write_shards(train, [val], "root [1] {a}")
    assert_clean(data.shards("root [1] {a}"))


def test_shards_are_in_the_order_of_their_numbers():
    write_shards([f"train/{number}.tar" for number in range(11)])
    assert pictures_in(data.shards("root").train) == list(range(33))


def test_with_val_and_test_shards_val_is_for_validation():
    found = data.shards(write_shards(["train.tar"], ["val.tar", "test.tar"]))
    assert (pictures_in(found.validation), pictures_in(found.test)) == ([3, 4, 5], [6, 7, 8])


@pytest.mark.parametrize(
    "keys",
    [
        {"root": "root/train"},
        {"root": "."},
        {"root": "root/*/*.tar"},
        {"root": "root/**/*.tar"},
        {"root": "root/{train/{0..1},val/0}.tar"},
        {"root": "root/train/{0..1}.tar::root/val/0.tar"},
        {"root": "root/train/{0..1}.tar"},
        {"root": "root", "train": ["train/0.tar", "train/1.tar"]},
        {"train": "root/train", "test": "root/val/?.tar"},
    ],
)
def test_a_folder_nearby_or_a_pattern_names_the_shards(keys):
    write_shards(["train/0.tar", "train/1.tar"], ["val/0.tar"])
    assert_clean(data.shards(**keys))


def test_braces_are_expanded_as_by_a_shell():
    assert expanded("a{08..10}{x,y{1..2}}") == [
        f"a{number}{end}" for number in ("08", "09", "10") for end in ("x", "y1", "y2")
    ]
    assert expanded("{9..10}") == ["9", "10"]


def test_a_pattern_reaches_the_config_unless_the_shell_has_expanded_it():
    config = compose_config(["data=shards", "data.train={0..1}.tar", "data.test=v-{a,b}.tar"])
    assert (config["data"]["train"], config["data"]["test"]) == ("{0..1}.tar", "v-{a,b}.tar")
    with pytest.raises(UsageError, match="Put the pattern in quotes"):
        compose_config(["data=shards", "data.test=v-0.tar", "data.test=v-1.tar"])


def test_shards_without_a_split_are_named_or_have_some_held_out():
    write_shards([f"{number}.tar" for number in range(2)], ["2.tar"])
    assert_clean(data.shards("root", test="2.tar"))
    with pytest.raises(UsageError, match=r"in both data\.train and data\.test"):
        data.shards("root", train="*.tar", test="2.tar")
    found = data.shards("root")
    assert sorted(pictures_in(found.train) + pictures_in(found.test)) == list(range(9))
    assert "held out" in found.note


def test_hugging_faces_cache_is_read_through_its_links():
    write_shards(root="hub/blobs")
    (snapshot := Path("hub/snapshots/0a1b")).mkdir(parents=True)
    for number, blob in enumerate(sorted(Path("hub/blobs").iterdir())):
        blob.rename(blob.with_name(f"f{number}"))
        (snapshot / blob.name).symlink_to(f"../../blobs/f{number}")
    assert_clean(data.shards("hub"))
    Path("hub/blobs/f1").unlink()
    with pytest.raises(UsageError, match=r"train-1\.tar leads to .* does not exist"):
        data.shards("hub")


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ("train-0.tar train-2.tar", r"train-1\.tar is missing, going by the numbers"),
        ("train-000.tar train-003.tar", r"train-001\.tar is missing, as are 1 more"),
        ("train-5.tar train-6.tar", r"train-1\.tar is missing"),
        ("train-0-of-3.tar train-1-of-3.tar", r"train-2-of-3\.tar is missing"),
        ("train-0.tar train-1.tar.part", "download that has not finished"),
        ("train-0.tar train-0.tar.aria2", "download that has not finished"),
        ("train-0.tar extra-0.tar", r"extra-0\.tar does not say its split"),
        ("train_val-0.tar", r"train_val-0\.tar does not say its split"),
        ("train-and-val/0.tar", r"0\.tar does not say its split"),
        ("a10-train-0.tar a100-train-0.tar", "two datasets"),
        ("train/0.tar train/val-0.tar", "say other splits"),
    ],
)
def test_a_set_of_shards_that_is_not_whole_or_not_one_is_refused(train, message):
    with pytest.raises(UsageError, match=message):
        data.shards(write_shards(train.split()))


def test_the_info_file_says_which_shards_and_how_many_samples_there_should_be():
    write_shards()
    write_info(name="pets")
    assert_clean(found := data.shards("root"))
    assert found.name == "pets"
    write_info(lengths=(3, 4))
    with pytest.raises(UsageError, match=r"train-1\.tar has 3 samples, but \S+ says 4"):
        data.shards("root")
    write_info("train-{0..1}.tar", lengths=(7,))
    with pytest.raises(UsageError, match=r"train shards have 6 samples, but \S+ says 7"):
        data.shards("root")
    write_info([f"train-{number}.tar" for number in range(3)], (3, 3, 3))
    for root in ("root", "root/*.tar"):
        with pytest.raises(UsageError, match=r"train-2\.tar is missing, going by \S+_info\.json"):
            data.shards(root)
    assert_clean(data.shards("root", train="train-{0..1}.tar"))
    with pytest.raises(UsageError, match=r"train-2\.tar does not exist"):
        data.shards("root", train="train-{0..2}.tar")


def test_the_validation_shards_may_be_fetched_alone_but_not_the_training_ones():
    write_shards()
    write_info()
    Path("root/val-0.tar").rename("val-0.tar")
    with pytest.raises(UsageError, match="shards to score on, and none of them is there"):
        data.shards("root")
    for shard in Path("root").glob("train*"):
        shard.unlink()
    Path("val-0.tar").rename("root/val-0.tar")
    found = data.shards("root")
    assert (found.train, pictures_in(found.test)) == (None, [6, 7, 8])


def test_clip_benchmarks_count_of_shards_is_checked():
    write_shards(["train/0.tar", "train/1.tar"], ["test/0.tar"])
    Path("root/train/nshards.txt").write_text("3\n")
    with pytest.raises(UsageError, match=r"train/2\.tar is missing, going by \S+nshards\.txt"):
        data.shards("root")


def test_what_else_lies_beside_the_shards_is_passed_over():
    write_shards()
    for name in ("._train-0.tar", "train-0.tar.gz", "devkit.tar.gz", "train-1.tar.part", "a.md"):
        Path("root", name).write_bytes(b"other")
    write_tar("root/train-2.tar", [])
    assert_clean(data.shards("root"))


@pytest.mark.parametrize(
    ("root", "message"),
    [
        (None, r"Set data\.root"),
        ("nowhere", "nowhere does not exist"),
        ("nowhere/*.tar", "No file matches"),
        ("pipe:cat a.tar", "not addresses or pipes"),
        ("images", "use data=imagenet or data=folder"),
        (".", "several datasets"),
    ],
)
def test_a_root_without_one_set_of_shards_is_refused(root, message):
    Path("images/train/cat").mkdir(parents=True)
    write_shards(root="first")
    write_shards(root="second")
    with pytest.raises(UsageError, match=message):
        data.shards(root)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (gzip.compress, "is compressed.* gunzip"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda _: b"Access to this dataset is restricted.", "no tar file.*Access to"),
        (lambda _: b"", "is empty"),
        (lambda whole: whole + whole, "joined by cat"),
        (lambda whole: whole[:2048] + bytes(1024) + whole[3072:], "partly downloaded"),
        (lambda whole: whole[:2048] + bytes(100_000), "partly downloaded"),
    ],
)
def test_a_damaged_shard_is_named_with_the_cause(damage, message):
    shard = Path(write_shards(), "train-1.tar")
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(UsageError, match=rf"train-1\.tar .*{message}"):
        data.shards("root")


def test_a_shard_that_is_cut_anywhere_is_refused():
    shard = Path(write_shards(), "train-1.tar")
    whole = shard.read_bytes()
    for length in range(len(whole.rstrip(b"\0")), 300, -171):
        for cut in {length, length // 512 * 512} - {0}:
            shard.write_bytes(whole[:cut])
            with pytest.raises(UsageError, match=r"train-1\.tar is truncated"):
                data.shards("root")


def entry(name, kind, target=""):
    made = tarfile.TarInfo(name)
    made.type, made.linkname = kind, target
    return made


@pytest.mark.parametrize("tar_format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("./a.b/c/{}.JPEG", "a.b/c/{}.cls"),
        ("photo.v{}.jpeg", "photo.v{}.CLS"),
        ("photo.v{}.jpg", "photo.v{}.jpg.cls"),
        ("{}.input.webp", "{}.output.cls"),
        ("home/.cache/猫{}/" + "x" * 120 + ".png", "home/.cache/猫{}/" + "x" * 120 + ".cls"),
    ],
)
def test_members_are_paired_by_key_in_any_order(image, label, tar_format):
    members = [(image.format(n), picture(n)) for n in range(6)]
    others = [(label.format(n), n % 3) for n in range(6)]
    others += [("._0.png", b"\0\5\x16\7"), ("__MACOSX/0.cls", b"\0"), (".DS_Store", b"\0")]
    others += [("README.txt", "Pets\nand more"), entry("a.b", tarfile.DIRTYPE)]
    draw = random.Random(0)
    for member in others:
        members.insert(draw.randint(0, len(members)), member)
    write_tar("root/train.tar", members, tar_format)
    write_tar("root/val.tar", samples(6, range(3)))
    assert_clean(data.shards("root"))


def test_a_hard_link_has_its_targets_content():
    write_shards(["train-0.tar", "unused.tar"])
    links = [entry(f"{n + 3}.cls", tarfile.LNKTYPE, f"{n}.cls") for n in range(3)]
    write_tar("root/train-0.tar", [*samples(0, range(3)), *links, *samples(3, range(3))[1::2]])
    Path("root/unused.tar").unlink()
    assert_clean(data.shards("root"))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("9.cls", 1)], r"sample 9 in \S+ has no image, but only \.cls"),
        ([("9.png", picture(9))], r"9\.png in \S+train-1\.tar has no label in \.cls.* 1 of the 7"),
        ([("9.cls", 1), ("9.png", b"")], r"9\.png in \S+ is truncated, corrupt or no image"),
        (samples(3, [1]), r"holds 3\.cls twice"),
        ([("3.seg.png", picture(9))], r"two images of one sample.*data\.image_key=png"),
        ([entry("9.png", tarfile.SYMTYPE, "3.png")], "tar --dereference"),
        (samples(0, [0]), r"0\.png in \S+train-0\.tar is in \S+train-1\.tar too"),
    ],
)
def test_a_sample_that_is_not_whole_or_not_single_is_named(members, message):
    write_shards()
    write_tar("root/train-1.tar", [*samples(3, range(3)), *members])
    with pytest.raises(UsageError, match=message):
        data.shards("root")


def test_one_of_several_images_is_chosen_and_keys_may_start_anew_in_each_shard():
    for place, name in enumerate(("train-0", "train-1", "val-0")):
        parts = {"seg.png": lambda _: picture(20), "png": picture, "cls": lambda n: n % 3}
        members = [(f"{n}.{end}", of(3 * place + n)) for n in range(3) for end, of in parts.items()]
        write_tar(f"root/{name}.tar", members)
    assert_clean(data.shards("root", image_key="png"))


def test_a_shard_that_was_copied_is_refused():
    shutil.copy(Path(write_shards(), "train-1.tar"), "root/train-1 (1).tar")
    with pytest.raises(UsageError, match="3 of the 9 samples are such copies"):
        data.shards("root")


@pytest.mark.skipif(shutil.which("tar") is None, reason="needs tar")
def test_a_shard_from_the_tar_command_is_read():
    write_shards()
    with tarfile.open("root/val-0.tar") as archive:
        archive.extractall("files", filter="data")
    assert os.system("tar -cf root/val-0.tar -C files .") == 0
    test = data.shards("root").test
    assert sorted(zip(pictures_in(test), test.labels.tolist(), strict=True)) == [
        (6, 0),
        (7, 1),
        (8, 2),
    ]
