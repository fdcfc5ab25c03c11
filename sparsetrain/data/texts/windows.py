"""Text for language modelling, cut into disjoint windows of tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from sparsetrain.base import files
from sparsetrain.data.dataset import Batch, Dataset, DeviceSplit
from sparsetrain.data.digests import row_digests
from sparsetrain.data.texts import tables
from sparsetrain.data.texts.hub import hub_tables
from sparsetrain.data.texts.passages import passage_hashes
from sparsetrain.data.texts.tokenizing import load_tokenizer
from sparsetrain.errors import UsageError, check_at_least, refuse_in_new_runs

_SHAKESPEARE = Path(__file__).with_name("tiny_shakespeare.txt.gz")
_BETWEEN_ROWS = "\n\n"


@dataclass(frozen=True, eq=False)
class WindowSplit(DeviceSplit):
    """A batch is one tensor of tokens, as (windows, length)."""

    windows: Tensor
    digests: Tensor
    input_kind = "tokens"

    def __len__(self) -> int:
        return len(self.windows)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.windows.shape[1],)

    def example(self) -> Tensor:
        return self.windows[:1].cpu()

    def fingerprint(self) -> str:
        return files.checksum([self.windows.cpu()])

    def example_digests(self) -> Tensor:
        return self.digests

    def subset(self, indices: Tensor) -> "WindowSplit":
        return replace(self, windows=self.windows[indices], digests=self.digests[indices.cpu()])

    def to(self, device: torch.device) -> "WindowSplit":
        return replace(self, windows=self.windows.to(device))

    def _table(self, indices: Tensor, seed: int | None) -> Tensor:
        return indices[:, None].to(self.windows.device)

    def _gathered(self, plan: Tensor) -> Batch:
        return self.windows.index_select(0, plan[:, 0])


def text(
    train: str | None = None,
    test: str | None = None,
    length: int = 256,
    tokenizer: str | None = None,
    name: str | None = None,
    subset: str | None = None,
    text_column: str = "text",
    lines_as_rows: bool = False,
    test_windows: int | None = None,
) -> Dataset:
    """Load text for language modelling, cut into disjoint windows of tokens.

    A text file is read as it stands. The rows of a table (CSV, TSV, JSON Lines, a JSON list or
    Parquet) are joined by blank lines. Either may be gzipped. Tokens after the last whole window
    are dropped. Parquet, the hub and tokenizers need the `text` extra.

    Args:
        train: The file to train on. Without one, a run can only evaluate.
        test: The file to test on. Without one, the last tenth of the training text is held out.
        length: The number of tokens in a window.
        tokenizer: A tokenizer of transformers, by its name or folder. By default, or with `bytes`,
            each byte of UTF-8 is a token. A run with `model=hf` passes that model's.
        name: A dataset on the Hugging Face hub, or its folder. `train` and `test` then name its
            splits, which by default are those so called. Without a test split, that for validation
            is taken.
        subset: The configuration of that dataset, such as `wikitext-2-raw-v1`.
        text_column: The heading of the text in a table.
        lines_as_rows: Whether to join a text file's lines by blank lines, as is done for the
            published perplexities on WikiText.
        test_windows: If given, only this many windows are scored, from the start.

    Examples:
        >>> from pathlib import Path
        >>> from sparsetrain import data
        >>> _ = Path("notes.txt").write_text("0123456789" * 100)
        >>> notes = data.text("notes.txt", length=20)
        >>> len(notes.train), len(notes.test), notes.classes
        (45, 5, 256)
    """
    check_at_least("data.length", length, 2)
    if name is not None:
        found, notes = hub_tables(name, subset, train, test, {text_column: "text_column"})
        texts = {role: (table.place, _joined(table, text_column)) for role, table in found.items()}
    elif train or test:
        paths, notes = tables.existing_files(train, test, subset), []
        are_tables = [tables.is_table(path) for path in paths.values()]
        if lines_as_rows and all(are_tables):
            refuse_in_new_runs("data.lines_as_rows does nothing for a table.")
        if text_column != "text" and not any(are_tables):
            refuse_in_new_runs(
                "data.text_column does nothing for plain text. The name of a table ends in .csv, "
                ".tsv, .jsonl, .json or .parquet."
            )
        texts = {
            role: (str(path), _read(path, text_column, lines_as_rows))
            for role, path in paths.items()
        }
    else:
        raise UsageError("data=text needs files in data.train and data.test, or a data.name.")
    if "test" not in texts:
        notes.append("There is no data.test, so the last tenth of the text is held out for it.")
    encoder = load_tokenizer(tokenizer)
    streams = {role: (place, encoder.stream(content)) for role, (place, content) in texts.items()}
    title = name or Path(train or test or "").name
    data = _dataset(title, encoder.size, encoder.spell, streams, length, test_windows)
    return replace(data, note="\n".join(notes) or None)


def tiny_shakespeare(length: int = 64, tokenizer: str | None = None) -> Dataset:
    """Load 1.1 MB of Shakespeare's plays, as gathered by Andrej Karpathy.

    The text ships with the package. It is cut into disjoint windows, and its last tenth is the test
    split.

    Args:
        length: The number of tokens in a window.
        tokenizer: A tokenizer of transformers, by its name or folder, or `bytes`. By default, a
            token is one of the text's 65 characters.

    Examples:
        >>> from sparsetrain import data
        >>> plays = data.tiny_shakespeare(length=13)
        >>> "".join(plays.class_names[token] for token in plays.train.example()[0])
        'First Citizen'
    """
    check_at_least("data.length", length, 2)
    plays, alphabet = tables.read_text(_SHAKESPEARE), None
    if tokenizer is None:
        codes, tokens = load_tokenizer("bytes").stream(plays).unique(return_inverse=True)
        alphabet, size = [chr(code) for code in codes.tolist()], len(codes)
        spell: Callable[[int], str] = alphabet.__getitem__
    else:
        encoder = load_tokenizer(tokenizer)
        tokens, size, spell = encoder.stream(plays), encoder.size, encoder.spell
    data = _dataset("tiny_shakespeare", size, spell, {"train": ("The text", tokens)}, length, None)
    return replace(data, class_names=alphabet)


def _dataset(
    name: str,
    vocabulary: int,
    spell: Callable[[int], str],
    streams: dict[str, tuple[str, Tensor]],
    length: int,
    test_windows: int | None,
) -> Dataset:
    """Cut the text into windows. For each role, `streams` has a name for messages and tokens."""
    if "test" not in streams:
        # As a text grows at its end, this boundary moves on, away from all that was trained on.
        place, tokens = streams["train"]
        end = int(0.9 * len(tokens))
        streams = {
            "train": (place, tokens[:end]),
            "test": (f"The last tenth of {place}, which is held out for testing,", tokens[end:]),
        }
    splits = {
        role: _windows(place, tokens, length, vocabulary, spell)
        for role, (place, tokens) in streams.items()
    }
    test = splits["test"]
    if test_windows is not None:
        if not 1 <= test_windows <= len(test):
            raise UsageError(f"data.test_windows must be from 1 to the text's {len(test):,}.")
        test = test.subset(torch.arange(test_windows))
    return Dataset(name, vocabulary, splits.get("train"), test, task="causal_lm")


def _windows(
    place: str, tokens: Tensor, length: int, vocabulary: int, spell: Callable[[int], str]
) -> WindowSplit:
    if len(tokens) < length:
        raise UsageError(
            f"{place} is too short: it has {len(tokens):,} tokens, and one window has {length:,}. "
            "Give more text, or lower data.length."
        )
    end = len(tokens) // length * length
    least = passage_hashes(tokens, vocabulary, spell)[:end].view(-1, length).amin(1, keepdim=True)
    return WindowSplit(tokens[:end].view(-1, length), row_digests(least))


def _read(path: Path, column: str, lines_as_rows: bool) -> str:
    if tables.is_table(path):
        return _joined(tables.read_table(path, {column: "text_column"}), column)
    content = tables.read_text(path)
    if not lines_as_rows:
        return content
    # The hub's copy of WikiText has these rows, from which published perplexities are worked out.
    lines = content.removesuffix("\n").split("\n")
    return _BETWEEN_ROWS.join(f"{line}\n" if line.strip() else "" for line in lines)


def _joined(table: tables.TextTable, column: str) -> str:
    return _BETWEEN_ROWS.join(table.texts(column))
