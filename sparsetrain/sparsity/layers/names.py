"""Finding tensors by their plain names, which are those of the unmasked, unwrapped model."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sparsetrain.base.torch_internals.modules import COMPILED_CHILD, own_modules, own_parameters
from sparsetrain.errors import UsageError, suggest
from sparsetrain.sparsity.layers.weight_kinds import EMBEDDING, WeightKind, kind_of_weight

Masks = dict[str, Tensor]


class Masking(nn.Module):
    """The base of sparsetrain's parametrizations, by which plain names see through them."""

    mask: Tensor


def reject_data_parallel() -> NoReturn:
    raise UsageError("nn.DataParallel is not supported. Use DistributedDataParallel.")


@dataclass
class Slot:
    """One parameter and every place that holds it. A tied weight has several."""

    parameter: Tensor
    mask: Masking | None
    names: list[str] = field(default_factory=list)
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)

    @property
    def module(self) -> nn.Module:
        """The first of the modules that hold the parameter."""
        module, _ = self.owners[0]
        return module

    @cached_property
    def kinds(self) -> list[WeightKind]:
        """The parameter's kind in each of the owners where it has a known one."""
        dimensions = 0 if nn.parameter.is_lazy(self.parameter) else self.parameter.dim()
        found = (kind_of_weight(module, key, dimensions) for module, key in self.owners)
        return [kind for kind in found if kind is not None]

    @property
    def kind(self) -> WeightKind:
        return next(iter(self.kinds), WeightKind(is_layer_weight=False))

    @property
    def is_layer_weight(self) -> bool:
        """Whether this is the weight of a convolution or a linear layer."""
        return any(kind.is_layer_weight for kind in self.kinds)

    @property
    def is_embedding(self) -> bool:
        return any(kind is EMBEDDING for kind in self.kinds)

    @property
    def added_by_method(self) -> bool:
        return isinstance(self.module, Masking)


def wrappers(model: nn.Module) -> Iterator[nn.Module]:
    """Yield `model`, and each module that DDP or torch.compile wraps inside it, inwards."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"Expected a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, nn.DataParallel):
        reject_data_parallel()
    yield model
    if isinstance(model, DistributedDataParallel):
        yield from wrappers(model.module)
    elif (inner := own_modules(model).get(COMPILED_CHILD)) is not None:
        yield from wrappers(inner)


def unwrap(model: nn.Module) -> nn.Module:
    return list(wrappers(model))[-1]


def masked_attributes(module: nn.Module) -> dict[str, Any]:
    """The module's own masked attributes, each with its ParametrizationList."""
    children = own_modules(module)  # A scripted module's are in a mapping that has no `get`.
    chains: Any = children["parametrizations"] if "parametrizations" in children else None  # noqa: SIM401
    if not isinstance(chains, nn.ModuleDict):
        return {}
    return {
        key: chain for key, chain in chains.items() if isinstance(next(chain.children()), Masking)
    }


def stored_parameter(module: nn.Module, key: str) -> Tensor:
    """The parameter behind a module's attribute, masked or not."""
    chain = masked_attributes(module).get(key)
    parameter: Tensor = getattr(module, key) if chain is None else chain.original
    return parameter


def plain_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the prefix of each module's plain tensor names, and the module."""
    for path, module in unwrap(model).named_modules(remove_duplicate=False):
        yield (
            "".join(f"{part}." for part in path.split(".") if part not in ("", COMPILED_CHILD)),
            module,
        )


def find_slots(model: nn.Module) -> dict[str, Slot]:
    """Find the slot of every parameter, by plain name. A tied one goes by its first name."""
    slots: dict[int, Slot] = {}
    our_chains: set[nn.Module] = set()
    for prefix, module in plain_modules(model):
        if module in our_chains:
            continue
        chains = masked_attributes(module)
        our_chains.update(chains.values())
        own = {key: (parameter, None) for key, parameter in own_parameters(module).items()}
        held = own | {key: (chain.original, chain[0]) for key, chain in chains.items()}
        for key, (parameter, mask) in held.items():
            if parameter is None:
                continue
            slot = slots.setdefault(id(parameter), Slot(parameter, mask))
            slot.mask = slot.mask or mask
            slot.names.append(prefix + key)
            if not any(m is module and k == key for m, k in slot.owners):
                slot.owners.append((module, key))
    return {slot.names[0]: slot for slot in slots.values()}


