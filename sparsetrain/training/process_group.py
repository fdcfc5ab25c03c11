"""Joining and leaving the process group that torchrun describes."""

import gc
import importlib
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from sparsetrain.base import ranks

_BACKENDS = {"cuda": "nccl", "xpu": "xccl"}


def join_ranks(device: torch.device, timeout_minutes: float = 30) -> None:
    """Join the process group, if torchrun launched us. A rank waits `timeout_minutes` at most."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        # PyTorch imports this module when the first optimizer is made. If there is a group by then,
        # the module's default arguments hold it for good, and `leave_ranks` cannot free it.
        importlib.import_module("torch.distributed.nn.functional")
        dist.init_process_group(
            _BACKENDS.get(device.type, "gloo"),
            timeout=timedelta(minutes=timeout_minutes),
            device_id=device if device.type == "cuda" else None,
        )


def leave_ranks(has_failed: bool = False) -> None:
    """Destroy the process group, unless that could hang.

    After a failure the other ranks may be in a collective, and NCCL would wait for them.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return
    if not has_failed:
        # Gloo's threads end only when nothing holds their group, not even an uncollected trainer.
        # One that is still freeing a message while Python exits aborts the process.
        gc.collect()
        ranks.forget_host_group()
    if not has_failed or dist.get_backend() == "gloo":
        dist.destroy_process_group()
