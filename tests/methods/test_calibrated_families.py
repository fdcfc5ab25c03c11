"""Each layer is calibrated on its own real inputs, however its model passes them."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torchvision.models import SwinTransformer

import sparsetrain as st
from sparsetrain.sparsity.calibration.batches import Calibration
from sparsetrain.sparsity.layers.blocks import block_names
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.parts.calibrating import passes_over
from tests.support.comparisons import assert_same_tensors
from tests.support.language_models import language_model, tokens
from tests.support.plain_sparsegpt import plain_sparsegpt
from tests.support.plain_wanda import plain_wanda

pytestmark = pytest.mark.filterwarnings("ignore:.*(rows to fit them on|No calibration token)")
SIZES = {
    **{"vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0},
}
MIXTURE = {**SIZES, "num_local_experts": 4, "num_experts_per_tok": 2}
T5 = {"vocab_size": 64, "d_model": 16, "d_ff": 24, "d_kv": 8, "num_heads": 2, "num_layers": 2}
LINEAR_HEADS = {
    **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
}
FAMILIES = {
    "mixtral": MIXTURE,
    "phimoe": MIXTURE,
    "gpt_oss": MIXTURE,
    "llama4_text": MIXTURE | {"intermediate_size_mlp": 24},
    "jetmoe": {
        key: MIXTURE[key] for key in MIXTURE if key not in ("head_dim", "num_attention_heads")
    },
    "dbrx": {
        **{"vocab_size": 64, "d_model": 16, "n_heads": 2, "n_layers": 1},
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 16, "ffn_hidden_size": 24, "moe_num_experts": 3},
    },
    "mamba": SIZES | {"state_size": 4, "time_step_rank": 4},
    "qwen3_5_text": SIZES | LINEAR_HEADS | {"layer_types": ["linear_attention", "full_attention"]},
    "xlnet": {"vocab_size": 64, "d_model": 16, "d_inner": 24, "n_head": 2, "n_layer": 2},
    "longformer": SIZES | {"attention_window": 8},
    "t5": T5 | {"decoder_start_token_id": 0},
}
SOURCE, TARGET = [12, 4, 8, 5], [3, 12, 9, 7]


def build(kind, **extra):
    auto = {"t5": transformers.AutoModelForSeq2SeqLM, "longformer": transformers.AutoModel}
    config = transformers.AutoConfig.for_model(kind, **FAMILIES[kind] | extra)
    model = auto.get(kind, transformers.AutoModelForCausalLM).from_config(config)
    for weight in (parameter for parameter in model.parameters() if parameter.dim() > 1):
        nn.init.normal_(weight, std=0.2)
    return model.eval()


def real(lengths):
    return (torch.arange(12) < torch.tensor(lengths)[:, None]).long()


def alone(batch):
    """The batch's examples, without their padding."""
    lengths = lambda key: TARGET if key.startswith("decoder") else SOURCE  # noqa: E731
    return [{k: v[i : i + 1, : lengths(k)[i]] for k, v in batch.items()} for i in range(4)]


def check_against_plain_wanda(model, batch, examples, **options):
    plain = copy.deepcopy(model)
    masks = st.sparsify(model, None, st.methods.wanda(0.5), calibration=[batch], **options).masks
    expected = plain_wanda(plain, block_names(plain), examples, masks)
    assert_same_tensors({name: masks[name] for name in expected}, expected)
    assert all(mask.float().mean() == 0.5 for mask in masks.values())
    return expected, masks


def inputs_seen(model, batches, **options):
    """What a score is given for each weight, as a list with an entry for each of its matrices."""
    seen = {}

    def noted(weight, inputs):
        seen.setdefault(inputs.name, []).append(inputs)
        return weight.abs()

    st.sparsify(model, None, st.methods.wanda(0.5, score=noted), calibration=batches, **options)
    return seen


@pytest.mark.parametrize(
    ("kind", "implementation"),
    [
        *(("mixtral", name) for name in ("eager", "batched_mm", "grouped_mm")),
        *((kind, None) for kind in ("phimoe", "gpt_oss", "llama4_text", "mamba", "qwen3_5_text")),
    ],
)
def test_a_padded_batch_gives_the_masks_of_a_plain_wanda(kind, implementation):
    model, batch = build(kind), {"input_ids": tokens(), "attention_mask": real(SOURCE)}
    if implementation:
        model.set_experts_implementation(implementation)
    expected, masks = check_against_plain_wanda(model, batch, alone(batch))
    assert not any("router" in name or name.endswith("gate.weight") for name in masks)
    assert all(name in expected for name, _ in model.named_parameters() if name.endswith("up_proj"))
    assert all(getattr(m, "config", model.config) is model.config for m in model.modules())


