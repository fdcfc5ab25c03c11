"""The bias and norm entries that the rows pattern prunes with a layer's rows.

A zeroed row would still emit a constant through them. They are read off the captured forward pass
from which `structure` finds its groups.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from sparsetrain.errors import UsageError, refuse_in_new_runs
from sparsetrain.sparsity.layers.names import Slot, find_slots
from sparsetrain.sparsity.masking.baking import stock_view
from sparsetrain.sparsity.structure.capture import (
    export_steps,
    observed_steps,
    passes_without_effects,
)
from sparsetrain.sparsity.structure.couplings import Step, Value
from sparsetrain.sparsity.structure.skeleton import FakeModel, skeleton_of

#: The operators that leave a channel of zeros as it is.
_KEEPS_ZEROS = re.compile(
    r"(relu6?|leaky_relu|elu|gelu|silu|mish|tanh|hardtanh|hardswish|(feature_)?dropout"
    r"|\w*pool\dd\w*|permute|transpose|contiguous|clone|to)_?"
)


@dataclass
class RowLinks:
    followers: dict[str, str] = field(default_factory=dict)
    """Maps each bias and norm tensor to the weight whose rows it follows."""
    scales: dict[str, str] = field(default_factory=dict)
    """Maps each weight to the scale of the norm after it, if it has one."""
    summed: list[list[str]] = field(default_factory=list)
    """The weights, in groups whose outputs are added to each other, as by a shortcut."""


def row_links(model: nn.Module, weights: Sequence[str], example: Any) -> RowLinks:
    skeleton = skeleton_of(model)
    slots, modules = find_slots(skeleton), dict(skeleton.named_modules())
    names = {slot.parameter: name for name, slot in slots.items()}
    owners: dict[Any, str] = {module: name for name in weights for module, _ in slots[name].owners}
    biases = {names[m.bias]: n for m, n in owners.items() if getattr(m, "bias", None) is not None}
    links = RowLinks(biases, summed=[[name] for name in weights])
    norms = {
        path: [names[parameter] for parameter in module.parameters()]
        for path, module in modules.items()
        if _can_refill_a_channel(module)
    }
    if not norms:
        return links
    layers = {}
    for path, module in modules.items():
        # Attention never calls its output projection, and returns what that would.
        if (
            layer := module.out_proj if isinstance(module, nn.MultiheadAttention) else module
        ) in owners:
            layers[path] = owners[layer]
    steps = _captured(model, skeleton, example)
    before, sums = _leaders(steps, layers, list(norms))
    factors = _factors(steps)
    for path, leader in before.items():
        if _has_entry_for_each_row([slots[name] for name in norms[path]], slots[leader]):
            links.followers |= dict.fromkeys(norms[path], leader)
            links.scales.update((leader, name) for name in norms[path] if name in factors)
        else:
            refuse_in_new_runs(
                f"The {type(modules[path]).__name__} after {leader!r} has no scale for each "
                "channel, so a pruned row would not be zero after it. Exclude the layer, or use a "
                "norm with such a scale, as affine=True gives."
            )
    groups = {name: [name] for name in weights}
    for first, second in sums:
        joined = sorted({*groups[first], *groups[second]}, key=list(weights).index)
        groups |= dict.fromkeys(joined, joined)
    links.summed = [group for name, group in groups.items() if name == group[0]]
    return links


def _captured(model: nn.Module, skeleton: nn.Module, example: Any) -> list[Step]:
    if example is None:
        raise UsageError(
            "The rows pattern needs example=, an input for the model, to find the norm that "
            "follows each layer."
        )
    fake = FakeModel(skeleton, example, next(model.parameters()).device)
    fake.set_mode(training=False)
    try:
        with passes_without_effects():
            return export_steps(fake).steps
    except Exception:  # The pass may depend on its data. What it does on the example is enough.
        return observed_steps(stock_view(model).eval(), example)


def _leaders(
    steps: Sequence[Step], layers: Mapping[str, str], norms: Sequence[str]
) -> tuple[dict[str, str], list[tuple[str, str]]]:
    """Find the weight whose zero rows reach each norm as zeros, and the weights that are summed."""
    zeros_of: dict[Value, str] = {}
    channels_of: dict[Value, str] = {}  # This also goes on through norms and sums.
    before, sums = {}, []
    for step in steps:
        terms = [value for value in step.inputs if value.tensor is None]
        zeros = channels = layers.get(step.module)
        if zeros is None and terms:
            norm = next((n for n in norms if f"{step.module}.".startswith(f"{n}.")), None)
            if norm is not None:
                channels = next(filter(None, map(channels_of.get, terms)), None)
                if terms[0] in zeros_of:
                    before[norm] = zeros_of[terms[0]]
            elif _KEEPS_ZEROS.fullmatch(step.name):
                zeros, channels = zeros_of.get(terms[0]), channels_of.get(terms[0])
            elif step.name in ("add", "add_") and [t.shape for t in step.inputs[1:]] == [
                terms[0].shape
            ]:
                first, second = map(channels_of.get, step.inputs)
                sums += [(first, second)] if first and second else []
                channels = first or second
        zeros_of |= dict.fromkeys(step.results, zeros) if zeros else {}
        channels_of |= dict.fromkeys(step.results, channels) if channels else {}
    return before, sums


def _factors(steps: Sequence[Step]) -> set[str]:
    """Name the stored tensors that something is multiplied by. A norm's shift is not."""
    views: dict[Value, str] = {}
    factors: set[str] = set()
    for step in steps:
        stored = {v: name for v in step.inputs if (name := v.tensor or views.get(v))}
        if len(step.inputs) == len(stored) == 1:
            views |= dict.fromkeys(step.results, stored[step.source])
        elif step.name in ("mul", "mul_"):
            factors.update(stored.values())
        elif isinstance(weight := step.arguments.get("weight"), Value) and weight in stored:
            factors.add(stored[weight])
    return factors


def _has_entry_for_each_row(own: Sequence[Slot], leader: Slot) -> bool:
    rows = len(leader.kind.layout.to_rows(leader.parameter)[0])
    return bool(own) and all(slot.parameter.numel() == rows == len(slot.parameter) for slot in own)


def _can_refill_a_channel(module: nn.Module) -> bool:
    """Whether a module is a norm that can turn a channel of zeros into something else.

    Norms are known by their class names here. Stored runs have masks for exactly these.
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
