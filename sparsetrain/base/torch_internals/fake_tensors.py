"""Tensors that have a shape, a dtype and a device, but no values."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv


def fake_maker() -> Callable[[Tensor, torch.device], Tensor]:
    """Return a function that makes a fake tensor like a given one. Its results work together."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)

    def fake(like: Tensor, device: torch.device) -> Tensor:
        return FakeTensor(mode, torch.empty(like.shape, dtype=like.dtype, device="meta"), device)

    return fake


@contextmanager
def as_if_exporting(fake: Any) -> Iterator[None]:
    """A block in which new tensors are fake like `fake`, and models take their paths for export."""
    with ExitStack() as stack:
        for flag in ("_is_compiling_flag", "_is_exporting_flag"):
            if hasattr(torch.compiler, flag):
                stack.callback(setattr, torch.compiler, flag, getattr(torch.compiler, flag))
                setattr(torch.compiler, flag, True)
        stack.enter_context(fake.fake_mode)
        yield


@contextmanager
def without_failure_logs() -> Iterator[None]:
    """Keep PyTorch from logging a traceback for each operator that fails on fake tensors."""
    with ExitStack() as stack:
        for name in ("torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes"):
            logger = logging.getLogger(name)
            stack.callback(setattr, logger, "disabled", logger.disabled)
            logger.disabled = True
        yield
