"""A sweep from start to end: plan it, run what is left, and report."""

import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from sparsetrain.analysis.options import ReportOptions
from sparsetrain.analysis.runs_report import RunsReport
from sparsetrain.cli.messages import is_first_process, is_under_torchrun, printable
from sparsetrain.cli.table_formats import Column, Table, print_table
from sparsetrain.config.composing import Composer
from sparsetrain.errors import UsageError
from sparsetrain.records import wandb_mirror
from sparsetrain.records.dependents import leave_notes
from sparsetrain.records.run_folder import DEFAULT_PARENT
from sparsetrain.records.saved_run import Run, load_sound_runs
from sparsetrain.sweeps import execution, launch_folder
from sparsetrain.sweeps.grid import Grid, make_grid
from sparsetrain.sweeps.grouping import Group, asked_count, grouped
from sparsetrain.sweeps.launchers import Capacity, is_on_cuda, make_launcher
from sparsetrain.sweeps.planning import PlannedJob, plan


class Sweep:
    """Many runs. The constructor checks every job, and `run` runs those that are left."""

    def __init__(
        self,
        overrides: Sequence[str] | Grid,
        composer: Composer,
        multirun: bool = False,
        options: ReportOptions | None = None,
    ) -> None:
        """`multirun` gives the defaults of `run -m`: this process, and the usual run folders."""
        grid = overrides if isinstance(overrides, Grid) else make_grid(overrides, composer)
        default = "basic" if multirun else "joblib"
        section = composer.launcher(grid.launcher, default)
        self._launcher, self._asked = make_launcher(section), asked_count(section)
        self._under_torchrun = is_under_torchrun()
        if self._under_torchrun and self._launcher is not None:
            raise UsageError("Leave out torchrun, and give each job its GPUs with launcher.ranks.")
        if self._under_torchrun and (self._asked or 1) > 1:
            raise UsageError("launcher.side_by_side needs jobs of one process. Leave out torchrun.")
        #: The folder of a plain `run -m` holds run folders and nothing else.
        self._plain = multirun and grid.name is None and self._launcher is None
        parent = DEFAULT_PARENT / ("" if self._plain else Path(grid.name or "sweep").name)
        here = self._launcher is None or self._launcher.on_this_machine
        self.jobs = plan(grid, composer, parent, here, self._side_by_side)
        self._options = options or ReportOptions()
        self._options.check_before_training(
            [job.reservation.identity.config for job in self.jobs],
            [job.reservation.measures for job in self.jobs],
            has_validation=any(job.has_validation for job in self.jobs),
        )
        self.home = Path(os.path.commonpath([job.folder.path.parent for job in self.jobs]))
        self.name = grid.name or self.home.absolute().name
        for job in self.jobs:
            job.config["wandb"] = wandb_mirror.with_defaults(
                job.config["wandb"],
                name=job.label if len(self.jobs) > 1 else None,
                group=None if self._plain else self.name,
            )

    def capacity(self) -> Capacity:
        configs = [job.config for job in self.jobs]
        return Capacity() if self._launcher is None else self._launcher.capacity(configs)

    def _side_by_side(self, configs: Sequence[Mapping[str, Any]]) -> int | None:
        if self._launcher is not None:
            return self._launcher.side_by_side(configs)
        may_share = len(configs) > 1 and not self._under_torchrun and is_on_cuda(configs)
        return self._asked or (None if may_share else 1)

    def groups(self, jobs: Sequence[PlannedJob]) -> list[Group]:
        """Which of these jobs would share a process, by their places in `jobs`."""
        terms = [job.sharing for job in jobs]
        if self._launcher is None:
            return grouped(terms, devices=1, most_processes=1)
        return self._launcher.groups(terms, [job.config for job in self.jobs])

    def _say_what_shares(self, jobs: Sequence[PlannedJob], console: Console) -> None:
        if shared := [group for group in self.groups(jobs) if len(group.jobs) > 1]:
            count = len({number for group in shared for number in group.jobs})
            most = max(len(group.own) for group in shared)
            console.print(f"{count} jobs train side by side, up to {most} in a process.")
        for obstacle, count in Counter(job.sharing.obstacle for job in jobs).items():
            if obstacle is not None:
                console.print(f"{count} of the jobs must train alone, since {obstacle}.")

    def show(self, console: Console, part: Sequence[PlannedJob] | None = None) -> None:
        jobs = self.jobs if part is None else part
        states = [job.state() for job in jobs]
        rows = [
            {"job": job.label, "state": state, "folder": job.folder.path.name}
            for job, state in zip(jobs, states, strict=True)
        ]
        print_table(Table("Jobs", [Column(key, key) for key in rows[0]], rows), console)
        left = len(states) - states.count("finished")
        console.print(f"{left} of {len(states)} jobs would run, in {self.home}")
        pairs = zip(jobs, states, strict=True)
        self._say_what_shares([job for job, state in pairs if state != "finished"], console)

    def run(
        self, console: Console, measure: str | None = None, part: Sequence[PlannedJob] | None = None
    ) -> int:
        """Run the jobs that are left, report on all of them, and return the exit status.

        With `part`, only those jobs run. Each gets the threads that it would in the whole sweep.
        """
        jobs = self.jobs if part is None else part
        failures = self._run_jobs(jobs, console)
        if not is_first_process():
            return int(bool(failures))
        warned = execution.warnings_of(jobs, self.home)
        notes = [
            *(f"Failed: {line}" for line in failures),
            *(f"Warning: {line}" for line in warned),
        ]
        try:
            self._report(console, measure, [printable(note) for note in notes])
        finally:  # Failed jobs may be the reason why the report cannot be made.
            if warned:
                print("The jobs' warnings:", *map(printable, warned), sep="\n  ", file=sys.stderr)
            if failures:
                heading = f"{len(failures)} of {len(jobs)} jobs failed:"
                print(heading, *map(printable, failures), sep="\n  ", file=sys.stderr)
        return int(bool(failures))

    def _report(self, console: Console, measure: str | None, notes: Sequence[str]) -> None:
        if runs := self.runs():
            report = RunsReport(runs, self.name, measure, self._options)
            report.print(console)
            if self._plain:
                console.print(f"For the figures: python -m sparsetrain.report {self.home}")
            else:
                report.write(self.home, for_papers=True, notes=notes)
                console.print(
                    f"Open {self.home / 'report.html'}. Tables and figures are in report/."
                )

    def runs(self) -> list[Run]:
        """Load the runs of the jobs that have started. A damaged one is named and left out."""
        folders = dict.fromkeys(job.folder for job in self.jobs)
        return load_sound_runs(folder for folder in folders if folder.is_run())[0]

    def _run_jobs(self, jobs: Sequence[PlannedJob], console: Console) -> list[str]:
        earlier = launch_folder.earlier_launches(self.home)
        if self._launcher is not None and (queued := self._launcher.queued(earlier)):
            console.print(f"Waiting for an earlier launch: Slurm job {', '.join(sorted(queued))}.")
            self._launcher.wait_for(earlier)
        if is_first_process():
            asked_slurm = self._launcher is not None and not self._launcher.on_this_machine
            launch_folder.remove_ended(earlier, asked_slurm)
        # Ranks need not share a disk, so under torchrun each job finds out for itself.
        left = []
        for job in jobs:
            # The job may wait long for its turn.
            leave_notes(job.folder, job.reservation.identity.config)
            if self._under_torchrun or not job.is_done():
                left.append(job)
            else:
                job.update_record()
        console.print(f"{len(jobs)} jobs: {len(jobs) - len(left)} finished, {len(left)} to run.")
        self._say_what_shares(left, console)
        groups = self.groups(left)
        if self._launcher is None or not left:
            return execution.run_in_this_process(left, groups, console)
        self._say_where_jobs_upload(left, console)
        return execution.run_in_workers(left, groups, self.jobs, self._launcher, self.home, console)

    def _say_where_jobs_upload(self, jobs: Sequence[PlannedJob], console: Console) -> None:
        """Each job says so too, but only in its log."""
        places = [
            {key: job.config["wandb"][key] for key in ("mode", "project", "entity")} for job in jobs
        ]
        for place in {repr(place): place for place in places}.values():
            if (settings := wandb_mirror.WandbSettings(**place)).resolved_mode() == "online":
                console.print(wandb_mirror.upload_notice(settings.destination()))
