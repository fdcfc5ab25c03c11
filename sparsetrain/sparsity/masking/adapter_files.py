"""Marking the saved adapters that were trained under masks, so that only those masks take them.

Stock PEFT would apply such an adapter to the pruned entries too, and give another model. It only
warns of a key that it does not know, but it refuses an initialiser that it does not know, and
quotes it. So the mark is a sentence in the place of `init_lora_weights`, which a load never needs.
An adapter of embeddings alone is not asked for that, so it has the sentence in the place of `bias`.
"""

import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.sharding import is_sharded
from sparsetrain.sparsity.masking.peft_layers import (
    chain_under,
    is_lora,
    masked_adapters,
    masked_loras,
)

#: The keys of a config that can hold the mark, each with the value that replaces it in a load.
_KEYS = {"init_lora_weights": True, "bias": "none"}
_MARK = (
    "This adapter was trained under the masks of sparsetrain (checksum {}), and gives another "
    "model without them. Load it onto the pruned base after st.sparsify, or ship the merged model."
)
_CHECKSUM = re.compile(r"masks of sparsetrain \(checksum (\w+)\)")
_UNKNOWN = "unknown"
#: The attribute of a config that remembers the mark which was taken out of it.
_TAKEN = "masks_checksum"


def _checksum(model: nn.Module, name: str) -> str | None:
    """Sum up the masks that an adapter is under, or return None if it is under none."""
    layers = [layer for layer in masked_loras(model) if name in masked_adapters(layer)]
    masks, total = [chain_under(layer)[0].mask for layer in layers], 0
    if any(is_sharded(mask) or mask.is_meta for mask in masks):
        return _UNKNOWN  # Only one rank may be saving, so shards cannot be gathered.
    for mask in masks:
        total = zlib.crc32(mask.cpu().contiguous().numpy().tobytes(), total)
    return f"{total:08x}" if masks else None


def _checksum_in(value: object) -> str | None:
    return found[1] if (found := _CHECKSUM.search(str(value))) else None


@contextmanager
def marked(model: Any) -> Iterator[None]:
    """Inside the block, the configs of the model's masked adapters carry the mark."""
    with ExitStack() as stack:
        for name, config in model.peft_config.items():
            if (checksum := _checksum(model, name)) is not None:
                has_layers = any(is_lora(part) and name in part.lora_A for part in model.modules())
                key = "init_lora_weights" if has_layers or config.bias != "none" else "bias"
                stack.callback(setattr, config, key, getattr(config, key))
                setattr(config, key, _MARK.format(checksum))
        yield


def take_mark(config: Any) -> None:
    """Let PEFT build a marked adapter, on a model that has masks."""
    for key, value in _KEYS.items():
        if (checksum := _checksum_in(getattr(config, key, None))) is not None:
            vars(config).update({key: value, _TAKEN: checksum})


def check_masks(model: nn.Module, name: str, config: Any) -> None:
    """Refuse a marked adapter that has just been built over other masks than its own."""
    saved = vars(config).get(_TAKEN)
    if saved not in (None, _UNKNOWN) and _checksum(model, name) not in (saved, _UNKNOWN):
        raise UsageError(
            f"The adapter {name!r} was trained under other masks than this model has, and would "
            "give another model. Prune the base as it was pruned then, or load the saved base and "
            "mask it by st.methods.fixed(st.nonzero_masks(base)). If kept weights may be 0, as "
            "under sparsegpt(bits=), give fixed the saved sparsifier.masks instead."
        )


def was_masked(source: object, config: Any) -> bool:
    """Whether the adapter that was just loaded from a folder or a hub's name has the mark."""
    if (file := Path(str(source)) / "adapter_config.json").is_file():
        return _checksum_in(file.read_text(encoding="utf-8")) is not None
    return _TAKEN in vars(config)
