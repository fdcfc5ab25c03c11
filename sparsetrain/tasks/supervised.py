"""The base of the tasks whose batches hold inputs and targets."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.measures import LOSS, Measure
from sparsetrain.base.torch_internals.tensors import map_leaves
from sparsetrain.data.batches import inputs_and_targets
from sparsetrain.data.dataset import Batch, Dataset
from sparsetrain.errors import UsageError
from sparsetrain.tasks.protocol import Evaluator, Sums, means


class Supervised:
    """The base of the tasks whose batches hold inputs and targets.

    A subclass must define `summed_loss`. To report more than the mean loss, it also defines
    `measures` and `sums`, and `scores` for a measure that is no plain mean. A batch is a tuple with
    the targets last, or a mapping with them under `labels`, `label`, `targets`, `target` or `y`.
    The rest of it goes to the model.

    Args:
        data: The dataset, whose test split gives the example that FLOPs are counted from.

    Examples:
        >>> from sparsetrain import data, tasks
        >>> class Absolute(tasks.Supervised):
        ...     def summed_loss(self, outputs, targets):
        ...         return (outputs - targets).abs().sum()
        >>> rows = torch.utils.data.TensorDataset(torch.rand(20, 1), torch.rand(20, 1))
        >>> task, batch = Absolute(data.from_torch(rows)), (torch.ones(3, 1), torch.zeros(3, 1))
        >>> task.loss(nn.Identity(), batch), task.count(batch)
        (tensor(3.), 3)
    """

    measures: Sequence[Measure] = (LOSS,)

    def __init__(self, data: Dataset) -> None:
        self.data = data

    def summed_loss(self, outputs: Any, targets: Any) -> Tensor:
        """The loss of one batch, summed over its examples."""
        raise UsageError(f"{type(self).__name__} must define summed_loss(outputs, targets).")

    def sums(self, outputs: Any, targets: Any) -> Mapping[str, Tensor | float]:
        """What an evaluation adds up over the batches of a split."""
        return {"loss": self.summed_loss(outputs, targets)}

    def scores(self, sums: Sums) -> Mapping[str, Any]:
        """Work out the measures from a split's totals. By default, each is a total's mean."""
        return means(sums)

    def example(self) -> Any:
        return self.data.test.example()

    def count(self, batch: Batch) -> int:
        _, targets = self.unpacked(batch)
        return len(targets)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.summed_loss(*self.predicted(model, batch))

    def evaluator(self) -> Evaluator:
        return Evaluator(lambda model, batch: self.sums(*self.predicted(model, batch)), self.scores)

    def unpacked(self, batch: Batch) -> tuple[Any, Any]:
        """Split a batch into the model's inputs and the targets."""
        inputs, targets = inputs_and_targets(batch)
        if targets is None:
            raise UsageError(
                f"{type(self).__name__} needs a target for each example, and this data has none: "
                "an example is a pair, or a mapping with labels. For plain text use task=causal_lm."
            )
        return inputs, targets

    def predicted(self, model: nn.Module, batch: Batch) -> tuple[Any, Any]:
        """Call the model on a batch, and return its outputs and the targets."""
        inputs, targets = self.unpacked(batch)
        return logits_of(call(model, inputs)), targets


def call(model: nn.Module, inputs: Any) -> Any:
    # A model of transformers names its dtype, and in half precision it needs images in that too.
    if (dtype := getattr(model, "dtype", None)) in (torch.bfloat16, torch.float16):
        inputs = map_leaves(partial(_in_dtype, dtype), inputs)
    if isinstance(inputs, Tensor):
        return model(inputs)
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def _in_dtype(dtype: Any, value: Any) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


def logits_of(output: Any) -> Any:
    """Return a model's output, or its `logits` if it has them, as those of transformers do.

    Half precision, as autocast leaves it, is widened to float32 for the loss.
    """
    output = getattr(output, "logits", output)
    is_narrow = isinstance(output, Tensor) and output.is_floating_point() and output.itemsize < 4
    return output.float() if is_narrow else output


def shape_of(output: object) -> str:
    """Describe a tensor's shape, or another object's type, for an error message."""
    if isinstance(output, Tensor):
        return f"the shape {tuple(output.shape)}"
    return f"a {type(output).__name__}"
