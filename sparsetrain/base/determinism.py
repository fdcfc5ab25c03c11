"""Making an accelerator repeat its results, and knowing when it does."""

import torch

#: The devices whose usual kernels add numbers up in an order that varies.
_UNORDERED = ("cuda", "xpu", "mps")


def is_repeatable(device: torch.device) -> bool:
    """Whether the same operations on this device are now known to give the same bits."""
    if device.type not in _UNORDERED:
        return True
    is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    is_on = torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
    return is_on and is_strict
