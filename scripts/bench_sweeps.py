"""How sweeps scale with workers, and reports with runs."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import yaml
from timing import in_turn, median_ratio, run_chosen, seconds

from sparsetrain import report, run

os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_MODE="offline")


def workers() -> None:
    """The whole command `+sweep=methods`, with one thread in each worker."""

    def sweep(*overrides: str) -> None:
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, "-m", "sparsetrain.sweep", "+sweep=methods", f"out={out}"]
            subprocess.run([*command, "threads=1", *overrides], check=True, capture_output=True)

    sweep("method=rigl", "method.sparsity=0.9", "seed=0")  # Compiles the kernels, if need be.
    two, one = (seconds(lambda n=n: sweep(f"launcher.n_jobs={n}")) for n in (2, 1))
    print(f"Two workers take {two:.0f} s, and are {one / two:.2f}× as fast as one")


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

        actions = {folder: lambda f=folder: report_on(f) for folder in ("all/first", "all")}
        times = in_turn(actions, rounds=2, warmup=1)
    ratio = median_ratio(times["all"], times["all/first"])
    print(f"A report over 1,000 runs takes {min(times['all']):.0f} s, {ratio:.1f}× the time of 100")


if __name__ == "__main__":
    run_chosen(__doc__, workers, reports)
