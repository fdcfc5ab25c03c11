"""Which weights lie on a path from input to output, whatever values the model holds."""

import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import sparsetrain as st
from sparsetrain import models
from sparsetrain.sparsity.inspection.connectivity import connected_masks

SHIPPED = {
    "shallow_net": lambda shape: models.shallow_net(shape, width=0.1),
    "conv": lambda shape: models.conv(shape, 10, width=0.1),
    "lenet5": lambda shape: models.lenet5(shape, 10),
    "lenet_300_100": lambda shape: models.lenet_300_100(shape, 10, width=0.1),
    "resnet": lambda shape: models.resnet(shape, 10, width=0.25),
    "resnet18_cifar": lambda shape: models.resnet18_cifar(shape, 10, width=0.05),
    "vgg": lambda shape: models.vgg(shape, 10, width=0.05),
    "wide_resnet": lambda shape: models.wide_resnet(shape, 10, depth=10, width=0.25),
}


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(torch.float32, torch.contiguous_format), (torch.bfloat16, torch.channels_last)],
)
def test_no_weight_of_a_dense_model_is_disconnected(name, dtype, layout):
    model = SHIPPED[name]((3, 32, 32)).to(dtype, memory_format=layout)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        connected = connected_masks(model, {}, torch.zeros(1, 3, 32, 32))
    assert connected
    assert all(entries.all() for entries in connected.values())


class Between(nn.Module):
    """Three 1×1 convolutions, with `operation` on each channel by itself after the first two."""

    def __init__(self, operation):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(6, 6, 1) for _ in range(3))
        self.frozen_norm = FrozenBatchNorm2d(6)
        self.frozen_norm.running_mean.fill_(1)
        self.register_buffer("edges", torch.tensor([1.0, -1.0]).expand(6, 1, 1, 2).clone())
        self.operation = operation

    def forward(self, images):
        for layer in self.layers[:2]:
            images = self.operation(self, layer(images))
        return self.layers[2](images)


def in_place(_model, values):
    values -= values.mean(-1, keepdim=True)
    values *= -2
    return values.relu_()


def many_squares(_model, values):
    for _ in range(12):
        values = 0.5 * values * values
    return values


OPERATIONS = {
    "negated": lambda _, x: (-x).relu(),
    "centred": lambda _, x: (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True),
    "complement": lambda _, x: 1 - x,
    "filtered": lambda model, x: nn.functional.conv2d(x, model.edges, groups=6),
    "frozen_norm": lambda model, x: model.frozen_norm(x).relu(),
    "padded": lambda _, x: nn.functional.pad(x, (1, 1), value=-1.0),
    "logarithm": lambda _, x: x.log(),
    "in_place": in_place,
    "many_squares": many_squares,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_connected_weights_are_those_that_a_search_of_the_graph_finds(name):
    model, generator = Between(OPERATIONS[name]), torch.Generator().manual_seed(0)
    for _ in range(5):
        edges = torch.rand(3, 6, 6, generator=generator) < 0.25
        fed, heard = [torch.ones(6, dtype=torch.bool)], [torch.ones(6, dtype=torch.bool)]
        for forwards, backwards in zip(edges[:2], edges.flip(0), strict=False):
            fed.append((forwards & fed[-1]).any(1))
            heard.insert(0, (backwards.T & heard[0]).any(1))
        masks = {f"layers.{n}.weight": edges[n, :, :, None, None] for n in range(3)}
        found = connected_masks(model, masks, torch.zeros(1, 6, 1, 5))
        for n, entries in enumerate(found.values()):
            assert torch.equal(entries.squeeze(), edges[n] & fed[n] & heard[n][:, None])


@pytest.mark.filterwarnings("ignore:No weight is left")
def test_a_gate_that_nothing_reaches_still_lets_the_signal_through():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.gate, self.last = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 1)

        def forward(self, inputs):
            hidden = self.first(inputs)
            return self.last(hidden * self.gate(hidden).sigmoid().view(-1, 2))

    masks = {"gate.weight": torch.zeros(2, 2, dtype=torch.bool)}
    sparsifier = st.sparsify(Gated(), None, st.methods.fixed(masks), example=torch.ones(1, 2))
    assert sparsifier.report().effective_sparsity == pytest.approx(4 / 10)
