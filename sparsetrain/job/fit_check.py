"""Trying a task on a model and two examples, so that a mismatch is found before training."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from sparsetrain.base.out_of_memory import is_out_of_memory
from sparsetrain.data.dataset import Batch, Split
from sparsetrain.data.loading import moved
from sparsetrain.errors import UsageError, described
from sparsetrain.sparsity.layers.examples import run_example
from sparsetrain.sparsity.masking.preservation import preserved_generators
from sparsetrain.tasks.causal_lm import CausalLM
from sparsetrain.tasks.classification import Classification
from sparsetrain.tasks.protocol import Task
from sparsetrain.tasks.regression import Regression
from sparsetrain.tasks.supervised import shape_of
from sparsetrain.training.evaluation import checked_scores

_CPU = torch.device("cpu")


def check_fit(task: Task, model: nn.Module, split: Split, is_own_task: bool) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"model._target_ must return a module, not {type(model).__name__}.")
    inputs = "images" if split.input_kind == "images" else "inputs"
    with preserved_generators(), torch.no_grad():
        with _blaming(f"The model cannot take this data's {inputs}, of shape {split.input_shape}"):
            run_example(model.eval(), task.example())
        with _blaming("The model and the data do not fit the task"):
            once = _summed_loss(task, model, _repeated(split, 1))
            if is_own_task:
                _check_own_task(task, model, _repeated(split, 2), once)


def _check_own_task(task: Task, model: nn.Module, doubled: Batch, once: float) -> None:
    if once and abs(_summed_loss(task, model, doubled) / once - 1) < 1e-3:
        raise UsageError(
            "The task's loss is the same for an example and for two copies of it, so it is a "
            "mean. It must be a sum, as with reduction='sum': the trainer divides it by the count."
        )
    if not isinstance(count := task.count(doubled), int):
        raise UsageError(f"The task's count must return an int, not {type(count).__name__}.")
    evaluator = task.evaluator()
    sums = {"count": count, **evaluator.sums(model, doubled)}
    checked_scores(task, evaluator, {k: torch.as_tensor(v).double() for k, v in sums.items()})


def _summed_loss(task: Task, model: nn.Module, batch: Batch) -> float:
    # A user's loss may take a gradient itself. Ours do not, and so need hold no activations.
    with torch.set_grad_enabled(type(task) not in (CausalLM, Classification, Regression)):
        loss = task.loss(model, batch)
    if not isinstance(loss, Tensor) or loss.dim():
        raise UsageError(f"The task's loss must be a tensor of one value, not {shape_of(loss)}.")
    return float(loss.detach())


def _repeated(split: Split, copies: int) -> Batch:
    return moved(next(iter(split.batches([torch.zeros(copies, dtype=torch.long)]))), _CPU)


@contextmanager
def _blaming(fault: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A model or a task of the user's can raise anything.
        if isinstance(error, UsageError) or is_out_of_memory(error):
            raise
        raise UsageError(f"{fault}: {described(error)}") from None
