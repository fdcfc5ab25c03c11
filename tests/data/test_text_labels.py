"""What a table's labels mean, in one file and between splits."""

import unicodedata

import datasets
import pytest

from sparsetrain import UsageError, data
from tests.support.tables import ROWS, json_lines, read, rows_of, table, written

CAFE = unicodedata.normalize("NFC", "café")
DECOMPOSED = unicodedata.normalize("NFD", CAFE)


def labelled(labels):
    return [(f"text {number}", label) for number, label in enumerate(labels)]


def declared(names, labels):
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=names)}
    columns = {"text": [text for text, _ in labelled(labels)], "label": labels}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["10", "9.0", "9"], ["9", "10"]),
        (["1", "01", "001", "1.00"], ["001", "01", "1"]),
        (["1e3", "1000"], ["1000", "1e3"]),
        (["1234567890123456789", "1234567890123456788"], None),
        ([DECOMPOSED, "tea", CAFE], [CAFE, "tea"]),
        (["1", "-1"], ["-1", "1"]),
        (["-2", "-1", "0", "1", "2"], ["-2", "-1", "0", "1", "2"]),
        (["good", "average", "bad"], None),
        (["none", "Arts, crafts"], ["Arts, crafts", "none"]),
    ],
)
def test_labels_are_told_apart_as_they_are_written(labels, classes):
    written("a.csv", table(labelled(labels)))
    assert data.labelled_text(test="a.csv").class_names == (classes or sorted(labels))


def test_json_numbers_are_labels_as_they_are_written():
    numbers = ["1", "1.0", "1e3", "1000", "12345678901234567890", "12345678901234567891"]
    content = "".join(f'{{"text": "a", "label": {number}}}\n' for number in numbers)
    assert [label for _, label in read("a.jsonl", content)] == ["1", "1", *numbers[2:]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (labelled(["0", "1", "-1", "2"]), "line 4 has the label '-1'.*data.unlabelled=-1"),
        (labelled(["0", "1", "-1.0"]), "line 4 has the label '-1'"),
        (labelled(["0", "-100", "1"]), "line 3 has the label '-100'"),
        (labelled(["yes", "-", "no"]), "line 3 has the label '-'"),
        (labelled(["yes", "no", "NaN"]), "line 4 has the label 'NaN'.*'data.unlabelled=\"NaN\"'"),
        (labelled(["['a', 'b']", "['a']"]), "line 2 .* looks like a list"),
        (labelled(["a", "b", "a|b"]), "line 4 .* looks like a list"),
        ([*labelled("0101"), ("Total", "2")], "line 6 .* row of totals"),
        ([*labelled("abab"), ("4", "TOTAL")], "line 6 .* row of totals"),
        ([*labelled("01" * 10), ("合計", "10")], "line 22 .* row of totals"),
        (labelled([*"01" * 10, "unsure"]), "line 22 .* all other rows have numbers"),
        (
            labelled(["Yes", "no", "yes"]),
            "line 4 has the label 'yes', and an earlier row has 'Yes'",
        ),
        (labelled(["yes", "no", "yes."]), "line 4 .* an earlier row has 'yes'"),
        (labelled(["yes", "no", "\u200bno"]), "line 4 .* an earlier row has 'no'"),
        (labelled(["0", "1", "None", "None"]), "line 4 .* all other rows have numbers"),
        (labelled(["0", "1", "#DIV/0!"]), "line 4 .* marks a row that has none"),
        (labelled(["1", "0.5"]), "line 3 .* use task=regression"),
        (labelled(["1", "4,5"]), "line 3 .* use task=regression"),
        (labelled(range(250_000, 9_000_000, 350_000)), "25 different ones.* use task=regression"),
        (labelled([50_000 * (n % 30) for n in range(120)]), "30 different .* task=regression"),
    ],
)
def test_a_label_that_looks_like_a_mistake_is_refused_unless_it_is_meant(rows, message):
    with pytest.raises(UsageError, match=message):
        read("a.csv", table(rows))
    found = read("a.csv", table(rows), check_labels=False)
    assert found == [(text, str(label).removesuffix(".0")) for text, label in rows]


def test_a_text_may_be_the_word_total():
    rows = [*labelled("01"), ("total", "1")]
    assert read("a.csv", table(rows)) == rows


def test_a_list_is_never_a_label():
    with pytest.raises(UsageError, match="line 2 has a list under 'label'"):
        read("a.jsonl", json_lines(labelled([0, [0, 1]])), check_labels=False)


def test_unlabelled_rows_can_be_left_out_and_the_rest_keep_their_lines():
    rows = labelled(["0", "-1.0", "1"])
    assert read("a.csv", table(rows), unlabelled=-1) == [rows[0], rows[2]]
    assert "1 unlabelled rows" in data.labelled_text(test="a.csv", unlabelled=-1).note
    with pytest.raises(UsageError, match="line 5 has nothing under 'label'"):
        read("a.csv", table([*rows, ("last", "")]), unlabelled=-1)


