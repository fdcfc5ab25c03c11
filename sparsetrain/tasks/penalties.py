"""A term that is added to a task's mean loss, and depends on the model alone."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sparsetrain.data.dataset import Batch
from sparsetrain.errors import UsageError, check_at_least
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.layers.roles import is_conv_or_linear
from sparsetrain.tasks.protocol import Task, TaskWrapper

Penalty = Callable[[nn.Module], Tensor]


class Penalised(TaskWrapper):
    """A task whose mean loss has a penalty added to it."""

    def __init__(self, inner: Task, penalty: Penalty) -> None:
        super().__init__(inner)
        self._penalty = penalty

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Add the penalty once for each example or token.

        The trainer divides the loss by their count, so a step has the penalty exactly once, however
        it is split into micro-batches and ranks.
        """
        loss, penalty = self.inner.loss(model, batch), self._penalty(model)
        if not isinstance(penalty, Tensor) or penalty.numel() != 1:
            raise UsageError(
                f"task.penalty must return a tensor of one value, not {penalty!r:.80}."
            )
        return loss + self.inner.count(batch) * penalty.reshape(())


def l1(strength: float) -> Penalty:
    """Make an L1 penalty: `strength` times the sum of the absolute conv and linear weights.

    Biases and norms are left out. Given as a run's `task.penalty`, it is added to each step's mean
    loss.

    Args:
        strength: The factor of the sum, at least 0.

    Returns:
        A function from a model to its penalty.

    Examples:
        >>> from sparsetrain import tasks
        >>> model = nn.Linear(3, 2)
        >>> _ = nn.init.constant_(model.weight, -1.0)
        >>> tasks.l1(0.5)(model).item()
        3.0
    """
    check_at_least("The strength of l1", strength, 0)

    def penalty(model: nn.Module) -> Tensor:
        layers = (slot.owners[0] for slot in find_slots(model).values() if is_conv_or_linear(slot))
        return strength * torch.stack([getattr(*layer).abs().sum() for layer in layers]).sum()

    return penalty
