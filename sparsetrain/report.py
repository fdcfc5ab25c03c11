"""`python -m sparsetrain.report DIR [DIR ...]`"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from sparsetrain.analysis.runs import find_runs, load_sound_runs
from sparsetrain.analysis.runs_report import RunsReport
from sparsetrain.cli.messages import make_console
from sparsetrain.cli.statuses import exit_status


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_intermixed_args(argv)
    return exit_status(lambda: _report(arguments))


def _report(arguments: argparse.Namespace) -> int:
    folders, console = [path.expanduser() for path in arguments.folders], make_console()
    out = (arguments.out or (folders[0] if len(folders) == 1 else Path())).expanduser()
    title = ", ".join(folder.resolve().name for folder in folders[:3])
    if len(folders) > 3:
        title += ", …"
    runs, left_out = load_sound_runs(find_runs(folders))
    report = RunsReport(runs, title, arguments.measure)
    report.print(console)
    remedy = "Move them, or choose another folder with --out."
    report.write(out, for_papers=True, notes=left_out, remedy=remedy)
    console.print(f"Open {out / 'report.html'}. Tables and figures are in {out / 'report'}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m sparsetrain.report",
        description="Tables and figures over seeds, from runs and sweeps, finished or not.",
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a run, or many")
    parser.add_argument(
        "--out", type=Path, help="by default DIR, or the working directory if there are several"
    )
    parser.add_argument(
        "--measure", help="such as validation_loss; by default the task's first, on test"
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
