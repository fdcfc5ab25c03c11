"""Attention's, recurrent and bilinear weights are masked and counted like any other layer's."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.flop_counter import FlopCounterMode

import sparsetrain as st
from sparsetrain.sparsity.layers.fused import FusedProducts
from tests.support import METHODS, STRUCTURED
from tests.support.plain_sparsegpt import plain_sparsegpt

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors", "ignore:LSTM with projections")
TOKENS = torch.randn(6, 5, 8, generator=torch.Generator().manual_seed(0))
PADDING = torch.arange(5) >= torch.tensor([5, 5, 4, 3, 3, 2])[:, None]


class Mixed(nn.Module):
    """Has one of each kind, and registers them in another order than it runs them."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.pairs, self.cell = nn.Bilinear(8, 8, 4), nn.GRUCell(8, 8)
        self.cross = nn.MultiheadAttention(8, 2, kdim=4, vdim=4, batch_first=True)
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)
        self.lstm = nn.LSTM(8, 8, 2, batch_first=True, bidirectional=True, proj_size=4)

    def forward(self, tokens):
        self.lstm.flatten_parameters()
        tokens = self.encoder(self.lstm(tokens)[0], src_key_padding_mask=PADDING)[:, :2]
        first, second = self.cross(tokens, tokens[..., :4], tokens[..., 4:])[0].unbind(1)
        return self.pairs(self.cell(first, second), second)


def matrices(model):
    return {name: value for name, value in model.state_dict().items() if value.dim() > 1}


def stock_twin(model):
    (stock := Mixed(seed=1)).load_state_dict(st.plain_state_dict(model))
    return stock