def test_values_are_plain_numbers():
    found = read("a.csv", table(labelled(["10", "-1", "2.5e-1"])), numeric=True)
    assert found == labelled([10, -1, 0.25])
    for label in ("NaN", "inf", "1e39", "4,5", "1_0", "$5"):
        with pytest.raises(UsageError, match=r"line 3 has the label .* no number to regress on"):
            read("a.csv", table(labelled(["1", label])), numeric=True)
    with pytest.raises(UsageError, match=r"line 4 .* row of totals"):
        read("a.csv", table([*labelled([1, 2]), ("Average", 1.5)]), numeric=True)
    with pytest.raises(UsageError, match="only the label -1, which hides"):
        read("a.csv", table(labelled([-1.0, -1.0])), numeric=True)


def test_a_test_label_must_be_a_training_class():
    written("train.csv", table([*ROWS, ("a", CAFE)]))
    rows = read("test.csv", table(labelled(["YES", DECOMPOSED])), train="train.csv")
    assert rows == labelled(["yes", CAFE])
    with pytest.raises(UsageError, match=r"line 3 has the label 'maybe'.* \(café, no, yes\)"):
        read("test.csv", table(labelled(["no", "maybe"])), train="train.csv")
    with pytest.raises(UsageError, match="only the label 'yes'"):
        data.labelled_text(written("train.csv", table(labelled(["yes"]))), "train.csv")


def test_declared_classes_are_matched_by_name():
    declared(["no", "maybe", "yes"], [0, 1, 2]).to_parquet("train.parquet")
    declared(["yes", "no", "unused"], [0, 1]).to_parquet("test.parquet")
    written("train.csv", table())
    for train in ("train.parquet", "train.csv"):
        assert rows_of(data.labelled_text(train, "test.parquet")) == labelled(["yes", "no"])
    written("numbers.csv", table(labelled("10")))
    assert rows_of(data.labelled_text("numbers.csv", "test.parquet")) == labelled("01")
    declared(["no", "never"], [0, 1]).to_parquet("test.parquet")
    with pytest.raises(UsageError, match="row 2 has the label 'never'"):
        data.labelled_text("train.parquet", "test.parquet")
    declared(["no", "yes"], [0, -1, 1]).to_parquet("train.parquet")
    with pytest.raises(UsageError, match=r"row 2 has the label '-1'.*data\.unlabelled=-1"):
        data.labelled_text("train.parquet", "train.parquet")


def test_a_dataset_by_name_brings_its_splits_and_class_names():
    """A folder stands in for the hub, since `load_dataset` takes either."""
    for split, labels in (("train", [0, 1]), ("validation", [1, 0]), ("test", [-1, -1])):
        declared(["no", "yes"], labels).to_parquet(f"reviews/{split}.parquet")
    chosen, found = (data.labelled_text(name="reviews", test=test) for test in ("validation", None))
    assert rows_of(chosen) == rows_of(found) == labelled(["yes", "no"])
    assert "has no labels.\nThere is no test set, so the validation set" in found.note
    assert bytes(data.text(name="reviews", length=9).test.windows[0].tolist()) == b"text 0\n\nt"
    with pytest.raises(UsageError, match=r"only the label -1.*data\.test=validation"):
        data.labelled_text(name="reviews", test="test")
    with pytest.raises(UsageError, match="has no split 'dev'"):
        data.labelled_text(name="reviews", test="dev")


def test_a_saved_dataset_without_a_test_split_says_what_is_scored():
    train, other = declared(["no", "yes"], [0, 1] * 20), declared(["yes", "no"], [0, 1])
    datasets.DatasetDict(train=train, validation=other).save_to_disk("both")
    found = data.labelled_text(name="both")
    assert (rows_of(found), found.validation) == (labelled(["yes", "no"]), None)
    assert "the validation set 'validation' is scored as the test split" in found.note
    train.save_to_disk("one")
    found = data.labelled_text(name="one")
    assert sorted(rows_of(found) + rows_of(found, "train")) == sorted(labelled(["no", "yes"] * 20))
    datasets.DatasetDict(train=train, test_matched=other).save_to_disk("mnli")
    with pytest.raises(UsageError, match=r"Name another in data\.test: test_matched"):
        data.labelled_text(name="mnli")


def test_tables_in_a_folder_are_read_as_strictly_as_by_themselves():
    rows = [("NA", "01"), ("007", "1"), ("null", "01")]
    written("reviews/train-1.csv", table(rows[:1]))
    written("reviews/train-2.csv", table(rows[1:]))
    written("reviews/test.csv", table(rows))
    found = data.labelled_text(name="reviews")
    assert rows_of(found, "train") == rows_of(found) == rows
    written("reviews/train-2.csv", table([*rows, ("a", "")]))
    with pytest.raises(UsageError, match=r"train-2\.csv, line 5 has nothing under 'label'"):
        data.labelled_text(name="reviews")


def test_matching_declared_classes_by_number_is_noted():
    declared(["pos", "neg"], [0, 1]).to_parquet("test.parquet")
    found = data.labelled_text(written("a.csv", table([("a", 0), ("b", 1)])), "test.parquet")
    assert found.test.labels.tolist() == [0, 1]
    assert "where 0 is 'pos', 1 is 'neg'" in found.note
