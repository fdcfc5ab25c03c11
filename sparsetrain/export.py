"""`python -m sparsetrain.export RUN`"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from sparsetrain.cli.arguments import command_parser
from sparsetrain.cli.imports import lasting_imports
from sparsetrain.cli.statuses import exit_status

FORMATS = ("state_dict", "packed", "onnx", "shrunk", "semi_structured", "hf")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    with lasting_imports():
        from sparsetrain.job.exporting import export_and_time  # Only now, as it loads PyTorch.

    return exit_status(lambda: export_and_time(arguments))


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("export", "Export a finished stage of a run.")
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument("--stage", help="by default the last of the main line")
    parser.add_argument(
        "--format",
        nargs="+",
        choices=FORMATS,
        help="by default all that apply",
    )
    parser.add_argument("--out", type=Path, help="by default RUN/exports/STAGE")
    parser.add_argument(
        "--batch-size",
        type=int,
        help="for the latency and the choice of 2:4 layers; by default 128, or one window of text",
    )
    parser.add_argument(
        "--allow-import", action="store_true", help="build a model that is not ours"
    )
    parser.add_argument(
        "--on-code-change",
        choices=("stop", "keep"),
        help="if the model's code has been edited since; by default the run's own setting",
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
