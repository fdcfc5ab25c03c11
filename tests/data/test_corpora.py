"""A text is read and tokenised in pieces, and gives what it would give whole."""

import gzip
import json
import random
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import huggingface_hub
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from sparsetrain import UsageError, data
from sparsetrain.base import files
from sparsetrain.data.texts import passages, seams, tables, text_files, token_files, tokenizing
from tests.support.tables import table, written

WORDS = ["the", "then", "of", "a", "rose", "roses", "café", "1234567", "語", "...", "<s>", "it's"]
GROUPED_DIGITS = pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}| ?[^\s\d]+|\s+"), "isolated")


def prose(words, between=(" ", " ", " ", "  ", "\n", ".\n\n"), seed=0):
    draw = random.Random(seed)
    return "".join(draw.choice(WORDS) + draw.choice(between) for _ in range(words))


def saved_tokenizer(kind, around=None):
    """Each kind is built as a family's own is: GPT-2, Llama 2 in two ways, Llama 3, T5 and BERT."""
    model, trainer = {
        "unigram": (models.Unigram(), trainers.UnigramTrainer),
        "wordpiece": (models.WordPiece(unk_token="<unk>"), trainers.WordPieceTrainer),
    }.get(kind, (models.BPE(), trainers.BpeTrainer))
    inner = tokenizers.Tokenizer(model)
    if kind == "prepended":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        inner.normalizer = normalizers.Sequence(steps)
    else:
        inner.pre_tokenizer = {
            "byte_level": pre_tokenizers.ByteLevel(add_prefix_space=True),
            "metaspace": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
            "digits": GROUPED_DIGITS,
            "unigram": pre_tokenizers.Metaspace(),
            "wordpiece": pre_tokenizers.BertPreTokenizer(),
        }[kind]
    options = {"unk_token": "<unk>"} if kind == "unigram" else {}
    special = ["<unk>", "<s>", "</s>"]
    sample = [prose(30, seed=seed) for seed in range(20)] + ["a" * 16, "0123456789" * 3] * 20
    inner.train_from_iterator(
        sample, trainer(vocab_size=120, special_tokens=special, show_progress=False, **options)
    )
    if around:
        inner.post_processor = processors.TemplateProcessing(
            around, None, [("<s>", 1), ("</s>", 2)]
        )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")
    tokenizer.save_pretrained(kind)
    return tokenizer


def flat(split):
    return split.windows.flatten().tolist()


def cached_files():
    return sorted(token_files.text_cache().glob("*.bin"))


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(seams, "_PIECE", 241)
    monkeypatch.setattr(seams, "_CONTEXT", 60)
    monkeypatch.setattr(text_files, "_BYTES_PER_PIECE", 37)
    monkeypatch.setattr(tables, "_CHARACTERS_PER_PART", 100)
    monkeypatch.setattr(tables, "ROWS_PER_PART", 3)
    monkeypatch.setattr(token_files, "_SPARE_TOKENS", 130)


@pytest.mark.parametrize(
    "kind", ["byte_level", "prepended", "metaspace", "digits", "unigram", "wordpiece"]
)
def test_pieces_give_the_tokens_of_the_whole_text(kind, small_pieces):
    tokenizer, ours = saved_tokenizer(kind, "<s> $A </s>"), tokenizing.Pretrained(kind)
    runs = "".join(prose(50, seed=n) + run * (500 + n) for n, run in enumerate("a 7\n."))
    for text in (prose(600), prose(600, [" "]), prose(600, [""]), runs, ""):
        pieces = list(ours.stream(text[start : start + 99] for start in range(0, len(text), 99)))
        assert [token for piece in pieces for token in piece] == tokenizer(text)["input_ids"]
    assert len(list(ours.stream([prose(600, [" "])]))) > 10


@pytest.mark.parametrize("width", [5, 64, 300])
def test_digests_do_not_depend_on_how_many_are_worked_out_at_once(width, monkeypatch):
    tokens = np.frombuffer(prose(2000, [" "] * 8 + ["\n"]).encode(), np.uint8)
    arguments = (tokens, width, len(tokens) // width, 256, tokenizing.Bytes().spell)
    whole = passages.window_digests(*arguments)
    monkeypatch.setattr(passages, "_TOKENS_AT_ONCE", 100)
    assert torch.equal(passages.window_digests(*arguments), whole)


def test_each_format_gives_the_rows_joined_by_blank_lines(small_pieces):
    rows = [prose(9, seed=seed).replace("the", '"\\,') for seed in range(30)]
    records = [{"url": 1.5, "text": row} for row in rows]
    lines = [json.dumps(record, ensure_ascii=False) + "\r\n" for record in records]
    written("a.json.gz", gzip.compress("".join(lines).encode()))
    written("b.json", json.dumps(records))
    written("c.csv", table([(row, "x") for row in rows]))
    written("d.txt", "\n\n".join(rows).replace("\n", "\r\n").encode("utf-16"))
    datasets.Dataset.from_list(records).to_parquet("e.parquet")
    for number in range(3):
        written(f"shards/{number}.jsonl", "".join(lines[10 * number : 10 * number + 10]))
    expected = "\n\n".join(rows).encode()
    for name in ("a.json.gz", "b.json", "c.csv", "d.txt", "e.parquet", "shards/*.jsonl"):
        assert bytes(flat(data.text(test=name, length=len(expected)).test)) == expected
    assert len(cached_files()) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"a line\r\n" * 40 + b"caf\xe9\n", r"not UTF-8 text \(line 41\)"),
        ("a.jsonl", '{"text": "a line"}\n' * 40 + '{"text": "a\n', "line 41 is not valid JSON"),
        ("a.json", "[" + '"a line",\n' * 40 + '"cut"', "line 41 is not valid JSON"),
        ("a.csv", "text\n" + '"a\nline"\n' * 20 + '"open\n', "line 42: a cell starts with a quot"),
    ],
)
def test_a_fault_in_a_later_piece_is_named_by_its_line(name, content, message, small_pieces):
    with pytest.raises(UsageError, match=message):
        data.text(test=written(name, content), length=2)


