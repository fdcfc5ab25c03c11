"""Putting masked layers on the sparse kernels. Imported only on request, since it loads Numba."""

import copy
import functools
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.dispatch import (
    function_modes,
    is_compiled_module,
    without_function_modes,
)
from sparsetrain.base.torch_internals.modules import (
    overrides_forward,
    own_buffers,
    own_modules,
    own_parameters,
)
from sparsetrain.base.torch_internals.tensors import leaves_of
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
from sparsetrain.kernels.layout_mode import STOCK_TYPES, LayoutMode, needs_stock_operations
from sparsetrain.kernels.memory import release_spare_memory
from sparsetrain.sparsity.layers.weight_kinds import stock_class_of
from sparsetrain.sparsity.masking.baking import ForwardWrapper
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.stepping.hooks import Step

_ONE_TAP = Geometry()
_USUAL_BATCH = 128


class MaskedKernel:
    """The CPU kernels behind a mask's `Kernel` protocol."""

    def __init__(self, module: nn.Module, mask: Mask, is_transposed: bool) -> None:
        self._module: Any = module
        self.mask, self._layer = mask, SparseLayer(is_transposed)
        self._is_convolution = isinstance(module, nn.Conv2d)
        #: Whether the latest ordinary pass ran sparse, which is what the report shows.
        self._chose_sparse: bool | None = None
        #: Whether the latest pass with gradients ran sparse.
        self._trains_sparse: bool | None = None
        #: The signature of the latest call, if the cost rule chose dense for it.
        self._lost_call: Hashable = None
        weakref.finalize(self, release_spare_memory)

    def choice(self) -> str:
        sparse = self._chose_sparse
        if sparse is None:
            sparse = (index := self.index()) is not None and costs.usually_wins(index)
        return "sparse" if sparse else "dense"

    def has_masked(self, gradient: Tensor) -> bool:
        return (
            bool(self._trains_sparse)
            and (index := self.index()) is not None
            and index.has_made(gradient)
        )

    def update(self, step: Step, weight: Tensor) -> bool:
        if not self._trains_sparse or not can_run_kernels() or (index := self.index()) is None:
            return False
        return updates.update(step.optimizer, step.groups[weight], weight, index.positions)

    def index(self) -> SparseWeight | None:
        """Return the index of the kept weights, or None if the kernels cannot take the layer."""
        module, weight, mask = self._module, self._stored(), own_buffers(self.mask)["mask"]
        geometry = geometry_of(module) if self._is_convolution else _ONE_TAP
        if (
            geometry is None
            or type(weight) is not nn.Parameter
            or not (weight.is_cpu and mask.is_cpu)
        ):
            return None
        groups = module.groups if self._is_convolution else 1
        return self._layer.index(weight, mask, self.mask.revision(), geometry, groups)

    def output(self, inputs: Tensor) -> Tensor | None:
        """Run the layer on the sparse kernels, or return None if it should run dense."""
        modes = function_modes()
        # A call like the last one gets the same answer. Asking again would slow a small layer down.
        if not modes and self._lost_call == self._call(inputs):
            return None
        self._lost_call = None
        # Someone else's mode may be there to change or to count the layer's operation.
        if not all(isinstance(mode, LayoutMode) for mode in modes):
            return None
        training, capture = torch.is_grad_enabled(), self.mask.capture
        output = None
        if not (training and capture is not None and capture.armed):
            with without_function_modes():
                output = self._if_it_wins(inputs, modes[-1] if modes else None)
            if training or self._trains_sparse is None:
                self._chose_sparse = output is not None
        if training:
            self._trains_sparse = output is not None
        return output

    def _if_it_wins(self, inputs: Tensor, mode: LayoutMode | None) -> Tensor | None:
        index, bias = None if self.mask.editing else self.index(), self._module.bias
        if index is None or not suits_kernels(inputs, bias, index):
            return None
        run, weight = sparse_conv2d if self._is_convolution else sparse_linear, self._stored()
        output = run(inputs, weight, bias, index, self.mask.can_hand_out(weight), mode)
        if output is None and mode is None:
            self._lost_call = self._call(inputs)
        return output

    def _call(self, inputs: Tensor) -> Hashable:
        """Sum up what the cost rule's choice depends on, to compare one call with the next."""
        shape = None if inputs.is_nested else inputs.shape
        return shape, torch.is_grad_enabled(), self.mask.revision()

    def _stored(self) -> Any:
        return own_parameters(self._module)["weight"]


