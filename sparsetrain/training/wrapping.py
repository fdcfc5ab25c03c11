"""Putting a model under DistributedDataParallel."""

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sparsetrain.base import ranks
from sparsetrain.sparsity.masking.interop import refresh_ddp_exclusions
from sparsetrain.training.settings import TrainSettings


def data_parallel(
    module: nn.Module, device: torch.device, settings: TrainSettings, may_skip_layers: bool
) -> DistributedDataParallel:
    refresh_ddp_exclusions(module)
    # DDP regroups its buckets after the first step, which reorders sums over more than two
    # ranks and would make a resumed run differ. Looking for unused parameters stops that.
    exact = device.type == "cpu" or settings.deterministic is not False
    return DistributedDataParallel(
        module,
        device_ids=None if device.type == "cpu" else [device],
        find_unused_parameters=may_skip_layers or (exact and ranks.world_size() > 2),
    )


def with_buffers_of_main(model: nn.Module) -> nn.Module:
    """Copy rank 0's float buffers to every rank, in place.

    Each rank has its own BatchNorm statistics, and rank 0's are the ones that are saved.
    """
    if ranks.world_size() > 1:
        buffers: list[Tensor] = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
        for buffer, value in zip(buffers, ranks.tensors_from_main(buffers), strict=True):
            buffer.copy_(value)
    return model