def test_an_encoder_has_the_zeros_that_its_report_gives():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    report = st.sparsify(model, None, st.methods.magnitude(0.9, "erk")).report()
    values = torch.cat([matrix.flatten() for matrix in matrices(st.bake(model)).values()])
    assert report.sparsity == (values == 0).double().mean() == pytest.approx(0.9, abs=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*rows to fit them on", "ignore:No weight is left")
@pytest.mark.parametrize(
    "name",
    sorted(set(METHODS) - STRUCTURED - {"dense", "small_dense", "slimming", "variational_dropout"}),
)
def test_every_method_masks_them_in_every_kind_of_pass(name):
    options = {"iterations": 1} if name == "synflow" else {}
    method = getattr(st.methods, name)(*(() if name in ("maskllm", "str") else (0.5,)), **options)
    optimizer = torch.optim.Adam((model := Mixed()).parameters(), 0.01)
    given = {"calibration": [TOKENS]} if method.needs_calibration else {}
    loss = lambda scored: (scored(TOKENS) - 1).square().mean()[None]  # noqa: E731
    sparsifier = st.sparsify(
        model, optimizer, method, total_steps=8, loss=loss, example=TOKENS, **given
    )
    assert sparsifier.masks.keys() == matrices(Mixed()).keys()
    for _ in range(3):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    stock = stock_twin(model)
    assert not any(stock.get_parameter(n)[~mask].any() for n, mask in sparsifier.masks.items())
    if name != "maskllm":  # It trains on soft masks.
        torch.testing.assert_close(model(TOKENS), stock(TOKENS))
    with torch.no_grad():  # The encoder now takes its fast path, on nested tensors.
        expected = stock.eval()(TOKENS)
        torch.testing.assert_close(model.eval()(TOKENS), expected)
        torch.testing.assert_close(copy.deepcopy(model)(TOKENS), expected)
        torch.testing.assert_close(model.double()(TOKENS.double()).float(), expected)


def test_a_score_gets_their_dense_gradient():
    seen = {}

    @st.parts.uses_gradients
    def score(network):
        seen.update({name: gradient.clone() for name, gradient in network.gradients.items()})
        return seen

    start = st.sparsify(Mixed(), None, st.methods.random(0.3, "uniform")).masks
    optimizer = torch.optim.SGD((model := Mixed()).parameters(), 0.1)
    st.sparsify(
        model, optimizer, st.methods.magnitude(0.5, "uniform", score=score, at=1).under(start)
    )
    stock = stock_twin(model)
    for version in (model, stock):
        version(TOKENS).square().sum().backward()
    optimizer.step()
    torch.testing.assert_close(seen, {name: stock.get_parameter(name).grad for name in start})


def test_groups_of_a_pattern_run_along_the_inputs():
    masks = st.sparsify(Mixed(), None, st.methods.magnitude(0.5, pattern="2:4")).masks
    assert masks.keys() == matrices(Mixed()).keys()
    assert all((mask.unflatten(1, (-1, 4)).sum(2) == 2).all() for mask in masks.values())


def test_what_cannot_take_them_says_which():
    with pytest.warns(st.SparsetrainWarning, match=r"cell\.weight_ih \(a recurrent.*q_proj_weight"):
        st.sparsify(
            Mixed(), None, st.methods.magnitude(0.5, "uniform", pattern="rows"), example=TOKENS
        )
    with pytest.raises(st.UsageError, match=r"cannot prune pairs\.weight .*cell\.weight_ih"):
        st.sparsify(Mixed(), None, st.methods.variational_dropout(), training_examples=6)
    normed = parametrizations.weight_norm(nn.GRU(4, 4), "weight_hh_l0")
    with pytest.raises(st.UsageError, match="'weight_hh_l0' is computed"):
        st.sparsify(normed, None, st.methods.magnitude(0.5))


def test_a_norm_after_attention_follows_its_channels():
    class Normed(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.norm = nn.MultiheadAttention(8, 2), nn.LayerNorm(8)
            self.out = nn.Linear(8, 2)

        def forward(self, tokens):
            return self.out(self.norm(self.attention(tokens, tokens, tokens)[0]))

    method = st.methods.magnitude(0.5, pattern="rows")
    masks = st.sparsify(Normed(), None, method, include="*out_proj", example=TOKENS).masks
    assert torch.equal(masks["norm.weight"], masks["attention.out_proj.weight"].any(1))


def test_first_and_last_are_single_layers():
    method = st.methods.magnitude(0.5)
    masks = st.sparsify(Mixed(), None, method, include=["first", "last"], example=TOKENS).masks
    first = {name for name in matrices(Mixed()) if "_l0" in name}
    assert masks.keys() == {*first, "pairs.weight"}


def test_flops_are_those_that_pytorch_counts():
    model = Mixed()
    report = st.sparsify(model, None, st.methods.dense(), example=TOKENS).report()
    with FlopCounterMode(display=False) as counter:
        model(TOKENS)
    counts = counter.get_flop_counts()["Global"]
    # It counts attention's own products as `bmm`, and nothing for the bilinear layer.
    products = counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm]
    assert report.flops == products / len(TOKENS) + 2 * 8 * 8 * 4


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"proj_size": 3}),
        (nn.LSTM, {"bias": False}),
        (nn.GRU, {}),
        (nn.RNN, {}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_the_inputs_of_recurrent_weights_are_the_states_that_pytorch_computes(
    kind, options, is_packed
):
    torch.manual_seed(0)
    deep, shallow = (kind(8, 4, n, batch_first=True, bidirectional=True, **options) for n in (2, 1))
    shallow.load_state_dict(deep.state_dict(), strict=False)
    lengths = (~PADDING).sum(1) if is_packed else torch.full((6,), 5)
    pack = lambda x: rnn.pack_padded_sequence(x, lengths, True) if is_packed else x  # noqa: E731
    values = lambda x: x.data if is_packed else x  # noqa: E731
    names, seen = {weight: name for name, weight in deep.named_parameters()}, {}
    with FusedProducts(lambda p: seen.update({names[p.weight]: p.inputs()[0].values})):
        last = deep(pack(TOKENS))[0]
    assert seen.keys() == matrices(deep).keys()
    torch.testing.assert_close(seen["weight_ih_l0"], values(pack(TOKENS)))
    torch.testing.assert_close(seen["weight_ih_l1_reverse"], values(shallow(pack(TOKENS))[0]))
    onwards, back = (rnn.pad_packed_sequence(last, True)[0] if is_packed else last).chunk(2, 2)
    start = torch.zeros_like(back[:, :1])
    before, after = torch.cat([start, onwards[:, :-1]], 1), torch.cat([back[:, 1:], start], 1)
    torch.testing.assert_close(seen["weight_hh_l1"], values(pack(before)))
    torch.testing.assert_close(seen["weight_hh_l1_reverse"], values(pack(after)))
    if "proj_size" in options:
        torch.testing.assert_close(
            seen["weight_hr_l1"] @ deep.weight_hr_l1.T, values(pack(onwards))
        )


class Cross(nn.MultiheadAttention):
    def forward(self, tokens):
        keys = tokens * torch.arange(1, 9)
        return super().forward(tokens[:, :3], keys, tokens.flip(2) ** 2, PADDING)


def test_sparsegpt_fits_queries_keys_and_values_each_to_their_own_real_inputs():
    torch.manual_seed(0)
    weights = (model := Cross(8, 2, batch_first=True)).in_proj_weight.detach().clone().chunk(3)
    st.sparsify(model, None, st.methods.sparsegpt(0.5), calibration=[TOKENS])
    real = TOKENS[~PADDING]
    inputs = TOKENS[:, :3].flatten(0, 1), real * torch.arange(1, 9), real.flip(1) ** 2
    expected = [plain_sparsegpt(w, x.T @ x) for w, x in zip(weights, inputs, strict=True)]
    torch.testing.assert_close(model.in_proj_weight, torch.cat(expected), atol=1e-4, rtol=1e-3)


def test_sparsegpt_fits_a_bilinear_layer_to_the_products_of_its_inputs():
    torch.manual_seed(0)
    weight = (model := nn.Bilinear(2, 3, 4)).weight.detach().clone()
    first, second = TOKENS[..., :2], TOKENS[..., 2:5]
    st.sparsify(model, None, st.methods.sparsegpt(0.5), calibration=[(first, second)])
    pairs = torch.einsum("bti,btj->btji", first, second).reshape(30, 6)
    expected = plain_sparsegpt(weight.mT.flatten(1), pairs.T @ pairs)
    torch.testing.assert_close(model.weight.mT.flatten(1), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("batch_first", [True, False])
def test_an_encoders_padding_changes_no_mask(batch_first):
    def masks(tokens):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
        model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        batch = {"src": tokens if batch_first else tokens.transpose(0, 1)}
        batches = [batch | {"src_key_padding_mask": PADDING[1:]}]
        return st.sparsify(model, None, st.methods.wanda(0.5, "owl"), calibration=batches).masks

    filled = torch.where(PADDING[..., None], 9 * torch.arange(8), TOKENS)
    torch.testing.assert_close(masks(filled[1:]), masks(TOKENS[1:]))
