"""Text for language modelling, cut into disjoint windows of tokens."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from sparsetrain.data.dataset import Dataset
from sparsetrain.data.images.caching import cache_file, recalled, remember
from sparsetrain.data.texts import tables
from sparsetrain.data.texts.hub import hub_tables
from sparsetrain.data.texts.passages import window_digests
from sparsetrain.data.texts.text_files import existing_files, lines_of, names_files, text_pieces
from sparsetrain.data.texts.token_files import Text, Tokens, text_cache, tokens_of
from sparsetrain.data.texts.tokenizing import Tokenizer, load_tokenizer
from sparsetrain.data.texts.window_split import WindowSplit
from sparsetrain.errors import UsageError, check_at_least, refuse_in_new_runs

Bos = Literal["auto", "each", "once", "papers"]
USUAL_LENGTH = 256
_SHAKESPEARE = Path(__file__).with_name("tiny_shakespeare.txt.gz")
_BETWEEN_ROWS = "\n\n"
#: The digests of fewer tokens are worked out as quickly as they are read from the cache.
_TOKENS_WORTH_CACHING = 2**21


def text(
    train: str | None = None,
    test: str | None = None,
    length: int | None = None,
    tokenizer: str | None = None,
    name: str | None = None,
    subset: str | None = None,
    text_column: str = "text",
    lines_as_rows: bool | Literal["if_plain"] = False,
    test_windows: int | None = None,
    train_windows: int | Literal["auto"] | None = "auto",
    bos: Bos = "auto",
) -> Dataset:
    """Load text for language modelling, cut into disjoint windows of tokens.

    A text file is read as it stands. The rows of a table (CSV, TSV, JSON Lines, a JSON list or
    Parquet) are joined by blank lines. Either may be gzipped. Tokens after the last whole window
    are dropped. The text is read in pieces, and its tokens are kept in a file under
    `~/.cache/sparsetrain/texts`, which is safe to delete. Parquet, the hub and tokenizers need the
    `text` extra. A window has one prediction fewer than it has tokens.

    To find overlap between splits, a window is recognised by one passage of 64 characters or 32 of
    a tokenizer's tokens, or by one shorter line with at least 20 letters and digits. Reordered
    lines go unnoticed if they have fewer letters than that, or if the tokenizer drops line breaks,
    as BERT's does.

    Args:
        train: The file to train on, a glob of shards, or `hf://datasets/OWNER/NAME/FILE`. Without
            one, a run can only evaluate.
        test: The file to test on. Without one, the last tenth of the training text is held out.
        length: The number of tokens in a window, by default 256. A run with `model=hf` passes
            2,048, or as many as that model takes.
        tokenizer: A tokenizer of transformers, by its name or folder. By default, or with `bytes`,
            each byte of UTF-8 is a token. A run with `model=hf` passes that model's.
        name: A dataset on the Hugging Face hub, or its folder. `train` and `test` then name its
            splits, which by default are those so called, or slices such as `train[:10%]`. Without
            a test split, that for validation is taken. One of the two may still name files.
        subset: The configuration of that dataset, such as `wikitext-2-raw-v1`.
        text_column: The heading of the text in a table.
        lines_as_rows: Whether to join a text file's lines by blank lines, as is done for the
            published perplexities on WikiText. `if_plain` does so too, and accepts tables alone.
        test_windows: If given, only this many windows are scored, from the start.
        train_windows: A number uses only so many training windows, from the start. If there is a
            test text, the rest is not even read. `auto` uses all, except in a run that does not
            train, which takes the first 4 million tokens.
        bos: With `auto`, each window starts with the tokens that the tokenizer puts before a text,
            if any. With `each`, it starts with a BOS token even if the tokenizer adds none. With
            `once`, only the whole text gets the tokenizer's. `papers` is `once`, as for the
            published perplexities of pruned models. Gemma is useless without a BOS, so it has one
            in each window under `auto` and `papers`.

    Examples:
        >>> from pathlib import Path
        >>> from sparsetrain import data
        >>> _ = Path("notes.txt").write_text("0123456789" * 100)
        >>> notes = data.text("notes.txt", length=20)
        >>> len(notes.train), len(notes.test), notes.classes
        (45, 5, 256)
    """
    length = USUAL_LENGTH if length is None else length
    train_windows = None if train_windows == "auto" else train_windows
    check_at_least("data.length", length, 2)
    for key, count in (("train_windows", train_windows), ("test_windows", test_windows)):
        if count is not None:
            check_at_least(f"data.{key}", count, 1)
    if not (name or train or test):
        raise UsageError("data=text needs files in data.train and data.test, or a data.name.")
    choices = {"train": train, "test": test}
    files = {role: own for role, own in choices.items() if own and (not name or names_files(own))}
    texts: dict[str, Text] = {}
    notes: list[str] = []
    if name:
        texts, notes = _splits(name, subset, choices, files, text_column, train_windows is not None)
    paths = existing_files(files.get("train"), files.get("test"), None if name else subset)
    if not name:
        _check_reading_keys(paths, text_column, lines_as_rows)
    for role, shards in paths.items():
        texts[role] = Text(files[role], partial(_read, shards, text_column, bool(lines_as_rows)))
    scored = paths.get("test" if "test" in texts else "train", [])
    joins_lines = bool(lines_as_rows) and not all(map(tables.is_table, scored))
    if "test" not in texts:
        notes.append("There is no data.test, so the last tenth of the text is held out for it.")
    encoder, limits = load_tokenizer(tokenizer), {"train": train_windows, "test": test_windows}
    cutter, streams = _Cutter.of(encoder, length, bos), {}
    for role, own in texts.items():
        limit = limits[role] if "test" in texts else None
        # One window more shows whether the text goes on.
        needed = None if limit is None else (limit + 1) * length
        streams[role] = own.place, tokens_of(own, encoder, needed)
    called = Path(files["train"]).name if "train" in files else name or Path(test or "").name
    return replace(cutter, joins_lines=joins_lines).dataset(called, streams, limits, notes)


def _splits(
    name: str,
    subset: str | None,
    choices: Mapping[str, str | None],
    in_files: Collection[str],
    column: str,
    needs_only_start: bool,
) -> tuple[dict[str, Text], list[str]]:
    """A dataset's texts for the roles that no file takes, and notes for the user."""
    train, test = (None if role in in_files else choices[role] for role in ("train", "test"))
    found: dict[str, tables.Parts] = {}
    notes: list[str] = []
    if len(in_files) < len(choices):
        found, notes = hub_tables(
            name,
            subset,
            train,
            test,
            {column: "text_column"},
            in_parts=True,
            needs_only_start=needs_only_start,
            needs_test="test" not in in_files,
        )
    texts = {
        role: Text(f"The {role} text of {name}", partial(_rows_joined, parts, column))
        for role, parts in found.items()
        if role not in in_files
    }
    if not texts:
        raise UsageError(
            f"data.name={name} does nothing, since only files are read. Name one of its splits in "
            "data.train or data.test."
        )
    return texts, notes


