"""The command-line arguments that several commands share."""

import argparse
import sys
from pathlib import Path
from typing import Any, NoReturn

from sparsetrain.base import secrets


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(secrets.scrubbed(message))  # It may quote the rest of the command.


def command_parser(
    name: str, description: str, epilog: str | None = None
) -> argparse.ArgumentParser:
    """Make a parser whose help names the command in the way in which the user called it."""
    is_short = Path(sys.argv[0]).stem == "sparsetrain"
    return _Parser(
        prog=f"sparsetrain {name}" if is_short else f"python -m sparsetrain.{name}",
        description=description,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def overrides_parser(name: str, description: str, choices: str) -> argparse.ArgumentParser:
    """A parser of Hydra's overrides. Its help ends with the `choices` of the config groups."""
    parser = command_parser(name, description, choices)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    parser.add_argument(
        "-cd",
        "--config-dir",
        action="append",
        default=[],
        metavar="DIR",
        help="a folder with your own exp/NAME.yaml, sweep/NAME.yaml and so on",
    )
    return parser


def add_allow_import(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-import",
        action="store_true",
        help="let a run's config.yaml run code that is not ours, and read environment variables",
    )


def add_filters(parser: "argparse.ArgumentParser | argparse._ArgumentGroup", examples: str) -> None:
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="FILTER",
        help=f"keep only what matches, {examples}; repeat it for several",
    )


def add_report_options(parser: argparse.ArgumentParser) -> None:
    """The flags for the fields of `analysis.options.ReportOptions`."""
    group = parser.add_argument_group("tables and figures")
    group.add_argument("--measure", help="such as test_loss; by default the task's first, on test")
    add_filters(group, "such as method=rigl,set or 'optim.lr<0.1'")
    group.add_argument(
        "--columns", metavar="KEY", help="put this key across the table, in place of sparsity"
    )
    group.add_argument(
        "--select",
        metavar="MEASURE",
        help="keep the settings with the best mean of this, such as validation_accuracy",
    )
    group.add_argument(
        "--over", action="extend", nargs="+", default=[], metavar="KEY", help="what to select"
    )
    group.add_argument(
        "--baseline",
        action="append",
        default=[],
        metavar="FILTER",
        help="give each result's difference from this one, such as method=static",
    )
    group.add_argument(
        "--confidence", type=float, metavar="LEVEL", help="of those intervals; by default 0.95"
    )
    group.add_argument(
        "--name",
        action="append",
        nargs=2,
        default=[],
        metavar=("OLD", "NEW"),
        help="what to call a line, or a part of its name",
    )
    group.add_argument(
        "--order",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME",
        help="the lines that come first",
    )


def report_options(arguments: argparse.Namespace) -> dict[str, Any]:
    keys = ("measure", "where", "columns", "select", "over", "baseline", "confidence", "order")
    return {key: getattr(arguments, key) for key in keys} | {"names": dict(arguments.name)}
