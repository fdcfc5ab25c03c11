"""A record with the table and the figure of its page, from runs or from counting."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from sparsetrain.analysis import drawing
from sparsetrain.analysis.drawing import Plot
from sparsetrain.analysis.runs_report import RunsReport
from sparsetrain.base.measures import CLASSIFICATION_MEASURES, Measure, by_recorded_key
from sparsetrain.base.stats import Stat
from sparsetrain.cli.table_formats import Column, Table
from sparsetrain.config.group_files import key_of
from sparsetrain.job.job import Job
from sparsetrain.papers.claims import Paper, check_selectors, describe_stage
from sparsetrain.papers.flop_counts import count_flops
from sparsetrain.papers.latencies import with_latencies
from sparsetrain.papers.overrides import Command, describe_job
from sparsetrain.papers.progress import JobProgress, gather_record
from sparsetrain.papers.record import Record
from sparsetrain.records import provenance

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NAMING = ("method", "method.budget", "method.sparsity")
_SHARES = {"inference_flops_share": "inference", "training_flops_share": "training"}


@dataclass(frozen=True)
class Outcome:
    record: Record
    table: Table
    plot: Plot


def from_runs(
    command: Command, paper: Paper, jobs: Sequence[JobProgress], recipe: str | None
) -> Outcome:
    record = gather_record(command, paper, jobs, recipe)
    if paper.latency_batch_size is not None:
        record = with_latencies(record, [job.run for job in jobs], paper.latency_batch_size)
    if not record.values or any(job.is_from_record for job in jobs):
        return _from_values(record, by_recorded_key(record.task_measures)[str(paper.measure)])
    report = RunsReport([job.run for job in jobs if job.run], command.name, paper.measure)
    return Outcome(record, report.results, report.main_plot)


def from_counting(
    command: Command, paper: Paper, jobs: Sequence[tuple[list[str], Job]], recipe: str | None
) -> Outcome:
    assert paper.untrained is not None
    values, rows = [], []
    for own, job in jobs:
        flops = count_flops(job, paper.untrained.input_shape, paper.untrained.classes)
        values.append(describe_stage(describe_job(own, job.config["seed"]), "train") | flops)
        label = ", ".join(o.partition("=")[2] for o in own if key_of(o) in _NAMING)
        rows.append({"job": label, **flops})
    if not command.changes:
        check_selectors(paper, values)
    columns = [
        Column("job", "job"),
        *(Column(key, f"{kind} FLOPs (× dense)", ".3f") for key, kind in _SHARES.items()),
        *(Column(f"{kind}_flops", f"{kind} FLOPs", ".2e") for kind in _SHARES.values()),
    ]
    environment = provenance.environment(torch.device("cpu"), jobs[0][1].recipe.settings)
    measures = [asdict(measure) for measure in CLASSIFICATION_MEASURES]
    record = Record(command.line, command.changes, [environment], measures, values, [], recipe)
    table = Table("FLOPs", columns, rows, "Counted from the masks and schedules, with no training.")
    plot = Plot("flops", "FLOPs relative to dense", "", partial(_draw_shares, rows))
    return Outcome(record, table, plot)


def _from_values(record: Record, measure: Measure) -> Outcome:
    """A plainer table and figure, for a record of which some runs' folders are not here."""
    stages: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in record.values:
        job = record.label(record.runs[row["run"]], with_seed=False)
        stages.setdefault((job, row["stage"]), []).append(row)

    def stat(rows: Sequence[dict[str, Any]], key: str) -> Stat | None:
        return Stat.of([row[key] for row in rows]) if all(key in row for row in rows) else None

    rows = [
        {"job": job or None, "stage": stage, "seeds": len(own)}
        | {key: stat(own, key) for key in ("sparsity", measure.key)}
        for (job, stage), own in stages.items()
    ]
    label = f"{measure.label} (%)" if measure.is_percent else measure.label
    columns = [
        *(Column("job", "job"), Column("stage", "stage")),
        *(Column("sparsity", "sparsity (%)", ".2%"), Column(measure.key, label, measure.format)),
        Column("seeds", "seeds", "d"),
    ]
    table = Table("Results", columns, rows, "Mean ± standard deviation over seeds.")
    scale = 100 if measure.is_percent else 1
    points = {
        " ".join(names).strip(): [scale * row[measure.key] for row in own if measure.key in row]
        for names, own in stages.items()
    }
    plot = Plot("seeds", "Each seed's result", "", partial(_draw_seeds, points, label))
    return Outcome(record, table, plot)


def _draw_seeds(points: dict[str, list[float]], label: str, figure: "Figure") -> None:
    figure.set_figheight(0.28 * len(points) + 1.2)
    axes = figure.subplots()
    for place, values in enumerate(points.values()):
        axes.plot(values, [place] * len(values), "o", color=drawing.line_style(0)["color"])
    axes.set_yticks(range(len(points)), list(points), parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel(f"{label}, for each seed", parse_math=False)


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
