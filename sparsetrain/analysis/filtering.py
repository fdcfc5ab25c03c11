"""Applying a report's filters, to runs by their settings and to stages by their own facts."""

from collections.abc import Sequence

from sparsetrain.analysis import lineage
from sparsetrain.analysis.groups import STAGE_KEYS, Group, all_groups, stage_facts
from sparsetrain.errors import UsageError
from sparsetrain.records.filters import Filter, check_key
from sparsetrain.records.saved_run import Run
from sparsetrain.records.settings import typed_settings


def filtered_groups(
    runs: Sequence[Run], filters: Sequence[Filter]
) -> tuple[list[Run], list[Group]]:
    """The runs that match, and their matching stages. Labels tell apart only what is left."""
    if not filters:
        return list(runs), all_groups(runs)
    versions = lineage.versions_of(runs)
    settings = {  # A filter can name whatever a label can show, such as a checksum.
        run: lineage.settings_of(run.config)
        | {key: digest for (key, _), digest in versions[run].items()}
        | typed_settings(run.config)
        for run in runs
    }
    of_stages = [condition for condition in filters if condition.key in STAGE_KEYS]
    of_runs = [condition for condition in filters if condition.key not in STAGE_KEYS]
    for condition in of_runs:
        check_key(condition.key, [dict.fromkeys(STAGE_KEYS), *settings.values()])
        condition.check(list(settings.values()))
    kept = [run for run in runs if all(c.matches(settings[run]) for c in of_runs)]
    facts = {group: stage_facts(group) for group in all_groups(kept)}
    for condition in of_stages if facts else ():
        condition.check(list(facts.values()))
    groups = [group for group, own in facts.items() if all(c.matches(own) for c in of_stages)]
    if not kept or (facts and not groups):
        raise UsageError(f"Nothing matches {' and '.join(map(str, filters))}.")
    if of_stages:
        shown = {run for group in groups for run in group.runs}
        kept = [run for run in kept if run in shown or not run.finished]
    return kept, groups