def present_names(model: nn.Module, masks: Mapping[str, Masking]) -> dict[str, str]:
    """Map each key of `masks` to its tensor's present plain name, if it is still in the model."""
    names = {slot.mask: name for name, slot in find_slots(model).items() if slot.mask is not None}
    return {key: names[mask] for key, mask in masks.items() if mask in names}


def named_tensors(source: nn.Module | Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The trainable tensors of a model, or of a mapping that stands for one."""
    if isinstance(source, nn.Module):
        return {name: slot.parameter for name, slot in find_slots(source).items()}
    if not isinstance(source, Mapping):
        raise UsageError(
            f"Expected a module or a mapping such as {{'w': tensor}}, not {type(source).__name__}."
        )
    for name, tensor in source.items():
        if not isinstance(tensor, Tensor) or not tensor.is_leaf:
            raise UsageError(
                f"{name!r} is not a leaf tensor, so no optimizer trains it. Pass the parameter "
                "itself, not a slice or a result computed from it."
            )
    return dict(source)


def is_selected(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def matching(pattern: str, names: Collection[str], layers: Sequence[str]) -> list[str]:
    """Return the `names` that a glob matches, directly or through a module that holds them.

    `first` and `last` stand for those ends of `layers`, unless a module is so named.
    """
    found = [n for n in names if is_selected(n, pattern)]
    if not found and layers and pattern in ("first", "last"):
        layer = _layer_of(layers[0 if pattern == "first" else -1])
        found = [name for name in names if _layer_of(name) == layer]
    if not found:
        raise UsageError(f"{pattern!r} matches no tensor. {suggest(pattern, names)}")
    return found


def _layer_of(name: str) -> tuple[str, list[str]]:
    """A tensor's module and, in a recurrent module of several layers, the number of its layer."""
    module, _, key = name.rpartition(".")
    return module, re.findall(r"^(?:weight|bias)_(?:ih|hh|hr)_l(\d+)", key)


def checked_masks(
    masks: Mapping[str, Tensor],
    tensors: Mapping[str, Tensor],
    aliases: Mapping[str, str],
    what: str = "mask",
) -> Masks:
    """Check the names, dtypes and shapes of `masks` against `tensors`.

    The result has them on their tensors' devices, with each of the `aliases` replaced by the
    tensor's own name. Errors call a mask `what`.
    """
    if not isinstance(masks, Mapping):
        raise UsageError(f"Expected a mapping from names to {what}s, not {type(masks).__name__}.")
    checked: Masks = {}
    for given, mask in masks.items():
        name = aliases.get(given, given)
        if name not in tensors:
            raise UsageError(
                f"{given!r} names no tensor that can take a {what} here. "
                f"{suggest(str(given), tensors)}"
            )
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
            raise UsageError(f"The {what} for {given!r} must be a bool tensor, not {found}.")
        if mask.shape != tensors[name].shape:
            raise UsageError(
                f"The {what} for {given!r} has shape {tuple(mask.shape)}, but the tensor has "
                f"shape {tuple(tensors[name].shape)}."
            )
        mask = mask.to(tensors[name].device)
        if name in checked and not torch.equal(checked[name], mask):
            raise UsageError(f"{given!r} is tied to {name!r}, but their {what}s differ.")
        checked[name] = mask
    return checked


def aliases_of(slots: Mapping[str, Slot]) -> dict[str, str]:
    """Map every name of a parameter, tied ones included, to the first of them."""
    return {alias: name for name, slot in slots.items() for alias in slot.names}
