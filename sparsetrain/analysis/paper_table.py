"""The table as papers print it: methods down, sparsity or another key across, the best bold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from sparsetrain.analysis import drawing, lineage
from sparsetrain.analysis.groups import (
    STAGE_KEYS,
    UNNAMED,
    Group,
    describe_gaps,
    line_parts,
    masked_share,
    name_of,
    series_of,
    sparsity_of,
    stage_facts,
)
from sparsetrain.analysis.line_names import display_name
from sparsetrain.analysis.lineage import Aspect, as_key
from sparsetrain.analysis.tables import listed, mean, seeds_note
from sparsetrain.base.measures import Measure
from sparsetrain.cli.table_formats import Column, Noted, Table, as_text
from sparsetrain.errors import UsageError
from sparsetrain.records.filters import check_key
from sparsetrain.records.identity import choice
from sparsetrain.records.settings import TARGET, Settings, describe, sort_key, typed_settings

T = TypeVar("T")
_NAME = "method"
_MOST_DIGITS = 8
#: The heading of the column for results that lack the key, as dense lacks a pattern.
_NO_VALUE = "none"


@dataclass(frozen=True, eq=False)
class _Cell:
    group: Group
    sparsity: str
    """As it is printed, such as `90%`."""
    row: str = ""
    column: str = ""
    tells_sparsity: bool = False
    """Whether neither its row nor its column does."""


class PaperTable:
    """A cell for each result. Only cells that share a sparsity and every aspect are ranked.

    Attributes:
        table: The table itself.
        leads: A sentence on the best result of each set of rivals.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        measure: Measure,
        key: str | None = None,
        names: Mapping[str, str] | None = None,
    ) -> None:
        self._measure, self._key, self._names = measure, key or "sparsity", names or {}
        results = [group for line in series_of(groups).values() for group in line]
        scored = [g for g in results if g.stat(measure.key) or g.gaps(measure.key)]
        cells = _with_sparsities(scored)
        if self._key == "sparsity":
            self._cells, self._titles = _by_sparsity(cells)
        else:
            self._cells, self._titles = _by_key(cells, self._key, self._names)
        self._contests = _gathered(self._cells, self._contest_of)
        # The cells that share a column, a sparsity and every aspect, and so invite a comparison.
        alike = _gathered(self._cells, lambda c: (c.column, c.sparsity, _values_of(c.group)))
        self._with_steps, self._with_shares = set[_Cell](), set[_Cell]()
        for finished in ([cell for cell in own if cell.group.runs] for own in alike):
            if len({mean(cell.group, "steps") for cell in finished}) > 1:
                self._with_steps.update(finished)
            if len({masked_share(cell.group) for cell in finished}) > 1:
                self._with_shares.update(c for c in finished if masked_share(c.group) != 1)
        self._counts = {stat.count for g in scored if (stat := g.stat(measure.key))}
        self._best = {cell for rivals in self._contests for cell in self._winners(rivals)}
        placed = {cell.group for cell in cells}
        notes = [
            f"{name_of(group)}: {describe_gaps(group.gaps(measure.key))}."
            for group in scored
            if group not in placed
        ]
        if unscored := len(results) - len(scored):
            notes.append(f"{unscored} of {len(results)} results have no {measure.label}.")
        self.table = self._table(notes)

    @property
    def leads(self) -> list[str]:
        sentences, measure = [], self._measure
        in_order = sorted(self._contests, key=lambda rivals: self._titles.index(rivals[0].column))
        for rivals in in_order if len(self.table.rows) > 1 else in_order[-1:]:
            best = [cell for cell in rivals if cell in self._best or len(rivals) == 1]
            if not best or best[0].group.why_unranked(measure.key):
                continue
            first = best[0]
            value = Column("", "", measure.format).show(first.group.stat(measure.key))
            lead = listed([self._chosen_method(c.group) or str(c.group.line) for c in best])
            lead += f", the best of {len(rivals)}" if len(rivals) > 1 else ""
            unit = "%" if measure.is_percent else ""
            sentences.append(
                f"At {first.sparsity} sparsity: {measure.label} {value}{unit} ({lead})."
            )
        return sentences

    def _table(self, notes: list[str]) -> Table:
        parting = [aspect for aspect in lineage.ASPECTS if self._differs_in_a_column(aspect)]
        by_row = _gathered(self._cells, lambda cell: cell.row)
        blocks = _gathered(by_row, lambda row: _values_of(row[0].group, parting))
        rows, bold, rules = list[dict[str, Any]](), set[tuple[int, str]](), []
        for block in blocks:
            rules.append(len(rows))
            for cells in block:
                bold |= {(len(rows), cell.column) for cell in cells if cell in self._best}
                rows.append({_NAME: cells[0].row} | {c.column: self._value(c) for c in cells})
        if parting:
            what = listed([aspect.name for aspect in parting], "or")
            notes.append(f"Results that differ in their {what} are not ranked against each other.")
        notes += self._missed_targets()
        levels = {cell.sparsity for cell in self._cells if sparsity_of(cell.group)}
        corner = "Setting" if self._key == "method" else "Method"
        if self._key != "sparsity" and len(levels) == 1:
            corner += f" ({levels.pop()} sparse)"
        columns = [Column(_NAME, corner)]
        columns += [Column(title, title, self._measure.format) for title in self._titles]
        title = f"{drawing.capitalised(self._measure.title)} by {self._key}"
        return Table(title, columns, rows, self._caption(), bold, notes, rules[1:])

    def _contest_of(self, cell: _Cell) -> object:
        """What rivals share. With the methods across, they stand in one row."""
        place = cell.row if self._key == "method" else cell.column
        return place, cell.sparsity, _values_of(cell.group), masked_share(cell.group)

    def _winners(self, rivals: Sequence[_Cell]) -> list[_Cell]:
        """Means that are printed alike are all best. A lone value has beaten nothing."""
        key, column = self._measure.key, Column("", "", self._measure.format)
        stats = {c: c.group.stat(key) for c in rivals if not c.group.why_unranked(key)}
        means = {cell: stat.mean for cell, stat in stats.items() if stat}
        if len(means) < 2:
            return []
        best = column.show((max if self._measure.higher_is_better else min)(means.values()))
        return [cell for cell, value in means.items() if column.show(value) == best]

    def _differs_in_a_column(self, aspect: Aspect) -> bool:
        columns = _gathered(self._cells, lambda cell: cell.column)
        return any(len({_values_of(c.group, [aspect]) for c in own}) > 1 for own in columns)

    def _value(self, cell: _Cell) -> object:
        group, key = cell.group, self._measure.key
        notes = [method] if (method := self._chosen_method(group)) else []
        if group.gaps(key) or group.has_identical_seeds or len(self._counts) > 1:
            notes.append(seeds_note(group, key))
        if group.leaks:
            notes.append("leak")
        if group.runs:
            # Under a FLOP budget the length is a result, and so is given in every column.
            is_budgeted = group.config["train"]["flops"] is not None
            if is_budgeted or cell in self._with_steps:
                notes.append(f"{mean(group, 'steps'):,.0f} steps")
            if cell.tells_sparsity:
                notes.append(f"{cell.sparsity} sparse")
            if cell in self._with_shares:
                notes.append(f"masks on {masked_share(group):.2%} of the weights")
        return Noted(group.stat(key), "; ".join(notes)) if notes else group.stat(key)

    def _chosen_method(self, group: Group) -> str:
        """A row of selected methods has no method's name, and may have another in each cell."""
        method = group.chosen.get("method")
        return "" if method is None else display_name([method], self._names)

    def _missed_targets(self) -> list[str]:
        """A sentence for each cause that puts a result in another column than its target's."""
        missed: dict[str, list[str]] = {}
        for cell in self._cells:
            target, method = (
                cell.group.all_settings.get(TARGET),
                choice(cell.group.config, "method"),
            )
            if target is None or target == sparsity_of(cell.group):
                continue
            if any(result.get("groups") for result in cell.group.results):
                cause = "Sparsity counts weights, and these targets count units or FLOPs"
            elif masked_share(cell.group) != 1:
                cause = "Sparsity counts all weight matrices, masked or not"
            elif method == "srigl":
                cause = "SRigL rounds each layer's fan-in to a whole number"
            else:
                cause = f"{display_name([method], self._names)} did not end at its target"
            missed.setdefault(cause, []).append(f"{TARGET}={target:g} gives {cell.sparsity}")
        return [
            f"{cause}: {listed(list(dict.fromkeys(cases)))}." for cause, cases in missed.items()
        ]

    def _caption(self) -> str:
        if self._counts == {1}:
            caption = "One seed."
        else:
            seeds = min(self._counts) if len(self._counts) == 1 else "n"
            caption = f"Mean ± standard deviation over {seeds} seeds."
        if self._best:
            best = "highest" if self._measure.higher_is_better else "lowest"
            place = "row" if self._key == "method" else "column"
            caption += f" Bold is the {best} mean among the comparable results of a {place}."
        if any(cell.group.gaps(self._measure.key) for cell in self._cells):
            caption += " A result with a failed or unfinished seed is not ranked."
        return caption


