"""FSDP2 with CPU offload may fire a shard's hooks before the gradient has arrived on the CPU."""

from types import SimpleNamespace

import pytest
import torch
from torch import distributed, nn

import sparsetrain as st
from tests.support.small_models import mlp


@pytest.fixture
def one_rank(request):
    backend = {"cpu": "gloo", "cuda": "nccl"}[request.param]
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    yield distributed.init_device_mesh(request.param, (1,))
    distributed.destroy_process_group()


def trained(model, device="cpu", shard=lambda _: None):
    sparsifier = st.sparsify(model, None, st.methods.rigl(0.5, interval=2), total_steps=8)
    shard(model)
    sparsifier.attach(optimizer := torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    st.freeze(model, optimizer, frozen={"0.bias": torch.arange(12) < 6})
    for inputs in torch.randn(4, 16, 8, generator=torch.Generator().manual_seed(0)):
        optimizer.zero_grad()
        model(inputs.to(device)).square().mean().backward()
        yield [getattr(p.grad, "to_local", p.grad.clone)().cpu() for p in model.parameters()]
        optimizer.step()


def delay_gradients(model, monkeypatch):
    """Make each gradient hold NaN, and seem to come from a GPU, until its stream is waited for."""
    in_flight = []

    def depart(parameter):
        local = parameter.grad.to_local()
        in_flight.append((local, local.clone()))
        local.fill_(torch.nan)
        mesh = property(lambda _: SimpleNamespace(device_type="cuda"))
        patch.setattr(type(parameter.grad), "device_mesh", mesh)

    def arrive():
        patch.undo()
        while in_flight:
            torch.Tensor.copy_(*in_flight.pop())

    patch = pytest.MonkeyPatch()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(synchronize=arrive))
    for name, parameter in model.named_parameters():
        if name != "2.bias":  # It is neither masked nor frozen, so no hook of ours waits for it.
            parameter.register_post_accumulate_grad_hook(depart)


@pytest.mark.slow
@pytest.mark.parametrize(
    "one_rank", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
def test_gradients_are_masked_and_read_only_once_they_have_arrived(one_rank, monkeypatch):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    device = one_rank.device_type

    def shard(model: nn.Module):
        fully_shard(model, mesh=one_rank, offload_policy=CPUOffloadPolicy(device == "cuda"))
        if device == "cpu":
            delay_gradients(model, monkeypatch)

    steps = zip(trained(mlp(), device, shard), trained(mlp()), strict=True)
    for found, expected in steps:
        torch.testing.assert_close(found, expected)
