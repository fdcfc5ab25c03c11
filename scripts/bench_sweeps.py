"""How quickly commands and jobs start, and how reports and listings scale.

The process that forks a sweep's jobs does its imports at the same time as the sweep does its own,
so the figures for starting jobs need a second core.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import yaml
from timing import in_turn, median_ratio, run_chosen

from sparsetrain import report, run, runs

os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_MODE="offline")


def starts() -> None:
    """The whole command for twelve short jobs, on one worker and in the sweep's own process."""

    def sweep(*overrides: str) -> None:
        line = ["+exp=train", "method=static,rigl,gmp", "seed=0,1,2,3", "threads=1", *overrides]
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, "-m", "sparsetrain.sweep", *line, f"out={out}"]
            subprocess.run(command, check=True, capture_output=True)

    for length in ("train.epochs=8", "train.epochs=1"):
        sweep(length, "seed=0")  # Compiles the kernels, if need be.
        launchers = {"worker": "launcher.n_jobs=1", "basic": "launcher=basic"}
        times = in_turn({k: partial(sweep, length, v) for k, v in launchers.items()}, 2, warmup=0)
        ratio = median_ratio(times["worker"], times["basic"])
        print(f"{length}: one worker takes {ratio:.2f}× the {min(times['basic']):.0f} s of basic")


def answers() -> None:
    """Commands that train nothing, against `import torch`."""
    lines = {
        "import torch": ["-c", "import torch"],
        "--help": ["-m", "sparsetrain.run", "--help"],
        "a misspelt method": ["-m", "sparsetrain.run", "+exp=train", "method=rgl"],
        "a misspelt experiment": ["-m", "sparsetrain.run", "+exp=lotery"],
        "one in a sweep": ["-m", "sparsetrain.sweep", "+exp=train", "method=set,rgl"],
    }
    actions = {
        name: partial(subprocess.run, [sys.executable, *line], capture_output=True)
        for name, line in lines.items()
    }
    times = in_turn(actions, rounds=7, warmup=1)
    for name in lines:
        ratio = median_ratio(times[name], times["import torch"])
        print(f"{name}: {min(times[name]):.2f} s, {ratio:.2f}× the time of import torch")


def reports() -> None:
    """Copies of one run without their weights, as 10 and 100 experiments of 10 seeds."""
    with tempfile.TemporaryDirectory() as root, redirect_stdout(StringIO()):
        source = Path(root, "source")
        run.main(["+exp=train", "method=rigl", "wandb.mode=disabled", f"out={source}"])
        config = yaml.safe_load((source / "config.yaml").read_text())
        for number in range(1000):
            copy = Path(root, "all", "first" if number < 100 else "rest", str(number))
            left_out = shutil.ignore_patterns("weights.*", "config.yaml", "report.html", "*.png")
            shutil.copytree(source, copy, ignore=left_out, copy_function=os.link)
            config["seed"], config["optim"]["lr"] = number % 10, (number // 10 + 1) / 1000
            (copy / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))

        def report_on(folder: str) -> None:
            assert report.main([f"{root}/{folder}", "--out", f"{root}/out"]) == 0

        def list_runs(folder: str) -> None:
            assert runs.main([f"{root}/{folder}"]) == 0

        measured = {
            name: in_turn({f: partial(command, f) for f in ("all/first", "all")}, 3, warmup=1)
            for name, command in (("report", report_on), ("runs", list_runs))
        }
    for name, times in measured.items():
        ratio = median_ratio(times["all"], times["all/first"])
        print(
            f"{name} over 1,000 runs takes {min(times['all']):.1f} s, {ratio:.1f}× the time of 100"
        )


if __name__ == "__main__":
    run_chosen(__doc__, starts, answers, reports)
