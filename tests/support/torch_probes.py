"""The private parts of PyTorch that tests look at. Only the simulated device touches others."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["CompileCounter", "TorchDispatchMode"]
needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")


def step_hooks(optimizer):
    return list(optimizer._optimizer_step_post_hooks.values())


def gradient_hooks(tensor):
    return list((tensor._backward_hooks or {}).values())


def recompiles_forbidden():
    return torch._dynamo.config.patch(error_on_recompile=True)


@contextmanager
def recorded_broadcasts():
    """Yields a list that fills with the tensors that DDP broadcasts."""
    sent, broadcast = [], dist._broadcast_coalesced

    def recording(group, tensors, *rest):
        sent.extend(tensors)
        broadcast(group, tensors, *rest)

    with mock.patch.object(dist, "_broadcast_coalesced", recording):
        yield sent


@contextmanager
def counted_compilations():
    """Yields a counter, which is the backend named `counting` inside the block."""
    counter, registry = CompileCounter(), torch._dynamo.backends.registry
    torch.compiler.list_backends()  # It fills the tables.
    with (
        mock.patch.dict(registry._BACKENDS, counting=None),
        mock.patch.dict(registry._COMPILER_FNS, counting=counter),
        mock.patch.object(counter, "_tags", (), create=True),
    ):
        torch.compiler.reset()
        yield counter


def graphs_limited_to(count):
    """Inside the block, a function that is compiled with `fullgraph` fails if it needs more."""
    return torch._dynamo.config.patch(cache_size_limit=count)
