"""Stages that differ in their seed alone, and statistics over them."""

import math
import re
import statistics
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sparsetrain.analysis import lineage
from sparsetrain.analysis.leaks import leaks_of
from sparsetrain.analysis.lineage import Aspect, as_key
from sparsetrain.base.measures import EARLY_STOP, split_of
from sparsetrain.base.stats import Stat as Stat
from sparsetrain.errors import warn
from sparsetrain.experiments.kinds import SINGLE_RUN, experiment_of, kind_of
from sparsetrain.experiments.single_run import narrowed_sparsity
from sparsetrain.records.history import INHERITED_FLOPS
from sparsetrain.records.identity import Config, Identity
from sparsetrain.records.run_folder import Result
from sparsetrain.records.saved_run import Run
from sparsetrain.records.settings import PATTERN, TARGET, Settings, describe, sort_key

#: The keys of `stage_facts`.
STAGE_KEYS = ("stage", "round", "control", "sparsity")
#: The name of a line whose every distinction, even the method, has been selected.
UNNAMED = "selected"
_TOTALS = ("total_steps", "total_training_flops")
_SCORES = ("test_", "validation_", EARLY_STOP)
#: A network counts as at its target if it has this share more or fewer weights, or less.
_TARGET_TOLERANCE = 0.01
#: Within this share, it still competes with the others that had its target.
_RIVAL_TOLERANCE = 0.1


@dataclass(frozen=True, eq=False)
class Group:
    """One stage of one experiment, over its seeds.

    Attributes:
        settings: The method, and what tells this experiment from the others in the same report.
        stage: The stage's name, such as `train` or `round_03`.
        runs: The runs that have finished the stage, in the order of their seeds.
        chosen: The settings that a report's `select` has chosen, if it was given one.
        absent: The runs that should have the stage too, but have failed or not got there yet.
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
    absent: list[Run] = field(default_factory=list, repr=False)
    #: The code, files and other runs that its runs were made from.
    versions: lineage.Versions = field(default_factory=dict, repr=False)
    #: A sentence for each way in which its runs were scored on examples that had been learnt from.
    leaks: list[str] = field(default_factory=list, repr=False)
    #: For a narrowed network, the inference FLOPs at full width, if another run has recorded them.
    full_width_flops: float | None = field(default=None, repr=False)

    @property
    def config(self) -> Config:
        """The config of its first seed."""
        return (self.runs or self.absent)[0].config

    @cached_property
    def aspects(self) -> dict[Aspect, Settings]:
        """What must be equal for another group to be ranked against it, such as its data."""
        return {aspect: aspect.of(self.all_settings) for aspect in lineage.ASPECTS}

    @cached_property
    def experiment(self) -> str:
        """The digest by which runs that start or learn from its runs refer to them."""
        return Identity(self.config).experiment

    @property
    def round(self) -> int:
        """The stage's round, which is 0 outside a lottery."""
        return int(self.results[0]["round"]) if self.runs else _place_by_name(self.stage)[0]

    @property
    def control(self) -> str | None:
        """The name of the control, or None on the main line."""
        return self.results[0]["control"] if self.runs else _place_by_name(self.stage)[1]

    @property
    def results(self) -> list[Result]:
        """Each run's entry for the stage."""
        return [run.stages[self.stage] for run in self.runs]

    @property
    def is_preliminary(self) -> bool:
        """Whether the stage only prepares others, and so is no result to compare."""
        return experiment_of(self.config).is_preliminary(self.stage)

    @property
    def is_only_stage(self) -> bool:
        """Whether the experiment has no other stage, so that the name of this one says nothing."""
        return kind_of(self.config) is SINGLE_RUN

    @cached_property
    def has_identical_seeds(self) -> bool:
        """Whether its seeds trained nothing and score alike, and so are one result."""
        if len(self.runs) < 2 or any(result.get("steps") != 0 for result in self.results):
            return False
        first, *others = (
            {key: value for key, value in result.items() if key.startswith((*_SCORES, "scan"))}
            for result in self.results
        )
        return all(scores == first for scores in others)

    def stat(self, key: str) -> Stat | None:
        """Summarise a number of the entries, such as `test_accuracy`, over the seeds with it."""
        values = list(self.by_seed(key).values())
        if self.has_identical_seeds and key.startswith(_SCORES):
            values = values[:1]
        return Stat.of(values) if values else None

    def by_seed(self, key: str) -> dict[int, float]:
        """The number under `key` for each seed that has it."""
        pairs = zip(self.runs, self.results, strict=True)
        return {run.seed: result[key] for run, result in pairs if has_number(result, key)}

    def gaps(self, key: str) -> dict[int, str]:
        """Say why each seed that should have the measure under `key` does not.

        Returns:
            By seed: `diverged`, `failed`, `unfinished` or `not finite`. Where a selection found
            no candidate that could win, a seed that has a score is `barred`.
        """
        gaps = {run.seed: _why_absent(run, self.stage) for run in self.absent}
        # A score that is not finite is left out of an entry, which still shows that it was taken.
        name = key.removeprefix(EARLY_STOP).partition("_")[2]
        witness = "early_stop_step" if key.startswith(EARLY_STOP) else f"{split_of(key)}_examples"
        scored = self.by_seed(key)
        for run, result in zip(self.runs, self.results, strict=True):
            was_taken = scored or witness in result
            if run.seed not in scored and was_taken and name in result["measures"]:
                gaps[run.seed] = "not finite"
        return dict(sorted(gaps.items()))

    def why_unranked(self, key: str) -> str:
        """What keeps the mean of a measure from being ranked, or nothing.

        An unfinished seed counts too, since it may have been stopped for going badly.
        """
        return "; ".join(filter(None, [describe_gaps(self.gaps(key)), "leak" * bool(self.leaks)]))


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
    return [group for group in all_groups(runs) if group.runs]


