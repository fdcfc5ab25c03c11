"""PyTorch's switches for the precision of float32 products: TF32 and autocast."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch


@contextmanager
def allowing_tf32(is_allowed: bool) -> Iterator[None]:
    """Inside the block CUDA multiplies float32 in TF32, or in full. The CPU always does in full.

    Since 2.9 PyTorch has an `fp32_precision` for each operation beside its older switches, and
    refuses to read the older ones where the two disagree. So both kinds are set here, and both are
    put back as they were, whichever of them the user has set.
    """
    backends: Any = torch.backends
    on_cuda, on_cpu = [], []
    if hasattr(backends, "fp32_precision"):
        on_cuda = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
        on_cpu = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    with ExitStack() as stack:
        for operation in (*on_cuda, *on_cpu):
            stack.callback(_restore, operation, operation.fp32_precision)
            operation.fp32_precision = "ieee"  # With this the older switch can always be read.
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        stack.callback(setattr, backends.cudnn, "allow_tf32", _older_cudnn_switch())
        torch.set_float32_matmul_precision("highest")
        backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = is_allowed
        for operation in on_cuda:
            operation.fp32_precision = "tf32" if is_allowed else "ieee"
        yield


def _restore(operation: Any, precision: str) -> None:
    """Let the operation follow its backend's setting again if that gives `precision`."""
    operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision


def _older_cudnn_switch() -> bool:
    try:
        return bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # It disagrees with the newer switches, which have just been turned off.
        return True


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    # Not every accelerator has autocast, even to switch it off.
    is_on = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()
