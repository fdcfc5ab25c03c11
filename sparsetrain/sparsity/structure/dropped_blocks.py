"""Blocks that can be dropped whole. A dropped block is one whose parameters are all zero.

In a residual block with its norms inside the branches, that leaves the identity. Since other blocks
behave otherwise, whoever relies on it must check it, with `noting_identities`.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.modules import own_parameters
from sparsetrain.sparsity.layers.blocks import block_names
from sparsetrain.sparsity.layers.examples import tensors_in
from sparsetrain.sparsity.layers.names import named_tensors
from sparsetrain.sparsity.layers.roles import own_slots


def listed_blocks(model: nn.Module) -> dict[str, list[str]]:
    """Map each repeated block to its parameters' names, unless it shares one with another module.

    Adapters are left out, since their products go by their layers' masks.
    """
    slots, blocks = own_slots(model), {}
    for block in block_names(model):
        holder = model.get_submodule(list_of(block))
        if not isinstance(holder, nn.ModuleList | nn.Sequential):
            continue
        inside = {n: [each.startswith(f"{block}.") for each in s.names] for n, s in slots.items()}
        names = [name for name, places in inside.items() if any(places)]
        is_block = sum(slots[name].is_layer_weight for name in names) > 1
        if is_block and all(all(inside[name]) for name in names):
            blocks[block] = names
    return blocks


def list_of(block: str) -> str:
    return block.rpartition(".")[0]


def emptied(blocks: Mapping[str, list[str]], tensors: Mapping[str, Tensor]) -> list[str]:
    """Name the blocks that are all zeros in `tensors`, which holds masks or values."""
    return [
        block
        for block, names in blocks.items()
        if all(name in tensors for name in names) and not any(tensors[n].any() for n in names)
    ]


def dropped_earlier(model: nn.Module, masks: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """The blocks that are all zeros already, in the model or in its starting `masks`."""
    blocks = listed_blocks(model)
    values = {name: each for name, each in named_tensors(model).items() if not each.is_meta}
    return {block: blocks[block] for each in (values, masks) for block in emptied(blocks, each)}


@contextmanager
def noting_identities(model: nn.Module, blocks: Collection[str]) -> Iterator[dict[str, bool]]:
    """Run these blocks with zeros for parameters, and note whether each returns its first input.

    A block that is never called gets no entry.
    """
    found: dict[str, bool] = {}
    entered: list[Tensor | None] = []
    swapped = ExitStack()

    def enter(block: nn.Module, args: Any, kwargs: Any) -> None:
        first = next(tensors_in([args, kwargs]), None)
        entered.append(None if first is None else first.clone())  # It may be changed in place.
        for parameters in map(own_parameters, block.modules()):
            swapped.callback(parameters.update, dict(parameters))
            parameters.update(
                {
                    key: nn.Parameter(torch.zeros_like(own), requires_grad=False)
                    for key, own in parameters.items()
                    if own is not None
                }
            )

    def leave(name: str, _block: nn.Module, _inputs: object, output: Any) -> None:
        swapped.close()
        before, after = entered.pop(), next(tensors_in(output), None)
        is_same = before is not None and after is not None and after.equal(before.to(after))
        found[name] = is_same and found.get(name, True)
        if not is_same and after is not None:
            after.fill_(1)  # Zeros would pass through any later block unchanged.

    with ExitStack() as stack:
        stack.callback(swapped.close)
        for name in blocks:
            block = model.get_submodule(name)
            stack.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(block.register_forward_hook(partial(leave, name)))
        yield found
