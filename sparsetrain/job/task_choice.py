"""The `task` section of a config, made into a task for a run's data."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

from sparsetrain import tasks
from sparsetrain.data.dataset import Dataset
from sparsetrain.errors import UsageError, refuse_in_new_runs
from sparsetrain.tasks.classification import Classification, Softening, check_softening
from sparsetrain.tasks.penalties import Penalised, Penalty
from sparsetrain.tasks.protocol import Task, check_is_task
from sparsetrain.training.settings import TrainSettings

#: A task's target is given these from the data, if it has such arguments.
TASK_ARGUMENTS = ("data", "input_shape", "classes")


@dataclass(frozen=True)
class TaskChoice:
    create: "partial[Any] | None"
    """What builds the task. If this is None, the data's usual task is taken."""
    penalty: Penalty | None

    @property
    def is_own(self) -> bool:
        return self.create is not None and self.create.func not in tasks.NAMED.values()

    def is_usual_for(self, data: Dataset) -> bool:
        return self.create is None or self.create.func is tasks.NAMED.get(data.task or "")

    def made_for(self, data: Dataset, settings: TrainSettings) -> Task:
        """Build the task for this data. `penalised` adds the penalty afterwards."""
        if (create := self.create) is None:
            if data.task not in tasks.NAMED:
                raise UsageError(
                    "This data does not say what is to be learnt. Choose task=classification, "
                    "regression or causal_lm, or name your own in task._target_."
                )
            create = partial(tasks.NAMED[data.task])
        known = dict(zip(TASK_ARGUMENTS, (data, data.test.input_shape, data.classes), strict=True))
        takes = inspect.signature(create).parameters
        task: Task = create(**{key: value for key, value in known.items() if key in takes})
        check_is_task(task)
        if isinstance(task, Classification):
            if data.classes < 2 and data.task == "classification":
                only = f" {data.class_names[0]!r}" if data.class_names else ""
                refuse_in_new_runs(
                    f"{data.name} has only one label{only}, so any model would be right every "
                    "time. Give examples of at least two classes."
                )
            task.softening = softening_in(settings)
            check_softening(task.softening, data)
        return task

    def penalised(self, task: Task) -> Any:
        return task if self.penalty is None else Penalised(task, self.penalty)


def softening_in(settings: TrainSettings) -> Softening:
    return Softening(settings.label_smoothing, settings.mixup, settings.cutmix)
