"""Plain weights with zeros in place, from the forms in which pruned models are saved."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetrain.base.files import DamagedFileError, unpacked_bits
from sparsetrain.errors import UsageError

_OUR_MASK = re.compile(r"(.*)parametrizations\.(\w+)\.0\.mask")


def with_masks_applied(
    state: Mapping[str, Tensor], wanted: Collection[str], key: str
) -> dict[str, Tensor]:
    """Give stock names to the state dict of a masked model, or of `torch.nn.utils.prune`.

    Entries stay as they are if the model, whose names are `wanted`, has them in that form itself.
    """
    plain = dict(state)
    for name, mask in state.items():
        stem = name.rpartition("_")[0]
        if found := _OUR_MASK.fullmatch(name):
            stock, chain = "".join(found.groups()), name.removesuffix("0.mask")
            parts = [other for other in state if other.startswith(chain)]
            stored, spare = f"{chain}original", [f"{chain}0.backward_mask"]
        elif name.endswith("_mask") and f"{stem}_orig" in state:
            stock, stored, spare = stem, f"{stem}_orig", []
            parts = [name, stored]
        else:
            continue
        if _is_wanted(name, wanted):
            continue
        if found and stock in state:  # That is already the weight of the forward pass.
            stored = stock
        elif set(parts) - set(spare) != {name, stored}:
            stored = ""
        if stored not in state or mask.shape != state[stored].shape:
            raise UsageError(
                f"{key} is of a masked model in which {stock!r} takes more than a mask to compute. "
                "Save st.plain_state_dict(model) instead."
            )
        for part in parts:
            del plain[part]
        plain[stock] = torch.where(mask != 0, state[stored] * mask, 0)
    return {
        name: tensor
        for name, tensor in plain.items()
        if not (name.endswith("_frozen") and tensor.dtype == torch.bool) or _is_wanted(name, wanted)
    }


def _is_wanted(name: str, wanted: Collection[str]) -> bool:
    """Whether the model has this name, perhaps without a wrapper's prefix."""
    return any(f".{name}".endswith(f".{own}") for own in wanted)


def unpacked(
    path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The weights in a packed file, and the mask of each that was packed."""
    state, masks = dict(tensors), {}
    for name, shape in packed_shapes(path, header).items():
        try:
            state[name], masks[name] = _unpacked(name, shape, tensors)
        except ValueError as error:
            raise DamagedFileError(f"{path} is damaged: {name!r} {error}.") from None
    return {name: t for name, t in state.items() if name.rpartition(":")[0] not in masks}, masks


def packed_shapes(path: Path, header: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(shapes := header.get("shapes"), dict):
        raise DamagedFileError(f"{path} is damaged: it does not list its packed tensors.")
    return shapes


def _unpacked(name: str, shape: list[Any], tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    values, indices, bits = (
        tensors.get(f"{name}:{part}") for part in ("values", "indices", "bits")
    )
    size = math.prod(shape)
    if values is None or values.dim() != 1 or not values.is_floating_point():
        raise ValueError("has no values")
    if indices is not None and bits is None:
        if indices.dtype != torch.int32 or indices.shape != values.shape:
            raise ValueError("needs one int32 index for each value")
        if len(indices) and not (indices.min() >= 0 and indices.max() < size):
            raise ValueError(f"has indices outside its {size:,} entries")
        if (indices.diff() <= 0).any():
            raise ValueError("has indices that repeat or are out of order")
        kept = torch.zeros(size, dtype=torch.bool).index_fill_(0, indices.long(), True)
    elif bits is not None and indices is None:
        if bits.dtype != torch.uint8 or bits.shape != (math.ceil(size / 8),):
            raise ValueError(f"needs one bit for each of its {size:,} entries")
        kept = unpacked_bits(bits, [size])
        if kept.count_nonzero() != len(values):
            raise ValueError(f"has {len(values):,} values for {int(kept.count_nonzero()):,} places")
    else:
        raise ValueError("needs either indices or bits")
    return values.new_zeros(size).masked_scatter_(kept, values).view(shape), kept.view(shape)
