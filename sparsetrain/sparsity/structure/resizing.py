"""Giving a stock model's tensors other sizes, in place. The tensors may be real, meta or fake."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.modules import own_buffers, own_parameters
from sparsetrain.sparsity.layers.copying import copy_of
from sparsetrain.sparsity.structure.groups import Graph, Removed
from sparsetrain.sparsity.structure.removal import kept_indices, narrowed
from sparsetrain.sparsity.structure.size_attributes import CONVOLUTIONS, mending_sizes


def resize(model: nn.Module, graph: Graph, removed: Removed) -> None:
    """Delete units from the model's tensors, and mend its modules' size attributes."""
    kept = kept_indices(graph, removed)
    groups: dict[nn.Module, int] = {}
    for name, axes in kept.items():
        layer, key = _holder(model, name)
        if isinstance(layer, CONVOLUTIONS) and key == "weight" and 0 in axes:
            groups[layer] = int(axes[0].view(layer.groups, -1).any(1).sum())
    # A generator, so that each old tensor is freed before the next new one is made.
    tensors = ((name, _narrowed(model, name, axes)) for name, axes in kept.items())
    replace_tensors(model, tensors, groups)


def replace_tensors(
    model: nn.Module,
    tensors: Iterable[tuple[str, Tensor]],
    groups: Mapping[nn.Module, int] | None = None,
) -> None:
    """Put tensors of other sizes in the places that they name, and mend the size attributes.

    Tied tensors stay tied, and parameters keep `requires_grad`. A name may be that of a bias which
    the layer lacks. `groups` has the new number of groups of each convolution that loses some.
    """
    places: dict[int, list[tuple[nn.Module, str]]] = {}
    for module, key, tensor in held_tensors(model):
        places.setdefault(id(tensor), []).append((module, key))
    tied = {place: shared for shared in places.values() for place in shared}
    with mending_sizes(model, groups or {}):
        for name, tensor in tensors:
            module, key = _holder(model, name)
            old = module.weight if getattr(module, key) is None else getattr(module, key)
            if isinstance(old, nn.Parameter):
                tensor = nn.Parameter(tensor, old.requires_grad)
            for holder, held_as in tied.get((module, key), [(module, key)]):
                if held_as in own_buffers(holder):
                    # The module can no longer make this buffer by itself, so it must be saved.
                    holder.register_buffer(held_as, tensor, persistent=True)
                else:
                    setattr(holder, held_as, tensor)


def meta_copy(model: nn.Module) -> nn.Module:
    """Copy a model with its tensors on the meta device, where they take no memory."""
    memo: dict[int, Any] = {}
    for _, _, tensor in held_tensors(model):
        empty = torch.empty_like(tensor, device="meta")
        is_parameter = isinstance(tensor, nn.Parameter)
        memo[id(tensor)] = nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
    return copy_of(model, memo)


def held_tensors(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Yield each parameter, buffer and tensor attribute, after its module and its key there."""
    for module in model.modules():
        for key, value in {**own_parameters(module), **own_buffers(module), **vars(module)}.items():
            if isinstance(value, Tensor):
                yield module, key, value


def _holder(model: nn.Module, name: str) -> tuple[Any, str]:
    path, _, key = name.rpartition(".")
    return model.get_submodule(path), key


def _narrowed(model: nn.Module, name: str, kept: Mapping[int, Tensor]) -> Tensor:
    whole = getattr(*_holder(model, name)).detach()
    tensor = narrowed(whole, kept)
    is_channels_last = whole.dim() == 4 and not whole.is_contiguous() and whole.stride(1) == 1
    return tensor.contiguous(memory_format=torch.channels_last) if is_channels_last else tensor
