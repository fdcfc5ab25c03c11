"""Reading tables as they are written, whole or a part at a time."""

import math
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

from sparsetrain.data.texts.delimited import NumberedRow, read_records
from sparsetrain.data.texts.json_rows import JsonRow, json_rows, no_object
from sparsetrain.data.texts.text_files import format_of, lines_of, opened, text_pieces
from sparsetrain.errors import UsageError, described, import_extra, suggest

T = TypeVar("T")
Wanted = Mapping[str, str]
"""The headings of the columns to read, each with the key of `data` that names it."""

_JSON = (".jsonl", ".ndjson", ".json")
_PARQUET = (".parquet", ".pq")
ROWS_PER_PART = 256
_CHARACTERS_PER_PART = 2**20


@dataclass(frozen=True)
class TextTable:
    """The wanted columns of a table. A cell of a text file is a string, or what JSON nests."""

    place: str
    """What an error message calls the table, such as its path."""
    columns: dict[str, list[Any]]
    where: Callable[[int], str]
    """Gives the place of a row, from its index, for an error message: `a.csv, line 7`."""
    declared_classes: dict[str, list[str]] = field(default_factory=dict)
    """For a column of numbered labels, the names that the table gives them."""
    is_padded: bool = False
    """Whether a space follows the delimiters, as in the headings `label, text`."""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def only(self, rows: Sequence[int]) -> "TextTable":
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return replace(self, columns=columns, where=lambda row: self.where(rows[row]))

    def texts(self, heading: str) -> list[str]:
        """Return a column in which every cell must be text."""
        texts = [str(cell) if type(cell) is int else cell for cell in self.columns[heading]]
        for row, text in enumerate(texts):
            if text is None:
                raise UsageError(f"{self.where(row)} has nothing under {heading!r}.")
            if not isinstance(text, str):
                raise UsageError(
                    f"{self.where(row)} has {kind_of(text)} under {heading!r}, and no text. Write "
                    "each text as one string, or name another column in data.text_column."
                )
            try:
                text.encode()
            except UnicodeEncodeError as error:  # JSON can spell half of an emoji.
                raise UsageError(
                    f"{self.where(row)} has half of a character, {text[error.start]!a}. Delete it."
                ) from None
        return texts


Parts = Callable[[], Iterator[TextTable]]
"""Reads a table from its start, a part at a time."""


def kind_of(cell: object) -> str:
    kinds: dict[type, str] = {list: "a list", dict: "an object", bytes: "bytes"}
    return kinds.get(type(cell), f"the {type(cell).__name__} {cell}")


def is_table(path: Path) -> bool:
    return format_of(path) in (".csv", ".tsv", *_JSON, *_PARQUET)


def table_parts(path: Path, wanted: Wanted, in_parts: bool) -> Iterator[TextTable]:
    """Read CSV or TSV with a line of headings, JSON Lines, a JSON list, or Parquet.

    `in_parts` holds little in memory. Without it, checks that compare rows see all of them at once.
    """
    size = _CHARACTERS_PER_PART if in_parts else math.inf
    if format_of(path) in _PARQUET:
        return quietly(str(path), _from_parquet(path, wanted))
    if format_of(path) in _JSON:
        return _from_json(path, wanted, size)
    return _from_delimited(path, wanted, size)


def whole(tables: Iterable[TextTable]) -> TextTable:
    """Put the parts of a table, or its shards, together."""
    parts = list(tables)
    starts = [0, *accumulate(map(len, parts))]
    if other := [part for part in parts if part.declared_classes != parts[0].declared_classes]:
        raise UsageError(f"{other[0].place} declares other classes than {parts[0].place}.")

    def where(row: int) -> str:
        number = bisect_right(starts, row) - 1
        return parts[number].where(row - starts[number])

    columns = {
        name: [cell for part in parts for cell in part.columns[name]] for name in parts[0].columns
    }
    is_padded = any(part.is_padded for part in parts)
    return replace(parts[0], columns=columns, where=where, is_padded=is_padded)


def _from_delimited(path: Path, wanted: Wanted, size: float) -> Iterator[TextTable]:
    place, is_tsv = str(path), format_of(path) == ".tsv"
    headings, heading_line, parts = read_records(
        lambda: lines_of(text_pieces(path)), place, wanted, is_tsv, size
    )
    found = _find_columns(place, headings, wanted)
    is_padded = re.search(r"[,;|\t] ", re.sub(r'"[^"]*"', "x", heading_line)) is not None

    def table(rows: list[NumberedRow]) -> TextTable:
        columns = {name: [row.cells[column] for row in rows] for name, column in found.items()}
        lines = [row.line for row in rows]
        return TextTable(place, columns, lambda row: f"{place}, line {lines[row]:,}", {}, is_padded)

    tables = map(table, filter(None, parts))
    if (first := next(tables, None)) is None:
        raise UsageError(f"{path} has headings and no rows.")
    yield first
    yield from tables


