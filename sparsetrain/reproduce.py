"""`python -m sparsetrain.reproduce [NAME [KEY=VALUE ...]]`"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from sparsetrain.cli.arguments import overrides_parser
from sparsetrain.cli.messages import make_console
from sparsetrain.cli.statuses import exit_status
from sparsetrain.config.composing import composer
from sparsetrain.config.group_files import listed_choices


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_intermixed_args(argv)
    from sparsetrain.papers.commands import list_papers, reproduce  # Only now: it loads PyTorch.

    def act() -> int:
        with composer(arguments.config_dir) as configs:
            if arguments.overrides:
                return reproduce(arguments, configs, make_console())
            return list_papers(arguments.results, configs, make_console())

    return exit_status(act)


def _parser() -> argparse.ArgumentParser:
    parser = overrides_parser(
        "reproduce",
        "Run or resume a paper's sweep, and judge its claims. With no NAME, list the papers.",
        choices=listed_choices("launcher"),
    )
    parser.usage = "%(prog)s [options] [NAME [KEY=VALUE ...]]"
    parser.add_argument("--dry-run", action="store_true", help="check and list the jobs")
    parser.add_argument("--recorded", action="store_true", help="judge the saved values instead")
    parser.add_argument(
        "--results",
        type=lambda text: Path(text).expanduser(),
        default="results",
        metavar="DIR",
        help="the folder of the records; by default results",
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
