"""A paper's sweep beside its record: what a part still has to run, and where its record goes."""

import hashlib
from pathlib import Path

from sparsetrain.base import files
from sparsetrain.base.locks import locked
from sparsetrain.config.composing import Composer
from sparsetrain.papers import outcomes, record_files
from sparsetrain.papers.claims import Paper, check_selectors, describe_stage
from sparsetrain.papers.estimates import Estimator
from sparsetrain.papers.overrides import Command, describe_job
from sparsetrain.papers.parts import Part
from sparsetrain.papers.progress import JobProgress, loses_nothing
from sparsetrain.papers.recipes import recipe_digest
from sparsetrain.papers.record import Record, counted
from sparsetrain.sweeps.planning import PlannedJob
from sparsetrain.sweeps.whole_sweep import Sweep

#: In the sweep's folder: the checksum of the record that was last written from there.
_LAST_WRITTEN = ".record-written"


class Reproduction:
    """The constructor checks the whole sweep, so that no later part can turn out to be wrong."""

    def __init__(self, command: Command, paper: Paper, folder: Path, composer: Composer) -> None:
        self._command, self._folder, self._composer = command, folder, composer
        self.sweep = Sweep(command.of_sweep, composer)
        self.paper = paper.for_task(self.sweep.jobs[0].reservation.measures)
        self._is_changed = bool(command.changes)
        if not self._is_changed:  # A shortened sweep may well lack a claim's stage.
            jobs = [
                (describe_job(j.overrides, j.config["seed"]), j.stages) for j in self.sweep.jobs
            ]
            check_selectors(paper, [describe_stage(job, s) for job, own in jobs for s in own])
        self._earlier, self._jobs = self._read_progress()

    def jobs_for(self, part: Part) -> list[PlannedJob]:
        """The jobs whose folders the part needs, finished or not."""
        return [job for progress in self._jobs if (job := progress.job_for(part)) is not None]

    def estimator(self) -> Estimator:
        runs = [job.run for job in self._jobs if job.run]
        return Estimator(runs, self.sweep.capacity(), self.sweep.groups)

    def notes(self, part: Part) -> list[str]:
        """What becomes of the record that is there."""
        notes, recorded = [], [job for job in self._jobs if job.is_from_record]
        repeated = sum(job.job_for(part) is not None for job in recorded)
        if taken := len(recorded) - repeated:
            notes.append(
                f"The values of {counted(taken, 'run')} come from the record in {self._folder}. To "
                "train them here, begin a record of your own with --results."
            )
        if repeated:
            notes.append(
                f"For {counted(repeated, 'run')}, the record in {self._folder} has stages whose "
                "weights are not here. They are trained again, and replace the recorded ones."
            )
        if reasons := list(dict.fromkeys(job.mismatch for job in self._jobs if job.mismatch)):
            notes.append(
                f"The record in {self._folder} has runs that were made with {' and '.join(reasons)}"
                ", so they do not count here."
            )
            if "other code" in reasons:
                notes.append("If that cannot change a result, add on_code_change=keep.")
        if self._earlier is not None and not any(job.recorded.has_outcome for job in self._jobs):
            notes.append(
                f"The record in {self._folder} is of other runs. It stays until the runs here "
                "have all its stages."
            )
        return notes

    def check_can_record(self, part: Part) -> None:
        """Refuse before training if the record would then replace a file of the user's."""
        if self._is_changed:
            return
        left = {job.folder: job.stages for job in self.jobs_for(part)}
        will_be_complete = all(
            {*job.attempt.stages, *left.get(job.job.folder, ())} >= job.job.stages.keys()
            for job in self._jobs
        )
        if self._earlier is None or self._is_continued(self._earlier) or will_be_complete:
            record_files.check_is_free(self._folder)

    def write_record(self) -> tuple[Record, list[str]] | None:
        """Record all that has run by now, if anything has. Returns that, and where it went."""
        home = self.sweep.home
        if not any(job.attempt.has_outcome for job in self._read_progress()[1]):
            return None
        recipe = None if self._is_changed else recipe_digest(self._command.name, self._composer)
        home.mkdir(parents=True, exist_ok=True)
        with locked(home / ".record.lock"):  # Another part may end at the same time.
            earlier, jobs = self._read_progress()
            outcome = outcomes.from_runs(self._command, self.paper, jobs, recipe)
            record, folder, notes = outcome.record, self._folder, []
            if record.changes:
                folder = home / "shortened"
            elif not loses_nothing(record, earlier):
                folder = home / "partial"
                notes.append(
                    f"The record in {self._folder} has results that this one lacks. It stays as "
                    "it is until this one has them all."
                )
            record_files.write_record(folder, record, self.paper, outcome.table, outcome.plot)
            if folder == self._folder:
                record_files.remove_record(home / "partial")
                files.write_text(home / _LAST_WRITTEN, self._checksum())
        return record, [*notes, f"The record is in {folder}"]

    def _read_progress(self) -> tuple[Record | None, list[JobProgress]]:
        earlier = None if self._is_changed else record_files.record_in(self._folder)
        if earlier is not None and self._is_continued(earlier):
            jobs = [JobProgress(job, self.paper, earlier) for job in self.sweep.jobs]
            if earlier.unfinished or not any(job.mismatch for job in jobs):
                return earlier, jobs
        return earlier, [
            JobProgress(job, self.paper, earlier, lends=False) for job in self.sweep.jobs
        ]

    def _is_continued(self, earlier: Record) -> bool:
        """A complete record is there to be repeated, unless it was written from this folder."""
        note = self.sweep.home / _LAST_WRITTEN
        is_own = note.is_file() and note.read_bytes() == self._checksum().encode()
        return bool(earlier.unfinished) or is_own

    def _checksum(self) -> str:
        return hashlib.sha256((self._folder / "values.json").read_bytes()).hexdigest()
