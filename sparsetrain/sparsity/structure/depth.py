"""Deleting whole blocks from a stock model's list of blocks."""

import re
from collections.abc import Sequence
from typing import Any

from torch import nn

#: A shortened list has the places that its blocks had in the full one, under this attribute.
KEPT_BLOCKS = "kept_blocks"
_PLACE = re.compile(r"layer_(idx|id|index)")
_DEPTH = re.compile(r"(n|num)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers|depth")
_BY_BLOCK = re.compile(r"layer|block|intermediate_size")


def keep_blocks(model: nn.Module, name: str, kept: Sequence[int]) -> None:
    """Keep only these places of the ModuleList or Sequential of that name, in place.

    The blocks are renumbered, since a key-value cache finds its layers by `layer_idx`. The depth
    and the lists with an entry for each block are mended in the configs around them.
    """
    blocks: Any = model.get_submodule(name)
    depth, kept = len(blocks), sorted(kept)
    places = getattr(blocks, KEPT_BLOCKS, range(depth))
    for place in sorted(set(range(depth)) - set(kept), reverse=True):
        del blocks[place]
    setattr(blocks, KEPT_BLOCKS, [places[place] for place in kept])
    for new, (old, block) in enumerate(zip(kept, blocks, strict=True)):
        for module in block.modules():
            _keep_attention_scale(module, old, new)
            for key in filter(_PLACE.fullmatch, list(vars(module))):
                if getattr(module, key) == old:
                    setattr(module, key, new)
    path = name.split(".")
    around = [model.get_submodule(".".join(path[:length])) for length in range(len(path))]
    configs = [vars(module).get("config") for module in (*around, *blocks.modules())]
    for holder in (*around, *(config for config in configs if hasattr(config, "to_dict"))):
        _shorten(vars(holder), path, depth, kept)


def _keep_attention_scale(attention: Any, old: int, new: int) -> None:
    """GPT-2 may divide attention's scores by the block's number, so its queries take up a move."""
    if old == new or not vars(attention).get("scale_attn_by_inverse_layer_idx"):
        return
    if type(attention).__name__ != "GPT2Attention" or attention.is_cross_attention:
        return  # It keeps its old scale, and no stock config describes the model.
    factor = (new + 1) / (old + 1)
    unnumbered = attention.head_dim**-0.5 if attention.scale_attn_weights else 1.0
    attention.scaling = unnumbered / (new + 1)
    for key, tensor in list(attention.c_attn.named_parameters()):
        scaled = tensor.detach().clone()  # The tensor's memory may be another model's too.
        scaled[..., : attention.split_size] *= factor
        setattr(attention.c_attn, key, nn.Parameter(scaled, tensor.requires_grad))


def _shorten(options: dict[str, Any], path: list[str], depth: int, kept: list[int]) -> None:
    keys = list(filter(_DEPTH.fullmatch, options))
    # A model with an encoder and a decoder has a depth for each. T5's encoder has the plain name.
    own = [key for key in keys if any(f"{stack}_" in key for stack in path)]
    keys = own or [key for key in keys if "coder" not in key]
    if not (keys := [key for key in keys if options[key] == depth]):
        return
    options.update(dict.fromkeys(keys, len(kept)))
    for key, values in options.items():
        if _BY_BLOCK.search(key) and type(values) in (list, tuple) and len(values) == depth:
            options[key] = type(values)(values[place] for place in kept)
