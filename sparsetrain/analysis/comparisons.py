"""Differences from a baseline, paired by seed, with their confidence intervals."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from sparsetrain.analysis import lineage
from sparsetrain.analysis.groups import (
    Group,
    describe_gaps,
    differences,
    level_of,
    name_of,
    seeds_made_from,
    sparsity_of,
    stage_facts,
)
from sparsetrain.analysis.method_defaults import brought_keys
from sparsetrain.analysis.tables import listed, mean, naming_cells, naming_columns
from sparsetrain.base.measures import Measure
from sparsetrain.base.stats import Stat
from sparsetrain.cli.table_formats import Column, Table
from sparsetrain.errors import UsageError, warn
from sparsetrain.experiments.kinds import kind_of
from sparsetrain.records.filters import Filter
from sparsetrain.records.settings import TARGET, Settings, typed_settings

USUAL_CONFIDENCE = 0.95
_NEVER_PAIRED = (lineage.DATA, lineage.START, lineage.CODE)


@dataclass(frozen=True)
class Difference:
    """A group's measure minus a baseline's, over the seeds that both have.

    Attributes:
        mean: The mean of the seeds' differences.
        low: The lower end of its confidence interval, or None if there is only one seed.
        high: The upper end, or None likewise.
        count: The number of seeds, which is one if they are identical on both sides.
    """

    mean: float
    low: float | None
    high: float | None
    count: int


def paired_difference(
    group: Group,
    baseline: Group,
    key: str,
    confidence: float = USUAL_CONFIDENCE,
    *,
    varied: str | Collection[str] = (),
) -> Difference:
    """Subtract a baseline seed by seed, and give Student's interval for the mean difference.

    Runs with one seed share their initial weights and data order, so pairing removes much of the
    noise. For `n` differences with mean `m` and sample deviation `s`, the interval is
    `m ± t × s / √n`, where `t` is Student's quantile for `n − 1` degrees of freedom.

    Args:
        group: The group whose values come first in each subtraction.
        baseline: The group to subtract.
        key: A number of the stages' entries, such as `test_accuracy`.
        confidence: The interval's level.
        varied: Keys such as `start.run`, if the starting points differ on purpose. A baseline that
            is itself the group's starting point needs none.

    Raises:
        UsageError: If the groups differ in their data, starting point or code, or if no seed has
            that number in both.

    Examples:
        >>> from pathlib import Path
        >>> from sparsetrain.analysis import Group, Run, paired_difference
        >>> def group_of(*values):
        ...     entries = [{"train": {"test_accuracy": value}} for value in values]
        ...     runs = [Run(Path(), {"seed": n}, entry) for n, entry in enumerate(entries)]
        ...     return Group({}, "train", runs)
        >>> ours, theirs = group_of(0.81, 0.92, 0.73), group_of(0.80, 0.90, 0.70)
        >>> found = paired_difference(ours, theirs, "test_accuracy")
        >>> [round(end, 4) for end in (found.mean, found.low, found.high)]
        [0.02, -0.0048, 0.0448]
    """
    check_confidence(confidence)
    apart = _obstacles(group, baseline, [varied] if isinstance(varied, str) else varied)
    if unfair := [aspect.name for aspect in apart if aspect in _NEVER_PAIRED]:
        raise UsageError(
            f"{name_of(group)} and {name_of(baseline)} differ in their {listed(unfair)}, so their "
            "seeds make no pairs."
        )
    if not (by_seed := _differences_by_seed(group, baseline, key)):
        raise UsageError(f"No seed has a {key} in both {name_of(group)} and {name_of(baseline)}.")
    stat = Stat.of(by_seed[:1] if _is_one_pair(group, baseline) else by_seed)
    if stat.std is None:
        return Difference(stat.mean, None, None, stat.count)
    from scipy import stats  # It is slow to import, and most reports have no baseline.

    quantile = float(stats.t.ppf((1 + confidence) / 2, stat.count - 1))
    margin = quantile * stat.std / stat.count**0.5
    return Difference(stat.mean, stat.mean - margin, stat.mean + margin, stat.count)


def check_confidence(confidence: float) -> None:
    if not 0 < confidence < 1:
        raise UsageError(f"The confidence lies between 0 and 1, such as 0.95, not {confidence:g}.")


def differences_table(
    groups: Sequence[Group], baseline: Sequence[Filter], measure: Measure, confidence: float
) -> Table:
    """Each group against the one baseline that shares its other settings."""
    results = [group for group in groups if not group.is_preliminary]
    facts = {
        group: group.all_settings | typed_settings(group.config) | stage_facts(group)
        for group in results
    }
    for condition in baseline:
        condition.check(list(facts.values()))
    baselines = [g for g in results if all(condition.matches(facts[g]) for condition in baseline)]
    written, varied = " ".join(map(str, baseline)), {condition.key for condition in baseline}
    compared = [group for group in results if group not in baselines]
    if not (baselines and compared):
        raise UsageError(f"The baseline {written} matches {'every' if baselines else 'no'} result.")
    partners = {group: _partner(group, baselines, varied) for group in compared}
    pairs = {group: partner for group, partner in partners.items() if partner is not None}
    rows = [_row(*pair, measure.key, confidence, varied) for pair in pairs.items()]
    notes = []
    if unpaired := [group for group in compared if group not in pairs]:
        nearest = min((_misfits(unpaired[0], other, varied) for other in baselines), key=len)
        reason = f"The nearest differs in its {listed(nearest or ['sparsity'])}."
        if not pairs:
            raise UsageError(
                f"{name_of(unpaired[0])} has no baseline {written} that fits. {reason}"
            )
        notes.append(
            f"{len(unpaired)} of {len(compared)} results, such as {name_of(unpaired[0])}, have no "
            f"baseline {written} that fits. {reason}"
        )
        warn(notes[0])
    lengths_differ = any(row["steps"] != row["baseline_steps"] for row in rows)
    level, signed = f"{100 * confidence:g}%", "+" + measure.format.lstrip("+")
    columns = [
        *naming_columns(list(pairs)),
        Column("baseline", "baseline"),
        Column("difference", "difference (points)" if measure.is_percent else "difference", signed),
        Column("low", f"{level} interval from", signed),
        Column("high", "to", signed),
        Column("paired_seeds", "paired seeds", "d"),
        Column("left_out", "left out"),
        Column("leak", "leak"),
    ]
    if any(_has_near_sparsity(*pair) for pair in pairs.items()):
        columns.append(Column("baseline_sparsity", "baseline's sparsity (%)", ".2%"))
    if lengths_differ:
        columns += [
            Column("steps", "steps", ",.0f"),
            Column("baseline_steps", "baseline's steps", ",.0f"),
        ]
    caption = (
        f"The {measure.label} minus the baseline's, seed by seed, with Student's {level} interval, "
        "which needs two seeds. The intervals are not corrected for the number of comparisons."
    )
    return Table("Differences", columns, rows, caption, notes=notes)


def _row(
    group: Group, baseline: Group, key: str, confidence: float, varied: Collection[str]
) -> dict[str, object]:
    gaps = [describe_gaps(group.gaps(key))]
    if theirs := describe_gaps(baseline.gaps(key)):
        gaps.append(f"of the baseline, {theirs}")
    if _is_one_pair(group, baseline):
        gaps.append("identical seeds, so no interval")
    row = {
        **naming_cells(group),
        "baseline": _name_beside(baseline, group),
        "paired_seeds": 0,
        "left_out": "; ".join(filter(None, gaps)) or None,
        "leak": "yes" if group.leaks else "in the baseline" if baseline.leaks else None,
        "baseline_sparsity": mean(baseline, "sparsity"),
        "steps": mean(group, "steps"),
        "baseline_steps": mean(baseline, "steps"),
    }
    if not _differences_by_seed(group, baseline, key):
        return row
    found = paired_difference(group, baseline, key, confidence, varied=varied)
    numbers = {"difference": found.mean, "low": found.low, "high": found.high}
    return row | numbers | {"paired_seeds": found.count}


def _is_one_pair(group: Group, baseline: Group) -> bool:
    return group.has_identical_seeds and baseline.has_identical_seeds


def _has_near_sparsity(group: Group, baseline: Group) -> bool:
    return level_of(group) == level_of(baseline) and (
        round(sparsity_of(group), 3) != round(sparsity_of(baseline), 3)
    )


def _brought(group: Group, baseline: Group) -> set[str]:
    """The keys in which the two differ only because of what either method brings along."""
    ours, theirs = group.all_settings, baseline.all_settings
    return brought_keys(ours, theirs) | brought_keys(theirs, ours)


def _name_beside(baseline: Group, group: Group) -> str:
    """The baseline's name, without the settings that the row gives already."""
    own = {
        key: value
        for key, value in baseline.settings.items()
        if key == "method" or key not in group.settings or group.settings[key] != value
    }
    return name_of(replace(baseline, settings=own))