def test_the_cache_goes_by_contents_and_mends_itself(monkeypatch):
    tokenizer, text = saved_tokenizer("byte_level"), prose(200)
    expected = tokenizer(text)["input_ids"]
    options = {"tokenizer": "byte_level", "length": len(expected)}
    data.text(test=written("a.txt", text), **options)
    (path,) = cached_files()
    content = path.read_bytes()
    assert len(content) == len(expected) + 4  # A byte for each token of a small vocabulary.
    with monkeypatch.context() as patch:
        patch.delattr(tokenizing.Pretrained, "stream")
        tokenizer.save_pretrained("moved")
        moved = data.text(test=written("b.txt", text), **options | {"tokenizer": "moved"})
        assert flat(moved.test) == expected
    leftover = path.with_name(f".{path.name}.999999999{files.PARTIAL_SUFFIX}")
    for damaged in (content[:-9], b"", b"\x7f" + content[1:]):
        leftover.touch()
        files.write_bytes(path, damaged)
        assert flat(data.text(test="a.txt", **options).test) == expected
        assert (path.read_bytes(), leftover.exists()) == (content, False)
    data.text(test=written("a.txt", text + "a"), **options)
    tokenizer.add_tokens(["roses of"])
    tokenizer.save_pretrained("byte_level")
    data.text(test="b.txt", tokenizer="byte_level", length=2)
    assert len(cached_files()) == 3
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("b.txt").resolve()))  # It cannot be written.
    assert flat(data.text(test="b.txt", **options | {"tokenizer": "moved"}).test) == expected


def test_of_two_readers_at_once_one_tokenises_and_the_other_waits(monkeypatch):
    calls, stream = [], tokenizing.Bytes.stream

    def slow_stream(self, pieces):
        calls.append(time.sleep(0.2))
        return stream(self, pieces)

    monkeypatch.setattr(tokenizing.Bytes, "stream", slow_stream)
    texts = [token_files.Text("a.txt", lambda: ["abc"])] * 2
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(token_files.tokens_of, texts, [tokenizing.Bytes()] * 2))
    assert ([bytes(tokens.ids) for tokens in found], len(calls)) == ([b"abc"] * 2, 1)


def test_a_tokenizer_that_is_written_in_python_works_too(small_pieces):
    tokenizer, text = transformers.ByT5Tokenizer(), prose(300)
    tokenizer.save_pretrained("byt5")
    expected = tokenizer(text)["input_ids"]
    for _ in range(2):
        found = data.text(test=written("a.txt", text), tokenizer="byt5", length=len(expected))
        assert (flat(found.test), len(cached_files())) == (expected, 1)


def test_a_text_that_is_interrupted_or_changes_leaves_nothing_in_the_cache():
    def interrupted():
        yield "ab"
        raise KeyboardInterrupt

    for second, error in ((interrupted(), KeyboardInterrupt), (["abd"], UsageError)):
        text = token_files.Text("a.txt", iter([["abc"], second]).__next__)
        with pytest.raises(error):
            token_files.tokens_of(text, tokenizing.Bytes())
        assert {path.suffix for path in token_files.text_cache().iterdir()} <= {".lock"}


@pytest.mark.parametrize("tokenizer", ["bytes", "prepended"])
def test_the_first_windows_need_only_the_start_of_a_shard(tokenizer, small_pieces):
    saved_tokenizer("prepended", "<s> $A")
    shard = gzip.compress(
        "".join(json.dumps(prose(50, seed=n)) + "\n" for n in range(400)).encode()
    )
    options = {"test": written("b.txt", prose(99)), "length": 16, "tokenizer": tokenizer}
    short = data.text(written("a.json.gz", shard[:-999]), train_windows=9, **options)
    with pytest.raises(UsageError, match="incomplete gzip"):
        data.text("a.json.gz", **options)
    Path("a.json.gz").write_bytes(
        gzip.compress(b"\n".join(gzip.decompress(shard).split(b"\n")[:30]))
    )
    first = data.text("a.json.gz", **options).train.subset(torch.arange(9))
    assert short.train.fingerprint() == first.fingerprint() == files.checksum([first.windows])
    assert torch.equal(short.train.example_digests(), first.example_digests())
    assert "Only the first 9 windows of the training text" in short.note


