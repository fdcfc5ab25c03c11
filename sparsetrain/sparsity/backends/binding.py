"""Offering each masked layer to a backend, and sending the layer's calls to its kernel."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.modules import overrides_forward, own_modules
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.backends import registry
from sparsetrain.sparsity.backends.kernel import ASIDE, Kernel, MaskedLayer
from sparsetrain.sparsity.layers.weight_kinds import stock_class_of
from sparsetrain.sparsity.masking.masked_tensor import MaskedTensor
from sparsetrain.sparsity.masking.recomputing import recomputed
from sparsetrain.sparsity.parts.patterns import Pattern

_STOCK_TYPES = (Tensor, nn.Parameter)


def bind_layers(
    model: nn.Module, tensors: Mapping[str, MaskedTensor], pattern: Pattern, backend: str
) -> None:
    """Offer `backend` each of these tensors that it has not been offered yet."""
    for name, tensor in tensors.items():
        mask, (module, _) = tensor.parametrization, tensor.owners[0]
        if mask.binding is not None:
            continue
        mask.declined, stock = _obstacle(tensor), stock_class_of(module)
        if mask.declined is None and stock is not None:
            layer = MaskedLayer(name, module, stock, mask, pattern, model, backend == registry.AUTO)
            mask.binding = _Binding(layer, backend)
            mask.binding.follow()


def _obstacle(tensor: MaskedTensor) -> str | None:
    """Say why no backend can run a tensor's layer, or return None."""
    (module, key), *others = tensor.owners
    if (stock := stock_class_of(module)) is None or key != "weight":
        return "kernels take only the weights of Linear, Conv2d and transformers' Conv1D"
    if others:
        return "its weight is tied to another layer's"
    if "forward" in vars(module) or overrides_forward(type(module).__bases__[0], stock):
        return "its layer has a forward method of its own"
    return "FSDP2 has sharded it" if tensor.parametrization.is_sharded else None


class _Binding:
    """Keeps one layer on the kernel that suits its present device and dtype."""

    def __init__(self, layer: MaskedLayer, backend: str) -> None:
        self._layer, self._backend = layer, backend
        self._kernel: Kernel | None = None
        self._bound_for: Hashable = None

    def follow(self) -> None:
        layer = self._layer
        placement = layer.stored.device, layer.stored.dtype, layer.mask.device
        if placement != self._bound_for:
            self._bind()
            self._bound_for = placement
        elif self._kernel is not None:
            self._kernel.follow_mask()

    def _bind(self) -> None:
        layer, mask = self._layer, self._layer.parametrization
        found = self._ask()
        self._kernel, mask.declined = (None, found) if isinstance(found, str) else (found, None)
        if self._kernel is not mask.kernel:
            mask.use_kernel(self._kernel, layer.stored)
        if self._kernel is not None:
            self._kernel.follow_mask()
            self._kernel.follow_capture(mask.capture is not None and mask.capture.armed)
            forward = _forward_through_kernel(layer.stock_class)
            if getattr(mask, "is_recomputed", False):
                forward = _recomputing(forward)
            type(layer.module).forward = forward

    def _ask(self) -> Kernel | str:
        layer, name, device = self._layer, self._backend, self._layer.stored.device
        if device != layer.mask.device or device.type == "meta":
            return "its weight is offloaded, or is not on the device of its mask"
        if name in (registry.SPARSE, registry.AUTO):
            if (obstacle := registry.device_obstacle(device, layer.pattern)) is not None:
                return obstacle
            name = registry.kernels_of(device, layer.pattern) or name
        bind = registry.backend_named(name)
        with torch.inference_mode(False), torch.no_grad():
            found: object = bind(layer)
        if isinstance(found, Kernel) and getattr(found, "layer", None) is layer:
            found.backend = name
            return found
        if isinstance(found, str) and found:
            return found
        raise UsageError(
            f"For {layer.name}, the backend {name!r} returned {found!r}. It must return a reason "
            "to decline, or an st.parts.Kernel whose base class was given that layer."
        )


@functools.cache
def _forward_through_kernel(stock: Any) -> Callable[..., Any]:
    """Make a `forward` that tries the layer's kernel, and falls back on the stock class's.

    It finds the kernel through the module, since a copy of the model shares it and has no kernels.
    """

    @functools.wraps(stock.forward)
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        chain = own_modules(own_modules(module)["parametrizations"]).get("weight")
        if chain is not None:
            links = own_modules(chain)
            kernel = getattr(links["0"], "kernel", None)
            if kernel is None:
                pass
            elif len(links) > 1:
                kernel.note("its weight has a further parametrization", ASIDE)
            elif kwargs or len(args) != 1 or type(args[0]) not in _STOCK_TYPES:
                kernel.note("its input is a keyword argument, or no plain tensor", ASIDE)
            elif (output := kernel.run(args[0])) is not None:
                return output
        return stock.forward(module, *args, **kwargs)

    return forward


def shared_class(module: nn.Module) -> type:
    """Return a class for a masked module that reads its stored weights, and still has its kernel.

    Unlike the module's own class, it is the same for all such modules, so they can share a graph.
    """
    base: type = type(module).__bases__[0]
    forward = vars(type(module)).get("forward")
    return base if forward is None else _with_forward(base, forward)


@functools.cache
def _with_forward(base: type, forward: Callable[..., Any]) -> type:
    return type(base.__name__, (base,), {"forward": forward})


def _recomputing(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def recomputing_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        return recomputed(module, forward, module, *args, **kwargs)

    return recomputing_forward
