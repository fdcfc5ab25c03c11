"""Scores that rank a layer's weights by the inputs that it saw on the calibration batches."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from sparsetrain.base.torch_internals.tensors import version_of
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.calibration.statistics import InputStatistics


@dataclass(frozen=True)
class LayerInputs:
    """What a calibrated score knows of X, which has a row for each input that a layer saw.

    Padding is left out, and a convolution's rows are its patches. Each expert of a stack, and each
    group of a grouped convolution, is scored as a layer of its own.

    Examples:
        >>> def by_variance(weight, inputs):
        ...     return weight.square() * inputs.variance
        >>> model = nn.Linear(2, 1)
        >>> batch = torch.tensor([[9.0, 0.0], [9.0, 1.0]])  # The first input never varies.
        >>> method = st.methods.wanda(0.5, score=by_variance)
        >>> st.sparsify(model, None, method, calibration=[batch]).masks
        {'weight': tensor([[False,  True]])}
    """

    name: str
    """The plain name of the weight."""
    count: int
    """The number of rows of X."""
    norms: Tensor
    """The Euclidean norm of each column of X."""
    mean: Tensor
    """The mean of each column."""
    variance: Tensor
    """The mean squared deviation of each column from its mean."""
    _products: Tensor | None = field(default=None, repr=False)

    @property
    def products(self) -> Tensor:
        """XᵀX, for a score that is marked with `uses_input_products`."""
        if self._products is None:
            raise UsageError(
                "inputs.products is gathered only for a score that is marked with "
                "@st.parts.uses_input_products."
            )
        return self._products


InputScore = Callable[[Tensor, LayerInputs], Tensor]
"""Takes a weight of shape (outputs, inputs), and returns scores of that shape. The highest stay."""
_Marked = TypeVar("_Marked", bound=InputScore)


def uses_input_products(score: _Marked) -> _Marked:
    """Mark a calibrated score that reads `inputs.products`, so that they are gathered for it.

    They take memory and time in the square of a layer's number of inputs.

    Args:
        score: A function of a weight and its `LayerInputs`. It is marked and returned.

    Examples:
        >>> @st.parts.uses_input_products
        ... def brain_surgeon(weight, inputs):
        ...     return weight.square() / inputs.products.inverse().diagonal()
        >>> method = st.methods.wanda(0.5, score=brain_surgeon)
        >>> batches = [torch.randn(16, 4)]
        >>> st.sparsify(nn.Linear(4, 2), None, method, calibration=batches).report().sparsity
        0.5
    """
    vars(score)["uses_input_products"] = True
    return score


def needs_products(score: InputScore) -> bool:
    return bool(getattr(score, "uses_input_products", False))


def wanda(weight: Tensor, inputs: LayerInputs) -> Tensor:
    return weight.abs() * inputs.norms


def ria(weight: Tensor, inputs: LayerInputs) -> Tensor:
    size = weight.abs()
    shares = size / size.sum(0) + size / size.sum(1, keepdim=True)
    return shares.nan_to_num(0) * inputs.norms.sqrt()  # An empty row or column gives 0 / 0.


NAMED: dict[str, InputScore] = {"wanda": wanda, "ria": ria}


def name_of(score: InputScore) -> str:
    return str(getattr(score, "__name__", type(score).__name__))


def check_signature(score: InputScore) -> None:
    try:
        inspect.signature(score).bind("weight", "inputs")
    except TypeError:
        raise UsageError(
            f"A calibrated score takes (weight, inputs), and {name_of(score)} does not. A score "
            "that takes a Network is for magnitude(score=)."
        ) from None
    except ValueError:  # A built-in function has no signature to check.
        pass


def evaluate(score: InputScore, name: str, weight: Tensor, statistics: InputStatistics) -> Tensor:
    """Score each matrix of a weight of shape (groups, outputs, columns), and check the results."""
    dtype = torch.promote_types(weight.dtype, torch.float32)
    scores = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    for group, count in enumerate(statistics.counts):
        mean, squares = statistics.mean[group], statistics.mean_squares[group]
        with torch.inference_mode(False), torch.no_grad():  # Only then do tensors count writes.
            vectors = ((squares * count).sqrt(), mean, (squares - mean.square()).clamp(min=0))
            given = [values.to(dtype, copy=True) for values in (weight[group], *vectors)]
            if statistics.mean_products is not None:
                given.append(statistics.mean_products[group] * count)
            versions = list(map(version_of, given))
            values = score(given[0], LayerInputs(name, count, *given[1:]))
        if versions != list(map(version_of, given)):
            raise UsageError(
                f"The score {name_of(score)} changed the weight or the inputs of {name} in place. "
                "A score only ranks: compute a new tensor, as with abs() in place of abs_()."
            )
        _check_form(values, given[0].shape, f"The score {name_of(score)} for {name}")
        scores[group].copy_(values)
    if not scores.isfinite().all():
        raise UsageError(
            f"The score {name_of(score)} for {name} is not finite (NaN or inf). Look for a "
            "division by zero: a row or column of weights, or an input, may be all zeros."
        )
    return scores


def _check_form(values: object, shape: torch.Size, whose: str) -> None:
    if not isinstance(values, Tensor) or values.shape != shape:
        found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise UsageError(
            f"{whose} must be a tensor of the weight's shape, {tuple(shape)}, and not {found}."
        )
    if values.dtype == torch.bool or values.is_complex():
        raise UsageError(f"{whose} must be real numbers to rank by, and not {values.dtype}.")
