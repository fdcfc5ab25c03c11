"""Private parts of tensors and autograd, batched operations, and nested containers."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch.nn.modules.utils import _pair
from torch.utils import _pytree


def version_of(tensor: Tensor) -> int:
    """A count that rises with each in-place change, except one made through `.data`."""
    return tensor._version


def has_own_memory(tensor: Tensor) -> bool:
    """Whether this is a plain tensor whose values can be read at `data_ptr()`."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and torch._C._has_storage(tensor)
        and not (tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor())
    )


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor)


def untracked_alias(tensor: Tensor) -> Tensor:
    """Return an alias that shares the tensor's memory and passes gradients on to it.

    Unlike a view, the alias does not keep the Python object `tensor` alive.
    """
    alias: Tensor = torch.ops.aten._unsafe_view.default(tensor, tensor.shape)
    return alias


def is_latest_node(node: Any) -> bool:
    """Whether autograd has recorded no operation since the one that has this `grad_fn`."""
    return bool(node._sequence_nr() + 1 == torch._C._autograd._get_sequence_nr())


def make_copy_on_write(tensor: Tensor) -> bool:
    """Mark the tensor's storage as copy-on-write, a mark that the next write removes.

    Returns False for mapped or shared memory, which cannot be marked.
    """
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def is_copy_on_write(tensor: Tensor) -> bool:
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


def looks_channels_last(tensor: Tensor) -> bool:
    """Whether PyTorch takes its strides as a wish for channels-last results."""
    return _strides_look_channels_last(tensor.shape, tensor.stride())


@lru_cache(maxsize=1024)
def _strides_look_channels_last(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    like = torch.empty_strided(shape, strides, device="meta")
    return suggest_memory_format(like) == torch.channels_last


def hook_token(tensor: Tensor) -> tuple[Any, int]:
    """Return a value that changes whenever the tensor's gradient hooks may have been lost."""
    return tensor._backward_hooks, tensor._cdata


def hooks_after_accumulation(tensor: Tensor) -> Any:
    """The live table of the hooks that run once a gradient is in `.grad`."""
    return tensor._post_accumulate_grad_hooks


def is_plain_backward(gradient: Tensor) -> bool:
    """Whether a hook's gradient is an ordinary tensor, from a pass that builds no graph."""
    if type(gradient) is not Tensor or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return not (gradient.is_sparse or torch._C._functorch.is_legacy_batchedtensor(gradient))


def is_bound_for_grad(gradient: Any) -> bool:
    """Whether what a leaf's hook sees will go to `.grad`, and share no memory with others there."""
    try:
        if not torch._C._will_engine_execute_node(torch._C._current_autograd_node()):
            return False
    except RuntimeError:  # `torch.autograd.grad` is running, and will return it instead.
        return False
    # Autograd copies a tensor that others hold, but overlooks other views of its memory. Each count
    # includes the Python object through which it is read.
    base, storage = gradient._base, gradient.untyped_storage()
    if base is None:
        return bool(torch._C._storage_Use_Count(storage._cdata) == 2)
    return bool(torch._C._storage_Use_Count(storage._cdata) == 3 and base._use_count() == 2)


def reconnect_hooks(tensor: Any) -> None:
    """Make autograd call the tensor's hooks again after `torch.utils.swap_tensors`.

    The swap leaves the tables of hooks on the Python object only. Assigning a table registers it.
    """
    for table in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, table)) is not None:
            setattr(tensor, table, hooks)


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, outside autograd, or any other tensor as it is."""
    if type(tensor) is Tensor or type(tensor) is nn.Parameter:
        return tensor
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def pose_as_parameter(tensor: Any) -> None:
    """Make an instance of a tensor subclass pass `isinstance(tensor, nn.Parameter)`."""
    tensor._is_param = True


def lerp_each(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    """Move each tensor towards its end, in place and in one batched operation."""
    torch._foreach_lerp_(tensors, ends, weight)


def copy_each(tensors: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its tensor, in one batched operation for each dtype."""
    for dtype in {tensor.dtype for tensor in tensors}:
        places = [place for place, tensor in enumerate(tensors) if tensor.dtype == dtype]
        torch._foreach_copy_([tensors[p] for p in places], [sources[p] for p in places])


def multiply_each(tensors: list[Tensor], factors: list[Tensor]) -> None:
    """Multiply each tensor by its factor, in place and in one batched operation."""
    torch._foreach_mul_(tensors, factors)


def maximum_each(tensors: list[Tensor], others: list[Tensor]) -> None:
    """Raise each tensor to its entrywise maximum with another, in one batched operation."""
    torch._foreach_maximum_(tensors, others)


def products_of(firsts: list[Tensor], seconds: list[Tensor]) -> Sequence[Tensor]:
    """Multiply the two lists pair by pair, in one batched operation."""
    return torch._foreach_mul(firsts, seconds)


def norms_of(tensors: Sequence[Tensor], order: float) -> list[Tensor]:
    """Take the norm of each tensor, in one batched operation."""
    return list(torch._foreach_norm(list(tensors), order))


def as_pair(size: Any) -> tuple[Any, ...]:
    """A size as pooling reads it: one number stands for both dimensions."""
    return tuple(_pair(size))


def leaves_of(nested: Any) -> list[Any]:
    """The leaves of any container that PyTorch knows."""
    return list(_pytree.tree_leaves(nested))


def flattened(nested: Any) -> tuple[list[Any], str]:
    """The leaves of any container that PyTorch knows, and a description of how it holds them."""
    leaves, structure = _pytree.tree_flatten(nested)
    return leaves, str(structure)


def map_leaves(convert: Callable[[Any], Any], nested: Any) -> Any:
    """Convert the leaves of any container that PyTorch knows. It is copied only if one changes."""
    leaves, structure = _pytree.tree_flatten(nested)
    converted = [convert(leaf) for leaf in leaves]
    unchanged = all(new is old for new, old in zip(converted, leaves, strict=True))
    return nested if unchanged else _pytree.tree_unflatten(converted, structure)
