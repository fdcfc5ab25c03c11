"""Removing pruned hidden units from the MLPs of transformers, which torch.fx often cannot trace.

One forward pass follows each linear layer's output through operations that treat each entry by
itself. A unit goes if its value no longer depends on the input, or if the next layer ignores it.
"""

import re
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparsetrain.sparsity.layers.examples import run_example, tensors_in
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.layers.weight_kinds import Layout

_POINTWISE = re.compile(
    r"gelu|relu6?|leaky_relu|elu|silu|mish|hardswish|tanh|sigmoid|erf|square|pow|neg|dropout"
    r"|[ri]?(add|sub|mul|div|truediv)|clone|contiguous|to|float"
)


@dataclass(eq=False)
class _Hidden:
    """The units that some layers write together, as the two of a gated MLP do, and others read."""

    writers: list[nn.Module]
    readers: dict[nn.Module, "_Followed"] = field(default_factory=dict)
    is_pinned: bool = False
    """Whether all units must stay, because something else uses them or a layer is called twice."""


@dataclass(frozen=True)
class _Followed:
    """A tensor whose last axis is the units of some layers."""

    layers: frozenset[nn.Module]
    is_constant: Tensor
    """For each unit, whether its value is the same for every input."""
    first_token: Tensor
    """The units' values for the example's first token, and so those of the constant units."""

    @property
    def is_zero(self) -> Tensor:
        return self.is_constant & (self.first_token == 0)


def remove_pruned_width(model: nn.Module, example: Any) -> bool:
    """Narrow a stock model in place. Returns whether it has any MLP over tokens."""
    slots = find_slots(model).values()
    layouts = {
        slot.owners[0][0]: slot.kind.layout
        for slot in slots
        if slot.is_layer_weight and slot.parameter.dim() == 2 and len(slot.owners) == 1
        if slot.kind.count_uses is not None
    }
    trace = _Trace(layouts)
    with ExitStack() as stack:
        for layer in layouts:
            stack.enter_context(layer.register_forward_pre_hook(trace.before_layer))
            stack.enter_context(layer.register_forward_hook(trace.after_layer))
        with trace:
            trace.pin(run_example(model, example))
    found = [units for units in trace.hidden() if units.readers and not units.is_pinned]
    for hidden in reversed(found):  # A layer that reads and writes then loses its rows first.
        _narrow(hidden, layouts)
    return bool(found)


def _narrow(hidden: _Hidden, layouts: dict[nn.Module, Layout]) -> None:
    def rows_of(layer: Any) -> Tensor:
        return layouts[layer].to_rows(layer.weight)[0]

    units = rows_of(hidden.writers[0])
    needed = torch.zeros(len(units), dtype=torch.bool, device=units.device)
    for reader, given in hidden.readers.items():
        # A constant that is not zero can move into the reader's bias, if that has one.
        is_known = given.is_zero if reader.bias is None else given.is_constant
        needed |= ~is_known & rows_of(reader).any(0)
    if not needed.any():
        needed[0] = True  # PyTorch's layers need at least one unit.
    for reader, given in hidden.readers.items():
        tensors = {"weight": layouts[reader].from_rows([rows_of(reader)[:, needed]])}
        if isinstance(reader.bias, Tensor):
            tensors["bias"] = reader.bias + rows_of(reader)[:, ~needed] @ given.first_token[~needed]
        resize_linear(reader, tensors)
    for writer in hidden.writers:
        tensors = {"weight": layouts[writer].from_rows([rows_of(writer)[needed]])}
        if isinstance(writer.bias, Tensor):
            tensors["bias"] = writer.bias[needed]
        resize_linear(writer, tensors)


def resize_linear(layer: Any, tensors: dict[str, Tensor]) -> None:
    """Give an `nn.Linear`, or a `Conv1D` of transformers, tensors of other widths."""
    for key, tensor in tensors.items():
        setattr(layer, key, nn.Parameter(tensor.contiguous(), getattr(layer, key).requires_grad))
    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = layer.weight.shape
    else:
        layer.nx, layer.nf = layer.weight.shape


class _Trace(TorchFunctionMode):
    """Watches a forward pass, to learn which linear layers read the outputs of which others."""

    def __init__(self, layouts: dict[nn.Module, Layout]) -> None:
        super().__init__()
        self._layouts, self._is_inside_layer = layouts, False
        self._followed: dict[Tensor, _Followed] = {}
        self._reads: list[tuple[nn.Module, _Followed]] = []
        self._calls: list[nn.Module] = []
        self._together: list[frozenset[nn.Module]] = []
        self._pinned: set[nn.Module] = set()

    def before_layer(self, layer: nn.Module, args: Any) -> None:
        self._is_inside_layer = True
        if args and args[0] in self._followed:
            self._reads.append((layer, self._followed[args[0]]))

    def after_layer(self, layer: Any, args: Any, output: Any) -> None:
        self._calls.append(layer)
        if isinstance(output, Tensor) and output.dim() > 2:
            is_constant = ~self._layouts[layer].to_rows(layer.weight)[0].any(1)
            self._follow(output, frozenset([layer]), is_constant)
        self._is_inside_layer = False

    def pin(self, values: Any) -> None:
        """Keep all units of the layers that these tensors come from."""
        for tensor in tensors_in(values):
            if tensor in self._followed:
                self._pinned |= self._followed[tensor].layers

    def hidden(self) -> list[_Hidden]:
        """Group the layers whose outputs were combined, and find the readers of each group."""
        groups = {layer: frozenset([layer]) for layer in self._calls}
        for layers in self._together:
            joined = frozenset().union(*(groups[layer] for layer in layers))
            groups |= dict.fromkeys(joined, joined)
        found = []
        for writers in dict.fromkeys(groups.values()):
            readers = {layer: given for layer, given in self._reads if given.layers <= writers}
            is_reused = any(self._calls.count(layer) > 1 for layer in (*writers, *readers))
            found.append(_Hidden(list(writers), readers, is_reused or bool(writers & self._pinned)))
        return found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = [] if self._is_inside_layer else list(tensors_in([args, kwargs or {}]))
        known = [self._followed[operand] for operand in operands if operand in self._followed]
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        if not known or (next(tensors_in(result), None) is None and name != "setitem"):
            return result
        widths = {
            each.shape[-1] if each in self._followed else None
            for each in operands
            if each.numel() > 1
        }
        if not _POINTWISE.fullmatch(name) or len(widths) > 1 or None in widths:
            self.pin(operands)
            return result
        is_constant = torch.stack([units.is_constant for units in known]).all(0)
        if name.endswith("mul"):
            is_constant |= torch.stack([units.is_zero for units in known]).any(0)
        self._together.append(frozenset().union(*(units.layers for units in known)))
        self._follow(result, self._together[-1], is_constant)
        return result

    def _follow(self, tensor: Tensor, layers: frozenset[nn.Module], is_constant: Tensor) -> None:
        self._followed[tensor] = _Followed(layers, is_constant, tensor.flatten(0, -2)[0].clone())
