"""Applying a report's filters, to runs by their settings and to stages by their own facts."""

from collections.abc import Sequence

from sparsetrain.analysis.groups import STAGE_KEYS, Group, group_runs, stage_facts
from sparsetrain.errors import UsageError
from sparsetrain.records.filters import Filter, check_key
from sparsetrain.records.saved_run import Run
from sparsetrain.records.settings import typed_settings


def filtered_groups(
    runs: Sequence[Run], filters: Sequence[Filter]
) -> tuple[list[Run], list[Group]]:
    """The runs that match, and their matching stages. Labels tell apart only what is left."""
    if not filters:
        return list(runs), group_runs(runs)
    settings = {run: typed_settings(run.config) for run in runs}
    of_stages = [each for each in filters if each.key in STAGE_KEYS]
    of_runs = [each for each in filters if each.key not in STAGE_KEYS]
    for each in of_runs:
        check_key(each.key, [dict.fromkeys(STAGE_KEYS), *settings.values()])
        each.check(list(settings.values()))
    kept = [run for run in runs if all(each.matches(settings[run]) for each in of_runs)]
    facts = {group: stage_facts(group) for group in group_runs(kept)}
    for each in of_stages if facts else ():
        each.check(list(facts.values()))
    groups = [group for group, own in facts.items() if all(each.matches(own) for each in of_stages)]
    if not kept or (facts and not groups):
        raise UsageError(f"Nothing matches {' and '.join(map(str, filters))}.")
    if of_stages:
        shown = {run for group in groups for run in group.runs}
        kept = [run for run in kept if run in shown or not run.finished]
    return kept, groups
