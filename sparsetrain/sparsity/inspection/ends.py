"""Finding a model's input and output layers, which need not be registered first and last."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx, nn

from sparsetrain.errors import UsageError, refuse_in_new_runs
from sparsetrain.sparsity.inspection.flops import trace_weights
from sparsetrain.sparsity.layers.copying import copy_of
from sparsetrain.sparsity.layers.heads import named_heads, named_vocabularies, parts_of_head
from sparsetrain.sparsity.layers.names import Slot, aliases_of, find_slots, unwrap
from sparsetrain.sparsity.layers.roles import (
    adapters,
    is_conv_or_linear,
    is_lookup_table,
    running_slots,
    steering_tensors,
)
from sparsetrain.sparsity.layers.sharding import is_sharded
from sparsetrain.sparsity.layers.targets import Globs, names_an_end, select_targets
from sparsetrain.sparsity.masking.preservation import preserved_generators

#: The methods by which the models of transformers and timm name their output layers.
_NAMING_METHODS = ("get_output_embeddings", "get_classifier")
_LIKE_A_HEAD = re.compile(r"(^|\.)(\w*head\w*|classifier|fc|score|\w*outputs?)\.")


def chosen_targets(
    model: nn.Module,
    include: Globs | None = None,
    exclude: Globs = (),
    example: Any = None,
    all_matrices: bool = True,
) -> list[str]:
    """The names of the tensors that `include` and `exclude` select, as for masks that exist.

    Without `all_matrices`, only conv and linear weights count as layers, here and below.
    """
    slots = find_slots(model)
    layers = layer_order(model, slots, example, names_an_end(include, exclude), all_matrices)
    return select_targets(model, slots, include, exclude, layers, all_matrices)


def targets_to_prune(
    model: nn.Module,
    include: Globs | None = None,
    exclude: Globs = (),
    example: Any = None,
    all_matrices: bool = True,
) -> list[str]:
    """The tensors that every method prunes."""
    names = chosen_targets(model, include, exclude, example, all_matrices)
    return names if include is not None else without_spared(names, model, example, all_matrices)


def without_spared(
    names: list[str], model: nn.Module, example: Any, all_matrices: bool = True
) -> list[str]:
    """Leave out a language model's heads and the routers, which are pruned only if included.

    A head that is tied to the embedding stays dense anyway, and pruning one that is not can raise
    the perplexity by many orders of magnitude. A router is tiny, and decides which experts run.
    """
    spared = {head := language_head(model, example, all_matrices)}
    if all_matrices:
        slots = find_slots(model)
        spared |= steering_tensors(model, slots) | _all_heads(model, slots, head)
    if not (others := [name for name in names if name not in spared]):
        raise UsageError(
            "No tensor is left to mask. A language model's head or a router must be included."
        )
    return others


def language_head(model: nn.Module, example: Any = None, all_matrices: bool = True) -> str | None:
    """Name the output layer's weight, if it has an output for each token of a vocabulary."""
    slots = find_slots(model)
    if not (tables := _tables(slots, all_matrices)):
        return None
    layers = {n: s for n, s in _layers(model, slots, all_matrices).items() if is_conv_or_linear(s)}
    if (named := _named_output(unwrap(model), layers, ["get_output_embeddings"])) is not None:
        return named
    # The tokens' table is the largest or, if there are more positions than tokens, the first.
    shapes = [slot.parameter.shape for slot in tables.values()]
    lengths = {
        max(rows for rows, _ in shapes),
        *(named_vocabularies(tables) if all_matrices else ()),
    }
    fitting = [
        name
        for name in layers
        if not (slots[name].is_embedding or nn.parameter.is_lazy(slots[name].parameter))
        if len(slots[name].parameter) in lengths or slots[name].parameter.shape == shapes[0]
    ]
    if not fitting:
        return None
    used = [name for name in _order_of_use(model, slots, example) if name in layers]
    last = _named_output(unwrap(model), layers) or (used or list(layers))[-1]
    return last if last in fitting else None


