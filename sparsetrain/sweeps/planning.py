"""Checking every job of a grid, and finding its folder and its state, before any of them runs."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from sparsetrain.base.files import DamagedFileError
from sparsetrain.base.secrets import scrubbed
from sparsetrain.cli.messages import explain
from sparsetrain.config.composing import Composer
from sparsetrain.config.group_files import key_of
from sparsetrain.config.limits import leaves
from sparsetrain.data.dataset import Dataset
from sparsetrain.errors import UsageError
from sparsetrain.job.binding import bind_job
from sparsetrain.job.footprint import Footprint
from sparsetrain.job.job import Job
from sparsetrain.records.benchmark_scores import owes_scores
from sparsetrain.records.reservation import Reservation
from sparsetrain.records.run_folder import RunFolder
from sparsetrain.records.saved_run import load_run
from sparsetrain.sweeps.grid import Grid
from sparsetrain.sweeps.grouping import Sharing, sharing_of

logger = logging.getLogger(__name__)
#: Two configs of one run may differ in these without asking for anything different.
_SPELLINGS = ("typed", "untyped", "task._target_")
#: The sections of a config that decide how much memory its run needs.
_SIZED_BY = ("model", "data", "task", "train")


@dataclass(frozen=True)
class PlannedJob:
    overrides: list[str]
    label: str
    """The overrides that tell it from the others."""
    config: dict[str, Any]
    reservation: Reservation
    stages: dict[str, int]
    """The steps of each stage, by its name."""
    has_validation: bool = False
    sharing: Sharing = field(default_factory=Sharing)
    warnings: list[str] = field(default_factory=list)
    """Those that it has given while it ran in this process."""

    @property
    def folder(self) -> RunFolder:
        return self.reservation.folder

    def update_record(self) -> None:
        """Give a finished run what its job would have added to its record, without that job."""
        if self.reservation.is_behind():
            with self.reservation.held():
                pass

    def is_done(self) -> bool:
        """Whether the job has nothing to do. A damaged run's job runs, and names the damage."""
        with suppress(UsageError, OSError):
            run = load_run(self.folder)
            if owes_scores(self.folder, self.reservation.benchmarks):
                return False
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
            logger.info("%s", error)
            return "damaged"
        return f"{'running' if self.folder.is_held() else 'partial'}, {done}"


def distinct_jobs(
    grid: Grid, composer: Composer, is_started: Callable[[Job], bool] = lambda _: False
) -> list[tuple[list[str], Job]]:
    """Each distinct config once, checked as far as that is possible without its data.

    An override that only other jobs use is dropped, so that it labels nothing. A job whose run
    `is_started` with that override keeps it, and so finds the run.
    """
    lines = [list(overrides) for overrides in dict.fromkeys(map(tuple, grid.jobs))]
    bound = [(overrides, _bound(overrides, composer)) for overrides in lines]
    _refuse_keys_that_no_job_uses(bound)
    jobs: dict[str, tuple[list[str], Job]] = {}
    for overrides, job in bound:
        used = [word for word in overrides if key_of(word) not in job.idle_keys]
        if used != overrides and not is_started(job):
            overrides, job = used, _bound(used, composer)
        jobs.setdefault(json.dumps(job.config, sort_keys=True), (overrides, job))
    return list(jobs.values())


def plan(
    grid: Grid,
    composer: Composer,
    parent: Path,
    on_this_machine: bool,
    side_by_side: Callable[[Sequence[dict[str, Any]]], int | None] = lambda _: 1,
) -> list[PlannedJob]:
    """Check every job with its data. Folders go in `parent`, unless a config has its own `out`.

    `side_by_side` tells from all configs how many share a process. None leaves it to their sizes.
    """
    footprints: dict[str, Footprint] = {}
    datasets: dict[str, Dataset] = {}

    def data_of(job: Job) -> Dataset:
        if job.data_key not in datasets:
            datasets[job.data_key] = job.load_data()
        return datasets[job.data_key]

    def rehearse(job: Job, thoroughly: bool) -> tuple[Reservation, dict[str, int]]:
        home = Path(job.config["out"] or parent).expanduser()
        return job.rehearse(data_of(job), home, thoroughly)

    def footprint(job: Job) -> Footprint:
        if (key := repr([job.config[name] for name in _SIZED_BY])) not in footprints:
            footprints[key] = job.footprint(data_of(job))
        return footprints[key]

    def is_started(job: Job) -> bool:
        with suppress(UsageError, OSError):  # The check below names the job.
            return rehearse(job, False)[0].folder.is_run()
        return False

    jobs = distinct_jobs(grid, composer, is_started)
    shared = set.intersection(*(set(overrides) for overrides, _ in jobs)) if len(jobs) > 1 else ()
    checked: list[tuple[Job, PlannedJob]] = []
    rehearsed = set()
    for overrides, job in jobs:
        apart_from_seed = repr({**job.config, "seed": None})
        try:
            if on_this_machine:
                job.device  # noqa: B018 It raises if the device is not here.
            reservation, stages = rehearse(job, apart_from_seed not in rehearsed)
            with suppress(DamagedFileError):  # That is for its own job to report.
                reservation.check_sources()
        except (UsageError, OSError) as error:
            raise _wrong_job(overrides, error) from None
        rehearsed.add(apart_from_seed)
        label = _as_typed([o for o in overrides if o not in shared and key_of(o) != "out"])
        label = label or reservation.folder.path.name
        has_validation = data_of(job).validation is not None
        config = _config_to_run(job, reservation.folder)
        checked.append(
            (job, PlannedJob(overrides, label, config, reservation, stages, has_validation))
        )
    asked, linked = side_by_side([job.config for job, _ in checked]), _linked_folders(checked)
    planned = []
    for job, entry in checked:
        if asked == 1:
            sharing = Sharing()
        elif entry.folder in linked:
            sharing = Sharing(obstacle="one job starts from another's run" if asked else None)
        else:
            sharing = sharing_of(job, data_of(job), asked, partial(footprint, job))
        planned.append(replace(entry, sharing=sharing))
    for line in dict.fromkeys(line for data in datasets.values() for line in data.description()):
        logger.info("%s", line)
    _refuse_a_run_as_home(planned)
    return _one_for_each_folder(planned)


