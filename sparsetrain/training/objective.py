"""A task's loss and scores, in the trainer's precision and memory layout."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.tensors import map_leaves
from sparsetrain.data.dataset import Batch
from sparsetrain.tasks.protocol import Evaluator, Task

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Objective(nn.Module):
    """A module whose forward pass is the task's loss.

    DDP wraps this and not the model, so a task may call any part of the model, or call it twice.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        device: torch.device,
        precision: str,
        channels_last: bool,
    ) -> None:
        super().__init__()
        self.model = model
        self._loss, self._device = task.loss, device
        self._dtype, self._channels_last = _AUTOCAST.get(precision), channels_last

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the summed loss. `model` is `self.model`, its compiled form, or a copy."""
        with self._autocast():
            return self._loss(model, self._laid_out(batch))

    def sums(self, model: nn.Module, evaluator: Evaluator, batch: Batch) -> Mapping[str, Any]:
        with self._autocast():
            return evaluator.sums(model, self._laid_out(batch))

    def _autocast(self) -> AbstractContextManager[Any]:
        return (
            nullcontext() if self._dtype is None else torch.autocast(self._device.type, self._dtype)
        )

    def _laid_out(self, batch: Batch) -> Batch:
        """Make the images in a batch's first item channels-last. Targets keep their layout."""
        if not self._channels_last:
            return batch
        if type(batch) in (tuple, list):
            return type(batch)((map_leaves(_channels_last, batch[0]), *batch[1:]))
        return batch


def _channels_last(value: Any) -> Any:
    is_images = isinstance(value, Tensor) and value.dim() == 4
    return value.contiguous(memory_format=torch.channels_last) if is_images else value
