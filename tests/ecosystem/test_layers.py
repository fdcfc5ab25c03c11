"""The known kinds of weight, on other people's models."""

import peft
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import sparsetrain as st
from tests.support.comparisons import assert_same_tensors
from tests.support.language_models import language_model, tokens, train_on_tokens
from tests.support.small_models import batch, mlp, sgd


def test_gpt2_is_masked_in_its_blocks_and_not_in_its_tied_head():
    model = language_model("gpt2")
    sparsifier = st.sparsify(model, None, st.methods.magnitude(0.75, "uniform"))
    assert len(sparsifier.masks) == 8
    assert model.lm_head.weight.all()
    report = sparsifier.report({"input_ids": tokens(), "attention_mask": torch.ones(4, 12)})
    blocks, head = 2 * 12 * 32 * 32, 64 * 32
    assert report.sparsity == 0.75 * blocks / (blocks + head)
    assert (report.dense_flops, report.flops) == (24 * (blocks + head), 24 * (blocks / 4 + head))
    assert "transformer.wpe.weight" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "inputs"),
    [
        ("gpt2", "transformer.h.0.mlp.c_fc.weight", 0),
        ("mixtral", "model.layers.0.mlp.experts.down_proj", 2),
        ("gpt_oss", "model.layers.0.mlp.experts.down_proj", 1),
    ],
)
def test_patterns_run_along_the_inputs_through_mask_updates(kind, name, inputs):
    for method, size in (
        (st.methods.rigl(0.5, "uniform", pattern="2:4", interval=2), 4),
        (st.methods.srigl(0.5, "uniform", interval=2, min_salient=0), None),
        (st.methods.snfs(0.5, pattern="block1x4", interval=2), "blocks"),
    ):
        model = language_model(kind)
        sparsifier = st.sparsify(model, optimizer := sgd(model), method, total_steps=10)
        first = sparsifier.masks[name]
        train_on_tokens(model, optimizer, 4)
        along_inputs = sparsifier.masks[name].movedim(inputs, -1)
        assert not torch.equal(sparsifier.masks[name], first)
        if size == "blocks":
            assert set(along_inputs.reshape(-1, 4).sum(1).tolist()) == {0, 4}
        else:
            groups = along_inputs.reshape(-1, size or along_inputs.shape[-1])
            assert (groups.sum(1) == groups.shape[1] // 2).all()


def test_each_expert_is_a_layer_of_its_own_and_costs_its_share_of_the_tokens():
    model, name = language_model("mixtral"), "model.layers.0.mlp.experts.down_proj"
    model.get_parameter(name).data[0] *= 1e-3
    sparsifier = st.sparsify(model, None, st.methods.magnitude(0.75, "uniform"))
    assert sparsifier.masks[name].sum((1, 2)).tolist() == [512] * 4
    layers = {layer.name: layer for layer in sparsifier.report(tokens()).layers}
    assert layers[name].flops == 2 * 12 * 2 * 512  # Each token meets two experts.
    assert layers["model.layers.0.mlp.gate.weight"].flops == 2 * 12 * 4 * 32


def test_a_score_of_ones_own_sees_the_weights_as_they_are_stored():
    def own(network):
        return {name: model.get_parameter(name).abs() for name in network.weights}

    model, twin = language_model("gpt_oss"), language_model("gpt_oss")
    ours = st.sparsify(model, None, st.methods.magnitude(0.5, pattern="2:4", score=own))
    usual = st.sparsify(twin, None, st.methods.magnitude(0.5, pattern="2:4"))
    assert_same_tensors(ours.masks, usual.masks)


class Bank(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrices, self.head = nn.Parameter(torch.randn(3, 8, 4)), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(
            torch.einsum("bi,eio->bo", x, self.matrices.contiguous()[:1]) + x @ self.matrices[1]
        )


class KnownBank(Bank):
    pass


def test_an_unknown_matrix_is_listed_with_a_warning_until_it_is_registered():
    with pytest.warns(UserWarning, match="92% of this model's weights .* such as matrices"):
        report = st.sparsify(Bank(), None, st.methods.magnitude(0.5)).report()
    assert str(report).splitlines()[1].endswith("not masked")
    st.register_weight(KnownBank, "matrices", transposed=True, stacked=True)
    sparsifier = st.sparsify(
        KnownBank(), None, st.methods.static(0.75, "uniform", pattern="fan_in")
    )
    assert (sparsifier.masks["matrices"].sum(1) == 2).all()
    assert sparsifier.report(torch.ones(5, 8)).dense_flops == 2 * (2 * 32 + 8)


def test_a_misspelt_registration_is_refused_until_it_is_corrected():
    class Misnamed(Bank):
        pass

    st.register_weight(Misnamed, "matrixes", stacked=True)
    with pytest.raises(st.UsageError, match="Did you mean 'matrices'"):
        st.sparsify(Misnamed(), None, st.methods.magnitude(0.5))
    st.register_weight(Misnamed, "matrices", stacked=True)
    assert "matrices" in st.sparsify(Misnamed(), None, st.methods.magnitude(0.5, "uniform")).masks


def test_weights_that_a_parent_uses_cost_what_pytorch_counts():
    sizes = {"embed_dim": 8, "depths": [2], "num_heads": [1], "window_size": [4, 4]}
    model = torchvision.models.SwinTransformer([4, 4], **sizes, num_classes=3).eval()
    example = torch.ones(1, 3, 16, 16)
    with FlopCounterMode(display=False) as counter:
        model(example)
    counted = {str(op): flops for op, flops in counter.get_flop_counts()["Global"].items()}
    report = st.sparsify(model, None, st.methods.magnitude(0.5)).report(example)
    assert report.dense_flops == counted["aten.addmm"] + counted["aten.convolution"]


class HeadFirst(nn.Module):
    def __init__(self, branches=False):
        super().__init__()
        self.out, self.middle, self.stem = nn.Linear(8, 4), nn.Linear(8, 8), nn.Linear(8, 8)
        self.branches = branches

    def forward(self, x):
        if self.branches and x.sum() > 1e9:
            return x
        return functional.linear(self.middle(self.stem(x)), self.out.weight)


def test_first_and_last_are_the_layers_that_run_first_and_last():
    method, ends = st.methods.magnitude(0.5), ["first", "last"]
    assert list(st.sparsify(HeadFirst(), None, method, exclude=ends).masks) == ["middle.weight"]
    found = st.sparsify(HeadFirst(True), None, method, exclude=ends, example=torch.ones(1, 8))
    assert list(found.masks) == ["middle.weight"]
    by_hand = st.sparsify(HeadFirst(), None, st.methods.magnitude(0.5, {"last": 0.75}))
    assert by_hand.masks["out.weight"].sum() == 8
    with pytest.raises(st.UsageError, match=r"cannot be traced.*'stem.weight'"):
        st.sparsify(HeadFirst(True), None, method, exclude="last")
    tied = language_model("llama", tie_word_embeddings=True)
    masks = st.sparsify(tied, None, method, include="*", exclude="last").masks
    assert len(masks) == 14


def test_a_mapping_is_one_argument_for_a_model_that_takes_it_whole():
    class TakesBatch(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["x"])

    sparsifier = st.sparsify(TakesBatch(8, 4), None, st.methods.magnitude(0.5))
    assert sparsifier.report({"x": torch.ones(3, 8)}).flops == 32


def test_names_and_reports_follow_a_wrapper_and_adapters_stay_dense():
    config = peft.LoraConfig(r=4, target_modules=["q_proj"])
    model = language_model("llama")
    sparsifier = st.sparsify(model, None, st.methods.magnitude(0.5, "uniform"))
    peft.get_peft_model(model, config)
    renamed = "model.layers.0.self_attn.q_proj.base_layer.weight"
    assert {layer.name: layer.kept for layer in sparsifier.report(tokens()).layers}[renamed] == 512
    sparsifier.set_masks({renamed: torch.zeros(32, 32, dtype=torch.bool)})
    assert not sparsifier.masks[renamed].any()
    wrapped = peft.get_peft_model(language_model("llama"), config)
    assert "lora" not in "".join(st.sparsify(wrapped, None, st.methods.magnitude(0.5)).masks)


@pytest.mark.parametrize(
    "between",
    [
        lambda: [nn.GroupNorm(2, 8)],
        lambda: [nn.InstanceNorm2d(8, affine=True)],
        lambda: [nn.ReLU(inplace=True), nn.MaxPool2d(1), nn.BatchNorm2d(8)],
        lambda: [
            torchvision.ops.Permute([0, 2, 3, 1]),
            nn.LayerNorm(8),
            torchvision.ops.Permute([0, 3, 1, 2]),
        ],
        lambda: [timm.layers.LayerNorm2d(8)],
        lambda: [timm.layers.BatchNormAct2d(8, act_layer=nn.GELU)],
    ],
)
def test_a_pruned_channel_is_zero_after_its_norm(between):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), *between(), nn.Conv2d(8, 2, 1))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    inputs, method = torch.randn(4, 4, 5, 5), st.methods.magnitude(0.5, pattern="rows")
    kept = st.sparsify(model, None, method, exclude="last", example=inputs).masks["0.weight"]
    assert torch.equal(model[:-1](inputs).abs().sum((0, 2, 3)) != 0, kept.flatten(1).any(1))


