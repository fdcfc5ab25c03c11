"""A table is read as it is written, or refused by its line."""

import csv
import datetime
import gzip
import json
import random
import re
import sys

import pyarrow
import pytest
from hypothesis import given, strategies
from pyarrow import parquet

from sparsetrain import UsageError, data
from tests.support.tables import ROWS, json_lines, read, rows_of, table, unquoted, written

HEADINGS = ("text", "label")
LISTED = json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=1)


def from_r(row_names):
    """What R's write.table makes of the rows."""
    rows = [HEADINGS, *(((str(n), *row) if row_names else row) for n, row in enumerate(ROWS, 1))]
    return unquoted([['"' + cell.replace('"', '\\"') + '"' for cell in row] for row in rows], "\t")


SAVED = {
    "r.tsv": from_r(row_names=False),
    "r with row names.tsv": from_r(row_names=True),
    "padded.tsv": unquoted([HEADINGS[::-1], *(row[::-1] for row in ROWS)], "\t "),
    "plain.csv": table(lineterminator="\n"),
    "excel.CSV": table().encode("utf-8-sig"),
    "capitals.csv": table(headings=("Text", "LABEL")),
    "european.csv": table(delimiter=";"),
    "bars.csv": table([(*row, "") for row in ROWS], (*HEADINGS, "a,b,c,d"), delimiter="|"),
    "declared.csv": "sep=;\r\n" + table(delimiter=";"),
    "quoted [1].csv": table(quoting=csv.QUOTE_ALL),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "glue.tsv": unquoted([HEADINGS, *ROWS], "\t"),
    "spaced.csv": "\n" + table([(t, f" {n} ") for t, n in ROWS], (" text", "label ")) + ",\n \n",
    "wider.csv": table([(7, n, t) for t, n in ROWS], ("", "label", "text")),
    "ragged.csv": table([*ROWS[:3], (*ROWS[3], "odd")], (*HEADINGS, "remark")),
    "trailing.csv": table([(*row, "") for row in ROWS]),
    "titled.csv": 'Reviews\n"Of films, in 2024",\n,\n' + table(),
    "zipped.csv.gz": gzip.compress(table().encode()),
    "zipped.JSONL.GZ": gzip.compress(json_lines().encode()),
    "unzipped.tsv.gz": table(delimiter="\t"),
    "rows.jsonl": "\ufeff" + json_lines().replace("\n", "\r\n\r\n"),
    "list.json": LISTED,
    "indented.json": LISTED.strip("[]").replace("},", "}"),
}
REFUSED = [
    ("a.csv", "text,label,note\nhello, world,x\nb,y,\nc,x,\n", "line 2 .* the end of a text"),
    ("a.csv", "text,label\na,x\nb,y\nLabel,text\nx,c\n", "line 4 repeats the headings in another"),
    ("a.tsv", '"text"\t"label"\n"Fiat"\t"a"\t"x"\n"Audi"\t"b"\t"y"\n', "row.names=FALSE"),
    ("a.jsonl", json_lines([(" \n", "no")]), "line 1 has nothing under 'text'"),
    ("a.csv", table(headings=("texts", "label")), "Set data.text_column. Did you mean 'texts'"),
    ("a.csv", "Reviews\n" + table(headings=("text", "y")), "label_column. Choose from: text, y"),
    ("a.csv", "Reviews, 2024\n\n" + table(), "headings in line 3, under other text in line 1"),
    ("a.csv", 'text,label\n"two\nlines",no\ngood, very,yes\n', "line 4 has 3 cells under 2"),
    ("a.csv", "text,label,x\ngood, very,yes,\nbad,no,\n", "line 2 has 4 cells under 3"),
    ("a.csv", "text,label\n\ngood,yes\nbad\n", "line 4 has nothing under 'label'"),
    ("a.csv", 'text,label\nbad,no\n"good,yes\nbad,no\n', "line 3: a cell starts with a quot"),
    ("a.csv", 'text,label\n"Up" is good,yes\nbad,no\n', "line 2: a cell starts with a quot"),
    ("a.csv", 'text,label\n"a film,0\nplain,1\nthe end",0\nx,1\n', "line 2: .* look like 3 rows"),
    ("a.csv", 'label,text\nno,x\nyes,"a film\nno,the end"\n', "line 3: .* look like 2 rows"),
    ("a.tsv", 'text\tlabel\tx\n"a\t0.5\nb"\t0.7\nc\t1\ty\n', "line 2: .* same number of tabs"),
    ("a.csv", "text,label\n", "no rows"),
    ("a.csv", "", "is empty"),
    ("a.csv", table().encode("utf-8-sig") * 2, "line 6 repeats the headings"),
    ("a.csv", table().encode("cp1252"), r"not UTF-8 text \(line 5\)"),
    ("a.csv", table(ROWS[:3]).encode("utf-16-le"), "not UTF-8"),
    ("a.csv", table([("a", "b", "c")], (*HEADINGS, "text")), "two columns named 'text'"),
    ("a.csv.gz", gzip.compress(table().encode())[:-9], "incomplete gzip"),
    ("a.jsonl", json_lines() + '\n{"text": "a"\n' + json_lines(), "line 6 is not valid JSON"),
    ("a.json", LISTED.replace('"NA",', '"NA"'), "line 12 is not valid JSON"),
    ("a.jsonl", json_lines() + "[1, 2]\n", "line 5 is no object"),
    ("a.jsonl", json_lines() + '{"label": "no"}', "line 5 has nothing under 'text'"),
    ("a.jsonl", json_lines() + '{"x": "a", "y": "no"}', "line 5 has nothing under 'text'"),
    ("a.jsonl", json_lines([("a", float("nan"))]), "line 1 has nothing under 'label'"),
    ("a.jsonl", '{"text": "a", "label": 0, "label": 1}', "line 1 has the key 'label' twice"),
    ("a.jsonl", json_lines([*ROWS, ("\ud83d", "no")]), "line 5 has half of a character"),
    ("a.json", json.dumps([{"text": "a", "label": 0}, {"text": ["b"]}]), "item 2 has a list"),
    ("a.parquet", table(), "cannot be read"),
    ("a.xlsx", "", "Save it as CSV"),
    ("a.csv.zip", "", "Unpack it"),
]


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it(name):
    assert read(name, SAVED[name]) == ROWS


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=[row[2] for row in REFUSED])
def test_a_table_that_cannot_be_used_names_the_cause(name, content, message):
    with pytest.raises(UsageError, match=message):
        read(name, content)


