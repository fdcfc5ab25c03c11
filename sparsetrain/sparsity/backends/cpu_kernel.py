"""Running one masked layer on the CPU kernels, wherever the cost rule says that they win."""

import weakref
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.dispatch import function_modes, without_function_modes
from sparsetrain.base.torch_internals.modules import own_buffers
from sparsetrain.kernels import costs, updates
from sparsetrain.kernels.compiler import can_run_kernels
from sparsetrain.kernels.geometry import Geometry
from sparsetrain.kernels.index import SparseWeight
from sparsetrain.kernels.layers import (
    SparseLayer,
    geometry_of,
    sparse_conv2d,
    sparse_linear,
    suits_kernels,
)
from sparsetrain.kernels.layout_mode import LayoutMode
from sparsetrain.kernels.memory import release_spare_memory
from sparsetrain.sparsity.backends.kernel import (
    ASIDE,
    EVALUATION,
    INTERCEPTED,
    TRAINING,
    Kernel,
    MaskedLayer,
)
from sparsetrain.sparsity.stepping.hooks import Step

_ONE_TAP = Geometry()


class CpuKernel(Kernel):
    def __init__(self, layer: MaskedLayer) -> None:
        super().__init__(layer)
        self.mask, self._indexer = layer.parametrization, SparseLayer(layer.is_transposed)
        self.is_convolution = layer.stock_class is nn.Conv2d
        self._trains_sparse = False
        self._lost_call: Hashable = None
        weakref.finalize(self, release_spare_memory)

    def has_masked(self, gradient: Tensor) -> bool:
        index = self.index() if self._trains_sparse else None
        return index is not None and index.has_made(gradient)

    def update(self, step: Step, weight: Tensor) -> bool:
        if not self._trains_sparse or not can_run_kernels() or (index := self.index()) is None:
            return False
        return updates.update(step.optimizer, step.groups[weight], weight, index.positions)

    def may_keep_layout(self, batch: int) -> bool:
        return (index := self.index()) is not None and costs.may_win(index, batch)

    def index(self) -> SparseWeight | None:
        module, weight, mask = self.layer.module, self.layer.stored, own_buffers(self.mask)["mask"]
        geometry = geometry_of(module) if self.is_convolution else _ONE_TAP
        if (
            geometry is None
            or type(weight) is not nn.Parameter
            or not (weight.is_cpu and mask.is_cpu)
        ):
            return None
        groups = module.groups if self.is_convolution else 1
        return self._indexer.index(weight, mask, self.mask.revision(), geometry, groups)

    def run(self, inputs: Tensor) -> Tensor | None:
        if torch.compiler.is_compiling():
            return None
        modes = function_modes()
        if not all(isinstance(mode, LayoutMode) for mode in modes):
            self.outcome.note(INTERCEPTED, ASIDE)
            return None
        training, output = torch.is_grad_enabled(), None
        if not (self.layer.needs_dense_gradient() or self.mask.keeps_pruned_values):
            with without_function_modes():
                index, bias = None if self.mask.editing else self.index(), self.layer.module.bias
                if index is not None and suits_kernels(inputs, bias, index):
                    run = sparse_conv2d if self.is_convolution else sparse_linear
                    weight, mode = self.layer.stored, modes[-1] if modes else None
                    output = run(inputs, weight, bias, index, self.mask.can_hand_out(weight), mode)
        reason = "the dense kernel is faster" if output is None else None
        self.outcome.note(reason, TRAINING if training else EVALUATION)
        if training:
            self._trains_sparse = output is not None
        return output
