"""Giving biases to layers that were built without, as pruning by FLAP does.

A model of transformers gets only those that a switch of its config describes. A switch gives one to
every layer of its kind, so they come together, and `from_pretrained` can still load the model.

A bias that a model lacks is as likely a sign of the wrong file. So such layers are marked, the
files that we write of their model say so, and only those files may add biases to another.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

#: A file's header has this key, and a layer this attribute, if pruning has added biases.
ADDED_BIASES = "has_added_biases"
_SWITCHES = ("mlp_bias", "attention_bias")
#: A subclass may have a forward pass that ignores its bias.
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class _Addition:
    """Biases that come together, with the config and the key that say so, if there is one."""

    names: list[str]
    switch: tuple[Any, str] | None = None


def add_biases(
    model: nn.Module, wanted: Collection[str], *, trainable: bool
) -> tuple[list[str], Callable[[], None]]:
    """Add those of the `wanted` biases that the model can take, as zeros.

    Returns the names of all that were added, and a function that takes them away again.
    """
    additions = [a for a in _possible(model, "") if any(name in wanted for name in a.names)]
    layers = {name: _layer(model, name) for addition in additions for name in addition.names}
    switches = [addition.switch for addition in additions if addition.switch is not None]
    for layer in layers.values():
        weight = layer.weight
        layer.bias = nn.Parameter(weight.new_zeros(len(weight)), trainable and weight.requires_grad)
    mark_added_biases(model, layers)
    for config, key in switches:
        setattr(config, key, True)

    def take_away() -> None:
        for layer in layers.values():
            layer.bias = None
            vars(layer).pop(ADDED_BIASES, None)
        for config, key in switches:
            setattr(config, key, False)

    return list(layers), take_away


def add_stored_biases(model: nn.Module, stored: Collection[str]) -> None:
    """Make room for the biases that pruning is known to have added to a state of this model."""
    if lacking := lacking_biases(model, stored):
        add_biases(model, lacking, trainable=True)


def lacking_biases(model: nn.Module, names: Collection[str]) -> list[str]:
    """Those of the names that are the bias of a layer which has none."""
    return [name for name in names if name.endswith(".bias") and _lacks_bias(_layer(model, name))]


def mark_added_biases(model: nn.Module, biases: Collection[str]) -> None:
    for name in biases:
        setattr(_layer(model, name), ADDED_BIASES, True)


def layers_with_added_biases(model: nn.Module) -> dict[str, Any]:
    """The marked layers, by the names of their biases."""
    return {f"{n}.bias": layer for n, layer in model.named_modules() if ADDED_BIASES in vars(layer)}


def bias_note(model: nn.Module) -> dict[str, bool]:
    """What the header of a file with the model's weights must say."""
    return {ADDED_BIASES: True} if layers_with_added_biases(model) else {}


def _layer(model: nn.Module, bias: str) -> Any:
    with suppress(AttributeError):
        return model.get_submodule(bias.rpartition(".")[0])
    return None


def _lacks_bias(layer: Any) -> bool:
    is_stock = layer is not None and parametrize.type_before_parametrizations(layer) in _LAYERS
    return is_stock and layer.bias is None


def _possible(module: nn.Module, prefix: str) -> Iterator[_Addition]:
    if hasattr(type(module), "save_pretrained") and hasattr(module, "config"):
        yield from _by_switches(module, prefix)
    elif _lacks_bias(module):
        yield _Addition([f"{prefix}bias"])
    else:
        for name, child in module.named_children():
            yield from _possible(child, f"{prefix}{name}.")


def _by_switches(model: Any, prefix: str) -> Iterator[_Addition]:
    """Find what each switch adds, by building the model with and without it on the meta device."""

    def part_of(config: Any, part: str) -> Any:
        return getattr(config, part, None) if part else config

    def names_with(part: str, key: str, value: bool) -> list[str]:
        config = copy.deepcopy(model.config)
        setattr(part_of(config, part), key, value)
        with torch.device("meta"):
            return list(type(model)(config).state_dict())

    for part in ("", *getattr(model.config, "sub_configs", ())):
        for key in _SWITCHES:
            if getattr(config := part_of(model.config, part), key, None) is not False:
                continue
            try:
                without, names = set(names_with(part, key, False)), names_with(part, key, True)
            except Exception:  # A class of the user's, or of PEFT's, needs more than a config.
                return
            added = [name for name in names if name not in without]
            if added and all(n.endswith(".bias") and _lacks_bias(_layer(model, n)) for n in added):
                yield _Addition([prefix + name for name in added], (config, key))
