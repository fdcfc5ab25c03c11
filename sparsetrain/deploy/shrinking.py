"""Deleting the units that a model no longer uses, for a smaller dense model of the same class."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.added_biases import layers_with_added_biases
from sparsetrain.deploy.constant_units import constant_inputs, fold_constants, without_constants
from sparsetrain.deploy.dropping import delete_blocks, idle_blocks, masks_whole_blocks
from sparsetrain.deploy.output_check import check_same_outputs
from sparsetrain.deploy.stock_configs import update_configs
from sparsetrain.errors import warn
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.layers.roles import own_slots
from sparsetrain.sparsity.masking.baking import stock_view
from sparsetrain.sparsity.structure.groups import Graph
from sparsetrain.sparsity.structure.piecewise import trace_whole_or_parts
from sparsetrain.sparsity.structure.removal import (
    has_empty_slices,
    kept_indices,
    narrowed,
    removed_units,
)
from sparsetrain.sparsity.structure.resizing import held_tensors, resize
from sparsetrain.sparsity.structure.size_attributes import CONVOLUTIONS

_INSTANCE_NORMS = {nn.InstanceNorm1d: -2, nn.InstanceNorm2d: -3, nn.InstanceNorm3d: -4}
_MOST_NAMED = 8


@dataclass(frozen=True)
class Shrunk:
    model: nn.Module
    #: For each tensor that got smaller, and each axis that did, which indices it has kept.
    kept: Mapping[str, Mapping[int, Tensor]]
    #: If blocks were deleted, the new name of each parameter that is left. `kept` goes by those.
    renamed: Mapping[str, str] | None = None

    def masks_left(self, masks: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Narrow the full model's masks, and return those that still prune something."""
        if self.renamed is not None:
            masks = {new: masks[old] for old, new in self.renamed.items() if old in masks}
        left = {name: narrowed(mask, self.kept.get(name, {})) for name, mask in masks.items()}
        return {name: mask for name, mask in left.items() if not mask.all()}


def shrink(model: nn.Module, example: Any) -> nn.Module:
    """Make a smaller dense model, by deleting the channels, heads and blocks that are pruned.

    A unit goes if no layer reads it, or if it is always zero. One that is always some other
    constant moves into the bias of the layers that read it, where they have one. A warning names
    the layers that keep pruned channels, and says why.

    Both sides of an `if` on a tensor's values are followed, for up to four in a pass. If
    `torch.export` cannot capture the whole model, units are deleted inside each module that it can
    capture. An `nn.MultiheadAttention` that loses heads becomes a subclass with the same arguments
    and keys.

    A model of transformers gets a config with its new sizes. If no config of its class can describe
    them, its `save_pretrained` raises, and `save_shrunk` is the way to save it.

    Args:
        model: A masked or stock model, which is left as it is.
        example: An input batch, a tuple of arguments or a mapping of keywords. The result is
            checked against `model` on it, in eval mode and in train mode.

    Returns:
        A copy of the same class, in eval mode and without masks.

    Raises:
        UsageError: If no part of the forward pass can be captured, or if the copy's outputs differ.

    Examples:
        >>> from sparsetrain import deploy
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> example = torch.rand(2, 4)
        >>> method = st.methods.magnitude(0.75, pattern="channel")
        >>> _ = st.sparsify(model, None, method, example=example)
        >>> smaller = deploy.shrink(model, example)
        >>> smaller[0].out_features, smaller[2].in_features
        (2, 2)
    """
    shrunk = shrunk_view(model, example)
    smaller = stock_view(model).eval() if shrunk is None else shrunk.model
    shared = {tensor.data_ptr() for _, _, tensor in held_tensors(model)}
    for parameter in smaller.parameters():
        if parameter.data_ptr() in shared:
            parameter.data = parameter.data.clone()
    for layer in layers_with_added_biases(smaller).values():  # A new optimizer can hold them.
        layer.bias.requires_grad_(layer.weight.requires_grad)
    return smaller


