"""CSV and TSV files, cut into cells by Python's strict reader, with each row's line."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from sparsetrain.errors import UsageError, refuse_in_new_runs

_DELIMITERS = ",;\t|"
_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')
#: As R's write.table quotes a cell: a backslash stands before each quotation mark inside it.
_ESCAPED = re.compile(r'"(?:[^"]|(?<=\\)")*"')
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?")
#: The headings are looked for in this many lines, since a title may stand above them.
_FIRST_LINES = 20
_HOW_TO_QUOTE = "Put the whole text in quotation marks, and double those inside it"


class NumberedRow(NamedTuple):
    line: int
    """The line that it starts on, from 1. A quoted cell may go on over more."""
    cells: list[str]


class _Part(NamedTuple):
    rows: list[NumberedRow]
    lines: dict[int, str]
    """The lines that those rows were read from, by number."""


def read_records(
    lines: Callable[[], Iterator[str]],
    place: str,
    wanted: Collection[str],
    is_tsv: bool,
    part_size: float,
) -> tuple[list[str], str, Iterator[list[NumberedRow]]]:
    """Return the headings, their line, and the rows in parts of about `part_size` characters.

    Each row has a cell for each heading. If no line has all the `wanted` headings, the likeliest
    one is returned, with no rows.
    """
    if not any(map(str.strip, lines())):
        raise UsageError(f"{place} is empty.")
    delimiter, headings = _find_headings(lines(), wanted, is_tsv)
    *above, heading_line = islice(body := lines(), headings.line)
    if _count_found(wanted, headings.cells) < len(wanted):
        return headings.cells, heading_line, iter(())
    _check_is_title(above, delimiter, headings, place)
    are_quoted = all(map(_QUOTED.fullmatch, heading_line.split(delimiter)))
    has_marks_as_text = delimiter == "\t" and _has_marks_as_text(
        heading_line, islice(lines(), headings.line, None), are_quoted
    )

    def checked(part: _Part) -> list[NumberedRow]:
        rows = part.rows
        if not has_marks_as_text:
            _check_no_row_is_swallowed(rows, part.lines, delimiter, place)
        elif are_quoted:
            rows = [_unescaped(row, place) for row in rows]
        rows = [row for row in rows if len(row.cells) > 1 or part.lines[row.line].strip()]
        if are_quoted and _have_row_numbers(rows, len(headings.cells)):
            rows = [NumberedRow(line, cells[1:]) for line, cells in rows]
        rows = list(_of_equal_width(rows, headings, delimiter, place))
        _check_no_headings_among(rows, headings, wanted, place)
        return rows

    parts = _parts(body, headings.line + 1, delimiter, not has_marks_as_text, part_size, place)
    return headings.cells, heading_line, map(checked, parts)


def _unescaped(row: NumberedRow, place: str) -> NumberedRow:
    if any(cell.startswith('"') and not _ESCAPED.fullmatch(cell) for cell in row.cells):
        raise UsageError(
            f"{place}, line {row.line:,} has a stray quotation mark, and the headings show that "
            f"the file's cells are quoted. {_HOW_TO_QUOTE}."
        )
    cells = [cell[1:-1].replace('\\"', '"') if cell[:1] == '"' else cell for cell in row.cells]
    return NumberedRow(row.line, cells)


def _have_row_numbers(rows: list[NumberedRow], width: int) -> bool:
    """R's write.table begins each row with its number, and gives that column no heading."""
    numbers = {cells[0] for _, cells in rows if len(cells) == width + 1 and cells[0].isdecimal()}
    return len(numbers) == len(rows) and any(cells[-1] for _, cells in rows)


def _check_no_headings_among(
    rows: list[NumberedRow], headings: NumberedRow, wanted: Collection[str], place: str
) -> None:
    """Files that were joined may have their columns in different orders."""
    telling = {name.casefold() for name in (wanted if len(wanted) > 1 else headings.cells)} - {""}
    for line, cells in rows if len(telling) > 1 else ():
        if telling <= {cell.strip("\ufeff ").casefold() for cell in cells}:
            refuse_in_new_runs(
                f"{place}, line {line:,} repeats the headings in another order or spelling. Delete "
                "it, and give the rows below it the same columns as those above."
            )


def _find_headings(
    lines: Iterable[str], wanted: Collection[str], is_tsv: bool
) -> tuple[str, NumberedRow]:
    """Find the first line, and the delimiter, that give the most of the wanted headings."""
    filled = ((n, line) for n, line in enumerate(lines, 1) if line.strip(_DELIMITERS + " "))
    candidates = [
        (delimiter, NumberedRow(number, [cell.strip() for cell in _cells_of(line, delimiter)]))
        for number, line in islice(filled, _FIRST_LINES)
        if not line.startswith("sep=")  # Excel's hint, which the headings make needless.
        # With a single column any delimiter fits, and the first is taken.
        for delimiter in ("\t" if is_tsv else "") + _DELIMITERS
    ]

    def merit(candidate: tuple[str, NumberedRow]) -> tuple[int, int, int]:
        line, cells = candidate[1]
        return _count_found(wanted, cells), -line, len(cells)

    return max(candidates, key=merit, default=(",", NumberedRow(1, [])))


def _cells_of(line: str, delimiter: str) -> list[str]:
    start = line[: csv.field_size_limit()].replace("\0", "")
    return next(csv.reader([start], delimiter=delimiter, skipinitialspace=True), [])


def _count_found(wanted: Collection[str], cells: Sequence[str]) -> int:
    return len({name.casefold() for name in wanted} & {cell.casefold() for cell in cells})


