"""Removing the channels that are always zero, for a smaller dense network.

Tensors whose channels must line up, as on both sides of a residual sum, form a group. A channel
goes only if it is zero throughout its group, and no operation that we do not know touches that.
"""

import inspect
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.shape_prop import ShapeProp
from torch.nn import functional

from sparsetrain.deploy.mlp_width import remove_pruned_width, resize_linear
from sparsetrain.errors import UsageError, warn
from sparsetrain.sparsity.layers.examples import as_arguments, run_example, tensors_in
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.layers.weight_kinds import kind_of_weight
from sparsetrain.sparsity.masking.baking import bake

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_RESIZABLE = (*_LAYERS, *_NORMS)
# These treat each channel by itself, and leave a zero channel zero.
_CHANNELWISE = {
    *(nn.Identity, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Hardswish, nn.Tanh),
    *(nn.Dropout, nn.Dropout2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    *(functional.relu, functional.gelu, functional.silu, functional.dropout, torch.relu, "relu"),
    *(functional.max_pool2d, functional.avg_pool2d, functional.adaptive_avg_pool2d),
}
_SUMS = {operator.add, operator.iadd, torch.add, "add", "add_"}
_FLATTENS = {nn.Flatten, torch.flatten, "flatten", "view", "reshape"}


@dataclass(eq=False)
class _Group:
    """Which channels of a group must stay. Merged groups share their root's answer."""

    needed: Tensor
    merged_into: "_Group | None" = None

    def root(self) -> "_Group":
        return self if self.merged_into is None else self.merged_into.root()


@dataclass(frozen=True)
class _Channels:
    """A tensor's second axis: its group, and how many entries a channel became when flattened."""

    group: _Group
    repeats: int = 1

    def kept(self) -> Tensor:
        needed = self.group.root().needed.clone()
        if not needed.any():
            needed[0] = True  # PyTorch's layers need at least one channel.
        return needed.repeat_interleave(self.repeats)

    def need(self, entries: Tensor) -> None:
        self.group.root().needed |= entries.view(-1, self.repeats).any(1)

    def pin(self) -> None:
        """Keep every channel of the group."""
        self.group.root().needed.fill_(True)

    def merge(self, other: "_Channels") -> None:
        if (theirs := other.group.root()) is not (ours := self.group.root()):
            ours.needed |= theirs.needed
            theirs.merged_into = ours


@torch.no_grad()
def shrink(model: nn.Module, example: Any) -> nn.Module:
    """Make a smaller dense network, by removing the channels that are always zero.

    A channel goes if its weights and bias are zero, and any BatchNorm after it leaves it zero.
    Across a residual sum, it must be zero in every branch. That needs a model that `torch.fx` can
    trace. From a transformer, traceable or not, the pruned hidden units of each MLP are removed. A
    warning names the layers that keep pruned channels.

    Args:
        model: A masked or stock model, which is left as it is.
        example: An input batch, a tuple of arguments or a mapping of keywords. The result is
            checked against `model` on it.

    Returns:
        A copy of the same class, in eval mode and without masks.

    Raises:
        UsageError: If the model can neither be traced nor has such MLPs, or if the copy's outputs
            differ.

    Examples:
        >>> from sparsetrain import deploy
        >>> model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.ReLU(), nn.Linear(8, 2))
        >>> _ = nn.init.zeros_(model[0].weight[3:])
        >>> smaller = deploy.shrink(model, torch.rand(2, 4))
        >>> smaller[0].out_features, smaller[2].in_features
        (3, 3)
    """
    plain = bake(model).eval()
    expected = run_example(plain, example)
    has_mlps = remove_pruned_width(plain, example)
    try:
        graph = fx.symbolic_trace(plain)
        args, keywords = as_arguments(example, plain)
        ShapeProp(graph).propagate(*inspect.signature(plain.forward).bind(*args, **keywords).args)
    except Exception as error:  # Tracing runs the user's forward pass on stand-ins.
        if not has_mlps:
            raise UsageError(f"Shrinking needs a model that torch.fx can trace: {error}") from None
    else:
        _remove_zero_channels(graph)
    try:
        outputs = (list(tensors_in(output)) for output in (run_example(plain, example), expected))
        torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"The model's forward pass depends on its widths: {error}") from None
    _warn_of_what_stays(plain)
    return plain


def _remove_zero_channels(graph: fx.GraphModule) -> None:
    for module, (read, written) in _channels_of_modules(graph).items():
        tensors = dict(module.state_dict())
        if written is not None:
            tensors = {k: t[written.kept()] if t.dim() else t for k, t in tensors.items()}
        if read is not None and isinstance(module, _LAYERS):
            tensors["weight"] = tensors["weight"][:, read.kept()]
        replace_tensors(module, tensors)


def _warn_of_what_stays(plain: nn.Module) -> None:
    counts = {
        name.removesuffix(".weight"): sum(
            int((~rows.flatten(1).any(1)).sum())
            for rows in slot.kind.layout.to_rows(slot.parameter)
        )
        for name, slot in find_slots(plain).items()
        if slot.is_layer_weight and not (slot.kind.rowless or slot.kind.channelless)
    }
    if left := [f"{name} ({count:,})" for name, count in counts.items() if count]:
        more = f", and {len(left) - 8} more layers" if len(left) > 8 else ""
        warn(
            f"These keep pruned channels: {', '.join(left[:8])}{more}. Such a channel feeds a "
            "residual sum, attention's heads, the model's output or an operation that depends on "
            "the width, or it still has a bias."
        )


