"""Choosing settings by their mean on validation, so that the test split only reports."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sparsetrain.analysis import lineage
from sparsetrain.analysis.groups import Group, describe_gaps, name_of, sparsity_of
from sparsetrain.analysis.lineage import as_key
from sparsetrain.analysis.tables import naming_cells, naming_columns
from sparsetrain.base.measures import Measure
from sparsetrain.cli.table_formats import Column, Table
from sparsetrain.errors import UsageError
from sparsetrain.records.filters import check_key
from sparsetrain.records.settings import CHOICES, TARGET, Settings, causes, sort_key

_MOST_NAMED = 8


@dataclass(frozen=True)
class Selection:
    groups: list[Group]
    """The winners, and the groups that had no rival."""
    candidates: Table = field(default_factory=lambda: Table("", [], []))
    caption: str = ""
    """How they were chosen."""
    notes: Sequence[str] = ()
    """What must stand under any table of the winners: the candidates that could not win."""


@dataclass(frozen=True)
class _Contest:
    candidates: list[Group]
    winner: Group | None
    barred: dict[Group, str]
    """The candidates that could not win, each with the reason."""
    has_spare_seeds: bool = False
    """Whether some seeds did not count, since not every rival has them."""


def select(groups: Sequence[Group], measure: Measure, over: Sequence[str]) -> Selection:
    """Keep the best of each family of groups that differ only in the keys `over`.

    Each stage is chosen for itself, unless `over` has `stage`. Of equal means, the first wins.
    """
    known = dict.fromkeys(("stage", *lineage.PATH_KEYS))
    for key in over:
        check_key(key, [known | group.all_settings for group in groups])
        _check_keeps_the_data(key, groups)
    shared = {group: _apart_from(over, group) for group in groups if not group.is_preliminary}
    contests = [_contest(family, measure) for family in _families(shared, over)]
    if all(len(contest.candidates) == 1 for contest in contests):
        varying = dict.fromkeys(key for group in groups for key in group.settings)
        raise UsageError(
            f"There is nothing to select: no two results differ in {', '.join(over)} alone. They "
            f"are told apart by {', '.join(varying)}."
        )
    # The winners are named afresh, without what was chosen, so that they share lines and rows.
    firsts = {as_key(shared[c.candidates[0]]): c.candidates[0] for c in contests}
    labels = lineage.labels_of(
        [shared[group] for group in firsts.values()], [group.config for group in firsts.values()]
    )
    labels_by_key, selected = dict(zip(firsts, labels, strict=True)), []
    for contest in contests:
        settings = shared[contest.candidates[0]]
        winner = _outcome(contest, settings, over)
        label = labels_by_key[as_key(settings)]
        selected.append(replace(winner, settings=label, all_settings=settings))
    selected.sort(key=lambda group: sort_key(group.settings))
    barred = [f"{name_of(g)} ({why})" for contest in contests for g, why in contest.barred.items()]
    if len(barred) > _MOST_NAMED:
        barred[_MOST_NAMED:] = [f"and {len(barred) - _MOST_NAMED} more, named in candidates.csv"]
    notes = [f"Could not be selected: {'; '.join(barred)}."] if barred else []
    caption = _caption(contests, measure, over)
    return Selection(selected, _candidates_table(contests, measure), caption, notes)


def _check_keeps_the_data(key: str, groups: Sequence[Group]) -> None:
    if key.partition(".")[0] != "data" and not lineage.DATA.has(key):
        return
    found = {
        (
            repr(g.settings.get(key, g.all_settings.get(key))),
            as_key(g.aspects[lineage.DATA]),
        )
        for g in groups
    }
    values, datasets = ({pair[side] for pair in found} for side in (0, 1))
    if len(values) > 1 and len(datasets) == len(found):
        raise UsageError(
            f"--over {key} would rank scores on different data, which do not compare. To set them "
            f"side by side, use --columns {key}."
        )


def _apart_from(over: Sequence[str], group: Group) -> Settings:
    """The group's settings without those that are being chosen, and those that come with them."""
    choices = [key for key in over if key in (*CHOICES, "teacher")]

    def is_chosen(key: str) -> bool:
        if any(aspect.has(key) for aspect in lineage.ASPECTS):
            return lineage.follows_from(key, over)
        if key in group.settings:  # It was varied on purpose, and counts if it is the choice's own.
            return key.partition(".")[0] in choices and key.partition(".")[0] in causes(key)
        return any(choice in causes(key) for choice in choices)

    return {k: v for k, v in group.all_settings.items() if k not in over and not is_chosen(k)}


