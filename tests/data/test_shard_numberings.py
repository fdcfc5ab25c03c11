"""Splits that number their classes in different ways are matched by name, or refused."""

import json
from pathlib import Path

import pytest

from sparsetrain import UsageError, data
from sparsetrain.data.images.class_names import imagenet_classes
from tests.support.shards import picture, samples, write_labelled, write_tar

ANIMALS = ["ant", "bee", "cat"]


def write_split(folder, labels, names=None, file="classes.txt"):
    write_tar(f"{folder}/0.tar", samples(100 * len(list(Path().rglob("*.tar"))), labels))
    if names:
        text = json.dumps({"classes": names}) if file.endswith("json") else "\n".join(names)
        Path(folder, file).write_text(text)


def write_named(train, val, key="{number}", member=None):
    """Each split has pairs of a label and a name, which goes into the key or another member."""
    for split, first, pairs in (("train", 0, train), ("val", 100, val)):
        members = []
        for number, (label, name) in enumerate([*pairs] * 2, first):
            stem = key.format(split=split, name=name, number=number)
            ends = {"png": picture(number)} | (member(label, name) if member else {"cls": label})
            members += [(f"{stem}.{ending}", content) for ending, content in ends.items()]
        write_tar(f"root/{split}-0.tar", members)


def scored_names(found):
    return [found.class_names[label] for label in found.test.labels.tolist()]


@pytest.mark.parametrize("file", ["classes.txt", "_info.json"])
@pytest.mark.parametrize("names", [["ant", "cat"], ["cat", "ant", "bee"], ANIMALS])
def test_each_splits_file_of_classes_is_matched_by_name(names, file):
    write_split("root/train", range(3), ANIMALS, file)
    write_split("root/val", range(len(names)), names, file)
    for found in (data.shards("root"), data.shards(train="root/train", test="root/val")):
        assert (found.class_names, found.train.labels.tolist()) == (ANIMALS, [0, 1, 2])
        assert scored_names(found) == names


def test_shards_from_unrelated_folders_go_by_their_own_files():
    write_split("a", range(3), ANIMALS)
    write_split("b", range(2), ["cat", "ant"])
    assert data.shards(train="a", test="b").test.labels.tolist() == [2, 0]
    Path("order").write_text("bee\ncat\nowl\nant")
    found = data.shards(train="a", test="b", labels="order")
    assert (found.train.labels.tolist(), found.test.labels.tolist()) == ([3, 0, 1], [1, 3])


def test_a_splits_file_comes_before_the_datasets():
    write_labelled([0, 1, 2], [0, 1])
    Path("root/classes.txt").write_text("\n".join(ANIMALS))
    Path("root/val_classes.txt").write_text("ant\ncat")
    assert scored_names(data.shards("root")) == ["ant", "cat"]


def test_a_split_that_lacks_its_last_class_counts_from_one_as_the_others_do():
    write_split("root/train", [1, 2, 3], ANIMALS)
    write_split("root/val", [1, 2], ["cat", "ant", "bee"])
    assert scored_names(data.shards("root")) == ["cat", "ant"]


def test_files_that_cannot_be_matched_are_refused():
    write_split("root/train", range(3), ANIMALS)
    write_split("root/val", range(2), ["ant", "cats"])
    with pytest.raises(UsageError, match=r"class 'cats', which \S+ lacks. Did you mean 'cat'"):
        data.shards("root")
    write_split("root/test", range(2))
    with pytest.raises(UsageError, match=r"nothing says which holds for root.test"):
        data.shards("root")


def test_a_list_of_each_images_label_is_no_file_of_classes():
    write_split("root/train", [0, 1], ["0.png 0", "1.png 1"], "labels.txt")
    write_split("root/val", [1], ["100.png 1"], "labels.txt")
    assert scored_names(data.shards("root")) == ["1"]


@pytest.mark.parametrize(
    ("key", "member"),
    [
        ("{name}/{number}", None),
        ("{split}/{name}/images/{number}", None),
        ("{name}_{number}", None),
        (
            "{number}",
            lambda label, name: {"json": json.dumps({"label": label, "class_name": name})},
        ),
        ("{number}", lambda label, name: {"cls": label, "json": json.dumps({"category": name})}),
        ("{number}", lambda label, name: {"cls": label, "txt": name}),
    ],
)
def test_names_in_the_shards_show_that_a_split_was_numbered_anew(key, member):
    write_named(enumerate(ANIMALS), [(0, "ant"), (2, "cat")], key, member)
    assert data.shards("root").test.labels.tolist() == [0, 2, 0, 2]
    write_named(enumerate(ANIMALS), [(0, "ant"), (1, "cat"), (1, "cat")], key, member)
    with pytest.raises(UsageError, match="'cat' have the label 2 in the train shards and 1 in the"):
        data.shards("root")
    Path("root/train_classes.txt").write_text("\n".join(ANIMALS))
    Path("root/val_classes.txt").write_text("ant\ncat")
    assert scored_names(data.shards("root")) == ["ant", "cat", "cat"] * 2
    Path("root/val_classes.txt").write_text("\n".join(ANIMALS))
    with pytest.raises(UsageError, match=r"is 'bee', but .* is 'cat'|'cat' have the label 2"):
        data.shards("root")


@pytest.mark.parametrize(
    ("train", "val", "message"),
    [
        ("012", "02", "'2' have the label 2 in the train shards and 1"),
        ("abc", "abd", "label 2 is 'c' in the train shards and 'd'"),
    ],
)
def test_class_folders_that_disagree_are_refused(train, val, message):
    write_named(enumerate(train), enumerate(val), "{name}/{number}")
    with pytest.raises(UsageError, match=message):
        data.shards("root")


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ([(0, "2024-05-01"), (1, "2024-05-02")], [(1, "2024-05-01"), (0, "2024-05-02")]),
        ([(0, "shard_0"), (1, "shard_1")], [(1, "shard_0"), (0, "shard_1")]),
        ([(0, "000"), (1, "001"), (2, "002")], [(0, "000"), (2, "001")]),
        ([(0, "north"), (1, "north"), (1, "south")], [(1, "north"), (0, "south")]),
        ([(0, "north"), (1, "south")], [(1, "east"), (0, "west")]),
        ([(0, "images"), (1, "images")], [(1, "images")]),
    ],
)
def test_folders_that_are_no_classes_say_nothing_of_the_labels(train, val):
    write_named(train, val, "{name}/{number}")
    assert data.shards("root").test.labels.tolist() == [label for label, _ in val] * 2


@pytest.mark.parametrize(("train", "val"), [([5, 300, 999], [0, 1, 2]), ([1, 7, 9], [1, 2, 3])])
def test_labels_that_count_up_beside_scattered_training_labels_are_refused(train, val):
    with pytest.raises(UsageError, match="val shards seem to be numbered anew"):
        data.shards(write_labelled(train, val), classes=1000)


def test_training_shards_may_lack_classes_that_are_scored():
    assert data.shards(write_labelled([1, 3], range(4)), classes=4).test.labels.tolist()[-1] == 3
    ids = imagenet_classes()
    write_named([(n, ids[n]) for n in (5, 300)], enumerate(ids[:2]), "{name}_{number}")
    assert scored_names(data.shards("root")) == [*ids[:2]] * 2
