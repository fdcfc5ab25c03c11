import csv
import hashlib
import io
import json
import sys
from pathlib import Path

import datasets
import pytest
import torch
from hypothesis import given, settings, strategies

from sparsetrain import UsageError, data

ROWS = [("good, very good", "yes"), ('not "so" good', "no"), ("NA", "no"), ("é; 007", "yes")]


def table(rows=ROWS, headings=("text", "label"), **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([headings, *rows])
    return text.getvalue()


def read(name, content, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return rows_of(data.labelled_text(test=name, **options))


def rows_of(found):
    split = found.test
    texts = [
        bytes(t[:n].tolist()).decode() for t, n in zip(split.tokens, split.lengths, strict=True)
    ]
    names = found.class_names
    return [
        (t, names[n] if names else n) for t, n in zip(texts, split.labels.tolist(), strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", table(lineterminator="\n")),
        ("excel.CSV", table().encode("utf-8-sig")),
        ("capitals.csv", table(headings=("Text", "LABEL"))),
        ("european.csv", table(delimiter=";")),
        ("declared.csv", "sep=;\r\n" + table(delimiter=";")),
        ("quoted [1].csv", table(quoting=csv.QUOTE_ALL)),
        ("unicode.txt", table(delimiter="\t").encode("utf-16")),
        ("glue.tsv", "".join(f"{t}\t{label}\n" for t, label in [("text", "label"), *ROWS])),
        (
            "spaced.csv",
            "\n" + table([(t, f" {n} ") for t, n in ROWS], (" text", "label ")) + ",\n\n",
        ),
        ("wider.csv", table([(7, n, t) for t, n in ROWS], ("", "label", "text"))),
        (
            "rows.jsonl",
            "\ufeff" + "".join(json.dumps({"text": t, "label": n}) + "\r\n" for t, n in ROWS),
        ),
        ("list.json", json.dumps([{"text": t, "label": n} for t, n in ROWS], indent=1)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_table_as_people_save_it(name, content):
    assert read(name, content) == ROWS


def test_in_glues_files_a_quotation_mark_is_text():
    rows = [('" a film', "0"), ("plain", "1"), ('the end "', "0")]
    assert read("a.tsv", "text\tlabel\n" + "".join(f"{t}\t{n}\n" for t, n in rows)) == rows


@settings(max_examples=15)
@given(
    strategies.lists(
        strategies.text('ab ,;"\t\n=é', min_size=1).map(lambda t: f"x{t}x"), min_size=2, max_size=5
    ),
    strategies.sampled_from(",;\t"),
)
def test_any_text_survives_a_spreadsheets_quoting(texts, delimiter):
    rows = [(text, str(number % 2)) for number, text in enumerate(texts)]
    assert read("a.csv", table(rows, delimiter=delimiter)) == rows


def test_labels_that_are_numbers_keep_their_order_or_their_values():
    content = table([("a", "10"), ("b", "9.0"), ("c", "9")])
    assert read("a.csv", content) == [("a", "10"), ("b", "9"), ("c", "9")]
    assert data.labelled_text(test="a.csv").class_names == ["9", "10"]
    assert read("a.csv", content, numeric=True) == [("a", 10), ("b", 9), ("c", 9)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            table(headings=("texts", "label")),
            "no column 'text'. Set data.text_column. Did you mean 'texts'",
        ),
        ("a.csv", "text,label\ngood, very,yes\nbad,no\n", "line 2.*in quotes"),
        ("a.csv", "text,label\ngood,yes\nbad\n", "row 2 has nothing under 'label'"),
        ("a.csv", 'text,label\n"good,yes\nbad,no\n', "cannot be read"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "", "is empty"),
        ("a.csv", table() * 2, "repeats the headings"),
        ("a.csv", table().encode("cp1252"), "not UTF-8"),
        ("a.csv", table([("a", "Yes"), ("b", "yes"), ("c", "no")]), "both 'Yes' and 'yes'"),
        ("a.csv", table([("a", "0.5"), ("b", "1")]), "Use task=regression"),
        ("a.csv", table([("a", "yes")]), "only the label 'yes'"),
        ("a.csv", table([("a", "b", "c")], ("text", "label", "text")), "two columns named 'text'"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": ', "a.jsonl cannot be read"),
        ("a.xlsx", "", "Save it as CSV"),
    ],
)
def test_a_table_that_cannot_be_used_names_the_cause(name, content, message):
    with pytest.raises(UsageError, match=message):
        read(name, content)


def test_a_test_label_must_be_a_training_class():
    Path("train.csv").write_text(table())
    with pytest.raises(
        UsageError, match=r"'maybe', which is none of the training classes \(no, yes"
    ):
        read("test.csv", table([("a", "maybe")]), train="train.csv")


def test_a_dataset_by_name_brings_its_splits_and_class_names():
    """A folder stands in for the hub, since `load_dataset` takes either."""
    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    )
    for split, labels in (("train", [0, 1]), ("validation", [1, 0]), ("test", [-1, -1])):
        rows = datasets.Dataset.from_dict({"text": ["ab", "cd"], "label": labels}, features)
        rows.to_parquet(f"reviews/{split}.parquet")
    assert rows_of(data.labelled_text(name="reviews", test="validation")) == [
        ("ab", "yes"),
        ("cd", "no"),
    ]
    assert bytes(data.text(name="reviews", length=6).test.windows[0].tolist()) == b"ab\n\ncd"
    with pytest.raises(UsageError, match=r"try data\.test=validation"):
        data.labelled_text(name="reviews")
    with pytest.raises(UsageError, match="has no split 'dev'"):
        data.labelled_text(name="reviews", test="dev")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_is_cut_into_disjoint_windows_however_it_is_saved(encoding, newline):
    Path("a.txt").write_text("ab\n\ncdé\nfgh", encoding=encoding, newline=newline)
    windows = data.text(test="a.txt", length=5).test.windows
    assert [bytes(each.tolist()) for each in windows] == [b"ab\n\nc", "dé\nf".encode()]


def test_lines_as_rows_is_wikitexts_protocol():
    Path("a.txt").write_text(" \n = A = \n \n b \n")
    expected = "\n\n".join(["", " = A = \n", "", " b \n"]).encode()
    (window,) = data.text(test="a.txt", length=len(expected), lines_as_rows=True).test.windows
    assert bytes(window.tolist()) == expected


def test_text_that_is_too_short_or_missing_is_named(monkeypatch):
    Path("a.txt").write_text("x" * 100)
    assert (len(data.text("a.txt", length=10).train), len(data.text("a.txt", length=10).test)) == (
        9,
        1,
    )
    with pytest.raises(
        UsageError, match=r"last tenth of a\.txt.* has 10 tokens, and one window has 11"
    ):
        data.text("a.txt", length=11)
    with pytest.raises(UsageError, match=r"data\.test=b\.txt is missing"):
        data.text("a.txt", "b.txt")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UsageError, match=r'pip install "\.\[text\]"'):
        read("a.csv", table())


def test_tiny_shakespeare_is_whole():
    found = data.tiny_shakespeare(length=2)
    tokens = torch.cat([found.train.windows, found.test.windows]).flatten().tolist()
    text = "".join(found.class_names[token] for token in tokens)
    assert (len(text), found.classes, len(found.test)) == (1_115_394, 65, 111_540 // 2)
    assert hashlib.sha256(text.encode()).hexdigest().startswith("86c4e6aa9db7c042")
