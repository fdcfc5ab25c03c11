"""`python -m sparsetrain.sweep +sweep=methods [KEY=A,B,C ...]`"""

import argparse
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from sparsetrain.cli.arguments import (
    add_allow_import,
    add_report_options,
    overrides_parser,
    report_options,
)
from sparsetrain.cli.imports import lasting_imports
from sparsetrain.cli.messages import make_console
from sparsetrain.cli.statuses import exit_status
from sparsetrain.config.composing import composer
from sparsetrain.config.consent import ImportPolicy
from sparsetrain.config.group_files import listed_choices
from sparsetrain.sweeps import job_server
from sparsetrain.sweeps.grid import make_grid


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    # In `--over optim.lr seed=0,1`, argparse takes the override for one more key.
    arguments.overrides += [word for word in arguments.over if "=" in word]
    arguments.over = [word for word in arguments.over if "=" not in word]
    if not arguments.overrides:
        parser.print_help()
        return 2
    return exit_status(lambda: _sweep(arguments))


def _sweep(arguments: argparse.Namespace) -> int:
    console = make_console()
    policy = ImportPolicy.ALLOW if arguments.allow_import else ImportPolicy.ASK
    with composer(arguments.config_dir, policy) as configs, ExitStack() as stack:
        grid = make_grid(arguments.overrides, configs)
        is_local = configs.launcher(grid.launcher, "joblib").get("plugin") == "joblib"
        if is_local and job_server.CAN_FORK and not arguments.dry_run:
            stack.enter_context(job_server.serving())  # Its imports run beside ours.
        with lasting_imports():  # These load PyTorch, which a misspelt name need not wait for.
            from sparsetrain.analysis.options import ReportOptions
            from sparsetrain.sweeps.whole_sweep import Sweep

        sweep = Sweep(grid, configs, options=ReportOptions(**report_options(arguments)))
        if arguments.dry_run:
            sweep.show(console)
            return 0
        return sweep.run(console)


def _parser() -> argparse.ArgumentParser:
    parser = overrides_parser(
        "sweep",
        "Run or resume a grid, such as +sweep=methods or +exp=train method=set,rigl seed=0,1.",
        choices=listed_choices("sweep", "launcher"),
    )
    parser.add_argument("--dry-run", action="store_true", help="check and list the jobs")
    parser.add_argument("-m", "--multirun", action="store_true", help="Hydra's flag; always on")
    add_allow_import(parser)
    add_report_options(parser)
    return parser


if __name__ == "__main__":
    sys.exit(main())
