"""Running one masked layer on the CPU kernels, wherever the cost rule says that they win."""

import math
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.dispatch import function_modes, without_function_modes
from sparsetrain.base.torch_internals.modules import own_buffers, own_parameters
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
from sparsetrain.kernels.layout_mode import LayoutMode, needs_stock_operations
from sparsetrain.kernels.memory import release_spare_memory
from sparsetrain.sparsity.backends import cpu_operators, cpu_products
from sparsetrain.sparsity.backends.cpu_products import OUTSIDE_MASK, UNSUITED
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
_STAND_IN = "its weight is no plain parameter, as under functional_call"
_SLOWER = "the dense kernel is faster"
_SHORT_LIVED = "the dense kernel is faster, counting a new index for each mask"


class CpuKernel(Kernel):
    """Its index is built when a pass first needs it, so a write to the mask costs nothing."""

    shares_graphs = True

    def __init__(self, layer: MaskedLayer) -> None:
        super().__init__(layer)
        self.mask, self._module = layer.parametrization, layer.module
        self.is_convolution = layer.stock_class is nn.Conv2d
        self._indexer = SparseLayer(layer.is_transposed)
        self._run_stored = sparse_conv2d if self.is_convolution else sparse_linear
        #: The convolution's geometry, and the attributes from which it was worked out.
        self._geometry: Geometry | None = _ONE_TAP
        self._settings: Hashable = None
        #: Whether the latest pass with gradients ran sparse, on a weight with no latent values.
        self._trains_sparse = False
        #: The signature of the latest call, if the cost rule chose dense for it.
        self._lost_call: Hashable = None
        weakref.finalize(self, release_spare_memory)

    def refresh(self) -> None:
        cpu_operators.announce(self)

    def has_masked(self, gradient: Tensor) -> bool:
        index = self.index() if self._trains_sparse else None
        return index is not None and index.has_made(gradient)

    def update(self, step: Step, weight: Tensor) -> bool:
        if not self._trains_sparse or not can_run_kernels() or (index := self.index()) is None:
            return False
        return updates.update(step.optimizer, step.groups[weight], weight, index.positions)

    def index(self) -> SparseWeight | None:
        """Return the index of the kept weights, or None if the kernels cannot take the layer."""
        module, groups = self._module, 1
        if self.is_convolution:
            groups = module.groups
            settings = module.stride, module.padding, module.dilation, module.padding_mode
            if settings != self._settings:
                self._settings, self._geometry = settings, geometry_of(module)
        weight, mask = own_parameters(module)["weight"], own_buffers(self.mask)["mask"]
        if self._geometry is None or type(weight) is not nn.Parameter or not mask.is_cpu:
            return None
        return self._indexer.index(weight, mask, self.mask.revision(), self._geometry, groups)

    def priced_index(self, is_training: bool) -> SparseWeight | None:
        """Return the index, with the share of its building that one pass has to pay for.

        That goes by the schedule and not by what has been built, so a resumed run chooses alike.
        """
        if (index := self.index()) is not None:
            lifetime = self.lifetime(is_training)
            index.surcharge = 0 if lifetime == math.inf else costs.indexing(index) / lifetime
        return index

    def lifetime(self, is_training: bool) -> float:
        """The passes that an index will serve. An evaluation's masks stay as they are."""
        return self.mask.lifetime if is_training or self._module.training else math.inf

    def may_keep_layout(self, batch: int) -> bool:
        """Whether this convolution could gain from a LayoutMode in a pass that starts now."""
        is_training = torch.is_grad_enabled()
        if not self._runs_on_stored(is_training):
            return False
        return (index := self.priced_index(is_training)) is not None and costs.may_win(index, batch)

    def run(self, inputs: Tensor) -> Tensor | None:
        if torch.compiler.is_compiling():
            return cpu_operators.traced(self, inputs)
        modes, is_training = function_modes(), torch.is_grad_enabled()
        # A call like the last one gets the same answer. Asking again would slow a small layer down.
        if not modes and self._lost_call and self._lost_call == self._call(inputs, is_training):
            return None
        self._lost_call = mode = None
        for mode in modes:
            # Someone else's mode may be there to change or to count the layer's operation.
            if not isinstance(mode, LayoutMode):
                self.outcome.note(INTERCEPTED, ASIDE)
                return None
        with without_function_modes():
            found = self.mask.kernel_obstacle() or self._output(inputs, is_training, mode)
        if isinstance(found, str):
            self.note_pass(found, is_training)
            return None
        self.note_pass(None, is_training)
        return found

    def note_pass(self, reason: str | None, is_training: bool) -> None:
        if is_training:
            self._trains_sparse = reason is None and not self.mask.keeps_pruned_values
        rank = ASIDE if reason is INTERCEPTED else TRAINING if is_training else EVALUATION
        self.outcome.note(reason, rank)

    def why_it_lost(self, is_training: bool) -> str:
        return _SLOWER if self.lifetime(is_training) == math.inf else _SHORT_LIVED

    def _output(self, inputs: Tensor, is_training: bool, mode: LayoutMode | None) -> Tensor | str:
        mask, on_stored = self.mask, self._runs_on_stored(is_training)
        index, bias = self.priced_index(is_training), self._module.bias
        stored = own_parameters(self._module)["weight"]
        if index is None:
            return UNSUITED if type(stored) is nn.Parameter else _STAND_IN
        if not suits_kernels(inputs, bias, index):
            return _why_unsuited(inputs)
        output: Tensor | str | None
        if on_stored:
            output = self._run_stored(inputs, stored, bias, index, mask.can_hand_out(stored), mode)
        else:
            if mode is not None:
                mode.tracker.settle(inputs)
            output = self._on_computed(inputs, stored, bias, index)
        if output is None:
            if mode is None:
                self._lost_call = self._call(inputs, is_training)
            return self.why_it_lost(is_training)
        if mask.on_read is not None:
            mask.on_read(stored)
        return output

    def _runs_on_stored(self, is_training: bool) -> bool:
        """Whether the kernels can do the whole pass on the stored weight's kept entries."""
        if self.mask.keeps_pruned_values:
            return not is_training and self.mask.is_stored_where_kept
        return not (is_training and self.mask.needs_dense_gradient())

    def _on_computed(
        self, inputs: Tensor, stored: Tensor, bias: Tensor | None, index: SparseWeight
    ) -> Tensor | str | None:
        """Run a pass whose weight is computed or needs its dense gradient, unless it would lose."""
        mask, is_dense = self.mask, self.layer.needs_dense_gradient()
        channels_last = index.answers_channels_last(inputs)
        if not cpu_products.wins(index, inputs.shape, channels_last, True, is_dense):
            return None
        weight = self._module.weight if mask.can_hand_out(stored) else mask.forward(stored)
        if mask.may_lag and cpu_products.strays(weight, index):
            return OUTSIDE_MASK
        return cpu_products.differentiable(inputs, weight, bias, index, channels_last, is_dense)

    def _call(self, inputs: Tensor, is_training: bool) -> Hashable:
        """Sum up what the cost rule's choice depends on, to compare one call with the next."""
        shape, mask = None if inputs.is_nested else inputs.shape, self.mask
        lifetime = mask.lifetime, self._module.training
        return shape, is_training, mask.needs_dense_gradient(), mask.revision(), lifetime


def _why_unsuited(inputs: Tensor) -> str:
    if not can_run_kernels():
        return "the kernels' threads were lost when this process was forked"
    if needs_stock_operations() and not torch.is_autocast_enabled("cpu"):
        return INTERCEPTED
    return cpu_products.NOT_FLOAT32 if inputs.numel() else "its input is empty"
