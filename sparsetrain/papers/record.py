"""The record of a reproduction: each seed's values, which runs made them, and what remains."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sparsetrain.base.measures import Measure
from sparsetrain.papers.claims import Claim, Paper, Verdict, describe_stage, judge


@dataclass(frozen=True)
class RecordedRun:
    """One job of the paper's sweep, whether it has run or not."""

    job: dict[str, Any]
    """Its overrides by key, and its seed."""
    identity: str
    """A digest of its settings and data."""
    remaining: list[str]
    """The stages that have yet to run."""
    skipped: list[str]
    """The rounds that a lottery left out, having nothing more to prune."""
    code: list[str]
    """A digest of each version of the code that has trained it."""
    environments: list[int]
    """Where it was trained, as places in the record's `environments`."""
    diverged: bool
    replaced: bool
    """Whether an earlier attempt at it was recorded, and came out otherwise."""

    @property
    def seed(self) -> int:
        return int(self.job["seed"])


@dataclass(frozen=True)
class Latency:
    """What one batch takes in a run's last network."""

    run: int
    """Its place in the record's `runs`."""
    parameters: int
    flops: float
    """Those of one example, where the zeros that the network still stores count."""
    seconds: float
    threads: int


@dataclass(frozen=True)
class Record:
    command: str
    """That of the whole sweep, with `PATH` for each path but a local `--config-dir`."""
    changes: list[str]
    """How the run departs from the paper's sweep. With any, it is no reproduction."""
    environments: list[dict[str, Any]]
    measures: list[dict[str, Any]]
    """The measures of the runs' task."""
    values: list[dict[str, Any]]
    """If the record lists its runs, each row's `run` is a place in that list.

    A layer's numbers have keys of the form `LAYER/MEASURE`.
    """
    runs: list[RecordedRun]
    """A record with none, such as one of counted FLOPs, is complete."""
    recipe: str | None = None
    """The `recipe_digest` of the paper's sweep as it was run, if that is known."""
    latencies: Sequence[Latency] = ()

    @property
    def task_measures(self) -> Sequence[Measure]:
        return tuple(Measure(**measure) for measure in self.measures)

    @property
    def unfinished(self) -> list[RecordedRun]:
        return [run for run in self.runs if run.remaining]

    @property
    def still_to_run(self) -> list[RecordedRun]:
        return [run for run in self.unfinished if not run.diverged]

    def diverged_seeds(self, claim: Claim) -> set[int]:
        """The seeds whose run diverged before it had a stage that the claim needs."""
        return {
            run.seed
            for run in self.runs
            if run.diverged and any(claim.needs(describe_stage(run.job, s)) for s in run.remaining)
        }

    def rows_of(self, index: int) -> list[dict[str, Any]]:
        return [row for row in self.values if row["run"] == index]

    def verdicts(self, paper: Paper) -> list[Verdict]:
        remaining = [describe_stage(run.job, stage) for run in self.runs for stage in run.remaining]
        claims = paper.for_task(self.task_measures).claims
        return [judge(claim, self.values, remaining) for claim in claims]

    def outcome(self, paper: Paper) -> str:
        """The state of the reproduction, in one line."""
        if self.changes:
            return f"SHORTENED OR CHANGED, so no reproduction: {', '.join(self.changes)}"
        verdicts = self.verdicts(paper)
        held = sum(verdict.held for verdict in verdicts)
        if not self.unfinished:
            return f"{held} of {len(verdicts)} claims held" if verdicts else "run; no claims"
        facts = []
        if complete := sum(not verdict.open_seeds for verdict in verdicts):
            facts.append(f"{held} of {counted(complete, 'complete claim')} held")
        barred = {n for n, verdict in enumerate(verdicts, 1) if self.diverged_seeds(verdict.claim)}
        if numbers := {n for n, verdict in enumerate(verdicts, 1) if verdict.open_seeds} - barred:
            facts.append(f"{listed('claim', numbers)} open")
        if barred:
            facts.append(f"{listed('claim', barred)} not judged")
        diverged = [run for run in self.unfinished if run.diverged]
        for state, runs in (("diverged", diverged), ("unfinished", self.still_to_run)):
            if runs:
                seeds = listed("seed", {run.seed for run in runs})
                facts.append(f"{len(runs)} of {len(self.runs)} runs {state}, at {seeds}")
        return f"IN PART: {'; '.join(facts)}"

    def caveats(self) -> list[str]:
        """What a reader must know of how the runs came together."""
        notes = []
        if len(versions := {digest for run in self.runs for digest in run.code}) > 1:
            notes.append(f"These runs were made by {len(versions)} versions of the code.")
        if len(self.environments) > 1:
            first, *others = self.environments
            keys = dict.fromkeys(key for own in self.environments for key in own)
            differing = [key for key in keys if any(o.get(key) != first.get(key) for o in others)]
            notes.append(f"These runs differ in: {', '.join(differing)}.")
        for run in self.unfinished:
            if run.diverged:
                notes.append(
                    f"The run {self.label(run)} diverged in {run.remaining[0]}, so it has no "
                    "result from there on."
                )
        again = [self.label(run) for run in self.runs if run.replaced]
        if len(again) == 1:
            notes.append(
                f"The run {again[0]} was made again, in place of a recorded attempt that came out "
                "otherwise."
            )
        elif again:
            notes.append(
                "These runs were made again, in place of recorded attempts that came out "
                f"otherwise: {'; '.join(again)}."
            )
        return notes

    def label(self, run: RecordedRun, with_seed: bool = True) -> str:
        """The overrides that tell a run from the others."""
        return " ".join(
            f"{key}={value}"
            for key, value in run.job.items()
            if (with_seed if key == "seed" else any(r.job.get(key) != value for r in self.runs))
        )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(noun: str, numbers: Iterable[int]) -> str:
    """Such as `seed 0`, or `seeds 1, 2`."""
    ordered = sorted(numbers)
    return f"{noun}{'s' if len(ordered) > 1 else ''} {', '.join(map(str, ordered))}"
