"""How far a paper has come, by its run folders and by a record that was begun elsewhere.

A run's values are taken whole from one of the two, since a claim may compare its stages. A record
that is complete, or is of other code or data, lends none: it is replaced whole, or not at all.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import dropwhile
from typing import Any

from sparsetrain.analysis.groups import has_number
from sparsetrain.base.measures import Measure, by_recorded_key
from sparsetrain.cli.messages import is_under_torchrun
from sparsetrain.errors import UsageError, suggest
from sparsetrain.papers.claims import CLAIMABLE, LAYER_MEASURES, Paper, describe_stage
from sparsetrain.papers.overrides import Command, describe_job
from sparsetrain.papers.parts import Part, narrowed
from sparsetrain.papers.record import Record, RecordedRun
from sparsetrain.records.identity import digest_of
from sparsetrain.records.run_folder import Result
from sparsetrain.records.saved_run import Run, load_run
from sparsetrain.records.sources import Sources
from sparsetrain.sweeps.planning import PlannedJob


@dataclass(frozen=True)
class Attempt:
    """What one run of a job has given, in its folder or in a record."""

    rows: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The values of each finished stage, by its name."""
    skipped: Sequence[str] = ()
    code: Sequence[str] = ()
    environments: Sequence[dict[str, Any]] = ()
    diverged: bool = False
    replaced: bool = False

    @property
    def stages(self) -> set[str]:
        """The stages that need not run."""
        return {*self.rows, *self.skipped}

    @property
    def has_outcome(self) -> bool:
        return bool(self.rows) or self.diverged

    def agrees_with(self, earlier: "Attempt") -> bool:
        """Whether it has every outcome of `earlier`, and so is taken for the same run."""
        return (self.diverged or not earlier.diverged) and all(
            # A claim that has been added since may have brought another measure.
            stage in self.rows and all(self.rows[stage].get(k, v) == v for k, v in row.items())
            for stage, row in earlier.rows.items()
        )

    def contradicts(self, earlier: "Attempt") -> bool:
        """Whether it came out otherwise. To have come less far, or further, is no other outcome."""
        for stopped, other in ((self, earlier), (earlier, self)):
            if stopped.diverged and other.rows.keys() > stopped.rows.keys():
                return True
        return any(
            self.rows.get(stage, {}).get(key, value) != value
            for stage, row in earlier.rows.items()
            for key, value in row.items()
        )

    def replacing(self, earlier: "Attempt") -> "Attempt":
        return replace(self, replaced=earlier.replaced or self.contradicts(earlier))

    def succeeding(self, earlier: "Attempt") -> "Attempt":
        """This attempt, with what must not be forgotten of the recorded one that it replaces.

        A folder knows only the code and the environment that it was last run with.
        """
        if not self.agrees_with(earlier):
            return self.replacing(earlier)
        code, environments = self.code, self.environments
        if self.rows.keys() != earlier.rows.keys():
            code = _distinct([*earlier.code, *code])
            environments = _distinct([*earlier.environments, *environments])
        elif environments[0] in earlier.environments:
            code, environments = earlier.code, earlier.environments
        return replace(self.replacing(earlier), code=code, environments=environments)


class JobProgress:
    """One job of the whole sweep, with its folder's run and its entry in the earlier record."""

    def __init__(
        self, job: PlannedJob, paper: Paper, earlier: Record | None, lends: bool = True
    ) -> None:
        """Unless the earlier record `lends` its runs, it only shows whether they are replaced."""
        self.job, reservation = job, job.reservation
        self.description = describe_job(job.overrides, job.config["seed"])
        self.identity = digest_of(
            {"run": reservation.identity.digest, "data": reservation.sources.data}
        )
        self.run: Run | None = None
        with suppress(UsageError, OSError):  # It is new, or its own job will name the damage.
            self.run = load_run(job.folder)
        self.here = Attempt() if self.run is None else self._in_folder(self.run, paper)
        self._earlier, has_same_inputs = self._in_record(earlier)
        self.recorded = self._earlier if lends else Attempt()
        #: Why the recorded run may not be set beside the runs of this command.
        self.mismatch: str | None = None
        if not self.here.agrees_with(self.recorded):
            has_same_code = _code_digest(reservation.sources) in self.recorded.code
            if not has_same_inputs:
                self.mismatch = "other data or settings"
            elif not has_same_code and reservation.on_code_change != "keep":
                self.mismatch = "other code"
            elif _lacks_a_layer(self.recorded, paper):
                self.mismatch = "claims on other layers"

    @property
    def is_from_record(self) -> bool:
        """Whether the earlier record has results of this job that its folder lacks."""
        if self.mismatch or not self.recorded.has_outcome:
            return False
        is_overtaken = self.here.diverged or self.here.rows.keys() > self.recorded.rows.keys()
        is_ahead = self.recorded.diverged and not is_overtaken
        return is_ahead or not self.recorded.rows.keys() <= self.here.rows.keys()

    @property
    def attempt(self) -> Attempt:
        """What the new record has of this job."""
        if self.is_from_record:
            return self.recorded
        if not self.here.has_outcome:
            return self.here
        if self.recorded.has_outcome:
            return self.here.succeeding(self.recorded)
        return self.here.replacing(self._earlier)

    def job_for(self, part: Part) -> PlannedJob | None:
        """The job as far as the part needs it, or None if it needs nothing of the job's folder."""
        wanted = set(part.stages_of(self.description, self.job.stages))
        if is_under_torchrun():  # Ranks must choose alike, and they need not share a disk.
            return narrowed(self.job, wanted) if wanted else None
        is_being_redone = self.run is not None and not self.job.folder.has_records()
        is_recorded = self.is_from_record and wanted <= self.recorded.stages
        if not wanted or (is_recorded and not is_being_redone):
            return None
        # A record has no weights. To go beyond it, the run repeats its stages, and replaces them.
        recorded = self.recorded.rows if self.is_from_record else ()
        return narrowed(self.job, {*wanted, *recorded, *self.here.stages})

    def _in_folder(self, run: Run, paper: Paper) -> Attempt:
        measures = self.job.reservation.measures
        rows = {
            stage: describe_stage(self.description, stage) | _numbers(paper, measures, result)
            for stage in self.job.stages
            if (result := run.stages.get(stage)) is not None
        }
        # A lottery that has ended early also skips the rounds that no part has asked for yet.
        ended = run.config["skipped_stages"]
        skipped = list(dropwhile(lambda stage: stage not in ended, self.job.stages))
        if not (rows or run.diverged):
            return Attempt()
        code = _code_digest(Sources.of(run.config))
        environment = _without(run.config["environment"], "side_by_side")  # It changes no result.
        return Attempt(rows, skipped, [code], [environment], run.diverged)

    def _in_record(self, record: Record | None) -> tuple[Attempt, bool]:
        """The recorded attempt, and whether it had this job's settings and data."""
        if record is None:
            return Attempt(), True
        if not record.runs:  # It is from before records listed their runs.
            own = [row for row in record.values if self.description.items() <= row.items()]
            rows = {row["stage"]: row for row in own}
            return Attempt(rows if len(rows) == len(own) else {}), False
        same = [n for n, run in enumerate(record.runs) if run.identity == self.identity]
        namesakes = [n for n, run in enumerate(record.runs) if run.job == self.description]
        if not (places := same or namesakes):
            return Attempt(), True
        run = record.runs[places[0]]
        rows = {  # The sweep's file may have come to name the same run by other overrides.
            row["stage"]: describe_stage(self.description, row["stage"])
            | _without(row, "run", *run.job)
            for row in record.rows_of(places[0])
        }
        environments = [record.environments[place] for place in run.environments]
        attempt = Attempt(rows, run.skipped, run.code, environments, run.diverged, run.replaced)
        return attempt, bool(same)


