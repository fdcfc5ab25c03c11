"""Which weights lie on a path from input to output, whatever values the model holds."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import FrozenBatchNorm2d

import sparsetrain as st
from sparsetrain import analysis, models
from sparsetrain.sparsity.inspection import path_rules
from sparsetrain.sparsity.inspection.connectivity import connected_masks
from tests.support import run
from tests.support.run_files import stages
from tests.support.trainers import RIGL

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


class Joined(nn.Module):
    """`last(join(a(x), b(x)))` on five positions, after a first layer that can lose its input."""

    def __init__(self, join, bias=True):
        super().__init__()
        self.first, self.a, self.b, self.last = (nn.Linear(4, 4, bias=bias) for _ in range(4))
        self.join = join

    def forward(self, inputs):
        hidden = self.first(inputs)
        return self.last(self.join(self.a(hidden), self.b(hidden)))


def written_into_slices(a, b):
    joined = torch.ones(a.shape, dtype=a.dtype)
    joined[..., :2] = a[..., 2:]
    joined[..., 1:3] += b[..., :2]
    return joined * b


JOINS = {
    "std": lambda a, b: a.std(1) + b.mean(1),
    "maxout": lambda a, b: torch.cat([a, b], 2).view(-1, 5, 4, 2).max(3).values,
    "amax": lambda a, b: (a + b).amax(1),
    "total": lambda a, b: a + b.sum(),
    "maximum": torch.maximum,
    "quotient": lambda a, b: a / (1 + b.abs()),
    "negative_part": lambda a, b: a * (a < 0) - b,
    "where": lambda a, b: torch.where(a > b, a, b),
    "fixed_choice": lambda a, b: torch.where(torch.arange(4) < 2, a, b),
    "swiglu": lambda a, b: functional.silu(a) * b,
    "glu": lambda a, b: functional.glu(torch.cat([a, b], 2)),
    "excitation": lambda a, b: a * b.mean(1, keepdim=True).sigmoid(),
    "cosine": lambda a, b: a.cos() * b,
    "layer_norm": lambda a, b: functional.layer_norm(a, [4]) + b,
    "rms_norm": lambda a, b: functional.rms_norm(a, [4], eps=0.1) * b,
    "group_norm": lambda a, b: functional.group_norm((a + b).mT, 2).mT,
    "instance_norm": lambda a, b: functional.instance_norm((a + b).mT).mT,
    "softmax": lambda a, b: a.softmax(2) * b,
    "max_pool": lambda a, b: functional.max_pool1d(torch.cat([a, b], 2), 2),
    "shuffled": lambda a, b: a[..., [1, 1, 0, 3]] + b.flip(2).cumsum(2),
    "slices": written_into_slices,
    "dropout": lambda a, b: functional.dropout(a, 0.5) + b,
}


def connected_by_gradients(model, masks):
    """The kept weights whose input varies and whose output gets a gradient, at random values."""
    found = {name: torch.zeros_like(mask) for name, mask in masks.items()}
    seen = {}
    for name in masks:
        layer = model.get_submodule(name.removesuffix(".weight"))
        layer.register_forward_hook(lambda _, x, y, name=name: seen.update({name: (x[0], y)}))
    for _ in range(12):
        for name, parameter in model.named_parameters():
            parameter.data = torch.randn_like(parameter) * masks.get(name, 1)
        inputs = torch.randn(16, 5, 4, dtype=torch.float64, requires_grad=True)
        outputs = model(inputs)
        loss = (outputs * torch.randn_like(outputs)).sum()
        for name, (read, written) in seen.items():
            (heard,) = torch.autograd.grad(loss, written, retain_graph=True)
            sums = (read * torch.randn_like(read)).flatten(0, -2).sum(0)
            slopes = [torch.autograd.grad(unit, inputs, retain_graph=True)[0] for unit in sums]
            varies = torch.stack(slopes).flatten(1).norm(dim=1)
            is_heard = heard.flatten(0, -2).norm(dim=0) > 1e-9
            found[name] |= masks[name] & is_heard[:, None] & (varies > 1e-9)
    return found


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", JOINS)
def test_connected_weights_are_those_that_gradients_show(name, bias):
    torch.manual_seed(0)
    for density in (1, 0.35, 0.25):
        model = Joined(JOINS[name], bias).double()
        names = [key for key, _ in model.named_parameters() if key.endswith("weight")]
        masks = {key: torch.rand(4, 4) < density for key in names}
        found = connected_masks(model, masks, torch.zeros(1, 5, 4))
        torch.testing.assert_close(found, connected_by_gradients(model, masks))


@pytest.mark.parametrize("emptied", ["a.weight", "b.weight"])
@pytest.mark.parametrize(("bias", "expected"), [(True, 1 / 4), (False, 1)])
def test_a_factor_lets_the_other_through_if_it_has_a_bias(emptied, bias, expected):
    model, masks = Joined(JOINS["swiglu"], bias), {emptied: torch.zeros(4, 4, dtype=torch.bool)}
    assert analysis.effective_sparsity(model, masks, torch.ones(1, 4)) == expected


@pytest.mark.parametrize(("norm", "expected"), [(nn.LayerNorm, 3 / 20), (nn.BatchNorm1d, 15 / 20)])
def test_a_norm_links_the_units_that_share_its_statistics(norm, expected):
    model = nn.Sequential(nn.Linear(4, 4), norm(4), nn.Linear(4, 1))
    nn.init.zeros_(model[1].weight)
    masks = {"2.weight": torch.tensor([[True, False, False, False]])}
    assert analysis.effective_sparsity(model, masks, torch.ones(1, 4)) == pytest.approx(expected)


def fails_with_gradients(a, b):
    return torch.add(a, b, out=torch.empty_like(a))


UNKNOWN = {
    "topk": lambda a, b: a.topk(4).values + b,
    "fft": lambda a, b: torch.fft.fft(a + b).real,
    "dist": lambda a, b: torch.cdist(a + b, torch.eye(4)),
    "indices": lambda a, b: a[:, b.argmax(1)].expand(1, 4),
    "Python value": lambda a, b: a if b.sum() > 0 else -a,
    "numpy": lambda a, b: a + torch.from_numpy(b.detach().numpy()),
    "masked softmax": lambda a, b: (a + b + torch.tensor([0, 0, 0, -1e9])).softmax(1),
    "failed with": fails_with_gradients,
}


@pytest.mark.parametrize("reason", UNKNOWN)
def test_unknown_paths_give_no_number(reason):
    model, example = Joined(UNKNOWN[reason]), torch.ones(1, 4)
    with pytest.raises(st.UsageError, match=reason):
        analysis.effective_sparsity(model, {}, example)
    report = st.sparsify(model, None, st.methods.random(0.25)).report(example)
    assert (report.effective_sparsity, report.effective_flops) == (None, None)
    assert report.flops == 2 * 48


def test_a_table_that_a_layer_reads_is_an_input():
    class Positions(nn.Linear):
        def forward(self, inputs):
            return inputs + super().forward(torch.tensor([[1.0, -1.0, 2.0, 0.0]]))

    assert analysis.effective_sparsity(Positions(4, 4), {}, torch.ones(1, 4)) == 1 / 4


def test_a_weight_that_is_no_factor_gives_no_number():
    class Prototypes(nn.Linear):
        def forward(self, inputs):
            return (inputs[:, None] - self.weight).square().sum(2)

    assert connected_masks(Prototypes(4, 4), {}, torch.ones(1, 4)) == {}


def test_a_rule_that_true_gradients_contradict_gives_no_number(monkeypatch):
    monkeypatch.setattr(path_rules, "levels_after", lambda call: [0 * call["self"] @ call["mat2"]])
    with pytest.raises(st.UsageError, match="gets a gradient where no path"):
        analysis.effective_sparsity(nn.Linear(4, 4, bias=False), {}, torch.ones(1, 4))


def test_paths_are_traced_in_inference_mode():
    model = Joined(torch.add)
    with torch.inference_mode():
        assert analysis.effective_sparsity(model, {}, torch.ones(1, 4)) == 0


class NearestCorner(nn.Module):
    def __init__(self, input_shape, classes):
        super().__init__()
        self.layer = nn.Linear(torch.Size(input_shape).numel(), classes)

    def forward(self, inputs):
        return -torch.cdist(self.layer(inputs.flatten(1)), torch.eye(self.layer.out_features))


def test_a_run_with_unknown_paths_is_saved_and_reported():
    folder = run(f"model._target_={__name__}.NearestCorner", "~model.width", "~model.init", *RIGL)
    stage = stages(folder)["train"]
    assert (stage["effective_sparsity"], stage["effective_inference_flops"]) == (None, None)
    assert stage["sparsity"] > 0
    assert (folder / "report.html").exists()
