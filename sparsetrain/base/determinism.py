"""Making a device repeat its results, and knowing when it does.

`deterministic_kernels` sets switches of the whole process. `watching` belongs to one run, and
hears of that run's operations which have no deterministic kernel.
"""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import deterministic

from sparsetrain.base.torch_internals.dispatch import (
    compiles_deterministically,
    intercepting_operators,
)
from sparsetrain.base.torch_internals.tensors import looks_channels_last
from sparsetrain.errors import warn

#: The devices whose usual kernels add numbers up in an order that varies.
_UNORDERED = ("cuda", "xpu", "mps")
#: How PyTorch names an operation that it cannot repeat. The second form is from before 2.10.
_ALERT = re.compile(
    r"(.+) does not have a deterministic implementation"
    r"|.* this operation is not deterministic because it uses (CuBLAS)"
    r"|(.+) defaults to a non-deterministic algorithm"
)
#: These have a deterministic kernel, which they take only if PyTorch is told to raise and not warn.
_ATTENTION_GRADIENTS = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
    "_flash_attention_backward",
    "_efficient_attention_backward",
)


@dataclass
class _Watch:
    record: Callable[[str], None]
    operations: set[str] = field(default_factory=set)


_watch = ContextVar[_Watch | None]("watch", default=None)


def is_repeatable(device: torch.device) -> bool:
    """Whether the same operations on this device are now known to give the same bits."""
    watch = _watch.get()
    if watch is not None and watch.operations:
        return False
    if device.type not in _UNORDERED:
        return True
    is_on = torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
    # Where PyTorch only warns, an operation without such a kernel may have passed unseen.
    return is_on and (
        watch is not None or not torch.is_deterministic_algorithms_warn_only_enabled()
    )


@contextmanager
def deterministic_kernels(device: torch.device, is_strict: bool) -> Iterator[None]:
    """Inside the block, every operation that has a deterministic kernel runs on it.

    Any other raises if `is_strict`. Otherwise it runs, and is reported once for each `watching`.
    """
    # cuBLAS reads this when it first runs, so it is never taken back.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with ExitStack() as stack:
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(True, warn_only=not is_strict)
        # Filling new memory only helps code that reads it before writing it, and costs up to a
        # fifth of a step.
        filling = "fill_uninitialized_memory"
        stack.callback(setattr, deterministic, filling, getattr(deterministic, filling))
        setattr(deterministic, filling, False)
        replacements: dict[str, Callable[..., Any]] = {}
        if device.type != "cpu":
            replacements["_adaptive_avg_pool2d_backward"] = _pooling_gradient
        if not is_strict:
            replacements |= dict.fromkeys(_ATTENTION_GRADIENTS, _strictly)
            # cuDNN's attention has no deterministic gradient. Strict mode avoids it by itself.
            cuda = torch.backends.cuda
            stack.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
            cuda.enable_cudnn_sdp(False)
            stack.enter_context(warnings.catch_warnings())
            warnings.showwarning = partial(_show_or_report, warnings.showwarning)
            stack.enter_context(watching(lambda _operation: None))
        stack.enter_context(intercepting_operators(replacements))
        yield


@contextmanager
def watching(record: Callable[[str], None]) -> Iterator[None]:
    """Pass to `record`, once, the name of each operation that makes this run unrepeatable."""
    if torch.is_deterministic_algorithms_warn_only_enabled():
        # This goes before any filter that the user's modules have added to silence PyTorch.
        warnings.filterwarnings("always", _ALERT.pattern, UserWarning)
    token = _watch.set(_Watch(record))
    try:
        yield
    finally:
        _watch.reset(token)


def note_compilation(device: torch.device) -> None:
    """Report `torch.compile`, if this PyTorch chooses its kernels by timing them in any mode."""
    is_wanted = device.type in _UNORDERED and torch.are_deterministic_algorithms_enabled()
    if is_wanted and not compiles_deterministically():
        _report("torch.compile's autotuning")


def _show_or_report(show: Callable[..., None], message: Warning | str, *where: Any) -> None:
    # A thread of the backward pass may not know whose run it works for.
    if (alert := _ALERT.match(str(message))) is None or _watch.get() is None:
        show(message, *where)
    else:
        _report(next(filter(None, alert.groups())))


def _report(operation: str) -> None:
    watch = _watch.get()
    if watch is not None and operation not in watch.operations:
        watch.operations.add(operation)
        watch.record(operation)
        warn(
            f"{operation} has no deterministic form here, so this run is not repeatable: the same "
            "seed, or a resume, can give slightly different results. train.deterministic=true "
            "stops at such an operation, and train.deterministic=false trains faster."
        )


def _strictly(kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        return kernel(*args, **kwargs)
    finally:
        torch.set_deterministic_debug_mode(mode)


def _pooling_gradient(_kernel: object, gradient: Tensor, images: Tensor) -> Tensor:
    """The gradient of adaptive average pooling as two matrix products, which a GPU can repeat."""
    # Each matrix marks which inputs lie in which window. Zeros and ones are exact in any precision.
    rows, columns = (
        functional.adaptive_avg_pool1d(torch.eye(size, device=images.device), pooled) != 0
        for size, pooled in zip(images.shape[-2:], gradient.shape[-2:], strict=True)
    )
    shares = gradient / (rows.sum(0)[:, None] * columns.sum(0))
    spread = rows.to(shares.dtype) @ shares @ columns.to(shares.dtype).T
    # A compiled graph expects the layout that PyTorch's own kernel gives.
    layout = torch.channels_last if looks_channels_last(images) else torch.contiguous_format
    return spread.to(images.dtype).contiguous(memory_format=layout)
