"""`python -m sparsetrain.run +exp=lottery [KEY=VALUE ...]`, and the same from Python.

Modules that load PyTorch are imported late, so that help and misspelt names need not wait for it.
"""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import yaml

from sparsetrain.base import secrets
from sparsetrain.base.out_of_memory import IN_A_RUN, if_memory_runs_out
from sparsetrain.cli.arguments import add_allow_import, overrides_parser
from sparsetrain.cli.imports import lasting_imports
from sparsetrain.cli.messages import make_console
from sparsetrain.cli.statuses import exit_status
from sparsetrain.config.composing import compose_config, composer
from sparsetrain.config.consent import ImportPolicy, needing_consent
from sparsetrain.config.group_files import listed_choices
from sparsetrain.errors import Interrupted
from sparsetrain.sweeps.grid import make_grid

if TYPE_CHECKING:
    from sparsetrain.records.run_folder import RunFolder
    from sparsetrain.records.saved_run import Run

PathLike = str | os.PathLike[str]


def run(
    *overrides: str, config_dir: PathLike | Sequence[PathLike] = (), allow_import: bool = False
) -> "Run":
    """Run or resume an experiment in this process, as the command does, and return the run.

    Args:
        overrides: The words of the command line, such as `"+exp=train"` and `"method=rigl"`. One
            may be the path of a run's `config.yaml`, to repeat that run.
        config_dir: One or more folders with config files of your own.
        allow_import: Whether a `config.yaml` may run code that is not sparsetrain's, and read the
            environment variables that it names.

    Returns:
        The finished run. Its `stages` hold the results, and `model()` gives a stock module.

    Raises:
        UsageError: For what the command would print as an error.

    Examples:
        >>> from sparsetrain.run import run
        >>> result = run("+exp=train", "method=static", "train.steps=5", "wandb.mode=disabled")
        Data: fashion_mini, ...
        >>> round(result.stages["train"]["sparsity"], 3)
        0.9
    """
    from sparsetrain.records.run_folder import RunFolder
    from sparsetrain.records.saved_run import load_run
    from sparsetrain.sparsity.masking.preservation import preserved_generators

    folders = [config_dir] if isinstance(config_dir, str | os.PathLike) else config_dir
    words = [os.fspath(override) for override in overrides]
    policy = ImportPolicy.ALLOW if allow_import else ImportPolicy.ASK
    with preserved_generators(), secrets.scrubbing_errors(), if_memory_runs_out(IN_A_RUN):
        config = compose_config(words, [os.fspath(folder) for folder in folders], policy)
        try:
            folder = _run_job(config)
        except Interrupted as stop:
            if stop.exit_status != 128 + signal.SIGINT:
                raise SystemExit(stop.exit_status) from None
            raise KeyboardInterrupt("A checkpoint is saved. Call run again to go on.") from None
    return replace(load_run(RunFolder(folder.path.absolute())), is_trusted=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    if not arguments.overrides and arguments.cfg is None:
        parser.print_help()
        return 2
    return exit_status(lambda: _run(arguments))


def _run(arguments: argparse.Namespace) -> int:
    if arguments.cfg is not None:
        return _print_config(arguments)
    policy = ImportPolicy.ALLOW if arguments.allow_import else ImportPolicy.ASK
    if arguments.multirun:
        with composer(arguments.config_dir, policy) as configs:
            grid = make_grid(arguments.overrides, configs)
            from sparsetrain.sweeps.whole_sweep import Sweep

            sweep = Sweep(grid, configs, multirun=True)
        return sweep.run(make_console())
    with lasting_imports():
        config = compose_config(arguments.overrides, arguments.config_dir, policy)
        importlib.import_module("sparsetrain.job.binding")
    _run_job(config)
    return 0


def _run_job(config: dict[str, Any]) -> "RunFolder":
    from sparsetrain.analysis.runs_report import conclude_run
    from sparsetrain.job.binding import bind_job

    job, console = bind_job(config), make_console()
    if keys := secrets.keys_with_sure_secrets(config):
        console.print(
            f"Secret, so neither stored nor part of the run's identity: {', '.join(keys)}"
        )
    return job.run(console, conclude_run)


def _print_config(arguments: argparse.Namespace) -> int:
    """Binding checks a config and adds the defaults, but it imports and calls what that names."""
    config = compose_config(arguments.overrides, arguments.config_dir, ImportPolicy.SHOW_ONLY)
    if unknown := needing_consent(config):
        keys = ", ".join(dict.fromkeys(key for key, _ in unknown))
        print(f"# Not checked, since that would import or read what these name: {keys}")
        config = {key: value for key, value in config.items() if key not in ("typed", "inputs")}
    else:
        from sparsetrain.job.binding import bind_job

        config = bind_job(config).config
    print(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), end="")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = overrides_parser(
        "run",
        "Run or resume an experiment, such as +exp=lottery or +exp=train method=rigl.",
        choices=listed_choices("exp", "data", "model", "task", "method", "optim", "schedule"),
    )
    parser.add_argument("-m", "--multirun", action="store_true", help="run each of KEY=A,B,C")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config instead of running")
    add_allow_import(parser)
    return parser


if __name__ == "__main__":
    sys.exit(main())
