"""Each label in a shard becomes the right output, with the right name, or is refused."""

import json
from pathlib import Path

import pytest

from sparsetrain import UsageError, data
from sparsetrain.data.images.class_names import imagenet_classes
from sparsetrain.job.class_matching import in_classes_of_pretrained
from sparsetrain.models.output_order import placeholders
from tests.support.shards import picture, samples, write_labelled, write_tar

WNIDS = imagenet_classes()
PETS = ["dog", "cat", "guinea pig"]


def labels_of(found):
    return [split.labels.tolist() for split in found.splits().values()]


def write_with_wordnet_keys(split, labels, first=0):
    """`labels` has the label that is written for each of ImageNet's classes, by its number."""
    members = [
        (f"{WNIDS[number]}_{first}.{ending}", content)
        for number, label in labels.items()
        for ending, content in (("cls", label), ("png", picture(first + number)))
    ]
    write_tar(f"root/{split}-0.tar", members)


@pytest.mark.parametrize(
    ("ending", "form"),
    [
        ("cls", "{}"),
        ("cls", "\ufeff 0{}\r\n"),
        ("cls", "{}.0"),
        ("cls", "tensor({})"),
        ("txt", "{}\n"),
        ("json", "{}"),
        ("json", '{{"label": {}, "category": "pet", "width": 12}}'),
        ("json", '{{"class_id": "{}"}}'),
    ],
)
def test_a_number_is_read_however_it_is_written(ending, form):
    train, val = ([form.format(number) for number in numbers] for numbers in ((2, 0, 1), (1, 2)))
    found = data.shards(write_labelled(train, val, ending))
    assert (labels_of(found), found.class_names) == ([[2, 0, 1], [1, 2]], ["0", "1", "2"])


def test_names_go_in_sorted_order_unless_a_file_lists_them():
    write_labelled(["é", "dog", "cat"], ["e\u0301"], "txt")
    found = data.shards("root")
    assert (labels_of(found), found.class_names) == ([[2, 1, 0], [2]], ["cat", "dog", "é"])
    Path("root/classes.txt").write_text("dog\né\nowl\ncat\n", encoding="utf-8")
    assert labels_of(data.shards("root")) == [[1, 0, 3], [1]]


def test_the_label_is_in_cls_before_json_and_txt_unless_another_is_named():
    for name, first in (("train", 0), ("val", 2)):
        described = [json.dumps({"meta": {"kind": kind}}) for kind in "ba"]
        members = samples(first, [0, 1]) + samples(first, described, "json")[::2]
        write_tar(f"root/{name}.tar", members + samples(first, ["a photo"] * 2, "txt")[::2])
    assert labels_of(data.shards("root")) == [[0, 1], [0, 1]]
    assert labels_of(data.shards("root", label_key="meta.kind")) == [[1, 0], [1, 0]]
    with pytest.raises(UsageError, match="has no label in the field 'knid'"):
        data.shards("root", label_key="knid")
    splits = {split: {"alt_label": "meta.kind"} for split in ("train", "val")}
    Path("root/_info.json").write_text(json.dumps({"splits": splits}))
    assert data.shards("root").class_names == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "dog\ncat\nguinea pig"),
        ("classnames.txt", "\ufeff# Our pets\r\ndog \r\ncat\r\n\r\nguinea pig\r\n\r\n"),
        ("classes.txt", "2 guinea pig\n0 dog\n1 cat\n"),
        ("labels.txt", 'id,name\n0,dog\n1,cat\n2,"guinea pig"\n'),
        ("labels.txt", "cat\t1\ndog\t0\nguinea pig\t2\n"),
        ("_info.json", json.dumps({"classes": PETS})),
        ("_info.json", json.dumps({"id2label": {"1": "cat", "0": "dog", "2": "guinea pig"}})),
        ("classes.json", json.dumps({"cat": 1, "guinea pig": 2, "dog": 0})),
    ],
)
def test_class_names_are_read_from_a_file_beside_the_shards(name, text):
    write_labelled([2, 0, 1], [1])
    Path("root", name).write_text(text, encoding="utf-8", newline="")
    found = data.shards("root")
    assert (labels_of(found), found.class_names) == ([[2, 0, 1], [1]], PETS)


