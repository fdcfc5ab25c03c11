"""Replayed steps on the block backend. The same cases run on the simulated device and on CUDA."""

import copy

import pytest
import torch

import sparsetrain as st
from sparsetrain.base import graphs
from sparsetrain.kernels.blocks import trial
from tests.support.block_layers import BLOCKS, backends, let_small_layers_win, network
from tests.support.comparisons import assert_same_tensors

STEPS = 16


class BlockReplays:
    device: str

    @pytest.fixture(autouse=True)
    def count_captures(self, monkeypatch):
        self.captures, capturing = [], graphs.Graph.capturing
        monkeypatch.setattr(
            graphs.Graph, "capturing", lambda graph: self.captures.append(1) or capturing(graph)
        )

    def trained(self, method, backend, is_replayed, between):
        model = network(self.device).half()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        sparsifier = st.sparsify(model, optimizer, method, total_steps=STEPS, backend=backend)

        def step(inputs):
            (model(inputs).float() - 1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        take = st.replayed(step, model, optimizer) if is_replayed else step
        for number in range(STEPS):
            torch.manual_seed(number)
            take(torch.randn(9, 32).half().to(self.device))
            between(model, sparsifier, number)
        assert backends(sparsifier) == ["block", "block"]
        return {key: value.cpu() for key, value in model.state_dict().items()}, take

    def replayed_as_eager(self, method, backend="sparse", between=lambda *_: None):
        """Return how many steps were replayed."""
        found, step = self.trained(method, backend, True, between)
        assert_same_tensors(found, self.trained(method, backend, False, between)[0])
        return step.replayed_steps

    def test_one_graph_is_replayed_through_rigls_updates(self):
        method = st.methods.rigl(0.5, pattern=BLOCKS, interval=5, drop_fraction=0.9, end="100%")
        assert self.replayed_as_eager(method) >= 7
        assert len(self.captures) == 1

    def test_a_replay_follows_masks_that_are_set_and_loaded(self):
        saved = {}

        def between(model, sparsifier, number):
            if number == 7:
                saved.update(copy.deepcopy(model.state_dict()))
                sparsifier.set_masks({name: ~mask for name, mask in sparsifier.masks.items()})
            elif number == 9:
                sparsifier.load_with_masks(saved)

        method = st.methods.static(0.7, "uniform", pattern=BLOCKS)
        assert self.replayed_as_eager(method, between=between) >= 4

    def test_a_new_graph_is_replayed_once_auto_takes_the_kernels(self, monkeypatch):
        let_small_layers_win(monkeypatch)
        monkeypatch.setattr(trial, "_failures", {})  # Its wait must not fall into a watched step.
        method = st.methods.gmp(0.7, "uniform", pattern=BLOCKS, start=7, end=8, interval=1)
        assert self.replayed_as_eager(method, "auto") >= 3
        assert len(self.captures) == 2
