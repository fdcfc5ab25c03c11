"""A layer's products on PyTorch's own kernels, for what ours cannot do or would do more slowly."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sparsetrain.kernels.geometry import Geometry
from sparsetrain.kernels.index import SparseWeight

Gradients = tuple[Tensor | None, Tensor | None]
"""Those of the input and of the weight."""


class DenseLayer(NamedTuple):
    geometry: Geometry | None
    """None for a linear layer."""
    groups: int
    is_transposed: bool

    @classmethod
    def of(cls, index: SparseWeight) -> "DenseLayer":
        return cls(None if index.is_linear else index.geometry, index.groups, index.is_transposed)

    def output(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.geometry is None:
            return functional.linear(inputs, weight.t() if self.is_transposed else weight, bias)
        return functional.conv2d(inputs, weight, bias, *self.geometry[1:], self.groups)

    def gradients(
        self, gradient: Tensor, inputs: Tensor, weight: Tensor, for_input: bool, for_weight: bool
    ) -> Gradients:
        if not (for_input or for_weight):
            return None, None
        if self.geometry is not None:
            window, wanted = self.geometry[1:], (for_input, for_weight, False)
            of_input, of_weight, _ = torch.ops.aten.convolution_backward(
                gradient, inputs, weight, None, *window, False, (0, 0), self.groups, wanted
            )
            return of_input if for_input else None, of_weight if for_weight else None
        of_input = of_weight = None
        if for_input:
            of_input = gradient @ (weight.t() if self.is_transposed else weight)
        if for_weight:
            left, right = (inputs, gradient) if self.is_transposed else (gradient, inputs)
            of_weight = left.reshape(-1, left.shape[-1]).t() @ right.reshape(-1, right.shape[-1])
        return of_input, of_weight