def _with_sparsities(groups: Sequence[Group]) -> list[_Cell]:
    """A cell for each group whose sparsity is known, which that of a failed one may not be."""
    sparsities = {group: sparsity_of(group) for group in groups if group.runs}
    reached = {_aim_of(group): sparsity for group, sparsity in sparsities.items()}
    for group in (group for group in groups if not group.runs):
        is_dense = group.settings.get("method") == "dense"
        if is_dense or group.all_settings.get(TARGET) is not None:
            sparsities[group] = reached.get(_aim_of(group), sparsity_of(group))
        elif not group.is_only_stage and _aim_of(group) in reached:
            sparsities[group] = reached[_aim_of(group)]
    # The fewest decimals, at least one, that tell apart the targets and each line's points.
    lines = _gathered(list(sparsities), lambda group: group.line)
    apart = [{sparsities[group] for group in line} | {1.0} for line in lines]
    apart.append({s for group, s in sparsities.items() if s == group.all_settings.get(TARGET)})
    for digits in range(1, _MOST_DIGITS + 1):
        if all(len({round(100 * s, digits) for s in own}) == len(own) for own in apart):
            break
    return [
        _Cell(group, f"{round(100 * sparsities[group], digits):.12g}%")
        for group in groups
        if group in sparsities
    ]


