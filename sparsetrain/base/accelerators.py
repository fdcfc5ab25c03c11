"""What differs between devices, for any accelerator that PyTorch has registered."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor


def registered() -> torch.device | None:
    """The kind of accelerator that this PyTorch is built for, if it sees any of that kind."""
    if torch.cuda.is_available():  # PyTorch names a plug-in's device first, even beside a GPU.
        return torch.device("cuda")
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None


def module_of(device: torch.device) -> Any:
    """Return the device's module, such as `torch.cuda`. Which functions it has varies by kind."""
    return torch.get_device_module(device.type)


def count(device: torch.device) -> int:
    """Count the devices of this kind that PyTorch can use."""
    module = getattr(torch, device.type, None)
    return int(module.device_count()) if module is not None and module.is_available() else 0


def name_of(device: torch.device) -> str:
    ask = getattr(module_of(device), "get_device_name", None)
    return device.type if ask is None else str(ask(device))


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on Apple's GPUs and those of Intel's that have no float64."""
    lacks_float64 = device.type == "mps" or (
        device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64
    )
    return torch.float32 if lacks_float64 else torch.float64


def seed(device: torch.device, number: int) -> None:
    """Seed an accelerator's own generator. That of the CPU is left alone."""
    if device.type not in ("cpu", "meta"):
        module = module_of(device)
        set_seed = getattr(module, "manual_seed", None) or module.manual_seed_all
        set_seed(number)


def restore_generators_on_leaving(stack: ExitStack) -> None:
    """Make `stack` put the accelerators' random generators back as they are now when it closes.

    An accelerator that has not been used yet is skipped, since reading its generator would start
    it.
    """
    modules: set[Any] = {torch.cuda}
    with suppress(RuntimeError):  # torch 2.6 raises it where there is no accelerator.
        modules.add(module_of(torch.accelerator.current_accelerator() or torch.device("cuda")))
    for module in modules:
        if not getattr(module, "is_initialized", module.is_available)():
            continue
        if hasattr(module, "get_rng_state_all"):
            stack.callback(module.set_rng_state_all, module.get_rng_state_all())
        elif hasattr(module, "get_rng_state"):
            stack.callback(module.set_rng_state, module.get_rng_state())


def sent_together(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Move tensors of one dtype to `device` in a single transfer, so the host waits only once."""
    if all(tensor.device == device for tensor in tensors):
        return list(tensors)
    joined = torch.cat([tensor.reshape(-1) for tensor in tensors]).to(device)
    pieces = joined.split([tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]