def _check_is_title(above: list[str], delimiter: str, headings: NumberedRow, place: str) -> None:
    """Lines above the headings are passed over only if they have too few cells to be rows."""
    for number, line in enumerate(above, 1):
        filled = sum(bool(cell.strip()) for cell in _cells_of(line, delimiter))
        if filled >= min(len(headings.cells), 2) and not line.startswith("sep="):
            raise UsageError(
                f"{place} has its headings in line {headings.line}, under other text in line "
                f"{number}. If that is a title, delete it."
            )


def _has_marks_as_text(heading_line: str, lines: Iterable[str], are_quoted: bool) -> bool:
    """Spreadsheets quote cells in a TSV file, but in GLUE's files a quotation mark is just text.

    Such a file has a whole row in each line, and a cell that no spreadsheet would have written.
    """
    tabs, has_stray_mark = set(), False
    for number, line in enumerate(chain([heading_line], lines)):
        if number and line:
            tabs.add(line.count("\t"))
        if '"' in line and not has_stray_mark:
            marked = (cell for cell in line.split("\t") if cell.startswith('"'))
            has_stray_mark = not all(map(_QUOTED.fullmatch, marked))
    above = heading_line.count("\t")  # R's row names have no heading.
    return has_stray_mark and (tabs == {above} or (are_quoted and tabs == {above + 1}))


def _parts(
    lines: Iterator[str], start: int, delimiter: str, has_quotes: bool, size: float, place: str
) -> Iterator[_Part]:
    """Cut lines into cells. `start` is the number of the first, and a part ends with a row."""
    while (part := _part(lines, start, delimiter, has_quotes, size, place)).lines:
        yield part
        start += len(part.lines)


def _part(
    lines: Iterator[str], start: int, delimiter: str, has_quotes: bool, size: float, place: str
) -> _Part:
    part, characters = _Part([], {}), 0

    def noted() -> Iterator[str]:
        nonlocal characters
        for line in lines:
            part.lines[start + len(part.lines)] = line
            characters += len(line) + 1
            yield line

    reader: Iterator[list[str]] = (line.split(delimiter) for line in noted())
    if has_quotes:
        reader = csv.reader((f"{line}\n" for line in noted()), delimiter=delimiter, strict=True)
    usual_limit, row_start = csv.field_size_limit(2**31 - 1), start  # A cell may hold a whole book.
    try:
        for cells in reader:
            part.rows.append(NumberedRow(row_start, cells))
            row_start = start + len(part.lines)
            if characters >= size:
                break
    except csv.Error as error:
        raise UsageError(
            f"{place}, line {row_start:,}: a cell starts with a quotation mark, and does not end "
            f"with one ({error}). {_advice_on_marks(delimiter)}"
        ) from None
    finally:
        csv.field_size_limit(usual_limit)
    return part


def _check_no_row_is_swallowed(
    rows: list[NumberedRow], lines: dict[int, str], delimiter: str, place: str
) -> None:
    """Refuse a quoted cell whose lines are really rows.

    If one text starts with a quotation mark and a later one ends with one, the file is valid CSV
    with the rows between them in one cell. What gives it away is that each of that cell's lines has
    a label, or the like, where the other rows have theirs.
    """
    long_rows = [row for row in rows if any("\n" in cell for cell in row.cells)]
    if not long_rows:
        return
    values = {(n, cell.strip()) for row in rows for n, cell in enumerate(row.cells) if cell.strip()}

    def count_rows_in(row: NumberedRow) -> int:
        end = row.line + sum(cell.count("\n") for cell in row.cells)
        own = [lines[n].split(delimiter) for n in range(row.line, end + 1) if lines[n].strip()]
        counts = [
            sum(
                (column, cells[column].strip()) in values
                or all(_NUMBER.fullmatch(one.strip()) for one in (cell, cells[column]))
                for cells in own
                if len(cells) > max(column, 1)
            )
            for column, cell in enumerate(row.cells)
            if "\n" not in cell
        ]
        return max((count for count in counts if count > max(len(own) * 2 / 3, 1)), default=0)

    suspects = [(row, count) for row in long_rows if (count := count_rows_in(row))]
    for row, count in suspects:
        # Among many real texts of several lines, a short one may look like two rows by chance.
        if count > 2 or 2 * len(suspects) >= len(long_rows):
            raise UsageError(
                f"{place}, line {row.line:,}: a quotation mark opens a cell that takes in what "
                f"look like {count:,} rows. {_advice_on_marks(delimiter)} If it is one text, save "
                "the table as JSON Lines."
            )


def _advice_on_marks(delimiter: str) -> str:
    other_way = ", or give every line the same number of tabs" if delimiter == "\t" else ""
    return f"{_HOW_TO_QUOTE}{other_way}."


def _of_equal_width(
    rows: list[NumberedRow], headings: NumberedRow, delimiter: str, place: str
) -> Iterator[NumberedRow]:
    """Fill short rows up. A long one is refused, unless every row ends with spare delimiters."""
    width = len(headings.cells)
    filled = [row for row in rows if any(row.cells)]
    spare = min((len(row.cells) for row in filled), default=width)
    for line, cells in rows:
        if any(cells[width:]) or (len(cells) > max(width, spare) and any(cells)):
            remedy = f"Put a text that holds {delimiter!r} in quotes."
            if spare == width + 1 and len(filled) > 1:
                remedy = "So has every row. Add the missing heading, or in R use row.names=FALSE."
            raise UsageError(
                f"{place}, line {line:,} has {len(cells)} cells under {width} headings. {remedy}"
            )
        if width > 1 and [cell.strip("\ufeff ") for cell in cells[:width]] == headings.cells:
            raise UsageError(f"{place}, line {line:,} repeats the headings. Delete it.")
        yield NumberedRow(line, cells[:width] + [""] * (width - len(cells)))