def is_resizable(module: nn.Module) -> bool:
    kind = kind_of_weight(module, "weight")
    return isinstance(module, _RESIZABLE) or (kind is not None and kind.layout.is_transposed)


def replace_tensors(module: Any, tensors: Mapping[str, Tensor]) -> None:
    """Give a layer or a norm tensors of other widths."""
    if hasattr(module, "in_features") or hasattr(module, "nf"):
        resize_linear(module, dict(tensors))
        return
    for key, tensor in tensors.items():
        old = getattr(module, key)
        is_parameter = isinstance(old, nn.Parameter)
        setattr(module, key, nn.Parameter(tensor, old.requires_grad) if is_parameter else tensor)
    if isinstance(module, _NORMS):
        module.num_features = next(
            (len(t) for t in tensors.values() if t.dim()), module.num_features
        )
    else:
        module.out_channels = len(module.weight)
        module.in_channels = module.weight.shape[1] * module.groups


def _channels_of_modules(
    graph: fx.GraphModule,
) -> dict[Any, tuple[_Channels | None, _Channels | None]]:
    """Find the channels that each resizable layer and norm reads and writes.

    This walks the graph once. Channels that reach an operation which we do not know are pinned.
    """
    channels: dict[fx.Node, _Channels] = {}
    found: dict[Any, tuple[_Channels | None, _Channels | None]] = {}
    resizable = _used_once(graph)
    for node in graph.graph.nodes:
        module = graph.get_submodule(node.target) if node.op == "call_module" else None
        kind = type(module) if module is not None else node.target
        sources = [source for source in node.all_input_nodes if _shape(source) is not None]
        first = channels.get(sources[0]) if sources else None
        shape = _shape(node)
        before = _shape(sources[0]) if sources else None
        if node.op == "output" or shape is None or before is None or len(shape) < 2:
            if kind not in ("size", "dim", getattr):
                _pin(channels, sources)
        elif module in resizable and isinstance(module, _LAYERS) and _is_plain(module, shape):
            nonzero = module.weight.flatten(1).any(1)
            channels[node] = _Channels(
                _Group(nonzero if module.bias is None else nonzero | (module.bias != 0))
            )
            found[module] = first, channels[node]
        elif first is None:
            _pin(channels, sources)
        elif module in resizable and isinstance(module, _NORMS):
            probe = next(graph.parameters()).new_zeros(2, *shape[1:])
            first.need(module(probe)[0].reshape(shape[1], -1).any(1))
            channels[node], found[module] = first, (first, first)
        elif kind in _CHANNELWISE and len(sources) == 1 and shape[1] == before[1]:
            channels[node] = first
        elif kind in _FLATTENS and _flattens_any_width(node, shape, before):
            channels[node] = _Channels(first.group, first.repeats * before[2:].numel())
        elif kind in _SUMS and _lines_up(node, channels):
            first.merge(channels[sources[-1]])
            channels[node] = first
        else:
            _pin(channels, sources)
    return found


def _shape(node: Any) -> torch.Size | None:
    return getattr(getattr(node, "meta", {}).get("tensor_meta"), "shape", None)


def _pin(channels: Mapping[fx.Node, _Channels], nodes: list[fx.Node]) -> None:
    for node in nodes:
        if node in channels:
            channels[node].pin()


def _used_once(graph: fx.GraphModule) -> set[nn.Module]:
    """Find the modules that are called once and whose tensors nothing else reads."""
    called = [graph.get_submodule(n.target) for n in graph.graph.nodes if n.op == "call_module"]
    tensors = [id(p) for module in called for p in (*module.parameters(), *module.buffers())]
    tensors += [
        id(operator.attrgetter(n.target)(graph)) for n in graph.graph.nodes if n.op == "get_attr"
    ]
    return {
        m for m in called if all(tensors.count(id(t)) == 1 for t in (*m.parameters(), *m.buffers()))
    }


def _is_plain(layer: Any, output: torch.Size) -> bool:
    """Whether its channels are the second axis, and each output reads all inputs."""
    return bool(len(output) == layer.weight.dim() and getattr(layer, "groups", 1) == 1)


def _flattens_any_width(node: fx.Node, shape: torch.Size, before: torch.Size) -> bool:
    """Whether the node flattens each example, and would still do so with fewer channels."""
    fixed_width = node.target in ("view", "reshape") and node.args[-1] != -1
    return not fixed_width and tuple(shape) == (before[0], before[1:].numel())


def _lines_up(node: fx.Node, channels: Mapping[Any, _Channels]) -> bool:
    """Whether the node adds two tensors of ours whose channels match one to one."""
    terms = node.args
    if len(terms) != 2 or not all(isinstance(t, fx.Node) and t in channels for t in terms):
        return False
    return (
        _shape(terms[0]) == _shape(terms[1])
        and channels[terms[0]].repeats == channels[terms[1]].repeats
    )
