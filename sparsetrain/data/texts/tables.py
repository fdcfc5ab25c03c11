"""Reading tables with the `datasets` library, from files as people save them or from the hub."""

import csv
import io
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparsetrain.base import files
from sparsetrain.errors import UsageError, described, import_extra, suggest

_JSON = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".parquet", *_JSON)
_QUOTED = re.compile(r'"([^"]|"")*"')


@dataclass(frozen=True)
class Table:
    place: str
    """What an error message calls the table, such as its path."""
    rows: Any
    """A `datasets.Dataset`."""
    headings: dict[str, str]
    """The name in `rows` of each column, by its heading."""

    def column(self, heading: str, key: str) -> list[Any]:
        """Return the cells under `heading`. `key` is the config key to advise if there is none."""
        return list(self.rows[self._named(heading, key)])

    def label_names(self, heading: str, key: str) -> list[str] | None:
        """Return the class names that the table declares for its numbered labels, if any."""
        return getattr(self.rows.features[self._named(heading, key)], "names", None)

    def _named(self, heading: str, key: str) -> str:
        alike = [each for each in self.headings if each.casefold() == heading.casefold()]
        if len(alike) == 1:
            return self.headings[alike[0]]
        if heading not in self.headings:
            raise UsageError(
                f"{self.place} has no column {heading!r}. Set data.{key}. "
                f"{suggest(heading, self.headings)}"
            )
        return self.headings[heading]


def existing_file(name: str, key: str) -> Path:
    if not (path := Path(name).expanduser()).is_file():
        raise UsageError(f"data.{key}={name} is {'a folder' if path.is_dir() else 'missing'}.")
    return path


def read_table(path: Path) -> Table:
    """CSV or TSV with a line of headings, JSON Lines, or Parquet."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UsageError(f"{path} is a spreadsheet. Save it as CSV.")
    with _quiet_datasets(str(path)) as datasets, tempfile.TemporaryDirectory() as cache:
        options = {"cache_dir": cache, "keep_in_memory": True}
        # The library reads a copy, which is plain UTF-8 and has no wildcard in its name.
        copy = Path(cache, "table")
        if suffix == ".parquet":
            copy.write_bytes(path.read_bytes())
            return _with_own_headings(
                str(path), datasets.Dataset.from_parquet(str(copy), **options)
            )
        if not (text := files.read_text(path).lstrip("\n")).strip():
            raise UsageError(f"{path} is empty.")
        if suffix in _JSON:
            copy.write_text(text, encoding="utf-8")
            return _with_own_headings(str(path), datasets.Dataset.from_json(str(copy), **options))
        text, delimiter, quoting = _dialect(text)
        copy.write_text(text, encoding="utf-8")
        headings = next(csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting))
        names = [str(number) for number in range(len(headings))]
        # With the headings read as a row, one that is too long is an error. Every cell stays text.
        rows = datasets.Dataset.from_csv(
            str(copy),
            features=datasets.Features(dict.fromkeys(names, datasets.Value("string"))),
            **{"names": names, "header": None, "sep": delimiter, "quoting": quoting},
            **{"na_filter": False, **options},
        )
    headings = [heading.strip() for heading in headings]
    if repeated := [each for each in headings if each and headings.count(each) > 1]:
        raise UsageError(f"{path} has two columns named {repeated[0]!r}.")
    if len(rows) < 2:
        raise UsageError(f"{path} has headings and no rows.")
    return Table(str(path), rows.skip(1), dict(zip(headings, names, strict=True)))


def hub_tables(name: str, subset: str | None, splits: dict[str, str | None]) -> dict[str, Table]:
    """Load a dataset's splits from the hub, by role: `train` and `test`.

    `splits` names the split for each role. For None it is the one named as the role, and a training
    split may then be absent.
    """
    with _quiet_datasets(f"data.name={name}") as datasets:
        loaded = datasets.load_dataset(name, subset)
    tables = {}
    for role, chosen in splits.items():
        if (split := chosen or role) in loaded:
            tables[role] = _with_own_headings(f"The {split} split of {name}", loaded[split])
        elif chosen is not None or role == "test":
            advice = suggest(split, map(str, loaded))
            raise UsageError(f"{name} has no split {split!r}. Set data.{role}. {advice}")
    return tables


def _with_own_headings(place: str, rows: Any) -> Table:
    return Table(place, rows, {name: name for name in rows.column_names})


def _dialect(text: str) -> tuple[str, str, Any]:
    """The text without Excel's `sep=` line, its delimiter, and whether quotation marks quote."""
    first, _, rest = text.partition("\n")
    if re.fullmatch(r"sep=.", first):
        return rest, first[-1], csv.QUOTE_MINIMAL
    delimiter = max(",;\t|", key=_QUOTED.sub("", first).count)
    if delimiter != "\t":
        return text, delimiter, csv.QUOTE_MINIMAL
    # Spreadsheets quote cells in a TSV file, but in GLUE's files a quotation mark is just text.
    rows = [line.split("\t") for line in text.split("\n") if line]
    is_a_row_a_line = all(len(row) == len(rows[0]) for row in rows)
    has_stray = any(c.startswith('"') and not _QUOTED.fullmatch(c) for row in rows for c in row)
    return text, delimiter, csv.QUOTE_NONE if is_a_row_a_line and has_stray else csv.QUOTE_MINIMAL


@contextmanager
def _quiet_datasets(place: str) -> Iterator[Any]:
    """Yield the `datasets` library, silenced, and turn its errors into UsageErrors."""
    datasets = import_extra("datasets", "text", "Reading a table")
    had_bars, verbosity = datasets.is_progress_bar_enabled(), datasets.logging.get_verbosity()
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        yield datasets
    except (UsageError, PermissionError):
        raise
    except Exception as error:  # Each of its readers has its own errors.
        cause = error.__cause__ or error
        advice = ""
        if "fields" in str(cause):  # pandas has found a row with too many cells.
            advice = " Put a text that holds the delimiter in quotes."
        raise UsageError(f"{place} cannot be read. {described(cause)}.{advice}") from None
    finally:
        datasets.logging.set_verbosity(verbosity)
        if had_bars:
            datasets.enable_progress_bars()
