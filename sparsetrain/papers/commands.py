"""What the `reproduce` command does and prints."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from sparsetrain.cli.messages import is_first_process
from sparsetrain.cli.table_formats import Column, Table, print_table
from sparsetrain.config.composing import Composer
from sparsetrain.errors import Interrupted, UsageError
from sparsetrain.job.job import Job
from sparsetrain.papers import costs, outcomes, record_files
from sparsetrain.papers.claims import Paper, load_paper, paper_names
from sparsetrain.papers.overrides import Command
from sparsetrain.papers.parts import Part, choose_part
from sparsetrain.papers.recipes import recipe_digest, record_to_judge
from sparsetrain.papers.record import Record
from sparsetrain.papers.reproduction import Reproduction
from sparsetrain.records.run_folder import DEFAULT_PARENT
from sparsetrain.sweeps.grid import make_grid
from sparsetrain.sweeps.planning import distinct_jobs


def list_papers(results: Path, configs: Composer, console: Console) -> int:
    rows = []
    for name in paper_names(configs):
        paper, record = load_paper(name, configs), record_to_judge(name, results, configs)
        state = "not run in full" if record is None else record.outcome(paper)
        rows.append({"name": name, "paper": paper.title, "cost": paper.cost, "state": state})
    print_table(Table("Papers", [Column(key, key) for key in rows[0]], rows), console)
    console.print(
        f"The states are those of your records in {results}, or else of sparsetrain's own."
    )
    return 0


def reproduce(arguments: argparse.Namespace, configs: Composer, console: Console) -> int:
    name, *typed = arguments.overrides
    paper, folder = load_paper(name, configs), arguments.results / name
    if arguments.recorded:
        if typed or arguments.claims or arguments.seeds:
            raise UsageError(
                "--recorded judges the whole record, so it takes no overrides, --claims or --seeds."
            )
        if (record := record_to_judge(name, arguments.results, configs)) is None:
            raise UsageError(f"{name} has no record. Leave out --recorded to make one.")
        _print_record(record, paper, console)
        return 0
    part, overrides = choose_part(name, paper, typed, arguments.claims, arguments.seeds, configs)
    command = Command.of(name, overrides, configs, arguments.config_dir)
    if arguments.list or paper.untrained is not None:
        jobs = distinct_jobs(make_grid(command.of_sweep, configs), configs)
        part.check_seeds({job.config["seed"] for _, job in jobs})
        if arguments.list:
            record = None if command.changes else record_to_judge(name, folder.parent, configs)
            console.print(paper.title)
            print_table(costs.sizes_table(paper, part, jobs, record), console)
            if record is not None and record.changes:
                console.print(f"{record.outcome(paper)}.")
            return 0
        if arguments.estimate or part.claims or part.seeds:
            console.print(f"Nothing trains, and all claims are counted together: {paper.cost}.")
        if not arguments.estimate:
            recipe = recipe_digest(name, configs)
            _count(command, paper, jobs, recipe, None if arguments.dry_run else folder, console)
        return 0
    reproduction = Reproduction(command, paper, folder, configs)
    part.check_is_in(reproduction.sweep.jobs)
    if arguments.estimate:
        _print_all(reproduction.notes(part), console)
        print_table(costs.times_table(reproduction, part), console)
    elif arguments.dry_run:
        _print_all(reproduction.notes(part), console)
        if jobs_of_part := reproduction.jobs_for(part):
            reproduction.sweep.show(console, jobs_of_part)
    else:
        return _run(reproduction, part, console)
    return 0


def _run(reproduction: Reproduction, part: Part, console: Console) -> int:
    reproduction.check_can_record(part)
    _print_all(reproduction.notes(part), console)
    sweep, jobs = reproduction.sweep, reproduction.jobs_for(part)
    if left := [job for job in jobs if not job.is_done()]:
        with reproduction.estimator() as estimator:
            console.print(estimator.summary(left))
    try:
        status = sweep.run(console, reproduction.paper.measure, jobs) if jobs else 0
    except (Interrupted, KeyboardInterrupt):  # The stages that have finished count.
        _record(reproduction, console)
        raise
    _record(reproduction, console)
    return status


def _record(reproduction: Reproduction, console: Console) -> None:
    if is_first_process() and (written := reproduction.write_record()) is not None:
        record, notes = written
        _print_record(record, reproduction.paper, console)
        _print_all(notes, console)


def _count(
    command: Command,
    paper: Paper,
    jobs: Sequence[tuple[list[str], Job]],
    recipe: str | None,
    folder: Path | None,
    console: Console,
) -> None:
    if folder is not None and command.changes:
        folder = DEFAULT_PARENT / command.name / "shortened"
    if folder is not None:
        record_files.check_is_free(folder)
    outcome = outcomes.from_counting(command, paper, jobs, recipe)
    _print_record(outcome.record, paper, console)
    if folder is not None and is_first_process():
        record_files.write_record(folder, outcome.record, paper, outcome.table, outcome.plot)
        console.print(f"The record is in {folder}")


def _print_record(record: Record, paper: Paper, console: Console) -> None:
    console.print(paper.title)
    if (table := record_files.claims_table(record, paper)).rows:
        print_table(table, console)
    found = record_files.findings(record, paper)
    _print_all([table.caption, paper.notes, *found, *record.caveats()], console)
    if (remaining := record_files.remaining_table(record)).rows:
        console.print(f"{remaining.title}:")
        print_table(remaining, console)
    console.print(f"{record.outcome(paper)}.")


def _print_all(texts: Sequence[str | None], console: Console) -> None:
    for text in filter(None, texts):
        console.print(text)