def _partner(group: Group, baselines: Sequence[Group], varied: set[str]) -> Group | None:
    """Find the group's baseline, which may differ from it in the `varied` keys that named it.

    With none that has its settings, the run that it started or learnt from will do.
    """
    fitting = [other for other in baselines if not _misfits(group, other, varied)]
    fitting = [other for other in fitting if not _brought(group, other)] or fitting
    # A control is compared with the same control if there is one, and otherwise with the main line.
    for control in (group.control, None):
        if alike := [other for other in fitting if other.control == control]:
            fitting = alike
            break
    sources = [
        other
        for other in baselines
        if seeds_made_from(group, other) and not _obstacles(group, other, varied)
    ]
    if len(fitting) > 1:  # Such as dense as it was pretrained, and dense as it was fine-tuned.
        fitting = [other for other in fitting if other not in sources] or fitting
    if not sparsity_of(group) and len({sparsity_of(other) for other in fitting}) > 1:
        return None  # Dense fits a baseline at any sparsity, and so none more than another.
    if len(fitting := fitting or sources) > 1:
        raise UsageError(
            f"{name_of(group)} has more than one baseline: {name_of(fitting[0])}, and "
            f"{name_of(fitting[1])}. Narrow it with another --baseline, or use --select."
        )
    return fitting[0] if fitting else None