def all_groups(runs: Iterable[Run]) -> list[Group]:
    """As `group_runs`, and with a group of no runs for a stage that no seed has finished."""
    versions = lineage.versions_of(runs)
    changed = lineage.version_settings(versions)
    lineage.warn_of_versions(changed.values())
    settings, members = dict[str, Settings](), dict[str, dict[int, Run]]()
    # Of two copies of a run, one may have got further, or have been scored on more benchmarks.
    for run in sorted(versions, key=lambda run: (-len(run.stages), -len(run.measures))):
        own = lineage.settings_of(run.config) | changed[run]
        settings[as_key(own)] = own
        if (first := members.setdefault(as_key(own), {}).setdefault(run.seed, run)) is not run:
            warn(f"{run.path} is left out: it repeats {first.path}, seed included.")
    repeats = [[by_seed[seed] for seed in sorted(by_seed)] for by_seed in members.values()]
    labels = lineage.labels_of(list(settings.values()), [seeds[0].config for seeds in repeats])
    groups, leaks = [], leaks_of(versions)
    reached = {name for run in versions for name in run.stages}
    experiments = zip(labels, settings.values(), repeats, strict=True)
    for label, whole, seeds in sorted(experiments, key=lambda experiment: sort_key(experiment[0])):
        missing = {run: run.missing(run.config["stages"]) for run in seeds}
        stages = {name for run in seeds for name in run.stages}
        for names in missing.values():  # Where a run stopped, and what its rivals have beyond that.
            stages |= {*names[:1], *reached.intersection(names)}
        made_from = {thing: digest for run in seeds for thing, digest in versions[run].items()}
        own_groups = [
            Group(
                label,
                name,
                [run for run in seeds if name in run.stages],
                all_settings=whole,
                absent=[run for run in seeds if name in missing[run]],
                versions=made_from,
                leaks=[leak for run in seeds if name in run.stages for leak in leaks[run]],
                full_width_flops=_full_width_flops(seeds[0], versions),
            )
            for name in stages
        ]
        groups += sorted(own_groups, key=lambda g: (g.round, not g.is_preliminary, g.stage))
    return groups


def has_number(result: Result, key: str) -> bool:
    """A total that leaves out the run which this one started from counts as unknown."""
    if key in _TOTALS and result[INHERITED_FLOPS] is None:
        return False
    return isinstance(result.get(key), int | float)


def differences(group: Group, other: Group, varied: Collection[str] = ()) -> list[Aspect]:
    """The aspects in which two groups differ, other than by the keys that a user has `varied`."""
    # Only a thing that both have can be in two versions. A built-in method has no file of a user's.
    keys = {t[0] for t, digest in group.versions.items() if other.versions.get(t, digest) != digest}
    versioned = {key for key, _ in (*group.versions, *other.versions)}
    for ours, theirs in zip(group.aspects.values(), other.aspects.values(), strict=True):
        keys |= {k for k in (ours | theirs).keys() - versioned if ours.get(k) != theirs.get(k)}
    unmeant = [key for key in keys if not lineage.follows_from(key, varied)]
    return [aspect for aspect in lineage.ASPECTS if any(map(aspect.has, unmeant))]


