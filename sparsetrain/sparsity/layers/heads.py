"""Telling, from shapes and names, which weights map a hidden state to a vocabulary."""

import re
from collections.abc import Iterator, Mapping

from torch import nn

from sparsetrain.sparsity.layers.names import Slot

_OF_TOKENS = re.compile(r"tok|word|vocab|tgt|trg|target|decoder", re.IGNORECASE)
_OF_OTHER_THINGS = re.compile(r"pos|wpe|type|segment|bias|quer", re.IGNORECASE)
#: A shorter table holds a few special tokens, and may match a classifier's outputs by chance.
_SMALLEST_VOCABULARY = 8
_IN_A_HEAD = re.compile(r"(^|[._])heads?[._\d]")
_LM_HEAD = re.compile(r"(^|[._])lm_heads?(\.\d+)?(\.base_layer|\.modules_to_save\.[^.]+)?\.weight")


def named_vocabularies(tables: Mapping[str, Slot]) -> set[int]:
    """The lengths of the tables whose names say that they hold tokens, as a decoder's does."""
    return {
        len(slot.parameter)
        for name, slot in tables.items()
        if _OF_TOKENS.search(name) and not _OF_OTHER_THINGS.search(name)
        if len(slot.parameter) >= _SMALLEST_VOCABULARY
    }


def named_heads(layers: Mapping[str, Slot], tables: Mapping[str, Slot]) -> Iterator[str]:
    """Name the layers that are called `lm_head`, and read vectors as wide as a table's."""
    widths = {slot.parameter.shape[1:] for slot in tables.values()}
    for name, slot in layers.items():
        if _LM_HEAD.search(name) and slot.parameter.shape[1:] in widths:
            yield name


def parts_of_head(model: nn.Module, layers: Mapping[str, Slot], head: str) -> Iterator[str]:
    """Name the other weights that give scores for the tokens, beside the output layer `head`.

    They are further heads of its shape, as for several codebooks, or the remaining columns of a
    head that is stored in two pieces.
    """
    shape = layers[head].parameter.shape
    if shape[0] == shape[1]:  # Such layers may run one after another, and nothing marks a head.
        return
    own = {module for module, _ in layers[head].owners}
    parents = [module for module in model.modules() if not own.isdisjoint(module.children())]
    lists = [parent for parent in parents if isinstance(parent, nn.ModuleList | nn.ModuleDict)]
    listed = {child for parent in lists for child in parent.children()}
    heads = [parent for parent in parents if type(parent).__name__.endswith("Head")]
    beside = {child for parent in heads for child in parent.children()}
    for name, slot in layers.items():
        if slot.parameter.shape == shape:
            if slot.module in listed or _IN_A_HEAD.search(name):
                yield name
        elif slot.module in beside and slot.parameter.shape[1:] == shape[:1]:
            yield name