@pytest.mark.parametrize(
    "names", [["1 star", "2 stars", "3 stars"], ["type 0", "type 2", "type 1"]]
)
def test_names_with_numbers_in_them_stay_whole(names):
    Path("names").write_text("\n".join(names))
    assert data.shards(write_labelled([2, 0, 1], [1]), labels="names").class_names == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name\ndog\ncat\npig\n", "Remove any line that is no class"),
        ("dog\ncat\n", "label 2, which is none of the 2 classes"),
        ("0,dog\n1,cat\n3,pig\n", "with no gap"),
        ("1 dog\n2 cat\n3 pig\n", "label 0, which is none .* numbered from 1"),
        ("\n", "names no classes"),
    ],
)
def test_a_file_of_names_that_does_not_fit_the_labels_is_refused(text, message):
    Path(write_labelled([2, 0, 1], [1]), "classes.txt").write_text(text)
    with pytest.raises(UsageError, match=message):
        data.shards("root")


def test_labels_that_start_at_one_are_moved_down():
    found = data.shards(write_labelled([3, 1, 2], [2]))
    assert (labels_of(found), found.class_names) == ([[2, 0, 1], [1]], ["1", "2", "3"])
    assert labels_of(data.shards("root", classes=4)) == [[3, 1, 2], [2]]
    Path("root/classes.txt").write_text("\n".join(PETS))
    found = data.shards("root")
    assert (labels_of(found), found.class_names) == ([[2, 0, 1], [1]], PETS)
    assert "start at 1" in found.note


def test_labels_keep_their_numbers_if_some_classes_have_no_sample():
    found = data.shards(write_labelled([0, 4, 2], [4]))
    assert (labels_of(found), found.classes) == ([[0, 4, 2], [4]], 5)
    assert "train shards have no example of 2 of the classes" in found.note
    with pytest.raises(UsageError, match="label 4, but the 3 classes"):
        data.shards("root", classes=3)


@pytest.mark.parametrize(
    ("train", "val", "message"),
    [
        ([0, 1, 2], [1, 2, 3], "label '3', which the training split lacks"),
        (["cat", "dog"], ["Cat"], "Did you mean 'cat'"),
        ([0, 1, -1], [0], r"2\.png in \S+ has the label -1, .*skip_unlabelled"),
        ([0, 1, "None"], [0], r"2\.png in \S+ has no label"),
        ([0, 1], [-1, -1], "2 of the 2 val samples"),
        ([0, 1, "0.5"], [0], "neither one whole number nor one class name"),
        ([0, 1, "[1, 2]"], [0], "neither one whole number"),
        ([0, 1, "0 0.5 0.5\n1 0.2 0.1"], [0], "neither one whole number"),
        ([0, 1, -100], [0], "label -100"),
        ([0, 1, 2, "label"], [0], "Most labels are numbers"),
        ([1, 20240101], [1], "only 2 numbers are labels"),
        ([f"a photo of {n} cats" for n in range(12)], ["a dog"], "captions and not classes"),
        ([0, 0], [0], "at least two"),
    ],
)
def test_labels_that_are_no_classes_are_refused(train, val, message):
    with pytest.raises(UsageError, match=message):
        data.shards(write_labelled(train, val))


def test_two_fields_that_could_be_the_label_are_not_chosen_between():
    write_labelled([json.dumps({"class": n, "category": 1 - n}) for n in (0, 1)], [], "json")
    with pytest.raises(UsageError, match="'class' and 'category' could each be the label"):
        data.shards("root")


