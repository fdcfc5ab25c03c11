"""Seeing what each weight is multiplied by in a forward pass.

A hook shows the input of a layer that is called. Other weights are found among the arguments of
PyTorch's functions: stacks of experts, attention's and recurrent weights, and those that a model
takes out of their layers, as Mamba does.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sparsetrain.base.precision import without_autocast
from sparsetrain.base.torch_internals.modules import own_parameters
from sparsetrain.base.torch_internals.tensors import has_storage
from sparsetrain.sparsity.calibration.layer_inputs import (
    CONVOLUTIONS,
    Window,
    as_matrices,
    holds_experts,
    obstacle,
)
from sparsetrain.sparsity.layers.examples import tensors_in
from sparsetrain.sparsity.layers.fused import FusedProducts, Product
from sparsetrain.sparsity.layers.names import Slot

_PRODUCTS = {
    *(torch.matmul, torch.mm, torch.bmm),
    *(Tensor.matmul, Tensor.mm, Tensor.bmm, Tensor.__matmul__),
}
_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_CONVOLUTION_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


@dataclass(frozen=True)
class Use:
    """One product of a weight with some inputs."""

    name: str
    inputs: Tensor
    """Vectors along the last axis or, for a convolution, its images."""
    group: int | None = None
    """Which of the weight's matrices they meet, such as an expert. None stands for all."""
    window: Window | None = None
    real: Tensor | None = None
    """Marks the vectors that are not padding, if attention's `key_padding_mask` has said which."""


class Watcher:
    """Shows the uses of a model's weights, and notes which of them need more than a hook."""

    def __init__(self, model: nn.Module) -> None:
        self._attentions = [m for m in model.modules() if isinstance(m, nn.MultiheadAttention)]
        #: The weights whose layers have been called.
        self._called: set[str] = set()
        self.read: set[str] = set()
        """The other weights that some function has taken, whether in a known product or not."""
        #: The real tokens of the latest self-attention that was told them, in its own layout.
        self._attended: Tensor | None = None

    def start_pass(self) -> None:
        self._attended = None

    @contextmanager
    def watching(self, slots: Mapping[str, Slot], see: Callable[[Use], None]) -> Iterator[None]:
        """Inside the block, call `see` with each use of these weights."""

        def show(use: Use) -> None:
            with without_autocast(use.inputs.device):
                see(use)

        loose = {n: s for n, s in slots.items() if not s.kind.is_fused and n not in self._called}

        def see_call(name: str, layer: Any, args: Any, kwargs: Any) -> None:
            self._called.add(name)
            loose.pop(name, None)  # The product inside the layer must not count again.
            inputs, real = next(tensors_in([args, kwargs])), self._attended
            if isinstance(layer, CONVOLUTIONS):
                show(Use(name, inputs, window=Window.of(layer)))
            else:
                fits = real is not None and real.shape == inputs.shape[:-1]
                show(Use(name, inputs, real=real if fits else None))

        with ExitStack() as stack:
            for name, slot in slots.items():
                for layer, _ in slot.owners if obstacle(slot) is None else ():
                    hook = partial(see_call, name)
                    stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            if loose:
                stack.enter_context(_LooseProducts(loose, self.read, show))
            if self._attentions or any(slot.kind.is_fused for slot in slots.values()):
                stack.enter_context(FusedProducts(partial(self._see_fused, slots, show)))
            yield

    def _see_fused(
        self, slots: Mapping[str, Slot], show: Callable[[Use], None], product: Product
    ) -> None:
        for attention in self._attentions if product.is_self_attention else ():
            if attention.out_proj.weight is product.weight:
                # The layers after it see the same tokens, and are not told which are padding.
                real = product.real
                self._attended = real if real is None or attention.batch_first else real.t()
        for name, slot in slots.items():
            if any(own_parameters(m)[key] is product.weight for m, key in slot.owners):
                for group, part in enumerate(product.inputs()):
                    show(Use(name, part.values, group, real=part.real))


