"""Deleting the blocks that pruning has turned into the identity."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from sparsetrain.deploy.output_check import outputs_of
from sparsetrain.errors import warn
from sparsetrain.sparsity.layers.names import find_slots, named_tensors
from sparsetrain.sparsity.structure.depth import keep_blocks
from sparsetrain.sparsity.structure.dropped_blocks import (
    emptied,
    list_of,
    listed_blocks,
    noting_identities,
)


@torch.no_grad()
def idle_blocks(model: nn.Module, example: Any) -> list[str]:
    """Name a stock model's blocks that are all zeros, and so return their input."""
    if not (empty := emptied(blocks := listed_blocks(model), named_tensors(model))):
        return []
    with noting_identities(model, empty) as found:
        outputs_of(model, example, "eval")
    if active := [name for name in empty if not found.get(name)]:
        warn(f"These blocks are all zeros, but stay, since they are no identity: {active}.")
        return []
    # A forward pass or a cache may count on a list's having a block, so none is left without.
    sizes = Counter(map(list_of, blocks))
    sizes.subtract(map(list_of, empty))
    firsts = {list_of(name): name for name in reversed(empty)}
    return [name for name in empty if sizes[list_of(name)] or name != firsts[list_of(name)]]


def delete_blocks(model: nn.Module, blocks: list[str]) -> Mapping[str, str]:
    """Delete them in place, and map the old name of each parameter that stays to its new one."""
    before = {
        name: (module, key)
        for name, slot in find_slots(model).items()
        for module, key in slot.owners[:1]
    }
    gone = {model.get_submodule(name) for name in blocks}
    for holder in dict.fromkeys(map(list_of, blocks)):
        members = model.get_submodule(holder).children()
        keep_blocks(model, holder, [n for n, block in enumerate(members) if block not in gone])
    after = {slot.owners[0]: name for name, slot in find_slots(model).items()}
    return {name: after[place] for name, place in before.items() if place in after}


def masks_whole_blocks(model: nn.Module) -> bool:
    masks = {name: s.mask.mask for name, s in find_slots(model).items() if s.mask is not None}
    return bool(masks and emptied(listed_blocks(model), masks))
