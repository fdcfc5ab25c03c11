"""Differences from a baseline, paired by seed, with their confidence intervals."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparsetrain.analysis.groups import Group, name_of, stage_facts
from sparsetrain.analysis.tables import naming_cells, naming_columns
from sparsetrain.base.measures import Measure
from sparsetrain.base.stats import Stat
from sparsetrain.cli.table_formats import Column, Table
from sparsetrain.errors import UsageError
from sparsetrain.experiments.kinds import kind_of
from sparsetrain.records.filters import Filter
from sparsetrain.records.settings import TARGET, Settings, typed_settings

USUAL_CONFIDENCE = 0.95


@dataclass(frozen=True)
class Difference:
    """A group's measure minus a baseline's, over the seeds that both have.

    Attributes:
        mean: The mean of the seeds' differences.
        low: The lower end of its confidence interval, or None if there is only one seed.
        high: The upper end, or None likewise.
        count: The number of seeds.
    """

    mean: float
    low: float | None
    high: float | None
    count: int


def paired_difference(
    group: Group, baseline: Group, key: str, confidence: float = USUAL_CONFIDENCE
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

    Raises:
        UsageError: If no seed has that number in both groups.

    Examples:
        >>> from pathlib import Path
        >>> from sparsetrain.analysis import Group, Run, paired_difference
        >>> def group_of(*values):
        ...     entries = [{"train": {"test_accuracy": value}} for value in values]
        ...     runs = [Run(Path(), {"seed": n}, entry) for n, entry in enumerate(entries)]
        ...     return Group({}, "train", runs)
        >>> ours, theirs = group_of(0.81, 0.92, 0.73), group_of(0.80, 0.90, 0.70)
        >>> found = paired_difference(ours, theirs, "test_accuracy")
        >>> [round(each, 4) for each in (found.mean, found.low, found.high)]
        [0.02, -0.0048, 0.0448]
    """
    from scipy import stats  # It is slow to import, and most reports have no baseline.

    check_confidence(confidence)
    ours, theirs = _by_seed(group, key), _by_seed(baseline, key)
    if not (seeds := sorted(ours.keys() & theirs.keys())):
        raise UsageError(f"No seed has a {key} in both {name_of(group)} and {name_of(baseline)}.")
    stat = Stat.of([ours[seed] - theirs[seed] for seed in seeds])
    if stat.std is None:
        return Difference(stat.mean, None, None, stat.count)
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
    facts = {group: typed_settings(group.runs[0].config) | stage_facts(group) for group in results}
    for each in baseline:
        each.check(list(facts.values()))
    baselines = [g for g in results if all(each.matches(facts[g]) for each in baseline)]
    written, rows, unpaired = " ".join(map(str, baseline)), [], []
    compared = [group for group in results if group not in baselines]
    if not (baselines and compared):
        raise UsageError(f"The baseline {written} matches {'every' if baselines else 'no'} result.")
    for group in compared:
        partner = _partner(group, baselines, {each.key for each in baseline})
        ours = _by_seed(group, measure.key)
        if partner is None or ours.keys().isdisjoint(_by_seed(partner, measure.key)):
            unpaired.append(name_of(group))
            continue
        found = paired_difference(group, partner, measure.key, confidence)
        numbers = {"difference": found.mean, "low": found.low, "high": found.high}
        names = {**naming_cells(group), "baseline": _name_beside(partner, group)}
        rows.append({**names, **numbers, "paired_seeds": found.count})
    if unpaired:
        warnings.warn(
            f"{len(unpaired)} of {len(compared)} results, such as {unpaired[0]}, have no baseline "
            f"{written} with their other settings and seeds.",
            stacklevel=1,
        )
    level, signed = f"{100 * confidence:g}%", "+" + measure.format.lstrip("+")
    columns = [
        *naming_columns(compared),
        Column("baseline", "baseline"),
        Column("difference", "difference (points)" if measure.is_percent else "difference", signed),
        Column("low", f"{level} interval from", signed),
        Column("high", "to", signed),
        Column("paired_seeds", "paired seeds", "d"),
    ]
    caption = (
        f"The {measure.label} minus the baseline's, seed by seed, with Student's {level} interval, "
        "which needs two seeds. The intervals are not corrected for the number of comparisons."
    )
    return Table("Differences", columns, rows, caption)


def _name_beside(baseline: Group, group: Group) -> str:
    """The baseline's name, without the settings that the row gives already."""
    own = {
        key: value
        for key, value in baseline.settings.items()
        if key == "method" or key not in group.settings or group.settings[key] != value
    }
    return name_of(replace(baseline, settings=own))


def _partner(group: Group, baselines: Sequence[Group], fixed: set[str]) -> Group | None:
    """Find the group's baseline, which may differ from it in the `fixed` keys that named it."""
    if "sparsity" in fixed:
        fixed = fixed | {TARGET}
    if not fixed.isdisjoint(("stage", "sparsity")):
        fixed = fixed | {"round"}
    ours = _comparable(group)
    fitting = [
        other
        for other in baselines
        if all(ours.get(k, v) == v for k, v in _comparable(other).items() if k not in fixed)
    ]
    # A control is compared with the same control if there is one, and otherwise with the main line.
    for control in (group.results[0]["control"], None):
        if alike := [other for other in fitting if other.results[0]["control"] == control]:
            fitting = alike
            break
    if len(fitting) > 1:
        raise UsageError(
            f"{name_of(group)} has more than one baseline: {name_of(fitting[0])}, and "
            f"{name_of(fitting[1])}. Narrow it with another --baseline, or use --select."
        )
    return fitting[0] if fitting else None


def _comparable(group: Group) -> Settings:
    """The settings that must equal a baseline's, if it has them too. Dense has no sparsity."""
    settings = {key: value for key, value in group.settings.items() if key != "experiment"}
    return settings | (
        {"round": group.results[0]["round"]} if kind_of(group.runs[0].config).has_rounds else {}
    )


def _by_seed(group: Group, key: str) -> dict[int, float]:
    pairs = zip(group.runs, group.results, strict=True)
    return {run.seed: r[key] for run, r in pairs if isinstance(r.get(key), int | float)}
