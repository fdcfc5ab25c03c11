"""Telling what a matrix is for: a layer's weight, an embedding, a router or an adapter.

Other libraries' modules are known by their names and attributes, so that none is imported.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from sparsetrain.sparsity.layers.names import Slot, find_slots, plain_modules
from sparsetrain.sparsity.layers.weight_kinds import kind_of_weight

_TABLE = re.compile(
    r"emb|pos(?!t)|token|bias|table|prompt|latent|(^|_)(pe|cls|query|queries|probe)$", re.IGNORECASE
)
_MULTIPLIED = re.compile(r"proj|kernel|mix|weight|^w_", re.IGNORECASE)
_HOLDS_TABLES = re.compile(r"(Norm(\dd)?|Embeddings?|Encoding)$")
_EMBEDS = re.compile(r"Embed(der|dings?)?$")
_ROUTER = re.compile(r"(^|_)rout(ers?|ing)(_|$)")
_GATE = re.compile(
    r"(w_?|moe_|(shared_)?expert_)?(g|gates?|gating|noise)(_?(net(work)?s?|layer|linear|weight))?"
)
_EXPERT_COUNTS = ("num_experts", "n_experts", "num_local_experts", "n_routed_experts")
#: The children in which PEFT's modules keep the model that they adapt.
_ADAPTED = {"base_layer", "base_model", "lora_model", "model"}
_COPIES = "modules_to_save"


def is_conv_or_linear(slot: Slot) -> bool:
    return any(kind.is_conv_or_linear for kind in slot.kinds)


def is_lookup_table(slot: Slot) -> bool:
    """Whether a tensor is the weight of an embedding layer, of PyTorch's class or of another."""
    return slot.is_embedding or any(
        key == "weight" and _EMBEDS.search(type(module).__name__) for module, key in _bare(slot)
    )


def is_tied_to_table(slot: Slot) -> bool:
    """Whether some module holds the tensor as its embedding, in a layer or as a bare parameter."""
    keys = (key for _, key in _bare(slot) if not _MULTIPLIED.search(key))
    return is_lookup_table(slot) or any(map(_TABLE.search, keys))


def _bare(slot: Slot) -> list[tuple[nn.Module, str]]:
    """The owners that hold a matrix without being a layer of a known kind."""
    if nn.parameter.is_lazy(slot.parameter) or slot.parameter.dim() != 2:
        return []
    return [(module, key) for module, key in slot.owners if kind_of_weight(module, key) is None]


def is_counted(slot: Slot) -> bool:
    """Whether a tensor is a weight matrix, and so part of the reported sparsity, masked or not.

    A matrix of an unknown kind counts unless it is an embedding, so that a doubt can only make the
    reported sparsity too low.
    """
    if slot.kinds or nn.parameter.is_lazy(slot.parameter):
        return slot.is_layer_weight
    shape, (module, key) = slot.parameter.shape, slot.owners[0]
    # A first axis of 1 is there to be broadcast over the batch, as in a table of positions.
    if slot.added_by_method or sum(length > 1 for length in shape) < 2 or shape[0] == 1:
        return False
    if key == "weight":
        return not _HOLDS_TABLES.search(type(module).__name__)
    return not (key.endswith("bias") or (_TABLE.search(key) and not _MULTIPLIED.search(key)))


def adapters(model: nn.Module, slots: Mapping[str, Slot], with_copies: bool = False) -> set[str]:
    """Name the tensors that PEFT's layers declare as their adapters.

    PEFT counts the copies of `modules_to_save` among them. Here those are layers like any other,
    unless `with_copies` is set.
    """
    prefixes = tuple(
        f"{prefix}{child}."
        for prefix, module in plain_modules(model)
        for child in getattr(type(module), "adapter_layer_names", ())
        if with_copies or child != _COPIES
    )
    return {name for name in slots if name.startswith(prefixes)}


def own_slots(model: nn.Module) -> dict[str, Slot]:
    """The model's slots, less those that adapters or a method have added."""
    slots = find_slots(model)
    added = adapters(model, slots)
    return {n: slot for n, slot in slots.items() if n not in added and not slot.added_by_method}


def running_slots(model: nn.Module, slots: Mapping[str, Slot]) -> dict[str, Slot]:
    """The slots, less the modules of which PEFT runs another version in their place."""
    idle: set[nn.Module] = set()
    for module in model.modules():
        if (running := _running_version(module)) is not module:
            idle |= set(module.modules()) - set(running.modules())
    if not idle:
        return dict(slots)
    owners = {name: [o for o in slot.owners if o[0] not in idle] for name, slot in slots.items()}
    return {name: replace(slots[name], owners=own) for name, own in owners.items() if own}


def _running_version(module: Any) -> Any:
    """For a wrapper of PEFT's `modules_to_save`, the copy or the original, whichever it calls."""
    if _COPIES not in getattr(type(module), "adapter_layer_names", ()):
        return module
    copies, active = getattr(module, _COPIES), module.active_adapters
    is_copied = active and not module.disable_adapters and all(name in copies for name in active)
    return copies[active[0]] if is_copied else module.original_module


def steering_tensors(model: nn.Module, slots: Mapping[str, Slot]) -> set[str]:
    """Name the tensors of routers, and of the networks that PEFT adds, such as prompt encoders."""
    prefixes: list[str] = []
    for prefix, module in plain_modules(model):
        children = {name: _running_version(child) for name, child in module.named_children()}
        if type(module).__module__.startswith("peft.tuners.") and not _ADAPTED & children.keys():
            prefixes.append(prefix)
        members = children | dict(module.named_parameters(recurse=False))
        prefixes += [f"{prefix}{name}." for name in _routers_in(module, members)]
    starts = tuple(prefixes)
    return {name for name in slots if f"{name}.".startswith(starts)}


def _routers_in(module: nn.Module, members: Mapping[str, nn.Module | Tensor]) -> Iterator[str]:
    """Name the members of a module that weigh its experts.

    A gated MLP has a `gate` too, so that name counts only beside experts, or with an output for
    each of them.
    """
    experts = [member for name, member in members.items() if re.search(r"experts(_|$)", name)]
    counts = {len(e) for e in experts if isinstance(e, nn.ModuleList | nn.ModuleDict)}
    counts |= {n for key in _EXPERT_COUNTS if isinstance(n := vars(module).get(key), int)}
    is_mixture = bool(experts or counts or re.search("Mo[eEA]", type(module).__name__))
    is_named = False
    for name, member in members.items():
        if isinstance(member, Tensor) and (nn.parameter.is_lazy(member) or member.dim() != 2):
            continue
        if _ROUTER.search(name) or "Router" in type(member).__name__:
            is_router = is_mixture or (name == "router" and isinstance(member, nn.Linear))
        else:
            is_router = bool(_GATE.fullmatch(name) and (experts or counts & _widths(member)))
        if is_router and not any(member is expert for expert in experts):
            is_named = True
            yield name
    fitting = [n for n, m in members.items() if isinstance(m, nn.Linear) and counts & _widths(m)]
    if experts and not is_named and len(fitting) == 1:
        yield fitting[0]


def _widths(member: nn.Module | Tensor) -> set[int]:
    """The numbers of outputs that a member may have."""
    if isinstance(member, Tensor):
        return set(member.shape)
    return {layer.out_features for layer in member.modules() if isinstance(layer, nn.Linear)}
