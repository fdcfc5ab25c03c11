"""Graphs in a user's own loop, and that the simulated ones behave as CUDA's do."""

import pytest
import torch

from sparsetrain.base import graphs
from tests.support.graphed_loops import OwnLoops
from tests.support.simulated_device import SimulatedTensor


class TestOnTheSimulatedDevice(OwnLoops):
    device = "sim"

    @pytest.fixture(autouse=True)
    def graphed_callables(self, monkeypatch):
        """Let PyTorch's own `make_graphed_callables` run on this device."""

        def make(*arguments):
            for name in ("CUDAGraph", "Stream", "stream"):
                monkeypatch.setattr(torch.cuda, name, getattr(torch.sim, name))
            monkeypatch.setattr(torch.cuda, "graph", lambda graph, **_: torch.sim.graph(graph))
            monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
            monkeypatch.setattr(torch.cuda.graphs, "graph_pool_handle", lambda: None)
            monkeypatch.setattr(
                SimulatedTensor, "data_ptr", lambda tensor: tensor.on_host.data_ptr()
            )
            return torch.cuda.make_graphed_callables(*arguments)

        monkeypatch.setattr(torch.sim, "make_graphed_callables", make, raising=False)


def test_a_capture_runs_nothing_and_a_replay_runs_no_python():
    values, factor = torch.ones(2, device="sim"), 2
    with torch.sim.graph(graph := torch.sim.CUDAGraph()):
        result = values.mul_(factor) + 1
    assert values.tolist() == [1, 1]
    assert result.isnan().all()
    factor = 10
    graph.replay()
    graph.replay()
    assert (values.tolist(), result.tolist()) == ([4, 4], [5, 5])
    del values
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


def test_a_capture_refuses_to_wait():
    values = torch.ones(2, device="sim")
    with pytest.raises(RuntimeError, match="capturing"), torch.sim.graph(torch.sim.CUDAGraph()):
        values.sum().item()


def test_autocast_keeps_no_cast_from_before_a_capture_or_from_inside_it():
    layer, inputs = torch.nn.Linear(2, 1, bias=False), torch.ones(2)
    device = torch.device("sim", 0)

    def output_with(weight):
        layer.weight.data.fill_(weight)
        return layer(inputs).item()

    with torch.autocast("cpu"), graphs.CaptureStream(device).current():
        assert output_with(1) == output_with(2) == 2
        with graphs.Graph(device).capturing():
            assert output_with(3) == 6
        assert output_with(4) == 8