@pytest.mark.parametrize("marked_by", ["mask", "labels"])
def test_cross_attention_goes_by_the_sources_padding_at_equal_lengths(marked_by):
    model, labels = build("t5"), tokens(1).masked_fill(real(TARGET) == 0, -100)
    batch = {"input_ids": tokens(), "attention_mask": real(SOURCE)}
    whole = batch | {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels)}
    marked = {"mask": whole | {"decoder_attention_mask": real(TARGET)}}
    calls = []
    model.encoder.block[0].layer[0].register_forward_hook(lambda *_: calls.append(1))
    plain = copy.deepcopy(model)
    batches = [marked.get(marked_by, batch | {"labels": labels})] * 10
    masks = st.sparsify(model, None, st.methods.wanda(0.5), calibration=batches).masks
    assert len(calls) < 3 * 10  # The encoder does not run again for each block of the decoder.
    assert_same_tensors(masks, plain_wanda(plain, block_names(plain), alone(whole), masks))


@pytest.mark.parametrize(
    ("kind", "exclude"), [("xlnet", "*.rel_attn"), ("longformer", ["*_global", "pooler"])]
)
def test_tokens_are_found_when_time_comes_first_or_the_model_pads_them_again(kind, exclude):
    model, batch = build(kind), {"input_ids": tokens(), "attention_mask": real(SOURCE)}
    together = inputs_seen(copy.deepcopy(model), [batch], exclude=exclude)
    for name, (inputs,) in inputs_seen(model, alone(batch), exclude=exclude).items():
        assert inputs.count == together[name][0].count == sum(SOURCE)
        torch.testing.assert_close(inputs.norms, together[name][0].norms, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "is_added"), [("mixtral", False), ("mixtral", True), ("bert", True)]
)
def test_a_mask_by_pairs_of_tokens_marks_padding_too(kind, is_added):
    batch = {"input_ids": tokens(), "attention_mask": real(SOURCE)}
    pairs = batch["attention_mask"].bool()[:, None, None]
    if kind == "bert":
        model = transformers.BertModel(transformers.BertConfig(**SIZES)).eval()
    else:
        model, pairs = build(kind), pairs & torch.ones(12, 12).tril().bool()
    given = batch | {"attention_mask": (~pairs) * -1e9 if is_added else pairs}
    found = inputs_seen(copy.deepcopy(model), [given])
    for name, matrices in inputs_seen(model, alone(batch)).items():
        for own, expected in zip(found[name], matrices, strict=True):
            torch.testing.assert_close(own.norms, expected.norms, rtol=1e-4, atol=1e-4)


