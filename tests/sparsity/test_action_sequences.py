"""After any sequence of ordinary actions, a model equals a stock one with explicit masks."""

import copy
import io
import random

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import sparsetrain as st
from tests.support.small_models import batch, coin_flips

WEIGHTS = ("0.weight", "3.weight")
pytestmark = pytest.mark.filterwarnings("ignore:.*was not given to the Sparsifier")


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.1)


class Pair:
    """Our model, and a stock one whose masks and frozen sets are applied by hand."""

    def __init__(self, kind, seed):
        self.kind, self.random = kind, random.Random(seed)
        self.stock, self.model = network(seed), network(seed)
        self.optimizers = [sgd(self.model), sgd(self.stock)]
        self.sparsifier, self.masks, self.frozen, self.steps = None, {}, {}, 0
        if kind == "frozen":
            self.frozen = self.drawn((*WEIGHTS, "1.bias"))
            st.freeze(self.model, self.optimizers[0], frozen=self.frozen)
        else:
            latent = st.methods.dpf(0.5, end=0)
            method = latent if kind == "latent" else st.methods.magnitude(0.5)
            self.sparsifier = st.sparsify(self.model, self.optimizers[0], method)
            self.masks = self.sparsifier.masks
        self.project()
        self.save()

    def drawn(self, names):
        seeds = {name: self.random.getrandbits(30) for name in names}
        return {name: coin_flips(self.stock.get_parameter(name), seeds[name]) for name in names}

    def project(self):
        for name, mask in self.masks.items() if self.kind == "masked" else ():
            self.stock.get_parameter(name).data *= mask

    def weights(self):
        """The forward pass uses these. Under the latent method, pruned entries learn too."""
        weights = dict(self.stock.named_parameters())
        for name, mask in self.masks.items():
            pruned = weights[name] * ~mask
            weights[name] = weights[name] - (pruned.detach() if self.kind == "latent" else pruned)
        return weights

    def step(self):
        self.steps += 1
        inputs, labels = batch(self.stock, self.steps)
        before = {name: self.stock.get_parameter(name).detach().clone() for name in self.frozen}
        outputs = self.model(inputs), functional_call(self.stock, self.weights(), inputs)
        for optimizer, output in zip(self.optimizers, outputs, strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(output, labels).backward()
            optimizer.step()
        for name, frozen in self.frozen.items():
            self.stock.get_parameter(name).data[frozen] = before[name][frozen]
            assert torch.equal(self.model.get_parameter(name)[frozen], before[name][frozen])
        self.project()

    def set_masks(self):
        if self.sparsifier is not None:
            old, self.masks = self.masks, self.drawn(WEIGHTS)
            self.sparsifier.set_masks(self.masks)
            self.project()
            for name in WEIGHTS if self.kind == "masked" else ():
                state = self.optimizers[1].state.get(self.stock.get_parameter(name), {})
                for momentum in state.values():
                    momentum[old[name] != self.masks[name]] = 0

    def copy(self):
        self.model, self.sparsifier = copy.deepcopy(self.model), None
        self.replace_optimizer()

    def save(self):
        torch.save(self.model.state_dict(), file := io.BytesIO())
        self.saved = file.getvalue(), copy.deepcopy(self.stock.state_dict()), self.masks

    def load(self):
        ours, stock, self.masks = self.saved
        self.model.load_state_dict(torch.load(io.BytesIO(ours)))
        self.stock.load_state_dict(stock)
        self.replace_optimizer()

    def convert(self):
        dtype = self.random.choice([torch.float32, torch.float64])
        self.model.to(dtype), self.stock.to(dtype)
        self.replace_optimizer()

    def load_weights(self):
        other = network(self.random.getrandbits(30)).state_dict()
        self.model.load_state_dict(other), self.stock.load_state_dict(other)
        self.project()

    def swap_weights(self):
        live = copy.deepcopy((self.model.state_dict(), self.stock.state_dict()))
        self.load_weights()
        self.compare()
        self.model.load_state_dict(live[0]), self.stock.load_state_dict(live[1])

    def replace_optimizer(self):
        self.optimizers = [sgd(self.model), sgd(self.stock)]
        if self.sparsifier is not None and self.random.random() < 0.7:
            self.sparsifier.attach(self.optimizers[0])

    def flatten(self):
        vector = parameters_to_vector(self.stock.parameters()).detach() + 0.01
        for model in (self.model, self.stock):
            vector_to_parameters(vector.clone(), model.parameters())
        self.project()

    def compare(self):
        named = [name for name, _ in self.model.named_parameters()]
        assert named == [name for name, _ in self.stock.named_parameters()]
        expected, state = self.stock.state_dict() | self.weights(), self.model.state_dict()
        assert [key for key in state if key in expected] == list(expected)
        torch.testing.assert_close({key: state[key] for key in expected}, expected, **CLOSE)
        for name, mask in self.masks.items():
            assert torch.equal(
                state[name.replace("weight", "parametrizations.weight.0.mask")], mask
            )
            assert not self.model.get_parameter(name)[~mask].any()
        stored = [dict(model.named_parameters()) for model in (self.model, self.stock)]
        torch.testing.assert_close(*stored, **CLOSE)


CLOSE = {"rtol": 1e-4, "atol": 1e-5}
ACTIONS = [
    *[Pair.step] * 5,
    *(Pair.set_masks, Pair.copy, Pair.save, Pair.load, Pair.convert, Pair.load_weights),
    *(Pair.swap_weights, Pair.replace_optimizer, Pair.flatten),
]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", ["masked", "frozen", "latent"])
def test_a_model_follows_its_plain_reference(kind, seed):
    pair = Pair(kind, seed)
    for action in pair.random.choices(ACTIONS, k=25):
        print(action.__name__)  # A failure then shows the sequence.
        action(pair)
        pair.compare()
