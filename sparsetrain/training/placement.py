"""Whether a model goes to the accelerator whole, or stays on the CPU and goes block by block."""

import torch
from torch import nn

from sparsetrain.base import accelerators
from sparsetrain.errors import UsageError
from sparsetrain.training.settings import TrainSettings

#: The share of the free memory that weights and masks may take. Passes and solvers need the rest.
_SHARE_FOR_WEIGHTS = 0.6


def streams_blocks(
    model: nn.Module, device: torch.device, settings: TrainSettings, takes_steps: bool
) -> bool:
    """Settle `train.streaming`, and refuse a model that can go to the device in neither way."""
    is_trained = takes_steps or settings.bn_batches > 0
    if settings.streaming is True and is_trained:
        raise UsageError("train.streaming=true is for runs that only prune and score a model.")
    weights = [p for p in model.parameters() if p.is_cpu and not nn.parameter.is_lazy(p)]
    if device.type == "cpu" or not weights:
        return False
    if settings.streaming is True or (room := _free_bytes(device)) is None:
        return settings.streaming is True
    size, masks = sum(p.nbytes for p in weights), sum(p.numel() for p in weights)
    if settings.streaming == "auto" and not is_trained:
        return size + masks > _SHARE_FOR_WEIGHTS * room
    if size > room:
        raise UsageError(
            f"The model's weights take {size / 1e9:.1f} GB, and {device} has {room / 1e9:.1f} GB "
            "free. Use a larger GPU or a smaller model. Pruning in one shot, with train.epochs=0 "
            "and train.streaming=auto, needs room for only one block."
        )
    return False


def _free_bytes(device: torch.device) -> int | None:
    """With what PyTorch has reserved and does not use. None if the device does not say."""
    module = accelerators.module_of(device)
    if not hasattr(module, "mem_get_info"):
        return None
    spare = module.memory_reserved(device) - module.memory_allocated(device)
    return int(module.mem_get_info(device)[0] + spare)
