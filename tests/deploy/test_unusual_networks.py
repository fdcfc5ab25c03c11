"""Networks that branch on their data or their input's size, or that compute their weights."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.flop_counter import FlopCounterMode

import sparsetrain as st
from sparsetrain import deploy, report
from tests.support import TOY, run
from tests.support.run_files import stages

INPUTS = torch.linspace(0.1, 1, 24).view(2, 3, 4)
HALF = st.methods.magnitude(0.5, pattern="channel")


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c, self.d = (nn.Linear(*s) for s in ((4, 8), (4, 8), (8, 2), (8, 2)))
        self._forward = forward

    def forward(self, x):
        return self._forward(self, x)


def crossing(net, x):
    """Either writer can feed either reader, so all four must lose the same units."""
    if x.isnan().any():
        raise ValueError("Not a number.")
    hidden = (net.a if x[0].sum() > 0 else net.b)(x).sigmoid()
    return (net.c if x[1].sum().item() > 0 else net.d)(hidden)


def test_a_model_that_branches_on_its_data_shrinks_for_every_route():
    model = Net(crossing)
    st.sparsify(model, None, HALF, example=INPUTS)
    smaller = deploy.shrink(model, INPUTS)
    assert [layer.weight.numel() for layer in smaller.children()] == [16, 16, 8, 8]
    for signs in torch.tensor([[1, 1], [1, -1], [-1, 1], [-1, -1]]):
        inputs = INPUTS * signs[:, None, None]
        torch.testing.assert_close(smaller(inputs), model(inputs))


def test_a_stack_with_too_many_routes_shrinks_block_by_block():
    def forward(net, x):
        if x.isnan().any():
            raise ValueError("Not a number.")
        return net.c(net.a(x).relu()).repeat(1, 1, 2) if x.sum() > 0 else -x

    model = nn.Sequential(*(Net(forward) for _ in range(3)))
    for number, block in enumerate(model):
        block.c.weight.data[:, : number + 1] = 0
        del block.b, block.d
    smaller = deploy.shrink(model, INPUTS)
    assert [block.a.out_features for block in smaller] == [7, 6, 5]
    for inputs in (INPUTS, -INPUTS):
        torch.testing.assert_close(smaller(inputs), model(inputs))


def test_units_that_decide_a_branch_stay():
    def forward(net, x):
        deciding = net.a(x)
        return net.c(deciding) + net.d(net.b(x)) * (1 if deciding.mean() > 0 else 2)

    model = Net(forward)
    for reader in (model.c, model.d):
        reader.weight.data[:, :3] = 0
    smaller = deploy.shrink(model, INPUTS)
    assert (smaller.a.out_features, smaller.b.out_features) == (8, 5)


@pytest.mark.parametrize("mix", [lambda by, h: by @ h, lambda by, h: (h.mT @ by.mT).mT])
def test_channels_shrink_through_a_product_that_mixes_positions(mix):
    def forward(net, x):
        return net.c(mix((net.b(x) @ net.b(x).mT).softmax(-1), net.a(x).sigmoid()))

    model, longer = Net(forward), torch.randn(3, 5, 4)
    del model.d
    st.sparsify(model, None, HALF, example=INPUTS)
    smaller = deploy.shrink(model, INPUTS)
    assert (smaller.a.out_features, smaller.b.out_features) == (4, 8)
    torch.testing.assert_close(smaller(longer), model(longer))


@pytest.mark.parametrize("role", ["reader", "writer", "norm"])
def test_what_a_layer_for_inputs_of_another_size_may_use_stays_whole(role):
    def forward(net, x):
        is_long = len(x) > 3
        hidden = (net.other.writer if is_long and role == "writer" else net.inner)(x)
        hidden = net.other.norm(hidden) if is_long and role == "norm" else hidden
        return (net.other.reader if is_long and role == "reader" else net.c)(hidden)

    model, longer = Net(forward), torch.randn(5, 3, 4)
    layers = {"reader": model.d, "writer": model.b, "norm": nn.LayerNorm(8)}
    model.inner = nn.Sequential(model.a, nn.Tanh(), nn.Linear(8, 8))
    model.other = nn.ModuleDict({role: layers[role]})
    del model.a, model.b, model.d
    with pytest.warns(st.SparsetrainWarning, match=f"other.{role}, which the example does not run"):
        st.sparsify(model, None, HALF, example=INPUTS)
    smaller = deploy.shrink(model, INPUTS)
    assert smaller.inner[2].weight.shape == (8, 4)
    torch.testing.assert_close(smaller(longer), model(longer))


@pytest.mark.parametrize(
    "norm",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_flops_of_a_computed_weight_count(norm):
    model = nn.Sequential(nn.Conv1d(3, 5, 1), norm(nn.Conv1d(5, 6, 2)))
    sparsifier = st.sparsify(model, None, st.methods.magnitude(0.2), include="0")
    assert sparsifier.report(INPUTS).flops == 2 * (12 * 4 + 60 * 3)


def test_rows_take_their_norms_along_in_a_model_that_cannot_be_exported():
    def forward(net, x):
        hidden = net.norm(net.a(x).relu_().transpose(1, 2)).transpose(1, 2)
        return net.c(hidden) * float(x.numpy().max())

    model = Net(forward)
    model.norm = nn.BatchNorm1d(8)
    method = st.methods.magnitude(0.5, pattern="rows")
    masks = st.sparsify(model, None, method, include="a", example=INPUTS).masks
    for name in ("a.bias", "norm.weight", "norm.bias"):
        assert torch.equal(masks[name], masks["a.weight"].any(1))


def test_the_report_tells_zeros_that_stay_from_weights_that_go():
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 4), nn.Linear(4, 2))
    with pytest.warns(st.SparsetrainWarning, match="shrink cannot remove"):
        found = st.sparsify(model, None, HALF, include=["0", "2"], example=INPUTS).report()
    with pytest.warns(st.SparsetrainWarning, match="keep pruned channels"):
        smaller = deploy.shrink(model, INPUTS)
    left = sum(p.numel() for p in smaller.parameters() if p.dim() > 1)
    assert found.shrunk_sparsity == pytest.approx(1 - left / 72)
    assert "It lacks 27.78% of the weight matrices" in str(found)
    with FlopCounterMode(display=False) as counter:
        smaller(INPUTS[:1])
    assert found.flops == counter.get_total_flops()


def test_a_lottery_round_has_the_figures_of_a_run_that_prunes_once(capsys):
    common = (*TOY, "method.pattern=channel", "train.steps=2")
    lottery = ("+exp=lottery", "lottery.rounds=1", "lottery.rate=0.5", "lottery.controls=[]")
    rounds = stages(run(*lottery, *common, out="lottery"))
    once = stages(run(*common, "method=magnitude", "method.sparsity=0.5", out="once"))["train"]
    assert rounds["round_00"]["unit_sparsity"] == 0
    for key in ("unit_sparsity", "shrunk_parameters", "masked_sparsity", "inference_flops"):
        assert rounds["round_01"][key] == once[key]
    assert report.main(["once"]) == 0
    assert "did not end" not in capsys.readouterr().out
