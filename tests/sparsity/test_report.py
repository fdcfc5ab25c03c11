from types import SimpleNamespace

import pytest
import torch
import torchvision
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import sparsetrain as st
from tests.support.small_models import mlp


def test_three_denominators_and_flops_by_hand():
    sparsifier = st.sparsify(mlp(), None, st.methods.magnitude(0.75), exclude=["last"])
    report = sparsifier.report(torch.ones(5, 8))
    assert [(layer.kept, layer.total) for layer in report.layers] == [(24, 96), (48, 48)]
    assert (report.masked_sparsity, report.sparsity) == (72 / 96, 72 / 144)
    assert report.parameter_sparsity == 72 / 160
    assert (report.flops, report.dense_flops) == (144, 288)
    assert "75.00% of masked tensors, 50.00% of weight matrices, 45.00%" in str(report)
    assert "example=" in str(sparsifier.report())


def test_disconnected_weights_and_empty_layers_are_named():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Sigmoid(), nn.Linear(3, 1))
    # Unit 0 is connected, unit 1 leads nowhere, and nothing reaches unit 2.
    first, second = torch.tensor([[1, 0], [1, 1], [0, 0]]), torch.tensor([[1, 0, 1]])
    masks = {"0.weight": first.bool(), "3.weight": second.bool()}
    sparsifier = st.sparsify(model, None, st.methods.fixed(masks), example=torch.ones(1, 2))
    report = sparsifier.report()
    assert [layer.connected for layer in report.layers] == [1, 1]
    assert report.effective_sparsity == pytest.approx(7 / 9)
    assert "2 disconnected" in str(report)
    sparsifier.set_masks({"3.weight": torch.zeros(1, 3, dtype=torch.bool)})
    assert sparsifier.report().empty_layers == ["3.weight"]
    assert sparsifier.report().effective_sparsity == 1
    assert "Empty layers: 3.weight" in str(sparsifier.report())


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Conv1d(4, 6, 3, stride=2), nn.Linear(4, 2)), (3, 4, 9)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), (2, 4, 5, 5)),
        (lambda: nn.Conv3d(2, 4, 2, groups=2), (1, 2, 4, 4, 4)),
        (torchvision.models.resnet18, (1, 3, 64, 64)),
        (torchvision.models.mobilenet_v3_small, (1, 3, 96, 96)),
    ],
)
def test_dense_flops_match_torch_and_every_weight_is_connected(make, shape):
    model, example = make().eval(), torch.ones(shape)
    with FlopCounterMode(display=False) as counter:
        model(example)
    report = st.sparsify(model, None, st.methods.dense(), example=example).report()
    assert report.flops == counter.get_total_flops() / len(example)
    assert report.effective_sparsity == 0


def test_attention_and_recurrent_flops_by_hand():
    tokens = torch.ones(2, 5, 8)
    attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    for model, weights in (
        (attention, 4 * 64 + 2 * 128),
        (nn.GRU(8, 6, batch_first=True), 18 * 14),
    ):
        report = st.sparsify(model, None, st.methods.dense(), example=tokens).report()
        assert report.flops == 2 * 5 * weights


@pytest.mark.slow
@pytest.mark.parametrize(("sparsity", "published"), [(0.8, 0.42), (0.9, 0.24), (0.95, 0.12)])
def test_resnet50_erk_flops_are_those_of_the_rigl_paper(sparsity, published):
    sparsifier = st.sparsify(
        torchvision.models.resnet50(), None, st.methods.static(sparsity, "erk")
    )
    report = sparsifier.report(torch.ones(1, 3, 224, 224))
    assert report.dense_flops == 2 * 4_089_184_256
    assert report.flops / report.dense_flops == pytest.approx(published, abs=0.01)


def test_connected_inputs_by_hand():
    """Input 2 has no weight, and input 1 feeds only a unit that leads nowhere."""
    model = nn.Sequential(nn.Linear(3, 2), nn.ReLU(), nn.Linear(2, 1))
    masks = {"0.weight": [[1, 0, 0], [0, 1, 0]], "2.weight": [[1, 0]]}
    method = st.methods.fixed({name: torch.tensor(mask).bool() for name, mask in masks.items()})
    layers = st.sparsify(model, None, method, example=torch.ones(1, 3)).report().layers
    assert [(layer.connected_inputs, layer.dead_units) for layer in layers] == [(1, 1), (1, 0)]
    grouped = nn.Conv1d(4, 4, 1, groups=2)
    method = st.methods.fixed(
        {"weight": torch.tensor([[1, 0], [1, 0], [1, 0], [0, 1]]).bool()[..., None]}
    )
    (layer,) = st.sparsify(grouped, None, method, example=torch.ones(1, 4, 1)).report().layers
    assert layer.connected_inputs == 3


class Remembering(nn.Linear):
    def forward(self, inputs):
        self.latest = super().forward(inputs)
        self.cache = SimpleNamespace(states=[self.latest.tanh()])
        return self.latest


def test_a_model_that_holds_tensors_of_a_graph_is_baked_and_reported():
    model = nn.Sequential(Remembering(4, 2))
    sparsifier = st.sparsify(model, None, st.methods.magnitude(0.5))
    model(torch.ones(3, 4)).sum().backward()
    assert sparsifier.report(example=torch.ones(1, 4)).flops == 2 * 4
    (state,), (copied,) = model[0].cache.states, st.bake(model)[0].cache.states
    assert torch.equal(copied, state)
    assert copied.data_ptr() != state.data_ptr()
    assert state.grad_fn is not None


class Joining(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Linear(1, 6), nn.Linear(6, 2)
        self.cls_token = nn.Parameter(torch.ones(1, 1, 3))

    def forward(self, inputs):
        joined = torch.cat([self.narrow.weight.t(), self.wide.weight])
        return torch.cat([self.cls_token, inputs], 1) @ joined


def test_weights_that_are_joined_before_their_product_have_their_flops():
    sparsifier = st.sparsify(Joining(), None, st.methods.magnitude(0.5, "uniform"))
    report = sparsifier.report(example=torch.ones(1, 4, 3))
    assert report.dense_flops == pytest.approx(2 * 5 * 3 * 6)
    assert report.flops == pytest.approx(5 * 3 * 6)
