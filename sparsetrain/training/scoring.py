"""What pruning scores and solvers get from the training split: a loss, or calibration data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base import ranks
from sparsetrain.base.seeds import derive_seed, seeded_generator
from sparsetrain.data.dataset import Batch, Dataset, Split
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.calibration.batches import Calibration
from sparsetrain.sparsity.calibration.undoing import Undo
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.tasks.causal_lm import CausalLM
from sparsetrain.tasks.protocol import Task, TaskWrapper
from sparsetrain.training.batching import training_data
from sparsetrain.training.settings import TrainSettings

_EXAMPLES_TO_COUNT = 256
_SMALLER_CALIBRATION = "Lower train.eval_batch_size or train.calibration_examples"


@dataclass(frozen=True)
class Scoring:
    """The `loss` that the trainer gives to `sparsify`, for pruning scores such as SNIP.

    Called on a model, it returns the task's mean loss on one training batch. Each rank takes a
    share of the batch, and scales its loss so that the mean over the ranks is that of the whole.
    """

    data: Dataset
    task: Task
    settings: TrainSettings
    seed: int
    streams_to: torch.device | None = None
    """The device of the data, if the model is not there but goes there block by block."""

    def __call__(self, model: nn.Module) -> Tensor:
        self._check_has_gradients()
        one_batch = replace(self.settings, batch_size=self._size, accumulate=1)
        step = next(training_data(self._train, one_batch, derive_seed(self.seed, "scoring"), 0, 1))
        (batch,) = step.pieces
        count = ranks.total(self.task.count(batch))
        return self.task.loss(model, batch) * ranks.world_size() / count

    def by_example(self, model: nn.Module) -> Iterator[Tensor]:
        """Yield the loss of each of this rank's examples by itself, as OBD needs."""
        self._check_has_gradients()
        own = self._drawn(self._size, "scoring")[ranks.rank() :: ranks.world_size()]
        for batch in self._train.batches(own.split(1) if len(own) else []):
            yield self.task.loss(model, batch) / max(self.task.count(batch), 1)

    def options_for(self, method: Method, **calibrating: bool) -> dict[str, Any]:
        """Return the keywords of `sparsify` that come from the data.

        The keywords in `calibrating` are passed on to `Calibration`.
        """
        options = {"loss": self, "example": self.task.example()}
        if method.needs_calibration:
            # The model is called by the task's loss, which alone knows what a batch holds.
            calls = [partial(_called_on, self.task, batch) for batch in self._calibration_batches()]
            options["calibration"] = Calibration(
                calls,
                Undo(),
                how_to_shrink=_SMALLER_CALIBRATION,
                device=self.streams_to,
                **calibrating,
            )
        if method.edits_gradients and self.data.train:
            sample = self._drawn(_EXAMPLES_TO_COUNT, "counting")
            count = sum(map(self.task.count, self._train.batches([sample])))
            options["training_examples"] = max(round(count * len(self._train) / len(sample)), 1)
        return options

    def protocol(self) -> dict[str, Any]:
        """Describe the calibration data, so that calibrated results can be compared."""
        return {
            "data": self.data.name,
            "split": "training",
            "examples": min(self.settings.calibration_examples, len(self._train)),
            "order": self.settings.calibration_order,
            "input_shape": list(self._train.input_shape),
        }

    def _check_has_gradients(self) -> None:
        if self.streams_to is not None:
            raise UsageError(
                f"This score needs gradients, and the model goes to {self.streams_to} only block "
                "by block. Use a calibrated method such as wanda, or device=cpu, or, if it fits "
                "after all, train.streaming=false."
            )

    @property
    def _train(self) -> Split:
        if self.data.train is None:
            raise UsageError(
                "This method needs training examples, and the data has none. It never looks at "
                "the test split."
            )
        return self.data.train

    @property
    def _size(self) -> int:
        return min(self.settings.score_examples or self.settings.batch_size, len(self._train))

    def _drawn(self, count: int, purpose: str) -> Tensor:
        order = torch.randperm(len(self._train), generator=seeded_generator(self.seed, purpose))
        return order[:count]

    def _calibration_batches(self) -> Iterator[Batch]:
        """Read the calibration examples, without augmentation. Every rank reads them all."""
        count = min(self.settings.calibration_examples, len(self._train))
        is_random = self.settings.calibration_order == "random"
        indices = self._drawn(count, "calibration") if is_random else torch.arange(count)
        size = min(self.settings.eval_batch_size, self.settings.batch_size)
        batches, task = self._train.batches(indices.split(size)), self.task
        while isinstance(task, TaskWrapper):
            task = task.inner
        if isinstance(task, CausalLM):
            return chain.from_iterable(map(task.pieces, batches))
        return batches


def _called_on(task: Task, batch: Batch, model: nn.Module) -> None:
    task.loss(model, batch)
