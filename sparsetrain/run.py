"""`python -m sparsetrain.run +exp=lottery [KEY=VALUE ...]`"""

import argparse
import sys
from collections.abc import Sequence

import yaml

from sparsetrain.analysis.runs_report import conclude_run
from sparsetrain.cli.arguments import overrides_parser
from sparsetrain.cli.messages import make_console
from sparsetrain.cli.statuses import exit_status
from sparsetrain.config.composing import compose_config, composer
from sparsetrain.config.job_binding import bind_job


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    if not arguments.overrides and arguments.cfg is None:
        parser.print_help()
        return 2
    return exit_status(lambda: _run(arguments))


def _run(arguments: argparse.Namespace) -> int:
    console = make_console()
    if arguments.multirun and arguments.cfg is None:
        from sparsetrain.sweeps.whole_sweep import (
            Sweep,
        )  # Loads joblib, which one run does not need.

        with composer(arguments.config_dir) as configs:
            sweep = Sweep(arguments.overrides, configs, multirun=True)
        return sweep.run(console)
    job = bind_job(compose_config(arguments.overrides, arguments.config_dir))
    if arguments.cfg is None:
        job.run(console, conclude_run)
    else:
        print(yaml.safe_dump(job.config, sort_keys=False, allow_unicode=True), end="")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = overrides_parser(
        "run",
        "Run or resume an experiment, such as +exp=lottery or +exp=train method=rigl.",
        listed=("exp", "data", "model", "method", "optim", "schedule"),
    )
    parser.add_argument("-m", "--multirun", action="store_true", help="run each of KEY=A,B,C")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config instead of running")
    return parser


if __name__ == "__main__":
    sys.exit(main())
