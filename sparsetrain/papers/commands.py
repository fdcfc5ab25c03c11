"""What the `reproduce` command does and prints."""

import argparse
from pathlib import Path

from rich.console import Console

from sparsetrain.cli.messages import is_first_process
from sparsetrain.cli.table_formats import Column, Table, print_table
from sparsetrain.config.composing import Composer
from sparsetrain.errors import UsageError
from sparsetrain.papers import outcomes, record_files
from sparsetrain.papers.claims import Paper, load_paper, paper_names


def list_papers(results: Path, configs: Composer, console: Console) -> int:
    rows = []
    for name in paper_names(configs):
        paper, record = load_paper(name, configs), record_files.read_record(name, results)
        state = "not run in full" if record is None else record.outcome(paper)
        rows.append({"name": name, "paper": paper.title, "cost": paper.cost, "state": state})
    print_table(Table("Papers", [Column(key, key) for key in rows[0]], rows), console)
    console.print(
        f"The states are those of your records in {results}, or else of sparsetrain's own."
    )
    return 0


def reproduce(arguments: argparse.Namespace, configs: Composer, console: Console) -> int:
    name, *overrides = arguments.overrides
    paper, folder = load_paper(name, configs), arguments.results / name
    if arguments.recorded:
        if overrides or arguments.dry_run:
            raise UsageError("--recorded runs nothing, so it takes no overrides or --dry-run.")
        if (record := record_files.read_record(name, arguments.results)) is None:
            raise UsageError(f"{name} has no record. Leave out --recorded to make one.")
        _print_claims(record, paper, console)
        return 0
    if not arguments.dry_run and not outcomes.changes_in(overrides):
        record_files.check_is_free(folder)
    if paper.untrained is not None:
        outcome = outcomes.from_counting(name, paper, overrides, configs)
    else:
        sweep = outcomes.plan_sweep(name, paper, overrides, configs)
        if arguments.dry_run:
            sweep.show(console)
            return 0
        if status := sweep.run(console, paper.measure):
            return status
        outcome = outcomes.from_runs(name, paper, overrides, sweep)
    _print_claims(outcome.record, paper, console)
    if not arguments.dry_run and is_first_process():
        folder = outcome.home / "shortened" if outcome.record.changes else folder
        record_files.write_record(folder, outcome.record, paper, outcome.table, outcome.plot)
        console.print(f"The record is in {folder}")
    return 0


def _print_claims(record: record_files.Record, paper: Paper, console: Console) -> None:
    console.print(paper.title)
    if (table := record_files.claims_table(record, paper)).rows:
        print_table(table, console)
    for text in filter(None, (table.caption, paper.notes, *record_files.findings(record, paper))):
        console.print(text)
    console.print(f"{record.outcome(paper)}.")
