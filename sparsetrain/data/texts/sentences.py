"""Short texts, or pairs of them, that each have a class or a number."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetrain.base import files
from sparsetrain.data.dataset import Batch, Dataset, Split
from sparsetrain.data.digests import digests
from sparsetrain.data.holding_out import hold_out_test
from sparsetrain.data.renumbering import composed
from sparsetrain.data.texts import tables
from sparsetrain.data.texts.hub import hub_tables
from sparsetrain.data.texts.labels import Labels, spelling_of
from sparsetrain.data.texts.text_files import existing_files
from sparsetrain.data.texts.tokenizing import Columns, Encoded, load_tokenizer
from sparsetrain.errors import UsageError, check_at_least

_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class SentenceSplit(Split):
    """A batch has `input_ids`, `attention_mask` and `labels`, padded to its longest text."""

    tokens: Tensor
    lengths: Tensor
    labels: Tensor
    digests: Tensor
    """Those of the stripped texts, so the same for any tokenizer and length."""
    token_types: Tensor | None
    """A batch's `token_type_ids`, for pairs whose tokenizer has them."""
    usual_length: int
    """The mean length over the whole dataset. FLOPs are counted for a text of this length."""
    device: torch.device = _CPU
    input_kind = "sentences"

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.usual_length,)

    def example(self) -> dict[str, Tensor]:
        inputs = self._inputs(torch.tensor([0]), torch.tensor([self.usual_length]))
        if self.lengths[0] > self.usual_length:  # BART and T5 need the token that ends a text.
            inputs["input_ids"][0, -1] = self.tokens[0, self.lengths[0] - 1]
        return inputs

    def evaluation_order(self) -> Tensor:
        """Sort the texts by length, so that a batch needs little padding, which costs time."""
        return self.lengths.argsort(stable=True)

    def fingerprint(self) -> str:
        types = [] if self.token_types is None else [self.token_types]
        return files.checksum([self.tokens, self.lengths, self.labels, *types])

    def example_digests(self) -> Tensor:
        return self.digests

    def subset(self, indices: Tensor) -> "SentenceSplit":
        by_example = {key: value for key, value in vars(self).items() if isinstance(value, Tensor)}
        parts: dict[str, Any] = {key: tensor[indices] for key, tensor in by_example.items()}
        return replace(self, **parts)

    def to(self, device: torch.device) -> "SentenceSplit":
        return replace(self, device=device)

    def batches(self, indices: Sequence[Tensor], seed: int | None = None) -> Iterator[Batch]:
        for batch in indices:
            tensors = self._inputs(batch, self.lengths[batch]) | {"labels": self.labels[batch]}
            yield {key: value.to(self.device, non_blocking=True) for key, value in tensors.items()}

    def _inputs(self, batch: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        places = torch.arange(int(lengths.max()))
        inputs = {
            "input_ids": self.tokens[batch, : len(places)],
            "attention_mask": (places < lengths[:, None]).long(),
        }
        if self.token_types is not None:
            inputs["token_type_ids"] = self.token_types[batch, : len(places)].long()
        return inputs


def labelled_text(
    train: str | None = None,
    test: str | None = None,
    text_column: str | Sequence[str] = "text",
    label_column: str = "label",
    length: int = 128,
    tokenizer: str | None = None,
    name: str | None = None,
    subset: str | None = None,
    numeric: bool = False,
    unlabelled: str | float | None = None,
    check_labels: bool = True,
    verbatim: bool = True,
) -> Dataset:
    """Load short texts, or pairs of them, that each have a class or a number.

    A table is CSV or TSV with a line of headings, JSON Lines, a JSON list or Parquet, and may be
    gzipped. Classes are numbered in their sorted order, unless the table declares its own. A batch
    is a mapping of `input_ids`, `attention_mask` and `labels`. For pairs it also has
    `token_type_ids`, if the tokenizer gives them. Parquet, the hub and tokenizers need the `text`
    extra.

    A file is in UTF-8 or UTF-16. Its cells are divided by commas, semicolons, tabs or bars, and its
    headings match in upper or lower case. Quotation marks quote a cell, except in a TSV file where
    they are unbalanced, as in GLUE. For CSV and JSON files on the hub, the `datasets` library
    decides the columns' types.

    A label counts as it is written, so `01` and `1` are two classes, but `1` and `1.0` are one.
    Test labels are matched to the training classes by name, or by number if those are bare numbers.
    Without a tokenizer, the byte 255 separates the two texts of a pair.

    Args:
        train: The file of the training table. Without one, a run can only evaluate.
        test: The file of the test table. Without one, about a tenth of the rows is held out.
        text_column: The heading of the texts, or the two headings of sentence pairs.
        label_column: The heading of the labels.
        length: The most tokens of a text or a pair. The rest is cut off, from the longer of two.
        tokenizer: A tokenizer of transformers, by its name or folder. By default, or with `bytes`,
            each byte of UTF-8 is a token. A run with `model=hf` passes that model's.
        name: A dataset on the Hugging Face hub, or its folder. `train` and `test` then name its
            splits, which by default are those so called. Without a labelled test split, that for
            validation is taken.
        subset: The configuration of that dataset, such as `sst2`.
        numeric: Whether the labels are values to regress on, and not classes.
        unlabelled: The label of the rows to leave out, such as -1 in SNLI.
        check_labels: Whether to refuse labels that are likelier to be mistakes than to be meant,
            such as -1, `nan`, a list or a total.
        verbatim: Whether each text keeps the whitespace around it. It is always dropped if the
            headings are spaced, as in `label, text`.

    Raises:
        UsageError: If a row cannot be read as it is written. The message names its line.

    Examples:
        >>> from pathlib import Path
        >>> from sparsetrain import data
        >>> _ = Path("reviews.csv").write_text("text,label\\nFine.,good\\nDull.,bad\\n")
        >>> data.labelled_text(test="reviews.csv").class_names
        ['bad', 'good']
    """
    check_at_least("data.length", length, 1)
    headings = [text_column] if isinstance(text_column, str) else list(text_column)
    wanted = dict.fromkeys(headings, "text_column") | {label_column: "label_column"}
    if len(headings) not in (1, 2) or len(wanted) != len(headings) + 1:
        raise UsageError(
            "data.text_column must name one column, or two for sentence pairs, and "
            "data.label_column another."
        )
    if name is not None:

        def has_labels(parts: tables.Parts) -> bool:
            return not Labels.of(tables.whole(parts()), label_column).are_hidden

        chosen, notes = hub_tables(name, subset, train, test, wanted, can_be_scored=has_labels)
        found = {role: tables.whole(parts()) for role, parts in chosen.items()}
    elif train or test:
        found, notes = {}, []
        for role, paths in existing_files(train, test, subset).items():
            shards = (tables.table_parts(path, wanted, in_parts=False) for path in paths)
            found[role] = tables.whole(chain.from_iterable(shards))
    else:
        raise UsageError("data=labelled_text needs data.train and data.test, or a data.name.")

    texts: dict[str, Columns] = {}
    stripped: dict[str, Columns] = {}
    labels: dict[str, Labels] = {}
    for role, table in found.items():
        texts[role], labels[role] = _examples(table, headings, label_column, unlabelled, notes)
        stripped[role] = [[text.strip() for text in column] for column in texts[role]]
        if table.is_padded or not verbatim:
            texts[role] = stripped[role]
        # The first table gives the classes, and those of the second must be among them.
        if check_labels and (numeric or len(labels) == 1):
            labels[role].check(stripped[role][0], are_classes=not numeric)
    first = next(iter(labels.values()))
    classes = None if numeric else first.classes()
    if classes is not None and len(classes) < 2 and "train" in found:
        raise UsageError(f"{first.table.place} has only the label {classes[0]!r}. Two are needed.")
    targets = {
        role: own.values() if classes is None else own.numbered(classes, first.declared is not None)
        for role, own in labels.items()
    }
    for column in labels.values():
        if classes is not None and column.counts_by_number(classes, first.declared is not None):
            names = ", ".join(
                f"{n} is {name!r}" for n, name in enumerate((column.declared or [])[:3])
            )
            notes.append(
                f"{first.table.place} has bare numbers as labels. They are taken to mean what they "
                f"do in {column.table.place}, where {names}."
            )

    encoder = load_tokenizer(tokenizer)
    encoded = {role: encoder.sentences(columns, length) for role, columns in texts.items()}
    for role, own in encoded.items():
        if [] in own.tokens:
            place = labels[role].table.where(own.tokens.index([]))
            raise UsageError(f"{place} has a text in which the tokenizer finds no token.")
    sizes = [len(tokens) for own in encoded.values() for tokens in own.tokens]
    splits = {
        role: _split(own, stripped[role], targets[role], encoder.padding, sizes)
        for role, own in encoded.items()
    }
    if len(headings) == 2 and not encoder.marks_pairs:
        notes.append("This tokenizer joins the two texts of a pair with nothing between them.")
    if full := sizes.count(length):
        notes.append(f"{full:,} texts fill data.length={length} tokens, and any more are cut off.")
    if "test" not in splits:
        if len(sizes) < 10:
            raise UsageError(
                f"{first.table.place} has too few rows to hold some out. Give a data.test."
            )
        splits["train"], splits["test"] = hold_out_test(splits["train"], 0.1, len(sizes) // 10)
        notes.append("There is no data.test, so about a tenth of the rows is held out for it.")
    return Dataset(
        name or Path(train or test or "").name,
        1 if classes is None else len(classes),
        splits.get("train"),
        splits["test"],
        note="\n".join(notes) or None,
        class_names=classes,
        task="regression" if numeric else "classification",
    )


def _examples(
    table: tables.TextTable,
    headings: Sequence[str],
    label_column: str,
    unlabelled: str | float | None,
    notes: list[str],
) -> tuple[Columns, Labels]:
    """Take a table's texts and labels. Empty rows, as spreadsheets leave them, are passed over."""
    cells = zip(*table.columns.values(), strict=True)
    rows = [row for row, own in enumerate(cells) if any(map(spelling_of, own))]
    if unlabelled is not None:
        all_labels, left_out = table.columns[label_column], spelling_of(unlabelled)
        labelled = [row for row in rows if spelling_of(all_labels[row]) != left_out]
        notes.append(f"{table.place}: {len(rows) - len(labelled):,} unlabelled rows are left out.")
        rows = labelled
    if not rows:
        raise UsageError(f"{table.place} has no rows with a label.")
    table = table.only(rows)
    columns = {heading: table.texts(heading) for heading in headings}
    labels = Labels.of(table, label_column)
    for heading, column in (*columns.items(), (label_column, labels.spelt)):
        if blank := [row for row, cell in enumerate(column) if not cell.strip()]:
            raise UsageError(f"{table.where(blank[0])} has nothing under {heading!r}.")
    if labels.are_hidden:
        raise UsageError(
            f"{table.place} has only the label -1, which hides the true ones. Use rows that have "
            "labels, as with data.test=validation."
        )
    return list(columns.values()), labels


def _split(
    encoded: Encoded, texts: Columns, targets: Tensor, padding: int, all_sizes: Sequence[int]
) -> Split:
    """Make one split. `all_sizes` has the number of tokens of every text in the whole dataset."""
    longest = max(all_sizes)

    def padded(rows: list[list[int]], filler: int, dtype: torch.dtype) -> Tensor:
        return torch.tensor([row + [filler] * (longest - len(row)) for row in rows], dtype=dtype)

    return SentenceSplit(
        padded(encoded.tokens, padding, torch.long),
        torch.tensor([len(tokens) for tokens in encoded.tokens]),
        targets,
        digests(zip(*(map(composed, column) for column in texts), strict=True)),
        None if encoded.types is None else padded(encoded.types, 0, torch.uint8),
        round(sum(all_sizes) / len(all_sizes)),
    )
