"""Choosing the tensors that a method masks."""

from collections.abc import Mapping, Sequence

from torch import nn

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.names import (
    WEIGHT_LAYERS,
    Slot,
    aliases_of,
    matching,
    plain_modules,
)

Globs = str | Sequence[str]


def select_targets(
    model: nn.Module, slots: Mapping[str, Slot], include: Globs | None, exclude: Globs
) -> list[str]:
    """Names of the conv and linear weights, or of what `include` selects, less `exclude`."""
    aliases = aliases_of(slots)
    computed = _computed_weights(model, aliases)
    aliases |= {name: name for name in computed}
    layers = [name for name, slot in slots.items() if slot.is_layer_weight]

    def selected(globs: Globs, weights_only: bool) -> set[str]:
        found: set[str] = set()
        for glob in [globs] if isinstance(globs, str) else globs:
            names = {aliases[alias] for alias in matching(glob, aliases, layers)}
            # "layer1" and "layer1.*" mean that block's weights; "*.bias" can only mean biases.
            weights = {n for n in names if n in computed or slots[n].parameter.dim() > 1}
            found |= weights if weights_only and weights else names
        return found

    chosen = {*layers, *computed} if include is None else selected(include, weights_only=True)
    chosen -= selected(exclude, weights_only=False)
    for name in computed:
        if name in chosen:
            raise UsageError(
                f"{name!r} is computed from other tensors, so it cannot be masked. Exclude it, or, "
                "if torch.nn.utils.prune masks it, call st.take_torch_masks(model) first."
            )
    if not chosen:
        raise UsageError("No tensor is left to mask. Check include= and exclude=.")
    return [name for name in slots if name in chosen]


def check_maskable(name: str, slot: Slot) -> None:
    if slot.mask is not None:
        raise UsageError(
            f"{name!r} is already masked. Use its Sparsifier's set_masks(), or remove() it first."
        )
    if isinstance(slot.parameter, nn.UninitializedParameter):
        raise UsageError(f"{name!r} is lazy and has no shape yet. Run one forward pass first.")
    if not slot.parameter.is_floating_point():
        raise UsageError(f"{name!r} has dtype {slot.parameter.dtype}; masks need real floats.")
    for module, _ in slot.owners:
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (
            module.sparse or module.max_norm is not None
        ):
            raise UsageError(
                f"{name!r} cannot be masked: its embedding uses sparse=True or max_norm, which "
                "act on the stored weight directly. Turn them off, or use st.freeze."
            )


def _computed_weights(model: nn.Module, parameter_names: Mapping[str, str]) -> list[str]:
    """Layer weights that weight norm, torch's pruning or the like derive from other tensors."""
    return [
        f"{prefix}weight"
        for prefix, module in plain_modules(model)
        if isinstance(module, WEIGHT_LAYERS) and f"{prefix}weight" not in parameter_names
    ]
