"""Which changes to Python's values would make a replayed step wrong."""

import argparse
import itertools
import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from sparsetrain.sparsity.replay.python_state import PythonState

SCALE, UNUSED = 1.0, 0


@dataclass
class Options:
    weight: float = 1.0
    epoch: int = 0

    @property
    def doubled(self):
        return 2 * self.weight


class Layer(nn.Linear):
    shared = 1

    def __init__(self):
        super().__init__(2, 2)
        self.options, self.act, self.history = Options(), torch.relu, []
        self.dropout, self.count = nn.Dropout(0.1), torch.zeros(())

    def forward(self, inputs):
        return self.act(super().forward(inputs)) * self.options.doubled * self.shared * scaled()


def scaled():
    return SCALE


@pytest.mark.parametrize(
    ("change", "place"),
    [
        (lambda layer, patch: setattr(layer.options, "weight", 2.0), "Layer.options.weight"),
        (lambda layer, patch: setattr(layer, "act", torch.tanh), "an attribute of Layer"),
        (lambda layer, patch: setattr(layer.dropout, "p", 0.5), "an attribute of Dropout"),
        (lambda layer, patch: layer.eval(), "an attribute of Layer"),
        (lambda layer, patch: layer.history.append(1), "Layer.history"),
        (lambda layer, patch: layer.count.add_(1), "Layer.count"),
        (lambda layer, patch: layer.register_forward_hook(print), "Layer._forward_hooks"),
        (lambda layer, patch: patch.setattr(Layer, "shared", 2), "Layer.shared"),
        (lambda layer, patch: patch.setitem(globals(), "SCALE", 2.0), "SCALE"),
        (lambda layer, patch: patch.setitem(globals(), "UNUSED", 1), None),
        (lambda layer, patch: setattr(layer.options, "epoch", 1), None),
        (lambda layer, patch: setattr(layer.options, "weight", float("1")), None),
        (lambda layer, patch: layer.eval().train(), None),
        (lambda layer, patch: layer(torch.ones(2)), None),
    ],
)
def test_a_change_counts_if_the_code_can_read_it(change, place, monkeypatch):
    state = PythonState([layer := Layer()])
    change(layer, monkeypatch)
    assert state.first_change() == place


def counting_steps():
    calls, options, optimizer = 0, argparse.Namespace(n=0), torch.optim.SGD(Layer().parameters())
    draws, numpy, older = random.Random(0), np.random.default_rng(0), np.random.RandomState(0)
    own, counter, array = torch.Generator(), itertools.count(), np.zeros(2)

    def in_closure():
        nonlocal calls
        calls += 1

    @torch.no_grad()
    def decorated():
        options.n += 1

    def in_default(seen=[]):  # noqa: B006
        seen.append(1)

    yield from (in_closure, decorated, in_default, partial(list.append, [], 1))
    yield from (lambda: draws.random(), lambda: numpy.random(), lambda: older.rand())
    yield from (lambda: torch.rand(1, generator=own), lambda: next(counter), lambda: array.fill(1))
    yield lambda: optimizer.state[None].update(step=1)


@pytest.mark.parametrize("step", list(counting_steps()))
def test_a_step_that_keeps_count_anywhere_is_noticed(step):
    state = PythonState([step])
    assert state.first_change() is None
    step()
    assert state.first_change() is not None