def seeds_made_from(group: Group, source: Group) -> set[int]:
    """The seeds whose run in `source` is the starting point or the teacher of that in `group`."""
    seeds: set[int] = set()
    for role in ("start", "teacher"):
        if group.all_settings.get(f"inputs.{role}.stage") != source.stage:
            continue
        origin = group.config["inputs"][role]
        is_its_code = all(
            digest in group.versions.get((f"start_{key}", scope), digest)
            for (key, scope), digest in source.versions.items()
        )
        if is_its_code and origin["experiment"] == source.experiment:
            seeds |= {run.seed for run in group.runs if origin["seed"] in (None, run.seed)}
    return seeds


def sparsity_of(group: Group) -> float:
    """The sparsity that tables, figures and filters go by: that of all weight matrices.

    It is the target itself if only rounding parts the two, so that methods share a column. A
    narrowed dense network has the sparsity that it stands for.
    """
    if (sparsity := narrowed_sparsity(group.config)) is not None:
        return sparsity
    target = group.config["method"].get("sparsity")
    if not group.runs:
        return float(target or 0)
    reached = statistics.fmean(result["sparsity"] for result in group.results)
    if target is None or not reached:
        return reached
    sizes = [layer["total"] for layer in group.results[0]["layers"].values()]
    tolerance = max(_TARGET_TOLERANCE * (1 - target), len(sizes) / max(sum(sizes), 1))
    return float(target) if abs(reached - target) <= tolerance else reached


def masked_share(group: Group) -> float:
    """The share of the weight matrices' entries that lie in masked tensors, or 1 with no masks."""
    shares = [r["sparsity"] / r["masked_sparsity"] for r in group.results if r["masked_sparsity"]]
    return round(statistics.fmean(shares), 4) if shares else 1


def level_of(group: Group) -> float:
    """The sparsity that two methods must share to be selected from or paired.

    It is what the target comes to over all weights, if the method got near that. SRigL, which
    rounds its fan-in, thus meets its rivals, and a method that masks fewer tensors does not.
    """
    target, sparsity = group.config["method"].get("sparsity"), sparsity_of(group)
    if sparsity == target:
        return sparsity
    share = masked_share(group)
    if target is not None and abs(sparsity / share - target) <= _RIVAL_TOLERANCE * (1 - target):
        if share == 1:
            return float(target)
        sparsity = target * share
    return round(sparsity, max(3, 1 - math.floor(math.log10(1 - sparsity or 1))))


def describe_gaps(gaps: dict[int, str]) -> str:
    """Write `Group.gaps` as, for example, `seeds 0, 2 diverged; seed 1 unfinished`."""
    phrases = []
    for reason in dict.fromkeys(gaps.values()):
        seeds = [str(seed) for seed in gaps if gaps[seed] == reason]
        phrases.append(f"seed{'s' * (len(seeds) > 1)} {', '.join(seeds)} {reason}")
    return "; ".join(phrases)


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
    for group in groups:
        if group.is_preliminary:
            continue
        shown = [key for key in group.settings if key not in (TARGET, "experiment")]
        if is_one_experiment and kind_of(group.config).has_rounds:
            shown = [key for key in shown if key == PATTERN]
        own = [describe({key: group.settings[key]}) for key in shown]
        if (role := experiment_of(group.config).line_name(group.control)) is not None:
            own.append(role)
        parts[group] = own or [UNNAMED]
    return parts


def stage_facts(group: Group) -> Settings:
    """What a filter can ask about a stage, beside the settings of its run."""
    where = {"stage": group.stage, "round": group.round, "control": group.control}
    return where | {"sparsity": round(sparsity_of(group), 4)}


def _why_absent(run: Run, stage: str) -> str:
    if stage in run.stages:
        return "barred"
    return "diverged" if run.diverged else "failed" if run.failure else "unfinished"


def _full_width_flops(run: Run, others: Iterable[Run]) -> float | None:
    """For a narrowed network, the dense FLOPs of any other run of its model on its inputs."""
    if narrowed_sparsity(run.config) is None:
        return None

    def network_of(config: Config) -> list[Settings]:
        settings = lineage.settings_of(config)
        aspects = (lineage.MODEL, lineage.DATA, lineage.TASK, lineage.PREPROCESSING)
        return [aspect.of(settings) for aspect in aspects]

    network = network_of(run.config)
    counts = {
        other.main_line[0]["dense_inference_flops"]
        for other in others
        if other.main_line
        and narrowed_sparsity(other.config) is None
        and network_of(other.config) == network
    }
    return counts.pop() if len(counts) == 1 else None


def _place_by_name(stage: str) -> tuple[int, str | None]:
    """The round and the control of a stage that has no entry to give them."""
    found = re.fullmatch(r"round_(\d+)(?:_(.+))?", stage)
    return (int(found[1]), found[2]) if found else (0, None)
