"""Running a model's forward pass so that activations stay in the CPU kernels' layout."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.dispatch import function_modes, is_compiled_module
from sparsetrain.base.torch_internals.modules import own_modules
from sparsetrain.base.torch_internals.tensors import leaves_of
from sparsetrain.kernels.layout_mode import LayoutMode, needs_stock_operations
from sparsetrain.sparsity.backends.cpu_kernel import CpuKernel
from sparsetrain.sparsity.backends.kernel import MaskedLayer
from sparsetrain.sparsity.masking.baking import ForwardWrapper
from sparsetrain.sparsity.masking.mask import Mask

_USUAL_BATCH = 128
_OPAQUE = (torch.jit.ScriptModule, nn.TransformerEncoder)


def keep_layout_between_layers(convolution: MaskedLayer) -> None:
    """Have the model's forward pass run in a LayoutMode whenever this layer may gain from one."""
    model = convolution.model
    if not isinstance(vars(model).get("forward"), ForwardWrapper):
        model.forward = _ForwardInLayoutMode(model)
    if isinstance(model.forward, _ForwardInLayoutMode):
        model.forward.convolutions[convolution.parametrization] = None


class _ForwardInLayoutMode(ForwardWrapper):
    """The model's forward pass inside a LayoutMode."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        functools.update_wrapper(self, model.forward, updated=())
        self.convolutions: dict[Mask, None] = {}
        """The masks of the convolutions that have had a CPU kernel, in order."""
        self._idle_call: object = None
        """The signature of the latest call if the mode gained nothing, so the next skips it."""
        self._latest: tuple[object, float] = None, 0
        """The signature of the latest call, and the share of convolutions that may win in it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or function_modes() or needs_stock_operations():
            return self.inner(*args, **kwargs)
        given = (*args, *kwargs.values())
        tensors = [value for value in given if type(value) is Tensor and not value.is_nested]
        call = self._call(tensors)
        if call != self._latest[0]:
            self._latest = call, self._share_that_may_win(tensors)
        share = self._latest[1]
        if call == self._idle_call or not share or _has_opaque_part(self.model):
            self._idle_call = call
            return self.inner(*args, **kwargs)
        with LayoutMode(share) as mode:
            output = self.inner(*args, **kwargs)
        self._idle_call = call if mode.is_idle else None
        if not mode.tracker.is_empty():
            for leaf in leaves_of(output):  # One may be an alias that the mode has never seen.
                mode.tracker.settle(leaf)
        return output

    def _call(self, tensors: list[Tensor]) -> object:
        """Sum up what decides whether any convolution runs faster on the sparse kernels."""
        return (
            tuple((tensor.shape, tensor.dtype, tensor.is_cpu) for tensor in tensors),
            [(m.revision(), m.needs_dense_gradient(), m.lifetime) for m in self.convolutions],
            torch.is_grad_enabled(),
            self.model.training,
        )

    def _share_that_may_win(self, tensors: list[Tensor]) -> float:
        """Return the share of convolutions that may run sparse in a LayoutMode."""
        batch = next(
            (len(tensor) for tensor in tensors if tensor.dim() == 4 and len(tensor)), _USUAL_BATCH
        )
        kernels = (mask.kernel for mask in self.convolutions)
        winners = sum(isinstance(k, CpuKernel) and k.may_keep_layout(batch) for k in kernels)
        return winners / max(len(self.convolutions), 1)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_ForwardInLayoutMode":
        """A copy of the model has no kernels, so its wrapper only passes calls on."""
        replica = copy.copy(self)
        replica.model, replica.own_forward = copy.deepcopy((self.model, self.own_forward), memo)
        replica.convolutions = {}
        vars(replica).pop("__wrapped__", None)
        return replica


def _has_opaque_part(module: nn.Module) -> bool:
    """Whether a submodule rules out a LayoutMode.

    A LayoutMode cannot see into compiled code, and PyTorch's encoder takes another path under one.
    """
    for name, child in own_modules(module).items():
        if child is None or name == "parametrizations":
            continue
        if isinstance(child, _OPAQUE) or is_compiled_module(child) or _has_opaque_part(child):
            return True
    return False
