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
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    of_a_paper = (arguments.claims, arguments.seeds, arguments.list, arguments.estimate)
    if any(of_a_paper) and not arguments.overrides:
        parser.error("--claims, --seeds, --list and --estimate need a paper's NAME.")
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
    part = parser.add_argument_group("run only a part; finished runs are reused")
    for flag, example, meaning in (
        ("--claims", "1,3", "only what these claims need, by their numbers or by one's text"),
        ("--seeds", "0,1", "only these of the paper's seeds"),
    ):
        part.add_argument(flag, action="append", default=[], metavar=example, help=meaning)
    instead = parser.add_argument_group("train nothing").add_mutually_exclusive_group()
    for flag, meaning in (
        ("--list", "list the claims, with their sizes and states; needs no data"),
        ("--estimate", "say how long each claim, and all that is chosen, would take here"),
        ("--dry-run", "check and list the jobs"),
        ("--recorded", "judge the saved values"),
    ):
        instead.add_argument(flag, action="store_true", help=meaning)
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
