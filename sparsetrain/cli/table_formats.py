"""A table, and its forms for the terminal, CSV, Markdown and LaTeX. Text stays text in each."""

import csv
import io
import json
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from sparsetrain.base.stats import Stat

_LATEX = {
    **{letter: "\\" + letter for letter in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
    **{"±": r"$\pm$", "×": r"$\times$"},
}
#: A note is broken into lines of this many letters, since one long line would widen the table.
_LATEX_NOTE_WIDTH = 70


def as_text(value: object) -> str:
    """Any value as one printable line."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else " " for letter in text)


@dataclass(frozen=True)
class Noted:
    """A cell's value with what a reader must know of it, which follows it in brackets."""

    value: Stat | None
    note: str


@dataclass(frozen=True)
class Column:
    key: str
    title: str
    number: str | None = None
    """How numbers are shown, such as `.2%`. A column without it is text."""
    unit: str = ""
    """Text that follows each number, if the title does not give the unit."""

    def show(self, value: Any) -> str:
        if value is None:
            return ""
        if isinstance(value, Noted):
            return f"{self.show(value.value)} ({as_text(value.note)})".lstrip()
        if isinstance(value, Stat):
            spread = "" if value.std is None else f" ± {self.show(value.std).lstrip('+')}"
            return self.show(value.mean) + spread
        if self.number is None or isinstance(value, str):
            return as_text(value)
        return format(value, self.number).removesuffix("%") + self.unit


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[Column]
    rows: Sequence[Mapping[str, Any]]
    caption: str = ""
    bold: Collection[tuple[int, str]] = ()
    """The cells that are set in bold, by the number of their row and the key of their column."""
    notes: Sequence[str] = ()
    """Sentences without which the numbers would mislead. Every format has them below the rows."""
    rules: Collection[int] = ()
    """The numbers of the rows that have a line above them."""

    @property
    def used(self) -> list[Column]:
        """The columns that have a value in some row."""
        return [c for c in self.columns if any(row.get(c.key) is not None for row in self.rows)]

    @property
    def cells(self) -> list[list[str]]:
        columns = self.used
        return [[column.show(row.get(column.key)) for column in columns] for row in self.rows]

    def marked_cells(self) -> Iterator[list[tuple[str, bool]]]:
        """Each row's cells, with whether they are bold."""
        keys = [column.key for column in self.used]
        for number, row in enumerate(self.cells):
            yield [(cell, (number, key) in self.bold) for cell, key in zip(row, keys, strict=True)]

    def by_field(self) -> dict[str, list[Any]]:
        """The unrounded values of each column, and the table's `notes` in the first row.

        A statistic gives `KEY_mean`, `KEY_std` and `KEY_count`, and its note `KEY_note`.
        """
        fields: dict[str, list[Any]] = {}
        for column in self.used:
            cells = [row.get(column.key) for row in self.rows]
            if not any(isinstance(cell, Stat | Noted) for cell in cells):
                fields[column.key] = cells
                continue
            stats = [cell.value if isinstance(cell, Noted) else cell for cell in cells]
            for part in ("mean", "std", "count"):
                fields[f"{column.key}_{part}"] = [getattr(stat, part, None) for stat in stats]
            if any(notes := [cell.note if isinstance(cell, Noted) else None for cell in cells]):
                fields[f"{column.key}_note"] = notes
        if self.notes:
            fields["notes"] = [" ".join(self.notes), *[None] * (len(self.rows) - 1)]
        return fields


def print_table(table: Table, console: Console) -> None:
    """On a narrow terminal, titles and text wrap between words. No word or number is ever cut."""
    columns, cells = table.used, table.cells
    widths, least = [], []
    for index, column in enumerate(columns):
        title, texts = as_text(column.title), [row[index] for row in cells]
        whole = [part for text in texts for part in _unbreakable(text, column)]
        widths.append(max(map(cell_len, (title, *texts))))
        least.append(max(map(cell_len, (*title.split(), *whole)), default=0))
    gaps = 3 * len(columns) - 1
    while console.is_terminal and sum(widths) + gaps > console.width and widths != least:
        widths[max(range(len(widths)), key=lambda index: widths[index] - least[index])] -= 1
    shown = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column, width in zip(columns, widths, strict=True):
        justify: Any = "right" if column.number else "left"
        shown.add_column(Text(as_text(column.title)), justify=justify, width=width)
    for number, row in enumerate(table.marked_cells()):
        if number in table.rules:
            shown.add_row()
        shown.add_row(*(Text(cell, style="bold" if is_bold else "") for cell, is_bold in row))
    usual, console.width = console.width, sum(widths) + gaps
    console.print(shown)
    console.width = usual
    for note in table.notes:
        console.print(Text(as_text(note)))


def _unbreakable(cell: str, column: Column) -> list[str]:
    """A number stays on one line with its spread, and any text may break between words."""
    number, bracket, note = cell.partition("(") if column.number else ("", "", cell)
    return [number.rstrip(), *(bracket + note).split()]


def as_csv(table: Table) -> str:
    """Unrounded, with fractions as fractions, and with the columns of `Table.by_field`."""
    fields, text = table.by_field(), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_for_spreadsheets, fields))
    for values in zip(*fields.values(), strict=True):
        writer.writerow(map(_for_spreadsheets, values))
    return text.getvalue()