class _LooseProducts(TorchFunctionMode):
    """Finds weights, and views of them, among the factors of products and convolutions."""

    def __init__(
        self, slots: Mapping[str, Slot], read: set[str], show: Callable[[Use], None]
    ) -> None:
        super().__init__()
        self._slots, self._read, self._show = slots, read, show

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor | tuple):
            return result
        given, factors = set(tensors_in([args, kwargs])), _factors(func, args, kwargs)
        for name, slot in self._slots.items():
            module, key = slot.owners[0]
            weight = own_parameters(module)[key]  # It is replaced whenever it changes device.
            if weight in given:
                self._read.add(name)
            for inputs, factor, window in factors:
                if _shares_storage(factor, weight):
                    for use in _uses(Use(name, inputs, window=window), factor, weight, slot):
                        self._show(use)
        return result


def _factors(func: Any, args: Any, kwargs: Any) -> list[tuple[Tensor, Tensor, Window | None]]:
    """List a call's ways to be read as (inputs, a weight with outputs first, a window)."""
    if func is functional.linear or func in _CONVOLUTIONS:
        given = dict(zip(_CONVOLUTION_ARGUMENTS, args, strict=False)) | kwargs
        window = None if func is functional.linear else Window.of_call(given)
        return [(given["input"], given["weight"], window)]
    pair = args[1:3] if func in (torch.addmm, torch.baddbmm) else args[:2] * (func in _PRODUCTS)
    if len(pair) < 2:
        return []
    left, right = pair
    as_columns = right.mT if right.dim() > 1 else right
    return [(left, as_columns, None), (as_columns, left, None)]


def _shares_storage(factor: Tensor, weight: Tensor) -> bool:
    if weight.is_meta or not has_storage(factor) or factor.dtype != weight.dtype:
        return False
    return factor.untyped_storage().data_ptr() == weight.untyped_storage().data_ptr()


def _uses(use: Use, factor: Tensor, weight: Tensor, slot: Slot) -> Iterator[Use]:
    """Yield the use if `factor` is one of the weight's matrices or all of them, and not turned."""
    offset = int(factor.storage_offset()) - int(weight.storage_offset())
    if use.window is not None or isinstance(slot.module, CONVOLUTIONS):
        groups = getattr(slot.module, "groups", 1)
        if use.window and use.window.groups == groups and not offset and _alike(factor, weight):
            yield use
        return
    matrices = as_matrices(weight, slot)
    if not holds_experts(slot):
        if not offset and _alike(factor, matrices[0]):
            yield use
    elif factor.dim() == 2:
        expert, rest = divmod(offset, matrices.stride(0))
        if not rest and 0 <= expert < len(matrices) and _alike(factor, matrices[0]):
            yield replace(use, group=expert)
    elif not offset and _alike(factor, matrices):
        # Llama 4 gives every expert every token, as zeros where it was not routed there.
        inputs = use.inputs.expand(len(matrices), -1, -1) if use.inputs.dim() < 4 else use.inputs
        for expert, rows in enumerate(inputs.unbind(-3)):
            yield replace(use, inputs=rows[rows.ne(0).any(-1)], group=expert)


def _alike(first: Tensor, second: Tensor) -> bool:
    """Whether two views step through memory in the same way. Axes of length 1 take no steps."""
    steps = [
        [pair for pair in zip(view.shape, view.stride(), strict=True) if pair[0] != 1]
        for view in (first, second)
    ]
    return steps[0] == steps[1] and first.shape[-1] == second.shape[-1]


class _EagerConfig:
    """A config of transformers, as it would be with the plain implementation of experts."""

    _experts_implementation = "eager"

    def __init__(self, config: object) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


@contextmanager
def eager_experts(slots: Mapping[str, Slot]) -> Iterator[None]:
    """Have transformers run these experts one by one, since its other kernels hide the inputs."""
    with ExitStack() as stack:
        for module in {slot.module for slot in slots.values() if holds_experts(slot)}:
            if hasattr(config := vars(module).get("config"), "_experts_implementation"):
                stack.callback(vars(module).update, config=config)
                vars(module).update(config=_EagerConfig(config))
        yield