def _linked_folders(jobs: Sequence[tuple[Job, PlannedJob]]) -> set[RunFolder]:
    """Those of jobs that read another job's run, or whose run is read. They keep their order."""
    folders = {entry.folder.path.resolve(): entry.folder for _, entry in jobs}
    linked = set()
    for job, entry in jobs:
        for ancestor in job.builder.ancestors.values():
            if (source := folders.get(ancestor.path.resolve())) is not None:
                linked |= {source, entry.folder}
    return linked


def _bound(overrides: list[str], composer: Composer) -> Job:
    try:
        return bind_job(composer.compose(overrides))
    except UsageError as error:
        raise _wrong_job(overrides, error) from None


def _config_to_run(job: Job, folder: RunFolder) -> dict[str, Any]:
    """What `bind_job` makes the same job of, in another process."""
    typed = sorted(key for key in job.typed if key not in job.idle_keys)
    config = {**job.config, "out": str(folder.path), "typed": typed}
    return config if job.repeat is None else config | {"inputs": job.repeat.inputs}


def _as_typed(overrides: Sequence[str]) -> str:
    """Without Hydra's escapes, and without secrets."""
    return scrubbed(re.sub(r"\\(.)", r"\1", " ".join(overrides)))


def _wrong_job(overrides: list[str], error: Exception) -> UsageError:
    reason = explain(error) or error
    return UsageError(f"Nothing was run, since this job is wrong: {_as_typed(overrides)}\n{reason}")


def _refuse_keys_that_no_job_uses(jobs: Sequence[tuple[list[str], Job]]) -> None:
    """Each value of an axis must act somewhere. A key from the user's files has only one."""

    def setting(key: str, overrides: list[str]) -> tuple[str, ...]:
        return key, *(word for word in overrides if key_of(word) == key)

    used = {
        setting(key, overrides)
        for overrides, job in jobs
        for key in set(job.typed).difference(job.idle_keys)
    }
    for overrides, job in jobs:
        for key, reason in job.idle_keys.items():
            if setting(key, overrides) not in used:
                raise _wrong_job(overrides, UsageError(reason))


def _refuse_a_run_as_home(jobs: Sequence[PlannedJob]) -> None:
    """A sweep writes a report and logs beside its runs. One that has begun there may go on."""
    if any(job.folder.is_run() for job in jobs):
        return
    for home in dict.fromkeys(job.folder.path.parent for job in jobs):
        real = home.resolve()
        for run in (
            real,
            *(path.parent for path in (real, *real.parents) if path.name == "stages"),
        ):
            if RunFolder(run).holds_a_run():
                raise UsageError(
                    f"out={home} belongs to the run {run.name}, and a sweep needs a folder of its "
                    f"own. To go on from that run, give start.run={run} and another out=."
                )


def _one_for_each_folder(jobs: list[PlannedJob]) -> list[PlannedJob]:
    """Jobs that only spell a value differently, as 0 and 0.0 do, run once."""
    first: dict[RunFolder, PlannedJob] = {}
    for job in jobs:
        if (other := first.setdefault(job.folder, job)) is job:
            continue
        mine, theirs = dict(leaves(job.config, "")), dict(leaves(other.config, ""))
        if keys := sorted(
            key
            for key in mine.keys() | theirs.keys()
            if mine.get(key) != theirs.get(key) and not key.startswith(_SPELLINGS)
        ):
            raise UsageError(
                f"Nothing was run, since '{other.label}' and '{job.label}' are one run: "
                f"{keys[0]} is no part of a run's identity. To compare its values, launch the "
                "sweep once for each, with its own out=."
            )
    return list(first.values())
