"""Stages that differ in their seed alone, and statistics over them."""

import json
import statistics
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparsetrain.analysis import labels
from sparsetrain.analysis.runs import Run
from sparsetrain.analysis.versions import version_settings
from sparsetrain.experiments.kinds import SINGLE_RUN
from sparsetrain.experiments.single_run import narrowed_sparsity
from sparsetrain.records.run_folder import Result


@dataclass(frozen=True)
class Stat:
    mean: float
    std: float | None
    """The sample standard deviation, which one value does not have."""
    count: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Stat":
        spread = statistics.stdev(values) if len(values) > 1 else None
        return cls(statistics.fmean(values), spread, len(values))


@dataclass(frozen=True, eq=False)
class Group:
    """One stage of one experiment, over its seeds."""

    settings: dict[str, Any]
    """The method, and what tells this experiment from the others that were grouped with it."""
    stage: str
    runs: list[Run] = field(repr=False)
    """Those that have finished the stage, by seed."""

    @property
    def results(self) -> list[Result]:
        return [run.stages[self.stage] for run in self.runs]

    @property
    def is_preliminary(self) -> bool:
        """Whether the stage only prepares others, and so is no result to compare."""
        return self.runs[0].experiment.is_preliminary(self.stage)

    @property
    def is_only_stage(self) -> bool:
        """Whether the experiment has no other stage, so that the name of this one says nothing."""
        return self.runs[0].kind is SINGLE_RUN

    def stat(self, key: str) -> Stat | None:
        """Over the seeds whose entries have a number under `key`."""
        values = [each[key] for each in self.results if isinstance(each.get(key), int | float)]
        return Stat.of(values) if values else None


def group_runs(runs: Iterable[Run]) -> list[Group]:
    """A group for each finished stage of each experiment, dense ones first."""
    settings, members = {}, dict[str, dict[int, Run]]()
    configured = {run: labels.settings_of(run.config) for run in runs}
    versions = version_settings({run: _as_key(own) for run, own in configured.items()})
    for run in sorted(configured, key=lambda run: -len(run.stages)):
        own = configured[run] | versions[run]
        key = _as_key(own)
        settings[key] = own
        if (first := members.setdefault(key, {}).setdefault(run.seed, run)) is not run:
            warnings.warn(
                f"{run.path} is left out: it repeats {first.path}, seed included.", stacklevel=2
            )
    groups = []
    named = zip(labels.distinctions(list(settings.values())), members.values(), strict=True)
    for label, by_seed in sorted(named, key=lambda pair: _order(pair[0])):
        seeds = [by_seed[seed] for seed in sorted(by_seed)]
        stages = {name: result for run in seeds for name, result in run.stages.items()}
        comes_first = seeds[0].experiment.is_preliminary
        for name in sorted(stages, key=lambda n: (stages[n]["round"], not comes_first(n), n)):
            groups.append(Group(label, name, [run for run in seeds if name in run.stages]))
    return groups


def sparsity_of(group: Group) -> float:
    """The mean sparsity or, for a narrowed dense network, the sparsity that it stands for."""
    if (sparsity := narrowed_sparsity(group.runs[0].config)) is not None:
        return sparsity
    return statistics.fmean(result["sparsity"] for result in group.results)


def name_of(group: Group) -> str:
    return labels.describe(group.settings) + ("" if group.is_only_stage else f", {group.stage}")


def series_of(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """The lines of a figure, by name. The groups on a line differ in sparsity alone."""
    alone = len({repr(group.settings) for group in groups}) == 1
    lines: dict[str, list[Group]] = {}
    for group in (each for each in groups if not each.is_preliminary):
        run = group.runs[0]
        role = run.experiment.line_name(group.results[0]["control"])
        shared = {k: v for k, v in group.settings.items() if k not in (labels.TARGET, "experiment")}
        parts = (None if alone and run.kind.has_rounds else labels.describe(shared), role)
        lines.setdefault(", ".join(filter(None, parts)), []).append(group)
    return {name: sorted(line, key=sparsity_of) for name, line in lines.items()}


def _as_key(settings: labels.Settings) -> str:
    return json.dumps(settings, sort_keys=True, default=str)


def _order(label: dict[str, Any]) -> list[tuple[int, float, str]]:
    return [
        (0, value, "")
        if isinstance(value, int | float)
        else (1, 0, "" if value == "dense" else str(value))
        for value in label.values()
    ]
