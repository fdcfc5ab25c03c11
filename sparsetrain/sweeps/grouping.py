"""Which of a sweep's jobs share a process, and how many of them train at a time."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sparsetrain.config.consent import needing_consent
from sparsetrain.data.dataset import Dataset
from sparsetrain.errors import UsageError
from sparsetrain.job.footprint import Footprint
from sparsetrain.job.job import Job
from sparsetrain.training import compiling

SIDE_BY_SIDE = "side_by_side"
#: More runs than this on one GPU gain almost nothing.
USUAL_COUNT = 4
_MOST_RUNS = 256
_GIB = 2**30
#: A step with more than either keeps a GPU busy by itself.
_MOST_ACTIVATIONS, _MOST_WEIGHTS = 2 * _GIB, _GIB // 2
#: Weights, their gradients, two moments of the optimizer, masks and scores, and a copy to evaluate.
_COPIES_OF_WEIGHTS = 6
#: A replayed step keeps its activations for good, beside those of the eager steps between.
_COPIES_OF_ACTIVATIONS = 2
#: For each stream, the workspaces of cuBLAS and cuDNN and the batches of an evaluation.
_WORKSPACE = _GIB // 2
_USABLE_SHARE = 0.8
#: The keys of `train` that `hardware.configured` reads, and so sets for a whole process.
_SWITCHES = ("tf32", "deterministic", "precision", "compile")


@dataclass(frozen=True)
class Sharing:
    """The terms on which a job shares a process. By default it does not."""

    most: int = 1
    """The runs that may train at a time, with this one."""
    family: str = ""
    """Only jobs that agree in this can share."""
    memory: int | None = None
    """The bytes of a GPU that it needs. With None, `most` is the user's choice and holds anyway."""
    obstacle: str | None = None
    """Why it runs alone although the user has asked for more."""


@dataclass(frozen=True)
class Group:
    """Jobs that one process runs, by their numbers. It goes by the number of its first."""

    own: list[int]
    common: Sequence[int] = ()
    """Further jobs. Whichever group of their family first has a free place takes the next."""

    @property
    def jobs(self) -> list[int]:
        return [*self.own, *self.common]


def asked_count(section: Mapping[str, Any]) -> int | None:
    """The launcher's `side_by_side`, or None if that is left to us."""
    if (count := section.get(SIDE_BY_SIDE)) in (None, "auto"):
        return None
    if type(count) is not int or not 1 <= count <= _MOST_RUNS:
        raise UsageError(
            f"launcher.side_by_side is the number of runs that share a process, from 1 to "
            f"{_MOST_RUNS}, or auto. It cannot be {count!r}."
        )
    return count


def memory_needed(footprint: Footprint, has_teacher: bool = False) -> int | None:
    """The bytes of a GPU to allow for a run, or None if it would gain nothing from sharing one."""
    is_large = footprint.activations > _MOST_ACTIVATIONS or footprint.weights > _MOST_WEIGHTS
    if is_large or footprint.data is None:
        return None
    model = _COPIES_OF_WEIGHTS * footprint.weights + _COPIES_OF_ACTIVATIONS * footprint.activations
    return model * (2 if has_teacher else 1) + footprint.data + _WORKSPACE


def count_that_fits(most: int, needed: int, free: int) -> int:
    """How many runs that each need so many bytes may share a GPU with so many free."""
    return max(1, min(most, int(_USABLE_SHARE * free) // needed))


def sharing_of(
    job: Job, data: Dataset, asked: int | None, measure: Callable[[], Footprint]
) -> Sharing:
    """With `asked` None, the terms for a CUDA device. Only then is the job's size measured."""
    config, settings = job.config, job.recipe.settings
    if obstacle := _obstacle(job, data):
        return Sharing(obstacle=obstacle if asked else None)
    shared = [config["device"], config["threads"], *(config["train"][key] for key in _SWITCHES)]
    if settings.compile:  # Other graphs would use up the recompilations that PyTorch allows.
        shared += [job.method.narrows_to, *(config[k] for k in ("model", "data", "task", "train"))]
    family = json.dumps(shared, sort_keys=True)
    if asked is not None:
        return Sharing(asked, family)
    if needing_consent(config):  # A user's module may keep a state, which the runs would share.
        return Sharing()
    memory = memory_needed(measure(), has_teacher=config["distill"]["teacher"] is not None)
    return Sharing() if memory is None else Sharing(USUAL_COUNT, family, memory)


def _obstacle(job: Job, data: Dataset) -> str | None:
    settings = job.recipe.settings
    if {"WANDB_SWEEP_ID", "WANDB_RUN_ID"} <= os.environ.keys() and job.wandb.mode != "disabled":
        return "a wandb agent has made only one run"
    if not settings.compile:
        return None
    if not compiling.is_shareable(settings, job.method.keeps_pruned_values):
        return (
            f"train.compile={str(settings.compile).lower()} compiles this method for one run only"
        )
    if data.test.input_kind not in ("images", "features", "tokens"):
        return "train.compile compiles for each shape of batch, and those of this data vary"
    return None


def grouped(terms: Sequence[Sharing], devices: int, most_processes: int | None) -> list[Group]:
    """Deal the jobs out, first so that all `devices` have work, and then up to each job's `most`.

    A family has no more groups than `most_processes` can run at once. Its other jobs are common.
    """
    groups = [Group([number]) for number, sharing in enumerate(terms) if sharing.most == 1]
    families: dict[str, list[int]] = {}
    for number, sharing in enumerate(terms):
        if sharing.most > 1:
            families.setdefault(sharing.family, []).append(number)
    for jobs in families.values():
        most = terms[jobs[0]].most
        wanted = max(math.ceil(len(jobs) / most), math.ceil(devices * len(jobs) / len(terms)))
        count = min(wanted, len(jobs), most_processes or len(jobs))
        dealt, common = jobs[: count * most], jobs[count * most :]
        groups += [Group(dealt[first::count], common) for first in range(count)]
    return sorted(groups, key=lambda group: group.own[0])