@pytest.mark.parametrize(
    "norm", [nn.GroupNorm(2, 8, affine=False), torchvision.ops.FrozenBatchNorm2d(8)]
)
@pytest.mark.parametrize(
    ("example", "message"),
    [(None, "needs example="), (torch.ones(1, 4, 5, 5), "after '0.weight' has no scale")],
)
def test_channels_that_would_not_be_zero_after_their_norm_are_refused(norm, example, message):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), norm, nn.Conv2d(8, 2, 1))
    method = st.methods.magnitude(0.5, pattern="rows")
    with pytest.raises(st.UsageError, match=message):
        st.sparsify(model, None, method, exclude="last", example=example)
    assert type(model[0]) is nn.Conv2d


def test_scores_that_rank_nothing_are_refused_and_an_emptied_layer_gets_a_warning():
    model = mlp()
    nn.init.zeros_(model[2].weight)
    with pytest.raises(st.UsageError, match="rank nothing"):
        st.sparsify(model, None, st.methods.synflow(0.9), example=batch(model)[0])
    model = mlp()
    model[2].weight.data *= 1e-3
    optimizer = sgd(model, lr=0)
    st.sparsify(model, optimizer, st.methods.magnitude(0.5, at=1))
    with pytest.warns(UserWarning, match=r"No weight is left in 2\.weight"):
        optimizer.step()
