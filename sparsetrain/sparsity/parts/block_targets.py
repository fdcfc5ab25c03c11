"""The pattern of whole blocks, and which of a model's blocks it may drop."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.names import aliases_of, find_slots, matching
from sparsetrain.sparsity.layers.targets import Globs
from sparsetrain.sparsity.parts.patterns import Pattern
from sparsetrain.sparsity.structure.dropped_blocks import listed_blocks


@dataclass(frozen=True)
class WholeBlocks(Pattern):
    """Every parameter of a block is masked, and they are kept or pruned together."""


def find_blocks(
    model: nn.Module, include: Globs | None, exclude: Globs, layers: Sequence[str]
) -> dict[str, list[str]]:
    """Map the blocks to their tensors. A glob that names a part of a block means all of it."""
    aliases = aliases_of(find_slots(model))

    def named(globs: Globs) -> set[str]:
        listed = [globs] if isinstance(globs, str) else globs
        return {aliases[name] for glob in listed for name in matching(glob, aliases, layers)}

    if not (blocks := listed_blocks(model)):
        raise UsageError(
            "This model has no blocks to drop. Those are members of a ModuleList or a Sequential "
            "that have several layers, and share no parameter."
        )
    included, excluded = set(aliases) if include is None else named(include), named(exclude)
    blocks = {b: own for b, own in blocks.items() if included & {*own} and not excluded & {*own}}
    if not blocks:
        raise UsageError("include= and exclude= leave no block to drop.")
    return blocks
