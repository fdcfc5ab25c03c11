"""Tensors that FSDP2 shards or Accelerate offloads, and the parallelism that is refused."""

from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.modules import is_fsdp_managed
from sparsetrain.base.torch_internals.tensors import local_part
from sparsetrain.errors import UsageError

USE_FSDP2 = "Use FSDP2 (torch.distributed.fsdp.fully_shard) or DistributedDataParallel."
DEEPSPEED = f"DeepSpeed trains a copy of the weights. {USE_FSDP2}"
TENSOR_PARALLELISM = f"Tensor parallelism is not supported. {USE_FSDP2}"


def is_sharded(tensor: Tensor) -> bool:
    return local_part(tensor) is not tensor


def whole(tensor: Any) -> Tensor:
    """Gather a sharded tensor. Every rank must call this, in the same order."""
    gathered: Tensor = tensor
    if is_sharded(tensor):
        gathered = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return gathered


def placed_like(values: Any, like: Any) -> Tensor:
    """Shard `values` as `like` is sharded, or make them whole if `like` is not.

    If `values` is not sharded, it must be the same on every rank.
    """
    if not is_sharded(like):
        return whole(values)
    if is_sharded(values) and (values.device_mesh, values.placements) == (
        like.device_mesh,
        like.placements,
    ):
        same: Tensor = values
        return same
    from torch.distributed.tensor import DTensor  # Slow to import.

    # Each rank cuts its own part out of what is declared the same on all, and sends nothing.
    part = DTensor.from_local(whole(values), like.device_mesh).redistribute(
        placements=like.placements
    )
    return part.to(like.device, copy=True)  # Without the copy, it would hold on to the whole.


def wait_for_offloaded(gradient: Any) -> None:
    """Wait, in a hook on a shard, until FSDP2 has copied its gradient to the CPU.

    Some versions of PyTorch, such as 2.11, fire the hook while that copy is still on its way. The
    hook would read what the memory held before, and the copy would undo what it wrote.
    """
    kind = gradient.device_mesh.device_type if is_sharded(gradient) else "cpu"
    if kind != "cpu" and local_part(gradient).is_cpu:
        # The hook runs on the stream that makes the copy.
        torch.get_device_module(kind).current_stream().synchronize()


def count_kept(mask: Tensor) -> int:
    """Count a mask's kept entries. If it is sharded, every rank must call this."""
    return int(whole(mask.sum()) if is_sharded(mask) else mask.count_nonzero())


def reshard(model: nn.Module) -> bool:
    """Put the shards back on modules that FSDP2 left gathered. Returns whether it has any."""
    sharding: list[Any] = [m for m in model.modules() if _is_a(m, "FSDPModule")]
    for module in sharding:
        module.reshard()
    return bool(sharding)


def check_parallelism(model: nn.Module) -> None:
    """Refuse the wrappers that flatten weights or split them in ways that masks cannot follow."""
    for module in model.modules():
        if _is_a(module, "FullyShardedDataParallel"):
            raise UsageError(f"FSDP1 flattens the weights, so it is not supported. {USE_FSDP2}")
        if _is_a(module, "DeepSpeedEngine"):
            raise UsageError(DEEPSPEED)


def offloading_hook(module: nn.Module) -> Any:
    """Return Accelerate's hook that fetches the module's own weights for each call, or None."""
    outer = vars(module).get("_hf_hook")
    hooks = (hook for hook in getattr(outer, "hooks", [outer]) if getattr(hook, "offload", False))
    return next((hook for hook in hooks if not hook.place_submodules), None)


def has_offloaded_weights(model: nn.Module) -> bool:
    return any(offloading_hook(module) is not None for module in model.modules())


def check_not_offloaded(model: nn.Module, what_fails: str) -> None:
    if has_offloaded_weights(model):
        raise UsageError(
            f"{what_fails} while Accelerate offloads the weights. Load it without offloading."
        )


def check_placement(
    name: str, module: nn.Module, parameter: Any, may_be_offloaded: bool = False
) -> None:
    if parameter.is_meta and not (may_be_offloaded and offloading_hook(module)):
        raise UsageError(
            f"{name!r} is on the meta device and has no values. Materialise and initialise the "
            "model first. If Accelerate offloads it, do that without preload_module_classes."
        )
    if is_sharded(parameter):
        splits = sum(not placement.is_replicate() for placement in parameter.placements)
        if splits > 1 or not is_fsdp_managed(module):
            raise UsageError(f"{name!r} is a DTensor that FSDP2 did not make. {TENSOR_PARALLELISM}")


def _is_a(module: nn.Module, class_name: str) -> bool:
    """Check a class by its name, since importing it takes longer than all of sparsetrain."""
    return any(base.__name__ == class_name for base in type(module).__mro__)