def _aim_of(group: Group) -> str:
    """What two groups share if they must end at one sparsity."""
    aims = {k: v for k, v in group.all_settings.items() if k.startswith(("masks.", "lottery."))}
    aims |= {TARGET: group.all_settings.get(TARGET), "round": group.round}
    return as_key(aims | {"dense": group.settings.get("method") == "dense"}) + _values_of(group)


def _by_sparsity(cells: Sequence[_Cell]) -> tuple[list[_Cell], list[str]]:
    placed = _one_to_a_place([replace(c, row=str(c.group.line), column=c.sparsity) for c in cells])
    return placed, sorted({cell.column for cell in placed}, key=lambda title: float(title[:-1]))


def _by_key(
    cells: Sequence[_Cell], key: str, names: Mapping[str, str]
) -> tuple[list[_Cell], list[str]]:
    """Put the values of `key` across. What the columns leave open goes into the rows' names."""
    values = _values_under(key, [cell.group for cell in cells])
    labels = {group: dict(group.settings) for group in values}
    for group, label in labels.items():
        label.pop(key, None)
        if not group.is_only_stage and key not in ("stage", "round"):
            label["round"] = group.round
    # A label that changes only with the column, as a model may with the data, goes in its heading.
    headings: dict[Group, Settings] = {group: {} for group in values}
    for other in dict.fromkeys(k for label in labels.values() for k in label if k != "method"):
        pairs = {(repr(v), repr(labels[g].get(other))) for g, v in values.items() if v is not None}
        if len(dict(pairs)) == len(pairs) and len({value for _, value in pairs}) > 1:
            for group in (group for group in values if other in labels[group]):
                headings[group][other] = labels[group].pop(other)

    def title_of(group: Group) -> str:
        part = describe({key: values[group]})
        value = _NO_VALUE if values[group] is None else as_text(values[group])
        others = [describe({k: v}) for k, v in headings[group].items() if k != TARGET]
        title = display_name([part if part in names else value, *others], names)
        return f"{title} " if title == _NAME else title

    renamed = {
        group: replace(group, settings={k: v for k, v in label.items() if k != "round"})
        for group, label in labels.items()
    }
    parts = line_parts(list(renamed.values()))

    def row_of(cell: _Cell) -> tuple[tuple[str, ...], str]:
        own = [part for part in parts[renamed[cell.group]] if part != UNNAMED]
        if key in ("control", "stage") and not cell.group.is_only_stage:
            own = own[:-1]  # The last part is the line's role, which the column gives.
        label = labels[cell.group]
        return tuple(own), describe({k: label[k] for k in (TARGET, "round") if k in label})

    is_one_level = len({cell.sparsity for cell in cells if sparsity_of(cell.group)}) <= 1
    placed = []
    for row in _gathered(cells, row_of):
        (own, aim), levels = row_of(row[0]), {cell.sparsity for cell in row}
        is_said = row[0].group.is_only_stage and (is_one_level or levels == {"0%"})
        level = aim if len(levels) > 1 else "" if is_said else row[0].sparsity
        name = ", ".join(filter(None, [display_name(own, names), level])) or "all"
        for cell in row:
            tells = len(levels) > 1 and (
                key != TARGET or sparsity_of(cell.group) != values[cell.group]
            )
            placed.append(
                replace(cell, row=name, column=title_of(cell.group), tells_sparsity=tells)
            )
    order = sorted(values, key=lambda g: (values[g] is not None, sort_key({key: values[g]})))
    return _one_to_a_place(placed), list(dict.fromkeys(map(title_of, order)))


