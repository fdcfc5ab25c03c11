"""Choosing settings by their mean on validation, so that the test split only reports."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparsetrain.analysis.groups import Group, as_key, name_of
from sparsetrain.analysis.tables import naming_cells, naming_columns
from sparsetrain.base.measures import Measure
from sparsetrain.cli.table_formats import Column, Table
from sparsetrain.errors import UsageError
from sparsetrain.records.filters import check_key
from sparsetrain.records.settings import CHOICES, Settings, causes, distinctions, sort_key


@dataclass(frozen=True)
class Selection:
    groups: list[Group]
    """The winners, and the groups that had no rival."""
    candidates: Table
    note: str
    """How they were chosen, in words for the captions."""


def select(groups: Sequence[Group], measure: Measure, over: Sequence[str]) -> Selection:
    """Keep the best of each family of groups that differ only in the keys `over`.

    Each stage is chosen for itself, unless `over` has `stage`. Of equal means, the first wins.
    """
    for key in over:
        check_key(key, [{"stage": None, **group.all_settings} for group in groups])
    shared = {group: _apart_from(over, group) for group in groups if not group.is_preliminary}
    families: dict[tuple[str, str | None], list[Group]] = {}
    for group, settings in shared.items():
        stage = group.results[0]["control"] if "stage" in over else group.stage
        families.setdefault((as_key(settings), stage), []).append(group)
    if all(len(family) == 1 for family in families.values()):
        varying = dict.fromkeys(key for group in groups for key in group.settings)
        raise UsageError(
            f"There is nothing to select: no two results differ in {', '.join(over)} alone. They "
            f"are told apart by {', '.join(varying)}."
        )
    winners = [_best(family, measure) for family in families.values()]
    _warn_of_unequal_seeds(list(families.values()))
    # The winners are named afresh, without what was chosen, so that they share lines and rows.
    experiments = {as_key(shared[group]): shared[group] for group in winners}
    labels = dict(zip(experiments, distinctions(list(experiments.values())), strict=True))
    selected = [
        replace(
            group,
            settings=labels[as_key(shared[group])],
            all_settings=shared[group],
            chosen={k: v for k, v in group.settings.items() if k not in shared[group]},
            candidates=len(family),
        )
        for group, family in zip(winners, families.values(), strict=True)
    ]
    selected.sort(key=lambda group: sort_key(group.settings))
    note = f"Each result has the {' and '.join(over)} with the best mean {measure.label}."
    if not measure.key.startswith("validation_"):
        note += " That is a test measure, so the results are optimistic."
    for key in over:
        pairs = zip(winners, families.values(), strict=True)
        if count := sum(_is_at_an_edge(winner, family, key) for winner, family in pairs):
            note += (
                f" In {count} of {len(winners)}, that {key} is the lowest or highest that was "
                "tried, so a wider range may do better."
            )
    return Selection(selected, _candidates_table(families, winners, measure), note)


def _apart_from(over: Sequence[str], group: Group) -> Settings:
    """The group's settings without those that are being chosen, and those that come with them."""
    choices = [key for key in over if key in (*CHOICES, "teacher")]

    def comes_with_a_choice(key: str) -> bool:
        if key in group.settings:  # It was varied on purpose, and counts if it is the choice's own.
            return key.partition(".")[0] in choices and key.partition(".")[0] in causes(key)
        return any(choice in causes(key) for choice in choices)

    return {
        key: value
        for key, value in group.all_settings.items()
        if key not in over and not comes_with_a_choice(key)
    }


def _best(family: Sequence[Group], measure: Measure) -> Group:
    if len(family) == 1:
        return family[0]
    means = {}
    for group in family:
        if (stat := group.stat(measure.key)) is None:
            raise UsageError(
                f"{name_of(group)} has no {measure.key} to select by. Train it with "
                "data.validation=0.1, or leave it out with --where."
            )
        means[group] = stat.mean
    return (max if measure.higher_is_better else min)(family, key=means.__getitem__)


def _is_at_an_edge(winner: Group, family: Sequence[Group], key: str) -> bool:
    """Whether the winner's number is an extreme of three or more. Of two, it always would be."""
    values = [group.all_settings.get(key) for group in family]
    tried = sorted({value for value in values if isinstance(value, int | float)})
    return len(tried) > 2 and winner.all_settings.get(key) in (tried[0], tried[-1])


def _warn_of_unequal_seeds(families: Sequence[Sequence[Group]]) -> None:
    for family in families:
        if len({tuple(run.seed for run in group.runs) for group in family}) > 1:
            fewest = min(family, key=lambda group: len(group.runs))
            warnings.warn(
                f"{name_of(fewest)} has other seeds than its rivals, so its mean may have won or "
                "lost by luck. Finish the sweep, or keep the common seeds with --where seed=A,B.",
                stacklevel=1,
            )
            return


def _candidates_table(
    families: dict[tuple[str, str | None], list[Group]], winners: Sequence[Group], measure: Measure
) -> Table:
    """List all candidates without their test results, so that nobody chooses again by those."""
    groups, won = [group for family in families.values() for group in family], set(winners)
    columns = [
        *naming_columns(groups),
        Column(measure.key, measure.title, measure.format),
        Column("seeds", "seeds", "d"),
        Column("selected", "selected"),
    ]
    rows = [
        {
            **naming_cells(group),
            measure.key: group.stat(measure.key),
            "seeds": len(group.runs),
            "selected": "yes" if group in won else "no",
        }
        for group in groups
    ]
    bold = {(number, measure.key) for number, group in enumerate(groups) if group in won}
    return Table("Candidates", columns, rows, "Everything that was selected from.", bold)
