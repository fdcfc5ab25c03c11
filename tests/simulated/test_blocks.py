"""The block backend on the simulated device, whose operators run under Triton's interpreter."""

import pytest
import torch

import sparsetrain as st
from sparsetrain.kernels.blocks.support import device_obstacle
from sparsetrain.sparsity.backends import binding
from tests.support.block_layers import BLOCKS, backends, network
from tests.support.block_replays import BlockReplays
from tests.support.simulated_device import SimulatedTensor, counted


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    if (obstacle := device_obstacle(torch.device("cpu"))) is not None:
        pytest.skip(obstacle)
    # Kernels take only plain tensors, and those of this device are a subclass.
    monkeypatch.setattr(binding, "_STOCK_TYPES", (SimulatedTensor,))


class TestOnTheSimulatedDevice(BlockReplays):
    device = "sim"


def test_the_kernels_add_no_wait_to_a_step_or_a_mask_update():
    waits = {}
    for backend in ("masked", "sparse"):
        model, inputs = network().half(), torch.randn(9, 32).half().to("sim")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        method = st.methods.rigl(0.5, pattern=BLOCKS, interval=3, end="100%")
        sparsifier = st.sparsify(model, optimizer, method, total_steps=9, backend=backend)
        model.to("sim")
        for _ in range(3):
            with counted() as counts:
                model(inputs).sum().backward()
                optimizer.step()
            waits.setdefault(backend, []).append(counts.waits.total())
    assert backends(sparsifier) == ["block", "block"]
    assert waits["sparse"][1:] == [0, waits["masked"][2]]
