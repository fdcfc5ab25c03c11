"""Checking every job of a grid, and finding its folder and its state, before any of them runs."""

import json
import logging
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparsetrain.base.files import DamagedFileError
from sparsetrain.cli.messages import explain
from sparsetrain.config.composing import Composer
from sparsetrain.config.group_files import key_of
from sparsetrain.data.dataset import Dataset
from sparsetrain.errors import UsageError
from sparsetrain.job.binding import bind_job
from sparsetrain.job.job import Job
from sparsetrain.records.claim import Claim
from sparsetrain.records.run_folder import RunFolder
from sparsetrain.records.saved_run import load_run
from sparsetrain.sweeps.grid import Grid

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedJob:
    overrides: list[str]
    label: str
    """The overrides that tell it from the others."""
    config: dict[str, Any]
    claim: Claim
    stages: list[str]
    has_validation: bool = False

    @property
    def folder(self) -> RunFolder:
        return self.claim.folder

    def update_record(self) -> None:
        """Give a finished run what its job would have added to its record, without that job."""
        if self.claim.is_behind():
            with self.claim.held():
                pass

    def is_done(self) -> bool:
        """Whether the job has nothing to do. A damaged run's job runs, and names the damage."""
        with suppress(UsageError, OSError):
            run = load_run(self.folder)
            # A run that died while it wrote its report is finished, but still owes that.
            return not run.missing(self.stages) and bool(run.config["concluded"])
        return False

    def state(self) -> str:
        if self.is_done():
            return "finished"
        if not self.folder.is_run():
            return "new"
        try:
            left = load_run(self.folder).missing(self.stages)
            done = f"{len(self.stages) - len(left)} of {len(self.stages)} stages"
        except (UsageError, OSError) as error:
            warnings.warn(str(error), stacklevel=2)
            return "damaged"
        return f"{'running' if self.folder.is_held() else 'partial'}, {done}"


def distinct_jobs(grid: Grid, composer: Composer) -> list[tuple[list[str], Job]]:
    """Each distinct config once, checked as far as that is possible without its data."""
    jobs: dict[str, tuple[list[str], Job]] = {}
    for overrides in dict.fromkeys(map(tuple, grid.jobs)):
        try:
            job = bind_job(composer.compose(overrides))
        except UsageError as error:
            raise _wrong_job(list(overrides), error) from None
        jobs.setdefault(json.dumps(job.config, sort_keys=True), (list(overrides), job))
    return list(jobs.values())


def plan(grid: Grid, composer: Composer, parent: Path, on_this_machine: bool) -> list[PlannedJob]:
    """Check every job with its data. Folders go in `parent`, unless a config has its own `out`."""
    jobs = distinct_jobs(grid, composer)
    shared = set.intersection(*(set(overrides) for overrides, _ in jobs)) if len(jobs) > 1 else ()
    datasets: dict[str, Dataset] = {}
    rehearsed, planned = set(), []
    for overrides, job in jobs:
        data, apart_from_seed = repr(job.config["data"]), repr({**job.config, "seed": None})
        try:
            if on_this_machine:
                job.device  # noqa: B018 It raises if the device is not here.
            if data not in datasets:
                datasets[data] = job.load_data()
            home = Path(job.config["out"] or parent).expanduser()
            claim, stages = job.rehearse(datasets[data], home, apart_from_seed not in rehearsed)
            with suppress(DamagedFileError):  # That is for its own job to report.
                claim.check_sources()
        except (UsageError, OSError) as error:
            raise _wrong_job(overrides, error) from None
        rehearsed.add(apart_from_seed)
        folder = claim.folder
        label = " ".join(o for o in overrides if o not in shared and key_of(o) != "out")
        label = re.sub(r"\\(.)", r"\1", label)  # Without Hydra's escapes, as it was typed.
        config = {**job.config, "out": str(folder.path)}
        has_validation = datasets[data].validation is not None
        planned.append(
            PlannedJob(overrides, label or folder.path.name, config, claim, stages, has_validation)
        )
    _warn_of_shared_folders(planned)
    # A key that only some of the jobs use is no mistake.
    for sentence in set.intersection(*({*job.idle_keys} for _, job in jobs)):
        warnings.warn(sentence, stacklevel=1)
    for line in dict.fromkeys(line for each in datasets.values() for line in each.description()):
        logger.info("%s", line)
    return planned


def _wrong_job(overrides: list[str], error: Exception) -> UsageError:
    reason = explain(error) or error
    return UsageError(f"Nothing was run, since this job is wrong: {' '.join(overrides)}\n{reason}")


def _warn_of_shared_folders(jobs: list[PlannedJob]) -> None:
    first: dict[RunFolder, PlannedJob] = {}
    for job in jobs:
        if (other := first.setdefault(job.folder, job)) is not job:
            warnings.warn(
                f"'{other.label}' and '{job.label}' are one run, since such keys are no part of a "
                "run's identity. To compare them, give each its own out=.",
                stacklevel=2,
            )
            return