def _values_under(key: str, groups: Sequence[Group]) -> dict[Group, Any]:
    """Each group's value of any key that a filter can name, or None if it has no such key."""
    typed = {g: [typed_settings(run.config) for run in (*g.runs, *g.absent)] for g in groups}
    known = {group: group.all_settings | group.settings | stage_facts(group) for group in groups}
    if groups:
        check_key(key, [dict.fromkeys(STAGE_KEYS), *(typed[g][0] | known[g] for g in groups)])
    for group in groups:
        if key not in known[group] and len({repr(own.get(key)) for own in typed[group]}) > 1:
            raise UsageError(
                f"--columns {key} cannot part the seeds of {name_of(group)}, which differ in it "
                "and are still repeats of one experiment."
            )
    return {group: known[group].get(key, typed[group][0].get(key)) for group in groups}


def _one_to_a_place(cells: Sequence[_Cell]) -> list[_Cell]:
    """Start another row where two results would meet, as two stages with one sparsity can."""
    placed: dict[tuple[str, str], _Cell] = {}
    for cell in cells:
        row = cell.row
        while (row, cell.column) in placed:
            row += f", {name_of(cell.group) if cell.group.is_only_stage else cell.group.stage}"
        placed[row, cell.column] = replace(cell, row=row)
    return list(placed.values())


def _values_of(group: Group, aspects: Sequence[Aspect] = lineage.ASPECTS) -> str:
    return "".join(as_key(group.aspects[aspect]) for aspect in aspects)


def _gathered(items: Sequence[T], key_of: Callable[[T], object]) -> list[list[T]]:
    """The items with each key, in the order in which the keys first appear."""
    gathered: dict[object, list[T]] = {}
    for item in items:
        gathered.setdefault(key_of(item), []).append(item)
    return list(gathered.values())
