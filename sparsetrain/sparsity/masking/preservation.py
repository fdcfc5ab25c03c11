"""Blocks that put generators, buffers or gradients back as they found them."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from sparsetrain.base import accelerators
from sparsetrain.base.torch_internals.modules import own_buffers
from sparsetrain.sparsity.masking.mask import Mask


@contextmanager
def preserved_generators(own: Sequence[torch.Generator] = ()) -> Iterator[None]:
    """Restore the generators of Python, NumPy and torch on every device in use."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for generator in (torch.default_generator, *own):
            stack.callback(generator.set_state, generator.get_state())
        accelerators.restore_generators_on_leaving(stack)
        yield


@contextmanager
def preserved_buffers(model: nn.Module) -> Iterator[None]:
    """Restore all that a forward pass may change: buffers, modes and renormalised embeddings."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            if isinstance(module, Mask):  # Pruning is meant to last.
                continue
            # One at a time, since a TorchScript module's listing is no real dict.
            for name, buffer in own_buffers(module).items():
                stack.callback(own_buffers(module).__setitem__, name, buffer)
            written: list[Tensor] = list(module.buffers(recurse=False))
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                written.append(module.weight)
            for tensor in written:
                stack.callback(put_back, tensor, tensor.detach().clone())
        yield


@contextmanager
def preserved_gradients(parameters: Iterable[Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for parameter in parameters:
            stack.callback(setattr, parameter, "grad", parameter.grad)
            if parameter.grad is not None:
                stack.callback(put_back, parameter.grad, parameter.grad.detach().clone())
        yield


def put_back(tensor: Tensor, saved: Tensor) -> None:
    # Through `.data`, so that a graph built earlier can still run its backward pass.
    if tensor.shape == saved.shape and not tensor.is_sparse:
        tensor.data.copy_(saved)
    else:
        tensor.data = saved
