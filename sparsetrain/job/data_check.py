"""Checking every example's target against the task, so that a fault is found before training."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from sparsetrain import tasks
from sparsetrain.data.dataset import Dataset, Split
from sparsetrain.data.loading import moved
from sparsetrain.data.own.torch_split import TorchSplit
from sparsetrain.data.value_ranges import first_true
from sparsetrain.errors import UsageError, refuse_in_new_runs
from sparsetrain.job.task_choice import TaskChoice
from sparsetrain.sparsity.masking.preservation import preserved_generators
from sparsetrain.tasks.protocol import Task

_MOST_EXAMPLES_TRIED = 8


def suited_to_task(data: Dataset, choice: TaskChoice, sets_outputs: bool) -> Dataset:
    """Settle whether whole numbers are classes or values, and refuse labels that are no class.

    Args:
        data: The data as it was loaded.
        choice: The task that the config names, if any.
        sets_outputs: Whether the model takes its number of outputs from the data.
    """
    named = None if choice.create is None else choice.create.func
    if isinstance(own := data.test, TorchSplit) and data.task != "regression":
        if named is tasks.Regression and own.values_per_target:
            outputs = own.values_per_target if sets_outputs else data.classes
            return replace(data, classes=outputs, class_names=None, task=None)
        if data.task is None and own.usual_task == "classification" and not choice.is_own:
            if named is None:
                refuse_in_new_runs(
                    f"The targets are whole numbers up to {data.classes - 1:,}, and most numbers "
                    "below that never occur. If they are values, such as prices, add "
                    "task=regression. If they are classes, add task=classification."
                )
            data = replace(data, task="classification")
    if (named or tasks.NAMED.get(data.task or "")) is tasks.Classification:
        for role, split in data.splits().items():
            _check_labels(split, role, data.classes)
    return data


def check_values(data: Dataset, task: Task, get_model: Callable[[], nn.Module]) -> None:
    """Refuse a NaN or an infinity in the data, unless the model and the task cope with it.

    A task of the user's may well mask missing targets, so such examples are tried.
    """
    for role, split in data.splits().items():
        ranges = split.value_ranges()
        for part, is_finite in (
            ("target", ranges.has_finite_target),
            ("input", ranges.has_finite_input),
        ):
            suspects = (~is_finite).nonzero().flatten()
            tried = suspects[:_MOST_EXAMPLES_TRIED]
            if len(tried) and not _has_finite_loss(task, get_model(), split, tried):
                others = f", as have {len(suspects) - 1:,} more" if len(suspects) > 1 else ""
                raise UsageError(
                    f"{split.example_name(int(suspects[0]), role)} has NaN or an infinity in its "
                    f"{part}{others}. Fill in such values, or leave those examples out."
                )


def _check_labels(split: Split, role: str, classes: int) -> None:
    ranges = split.value_ranges()
    labels = ranges.highest_target
    if not torch.equal(labels, ranges.lowest_target) or (labels % 1).any():
        return  # These are no single labels, as the task itself will say.
    if (index := first_true((labels < 0) | (labels >= classes))) is None:
        return
    if labels[index] < 0:
        remedy = "Leave out examples that have no label."
    elif labels.min() == 1 and labels.max() == classes:
        remedy = "These labels seem to start at 1, so subtract 1 from each."
    else:
        remedy = "Correct the label or the number of classes. For values, add task=regression."
    raise UsageError(
        f"{split.example_name(index, role)} has the label {labels[index]:.0f}, but the {classes:,} "
        f"classes are numbered from 0 to {classes - 1:,}. {remedy}"
    )


def _has_finite_loss(task: Task, model: nn.Module, split: Split, indices: torch.Tensor) -> bool:
    # A sound example joins them, so that a task that masks the others has something to score.
    ranges = split.value_ranges()
    sound = (ranges.has_finite_target & ranges.has_finite_input).nonzero().flatten()[:1]
    with preserved_generators():
        batch = moved(next(iter(split.batches([torch.cat([indices, sound])]))), torch.device("cpu"))
        return bool(task.loss(model.eval(), batch).isfinite())