def shrunk_view(model: nn.Module, example: Any) -> Shrunk | None:
    """As `shrink`, but the matrices that keep their size share the memory of the model's.

    Returns None if nothing can be removed.
    """
    full = stock_view(model).eval()
    if not (idle := idle_blocks(full, example)):
        return _without_units(full, example)
    shallower = stock_view(full)
    renamed = delete_blocks(shallower, idle)
    update_configs(shallower)
    check_same_outputs(shallower, full, example)
    return replace(_without_units(shallower, example) or Shrunk(shallower, {}), renamed=renamed)


def _without_units(full: nn.Module, example: Any) -> Shrunk | None:
    if not has_empty_slices(full, {}):
        return None
    graph = trace_whole_or_parts(full, example)
    values = {name: tensor.detach() for name, tensor in full.named_parameters()}
    values |= dict(full.named_buffers())
    constants = constant_inputs(full, graph, example, removed_units(graph, values))
    removed = removed_units(graph, values | without_constants(full, constants))
    if not removed:
        _warn_of_what_stays(full, graph)
        return None
    smaller = stock_view(full)
    fold_constants(smaller, graph, removed, constants)
    resize(smaller, graph, removed)
    update_configs(smaller)
    with _learning_widths_of_norms(smaller):
        check_same_outputs(smaller, full, example)
    _warn_of_what_stays(smaller, graph)
    return Shrunk(smaller, kept_indices(graph, removed))


def masks_whole_units(model: nn.Module) -> bool:
    """Whether the masks are those of the channel and head patterns, as far as they alone show.

    Such masks take only whole rows and whole columns, and some of them take columns. Masks that
    drop a block count too.
    """
    if masks_whole_blocks(model):
        return True
    takes_columns = False
    for slot in find_slots(model).values():
        if slot.mask is None or not slot.is_layer_weight:
            continue
        blocks = slot.module.groups if isinstance(slot.module, CONVOLUTIONS) else 1
        for weight in slot.kind.layout.to_rows(slot.mask.mask):
            kept = weight.reshape(blocks, -1, weight.shape[1], weight.shape[2:].numel())
            rows, columns = kept.flatten(2).any(2), kept.any(1).any(2)
            if (rows.sum(1) * columns.sum(1)).sum() * kept.shape[3] != kept.count_nonzero():
                return False
            takes_columns |= not columns[rows.any(1)].all()
    return takes_columns


@contextmanager
def _learning_widths_of_norms(model: nn.Module) -> Iterator[None]:
    """An instance norm may have no tensor that shows its width, so it is taken from its input."""

    def learn(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        norm.num_features = inputs[0].shape[_INSTANCE_NORMS[type(norm)]]

    with ExitStack() as stack:
        for module in model.modules():
            if type(module) in _INSTANCE_NORMS:
                stack.enter_context(module.register_forward_pre_hook(learn))
        yield


@torch.no_grad()
def _warn_of_what_stays(model: nn.Module, graph: Graph) -> None:
    reasons = {
        writer.tensor: str(group.kept)
        for group in graph.groups.values()
        if group.kept is not None
        for writer in group.with_role("writer")
    }
    left: dict[str, list[str]] = {}
    for name, slot in own_slots(model).items():
        kind = slot.kind
        if not slot.is_layer_weight or slot.is_embedding or kind.rowless or kind.channelless:
            continue
        weights = kind.layout.to_rows(slot.parameter)
        if count := sum(int((~rows.flatten(1).any(1)).sum()) for rows in weights):
            reason = reasons.get(name, "they still carry a value, or go only together with others")
            left.setdefault(reason, []).append(f"{name.removesuffix('.weight')} ({count:,})")
    if left:
        lines = [f"{_some(layers, ', ')}, since {reason}" for reason, layers in left.items()]
        warn(f"These keep pruned channels: {_some(lines, '; ')}.")


def _some(items: list[str], separator: str) -> str:
    more = [f"and {len(items) - _MOST_NAMED} more"] if len(items) > _MOST_NAMED else []
    return separator.join([*items[:_MOST_NAMED], *more])
