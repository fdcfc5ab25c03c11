"""Stages that differ in their seed alone, and statistics over them."""

import json
import statistics
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparsetrain.analysis import labels
from sparsetrain.analysis.versions import version_settings
from sparsetrain.base.stats import Stat as Stat
from sparsetrain.experiments.kinds import SINGLE_RUN, experiment_of, kind_of
from sparsetrain.experiments.single_run import narrowed_sparsity
from sparsetrain.records.run_folder import Result
from sparsetrain.records.saved_run import Run
from sparsetrain.records.settings import TARGET, Settings, describe, distinctions, sort_key

#: The keys of `stage_facts`.
STAGE_KEYS = ("stage", "round", "control", "sparsity")


@dataclass(frozen=True, eq=False)
class Group:
    """One stage of one experiment, over its seeds.

    Attributes:
        settings: The method, and what tells this experiment from the others in the same report.
        stage: The stage's name, such as `train` or `round_03`.
        runs: The runs that have finished the stage, in the order of their seeds.
        chosen: The settings that a report's `select` has chosen, if it was given one.
    """

    settings: dict[str, Any]
    stage: str
    runs: list[Run] = field(repr=False)
    chosen: dict[str, Any] = field(default_factory=dict, repr=False)
    #: The number of groups that it was chosen from.
    candidates: int | None = field(default=None, repr=False)
    #: Every setting of the experiment, and not only those that tell it apart.
    all_settings: Settings = field(default_factory=dict, repr=False)
    #: What figures call its line, once `line_names.named` has said so.
    line: str | None = field(default=None, repr=False)

    @property
    def results(self) -> list[Result]:
        """Each run's entry for the stage."""
        return [run.stages[self.stage] for run in self.runs]

    @property
    def is_preliminary(self) -> bool:
        """Whether the stage only prepares others, and so is no result to compare."""
        return experiment_of(self.runs[0].config).is_preliminary(self.stage)

    @property
    def is_only_stage(self) -> bool:
        """Whether the experiment has no other stage, so that the name of this one says nothing."""
        return kind_of(self.runs[0].config) is SINGLE_RUN

    def stat(self, key: str) -> Stat | None:
        """Summarise a number of the entries, such as `test_accuracy`, over the seeds with it."""
        values = [each[key] for each in self.results if isinstance(each.get(key), int | float)]
        return Stat.of(values) if values else None


def group_runs(runs: Iterable[Run]) -> list[Group]:
    """Gather the runs that differ in their seed alone.

    Args:
        runs: As `load_runs` gives them. A second copy of a run is left out, with a warning.

    Returns:
        A group for each finished stage of each experiment, dense ones first.

    Examples:
        >>> from sparsetrain.run import run
        >>> quick = ("+exp=train", "train.steps=5", "wandb.mode=disabled")
        >>> runs = [run(*quick, f"seed={seed}") for seed in (0, 1)]
        Data: ...
        >>> from sparsetrain.analysis import group_runs
        >>> (group,) = group_runs(runs)
        >>> group.settings, group.stat("test_accuracy").count
        ({'method': 'dense'}, 2)
    """
    settings, members = {}, dict[str, dict[int, Run]]()
    configured = {run: labels.settings_of(run.config) for run in runs}
    versions = version_settings({run: as_key(own) for run, own in configured.items()})
    for run in sorted(configured, key=lambda run: -len(run.stages)):
        own = configured[run] | versions[run]
        key = as_key(own)
        settings[key] = own
        if (first := members.setdefault(key, {}).setdefault(run.seed, run)) is not run:
            warnings.warn(
                f"{run.path} is left out: it repeats {first.path}, seed included.", stacklevel=2
            )
    groups = []
    named = zip(
        distinctions(list(settings.values())), settings.values(), members.values(), strict=True
    )
    for label, whole, by_seed in sorted(named, key=lambda pair: sort_key(pair[0])):
        seeds = [by_seed[seed] for seed in sorted(by_seed)]
        stages = {name: result for run in seeds for name, result in run.stages.items()}
        comes_first = experiment_of(seeds[0].config).is_preliminary
        for name in sorted(stages, key=lambda n: (stages[n]["round"], not comes_first(n), n)):
            finished = [run for run in seeds if name in run.stages]
            groups.append(Group(label, name, finished, all_settings=whole))
    return groups


def sparsity_of(group: Group) -> float:
    """The mean sparsity or, for a narrowed dense network, the sparsity that it stands for."""
    if (sparsity := narrowed_sparsity(group.runs[0].config)) is not None:
        return sparsity
    return statistics.fmean(result["sparsity"] for result in group.results)


def name_of(group: Group) -> str:
    return describe(group.settings) + ("" if group.is_only_stage else f", {group.stage}")


def series_of(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """The lines of a figure, by name. The groups on a line differ in sparsity alone."""
    lines: dict[str, list[Group]] = {}
    for group, parts in line_parts(groups).items():
        lines.setdefault(group.line or ", ".join(parts), []).append(group)
    return {name: sorted(line, key=sparsity_of) for name, line in lines.items()}


def line_parts(groups: Sequence[Group]) -> dict[Group, list[str]]:
    """For each group that is a result, the parts of its line's name: its settings and its role."""
    is_one_experiment = len({repr(group.settings) for group in groups}) == 1
    parts = {}
    for group in (each for each in groups if not each.is_preliminary):
        run, own = group.runs[0], []
        if not (is_one_experiment and kind_of(run.config).has_rounds):
            shared = (
                item for item in group.settings.items() if item[0] not in (TARGET, "experiment")
            )
            own = [describe({key: value}) for key, value in shared]
        if (role := experiment_of(run.config).line_name(group.results[0]["control"])) is not None:
            own.append(role)
        parts[group] = own or ["selected"]
    return parts


def stage_facts(group: Group) -> Settings:
    """What a filter can ask about a stage, beside the settings of its run."""
    first = group.results[0]
    where = {"stage": group.stage, "round": first["round"], "control": first["control"]}
    return where | {"sparsity": round(sparsity_of(group), 4)}


def as_key(settings: Settings) -> str:
    return json.dumps(settings, sort_keys=True, default=str)