def _families(shared: dict[Group, Settings], over: Sequence[str]) -> list[list[Group]]:
    families: dict[object, list[Group]] = {}
    # Two methods can reach different sparsities from one target, and the denser would then win.
    by_sparsity = "method" in over and {"stage", TARGET}.isdisjoint(over)
    for group, settings in shared.items():
        stage = group.control if "stage" in over else group.stage
        sparsity = round(sparsity_of(group), 3) if by_sparsity else None
        families.setdefault((as_key(settings), stage, sparsity), []).append(group)
    return list(families.values())


def _contest(family: list[Group], measure: Measure) -> _Contest:
    """Find the best of those that have no failed seed, and as many seeds as half of the family.

    The mean of a few seeds, and above all of those that survived, is often the best by luck. The
    rest are compared on the seeds that they share.
    """
    if len(family) == 1:
        return _Contest(family, family[0], {})
    key = measure.key
    for group in family:
        if not (group.by_seed(key) or group.gaps(key)):
            raise UsageError(
                f"{name_of(group)} has no {key} to select by. Train it with "
                "data.validation=0.1, or leave it out with --where."
            )
    barred = {g: describe_gaps(g.gaps(key)) for g in family if g.has_failures(key)}
    scores = {group: group.by_seed(key) for group in family if group not in barred}
    if not scores:
        return _Contest(family, None, barred)
    planned = statistics.median_high(len(group.runs) + len(group.absent) for group in family)
    needed = min(planned, max(map(len, scores.values())))
    barred |= {
        g: f"only {len(own)} of {needed} seeds" for g, own in scores.items() if len(own) < needed
    }
    rivals = {group: own for group, own in scores.items() if group not in barred}
    if not (seeds := set.intersection(*map(set, rivals.values()))):
        raise UsageError(
            f"{name_of(next(iter(rivals)))} and its rivals have no seed in common, so the best "
            "mean could be luck. Run them all with the same seeds."
        )
    means = {group: statistics.fmean(own[seed] for seed in seeds) for group, own in rivals.items()}
    winner = (max if measure.higher_is_better else min)(means, key=means.__getitem__)
    return _Contest(family, winner, barred, any(len(own) > len(seeds) for own in rivals.values()))


def _outcome(contest: _Contest, shared: Settings, over: Sequence[str]) -> Group:
    """The winner with what it won by or, if every candidate has failed, a group of the failures."""
    count = len(contest.candidates)
    if (winner := contest.winner) is None:
        failed = [run for group in contest.candidates for run in group.absent if run.failure]
        first = contest.candidates[0]
        return replace(first, runs=[], absent=failed or first.runs, candidates=count)
    chosen = {
        key: value
        for key, value in winner.settings.items()
        if key in over or (key in winner.all_settings and key not in shared)
    }
    return replace(winner, chosen=chosen, candidates=count)


def _caption(contests: Sequence[_Contest], measure: Measure, over: Sequence[str]) -> str:
    caption = f"Each result has the {' and '.join(over)} with the best mean {measure.label}"
    has_spare_seeds = any(contest.has_spare_seeds for contest in contests)
    caption += ", over the seeds that its rivals share." if has_spare_seeds else "."
    for key in over:
        if count := sum(_is_at_an_edge(contest, key) for contest in contests):
            caption += (
                f" In {count} of {len(contests)}, that {key} is the lowest or highest that was "
                "tried, so a wider range may do better."
            )
    return caption


def _is_at_an_edge(contest: _Contest, key: str) -> bool:
    """Whether the winner's number is an extreme of three or more. Of two, it always would be."""
    values = [group.all_settings.get(key) for group in contest.candidates]
    tried = sorted({value for value in values if isinstance(value, int | float)})
    if contest.winner is None or len(tried) < 3:
        return False
    return contest.winner.all_settings.get(key) in (tried[0], tried[-1])


def _candidates_table(contests: Sequence[_Contest], measure: Measure) -> Table:
    """List all candidates without their test results, so that nobody chooses again by those."""
    columns = [
        *naming_columns([group for contest in contests for group in contest.candidates]),
        Column(measure.key, measure.title, measure.format),
        Column("seeds", "seeds", "d"),
        Column("selected", "selected"),
        Column("barred", "could not win"),
    ]
    rows = [
        {
            **naming_cells(group),
            measure.key: group.stat(measure.key),
            "seeds": len(group.by_seed(measure.key)),
            "selected": "yes" if group is contest.winner else "no",
            "barred": contest.barred.get(group),
        }
        for contest in contests
        for group in contest.candidates
    ]
    bold = {(number, measure.key) for number, row in enumerate(rows) if row["selected"] == "yes"}
    return Table("Candidates", columns, rows, "Everything that was selected from.", bold)
