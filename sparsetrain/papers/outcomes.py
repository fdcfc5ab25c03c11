"""Running or counting a paper's sweep, and gathering its record."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from sparsetrain.analysis import drawing
from sparsetrain.analysis.drawing import Plot
from sparsetrain.analysis.groups import has_number
from sparsetrain.analysis.runs_report import RunsReport
from sparsetrain.base.measures import CLASSIFICATION_MEASURES
from sparsetrain.base.secrets import scrubbed
from sparsetrain.cli.table_formats import Column, Table
from sparsetrain.config.composing import PATH_KEYS, Composer
from sparsetrain.config.group_files import key_of
from sparsetrain.errors import UsageError, suggest
from sparsetrain.experiments.kinds import KINDS
from sparsetrain.papers.claims import FOLDER, LAYER_MEASURES, Paper, check_selectors, describe_stage
from sparsetrain.papers.flop_counts import count_flops
from sparsetrain.papers.record_files import Record
from sparsetrain.records import provenance
from sparsetrain.records.identity import CIRCUMSTANCES
from sparsetrain.records.run_folder import DEFAULT_PARENT
from sparsetrain.records.saved_run import load_run
from sparsetrain.sweeps.grid import make_grid
from sparsetrain.sweeps.planning import distinct_jobs
from sparsetrain.sweeps.whole_sweep import Sweep

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: Keys under these, such as lottery.rounds, change what is run even if its identity stays.
_OF_THE_EXPERIMENT = (
    *("start.", "model.", "distill.", "preprocessing"),
    *(f"{kind.name}." for kind in KINDS if kind.has_section),
)
#: Keys that say where and how fast a paper runs, and not what is run.
_HARMLESS = (
    *(key for key in CIRCUMSTANCES if not key.startswith(_OF_THE_EXPERIMENT)),
    *("data.train", "data.test", "launcher", "hydra/launcher", "hydra.launcher"),
)
_COSTS = ("inference_flops", "total_training_flops")
#: These may be several in one sweep, so the command line does not take them as paths outright.
_OTHER_PATH_KEYS = ("distill.teacher", "data.train", "data.test")
_NAMING = ("method", "method.budget", "method.sparsity")
_SHARES = {"inference_flops_share": "inference", "training_flops_share": "training"}


@dataclass(frozen=True)
class Outcome:
    record: Record
    table: Table
    plot: Plot
    home: Path
    """Where the record goes if it is no reproduction."""


def plan_sweep(name: str, paper: Paper, overrides: Sequence[str], composer: Composer) -> Sweep:
    sweep = Sweep([f"+sweep={FOLDER}{name}", *overrides], composer)
    paper.for_task(sweep.jobs[0].reservation.measures)
    if not changes_in(overrides):  # A shortened sweep may well lack a claim's stage.
        stages = [(j.overrides, s, j.config["seed"]) for j in sweep.jobs for s in j.stages]
        check_selectors(paper, [_described(*stage) for stage in stages])
    return sweep


def from_runs(name: str, paper: Paper, overrides: Sequence[str], sweep: Sweep) -> Outcome:
    of_task = tuple(sweep.jobs[0].reservation.measures)
    paper = paper.for_task(of_task)
    whole = [claim for claim in paper.claims if not claim.layer]
    claimed = [str(paper.measure), *(c.key for c in whole), *(c.best for c in whole if c.best)]
    measures = dict.fromkeys(("sparsity", of_task[0].on("test").key, *_COSTS, *claimed))
    values, changes = [], changes_in(overrides)
    for job in sweep.jobs:
        run = load_run(job.folder)
        for stage in filter(run.stages.__contains__, job.stages):  # A lottery may end early.
            result = run.stages[stage]
            numbers = {key: result[key] for key in measures if has_number(result, key)}
            numbers |= _layer_numbers(paper, result["layers"])
            values.append(_described(job.overrides, stage, run.seed) | numbers)
            if paper.test_examples not in (None, tested := result["test_examples"]):
                changes.append(f"{tested:,} of {paper.test_examples:,} test examples")
    runs = sweep.runs()
    environments = {repr(run.config["environment"]): run.config["environment"] for run in runs}
    changes = list(dict.fromkeys(changes))
    declared = [asdict(measure) for measure in of_task]
    record = Record(
        _command(name, overrides), changes, list(environments.values()), values, declared
    )
    report = RunsReport(runs, name, paper.measure)
    return Outcome(record, report.results, report.main_plot, sweep.home)


def from_counting(name: str, paper: Paper, overrides: Sequence[str], composer: Composer) -> Outcome:
    assert paper.untrained is not None
    jobs = distinct_jobs(make_grid([f"+sweep={FOLDER}{name}", *overrides], composer), composer)
    values, rows = [], []
    for own, job in jobs:
        flops = count_flops(job, paper.untrained.input_shape, paper.untrained.classes)
        values.append(_described(own, "train", job.config["seed"]) | flops)
        label = ", ".join(o.partition("=")[2] for o in own if key_of(o) in _NAMING)
        rows.append({"job": label, **flops})
    if not changes_in(overrides):
        check_selectors(paper, values)
    columns = [
        Column("job", "job"),
        *(Column(key, f"{kind} FLOPs (× dense)", ".3f") for key, kind in _SHARES.items()),
        *(Column(f"{kind}_flops", f"{kind} FLOPs", ".2e") for kind in _SHARES.values()),
    ]
    environment = provenance.environment(torch.device("cpu"), jobs[0][1].recipe.settings)
    measures = [asdict(measure) for measure in CLASSIFICATION_MEASURES]
    record = Record(
        _command(name, overrides), changes_in(overrides), [environment], values, measures
    )
    table = Table("FLOPs", columns, rows, "Counted from the masks and schedules, with no training.")
    plot = Plot("flops", "FLOPs relative to dense", "", partial(_draw_shares, rows))
    return Outcome(record, table, plot, DEFAULT_PARENT / name)


def _layer_numbers(paper: Paper, layers: dict[str, Any]) -> dict[str, float]:
    numbers = {}
    for claim in paper.claims:
        if claim.layer is None:
            continue
        if claim.layer not in layers:
            raise UsageError(f"There is no layer {claim.layer!r}. {suggest(claim.layer, layers)}")
        with suppress(KeyError):  # Paths are not traced through attention or recurrence.
            numbers[claim.key] = LAYER_MEASURES[str(claim.measure)](layers[claim.layer])
    return numbers


def _is_harmless(override: str) -> bool:
    key = key_of(override)
    return any(key == free or key.startswith(f"{free}.") for free in _HARMLESS)


def changes_in(overrides: Sequence[str]) -> list[str]:
    """The overrides that change what is run, and so make it no reproduction."""
    return [_without_path(word) for word in overrides if not _is_harmless(word)]


def _described(overrides: Sequence[str], stage: str, seed: int) -> dict[str, Any]:
    return describe_stage(changes_in(overrides), stage, seed)


def _command(name: str, overrides: Sequence[str]) -> str:
    words = [_without_path(word) for word in overrides if key_of(word) != "out"]
    return shlex.join(["python", "-m", "sparsetrain.reproduce", name, *words])


def _without_path(override: str) -> str:
    """A record is for publishing, and one machine's paths mean nothing on another."""
    key, _, value = override.partition("=")
    is_path = key_of(key) in PATH_KEYS or (key_of(key) in _OTHER_PATH_KEYS and "/" in value)
    return f"{key}=PATH" if is_path else scrubbed(override)


def _draw_shares(rows: list[dict[str, Any]], figure: "Figure") -> None:
    figure.set_figheight(0.36 * len(rows) + 1)
    axes, handles = figure.subplots(), {}
    for index, (key, kind) in enumerate(_SHARES.items()):
        places = [place + 0.4 * index - 0.2 for place in range(len(rows))]
        style = {"color": drawing.line_style(index)["color"], "hatch": "///" if index else ""}
        handles[kind] = axes.barh(places, [row[key] for row in rows], 0.4, edgecolor="w", **style)
    axes.set_yticks(range(len(rows)), [row["job"] for row in rows])
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    axes.set_xlabel("FLOPs relative to dense")
    drawing.add_legend(figure, handles)
