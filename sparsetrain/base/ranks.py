"""Collectives over the default process group, or a chosen one. In one process they do nothing."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from sparsetrain.errors import UsageError

T = TypeVar("T")
_GROUP: ContextVar[Any] = ContextVar("process_group", default=None)
#: The backends that move only one device's tensors.
_ONLY_DEVICES = {"nccl": "cuda", "xccl": "xpu"}


@contextmanager
def using(group: Any) -> Iterator[None]:
    """Inside the block, the ranks are those of this process group. None is the default group."""
    token = _GROUP.set(group)
    try:
        yield
    finally:
        _GROUP.reset(token)


def world_size() -> int:
    return dist.get_world_size(_GROUP.get()) if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank(_GROUP.get()) if world_size() > 1 else 0


def is_main() -> bool:
    return rank() == 0


def from_main(value: T) -> T:
    """Give every rank the `value` that rank 0 passed."""
    if world_size() == 1:
        return value
    box = [value]
    dist.broadcast_object_list(box, group=_GROUP.get(), group_src=0)
    return box[0]


def on_main(action: Callable[[], T]) -> T:
    """Run `action` on rank 0 alone, and give every rank its result, UsageError or OSError."""
    if world_size() == 1:
        return action()
    outcome: Any = None
    if is_main():
        try:
            outcome = action()
        except (UsageError, OSError) as error:
            outcome = error
    outcome = from_main(outcome)
    if isinstance(outcome, Exception):
        raise outcome
    return cast(T, outcome)


def tensors_from_main(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Give every rank the tensors that rank 0 passed. They must share a dtype, to travel as one."""
    if world_size() == 1 or not tensors:
        return list(tensors)
    flat = _flatten(tensors)
    dist.broadcast(flat, group=_GROUP.get(), group_src=0)
    return _unflatten(flat, tensors)


def summed(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Sum each tensor over the ranks, in one message."""
    if world_size() == 1 or not tensors:
        return list(tensors)
    flat = _flatten(tensors)
    dist.all_reduce(flat, group=_GROUP.get())
    return _unflatten(flat, tensors)


def gathered(value: T) -> list[T]:
    """Give every rank a list of the `value` that each rank passed, in the order of the ranks."""
    if world_size() == 1:
        return [value]
    values = [value] * world_size()
    dist.all_gather_object(values, value, group=_GROUP.get())
    return values


def host_group() -> Any:
    """Return a group of all ranks whose messages go over the CPU, and so never wait for a GPU.

    In a single process there is none. Unlike the other functions here, it ignores `using`.
    """
    return _host_group_of(dist.group.WORLD) if world_size() > 1 else None


@functools.lru_cache(maxsize=1)
def _host_group_of(_world: object) -> Any:
    """The argument is only the cache's key, so that a new default group gets a new host group."""
    return dist.new_group(backend="gloo")


def forget_host_group() -> None:
    """Let go of the host group and of the default group, so that destroying them frees them."""
    _host_group_of.cache_clear()


def total(count: int) -> int:
    """The sum of a count over all ranks."""
    if (group := host_group()) is None:
        return count
    dist.all_reduce(counts := torch.tensor(count), group=group)
    return int(counts)


def averaged(tensors: Sequence[Tensor]) -> list[Tensor]:
    if world_size() == 1:
        return list(tensors)
    return [total / world_size() for total in summed(tensors)]


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    device = _ONLY_DEVICES.get(dist.get_backend(_GROUP.get()), tensors[0].device)
    return torch.cat([tensor.detach().reshape(-1).to(device) for tensor in tensors])


def _unflatten(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    pieces = flat.split([tensor.numel() for tensor in like])
    return [piece.view(old.shape).to(old.device) for piece, old in zip(pieces, like, strict=True)]