def gather_record(
    command: Command, paper: Paper, jobs: Sequence[JobProgress], recipe: str | None
) -> Record:
    """The record of all that has run so far, whichever part was asked for last."""
    attempts = [job.attempt for job in jobs]
    environments = _distinct([own for attempt in attempts for own in attempt.environments])
    runs = [
        RecordedRun(
            job.description,
            job.identity,
            [stage for stage in job.job.stages if stage not in attempt.stages],
            list(attempt.skipped),
            list(attempt.code),
            [environments.index(own) for own in attempt.environments],
            attempt.diverged,
            attempt.replaced,
        )
        for job, attempt in zip(jobs, attempts, strict=True)
    ]
    values = [
        row | {"run": index}
        for index, attempt in enumerate(attempts)
        for row in attempt.rows.values()
    ]
    results = [result for job in jobs if job.run for result in job.run.stages.values()]
    changes = command.changes + [
        f"{result['test_examples']:,} of {paper.test_examples:,} test examples"
        for result in results
        if paper.test_examples not in (None, result["test_examples"])
    ]
    measures = [asdict(measure) for measure in jobs[0].job.reservation.measures]
    return Record(command.line, _distinct(changes), environments, measures, values, runs, recipe)


def loses_nothing(record: Record, earlier: Record | None) -> bool:
    """Whether `record` is complete, or has an outcome for each stage that `earlier` has one for."""
    if earlier is None or not record.unfinished:
        return True
    return bool(earlier.runs) and all(
        outcome in _outcomes(record) for outcome in _outcomes(earlier)
    )


def _outcomes(record: Record) -> list[dict[str, Any]]:
    """Each stage that has a result, or in which its run diverged."""
    finished = [(record.runs[row["run"]], row["stage"]) for row in record.values]
    diverged = [(run, run.remaining[0]) for run in record.unfinished if run.diverged]
    return [describe_stage(run.job, stage) for run, stage in (*finished, *diverged)]


def _lacks_a_layer(attempt: Attempt, paper: Paper) -> bool:
    """A record has values only of those layers that were claimed when it was written."""
    return any(
        claim.layer and claim.needs(row) and claim.key not in row
        for claim in paper.claims
        for row in attempt.rows.values()
    )


def _numbers(paper: Paper, measures: Sequence[Measure], result: Result) -> dict[str, float]:
    """What a record keeps of a stage's entry: all that a claim may yet name, except of layers."""
    keys = (*by_recorded_key(measures), *CLAIMABLE)
    numbers = {key: result[key] for key in keys if has_number(result, key)}
    layers = result["layers"]
    for claim in paper.claims:
        if claim.layer is None:
            continue
        if claim.layer not in layers:
            raise UsageError(f"There is no layer {claim.layer!r}. {suggest(claim.layer, layers)}")
        with suppress(KeyError):  # Paths are not traced through attention or recurrence.
            numbers[claim.key] = LAYER_MEASURES[str(claim.measure)](layers[claim.layer])
    return numbers


def _code_digest(sources: Sources | None) -> str:
    return "unknown" if sources is None else digest_of(_without(asdict(sources), "data"))


def _without(mapping: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if name not in keys}


def _distinct(items: Sequence[Any]) -> list[Any]:
    return [item for place, item in enumerate(items) if item not in items[:place]]
