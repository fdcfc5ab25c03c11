"""`python -m sparsetrain.runs [DIR ...]`"""

import argparse
import os
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from sparsetrain.cli.arguments import add_filters, command_parser
from sparsetrain.cli.messages import make_console
from sparsetrain.cli.statuses import exit_status
from sparsetrain.cli.table_formats import Column, Table, as_text, print_table
from sparsetrain.errors import UsageError, warn
from sparsetrain.records import listing
from sparsetrain.records.listing import Entry
from sparsetrain.records.run_folder import DEFAULT_PARENT, find_runs, run_folders
from sparsetrain.records.tidying import Tidying


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_intermixed_args(argv)
    return exit_status(lambda: _runs(arguments))


def _runs(arguments: argparse.Namespace) -> int:
    if arguments.yes and not (arguments.free or arguments.redo):
        raise UsageError("--yes does nothing without --free or --redo.")
    if arguments.final and not arguments.free:
        raise UsageError("--final does nothing without --free.")
    if arguments.ignore_missing and not (arguments.free or arguments.redo):
        raise UsageError("--ignore-missing does nothing without --free or --redo.")
    if arguments.redo and not (arguments.folders or arguments.where):
        raise UsageError("Say which runs to redo: give their folders, or --where.")
    console = make_console()
    if not (arguments.folders or (DEFAULT_PARENT.is_dir() and run_folders(DEFAULT_PARENT))):
        console.print(
            f"There are no runs in {DEFAULT_PARENT}. For runs elsewhere, give the folder."
        )
        return 0
    given = arguments.folders or [DEFAULT_PARENT]
    found = [listing.read_entry(folder) for folder in find_runs(given)]
    if not (entries := listing.matching(found, arguments.where)):
        print(f"None of the {len(found):,} runs matches.", file=sys.stderr)
    elif arguments.paths:
        console.print("\n".join(str(entry.run.path) for entry in entries))
    elif arguments.free or arguments.redo:
        tidying = Tidying(entries, found, given, arguments.ignore_missing)
        _tidy(tidying, _root_of(entries), arguments, console)
    else:
        _list(entries, console)
    return 0


def _list(entries: Sequence[Entry], console: Console) -> None:
    root = _root_of(entries)
    print_table(listing.entries_table(entries, root), console)
    for entry in entries:
        if entry.fault is not None:
            warn(entry.fault)
        elif entry.state == "failed":
            name = listing.name_below(root, entry.run.path)
            console.print(as_text(f"{name} failed: {entry.run.failure}"))
    counts = Counter(entry.state for entry in entries)
    states = ", ".join(f"{counts[state]:,} {state}" for state in listing.STATES if counts[state])
    size = listing.size_text(sum(entry.size for entry in entries))
    console.print(f"{states}; {size} in {root}")


def _tidy(tidying: Tidying, root: Path, arguments: argparse.Namespace, console: Console) -> None:
    removals = tidying.plan_freeing(arguments.final) if arguments.free else tidying.plan_redoing()
    rows = [
        {
            "run": listing.name_below(root, removal.folder),
            "removes": removal.description or None,
            "size": listing.size_text(removal.size) if removal.files else None,
            "kept, since": " ".join(removal.kept) or None,
        }
        for removal in removals
        if removal.files or removal.kept
    ]
    if rows:
        columns = [Column(key, key, "d" if key == "size" else None) for key in rows[0]]
        print_table(Table("Removals", columns, rows), console)
    if not (removals := [removal for removal in removals if removal.files]):
        hint = " Each run keeps its first and last weights unless you add --final."
        console.print(
            "Nothing to remove." + (hint if arguments.free and not arguments.final else "")
        )
        return
    size = listing.size_text(sum(removal.size for removal in removals))
    if not arguments.yes:
        if unsure := [removal.folder for removal in removals if tidying.may_lack_notes(removal)]:
            names = ", ".join(listing.name_below(root, folder) for folder in unsure)
            console.print(
                as_text(
                    f"Dependents may have left no note in {names}, and were only searched for "
                    "nearby. To protect one that lies elsewhere, give its folder too, and choose "
                    "what to remove with --where."
                )
            )
        console.print(f"This would remove {size}. Nothing was removed. To do it, add --yes.")
        return
    for removal in removals:
        (tidying.free if arguments.free else tidying.redo)(removal)
    console.print(f"Removed {size}.")
    if arguments.redo:
        path = removals[0].folder
        again = shlex.join(["sparsetrain", "run", str(path / "config.yaml"), f"out={path}"])
        console.print(f"To train, run the same command or sweep again. One run also takes: {again}")


def _root_of(entries: Sequence[Entry]) -> Path:
    return Path(os.path.commonpath([entry.run.path.absolute().parent for entry in entries]))


def _folder(text: str) -> Path:
    if not text:  # `Path` would take it for the working directory.
        raise argparse.ArgumentTypeError(
            "the path is empty, as from a variable that is not set. For the working directory, "
            "give a dot."
        )
    return Path(text).expanduser()


def _parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "runs", "List runs with their state, result, size and the settings that tell them apart."
    )
    parser.add_argument(
        "folders",
        nargs="*",
        type=_folder,
        metavar="DIR",
        help=f"a run, or many; by default {DEFAULT_PARENT}",
    )
    add_filters(parser, "such as state=stopped, method=rigl,set or 'test_accuracy<0.8'")
    actions = parser.add_mutually_exclusive_group()
    actions.add_argument("--paths", action="store_true", help="print only the runs' folders")
    actions.add_argument(
        "--free", action="store_true", help="show the stages' weights that nothing depends on"
    )
    actions.add_argument(
        "--redo", action="store_true", help="show what must go for these runs to train again"
    )
    parser.add_argument(
        "--final", action="store_true", help="with --free: each run's first and last weights too"
    )
    parser.add_argument(
        "--ignore-missing",
        action="store_true",
        help="keep nothing for dependent runs that cannot be found any more",
    )
    parser.add_argument("--yes", action="store_true", help="remove what --free or --redo shows")
    return parser


if __name__ == "__main__":
    sys.exit(main())
