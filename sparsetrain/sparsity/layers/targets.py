"""Choosing the tensors that a method masks."""

from collections.abc import Mapping, Sequence

from torch import nn

from sparsetrain.errors import UsageError, warn
from sparsetrain.sparsity.layers.names import (
    Slot,
    aliases_of,
    is_selected,
    matching,
    plain_modules,
)
from sparsetrain.sparsity.layers.roles import (
    adapters,
    is_counted,
    is_tied_to_table,
    running_slots,
    steering_tensors,
)
from sparsetrain.sparsity.layers.sharding import check_placement
from sparsetrain.sparsity.layers.weight_kinds import kind_of_weight, weight_keys

Globs = str | Sequence[str]


def select_targets(
    model: nn.Module,
    slots: Mapping[str, Slot],
    include: Globs | None,
    exclude: Globs,
    layers: Sequence[str],
    all_matrices: bool = True,
) -> list[str]:
    """Names of the layers' weights, or of what `include` selects, less `exclude`.

    `layers` are those weights, from the input layer to the output layer. A head that is tied to an
    embedding, and PEFT's adapters, are left out unless they are included.
    """
    aliases = aliases_of(slots)
    computed = _computed_weights(model, aliases, all_matrices)
    aliases |= {name: name for name in computed}
    tied = {
        n for n, s in slots.items() if (is_tied_to_table(s) if all_matrices else s.is_embedding)
    }
    usual = set(layers) - tied - adapters(model, slots, with_copies=not all_matrices)
    idle = slots.keys() - running_slots(model, slots).keys() if all_matrices else set()

    def selected(globs: Globs, weights_only: bool) -> set[str]:
        found: set[str] = set()
        for glob in [globs] if isinstance(globs, str) else globs:
            names = {aliases[alias] for alias in matching(glob, aliases, layers)}
            # "layer1" and "layer1.*" mean that block's weights; "*.bias" can only mean biases.
            weights = {n for n in names if n in computed or slots[n].parameter.dim() > 1}
            found |= (weights - idle or weights or names) if weights_only else names
        return found

    chosen = {*usual, *computed} if include is None else selected(include, weights_only=True)
    chosen -= selected(exclude, weights_only=False)
    for name in computed:
        if name in chosen:
            raise UsageError(
                f"{name!r} is computed from other tensors, so it cannot be masked. Exclude it, or, "
                "if torch.nn.utils.prune masks it, call st.take_torch_masks(model) first."
            )
    if not chosen:
        raise UsageError(
            "No tensor is left to mask. Check include= and exclude=. A head that is tied to an "
            "embedding is masked only when it is included."
        )
    return [name for name in slots if name in chosen]


def names_an_end(*selections: Globs | None) -> bool:
    """Whether any of the globs is `first` or `last`."""
    for selection in selections:
        globs = [selection] if isinstance(selection, str) else selection or ()
        if "first" in globs or "last" in globs:
            return True
    return False


def warn_of_unknown_matrices(model: nn.Module, slots: Mapping[str, Slot], exclude: Globs) -> None:
    """Say so if much of the model stays dense because we do not know what its matrices are for."""
    sizes = {
        name: slot.parameter.numel()
        for name, slot in running_slots(model, slots).items()
        if is_counted(slot) and not nn.parameter.is_lazy(slot.parameter)
    }
    globs = [exclude] if isinstance(exclude, str) else exclude
    meant = adapters(model, slots) | steering_tensors(model, slots)
    left = [
        name
        for name in sizes
        if not (slots[name].is_layer_weight or name in meant)
        if not any(is_selected(name, glob) for glob in globs)
    ]
    if (share := sum(sizes[name] for name in left) / max(sum(sizes.values()), 1)) > 0.1:
        largest = ", ".join(sorted(left, key=sizes.__getitem__, reverse=True)[:3])
        warn(
            f"{share:.0%} of this model's weights are in matrices of no known layer, such as "
            f"{largest}. They stay dense, and lower the reported sparsity. Declare them with "
            "st.register_weight to mask them, or name them in exclude= to say that this is meant."
        )


def check_maskable(name: str, slot: Slot) -> None:
    if slot.mask is not None:
        raise UsageError(
            f"{name!r} is already masked. Use its Sparsifier's set_masks(), or remove() it first."
        )
    if isinstance(slot.parameter, nn.UninitializedParameter):
        raise UsageError(f"{name!r} is lazy and has no shape yet. Run one forward pass first.")
    check_placement(name, slot.module, slot.parameter, may_be_offloaded=True)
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


def _computed_weights(
    model: nn.Module, parameter_names: Mapping[str, str], all_matrices: bool
) -> list[str]:
    """Layer weights that weight norm, torch's pruning or the like derive from other tensors."""
    return [
        prefix + key
        for prefix, module in plain_modules(model)
        for key in weight_keys(module)
        if prefix + key not in parameter_names
        if all_matrices or ((kind := kind_of_weight(module, key)) and kind.is_conv_or_linear)
    ]
