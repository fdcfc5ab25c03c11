"""Short texts that each have a class or a number."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetrain.base import files
from sparsetrain.data.dataset import Batch, Dataset, Split, divided
from sparsetrain.data.texts import tables
from sparsetrain.data.texts.tokenizing import load_tokenizer
from sparsetrain.errors import UsageError, check_at_least

_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class SentenceSplit(Split):
    """A batch has `input_ids`, `attention_mask` and `labels`, padded to its longest text."""

    tokens: Tensor
    lengths: Tensor
    labels: Tensor
    usual_length: int
    """The mean length over the whole dataset. FLOPs are counted for a text of this length."""
    device: torch.device = _CPU
    input_kind = "sentences"

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.usual_length,)

    def example(self) -> dict[str, Tensor]:
        tokens = self.tokens[:1, : self.usual_length]
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}

    def evaluation_order(self) -> Tensor:
        """Sort the texts by length, so that a batch needs little padding, which costs time."""
        return self.lengths.argsort(stable=True)

    def fingerprint(self) -> str:
        return files.checksum([self.tokens, self.lengths, self.labels])

    def subset(self, indices: Tensor) -> "SentenceSplit":
        parts = {key: getattr(self, key)[indices] for key in ("tokens", "lengths", "labels")}
        return replace(self, **parts)

    def to(self, device: torch.device) -> "SentenceSplit":
        return replace(self, device=device)

    def batches(self, indices: Sequence[Tensor], seed: int | None = None) -> Iterator[Batch]:
        for batch in indices:
            lengths = self.lengths[batch]
            places = torch.arange(int(lengths.max()))
            tensors = {
                "input_ids": self.tokens[batch, : len(places)],
                "attention_mask": (places < lengths[:, None]).long(),
                "labels": self.labels[batch],
            }
            yield {key: each.to(self.device, non_blocking=True) for key, each in tensors.items()}


def labelled_text(
    train: str | None = None,
    test: str | None = None,
    text_column: str = "text",
    label_column: str = "label",
    length: int = 128,
    tokenizer: str | None = None,
    name: str | None = None,
    subset: str | None = None,
    numeric: bool = False,
) -> Dataset:
    """Load short texts that each have a class or a number. Needs the `text` extra.

    A table is CSV or TSV with a line of headings, JSON Lines, or Parquet. Classes are numbered in
    their sorted order, unless the table declares its own. A batch is a mapping of `input_ids`,
    `attention_mask` and `labels`.

    Args:
        train: The file of the training table. Without one, a run can only evaluate.
        test: The file of the test table. Without one, a tenth of the training rows is held out.
        text_column: The heading of the texts.
        label_column: The heading of the labels.
        length: The most tokens of a text. The rest is cut off.
        tokenizer: A tokenizer of transformers, by its name or folder. By default, or with `bytes`,
            each byte of UTF-8 is a token. A run with `model=hf` passes that model's.
        name: A dataset on the Hugging Face hub. `train` and `test` then name its splits, which by
            default are those so called.
        subset: The configuration of that dataset, such as `sst2`.
        numeric: Whether the labels are values to regress on, and not classes.

    Examples:
        >>> from pathlib import Path
        >>> from sparsetrain import data
        >>> _ = Path("reviews.csv").write_text("text,label\\nFine.,good\\nDull.,bad\\n")
        >>> data.labelled_text("reviews.csv", "reviews.csv").class_names
        ['bad', 'good']
    """
    check_at_least("data.length", length, 1)
    sources = {"train": train, "test": test}
    if name is not None:
        found = tables.hub_tables(name, subset, sources)
    elif train is None and test is None:
        raise UsageError("data=labelled_text needs data.train and data.test, or a data.name.")
    else:
        paths = {role: tables.existing_file(file, role) for role, file in sources.items() if file}
        found = {role: tables.read_table(path) for role, path in paths.items()}
    rows = {role: _rows(table, text_column, label_column) for role, table in found.items()}
    first = next(iter(found))
    classes = None
    if not numeric:
        classes = found[first].label_names(label_column, "label_column")
        classes = classes or _classes(found[first].place, [label for _, label in rows[first]])
    encoder = load_tokenizer(tokenizer)
    encoded = {role: encoder.sentences([t for t, _ in own], length) for role, own in rows.items()}
    sizes = [len(sentence) for own in encoded.values() for sentence in own]
    longest, usual = max(sizes), max(round(sum(sizes) / len(sizes)), 1)
    splits: dict[str, Split] = {
        role: SentenceSplit(
            torch.tensor([each + [encoder.padding] * (longest - len(each)) for each in own]),
            torch.tensor([len(each) for each in own]),
            _targets(found[role], label_column, [label for _, label in rows[role]], classes),
            usual,
        )
        for role, own in encoded.items()
    }
    notes = []
    if full := sizes.count(length):
        notes.append(f"{full:,} texts fill data.length={length} tokens, and any more are cut off.")
    if "test" not in splits:
        if len(splits["train"]) < 10:
            raise UsageError(f"{train} has too few rows to hold some out. Give a data.test.")
        splits["train"], splits["test"] = divided(splits["train"], len(sizes) // 10, "test")
        notes.append("There is no data.test, so a tenth of the rows is held out for it.")
    return Dataset(
        name or Path(train or test or "").name,
        1 if classes is None else len(classes),
        splits.get("train"),
        splits["test"],
        note="\n".join(notes) or None,
        class_names=classes,
        task="regression" if numeric else "classification",
    )


def _rows(table: tables.Table, text_column: str, label_column: str) -> list[tuple[str, str]]:
    """Each text with its label. Rows that have neither, as spreadsheets leave them, are dropped."""
    texts = table.column(text_column, "text_column")
    labels = table.column(label_column, "label_column")
    rows = []
    for number, cells in enumerate(zip(texts, labels, strict=True), 1):
        text, label = ("" if cell is None else str(cell).strip() for cell in cells)
        if bool(text) != bool(label):
            lacking = label_column if text else text_column
            raise UsageError(f"{table.place}: row {number:,} has nothing under {lacking!r}.")
        if (text, label) == (text_column, label_column):
            raise UsageError(f"{table.place}: row {number:,} repeats the headings.")
        if text:
            # One tool saves a class as 1, and another as 1.0.
            value = _number(label)
            rows.append((text, str(int(value)) if value is not None and value % 1 == 0 else label))
    if not rows:
        raise UsageError(f"{table.place} has no rows.")
    return rows


def _classes(place: str, labels: Sequence[str]) -> list[str]:
    """List the classes: numbers in numerical order, and words in alphabetical order."""
    names = sorted(set(labels), key=lambda name: (_number(name) or 0, name.casefold(), name))
    if len(names) < 2:
        raise UsageError(f"{place} has only the label {names[0]!r}. At least two are needed.")
    if fractions := [name for name in names if (_number(name) or 0) % 1]:
        raise UsageError(
            f"{place} has labels such as {fractions[0]}, which are no classes. Use task=regression."
        )
    for one, other in pairwise(names):
        if one.casefold() == other.casefold():
            raise UsageError(f"{place} has both {one!r} and {other!r} as labels. Keep one of them.")
    return names


def _targets(
    table: tables.Table, column: str, labels: Sequence[str], classes: Sequence[str] | None
) -> Tensor:
    values: list[Any]
    if classes is None:
        values, wanted = [_number(label) for label in labels], "no number"
    else:
        is_numbered = table.label_names(column, "label_column") is not None
        numbers = {str(n) if is_numbered else name.casefold(): n for n, name in enumerate(classes)}
        values = [numbers.get(label.casefold()) for label in labels]
        wanted = f"none of the training classes ({', '.join(classes[:8])})"
    if None in values:
        label = labels[values.index(None)]
        hidden = ""
        if label == "-1":
            hidden = " The hub hides test labels as -1, so try data.test=validation."
        raise UsageError(f"{table.place} has the label {label!r}, which is {wanted}.{hidden}")
    return torch.tensor(values)


def _number(text: str) -> float | None:
    try:
        return value if math.isfinite(value := float(text)) else None
    except ValueError:
        return None
