"""`python -m sparsetrain.sweeps.child CONFIG LOCK`: one job of a sweep, as it was checked."""

import gc
import json
import sys
from contextlib import nullcontext
from pathlib import Path

from sparsetrain.analysis.runs_report import conclude_run
from sparsetrain.cli.messages import is_first_process, make_console
from sparsetrain.cli.statuses import exit_status
from sparsetrain.config.job_binding import bind_job
from sparsetrain.locks import locked


def _run(config: Path, lock: Path) -> int:
    job = bind_job(json.loads(config.read_text(encoding="utf-8")))
    # The job of a killed worker may still be running. Once it ends, this one has nothing to train.
    with locked(lock) if is_first_process() else nullcontext():
        job.run(make_console(), conclude_run)
    return 0


if __name__ == "__main__":
    gc.freeze()  # Walking PyTorch's modules again and again would slow a short job.
    status = exit_status(lambda: _run(*map(Path, sys.argv[1:])))
    gc.freeze()
    sys.exit(status)