def _all_heads(model: nn.Module, slots: Mapping[str, Slot], head: str | None) -> set[str]:
    """Name every weight that scores tokens, also in the language models that `model` holds."""
    if not (tables := _tables(slots, True)):
        return set()
    layers = {
        name: slot
        for name, slot in _layers(model, slots, True).items()
        if is_conv_or_linear(slot) and not nn.parameter.is_lazy(slot.parameter)
    }
    heads = {head, *named_heads(layers, tables)}
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            named = _named_layers(module, layers, "get_output_embeddings")
            # A head may begin with a hidden layer, but a list holds one head for each output.
            is_list = isinstance(_named_module(module, "get_output_embeddings"), nn.ModuleList)
            heads.update(named if is_list else named[-1:])
    found = {name for name in layers if name in heads}
    return found.union(*(parts_of_head(model, layers, name) for name in found))


def _tables(slots: Mapping[str, Slot], all_matrices: bool) -> dict[str, Slot]:
    return {
        name: slot
        for name, slot in slots.items()
        if (is_lookup_table(slot) if all_matrices else slot.is_embedding)
    }


def layer_order(
    model: nn.Module,
    slots: Mapping[str, Slot],
    example: Any = None,
    certain: bool = True,
    all_matrices: bool = True,
) -> list[str]:
    """Name the layers' weights, with the input layer first and the output layer last.

    With `certain`, the model is traced to find those two. That takes time, so turn it off where
    neither matters.
    """
    candidates = _layers(model, slots, all_matrices)
    if len(layers := list(candidates)) < 2:
        return layers
    named = _named_output(unwrap(model), candidates)
    used = []
    if certain:
        used = [name for name in _order_of_use(model, slots, example) if name in layers]
    last = named or (used or layers)[-1]
    if certain and not (named or used or _LIKE_A_HEAD.search(last)):
        refuse_in_new_runs(
            "The model cannot be traced, so which layers are first and last is not known. "
            f"{last!r} is only the last to be registered. Pass example=, or name the layers."
        )
    first = next(name for name in (*used, *layers) if name != last)
    return [first, *(name for name in layers if name not in (first, last)), last]


def _layers(model: nn.Module, slots: Mapping[str, Slot], all_matrices: bool) -> dict[str, Slot]:
    """The slots of the layers' weights. An adapter is part of the layer that it adapts."""
    if not all_matrices:
        return {name: slot for name, slot in slots.items() if is_conv_or_linear(slot)}
    added, running = adapters(model, slots), running_slots(model, slots)
    return {n: slot for n, slot in running.items() if slot.is_layer_weight and n not in added}


def _named_output(
    model: nn.Module, layers: Mapping[str, Slot], getters: Sequence[str] = _NAMING_METHODS
) -> str | None:
    """Find the output layer's weight by asking the model, if it is of a kind that says."""
    for getter in getters:
        if named := _named_layers(model, layers, getter):
            return named[-1]
    for child in model.children():  # A wrapper with no layer of its own, such as Lightning's.
        if {slot.module for slot in layers.values()} <= set(child.modules()):
            return _named_output(child, layers, getters)
    return None


def _named_layers(model: nn.Module, layers: Mapping[str, Slot], getter: str) -> list[str]:
    inside = set() if (head := _named_module(model, getter)) is None else set(head.modules())
    return [n for n, slot in layers.items() if any(module in inside for module, _ in slot.owners)]


def _named_module(model: nn.Module, getter: str) -> nn.Module | None:
    with suppress(AttributeError, NotImplementedError):
        if isinstance(head := getattr(model, getter)(), nn.Module):
            return head
    return None


def _order_of_use(model: nn.Module, slots: Mapping[str, Slot], example: Any) -> list[str]:
    """Name the tensors in the order in which a forward pass uses them.

    That is found from a pass on the example, or else by torch.fx. The list is empty if neither
    works.
    """
    if any(is_sharded(slot.parameter) for slot in slots.values()):
        return list(slots) if isinstance(unwrap(model), nn.Sequential) else []
    if example is not None:
        _, order = trace_weights(model, example)
        return order
    aliases = aliases_of(slots)
    # Tracing runs the user's forward pass on stand-ins, which can fail in any way, or leave them on
    # the model. So it gets a copy, whose weights take no memory.
    with suppress(Exception), preserved_generators():
        empty = {
            id(slot.parameter): nn.Parameter(torch.empty_like(slot.parameter, device="meta"))
            for slot in slots.values()
        }
        nodes = fx.Tracer().trace(copy_of(unwrap(model), empty).eval()).nodes
        reached = [node.target for node in nodes if node.op in ("call_module", "get_attr")]
        return [
            name
            for target in reached
            for alias, name in aliases.items()
            if alias == target or alias.startswith(f"{target}.")
        ]
    return []
