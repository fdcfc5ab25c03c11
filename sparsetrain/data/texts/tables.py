"""Reading texts and tables as they are written, from files or from the Hugging Face hub."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sparsetrain.base import files
from sparsetrain.data.texts.delimited import read_records
from sparsetrain.errors import UsageError, described, import_extra, refuse_in_new_runs, suggest

Wanted = Mapping[str, str]
"""The headings of the columns to read, each with the key of `data` that names it."""

_JSON = (".jsonl", ".ndjson", ".json")
_PARQUET = (".parquet", ".pq")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_ARCHIVES = (".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_GZIP_START = b"\x1f\x8b"
_SPACE = re.compile(r"\s*")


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


def kind_of(cell: object) -> str:
    kinds: dict[type, str] = {list: "a list", dict: "an object", bytes: "bytes"}
    return kinds.get(type(cell), f"the {type(cell).__name__} {cell}")


def existing_files(train: str | None, test: str | None, subset: str | None) -> dict[str, Path]:
    """Find the files that these keys of `data` name, by role."""
    if subset is not None:
        refuse_in_new_runs("data.subset does nothing without a data.name.")
    names = {"train": train, "test": test}
    paths = {key: Path(name).expanduser() for key, name in names.items() if name}
    for key, path in paths.items():
        if path.is_dir():
            raise UsageError(
                f"data.{key}={path} is a folder. Name a file, or set data.name={path}."
            )
        if not path.is_file():
            raise UsageError(f"data.{key}={path} is missing.")
    return paths


def is_table(path: Path) -> bool:
    return _format_of(path) in (".csv", ".tsv", *_JSON, *_PARQUET)


def read_text(path: Path) -> str:
    """Read a text file, which may be gzipped."""
    text = files.decoded(_content_of(path), str(path))
    start = text[:1000]
    if start.count("\0") > len(start) / 4:  # UTF-32, or UTF-16 without its byte-order mark.
        raise UsageError(f"{path} is not UTF-8 text: it has zero bytes. Save it as UTF-8.")
    return text


def read_table(path: Path, wanted: Wanted) -> TextTable:
    """Read CSV or TSV with a line of headings, JSON Lines, a JSON list, or Parquet."""
    place, suffix = str(path), _format_of(path)
    if suffix in _PARQUET:
        with quiet_datasets(place) as datasets:
            parquet = import_extra("pyarrow.parquet", "text", "Reading Parquet")
            rows = parquet.ParquetFile(io.BytesIO(_content_of(path))).read()
            return from_arrow(place, rows, datasets.Features.from_arrow_schema(rows.schema), wanted)
    if not (text := read_text(path)).strip():
        raise UsageError(f"{path} is empty.")
    if suffix in _JSON:
        return _from_json(place, text, wanted)
    headings, *records = read_records(text, place, wanted, is_tsv=suffix == ".tsv")
    columns = {
        name: [record.cells[column] for record in records]
        for name, column in _find_columns(place, headings.cells, wanted).items()
    }
    if not records:
        raise UsageError(f"{path} has headings and no rows.")
    lines = [record.line for record in records]
    heading_line = text.split("\n", headings.line)[headings.line - 1]
    is_padded = re.search(r"[,;|\t] ", re.sub(r'"[^"]*"', "x", heading_line)) is not None
    return TextTable(place, columns, lambda row: f"{place}, line {lines[row]:,}", {}, is_padded)


def _format_of(path: Path) -> str:
    return Path(re.sub(r"\.gz(ip)?$", "", path.name.lower())).suffix


def _content_of(path: Path) -> bytes:
    if _format_of(path) in _SPREADSHEETS:
        raise UsageError(f"{path} is a spreadsheet. Save it as CSV.")
    if _format_of(path) in _ARCHIVES:
        raise UsageError(f"{path} is an archive. Unpack it, or compress the one file with gzip.")
    content = path.read_bytes()
    try:  # The name cannot tell, since a browser may unpack a download and leave its name.
        return gzip.decompress(content) if content.startswith(_GZIP_START) else content
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is a damaged or incomplete gzip file: {error}.") from None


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


def _from_json(place: str, text: str, wanted: Wanted) -> TextTable:
    lines, records = zip(*_json_values(place, text, wanted), strict=True)
    is_one_list = len(records) == 1 and isinstance(records[0], list)

    def where(row: int) -> str:
        return f"{place}, item {row + 1:,}" if is_one_list else f"{place}, line {lines[row]:,}"

    if is_one_list and not (records := records[0]):
        raise UsageError(f"{place} has no rows.")
    rows = [{"text": record} if isinstance(record, str) else record for record in records]
    for row, record in enumerate(rows):
        if not isinstance(record, dict):
            raise UsageError(f'{where(row)} is no object such as {{"text": "…"}}.')
    keys = list(dict.fromkeys(key for record in rows for key in record))
    found = {name: keys[column] for name, column in _find_columns(place, keys, wanted).items()}
    for row, record in enumerate(rows):
        if record and record.keys().isdisjoint(found.values()):
            raise UsageError(f"{where(row)} has nothing under {next(iter(found))!r}.")
    columns = {name: [record.get(key) for record in rows] for name, key in found.items()}
    return TextTable(place, columns, where)


def _json_values(place: str, text: str, wanted: Wanted) -> Iterator[tuple[int, Any]]:
    """Yield each value of a JSON or JSON Lines file, with the line that it starts on."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(record := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            if twice := [name for name in wanted if keys.count(name) > 1]:
                raise UsageError(f"{place}, line {line:,} has the key {twice[0]!r} twice.")
        return record

    # Numbers stay as they are written, since a float would merge long ids and rewrite 1.50.
    decoder = json.JSONDecoder(
        parse_int=str,
        parse_float=str,
        parse_constant=lambda _: None,
        object_pairs_hook=without_repeats,
    )
    line, start, end = 1, 0, 0
    while (following := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, following), following
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # The decoder notices that a line was cut short only in the next one.
            is_a_line = text[start] == "{" and text[start + 1 : start + 2] != "\n"
            raise UsageError(
                f"{place}, line {line if is_a_line else error.lineno:,} is not valid JSON: "
                f"{error.msg.removesuffix(' at')}."
            ) from None
        except RecursionError:
            raise UsageError(f"{place}, line {line:,} is nested too deeply.") from None
        yield line, value


def from_arrow(place: str, rows: Any, features: Mapping[str, Any], wanted: Wanted) -> TextTable:
    found = _find_columns(place, rows.column_names, wanted)
    names = {
        name: getattr(features[rows.column_names[n]], "names", None) for name, n in found.items()
    }
    return TextTable(
        place,
        {name: rows.column(column).to_pylist() for name, column in found.items()},
        lambda row: f"{place}, row {row + 1:,}",
        {name: list(classes) for name, classes in names.items() if classes},
    )


@contextmanager
def quiet_datasets(place: str) -> Iterator[Any]:
    """Yield the `datasets` library, silenced, and turn its errors into UsageErrors."""
    datasets = import_extra("datasets", "text", "Reading Parquet or a data.name")
    had_bars, verbosity = datasets.is_progress_bar_enabled(), datasets.logging.get_verbosity()
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        yield datasets
    except (UsageError, PermissionError):
        raise
    except Exception as error:  # Each of its readers has its own errors.
        raise UsageError(
            f"{place} cannot be read. {described(error.__cause__ or error)}."
        ) from None
    finally:
        datasets.logging.set_verbosity(verbosity)
        if had_bars:
            datasets.enable_progress_bars()
