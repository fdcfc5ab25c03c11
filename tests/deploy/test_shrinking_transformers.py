import copy

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import sparsetrain as st
from sparsetrain import deploy, models
from sparsetrain.deploy.stock_configs import update_configs
from sparsetrain.sparsity.layers.examples import tensors_in
from sparsetrain.sparsity.structure.depth import keep_blocks
from sparsetrain.sparsity.structure.removal import unit_masks
from sparsetrain.sparsity.structure.resizing import replace_tensors
from sparsetrain.sparsity.structure.tracing import trace_groups
from tests.support.language_models import tokens

IMAGES = torch.linspace(-1, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16).sin()
SIZES = {"hidden_size": 24, "num_attention_heads": 4, "num_hidden_layers": 1}
TEXT = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def built(kind, auto=transformers.AutoModelForCausalLM, **options):
    width = {} if kind == "gpt2" else {"intermediate_size": 40}
    if kind not in ("gpt2", "bert", "vit"):
        width["num_key_value_heads"] = 4
    config = transformers.AutoConfig.for_model(kind, **SIZES | TEXT | width | options)
    return auto.from_config(config).eval()


def pruned(model, example, kinds=("channel", "head"), share=4):
    """Give the model biases, and zero the first of every `share` units of each of its groups."""
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    graph = trace_groups(model, example)
    groups = [group for group in graph.removable() if group.kind in kinds]
    removed = {group.name: torch.arange(group.size) % share == 0 for group in groups}
    for name, mask in unit_masks(graph, removed).items():
        model.get_parameter(name).data *= mask
    return model.eval()


def assert_same_outputs(first, second, inputs):
    outputs = (next(tensors_in(model(inputs))) for model in (first, second))
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)


def assert_same_text(smaller, full):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    found = smaller.generate(tokens()[:, :4], use_cache=True, **options)
    expected = full.generate(tokens()[:, :4], use_cache=False, **options)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("build", "attention", "attributes"),
    [
        (lambda: models.vit((3, 16, 16), layers=1), "blocks.0.attention", {"heads": 3}),
        (
            lambda: timm.models.VisionTransformer(16, 8, embed_dim=16, depth=1, num_heads=4),
            "blocks.0.attn",
            {"num_heads": 3, "attn_dim": 12, "head_dim": 4},
        ),
        (
            lambda: torchvision.models.VisionTransformer(16, 8, 1, 4, 16, 32),
            "encoder.layers.encoder_layer_0.self_attention",
            {"num_heads": 3, "head_dim": 4},
        ),
    ],
)
def test_a_vision_transformer_loses_heads_and_mlp_width(build, attention, attributes):
    model = pruned(build(), IMAGES)
    smaller = deploy.shrink(model, IMAGES[:1])
    deploy.save_shrunk(smaller, "small")
    for result in (smaller, deploy.load_shrunk("small", build())):
        assert attributes.items() <= vars(result.get_submodule(attention)).items()
        assert all(parameter.all() for parameter in result.parameters())
        assert_same_outputs(result, model, IMAGES)


@pytest.mark.parametrize(
    ("kind", "options", "share", "heads"),
    [
        ("llama", {}, 4, (3, 3)),
        ("qwen3", {"num_key_value_heads": 2, "head_dim": 8}, 2, (2, 2)),
        ("qwen2", {"num_key_value_heads": 2}, 2, (2, 2)),
        ("phi3", {"num_key_value_heads": 2}, 2, (2, 2)),
    ],
)
def test_a_stock_config_describes_fewer_heads_and_neurons(kind, options, share, heads):
    model = pruned(built(kind, **options), tokens(), share=share)
    smaller = deploy.shrink(model, tokens())
    smaller.save_pretrained("small")
    loaded = type(model).from_pretrained("small")
    assert (loaded.config.num_attention_heads, loaded.config.num_key_value_heads) == heads
    assert loaded.config.intermediate_size == 40 - 40 // share
    assert model.config.intermediate_size == 40
    assert "save_pretrained" not in vars(smaller)
    assert_same_outputs(loaded, model, tokens(1))
    assert_same_text(smaller, model)


@pytest.mark.parametrize(
    ("kind", "options", "attention", "attributes"),
    [
        ("gpt2", {}, "transformer.h.0.attn", {"num_heads": 3, "split_size": 18, "embed_dim": 24}),
        (
            "bert",
            {"is_decoder": True},
            "bert.encoder.layer.0.attention.self",
            {"num_attention_heads": 3, "all_head_size": 18},
        ),
        # Its config refuses a number of heads that does not divide the width.
        ("llama", {"hidden_size": 32}, "model.layers.0.self_attn", {"num_key_value_groups": 1}),
    ],
)
def test_what_no_config_describes_is_refused_and_goes_through_load_shrunk(
    kind, options, attention, attributes, tmp_path
):
    model = pruned(built(kind, **options), tokens())
    smaller = deploy.shrink(model, tokens())
    deploy.save_shrunk(smaller, "small")
    loaded = deploy.load_shrunk("small"), deploy.load_shrunk("small", model)
    for result in (copy.deepcopy(smaller), *loaded):
        assert attributes.items() <= vars(result.get_submodule(attention)).items()
        is_tied = result.get_output_embeddings().weight is result.get_input_embeddings().weight
        assert is_tied == model.config.tie_word_embeddings
        assert_same_text(result, model)
        with pytest.raises(st.UsageError, match="load_shrunk"):
            result.save_pretrained(tmp_path / "folder")
    assert not (tmp_path / "folder").exists()


def test_a_derived_width_is_stated_in_the_config_unless_the_blocks_differ():
    model = pruned(built("gpt2", num_hidden_layers=2), tokens(), ["channel"]).bfloat16()
    assert deploy.shrink(model, tokens()).config.n_inner == 72
    model.transformer.h[1].mlp.c_proj.weight.data[1] = 0
    with pytest.raises(st.UsageError, match="no GPT2Config gives"):
        deploy.shrink(model, tokens()).save_pretrained("small")


def test_an_added_bias_is_described_with_zeros_for_the_others():
    model = built("llama")
    replace_tensors(model, [("model.layers.0.mlp.down_proj.bias", torch.randn(24))])
    deploy.save_shrunk(model, "small")
    assert_same_outputs(deploy.load_shrunk("small"), model, tokens())
    expected = copy.deepcopy(model)
    update_configs(model)
    model.save_pretrained("folder")
    assert_same_outputs(type(model).from_pretrained("folder"), expected, tokens())


def test_a_model_without_a_block_generates_and_loads():
    kinds = ["full_attention", "full_attention", "sliding_attention"]
    window = {"use_sliding_window": True, "sliding_window": 2, "layer_types": kinds}
    full = built("qwen2", num_hidden_layers=3, **window)
    for layer in (full.model.layers[1].mlp.down_proj, full.model.layers[1].self_attn.o_proj):
        nn.init.zeros_(layer.weight)
    smaller = copy.deepcopy(full)
    keep_blocks(smaller, "model.layers", [0, 2])
    update_configs(smaller)
    assert smaller.config.layer_types == ["full_attention", "sliding_attention"]
    smaller.save_pretrained("folder")
    deploy.save_shrunk(smaller, "small")
    loaded = deploy.load_shrunk("small"), deploy.load_shrunk("small", full)
    for result in (smaller, type(full).from_pretrained("folder"), *loaded):
        assert_same_text(result, full)