def test_samples_without_labels_are_left_out_on_request_or_as_a_whole_test_split():
    write_labelled([0, -1, 1, ""], [1, 0])
    write_tar("root/test-0.tar", samples(20, [-1, -1]))
    found = data.shards("root", skip_unlabelled=True)
    assert labels_of(found) == [[0, 1], [1, 0]]
    assert "Left out 2 train samples" in found.note
    assert "test shards are passed over" in found.note


def test_minus_one_and_one_are_two_classes():
    found = data.shards(write_labelled([1, -1], [-1]))
    assert (labels_of(found), found.class_names) == ([[1, 0], [0]], ["-1", "1"])


def test_some_shards_of_imagenet_keep_its_thousand_classes():
    for found in (
        data.shards(write_labelled([], [217, 0, 701], stem="imagenet1k-")),
        data.shards(write_labelled([5, 9], [217, 0, 701], stem="imagenet1k-")),
    ):
        assert (found.test.labels.tolist(), found.class_names) == ([217, 0, 701], list(WNIDS))


def test_wordnet_ids_in_the_keys_name_a_subset_that_was_numbered_anew():
    write_with_wordnet_keys("val", {701: 0, 217: 1})
    alone = data.shards("root")
    assert (alone.test.labels.tolist(), alone.classes) == ([701, 217], 1000)
    write_with_wordnet_keys("train", {217: 1, 701: 0}, first=1)
    found = data.shards("root")
    assert (labels_of(found), found.class_names) == ([[1, 0], [0, 1]], [WNIDS[701], WNIDS[217]])
    for known in (placeholders(1000), ["tench", *["crane"] * 998, "toilet tissue"]):
        assert in_classes_of_pretrained(found, "net", known).test.labels.tolist() == [701, 217]
    Path("root/classes.txt").write_text(f"{WNIDS[217]} springer\n{WNIDS[701]} parachute\n")
    with pytest.raises(UsageError, match=f"but by their keys it is '{WNIDS[217]}'"):
        data.shards("root")


def test_a_subset_in_numbers_alone_is_not_scored_by_a_larger_classifier_unasked():
    write_labelled([], [0, 1, 2], stem="imagenet1k-")
    with pytest.raises(UsageError, match=r"set data\.classes=1000"):
        in_classes_of_pretrained(data.shards("root"), "net", placeholders(1000))
    assert data.shards("root", classes=1000).class_names == list(WNIDS)


def test_imagenet_in_the_devkits_order_is_put_in_that_of_pretrained_weights():
    image = picture(0)
    ends = [{"cls": number, "png": image} for number in range(1, 1001)]
    write_tar("root/val.tar", [(f"{e['cls']}.{end}", e[end]) for e in ends for end in e])
    with pytest.raises(UsageError, match="numbered so in two orders"):
        data.shards("root")
    Path("root/synsets.txt").write_text("\n".join(reversed(WNIDS)))
    assert data.shards("root").test.labels.tolist() == list(reversed(range(1000)))


@pytest.mark.parametrize(
    ("stem", "labels"), [("imagenet1k-", [0, 1, 2, 4, 5]), ("terrain-1k-", [0, 217, 701])]
)
def test_labels_are_not_taken_for_imagenets_on_weak_evidence(stem, labels):
    assert data.shards(write_labelled([], labels, stem=stem)).classes == labels[-1] + 1


def test_keys_show_that_two_splits_are_numbered_in_two_ways():
    write_with_wordnet_keys("train", {5: 0, 6: 1})
    write_with_wordnet_keys("val", {5: 1, 6: 0}, first=9)
    with pytest.raises(UsageError, match="label 0 in the train shards and 1 in the val shards"):
        data.shards("root")


def test_labels_that_span_several_wordnet_ids_are_named_for_none():
    write_with_wordnet_keys("train", {5: 0, 6: 1, 7: 0, 8: 1})
    write_with_wordnet_keys("val", {5: 0, 6: 1}, first=9)
    assert data.shards("root").class_names == ["0", "1"]