def _check_reading_keys(paths: dict[str, list[Path]], column: str, lines_as_rows: object) -> None:
    are_tables = [tables.is_table(path) for shards in paths.values() for path in shards]
    if lines_as_rows is True and all(are_tables):
        refuse_in_new_runs("data.lines_as_rows does nothing for a table.")
    if column != "text" and not any(are_tables):
        refuse_in_new_runs(
            "data.text_column does nothing for plain text. The name of a table ends in .csv, "
            ".tsv, .jsonl, .json or .parquet."
        )


def tiny_shakespeare(length: int = 64, tokenizer: str | None = None, bos: Bos = "auto") -> Dataset:
    """Load 1.1 MB of Shakespeare's plays, as gathered by Andrej Karpathy.

    The text ships with the package. It is cut into disjoint windows, and its last tenth is the test
    split.

    Args:
        length: The number of tokens in a window.
        tokenizer: A tokenizer of transformers, by its name or folder, or `bytes`. By default, a
            token is one of the text's 65 characters.
        bos: Which windows start with a BOS token, as in `text`.

    Examples:
        >>> from sparsetrain import data
        >>> plays = data.tiny_shakespeare(length=13)
        >>> "".join(plays.class_names[token] for token in plays.train.example()[0])
        'First Citizen'
    """
    check_at_least("data.length", length, 2)
    plays, encoder = Text("The text", partial(text_pieces, _SHAKESPEARE)), load_tokenizer(tokenizer)
    cutter, alphabet = _Cutter.of(encoder, length, bos), None
    if tokenizer is None:
        codes = np.frombuffer("".join(plays.pieces()).encode(), np.uint8)
        occurs = np.bincount(codes) > 0
        alphabet = [chr(code) for code in occurs.nonzero()[0].tolist()]
        tokens = Tokens((occurs.cumsum() - 1).astype(np.uint8)[codes], None)
        cutter = replace(cutter, vocabulary=len(alphabet), spell=alphabet.__getitem__)
    else:
        tokens = tokens_of(plays, encoder)
    data = cutter.dataset("tiny_shakespeare", {"train": (plays.place, tokens)}, {}, [])
    return replace(data, class_names=alphabet)