def _misfits(group: Group, baseline: Group, varied: set[str]) -> list[str]:
    """Name all that keeps `baseline` from being the group's: aspects first, and then settings."""
    varies_sparsity = not varied.isdisjoint(("stage", "round", "sparsity", TARGET))
    free = varied | ({TARGET} if "sparsity" in varied else set()) | _brought(group, baseline)
    free |= {"round"} if not varied.isdisjoint(("stage", "sparsity")) else set()
    ours, theirs = _comparable(group), _comparable(baseline)
    misfits = [aspect.name for aspect in _obstacles(group, baseline, varied)]
    misfits += [
        key for key in theirs if key not in free and ours.get(key, theirs[key]) != theirs[key]
    ]
    # One target can give two methods different sparsities, if they mask different tensors.
    kinds = [
        [g.all_settings.get(key) for key in ("experiment", "method")] for g in (group, baseline)
    ]
    if kinds[0] != kinds[1] and group.runs and baseline.runs and not varies_sparsity:
        sparsities = [round(sparsity_of(g), 3) for g in (group, baseline)]
        are_apart = sparsities[0] != sparsities[1] and level_of(group) != level_of(baseline)
        if all(sparsities) and are_apart and TARGET not in misfits:
            misfits.append("sparsity")
    seeds = [{run.seed for run in (*g.runs, *g.absent)} for g in (group, baseline)]
    return misfits + (["seeds"] if seeds[0].isdisjoint(seeds[1]) else [])


def _obstacles(group: Group, baseline: Group, varied: Collection[str]) -> list[lineage.Aspect]:
    """The aspects in which the two differ, other than those that the comparison is about."""
    found = differences(group, baseline, varied)
    if seeds_made_from(group, baseline):
        return [aspect for aspect in found if aspect in (lineage.DATA, lineage.TASK, lineage.CODE)]
    if found and not (sparsity_of(baseline) and sparsity_of(group)):  # Dense has no masks.
        return [a for a in found if a not in (lineage.MASK_PATTERN, lineage.GIVEN_MASKS)]
    return found


def _comparable(group: Group) -> Settings:
    """The labels that must equal a baseline's, if it has them too. Dense has no sparsity."""
    settings = {
        key: value
        for key, value in group.settings.items()
        if key != "experiment" and not lineage.stands_for_files(key)
    }
    return settings | ({"round": group.round} if kind_of(group.config).has_rounds else {})


def _differences_by_seed(group: Group, baseline: Group, key: str) -> list[float]:
    """If all seeds started from one of the baseline's runs, only that run's seed makes a pair."""
    ours, theirs = group.by_seed(key), baseline.by_seed(key)
    seeds = ours.keys() & theirs.keys() & (seeds_made_from(group, baseline) or ours.keys())
    return [ours[seed] - theirs[seed] for seed in sorted(seeds)]
