"""How long the stages that remain will take, by what has been measured on the device."""

import functools
import gc
import heapq
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, cast

import torch
from joblib.externals.loky import ProcessPoolExecutor

from sparsetrain.base import secrets
from sparsetrain.cli.messages import explain, is_under_torchrun, printable
from sparsetrain.errors import UsageError, described
from sparsetrain.experiments.kinds import experiment_of
from sparsetrain.experiments.lottery import LotterySettings, stage_name
from sparsetrain.papers.record import counted
from sparsetrain.papers.timing import Pace, time_job
from sparsetrain.records import provenance
from sparsetrain.records.identity import Identity
from sparsetrain.records.saved_run import Run
from sparsetrain.sweeps.grouping import Group
from sparsetrain.sweeps.launchers import Capacity
from sparsetrain.sweeps.planning import PlannedJob
from sparsetrain.training.hardware import choose_device
from sparsetrain.training.settings import TrainSettings

#: A stage that has come less far has spent much of its time on warming up.
_FEWEST_LOGGED_STEPS = 100


class NoEstimateError(Exception):
    """Nothing has been measured, and nothing can be. The message says why."""


@dataclass(frozen=True)
class _Basis:
    """What the stages of one experiment take."""

    source: str
    pace: Pace
    """For a stage that no seed has finished."""
    stage_seconds: dict[str, float]
    is_lower_bound: bool = False


class Estimator(ExitStack):
    """It measures an experiment once for all of its seeds. Close it before any job starts."""

    def __init__(
        self,
        runs: Sequence[Run],
        capacity: Capacity,
        groups: Callable[[Sequence[PlannedJob]], list[Group]],
    ) -> None:
        super().__init__()
        self._groups = groups
        self._runs, self._capacity = {run.folder: run for run in runs}, capacity
        self._logged = {run.folder: _logged(run) for run in runs}
        self._bases: dict[tuple[str, int, bool], _Basis] = {}

    def left(self, job: PlannedJob) -> dict[str, int]:
        """The steps that are left of each unfinished stage."""
        if (run := self._runs.get(job.folder)) is None:
            return dict(job.stages)
        done = {stage: steps for stage, (steps, _) in self._logged[job.folder].items()}
        return {s: max(job.stages[s] - done.get(s, 0), 0) for s in run.missing(job.stages)}

    def seconds(self, jobs: Sequence[PlannedJob]) -> float:
        """The time until the last of these unfinished jobs has ended."""
        groups = self._groups(jobs)
        own = [self._seconds_of(job, n) for job, n in zip(jobs, _company(groups), strict=True)]
        totals = [sum(own[number] for number in group.own) for group in groups]
        for number in dict.fromkeys(number for group in groups for number in group.common):
            takers = [place for place, group in enumerate(groups) if number in group.common]
            totals[min(takers, key=totals.__getitem__)] += own[number]
        return makespan(totals, self._capacity.workers)

    def summary(self, jobs: Sequence[PlannedJob]) -> str:
        """The estimate for these unfinished jobs, and what it rests on."""
        left, capacity = [self.left(job) for job in jobs], self._capacity
        steps = counted(sum(sum(stages.values()) for stages in left), "step")
        work = f"{steps} in {counted(sum(map(len, left)), 'stage')} of {counted(len(jobs), 'run')}"
        try:
            time = as_duration(self.seconds(jobs))
        except NoEstimateError as reason:
            return f"To run: {work}. There is no estimate of the time, since {reason}"
        company = _company(groups := self._groups(jobs))
        workers = counted(min(capacity.workers, len(groups)), "worker")
        if capacity.ranks > 1:
            workers += f" of {capacity.ranks} ranks"
        if max(company) > 1:
            workers += f", with up to {max(company)} runs side by side on each"
        bases = list(map(self._basis, jobs, company))
        sources = dict.fromkeys(basis.source for basis in bases)
        qualifier = "at least" if any(basis.is_lower_bound for basis in bases) else "about"
        queue = "" if capacity.on_this_machine else "the wait in the queue, "
        return (
            f"Estimate: {qualifier} {time} for {work}, on {workers}. It rests on "
            f"{' and on '.join(sources)}. A stage that has not been measured counts at the pace of "
            f"one that has. Not counted: {queue}starting the jobs, compiling, pruning before "
            "training, callbacks, interpolations and reports."
        )

    def _seconds_of(self, job: PlannedJob, together: int) -> float:
        """The job's share of its worker's time."""
        basis, total = self._basis(job, together), 0.0
        for stage, steps in self.left(job).items():
            if stage in basis.stage_seconds:
                share = steps / job.stages[stage] if job.stages[stage] else 1
                total += basis.stage_seconds[stage] * share
            else:
                total += basis.pace.step_seconds * steps + basis.pace.stage_seconds
        return total

    def _basis(self, job: PlannedJob, together: int) -> _Basis:
        if _device_here(job, self._capacity) == torch.device("cpu"):
            together = 1  # On a CPU the runs only take turns, and none overlaps another.
        # A job of one stage has no pruned round timed.
        key = job.reservation.identity.experiment, together, len(job.stages) > 1
        if key not in self._bases:
            self._bases[key] = self._from_runs(job, together) or self._from_timing(job, together)
        return self._bases[key]

    def _from_runs(self, job: PlannedJob, together: int) -> _Basis | None:
        runs = [run for run in self._runs.values() if self._is_comparable(run, job, together)]
        times: dict[str, list[float]] = {}
        lengths, begun = {}, []
        for run in runs:  # A stage's time includes the turns of the runs beside it.
            sharing = run.config["environment"]["side_by_side"]
            for stage, result in run.stages.items():
                if result.get("wall_seconds"):
                    lengths[stage] = result["steps"]
                    times.setdefault(stage, []).append(result["wall_seconds"] / sharing)
            for steps, seconds in self._logged[run.folder].values():
                if steps >= _FEWEST_LOGGED_STEPS and seconds:
                    begun.append(seconds / steps / sharing)
        means = {stage: statistics.fmean(own) for stage, own in times.items()}
        # The last of these is the nearest in sparsity to the rounds that are yet to come.
        paces = [means[stage] / lengths[stage] for stage in means if lengths[stage]] or begun
        if not paces and not means.keys() >= job.stages.keys():
            return None
        hardware = ", ".join(dict.fromkeys(run.config["environment"]["hardware"] for run in runs))
        untrained = [means[stage] for stage in means if not lengths[stage]]
        pace = Pace(paces[-1] if paces else 0.0, max(untrained, default=0.0))
        return _Basis(f"the times of earlier runs on {hardware}", pace, means)

    def _is_comparable(self, run: Run, job: PlannedJob, together: int) -> bool:
        """Whether the run is of the job's experiment, and was trained as the job will be."""
        environment, capacity = run.config["environment"], self._capacity
        if (
            Identity(run.config).experiment != job.reservation.identity.experiment
            or run.config["train"] != job.config["train"]
            or environment["ranks"] != capacity.ranks
            or isinstance(environment["side_by_side"], list)  # Its company has changed.
            or is_under_torchrun()
        ):
            return False
        if (device := _device_here(job, capacity)) is None:
            return True  # The summary names the hardware that the run had.
        if environment["hardware"] != _hardware(device):
            return False
        if device.type != "cpu":
            return bool(environment["side_by_side"] == together)
        threads = job.config["threads"] or capacity.threads or torch.get_num_threads()
        return bool(environment["threads"] == threads)

    def _from_timing(self, job: PlannedJob, together: int) -> _Basis:
        capacity = self._capacity
        if (device := _device_here(job, capacity)) is None or is_under_torchrun():
            raise NoEstimateError(
                "nothing can be timed from here. Run --estimate with the default launcher, on a "
                "machine like those of the jobs."
            )

        def timed(sparsity: float | None) -> Pace:
            arguments = (job.config, capacity.threads, capacity.ranks, together, sparsity)
            try:
                if device.type != "cpu" and not capacity.is_this_process:
                    return cast(Pace, self._other_process.submit(time_job, *arguments).result())
                return time_job(*arguments)
            except Exception as error:  # An estimate stops no sweep. A real fault stops its job.
                reason = printable(explain(error) or described(error))
                raise NoEstimateError(f"the timing of {job.label} failed: {reason}") from None
            finally:
                gc.collect()  # Hooks tie a model to its optimizer in cycles, which hold its memory.

        shared = f", shared evenly by {capacity.ranks} ranks" if capacity.ranks > 1 else ""
        source = f"a short timing of real steps on {_hardware(device)}{shared}"
        pace, lottery = timed(None), experiment_of(job.config)
        if not any(job.stages.values()):  # Its time goes into pruning, which is not timed.
            return _Basis(f"a timing of evaluation alone on {_hardware(device)}", pace, {}, True)
        if not (isinstance(lottery, LotterySettings) and any([*job.stages.values()][1:])):
            return _Basis(source, pace, {})
        # Masks change the time of a step, so the middle round stands for the pruned ones.
        dense = pace.step_seconds * job.stages[stage_name(0)] + pace.stage_seconds
        middle = 1 - (1 - lottery.rate) ** ((lottery.rounds + 1) / 2)
        return _Basis(source, timed(middle), {stage_name(0): dense})

    @functools.cached_property
    def _other_process(self) -> Any:
        """A process that has used a GPU holds some of its memory for good, which workers need."""
        return self.enter_context(ProcessPoolExecutor(1, env=secrets.typed))