def _find_columns(place: str, headings: Sequence[str], wanted: Wanted) -> dict[str, int]:
    """Find each wanted heading as it is spelt or, failing that, in another case."""
    found = {}
    for name, key in wanted.items():
        exact = [n for n, heading in enumerate(headings) if heading == name]
        alike = exact or [n for n, h in enumerate(headings) if h.casefold() == name.casefold()]
        if not alike:
            advice = suggest(name, [f"{heading:.40}" for heading in headings if heading])
            raise UsageError(f"{place} has no column {name!r}. Set data.{key}. {advice}")
        if len(alike) > 1:
            raise UsageError(f"{place} has two columns named {name!r}.")
        found[name] = alike[0]
    return found


def _from_json(path: Path, wanted: Wanted, size: float) -> Iterator[TextTable]:
    place, rows, characters = str(path), [], 0
    keys: dict[str, None] = {}
    for row in json_rows(text_pieces(path), place, wanted):
        rows.append(row)
        if (characters := characters + row.characters) >= size:
            yield _json_table(place, rows, wanted, keys)
            rows, characters = [], 0
    if rows:
        yield _json_table(place, rows, wanted, keys)


def _json_table(
    place: str, rows: list[JsonRow], wanted: Wanted, keys: dict[str, None]
) -> TextTable:
    """`keys` has those of the file's earlier rows, and gains those of these."""
    places = [row.where for row in rows]

    def where(row: int) -> str:
        return f"{place}, {places[row]}"

    records = [{"text": row.value} if isinstance(row.value, str) else row.value for row in rows]
    for number, record in enumerate(records):
        if not isinstance(record, dict):
            raise no_object(where(number))
        keys.update(dict.fromkeys(record))
    headings = list(keys)
    found = {name: headings[n] for name, n in _find_columns(place, headings, wanted).items()}
    for number, record in enumerate(records):
        if record and record.keys().isdisjoint(found.values()):
            raise UsageError(f"{where(number)} has nothing under {next(iter(found))!r}.")
    columns = {name: [record.get(key) for record in records] for name, key in found.items()}
    return TextTable(place, columns, where)


def _from_parquet(path: Path, wanted: Wanted) -> Iterator[TextTable]:
    datasets = import_extra("datasets", "text", "Reading Parquet")
    parquet, first = import_extra("pyarrow.parquet", "text", "Reading Parquet"), 0
    with opened(path) as file:
        # Without a buffer, a whole group of rows is read at once, and that may be the whole file.
        table = parquet.ParquetFile(file, buffer_size=_CHARACTERS_PER_PART, pre_buffer=False)
        features = datasets.Features.from_arrow_schema(table.schema_arrow)
        for rows in table.iter_batches(ROWS_PER_PART, use_threads=False):
            yield from_arrow(str(path), rows, features, wanted, first)
            first += len(rows)
    if not first:
        raise UsageError(f"{path} has no rows.")


def from_arrow(
    place: str, rows: Any, features: Mapping[str, Any], wanted: Wanted, first: int
) -> TextTable:
    """`first` is the number of rows that come before these."""
    found = _find_columns(place, rows.column_names, wanted)
    names = {
        name: getattr(features.get(rows.column_names[column]), "names", None)
        for name, column in found.items()
    }
    return TextTable(
        place,
        {name: rows.column(column).to_pylist() for name, column in found.items()},
        lambda row: f"{place}, row {first + row + 1:,}",
        {name: list(classes) for name, classes in names.items() if classes},
    )


def quietly(place: str, items: Iterator[T]) -> Iterator[T]:
    """Take each item under `quiet_datasets`, which must not stay in force between them."""
    while True:
        with quiet_datasets(place):
            item = next(items, None)
        if item is None:
            return
        yield item


@contextmanager
def quiet_datasets(place: str) -> Iterator[Any]:
    """Yield the `datasets` library, silenced, and turn its errors into UsageErrors."""
    datasets = import_extra("datasets", "text", "Reading Parquet or a data.name")
    try:
        with silenced(datasets):
            yield datasets
    except (UsageError, PermissionError):
        raise
    except Exception as error:  # Each of its readers has its own errors.
        raise UsageError(
            f"{place} cannot be read. {described(error.__cause__ or error)}."
        ) from None


@contextmanager
def silenced(datasets: Any) -> Iterator[None]:
    """Turn the log and the progress bars of the `datasets` library off."""
    had_bars, verbosity = datasets.is_progress_bar_enabled(), datasets.logging.get_verbosity()
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        yield
    finally:
        datasets.logging.set_verbosity(verbosity)
        if had_bars:
            datasets.enable_progress_bars()