def test_rwkv_keeps_the_scale_of_its_weights():
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "rescale_every": 1}
    model = transformers.RwkvForCausalLM(transformers.RwkvConfig(**sizes)).eval()
    for weight in (parameter for parameter in model.parameters() if parameter.dim() == 2):
        nn.init.normal_(weight, std=0.2)
    plain = copy.deepcopy(model)
    masks = st.sparsify(model, None, st.methods.wanda(0.5), calibration=[tokens()]).masks
    for name, mask in masks.items():
        plain.get_parameter(name).data.masked_fill_(~mask, 0)
    assert_same_tensors(st.plain_state_dict(model), plain.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(model(tokens()).logits, plain(tokens()).logits)


def test_images_with_as_many_patches_as_the_text_has_tokens_have_no_padding():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.text, self.image = (
                nn.Embedding(64, 4),
                nn.Linear(4, 4),
                nn.Linear(4, 4),
            )

        def forward(self, ids, pixels, attention_mask):
            return self.text(self.words(ids)), self.image(pixels.view(4, 12, 4))

    seen = inputs_seen(Towers(), [(tokens(), torch.randn(4, 3, 4, 4), real(SOURCE))])
    assert [inputs.count for (inputs,) in seen.values()] == [sum(SOURCE), 48]


def test_weights_that_are_used_outside_their_layers_get_their_inputs():
    model, seen = build("mamba"), {}
    mixer = model.backbone.layers[0].mixer
    for name in ("in_proj", "x_proj"):
        hook = lambda _, __, output, name=name: seen.update({name: output})  # noqa: E731
        getattr(mixer, name).register_forward_hook(hook)
    model(tokens())
    steps, channels = seen["x_proj"][..., :4], seen["in_proj"][..., :24]
    found = inputs_seen(model, [tokens()])
    prefix = "backbone.layers.0.mixer"
    torch.testing.assert_close(found[f"{prefix}.dt_proj.weight"][0].norms, steps.norm(dim=(0, 1)))
    taps = torch.stack([inputs.norms for inputs in found[f"{prefix}.conv1d.weight"]])
    torch.testing.assert_close(taps[:, -1], channels.norm(dim=(0, 1)))


def test_experts_that_are_joined_in_one_matrix_or_sorted_beforehand_get_their_own_tokens():
    dbrx, jetmoe, calls = build("dbrx"), build("jetmoe", kv_channels=8, num_hidden_layers=1), []
    glu = dbrx.transformer.blocks[0].ffn.experts.mlp
    for module in (glu, jetmoe.model.layers[0].mlp.input_linear):
        module.register_forward_pre_hook(lambda _, args: calls.append(args))
    with torch.no_grad():
        dbrx(tokens()), jetmoe(tokens())
    *by_expert, (rows, sizes) = calls
    hidden = [glu.activation_fn(x @ w1.T) * (x @ v1.T) for x, w1, v1, _ in by_expert]
    for model, name, expected in (
        (dbrx, "transformer.blocks.0.ffn.experts.mlp.w2", hidden),
        (jetmoe, "model.layers.0.mlp.input_linear.weight", rows.split(sizes)),
    ):
        found = [inputs.norms for inputs in inputs_seen(model, [tokens()])[name]]
        torch.testing.assert_close(found, [own.norm(dim=0) for own in expected])


def test_torchvisions_swin_prunes_in_one_call():
    model, images = SwinTransformer([2, 2], 8, [1, 1], [2, 2], [2, 2]), torch.randn(2, 3, 8, 8)
    rows = model.features[1][0].norm1(model.features[0](images))
    seen = inputs_seen(model, [images], exclude="first")
    torch.testing.assert_close(
        seen["features.1.0.attn.qkv.weight"][0].norms, rows.flatten(0, 2).norm(dim=0)
    )
    assert "features.3.0.attn.proj.weight" in seen


def test_a_weight_whose_inputs_are_hidden_stays_dense_and_is_named():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model.forward = lambda x: torch.einsum("bi,oi->bo", model[0](x), model[1].weight)
    with pytest.warns(st.SparsetrainWarning, match=r"stay dense.*: 1\.weight"):
        masks = st.sparsify(model, None, st.methods.wanda(0.5), calibration=[torch.eye(4)]).masks
    assert [int(mask.sum()) for mask in masks.values()] == [8, 16]


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_sparsegpt_fits_each_expert_and_prunes_an_idle_one_by_magnitude(kind):
    model, seen = build(kind, num_hidden_layers=1, num_local_experts=3).double(), []
    model.set_experts_implementation("eager")
    experts = model.model.layers[0].mlp.experts
    experts.register_forward_pre_hook(lambda _, a: (a[0], a[1].clamp(max=1)[:, :1], a[2][:, :1]))
    experts.register_forward_pre_hook(lambda _, args: seen.append(args))
    model(tokens())
    turned = (lambda stack: stack.mT) if experts.is_transposed else (lambda stack: stack)
    dense, (rows, chosen, _) = turned(experts.gate_up_proj.detach().clone()), seen[0]
    with pytest.warns(st.SparsetrainWarning, match=r"routed to .*gate_up_proj\[2\]"):
        st.sparsify(model, None, st.methods.sparsegpt(0.5), calibration=[tokens()])
    pruned = turned(experts.gate_up_proj.detach())
    for expert in range(2):
        own = rows[chosen[:, 0] == expert].detach()
        expected = plain_sparsegpt(dense[expert], own.T @ own / len(own))
        torch.testing.assert_close(pruned[expert], expected)
    assert torch.equal(pruned[2], dense[2] * (dense[2].abs() > dense[2].abs().median()))


@pytest.mark.parametrize(
    "method", [st.methods.ria(0.5, pattern="2:4"), st.methods.wanda(0.5, "owl")], ids=["2:4", "owl"]
)
def test_experts_take_patterns_and_fitted_budgets(method):
    sparsifier = st.sparsify(build("gpt_oss"), None, method, calibration=[tokens()])
    assert sparsifier.report().masked_sparsity == 0.5
    groups = sparsifier.masks["model.layers.0.mlp.experts.down_proj"].mT.reshape(-1, 4)
    assert (groups.sum(1) == 2).all() == (method.pattern != st.parts.Pattern())


def network_of(model, batches):
    weights = {n: s.parameter for n, s in find_slots(model).items() if "proj" in n}
    return st.parts.Network(model, weights, {}, calibration=Calibration(batches, is_quiet=True))


def test_passes_share_statistics_show_blocks_ends_and_make_no_logits():
    model, ends = language_model("llama").eval(), []
    batch = {"input_ids": tokens(), "attention_mask": real(SOURCE)}
    hidden = model(**batch, output_hidden_states=True).hidden_states
    model.lm_head.register_forward_hook(lambda *_: pytest.fail("The head ran."))
    with passes_over(network_of(model, [batch]), None, "A test") as passes:
        for _, own in passes.block_by_block(passes.empty_statistics, lambda *a: ends.append(a[1:])):
            assert (len(own), len(set(own.values()))) == (7, 4)
    torch.testing.assert_close(ends[0], tuple(state[real(SOURCE) == 1] for state in hidden[:2]))


def test_layers_that_share_only_their_first_input_get_their_own_statistics():
    class Fork(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(2, 2), nn.Linear(2, 2)

        def forward(self, x):
            return self.left(x) + self.right(x if len(x) == 1 else 2 * x)

    seen = inputs_seen(nn.Sequential(Fork()), [torch.ones(1, 2), torch.ones(2, 2)])
    assert [inputs.norms[0].square().round() for (inputs,) in seen.values()] == [3, 9]
