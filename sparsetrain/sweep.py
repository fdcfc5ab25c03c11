"""`python -m sparsetrain.sweep +sweep=methods [KEY=A,B,C ...]`"""

import argparse
import sys
from collections.abc import Sequence

from sparsetrain.cli.arguments import overrides_parser
from sparsetrain.cli.messages import make_console
from sparsetrain.cli.statuses import exit_status
from sparsetrain.config.composing import composer
from sparsetrain.sweeps.whole_sweep import Sweep


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    if not arguments.overrides:
        parser.print_help()
        return 2
    return exit_status(lambda: _sweep(arguments))


def _sweep(arguments: argparse.Namespace) -> int:
    console = make_console()
    with composer(arguments.config_dir) as configs:
        sweep = Sweep(arguments.overrides, configs)
    if arguments.dry_run:
        sweep.show(console)
        return 0
    return sweep.run(console)


def _parser() -> argparse.ArgumentParser:
    parser = overrides_parser(
        "sweep",
        "Run or resume a grid, such as +sweep=methods or +exp=train method=set,rigl seed=0,1.",
        listed=("sweep", "launcher"),
    )
    parser.add_argument("--dry-run", action="store_true", help="check and list the jobs")
    parser.add_argument("-m", "--multirun", action="store_true", help="Hydra's flag; always on")
    return parser


if __name__ == "__main__":
    sys.exit(main())
