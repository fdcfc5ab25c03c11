"""Tensors that have a shape, a dtype and a device, but no values."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import config as fx_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes


class Faker:
    """Makes fake tensors on one device. Only those of one faker can be used together."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._mode = FakeTensorMode(
            allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True
        )

    def like(self, tensor: Tensor) -> Tensor:
        """A contiguous fake of a tensor, which is a parameter if that is one."""
        with _disable_current_modes():
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            fake = FakeTensor(self._mode, empty, self._device)
        if isinstance(tensor, nn.Parameter):
            fake._is_param = True
        return fake

    @contextmanager
    def as_if_exporting(self) -> Iterator[None]:
        """A block in which new tensors are fake, and models take their paths for export."""
        with ExitStack() as stack:
            for flag in ("_is_compiling_flag", "_is_exporting_flag"):
                _set_in_block(stack, torch.compiler, flag)
            stack.enter_context(self._mode)
            yield


def value_of_constant(tensor: Tensor) -> Any:
    """What `torch.tensor` was given, while new tensors are fake. None if that is not known."""
    if isinstance(tensor, FakeTensor) or tensor.is_meta:
        return None
    with _disable_current_modes():
        return tensor.tolist()


@contextmanager
def without_tracebacks() -> Iterator[None]:
    """Keep PyTorch from noting a traceback for each exported call, and logging one on failure."""
    with ExitStack() as stack:
        _set_in_block(stack, fx_config, "do_not_emit_stack_traces")
        for name in ("torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes"):
            _set_in_block(stack, logging.getLogger(name), "disabled")
        yield


def _set_in_block(stack: ExitStack, owner: object, flag: str) -> None:
    if hasattr(owner, flag):  # Some flags came after the oldest PyTorch that we support.
        stack.callback(setattr, owner, flag, getattr(owner, flag))
        setattr(owner, flag, True)
