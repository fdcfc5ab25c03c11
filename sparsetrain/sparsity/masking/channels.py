"""The bias and norm entries that belong to a layer's output channels.

A zeroed filter still emits a constant through them, so they are pruned with it.
"""

import re
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparsetrain.base.torch_internals.tensors import version_of
from sparsetrain.errors import UsageError, refuse_in_new_runs
from sparsetrain.sparsity.layers.examples import run_example, tensors_in
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.masking.baking import bake
from sparsetrain.sparsity.masking.preservation import preserved_generators

#: The operations that leave a channel of zeros as it is.
_KEEPS_ZEROS = re.compile(
    r"(relu6?|leaky_relu|elu|gelu|silu|mish|tanh|hardtanh|hardswish|dropout\w*|\w*pool\dd\w*"
    r"|permute|transpose|contiguous|clone|to|float)_?"
)


def channel_followers(model: nn.Module, weights: Collection[str], example: Any) -> dict[str, str]:
    """Maps the biases and norm tensors that would refill a pruned channel to their weights."""
    plain = bake(model).eval()
    slots = find_slots(plain)
    names = {slot.parameter: name for name, slot in slots.items()}
    layers: dict[Any, str] = {module: name for name in weights for module, _ in slots[name].owners}
    followers = {
        names[layer.bias]: name
        for layer, name in layers.items()
        if getattr(layer, "bias", None) is not None
    }
    norms = [module for module in plain.modules() if _can_refill_a_channel(module)]
    if not norms:
        return followers
    if example is None:
        raise UsageError(
            "Channel pruning needs example=, an input for the model, to find the norm that follows "
            "each layer."
        )
    for norm, name in _layers_before(norms, layers, plain, example).items():
        channels = len(slots[name].kind.layout.to_rows(slots[name].parameter)[0])
        own = [p for p in norm.parameters() if p.numel() == channels == len(p)]
        if own and len(own) == len(list(norm.parameters())):
            followers.update({names[parameter]: name for parameter in own})
        else:
            refuse_in_new_runs(
                f"The {type(norm).__name__} after {name!r} has no scale for each channel, so a "
                "pruned channel would not be zero after it. Exclude the layer, or use a norm with "
                "such a scale, as affine=True gives."
            )
    return followers


def summed_layers(model: nn.Module, weights: Collection[str], example: Any) -> list[list[str]]:
    """Group the weights whose output channels are added to each other, as by a shortcut."""
    plain, origins = bake(model).eval(), _Origins(follows_sums=True)
    slots = find_slots(plain)
    entering: dict[nn.Module, str | None] = {}
    origins.follow({layer: name for name in weights for layer, _ in slots[name].owners}, plain)
    for norm in filter(_can_refill_a_channel, plain.modules()):
        norm.register_forward_pre_hook(
            lambda m, inputs: entering.update({m: origins.of(inputs[0])})
        )
        norm.register_forward_hook(lambda m, _, output: origins.note(output, entering[m]))
    with preserved_generators(), torch.no_grad(), origins:
        run_example(plain, example)
    groups = {name: [name] for name in weights}
    for first, second in origins.sums:
        joined = sorted({*groups[first], *groups[second]}, key=list(weights).index)
        groups |= dict.fromkeys(joined, joined)
    return [group for name, group in groups.items() if name == group[0]]


def _can_refill_a_channel(module: nn.Module) -> bool:
    """Whether a module is a norm that can turn a channel of zeros into something else.

    Norms are known by their class names, since most libraries have some of their own.
    """
    kind = type(module).__name__
    if "Norm" not in kind or isinstance(module, nn.LocalResponseNorm):
        return False
    inner = (parameter for child in module.children() for parameter in child.parameters())
    if next(inner, None) is not None:  # A block with a norm in it, such as Conv2dNormActivation.
        return False
    only_scales = "RMS" in kind.upper() or kind == "T5LayerNorm"
    is_per_channel = "Instance" in kind and not getattr(module, "track_running_stats", False)
    return not (only_scales or is_per_channel) or getattr(module, "bias", None) is not None


def _layers_before(
    norms: list[nn.Module], layers: dict[Any, str], plain: nn.Module, example: Any
) -> dict[nn.Module, str]:
    """Map each norm that a pruned channel would reach as zeros to that channel's weight."""
    origins, found = _Origins(), {}

    def before_norm(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and (name := origins.of(inputs[0])) is not None:
            found[norm] = name

    origins.follow(layers, plain)
    for norm in norms:
        norm.register_forward_pre_hook(before_norm)
    with preserved_generators(), torch.no_grad(), origins:
        run_example(plain, example)
    return found


class _Origins(TorchFunctionMode):
    """Follows each layer's output through the operations that keep its zeros."""

    def __init__(self, follows_sums: bool = False) -> None:
        super().__init__()
        self._known: dict[Tensor, tuple[str | None, int]] = {}
        self._follows_sums = follows_sums
        self.sums: list[tuple[str, str]] = []

    def follow(self, layers: dict[Any, str], model: nn.Module) -> None:
        """Note each layer's outputs under its weight's name."""

        def after(name: str, _module: nn.Module, _inputs: object, output: Any) -> None:
            self.note(next(tensors_in(output)), name)

        for module in model.modules():
            # Attention never calls its output projection, and returns what that would.
            layer = module.out_proj if isinstance(module, nn.MultiheadAttention) else module
            if layer in layers:
                module.register_forward_hook(partial(after, layers[layer]))

    def note(self, tensor: Tensor, name: str | None) -> None:
        self._known[tensor] = name, version_of(tensor)

    def of(self, tensor: Tensor) -> str | None:
        name, version = self._known.get(tensor, (None, None))
        # A new version means that a shortcut was added in place, so the channel is not silent.
        return name if name is not None and version == version_of(tensor) else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation, name = getattr(func, "__name__", ""), None
        if args and isinstance(args[0], Tensor) and _KEEPS_ZEROS.fullmatch(operation):
            name = self.of(args[0])
        if self._follows_sums and operation.strip("_") in ("add", "iadd"):
            terms = [term for term in args if isinstance(term, Tensor)]
            if len(terms) == 2 and terms[0].shape == terms[1].shape:
                first, second = map(self.of, terms)
                if first and second:
                    self.sums.append((first, second))
                name = first or second
        result = func(*args, **(kwargs or {}))
        if name is not None and isinstance(result, Tensor):
            self.note(result, name)
        return result