@dataclass(frozen=True)
class _Cutter:
    """How tokens are cut into windows."""

    length: int
    vocabulary: int
    spell: Callable[[int], str]
    start_of_text: tuple[int, ...]
    """The tokens that the tokenizer has put before the whole text."""
    start_of_window: tuple[int, ...]
    """Those that each window gets in their place, if any."""
    joins_lines: bool = False
    """Whether blank lines were put between those of the test file, which changes its perplexity."""

    @classmethod
    def of(cls, encoder: Tokenizer, length: int, bos: Bos) -> "_Cutter":
        if bos in ("auto", "papers") and encoder.needs_bos:
            bos = "each"
        start = () if bos in ("once", "papers") else encoder.start
        if bos == "each" and not start:
            if encoder.bos is None:
                raise UsageError("data.bos=each needs a tokenizer with a BOS token. Use auto.")
            start = (encoder.bos,)
        check_at_least("data.length", length, len(start) + 1)
        return cls(length, encoder.size, encoder.spell, encoder.start, start)

    def dataset(
        self,
        name: str,
        streams: dict[str, tuple[str, Tokens]],
        limits: dict[str, int | None],
        notes: Sequence[str],
    ) -> Dataset:
        """For each role, `streams` has a name for messages and tokens, and `limits` its windows."""
        first = len(self.start_of_text) if self.start_of_window else 0
        spans = {role: range(first, len(tokens.ids)) for role, (_, tokens) in streams.items()}
        if "test" not in streams:
            # As a text grows at its end, this boundary moves on, away from all that was trained on.
            (place, tokens), whole = streams["train"], spans["train"]
            held_out = f"The last tenth of {place}, which is held out for testing,"
            streams, end = streams | {"test": (held_out, tokens)}, int(0.9 * len(whole))
            spans = {"train": whole[:end], "test": whole[end:]}
        splits = {
            role: self._windows(place, tokens, spans[role], limits.get(role))
            for role, (place, tokens) in streams.items()
        }
        train, test, notes = splits.get("train"), splits["test"], list(notes)
        if (limits.get("test") or 0) > len(test):
            raise UsageError(f"data.test_windows must be from 1 to the text's {len(test):,}.")
        if train is not None and len(train) < len(spans["train"]) // self._width:
            notes.append(f"Only the first {len(train):,} windows of the training text are used.")
        note = "\n".join([*notes, self._protocol(len(test))])
        return Dataset(name, self.vocabulary, train, test, note=note, task="causal_lm")

    @property
    def _width(self) -> int:
        """How many of a window's tokens are the text's."""
        return self.length - len(self.start_of_window)

    def _windows(self, place: str, tokens: Tokens, span: range, limit: int | None) -> WindowSplit:
        if len(span) < self._width:
            raise UsageError(
                f"{place} is too short: it has {len(span):,} tokens, and one window has "
                f"{self._width:,}. Give more text, or lower data.length."
            )
        count = min(len(span) // self._width, limit or len(span))
        ids = tokens.ids[span.start : span.stop]
        digests = partial(window_digests, ids, self._width, count, self.vocabulary, self.spell)
        if tokens.key is not None and count * self._width >= _TOKENS_WORTH_CACHING:
            subject = f"{tokens.key} {span} {self._width} {count}"
            found = _cached(cache_file(text_cache(), "digests", subject), digests)
        else:
            found = digests()
        rows = ids[: count * self._width].reshape(count, self._width)
        return WindowSplit(rows, found, self.start_of_window)

    def _protocol(self, windows: int) -> str:
        """All that a perplexity depends on, besides the text and the tokenizer."""
        start = "".join(map(self.spell, self.start_of_window or self.start_of_text))
        if self.start_of_window:
            bos = f"each starts with {start}"
        else:
            bos = f"only the text starts with {start}" if self.start_of_text else "no BOS token"
        lines = " The file's lines are joined by blank lines." if self.joins_lines else ""
        return (
            f"Protocol: {windows:,} disjoint test windows of {self.length:,} tokens ({bos}), in "
            f"which {windows * (self.length - 1):,} tokens are scored.{lines}"
        )


def _cached(path: Path, digests: Callable[[], torch.Tensor]) -> torch.Tensor:
    if (found := recalled(path)) is not None:
        return found[0]["digests"]
    remember(path, {"digests": (made := digests())}, {})
    return made


def _read(shards: Sequence[Path], column: str, lines_as_rows: bool) -> Iterator[str]:
    for number, path in enumerate(shards):
        if number:
            yield _BETWEEN_ROWS
        if tables.is_table(path):
            parts = partial(tables.table_parts, path, {column: "text_column"}, in_parts=True)
            yield from _rows_joined(parts, column)
        elif lines_as_rows:
            yield from _joined(_wikitext_rows(lines_of(text_pieces(path))))
        else:
            yield from text_pieces(path)


def _wikitext_rows(lines: Iterator[str]) -> Iterator[list[str]]:
    """The rows of the hub's copy of WikiText, from which published perplexities are worked out."""
    rows, line = [], next(lines)
    for following in lines:
        rows.append(f"{line}\n" if line.strip() else "")
        line = following
        if len(rows) == tables.ROWS_PER_PART:
            yield rows
            rows = []
    if line:  # The file does not end with a newline.
        rows.append(f"{line}\n" if line.strip() else "")
    yield rows


def _rows_joined(parts: tables.Parts, column: str) -> Iterator[str]:
    return _joined(part.texts(column) for part in parts())


def _joined(parts: Iterable[list[str]]) -> Iterator[str]:
    for number, rows in enumerate(filter(None, parts)):
        yield _BETWEEN_ROWS * bool(number) + _BETWEEN_ROWS.join(rows)
