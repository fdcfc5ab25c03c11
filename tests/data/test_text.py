import gzip
import hashlib
import random
from pathlib import Path

import pytest
import torch
import transformers

from sparsetrain import UsageError, data
from sparsetrain.data.holding_out import holding_out_by
from tests.support.hub_folders import save_tokenizer
from tests.support.tables import json_lines, rows_of, table, written

PAIRS = [("very good film", "good", "yes"), ("bad", "not so very good plot", "no")]
OF_PAIRS = {"test": "pairs.csv", "text_column": ["a", "b"]}


def reviews(count):
    return [(f"review {number}", "ab"[number % 2]) for number in range(count)]


def prose(characters, seed=0):
    return "".join(random.Random(seed).choices("abcdefgh \n", k=characters))


def share_seen(scored, trained):
    return torch.isin(scored.example_digests(), trained.example_digests()).float().mean().item()


def whole_batch(split):
    return next(split.batches([torch.arange(len(split))]))


@pytest.mark.parametrize("length", [128, 7])
def test_pairs_are_what_the_tokenizer_makes_of_two_texts(length):
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] very good film bad not so plot"
    tokenizer = transformers.BertTokenizer({word: n for n, word in enumerate(words.split())})
    tokenizer.save_pretrained("bert")
    written("pairs.csv", table(PAIRS, ("a", "b", "label")))
    found = data.labelled_text(**OF_PAIRS, tokenizer="bert", length=length)
    first, second, _ = map(list, zip(*PAIRS, strict=True))
    expected = tokenizer(first, second, padding=True, truncation=True, max_length=length)
    batch = {key: tensor.tolist() for key, tensor in whole_batch(found.test).items()}
    assert batch == {**expected, "labels": [1, 0]}
    assert batch["token_type_ids"][1][:4] == [0, 0, 0, 1]
    reversed_batch = whole_batch(found.test.subset(torch.tensor([1, 0])))
    assert reversed_batch["token_type_ids"].tolist() == batch["token_type_ids"][::-1]
    with pytest.raises(UsageError, match="leaves no room"):
        data.labelled_text(**OF_PAIRS, tokenizer="bert", length=4)


def test_a_pair_of_bytes_has_a_separator_and_loses_its_longer_end():
    written("pairs.csv", table(PAIRS, ("a", "b", "label")))
    tokens = data.labelled_text(**OF_PAIRS, length=11).test.tokens.tolist()
    assert list(map(bytes, tokens)) == [b"very g\xffgood", b"bad\xffnot so "]
    save_tokenizer("plain")
    assert "nothing between them" in data.labelled_text(**OF_PAIRS, tokenizer="plain").note
    for columns in (["a", "a"], ["a", "label"], ["a", "b", "c"], []):
        with pytest.raises(UsageError, match="one column, or two for sentence pairs"):
            data.labelled_text(test="pairs.csv", text_column=columns)


def test_a_row_keeps_its_side_as_the_table_grows_and_whatever_its_tokens():
    before = data.labelled_text(written("a.csv", table(reviews(200))))
    after = data.labelled_text(written("b.jsonl", json_lines(reviews(260)[::-1])))
    for role in ("train", "test"):
        assert set(rows_of(before, role)) <= set(rows_of(after, role))
    assert 10 < len(before.test) < 30
    cut_short = data.labelled_text("a.csv", length=3)
    assert torch.equal(cut_short.test.example_digests(), before.test.example_digests())


def test_data_that_a_release_read_has_the_fingerprint_that_it_stored():
    written("a.csv", table(reviews(30)))
    with holding_out_by("position"):
        assert data.labelled_text("a.csv").fingerprint() == "249804a4"
    assert data.text("a.csv", length=8).fingerprint() == "9ae31c88"


@pytest.mark.parametrize(("length", "skipped"), [(32, 0), (32, 13), (128, 0), (100, 7), (8, 3)])
def test_windows_that_overlap_are_recognised_however_the_text_is_cut(length, skipped):
    trained = data.text(test=written("a.txt", prose(8000)), length=32).test
    scored = data.text(test=written("b.txt", prose(8000)[skipped:]), length=length).test
    assert share_seen(scored, trained) > 0.6 * min(length / 32, 1)
    other = data.text(test=written("c.txt", prose(8000, seed=1)), length=length).test
    assert share_seen(other, trained) == 0


def test_the_last_tenth_stays_unseen_as_a_text_grows_at_its_end():
    trained = data.text(written("a.txt", prose(8000)), length=16).train
    longer = data.text(written("b.txt", prose(8000) + prose(50, 1)), length=24)
    assert share_seen(longer.test, trained) == 0
    prefaced = data.text(written("c.txt", prose(4001, 1) + prose(8000)), length=16)
    assert share_seen(prefaced.test, trained) > 0.15  # A third of it was trained on.


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [("a.txt", "text_column", "body"), ("a.csv", "lines_as_rows", True), ("a.csv", "subset", "x")],
)
def test_a_key_that_the_files_have_no_use_for_is_refused(name, key, value):
    with pytest.raises(UsageError, match=f"data.{key} does nothing"):
        data.text(test=written(name, table()), length=2, **{key: value})


def test_a_text_may_be_gzipped():
    written("a.txt.gz", gzip.compress(b"ab\r\ncd"))
    assert bytes(data.text(test="a.txt.gz", length=5).test.windows[0].tolist()) == b"ab\ncd"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_is_cut_into_disjoint_windows_however_it_is_saved(encoding, newline):
    Path("a.txt").write_text("ab\n\ncdé\nfgh", encoding=encoding, newline=newline)
    windows = data.text(test="a.txt", length=5).test.windows
    assert [bytes(window.tolist()) for window in windows] == [b"ab\n\nc", "dé\nf".encode()]


def test_lines_as_rows_is_wikitexts_protocol():
    Path("a.txt").write_text(" \n = A = \n \n b \n")
    expected = "\n\n".join(["", " = A = \n", "", " b \n"]).encode()
    (window,) = data.text(test="a.txt", length=len(expected), lines_as_rows=True).test.windows
    assert bytes(window.tolist()) == expected


def test_text_that_is_too_short_or_missing_is_named():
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


@pytest.mark.slow
def test_tiny_shakespeare_is_whole():
    found = data.tiny_shakespeare(length=2)
    tokens = torch.cat([found.train.windows, found.test.windows]).flatten().tolist()
    text = "".join(found.class_names[token] for token in tokens)
    assert (len(text), found.classes, len(found.test)) == (1_115_394, 65, 111_540 // 2)
    assert hashlib.sha256(text.encode()).hexdigest().startswith("86c4e6aa9db7c042")


@pytest.mark.parametrize("suffix", ["txt", "csv"])
@pytest.mark.parametrize(("width", "length"), [(30, 31), (22, 256), (45, 16), (70, 128)])
def test_lines_are_recognised_in_another_order(suffix, width, length):
    draw = random.Random(0)
    lines = ["".join(draw.choices("abcdefghijklmnop", k=width)) for _ in range(500)]

    def windows(some):
        content = "\n".join(["text", *some])
        return data.text(test=written(f"a.{suffix}", content), length=length).test

    trained = windows(lines[:400])
    assert share_seen(windows(draw.sample(lines[:400], 200)), trained) > 0.3
    assert share_seen(windows(lines[400:]), trained) == 0


def test_a_plays_recurring_short_lines_are_no_overlap():
    plays = data.tiny_shakespeare(length=16)
    assert share_seen(plays.test, plays.train) < 0.002
