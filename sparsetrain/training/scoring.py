"""The loss that scores such as SNIP get from a dataset."""

from dataclasses import replace

from torch import Tensor, nn

from sparsetrain import ranks
from sparsetrain.data.dataset import Dataset
from sparsetrain.errors import UsageError
from sparsetrain.seeds import derive_seed
from sparsetrain.sparsity.parts.network import Loss
from sparsetrain.tasks.protocol import Task
from sparsetrain.training.batching import training_data
from sparsetrain.training.settings import TrainSettings


def scoring_loss(data: Dataset, task: Task, settings: TrainSettings, seed: int) -> Loss:
    """The task's mean loss on one batch. Each rank takes its share, and the score averages them."""

    def loss(model: nn.Module) -> Tensor:
        if data.train is None:
            raise UsageError("This score needs training examples, and the data has none.")
        size = min(settings.score_examples or settings.batch_size, len(data.train))
        one_batch = replace(settings, batch_size=size, accumulate=1)
        step = next(training_data(data.train, one_batch, derive_seed(seed, "scoring"), 0, 1))
        (batch,) = step.pieces
        return task.loss(model, batch) * ranks.world_size() / ranks.total(task.count(batch))

    return loss
