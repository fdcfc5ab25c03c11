"""One or more values for each example, by the squared error."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from sparsetrain.base.accelerators import widest_float
from sparsetrain.base.measures import Measure
from sparsetrain.errors import UsageError
from sparsetrain.tasks.protocol import Sums
from sparsetrain.tasks.supervised import Supervised, shape_of

#: The share of a sum in float64 that may be no more than its rounding errors.
_ROUNDING = 1e-14


class Regression(Supervised):
    """Predict one or more values for each example, by the squared error.

    An example's error is the mean over its values. The measures are `rmse`, `mae`, `r2` and `loss`,
    which is the mean squared error. R² is 1 − MSE / variance, where the variance of each target
    value over the split is averaged over the values.

    Args:
        data: The dataset. The model must return one output for each of its target values.

    Examples:
        >>> from sparsetrain import data, tasks
        >>> rows = torch.utils.data.TensorDataset(torch.rand(20, 3), torch.rand(20))
        >>> task = tasks.Regression(data.from_torch(rows))
        >>> task.summed_loss(torch.tensor([[1.0], [2.0]]), torch.tensor([1.0, 4.0]))
        tensor(4.)
    """

    measures = (
        Measure("rmse", "RMSE", higher_is_better=False),
        Measure("mae", "MAE", higher_is_better=False),
        Measure("r2", "R²", ".4f"),
        Measure("loss", "MSE", higher_is_better=False),
    )

    def summed_loss(self, outputs: Any, targets: Tensor) -> Tensor:
        return _errors(outputs, targets).square().mean(1).sum()

    def sums(self, outputs: Any, targets: Tensor) -> Mapping[str, Tensor | float]:
        # The variance is a difference of large sums, which float32 would lose.
        wide = widest_float(targets.device)
        errors = _errors(outputs, targets).to(wide)
        values = targets.reshape(len(targets), -1).to(wide)
        return {
            "squared": errors.square().mean(1).sum(),
            "absolute": errors.abs().mean(1).sum(),
            "values": values.sum(0),
            "squared_values": values.square().sum(0),
        }

    def scores(self, sums: Sums) -> Mapping[str, Any]:
        count = sums["count"]
        error = sums["squared"] / count
        mean_square = sums["squared_values"] / count
        variance = (mean_square - (sums["values"] / count).square()).mean()
        if variance <= _ROUNDING * mean_square.mean():  # The targets are all the same.
            variance = variance.new_tensor(math.nan)
        return {
            "loss": error,
            "rmse": error.sqrt(),
            "mae": sums["absolute"] / count,
            "r2": 1 - error / variance,
        }


def _errors(outputs: Any, targets: Tensor) -> Tensor:
    """Return the outputs minus the targets, in the shape (examples, values).

    Both are reshaped first, or outputs of (N, 1) and targets of (N,) would broadcast to (N, N).
    """
    if not isinstance(outputs, Tensor) or outputs.squeeze().shape != targets.squeeze().shape:
        raise UsageError(
            f"task=regression needs one output for each target value, but the targets have "
            f"{shape_of(targets)} and the model returns {shape_of(outputs)}."
        )
    return outputs.reshape(len(targets), -1) - targets.reshape(len(targets), -1)