def test_memory_does_not_grow_with_the_text():
    peaks = []
    for copies in (1, 5):
        written("a.txt", prose(1000) * 100 * copies)
        tracemalloc.start()
        data.text("a.txt", length=2048).fingerprint()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < Path("a.txt").stat().st_size / 2


def test_which_windows_start_with_a_bos():
    tokenizer, text = saved_tokenizer("prepended", "<s> $A"), prose(40).replace("<s>", "")
    bos, *tokens = tokenizer(text)["input_ids"]
    written("a.txt", text)

    def windows(name="prepended", **options):
        found = data.text(test="a.txt", length=5, tokenizer=name, test_windows=2, **options)
        return found.test.windows.tolist(), found.note

    each, once = [[bos, *tokens[:4]], [bos, *tokens[4:8]]], [[bos, *tokens[:4]], tokens[4:9]]
    protocol = "Protocol: 2 disjoint test windows of 5 tokens ({}), in which 8 tokens are scored."
    assert windows() == (each, protocol.format("each starts with <s>"))
    assert windows(bos="once") == (once, protocol.format("only the text starts with <s>"))
    assert windows(bos="papers")[0] == once
    tokens = saved_tokenizer("metaspace")(text)["input_ids"]
    each = [[bos, *tokens[:4]], [bos, *tokens[4:8]]]
    assert windows("metaspace") == ([tokens[:5], tokens[5:10]], protocol.format("no BOS token"))
    assert windows("metaspace", bos="each")[0] == each
    transformers.Gemma2Config().save_pretrained("metaspace")
    assert windows("metaspace")[0] == windows("metaspace", bos="papers")[0] == each
    with pytest.raises(UsageError, match="needs a tokenizer with a BOS"):
        windows("bytes", bos="each")


@pytest.mark.parametrize("suffix", ["json.gz", "parquet"])
def test_slices_of_a_dataset_with_only_a_training_split_are_those_of_datasets(suffix, tmp_path):
    rows = datasets.Dataset.from_dict({"text": [f"row {number:03}" for number in range(300)]})
    Path("rows").mkdir()
    if suffix == "parquet":
        rows.to_parquet("rows/train.parquet")
    else:
        rows.to_json("rows/train.json.gz", compression="gzip")
    assert "the last tenth of the text" in data.text(name="rows", length=8).note
    for choice, limit in (("train[250:260]", None), ("train[-3%:]+train[1:3]", 1)):
        chosen = datasets.load_dataset("rows", split=choice, cache_dir=str(tmp_path / "cache"))
        expected = "\n\n".join(chosen["text"]).encode()
        options = {"length": len(expected), "train_windows": limit}
        found = data.text("train[:50%]", choice, name="rows", **options)
        assert bytes(flat(found.test)) == expected
    for choice, message in (("train[400:]", "takes no row"), ("train[a]", "cannot be read")):
        with pytest.raises(UsageError, match=message):
            data.text(test=choice, name="rows")


def test_a_file_on_the_hub_is_fetched_by_its_library(monkeypatch):
    def download(repository, file, repo_type, revision):
        if (repository, file, repo_type, revision) != ("a/b", "en/c.txt", "dataset", "v1"):
            raise OSError("No such file")
        return written("c.txt", "abc")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert bytes(flat(data.text(test="hf://datasets/a/b@v1/en/c.txt", length=3).test)) == b"abc"
    with pytest.raises(UsageError, match=r"cannot be fetched\. Set data\.test to a copy"):
        data.text(test="hf://datasets/a/b/d.txt")


def test_a_datasets_split_goes_with_a_file():
    splits = {name: datasets.Dataset.from_dict({"text": [name] * 4}) for name in ("train", "other")}
    datasets.DatasetDict(splits).save_to_disk("rows")
    written("a.txt", "a file")
    found = data.text("train[:2]", "a.txt", name="rows", length=6)
    assert (bytes(flat(found.train)), bytes(flat(found.test))) == (b"train\n\ntrain", b"a file")
    found = data.text("a.txt", "other[:1]", name="rows", length=5)
    assert (bytes(flat(found.train)), bytes(flat(found.test))) == (b"a fil", b"other")
    with pytest.raises(UsageError, match="name=rows does nothing"):
        data.text("a.txt", "hf://datasets/a/b/c.txt", name="rows")


def test_two_stars_find_the_shards_at_every_depth():
    Path("all/b/c").mkdir(parents=True)
    for name in ("all/a", "all/b/b", "all/b/c/c"):
        written(f"{name}.txt", name[-1])
    assert bytes(flat(data.text(test="all/**/*.txt", length=7).test)) == b"a\n\nb\n\nc"


def test_the_protocol_says_whether_lines_were_joined():
    written("a.txt", "one\ntwo\n")
    notes = [data.text(test="a.txt", length=4, lines_as_rows=how).note for how in (False, True)]
    assert ["joined by blank lines" in note for note in notes] == [False, True]
