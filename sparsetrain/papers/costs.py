"""Tables of what each claim costs: in stages and epochs, and in time on this device."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sparsetrain.cli.table_formats import Column, Table
from sparsetrain.job.job import Job
from sparsetrain.papers.claims import Paper
from sparsetrain.papers.estimates import NoEstimateError, as_duration
from sparsetrain.papers.overrides import describe_job
from sparsetrain.papers.parts import Part, smallest_lottery
from sparsetrain.papers.record import Record, counted
from sparsetrain.papers.record_files import verdict_text
from sparsetrain.papers.reproduction import Reproduction

_CLAIM = (Column("number", "", "d"), Column("claim", "claim"))


def sizes_table(
    paper: Paper, part: Part, jobs: Sequence[tuple[list[str], Job]], record: Record | None
) -> Table:
    """It needs no data and no device."""
    described = [(describe_job(own, job.config["seed"]), job) for own, job in jobs]
    verdicts = [] if record is None else record.verdicts(paper)
    rows = []
    for row, own in _claims_in(paper, part):
        needed = [
            (job, stages)
            for description, job in described
            if (stages := own.stages_of(description, job.settings.stage_names()))
        ]
        row["seeds"] = ", ".join(map(str, sorted({job.config["seed"] for job, _ in needed})))
        if paper.untrained is None:
            row |= _size(needed)
        if "number" in row:
            row["state"] = (
                verdict_text(verdicts[row["number"] - 1], record) if record else "not run"
            )
        rows.append(row)
    columns = [
        *(*_CLAIM, Column("seeds", "seeds")),
        *(Column(key, key, ",d") for key in ("runs", "stages", "training, at most")),
        Column("state", "state"),
    ]
    notes = [
        f"The whole paper: {paper.cost}. A stage that several claims need runs only once.",
        "Choose with --claims and --seeds. --estimate gives the times on this device.",
    ]
    return Table("Claims", columns, rows, notes=notes)


def times_table(reproduction: Reproduction, part: Part) -> Table:
    """What is left of each claim. Its note is the estimate for the part as a whole."""
    rows = []
    with reproduction.estimator() as estimator:
        left = [job for job in reproduction.jobs_for(part) if not job.is_done()]
        summary = estimator.summary(left) if left else "Nothing of this is left to run."
        for row, own in _claims_in(reproduction.paper, part):
            jobs = [job for job in reproduction.jobs_for(own) if estimator.left(job)]
            steps = sum(sum(estimator.left(job).values()) for job in jobs)
            row |= {"runs left": len(jobs), "steps left": steps}
            if jobs:
                first = [job for job in jobs if job.config["seed"] == jobs[0].config["seed"]]
                with suppress(NoEstimateError):  # The summary says why.
                    row["time"] = as_duration(estimator.seconds(jobs))
                    row["one seed"] = as_duration(estimator.seconds(first))
            rows.append(row)
    numbers = [Column(key, key, ",d") for key in ("runs left", "steps left", "time", "one seed")]
    return Table("Estimates", [*_CLAIM, *numbers], rows, notes=[summary])


def _claims_in(paper: Paper, part: Part) -> list[tuple[dict[str, Any], Part]]:
    """The start of a row, and its part: for each chosen claim, and then for them together."""
    chosen = [claim.text for claim in part.claims]
    rows: list[tuple[dict[str, Any], Part]] = [
        ({"number": number, "claim": claim.text}, replace(part, claims=[claim]))
        for number, claim in enumerate(paper.claims, 1)
        if not chosen or claim.text in chosen
    ]
    if len(chosen) != 1:
        rows.append(({"claim": "These together" if chosen else "The whole sweep"}, part))
    return rows


def _size(needed: Sequence[tuple[Job, list[str]]]) -> dict[str, Any]:
    """What it takes to get these stages, with each that trains at its recipe's full length."""
    stages, lengths = 0, {"epoch": 0.0, "step": 0.0}
    for job, wanted in needed:
        lottery, settings = smallest_lottery(job.config, wanted), job.recipe.settings
        count = len(list((lottery or job.settings).stage_names()))
        stages += count
        if lottery is not None and lottery.retrain == "never":
            count = 1
        if settings.steps is not None:
            lengths["step"] += count * settings.steps
        elif settings.flops is None:
            lengths["epoch"] += count * settings.epochs
    training = " and ".join(counted(math.ceil(n), unit) for unit, n in lengths.items() if n)
    return {"runs": len(needed), "stages": stages, "training, at most": training or None}
