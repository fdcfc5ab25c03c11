"""The block-sparse backend: Linear and transformers' Conv1D under a block pattern, on CUDA."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.dispatch import while_tracing
from sparsetrain.kernels.blocks import costs, operators, support, trial
from sparsetrain.kernels.blocks.index import BlockIndex
from sparsetrain.sparsity.backends.kernel import Kernel, MaskedLayer
from sparsetrain.sparsity.layers.deferred_reads import read_later
from sparsetrain.sparsity.parts.patterns import Block
from sparsetrain.sparsity.stepping.hooks import Step

_FLOATS = (torch.float32, *support.DTYPES)
_NOT_IN_HALF = "the block kernels compute in bfloat16 or float16, as under autocast"
_TOO_DENSE = "it keeps too many blocks for the block kernels to win"


def bind(layer: MaskedLayer) -> Kernel | str:
    pattern, weight = layer.pattern, layer.stored
    if not isinstance(pattern, Block):
        return "the block kernels need a block pattern, such as block128x128"
    if layer.stock_class is nn.Conv2d:
        return "the block kernels take no convolutions"
    if weight.dtype not in _FLOATS:
        return _NOT_IN_HALF
    block = pattern.rows, pattern.columns
    obstacle = support.shape_obstacle(block, weight.shape) or support.device_obstacle(weight.device)
    if obstacle is not None:
        return obstacle
    side = support.side_for(block, weight.shape)
    if layer.is_automatic and layer.parametrization.keeps_pruned_values:
        return "the block kernels are not known to win where each pass computes the weight"
    if layer.is_automatic and not costs.wins(side, weight.numel(), sparsity=1):
        return "the layer or its blocks are too small for the block kernels to win"
    return BlockKernel(layer, side)


class BlockKernel(Kernel):
    """Runs a layer on squares of `side`, which tile both its weight and its pattern's blocks."""

    gives_dense_gradient = applies_mask = shares_graphs = True

    def __init__(self, layer: MaskedLayer, side: int) -> None:
        super().__init__(layer)
        self._index = BlockIndex(layer.mask, side)
        self._is_transposed = layer.is_transposed
        self._in_width = layer.mask.shape[0 if layer.is_transposed else 1]
        self._fewest_tokens = costs.fewest_tokens(layer.mask.numel()) if layer.is_automatic else 0
        self._most_tokens = support.most_tokens(layer.mask.shape)

    def refresh(self) -> None:
        self._index.rewrite(self.layer.mask)
        self._follow_need()
        if self.layer.is_automatic:
            read_later(self._index.kept_count(), self._choose)

    def follow_capture(self, is_armed: bool) -> None:
        self._follow_need()

    def kind_of_pass(self) -> Hashable:
        return self._index.is_dense_faster

    def obstacle(self, inputs: Tensor) -> str | None:
        weight, bias = self.layer.stored, self.layer.module.bias
        given = [inputs, weight] if bias is None else [inputs, weight, bias]
        if inputs.is_nested or inputs.layout != torch.strided:
            return "its input is nested or sparse"
        # PyTorch's own layer has the best words for these mistakes.
        if not inputs.dim() or inputs.shape[-1] != self._in_width:
            return "its input does not fit its weight"
        if weight.shape != self._index.mask.shape or (
            bias is not None and bias.shape != (weight.numel() // self._in_width,)
        ):
            return "its weight or its bias has been resized"
        if any(tensor.device != self._index.mask.device for tensor in given):
            return "its input, weight and bias are not all on one device"
        dtype = _dtype_for(inputs)
        taken = _FLOATS if torch.is_autocast_enabled(inputs.device.type) else (dtype,)
        if dtype not in support.DTYPES or any(tensor.dtype not in taken for tensor in given):
            return _NOT_IN_HALF
        # Compiled code leaves this choice to the operators, so that a mask update changes no guard.
        if not torch.compiler.is_compiling() and self._index.is_dense_faster:
            return _TOO_DENSE
        tokens = inputs.numel() // self._in_width
        if tokens < self._fewest_tokens:
            return "a batch has too few tokens for the block kernels to win"
        if tokens > self._most_tokens:
            return "a batch has too many tokens for the block kernels' 32-bit offsets"
        return _failure_in_trial(inputs.device, dtype, weight.dtype, self._index.side)

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        inputs = inputs.to(_dtype_for(inputs))
        return operators.linear(inputs, weight, bias, self._index, self._is_transposed)

    def reason(self) -> str | None:
        return super().reason() or (_TOO_DENSE if self._index.is_dense_faster else None)

    def has_masked(self, gradient: Tensor) -> bool:
        return self._index.has_masked(gradient)

    def update(self, step: Step, weight: Tensor) -> bool:
        # Compiled code does not choose again after an edit of the mask. In the compiler's own CUDA
        # graphs, not even the operators' Python runs to notice it.
        if self._refreshed_at != self.layer.parametrization.revision():
            self.follow_mask()
        self._index.follow_edits()
        return False

    def _follow_need(self) -> None:
        self._index.ask_for_dense_gradient(self.layer.parametrization.needs_dense_gradient())

    def _choose(self, kept_blocks: list[int]) -> None:
        side, weights = self._index.side, self._index.mask.numel()
        sparsity = 1 - kept_blocks[0] * side**2 / weights
        self._index.is_dense_faster = not costs.wins(side, weights, sparsity)


def _dtype_for(inputs: Tensor) -> torch.dtype:
    kind = inputs.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else inputs.dtype


@while_tracing
def _failure_in_trial(
    device: torch.device, dtype: torch.dtype, stored: torch.dtype, side: int
) -> str | None:
    return trial.failure(device, dtype, stored, side)
