"""`python -m sparsetrain.report DIR [DIR ...]`"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from sparsetrain.cli.arguments import add_report_options, command_parser, report_options
from sparsetrain.cli.imports import lasting_imports
from sparsetrain.cli.messages import make_console
from sparsetrain.cli.statuses import exit_status

_FILES = """\
files, each written only if the runs give it something to show:
  report.html             a summary, every table and figure, and each run's settings
  report/by_sparsity.*    the paper's table, as .csv, .md and .tex
  report/results.*        a row for each stage, with its mean, deviation, seeds and FLOPs
  report/differences.*    the differences from --baseline
  report/candidates.csv   everything that --over chose from
  report/seeds.csv        every number of every stage and seed
  report/structure.csv    effective sparsity, dead units and collapsed layers
  report/overlap.csv      the overlap of masks between rounds, seeds and methods
  report/classes.csv      the classes that lose the most accuracy to sparsity
  report/scan.csv         the points of curves and sensitivity scans
  report/callbacks.csv    the last values that callbacks returned
  report/NAME.png, .pdf   the figures sparsity, flops, training, layers, interpolation,
                          callbacks and scan

CSV files hold unrounded fractions. A statistic has the columns KEY_mean, KEY_std,
KEY_count and KEY_note."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    # In `--over optim.lr DIR`, argparse takes the folder for one more key.
    for words in (arguments.over, arguments.order) if not arguments.folders else ():
        while len(words) > 1 and Path(words[-1]).expanduser().is_dir():
            arguments.folders.insert(0, Path(words.pop()))
    if not arguments.folders:
        parser.error("the following arguments are required: DIR")
    return exit_status(lambda: _report(arguments))


def _report(arguments: argparse.Namespace) -> int:
    with lasting_imports():
        from sparsetrain.analysis.runs_report import load_report  # Only now, as it loads PyTorch.

    folders, console = [path.expanduser() for path in arguments.folders], make_console()
    out = (arguments.out or (folders[0] if len(folders) == 1 else Path())).expanduser()
    report = load_report(*folders, **report_options(arguments))
    report.print(console)
    report.write(out, for_papers=True, remedy="Move them, or choose another folder with --out.")
    console.print(f"Open {out / 'report.html'}. Tables and figures are in {out / 'report'}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "report", "Tables and figures over seeds, from runs and sweeps, finished or not.", _FILES
    )
    parser.add_argument("folders", nargs="*", type=Path, metavar="DIR", help="a run, or many")
    parser.add_argument(
        "--out", type=Path, help="by default DIR, or the working directory if there are several"
    )
    add_report_options(parser)
    return parser


if __name__ == "__main__":
    sys.exit(main())
