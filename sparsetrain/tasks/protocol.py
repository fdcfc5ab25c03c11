"""What a task must have, and the check that a user's task has it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from sparsetrain.base.measures import Measure
from sparsetrain.data.dataset import Batch
from sparsetrain.errors import UsageError

Sums = Mapping[str, Tensor]
"""Totals over a whole split, in float64 on the CPU. `count` is the total of `Task.count`."""


def means(sums: Sums) -> dict[str, Any]:
    """Divide each total by the count of examples or tokens."""
    return {key: total / sums["count"] for key, total in sums.items() if key != "count"}


@dataclass(frozen=True)
class Evaluator:
    """Scores a split from sums, so that the result does not depend on batches or ranks.

    An evaluation calls `sums` on each batch, adds the results up by name, and passes the totals to
    `scores`. Among the totals, `count` is that of the task's examples or tokens.

    Args:
        sums: A function from the model and one batch to numbers or tensors by name.
        scores: A function from the totals to the measures by key. By default, each total is divided
            by `count`.

    Examples:
        >>> from sparsetrain.tasks import Evaluator
        >>> def sums(model, batch):
        ...     inputs, targets = batch
        ...     return {"error": (model(inputs) - targets).abs().sum()}
        >>> evaluator = Evaluator(sums)
        >>> totals = evaluator.sums(nn.Identity(), (torch.ones(4), torch.zeros(4)))
        >>> evaluator.scores({"count": torch.tensor(4), **totals})
        {'error': tensor(1.)}
    """

    sums: Callable[[nn.Module, Batch], Mapping[str, Tensor | float]]
    scores: Callable[[Sums], Mapping[str, Any]] = means


class Task(Protocol):
    """All that the trainer knows of a problem: its loss, and how a model is scored.

    Any object with these five members is a task. It has no parameters to train, and only it looks
    into a batch. Where a batch holds inputs and targets, a subclass of `Supervised` is shorter. A
    task may also have two more members.

    - `unit` is a plural noun for what it counts. By default that is `"examples"`.
    - `augmented(batch, seed, step)` returns a changed copy of each batch that is trained on.

    In a run, the constructor is given `data`, `input_shape` and `classes` if it has such arguments.
    A task is not checkpointed, so it must keep no state. The generators of torch, NumPy and Python
    are seeded at every step, so its random draws repeat after a resume. A measure that is NaN or
    infinite is left out of the results. If one of the evaluator's sums is, the run stops.

    Examples:
        >>> from sparsetrain.tasks import Evaluator, Measure
        >>> class Reconstruction:
        ...     measures = [Measure("error", higher_is_better=False)]
        ...     def example(self):
        ...         return torch.zeros(1, 8)
        ...     def count(self, batch):
        ...         return len(batch)
        ...     def loss(self, model, batch):
        ...         return (model(batch) - batch).square().mean(1).sum()
        ...     def evaluator(self):
        ...         return Evaluator(lambda model, batch: {"error": self.loss(model, batch)})
        >>> Reconstruction().loss(nn.ReLU(), -torch.ones(3, 8))
        tensor(3.)
    """

    @property
    def measures(self) -> Sequence[Measure]:
        """The numbers that an evaluation reports. The first is the run's main result."""

    def example(self) -> Any:
        """Return the model's input for one example: a tensor, a tuple of arguments, or keywords."""

    def count(self, batch: Batch) -> int:
        """Count the examples or tokens that the loss of this batch is summed over."""

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the batch's summed loss. The trainer divides by the whole step's count."""

    def evaluator(self) -> Evaluator:
        """Return the evaluator, whose scores must hold a number for each of the measures."""


class TaskWrapper:
    """The base of tasks that change another task's loss, and forward all else to that task."""

    def __init__(self, inner: Task) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        if name == "inner":  # A copy asks for its attributes before it has been given this one.
            raise AttributeError(name)
        return getattr(self.inner, name)


def check_is_task(task: object) -> None:
    name = type(task).__name__
    wanted = ("measures", "example", "count", "loss", "evaluator")
    if lacking := [name for name in wanted if not hasattr(task, name)]:
        raise UsageError(
            f"{name} is no task: it lacks {', '.join(lacking)}. A subclass of "
            "sparsetrain.tasks.Supervised needs only a summed_loss."
        )
    measures = getattr(task, "measures")  # noqa: B009
    is_list = isinstance(measures, Sequence) and all(isinstance(m, Measure) for m in measures)
    has_repeats = is_list and len({measure.key for measure in measures}) < len(measures)
    if not is_list or not measures or has_repeats:
        raise UsageError(
            f"{name}.measures must list at least one sparsetrain.tasks.Measure, each with its own "
            "key."
        )
    if isinstance(task, nn.Module) and any(
        parameter.requires_grad for parameter in task.parameters()
    ):
        raise UsageError(
            f"{name} has parameters, which nothing would train. Put them in the model."
        )
