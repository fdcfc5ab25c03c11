"""`python -m sparsetrain.runs [DIR ...]`"""

import argparse
import os
import shlex
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from sparsetrain.cli.arguments import add_filters, command_parser
from sparsetrain.cli.messages import make_console
from sparsetrain.cli.statuses import exit_status
from sparsetrain.cli.table_formats import Column, Table, print_table
from sparsetrain.errors import UsageError
from sparsetrain.records import listing
from sparsetrain.records.listing import Entry
from sparsetrain.records.run_folder import DEFAULT_PARENT, RunFolder, find_runs, run_folders


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_intermixed_args(argv)
    return exit_status(lambda: _runs(arguments))


def _runs(arguments: argparse.Namespace) -> int:
    if arguments.yes and not (arguments.free or arguments.redo):
        raise UsageError("--yes does nothing without --free or --redo.")
    if arguments.final and not arguments.free:
        raise UsageError("--final does nothing without --free.")
    if arguments.redo and not (arguments.folders or arguments.where):
        raise UsageError("Say which runs to redo: give their folders, or --where.")
    console = make_console()
    if not (arguments.folders or (DEFAULT_PARENT.is_dir() and run_folders(DEFAULT_PARENT))):
        console.print(
            f"There are no runs in {DEFAULT_PARENT}. For runs elsewhere, give the folder."
        )
        return 0
    found = [listing.read_entry(each) for each in find_runs(arguments.folders or [DEFAULT_PARENT])]
    if not (entries := listing.matching(found, arguments.where)):
        print(f"None of the {len(found):,} runs matches.", file=sys.stderr)
    elif arguments.paths:
        console.print("\n".join(str(entry.run.path) for entry in entries))
    elif arguments.free or arguments.redo:
        _tidy(entries, found, arguments, console)
    else:
        _list(entries, console)
    return 0


def _list(entries: Sequence[Entry], console: Console) -> None:
    root = _root_of(entries)
    print_table(listing.entries_table(entries, root), console)
    for entry in entries:
        if entry.fault is not None:
            warnings.warn(entry.fault, stacklevel=1)
    counts = Counter(entry.state for entry in entries)
    states = ", ".join(f"{counts[state]:,} {state}" for state in listing.STATES if counts[state])
    size = listing.size_text(sum(entry.size for entry in entries))
    console.print(f"{states}; {size} in {root}")


def _tidy(
    entries: Sequence[Entry],
    found: Sequence[Entry],
    arguments: argparse.Namespace,
    console: Console,
) -> None:
    from sparsetrain.records import tidying  # It loads PyTorch, which a listing does not need.
    from sparsetrain.records.dependents import Dependents

    searched, others = _neighbours(found, arguments.folders)
    dependents, root = Dependents([*found, *others]), _root_of(entries)
    if arguments.free:
        removals = [tidying.plan_freeing(each, dependents, arguments.final) for each in entries]
    else:
        together = {each for each in entries if each.state != "running"}
        removals = [tidying.plan_redoing(each, dependents, together) for each in entries]
    rows = [
        {
            "run": listing.name_below(root, each.entry.run.folder),
            "removes": _contents(each.files, each.entry.run.path) or None,
            "size": listing.size_text(each.size) if each.files else None,
            "kept, since": " ".join(each.kept) or None,
        }
        for each in removals
        if each.files or each.kept
    ]
    if rows:
        columns = [Column(key, key, "d" if key == "size" else None) for key in rows[0]]
        print_table(Table("Removals", columns, rows), console)
    console.print(f"Runs that need these were looked for there and in {', '.join(searched)}")
    if not (removals := [each for each in removals if each.files]):
        hint = " Each run keeps its first and last weights unless you add --final."
        console.print(
            "Nothing to remove." + (hint if arguments.free and not arguments.final else "")
        )
        return
    size = listing.size_text(sum(each.size for each in removals))
    if not arguments.yes:
        console.print(f"This would remove {size}. Nothing was removed. To do it, add --yes.")
        return
    for removal in removals:
        (tidying.free if arguments.free else tidying.redo)(removal)
    console.print(f"Removed {size}.")
    if arguments.redo:
        path = removals[0].entry.run.path
        again = shlex.join(["sparsetrain", "run", str(path / "config.yaml"), f"out={path}"])
        console.print(f"To train, run the same command or sweep again. One run also takes: {again}")


def _neighbours(found: Sequence[Entry], given: Sequence[Path]) -> tuple[list[str], list[Entry]]:
    """The places where users of these runs are likely to be, and the other runs that are there."""
    parents = list(dict.fromkeys(each.resolve().parent for each in given))
    # Beside a given folder there may be a whole dataset, so the search goes only two levels down.
    patterns = ("*/config.yaml", "*/*/config.yaml")
    paths = {each.parent for parent in parents for p in patterns for each in parent.glob(p)}
    if DEFAULT_PARENT.is_dir():
        paths |= {each.path.resolve() for each in run_folders(DEFAULT_PARENT)}
    paths -= {entry.run.path.resolve() for entry in found}
    others = [listing.read_entry(each) for each in map(RunFolder, sorted(paths))]
    return [str(each) for each in (*parents, DEFAULT_PARENT)], others


def _contents(paths: Sequence[Path], run: Path) -> str:
    """Such as `weights of round_01, round_02`."""
    stages = dict.fromkeys(path.parent.name for path in paths if path.parents[1] == run / "stages")
    if all(path.name == "weights.safetensors" for path in paths):
        return f"weights of {', '.join(stages)}" if stages else ""
    return ", ".join([*stages, "logs and reports"])


def _root_of(entries: Sequence[Entry]) -> Path:
    return Path(os.path.commonpath([entry.run.path.absolute().parent for entry in entries]))


def _parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "runs", "List runs with their state, result, size and the settings that tell them apart."
    )
    parser.add_argument(
        "folders",
        nargs="*",
        type=lambda text: Path(text).expanduser(),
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
    parser.add_argument("--yes", action="store_true", help="remove what --free or --redo shows")
    return parser


if __name__ == "__main__":
    sys.exit(main())