def _company(groups: Sequence[Group]) -> list[int]:
    """For each job, how many runs will train side by side in its process."""
    sizes = {number: len(group.own) for group in groups for number in group.jobs}
    return [sizes[number] for number in sorted(sizes)]


def makespan(seconds: Sequence[float], workers: int) -> float:
    """When the last job ends, if each in its turn goes to the first worker that is free."""
    ends = [0.0] * min(workers, len(seconds))
    for own in seconds:
        heapq.heapreplace(ends, ends[0] + own)
    return max(ends, default=0.0)


def as_duration(seconds: float) -> str:
    """To about two digits, which is all that an estimate has."""
    for unit, size in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if (count := seconds / size) >= 2:
            return f"{count:.1f} {unit}" if count < 10 else f"{count:,.0f} {unit}"
    return f"{max(seconds, 1):.0f} s"


def _device_here(job: PlannedJob, capacity: Capacity) -> torch.device | None:
    return choose_device(job.config["device"]) if capacity.on_this_machine else None


@functools.cache
def _hardware(device: torch.device) -> str:
    return str(provenance.environment(device, TrainSettings())["hardware"])


def _logged(run: Run) -> dict[str, tuple[int, float | None]]:
    """The steps and the seconds that each begun and unfinished stage has behind it."""
    logged, totals = {}, [result["total_steps"] for result in run.stages.values()]
    with suppress(UsageError, OSError):  # Its job will name the damage.
        for row in () if run.finished else run.rows():
            if row["stage"] not in run.stages:
                # A later round begins at the rewind step. Its total goes on from its parent's.
                earlier = [total for total in totals if total < row["total_step"]]
                steps = row["total_step"] - max(earlier) if earlier else row["step"]
                logged[row["stage"]] = steps, row.get("wall_seconds")
    return logged
