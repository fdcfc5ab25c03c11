"""Choosing the device, joining torchrun's process group, and PyTorch's global switches."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import nn

from sparsetrain.errors import UsageError, check_at_least
from sparsetrain.seeds import seed_every_library
from sparsetrain.training.settings import TrainSettings


def choose_device(name: str) -> torch.device:
    """`auto` takes CUDA, then MPS, then the CPU. Under torchrun each rank takes its own GPU."""
    launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if name == "auto":
        mps = torch.backends.mps.is_available() and not launched
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        if index >= torch.cuda.device_count():
            raise UsageError(
                f"device={name} needs GPU {index}, but PyTorch sees {torch.cuda.device_count()} "
                "GPUs. Use device=cpu, or fewer processes."
            )
        return torch.device("cuda", index)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise UsageError("device=mps is not available here. Use device=auto.")
    if device.type not in ("cpu", "mps"):
        raise UsageError(f"device must be auto, cpu, cuda, cuda:N or mps, not {name!r}.")
    return device


@contextmanager
def configured(
    device: torch.device, settings: TrainSettings, threads: int | None
) -> Iterator[None]:
    """Set PyTorch up for one run, and put its switches back afterwards."""
    with ExitStack() as stack:
        if threads is not None:
            check_at_least("threads", threads, 1)
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if settings.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            before = torch.are_deterministic_algorithms_enabled()
            stack.callback(torch.use_deterministic_algorithms, before)
            torch.use_deterministic_algorithms(True)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            if settings.precision == "bf16" and not torch.cuda.is_bf16_supported():
                raise UsageError("This GPU has no bf16. Use train.precision=fp16.")
            for backend, switch, value in (
                (torch.backends.cuda.matmul, "allow_tf32", settings.tf32),
                (torch.backends.cudnn, "allow_tf32", settings.tf32),
                (torch.backends.cudnn, "benchmark", not settings.deterministic),
            ):
                stack.callback(setattr, backend, switch, getattr(backend, switch))
                setattr(backend, switch, value)
        yield


def choose_backend(device: torch.device, settings: TrainSettings) -> str:
    if settings.backend != "auto":
        return settings.backend
    suits_kernels = device.type == "cpu" and settings.precision == "fp32" and not settings.compile
    return "sparse" if suits_kernels else "masked"


def uses_channels_last(model: nn.Module, device: torch.device, asked: bool | None) -> bool:
    convs = {name: m for name, m in model.named_modules() if isinstance(m, nn.Conv2d)}
    # In this layout oneDNN writes out of bounds, and gives wrong weight gradients or crashes, when
    # a strided 1×1 convolution has fewer inputs than a vector has lanes (oneDNN report 6035).
    unsafe = [
        name
        for name, conv in convs.items()
        if device.type == "cpu" and conv.kernel_size == (1, 1) and max(conv.stride) > 1
        if conv.in_channels // conv.groups < 16
    ]
    if asked and unsafe:
        raise UsageError(
            f"train.channels_last=true is unsafe on the CPU for {unsafe[0]}, a strided 1×1 "
            "convolution with under 16 inputs: PyTorch corrupts memory on it. Leave the key null."
        )
    return bool(convs) and (not unsafe and device.type != "mps" if asked is None else asked)


def join_ranks(device: torch.device) -> None:
    """Join the process group that torchrun describes, if it launched us."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        if device.type == "cuda":
            dist.init_process_group("nccl", device_id=device)
        else:
            dist.init_process_group("gloo")


def leave_ranks() -> None:
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


def seed_global_generators(seed: int, device: torch.device, every_library: bool) -> None:
    """Like torch.manual_seed for one device, and cheap enough to call at every step."""
    if every_library:
        seed_every_library(seed)
    else:
        torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
