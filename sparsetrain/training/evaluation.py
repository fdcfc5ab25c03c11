"""A task's scores over a whole split."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsetrain.base import ranks
from sparsetrain.base.accelerators import widest_float
from sparsetrain.base.out_of_memory import if_memory_runs_out
from sparsetrain.data.dataset import Batch, Split
from sparsetrain.errors import Interrupted, UsageError, warn
from sparsetrain.tasks.protocol import Evaluator, Sums, Task
from sparsetrain.training.batching import evaluation_data
from sparsetrain.training.interruptions import received_signal

#: An evaluation that has run for this long is given up if a signal has come. torchrun kills its
#: ranks 30 seconds after a signal, and the checkpoint needs most of that.
_PATIENCE_SECONDS = 3
BatchSums = Callable[[Evaluator, Batch], Mapping[str, Any]]


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, float]
    """The scores that are single numbers. Any that is not finite is left out, so a report knows it
    as a measure of the task that an evaluated split has no value for."""
    details: dict[str, list[Any]]
    """The scores that are lists, such as one for each class. Only a stage's result has them."""
    has_diverged: bool
    """Whether the model's outputs were not finite, as opposed to a ratio such as 0/0."""


@torch.no_grad()
@if_memory_runs_out("That was in evaluation. Lower train.eval_batch_size.")
def evaluate(task: Task, batch_sums: BatchSums, split: Split, batch_size: int) -> Evaluation:
    """Score a whole split, of which each rank takes a share.

    Raises `Interrupted` on all ranks if a signal has come and the evaluation is taking long.
    """
    evaluator, count, signal = task.evaluator(), 0, 0
    deadline = time.monotonic() + _PATIENCE_SECONDS
    totals: dict[str, Tensor] = {}
    for batch in evaluation_data(split, batch_size):
        if time.monotonic() > deadline and (signal := received_signal()):
            break
        count += task.count(batch)
        for key, value in batch_sums(evaluator, batch).items():
            value = torch.as_tensor(value)
            totals[key] = totals.get(key, 0) + value.to(widest_float(value.device))
    if signal := max(ranks.gathered(signal)):
        raise Interrupted(signal)
    own = {"count": torch.tensor(count), **totals}
    sums: dict[str, Tensor] = {}
    # They are gathered and not reduced, since a rank may have had no batch at all.
    for of_rank in ranks.gathered({key: total.cpu().double() for key, total in own.items()}):
        sums |= {key: sums.get(key, 0) + total for key, total in of_rank.items()}
    values = checked_scores(task, evaluator, sums)
    numbers = {key: value for key, value in values.items() if isinstance(value, int | float)}
    finite = {key: value for key, value in numbers.items() if math.isfinite(value)}
    has_diverged = not all(total.isfinite().all() for total in sums.values())
    if len(finite) < len(numbers) and not has_diverged:
        names = ", ".join(key for key in numbers if key not in finite)
        warn(f"{names} is not finite (NaN or inf), and is left out.")
    return Evaluation(
        finite | {"examples": len(split)},
        {key: without_nan(value) for key, value in values.items() if isinstance(value, list)},
        has_diverged,
    )


def checked_scores(task: Task, evaluator: Evaluator, sums: Sums) -> dict[str, Any]:
    """Turn the totals into scores, and check that each of the task's measures is among them."""
    values = {key: as_plain(value) for key, value in evaluator.scores(sums).items()}
    numbers = [key for key, value in values.items() if isinstance(value, int | float)]
    if lacking := [measure.key for measure in task.measures if measure.key not in numbers]:
        raise UsageError(
            f"The task declares the measure {lacking[0]!r}, but its evaluator gives a single "
            f"number only for: {', '.join(numbers) or 'nothing'}."
        )
    return values


def as_plain(value: Any) -> Any:
    """Convert the values of PyTorch and NumPy to Python's own numbers and lists."""
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, list):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
