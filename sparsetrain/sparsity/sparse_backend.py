"""Putting masked layers on the sparse kernels. Imported only on request, since it loads Numba."""

import copy
import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.kernels.flow import Flow
from sparsetrain.kernels.layers import SparseLayer, is_transformed, window_of
from sparsetrain.kernels.memory import release_spare_memory
from sparsetrain.kernels.sgd import sgd_step
from sparsetrain.sparsity.masking.baking import ForwardWrapper
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.stepping.hooks import Step
from sparsetrain.torch_internals import (
    map_leaves,
    overrides_forward,
    own_buffers,
    own_modules,
    own_parameters,
    without_function_modes,
)


class MaskedKernel:
    """Joins a Mask to a SparseLayer."""

    def __init__(self, mask: Mask, layer: SparseLayer) -> None:
        self._mask, self._layer = mask, layer
        self._chose_sparse: bool | None = None
        self.trains_sparse: bool | None = None
        weakref.finalize(self, release_spare_memory)

    def choice(self) -> str:
        """What the latest ordinary pass chose or, before any, what is likely."""
        sparse = self._chose_sparse
        if sparse is None:
            sparse = self._mask.mask.is_cpu and self._layer.usually_wins(self._mask.mask)
        return "sparse" if sparse else "dense"

    def __call__(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        mask: Any = self._mask
        output, training = None, torch.is_grad_enabled()
        if not (training and mask.capture is not None and mask.capture.armed):
            output = self._layer(inputs, weight, bias, own_buffers(mask)["mask"], mask.revision())
            if training or self.trains_sparse is None:
                self._chose_sparse = output is not None
        if training:
            self.trains_sparse = output is not None
        return output

    def may_win(self, weight: Tensor) -> bool:
        return self._layer.may_win(weight, self._mask.mask, self._mask.revision())

    def take_over_sgd(self, step: Step, weight: Tensor) -> None:
        """Update the kept entries here, and spare the optimizer its passes over the zeros."""
        optimizer, mask = step.optimizer, self._mask
        if weight not in step.groups or not weight.is_cpu:
            return
        positions = self._layer.index(weight, mask.mask, mask.revision()).positions
        momentum = optimizer.state.get(weight, {}).get("momentum_buffer")
        if sgd_step(weight, momentum, positions, step.groups[weight]):
            step.skip(weight)


def enable(model: nn.Module, masked: Iterable[tuple[Any, Mask]]) -> None:
    """Give each masked `weight` that the kernels cover a kernel."""
    convolutions = []
    for module, mask in masked:
        generated: Any = type(module)
        stock = nn.Linear if isinstance(module, nn.Linear) else nn.Conv2d
        customised = "forward" in vars(module) or overrides_forward(generated.__bases__[0], stock)
        if not customised and (window := window_of(module)) is not None:
            mask.kernel = kernel = MaskedKernel(mask, SparseLayer(module, window))
            generated.forward = _forward
            if stock is nn.Conv2d:
                convolutions.append((kernel, module.parametrizations["weight"]))
    if convolutions and not isinstance(vars(model).get("forward"), ForwardWrapper):
        model.forward = _FlowingForward(model, convolutions)


def _forward(module: Any, input: Tensor) -> Any:
    chain = own_modules(own_modules(module)["parametrizations"]).get("weight")
    if chain is not None and len(own_modules(chain)) == 1 and not torch.compiler.is_compiling():
        kernel = getattr(own_modules(chain)["0"], "kernel", None)
        if kernel is not None and type(input) in (Tensor, nn.Parameter):
            with without_function_modes():  # Flow has nothing to do for our own calls.
                output = kernel(input, own_parameters(chain)["original"], module.bias)
            if output is not None:
                return output
    stock = nn.Linear if isinstance(module, nn.Linear) else nn.Conv2d
    return stock.forward(module, input)


class _FlowingForward(ForwardWrapper):
    """The model's forward pass inside a Flow. What it returns is in a stock layout."""

    def __init__(self, model: nn.Module, convolutions: list[tuple[MaskedKernel, Any]]) -> None:
        super().__init__(model)
        functools.update_wrapper(self, model.forward, updated=())
        self.convolutions = convolutions

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_transformed() or not self._any_may_win():
            return self.inner(*args, **kwargs)
        flow = Flow()
        given = [each for each in args if isinstance(each, Tensor) and each.dim() == 4]
        weights = [chain.original for _, chain in self.convolutions]
        flow.channels_last = any(
            each.is_contiguous(memory_format=torch.channels_last) and not each.is_contiguous()
            for each in (*given, *weights)
        )
        with flow:
            output = self.inner(*args, **kwargs)
        return flow.stock(output) if isinstance(output, Tensor) else map_leaves(flow.stock, output)

    def _any_may_win(self) -> bool:
        return any(kernel.may_win(chain.original) for kernel, chain in self.convolutions)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_FlowingForward":
        """A copy of the model has no kernels, so its wrapper only passes calls on."""
        replica = copy.copy(self)
        replica.model, replica.own_forward = copy.deepcopy((self.model, self.own_forward), memo)
        replica.convolutions = []
        vars(replica).pop("__wrapped__", None)
        return replica
