"""The table as papers print it: methods down, sparsities across, and the best in bold."""

from collections.abc import Sequence
from typing import Any

from sparsetrain.analysis import drawing
from sparsetrain.analysis.groups import Group, series_of, sparsity_of
from sparsetrain.base.measures import Measure
from sparsetrain.cli.table_formats import Column, Table
from sparsetrain.records.settings import TARGET

_NAME = "method"
_MOST_DIGITS = 8


def paper_table(groups: Sequence[Group], measure: Measure, note: str = "") -> Table:
    lines = {
        name: [group for group in line if group.stat(measure.key)]
        for name, line in series_of(groups).items()
    }
    digits = _digits_that_part(list(lines.values()))
    rows: list[dict[str, Any]] = []
    for name, line in lines.items():
        row: dict[str, Any] = {}
        for group in line:
            title = f"{round(100 * _nominal_sparsity(group), digits):.12g}%"
            if not row or title in row:  # Two stages of a line can have the very same sparsity.
                row = {_NAME: f"{name}, {group.stage}" if row else name}
                rows.append(row)
            row[title] = group.stat(measure.key)
    titles = sorted({key for row in rows for key in row} - {_NAME}, key=lambda t: float(t[:-1]))
    columns = [Column(title, title, measure.format) for title in titles]
    bold = {cell for column in columns for cell in _best_cells(rows, column, measure)}
    caption = _caption([group for line in lines.values() for group in line], measure)
    title = f"{drawing.capitalised(measure.title)} by sparsity"
    return Table(
        title, [Column(_NAME, "Method"), *columns], rows, f"{caption} {note}".strip(), bold
    )


def _nominal_sparsity(group: Group) -> float:
    """The sparsity that was asked for, so that methods share a column, or else the one reached."""
    target = group.all_settings.get(TARGET)
    return sparsity_of(group) if target is None else float(target)


def _digits_that_part(lines: Sequence[Sequence[Group]]) -> int:
    """The fewest decimals, at least one, that tell apart the targets and each line's points."""
    sparsities = [{100 * _nominal_sparsity(group) for group in line} | {100.0} for line in lines]
    targets = {g.all_settings.get(TARGET) or 0 for line in lines for g in line}
    sparsities.append({100 * target for target in targets})
    for digits in range(1, _MOST_DIGITS):
        if all(len({round(each, digits) for each in own}) == len(own) for own in sparsities):
            return digits
    return _MOST_DIGITS


def _best_cells(
    rows: Sequence[dict[str, Any]], column: Column, measure: Measure
) -> list[tuple[int, str]]:
    """Means that are printed alike are all best. A lone value has beaten nothing."""
    means = {number: row[column.key].mean for number, row in enumerate(rows) if column.key in row}
    if len(means) < 2:
        return []
    best = column.show((max if measure.higher_is_better else min)(means.values()))
    return [(number, column.key) for number, mean in means.items() if column.show(mean) == best]


def _caption(groups: Sequence[Group], measure: Measure) -> str:
    counts = sorted({len(group.runs) for group in groups} or {0})
    seeds = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    spread = "One seed." if seeds == "1" else f"Mean ± standard deviation over {seeds} seeds."
    best = "highest" if measure.higher_is_better else "lowest"
    caption = f"{spread} The {best} mean of each column is bold."
    if any(abs(_nominal_sparsity(group) - sparsity_of(group)) >= 5e-4 for group in groups):
        caption += " The columns are method.sparsity, which some runs' whole networks differ from."
    return caption
