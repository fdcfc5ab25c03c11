"""Private parts of Lightning's averaging callbacks."""

from typing import Any

from torch import nn
from torch.optim.swa_utils import AveragedModel


def average_of(callback: Any) -> nn.Module | None:
    """The callback's copy of the model, if it has made one."""
    average: nn.Module | None = callback._average_model
    return average.module if isinstance(average, AveragedModel) else average


def set_average(callback: Any, average: nn.Module) -> None:
    if isinstance(callback._average_model, AveragedModel):
        callback._average_model.module = average
    else:
        callback._average_model = average
