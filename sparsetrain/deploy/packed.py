"""A safetensors file that stores only the kept weights, and where they go."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsetrain.deploy.file_header import Architecture, PathLike, read_export, write_export
from sparsetrain.errors import UsageError
from sparsetrain.files import DamagedFileError
from sparsetrain.models.weights import load_weights
from sparsetrain.sparsity.layers.names import aliases_of, find_slots
from sparsetrain.sparsity.masking.baking import bake
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.schedulers import Fixed
from sparsetrain.sparsity.sparsifier import sparsify


def save_packed(
    model: nn.Module, path: PathLike, *, architecture: Architecture | None = None
) -> None:
    """Pack each masked tensor by its mask, and other conv and linear weights by their zeros."""
    slots = find_slots(model)
    aliases, tensors, shapes = aliases_of(slots), {}, {}
    for name, tensor in bake(model).state_dict().items():
        slot, tensor = slots.get(aliases.get(name, "")), tensor.cpu()
        kept = None
        if slot is not None and slot.mask is not None:
            kept = slot.mask.mask.cpu()
        elif slot is not None and slot.is_layer_weight:
            kept = (tensor != 0) | tensor.signbit()
        if kept is None or kept.all():
            tensors[name] = tensor
            continue
        shapes[name], kept = list(tensor.shape), kept.flatten()
        tensors[f"{name}:values"] = tensor.flatten()[kept]
        if 32 * int(kept.count_nonzero()) < len(kept) < 2**31:
            tensors[f"{name}:indices"] = kept.nonzero().flatten().int()
        else:
            tensors[f"{name}:bits"] = torch.from_numpy(np.packbits(kept.numpy()))
    write_export(path, "packed", tensors, architecture, shapes=shapes)


def load_packed(path: PathLike, model: nn.Module | None = None) -> nn.Module:
    """The file's network in eval mode, masked and on the sparse kernels.

    `model` is the stock architecture, which is copied. A run's export needs none.
    """
    tensors, header, model = read_export(path, "packed", model)
    model, shapes = bake(model), header.get("shapes")
    if not isinstance(shapes, dict):
        raise DamagedFileError(f"{path} is damaged: it does not list its packed tensors.")
    state, masks = {}, {}
    for name, wanted in model.state_dict().items():
        if name not in shapes and name not in tensors:
            raise UsageError(f"{path} is for another architecture: it lacks {name!r}.")
        shape = shapes[name] if name in shapes else list(tensors[name].shape)
        if shape != list(wanted.shape):
            raise UsageError(
                f"{path} is for another architecture: {name!r} has shape {shape}, not "
                f"{list(wanted.shape)}."
            )
        if name in shapes:
            try:
                state[name], masks[name] = _unpacked(name, shape, tensors)
            except ValueError as error:
                raise DamagedFileError(f"{path} is damaged: {name!r} {error}.") from None
        else:
            state[name] = tensors[name]
    if extra := {name.partition(":")[0] for name in tensors} - state.keys():
        raise UsageError(f"{path} is for another architecture: it has {sorted(extra)[0]!r}.")
    load_weights(model, state)
    sparsify(model, None, Method(Fixed(masks)), seed=0, backend="sparse")
    return model.eval()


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
        kept = torch.from_numpy(np.unpackbits(bits.numpy(), count=size)).bool()
        if kept.count_nonzero() != len(values):
            raise ValueError(f"has {len(values):,} values for {int(kept.count_nonzero()):,} places")
    else:
        raise ValueError("needs either indices or bits")
    return values.new_zeros(size).masked_scatter_(kept, values).view(shape), kept.view(shape)