def _chain_of(module: nn.Module) -> Any:
    return own_modules(own_modules(module)["parametrizations"]).get("weight")


def enable(model: nn.Module, masked: Iterable[tuple[Any, Mask]]) -> None:
    """Give each masked `weight` that the kernels cover a kernel."""
    convolutions = []
    for module, mask in masked:
        generated: Any = type(module)
        stock = stock_class_of(module)
        if (
            stock is None
            or "forward" in vars(module)
            or overrides_forward(generated.__bases__[0], stock)
        ):
            continue
        kernel = MaskedKernel(module, mask, stock not in (nn.Linear, nn.Conv2d))
        mask.use_kernel(kernel, own_parameters(module)["weight"])
        generated.forward = _forward_of(stock)
        if stock is nn.Conv2d:
            convolutions.append(kernel)
    if convolutions and not isinstance(vars(model).get("forward"), ForwardWrapper):
        model.forward = _ForwardInLayoutMode(model, convolutions)


def _forward_of(stock: type[nn.Module]) -> Any:
    """Make a `forward` that tries the layer's kernel, and falls back on the stock class's."""

    @functools.wraps(stock.forward)
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) in STOCK_TYPES and not torch.compiler.is_compiling():
            chain = _chain_of(module)
            if chain is not None and len(links := own_modules(chain)) == 1 and not kwargs:
                kernel = getattr(links["0"], "kernel", None)
                if kernel is not None and (output := kernel.output(args[0])) is not None:
                    return output
        return stock.forward(module, *args, **kwargs)

    return forward


class _ForwardInLayoutMode(ForwardWrapper):
    """The model's forward pass inside a LayoutMode."""

    def __init__(self, model: nn.Module, convolutions: list[MaskedKernel]) -> None:
        super().__init__(model)
        functools.update_wrapper(self, model.forward, updated=())
        self.convolutions = convolutions
        self._idle_call: Hashable = None
        """The signature of the latest call if the mode gained nothing, so the next skips it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or function_modes() or needs_stock_operations():
            return self.inner(*args, **kwargs)
        given = (*args, *kwargs.values())
        tensors = [value for value in given if type(value) is Tensor and not value.is_nested]
        call = self._call(tensors)
        if call == self._idle_call or not (share := self._share_that_may_win(tensors)):
            self._idle_call = call
            return self.inner(*args, **kwargs)
        with LayoutMode(share) as mode:
            output = self.inner(*args, **kwargs)
        self._idle_call = call if mode.is_idle else None
        if not mode.tracker.is_empty():
            for leaf in leaves_of(output):  # One may be an alias that the mode has never seen.
                mode.tracker.settle(leaf)
        return output

    def _call(self, tensors: list[Tensor]) -> Hashable:
        """Sum up what decides whether any convolution runs faster on the sparse kernels."""
        return (
            tuple((tensor.shape, tensor.dtype, tensor.is_cpu) for tensor in tensors),
            tuple(kernel.mask.revision() for kernel in self.convolutions),
            torch.is_grad_enabled(),
            self.model.training,
        )

    def _share_that_may_win(self, tensors: list[Tensor]) -> float:
        """Return the share of convolutions that may run sparse, or 0 without a LayoutMode."""
        batch = next(
            (len(tensor) for tensor in tensors if tensor.dim() == 4 and len(tensor)), _USUAL_BATCH
        )
        indices = (kernel.index() for kernel in self.convolutions)
        winners = sum(index is not None and costs.may_win(index, batch) for index in indices)
        if not winners or _has_opaque_part(self.model):
            return 0
        return winners / len(self.convolutions)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_ForwardInLayoutMode":
        """A copy of the model has no kernels, so its wrapper only passes calls on."""
        replica = copy.copy(self)
        replica.model, replica.own_forward = copy.deepcopy((self.model, self.own_forward), memo)
        replica.convolutions = []
        vars(replica).pop("__wrapped__", None)
        return replica


def _has_opaque_part(module: nn.Module) -> bool:
    """Whether a submodule rules out a LayoutMode.

    A LayoutMode cannot see into compiled code, and PyTorch's encoder takes another path under one.
    """
    return any(
        child is not None
        and (
            isinstance(child, torch.jit.ScriptModule | nn.TransformerEncoder)
            or is_compiled_module(child)
            or (name != "parametrizations" and _has_opaque_part(child))
        )
        for name, child in own_modules(module).items()
    )