def as_markdown(table: Table) -> str:
    titles = [markdown_text(column.title) for column in table.used]
    rule = ["--:" if column.number else "---" for column in table.used]
    rows = [titles, rule]
    for cells in table.marked_cells():
        escaped = ((markdown_text(cell), is_bold) for cell, is_bold in cells)
        rows.append([f"**{cell}**" if is_bold else cell for cell, is_bold in escaped])
    notes = "".join(f"\n{markdown_text(note)}\n" for note in table.notes)
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + notes


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*\[\]|<>&$~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", as_text(text))


def as_latex(table: Table) -> str:
    """A `tabular` that needs the booktabs package. The caption follows it as a comment."""

    def line(cells: Sequence[tuple[str, bool]]) -> str:
        escaped = ((_latex_text(cell), is_bold) for cell, is_bold in cells)
        shown = (rf"\textbf{{\boldmath {cell}}}" if is_bold else cell for cell, is_bold in escaped)
        return " & ".join(shown) + r" \\"

    alignment = "".join("r" if column.number else "l" for column in table.used)
    lines = [
        *(rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"),
        *(line([(column.title, False) for column in table.used]), r"\midrule"),
    ]
    for number, cells in enumerate(table.marked_cells()):
        lines += [r"\midrule", line(cells)] if number in table.rules else [line(cells)]
    lines.append(r"\bottomrule")
    for note in table.notes:
        for part in textwrap.wrap(as_text(note), _LATEX_NOTE_WIDTH, break_long_words=False):
            text = rf"\footnotesize {_latex_text(part)}"
            lines.append(rf"\multicolumn{{{len(alignment)}}}{{l}}{{{text}}} \\")
    lines.append(r"\end{tabular}")
    if table.caption:
        lines.append(f"% {as_text(table.title)}. {as_text(table.caption)}")
    return "\n".join(lines) + "\n"


def _latex_text(text: str) -> str:
    escaped = as_text(text).translate(str.maketrans(_LATEX))
    # An empty group keeps TeX from joining two letters into a dash or a quotation mark.
    return re.sub(r"(?<=-)(?=-)|(?<=')(?=')|(?<=[`!?])(?=`)", "{}", escaped)


def _for_spreadsheets(value: Any) -> Any:
    """Spreadsheets run text that starts like a formula, unless an apostrophe leads it."""
    if value is None or isinstance(value, int | float):
        return value
    text = as_text(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
