"""On random networks, a shrunk model equals the masked one, and costs what was reported."""

import copy

import pytest
import torch

import sparsetrain as st
from sparsetrain import deploy
from sparsetrain.sparsity.structure.removal import removed_units, unit_masks
from sparsetrain.sparsity.structure.resizing import resize
from sparsetrain.sparsity.structure.tracing import trace_groups
from tests.support.random_networks import BLOCKS, POOL, counted_flops, random_network

ROUND = -(-len(POOL) // BLOCKS)


def assert_same_outputs(smaller, full):
    for training in (False, True):
        outputs, x = [], torch.randn(3, 3, 4, 4)
        for model in (smaller, full):
            torch.manual_seed(0)
            outputs.append(model.train(training)(x))
        torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-5)


@pytest.mark.filterwarnings("ignore:These (layers|keep)")
@pytest.mark.parametrize("seed", range(ROUND))
def test_shrunk_equals_masked_and_costs_the_reported_flops(seed):
    model, x = random_network(seed), torch.randn(2, 3, 4, 4)
    dense = counted_flops(model, x)
    method = st.methods.random((0.25, 0.5)[seed % 2], "uniform", pattern="channel+head")
    sparsifier = st.sparsify(model, None, method, example=x)
    smaller = deploy.shrink(model, x)
    assert sparsifier.report().flops == counted_flops(smaller, x) < dense
    assert_same_outputs(smaller, model)


@pytest.mark.parametrize("seed", range(ROUND, 2 * ROUND))
def test_whatever_is_zero_only_units_without_effect_are_removed(seed):
    """Any members are zeroed, so that zeros are followed forward, and parts lose unequally."""
    dense, count = random_network(seed), 0
    graph = trace_groups(dense, torch.randn(2, 3, 4, 4))
    for roles in ("reader", "writer", "writer shift", "scale shift", "writer scale shift"):
        model = copy.deepcopy(dense)
        tensors = {name: tensor.detach() for name, tensor in model.named_parameters()}
        chosen = {name: torch.rand(group.size) < 0.6 for name, group in graph.groups.items()}
        for name, mask in unit_masks(graph, chosen, roles.split()).items():
            tensors[name].mul_(mask if "reader" in roles or torch.rand(()) < 0.8 else 1)
        removed, smaller = removed_units(graph, tensors), copy.deepcopy(model)
        resize(smaller, graph, removed)
        assert_same_outputs(smaller, model)
        count += len(removed)
    assert count