def test_in_glues_files_a_quotation_mark_is_text():
    rows = [('" a film', "0"), ('"plain"', "1"), ('the end "', "0")]
    assert read("a.tsv", unquoted([HEADINGS, *rows], "\t")) == rows


@given(
    strategies.lists(
        strategies.text('ab ,;"\t\n=é\u2028', min_size=1).map(lambda t: f"x{t}x"), min_size=2
    ),
    strategies.sampled_from(",;\t"),
)
def test_any_text_survives_a_spreadsheets_quoting_and_json(texts, delimiter):
    rows = [(text, str(number % 2)) for number, text in enumerate(texts)]
    assert read("a.csv", table(rows, delimiter=delimiter), length=10_000) == rows
    assert read("a.jsonl", json_lines(rows).replace(r"\u2028", "\u2028"), length=10_000) == rows


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_stray_quotation_marks_never_lose_a_row_in_silence(delimiter):
    draw, outcomes = random.Random(0), set()
    for _ in range(200):
        marks = [draw.choices(["{}", '"{}', '{}"', '"{}" x'], [12, 2, 2, 1])[0] for _ in range(8)]
        rows = [(mark.format(f"film {n}"), "ab"[n % 2]) for n, mark in enumerate(marks)]
        ragged = [(*row, "remark")[: draw.choice([2, 3])] for row in rows]
        try:
            found = read("a.csv", unquoted([(*HEADINGS, "x"), *ragged], delimiter))
        except UsageError as error:
            outcomes.add("refused")
            line = int(re.search(r"line (\d+)", str(error))[1])
            assert rows[line - 2][0].startswith('"')
        else:
            outcomes.add("read")
            assert found == rows
    assert outcomes == {"read", "refused"}


def test_a_real_text_of_two_lines_may_look_like_two_rows():
    rows = [("Rated 3,1\nand rightly", "0"), ("Good,\nreally", "1"), ("Dull\n\nand long", "0")]
    assert read("a.csv", table(rows)) == rows


def test_a_cell_may_be_longer_than_the_csv_modules_limit():
    limit = csv.field_size_limit()
    assert read("a.csv", table([("x" * (limit + 1), "0")]), length=2) == [("xx", "0")]
    assert csv.field_size_limit() == limit


def test_a_json_text_is_not_rewritten():
    content = '{"text": "2024-01-02T03:04:05"}\n{"text": "2024-01-03"}\n{"text": 1.50}\n'
    expected = b"2024-01-02T03:04:05\n\n2024-01-03\n\n1.50"
    found = data.text(test=written("a.jsonl", content), length=len(expected))
    assert bytes(found.test.windows[0].tolist()) == expected


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"text": ["a", "b"]}, "a list under 'text'"),
        ({"text": [{"role": "user", "content": "Hi"}]}, "a list under 'text'"),
        ({"text": {"en": "Hi"}}, "an object under 'text'"),
        ({"text": None}, "nothing under 'text'"),
        ({"body": "Hi"}, "nothing under 'text'"),
    ],
)
def test_a_language_model_is_given_nothing_but_text(second, message):
    written("a.jsonl", '{"text": "Hello"}\n' + json.dumps(second))
    with pytest.raises(UsageError, match=f"a.jsonl, line 2 has {message}"):
        data.text(test="a.jsonl", length=2)


def test_parquet_is_read_by_its_types(monkeypatch):
    texts, labels = zip(*ROWS, (None, None), strict=True)
    coded = pyarrow.array(labels).dictionary_encode()
    parquet.write_table(pyarrow.table({"text": texts, "label": coded}), "a.parquet")
    assert rows_of(data.labelled_text(test="a.parquet")) == ROWS
    for cell, kind in ((datetime.date(2024, 1, 2), "the date 2024-01-02"), (b"Hi", "bytes")):
        parquet.write_table(pyarrow.table({"text": [cell]}), "a.parquet")
        with pytest.raises(UsageError, match=f"row 1 has {kind} under 'text'"):
            data.text(test="a.parquet", length=2)
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert read("a.csv", table()) == ROWS
    with pytest.raises(UsageError, match=r'pip install "\.\[text\]"'):
        data.text(test="a.parquet")


@pytest.mark.parametrize(("name", "write"), [("a.csv", table), ("a.jsonl", json_lines)])
def test_the_whitespace_around_a_text_is_kept(name, write):
    rows = [("    return x\n", "0"), ("return y ", "1")]
    assert read(name, write(rows)) == rows
    assert read(name, write(rows), verbatim=False) == [("return x", "0"), ("return y", "1")]
    kept, dropped = (data.labelled_text(test=name, verbatim=flag).test for flag in (True, False))
    assert kept.example_digests().tolist() == dropped.example_digests().tolist()
