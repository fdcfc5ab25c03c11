"""Choosing settings by their mean on validation, so that the test split only reports."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sparsetrain.analysis import lineage
from sparsetrain.analysis.groups import Group, level_of, masked_share, name_of
from sparsetrain.analysis.lineage import as_key
from sparsetrain.analysis.method_defaults import brought_keys
from sparsetrain.analysis.tables import naming_cells, naming_columns
from sparsetrain.base.measures import Measure
from sparsetrain.cli.table_formats import Column, Table
from sparsetrain.errors import UsageError
from sparsetrain.records.filters import check_key
from sparsetrain.records.settings import (
    CHOICES,
    PATTERN,
    TARGET,
    UNSTRUCTURED,
    Settings,
    causes,
    sort_key,
)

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
    outcomes = [_outcome(contest, shared, over) for contest in contests]
    firsts = {as_key(group.all_settings): group for group in outcomes}
    labels = lineage.labels_of(
        [group.all_settings for group in firsts.values()], [g.config for g in firsts.values()]
    )
    labels_by_key = dict(zip(firsts, labels, strict=True))
    selected = [replace(g, settings=labels_by_key[as_key(g.all_settings)]) for g in outcomes]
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
        if key == PATTERN and "method" in over and group.all_settings[key] in (None, UNSTRUCTURED):
            return True  # It says no more than a method does that has no such key.
        if any(aspect.has(key) for aspect in lineage.ASPECTS):
            return lineage.follows_from(key, over)
        if key in group.settings:  # It was varied on purpose, and counts if it is the choice's own.
            return key.partition(".")[0] in choices and key.partition(".")[0] in causes(key)
        return any(choice in causes(key) for choice in choices)

    return {k: v for k, v in group.all_settings.items() if k not in over and not is_chosen(k)}


def _families(shared: dict[Group, Settings], over: Sequence[str]) -> list[list[Group]]:
    families: dict[object, list[Group]] = {}
    # Two methods can reach different sparsities from one target, and the denser would then win.
    by_level = "method" in over and {"stage", TARGET}.isdisjoint(over)
    places = {
        group: {key: value for key, value in settings.items() if key != TARGET or not by_level}
        | {"stage": group.control if "stage" in over else group.stage}
        | ({"level": level_of(group), "share": masked_share(group)} if by_level else {})
        for group, settings in shared.items()
    }
    for group, place in places.items():
        families.setdefault(as_key(place), []).append(group)
    found = list(families.values())
    return _joined(found, places) if "method" in over else found


def _joined(families: list[list[Group]], places: dict[Group, Settings]) -> list[list[Group]]:
    """Move a method that has no rival as it is to the one family that it would otherwise be in.

    It may have brought its own optimizer settings, or have no finished seed to give its sparsity.
    """

    def fits(guest: Group, host: Group) -> bool:
        free = brought_keys(guest.all_settings, host.all_settings)
        targets = {group.all_settings.get(TARGET) for group in (guest, host)}
        if not guest.runs and len(targets) == 1:
            free |= {"level", "share"}
        ours, theirs = places[guest], places[host]
        return all(ours.get(key) == theirs.get(key) for key in (ours | theirs).keys() - free)

    for family in families:
        methods = {group.all_settings["method"] for group in family if group.runs}
        others = [other for other in families if other is not family]
        hosts = [other for other in others if len(methods) < 2 and fits(family[0], other[0])]
        if len(hosts) == 1:
            hosts[0].extend(family)
            return _joined(others, places)
    return families


def _contest(family: list[Group], measure: Measure) -> _Contest:
    """Find the best of those that may be ranked, and have the family's usual number of seeds.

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
    barred = {group: why for group in family if (why := group.why_unranked(key))}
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


def _outcome(contest: _Contest, shared: dict[Group, Settings], over: Sequence[str]) -> Group:
    """The winner with what it won by or, if no candidate could win, a group with no runs."""
    first, winner, count = contest.candidates[0], contest.winner, len(contest.candidates)
    settings = dict(shared[first])
    if winner is None:
        absent = [run for group in contest.candidates for run in group.absent] or first.runs
        return replace(
            first, runs=[], absent=absent, leaks=[], candidates=count, all_settings=settings
        )
    if TARGET in shared[winner]:
        settings[TARGET] = shared[winner][TARGET]
    else:
        settings.pop(TARGET, None)
    own = winner.all_settings
    chosen = {
        key: value
        for key, value in winner.settings.items()
        if key in over or (key in own and (key not in settings or settings[key] != own[key]))
    }
    return replace(winner, chosen=chosen, candidates=count, all_settings=settings)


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
