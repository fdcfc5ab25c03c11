import pytest
import timm
import torch
import torchvision
from torch import nn

import sparsetrain as st
from sparsetrain import deploy, models
from sparsetrain.sparsity.layers.examples import tensors_in
from tests.support.hub_folders import saved_bert
from tests.support.language_models import language_model, tokens

IMAGES = torch.linspace(-1, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16).sin()


def timm_vit():
    return timm.models.VisionTransformer(16, 4, embed_dim=16, depth=2, num_heads=2, num_classes=5)


def with_biases(model):
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def assert_same_outputs(first, second, inputs):
    torch.testing.assert_close(
        *(next(tensors_in(m(inputs))) for m in (first, second)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.filterwarnings("error:These keep")
@pytest.mark.parametrize(
    ("build", "glob", "inputs"),
    [
        (lambda: models.vit((3, 16, 16), layers=2), "*.up", IMAGES),
        (timm_vit, "*.fc1", IMAGES),
        (lambda: torchvision.models.VisionTransformer(16, 4, 2, 2, 16, 32), "*.mlp.0", IMAGES),
        (lambda: language_model("gpt2"), "*.c_fc", tokens()),
        (lambda: language_model("llama"), "*.gate_proj", tokens()),
        (saved_bert, "*.intermediate.dense", tokens() % 9),
    ],
)
def test_pruned_mlp_width_goes_and_the_outputs_stay(build, glob, inputs):
    model, method = with_biases(build()), st.methods.magnitude(0.75, "uniform", pattern="channel")
    masks = st.sparsify(model, None, method, include=glob, example=inputs).masks
    smaller = deploy.shrink(model, inputs[:1])
    assert all(smaller.get_parameter(name).numel() == mask.sum() for name, mask in masks.items())
    assert_same_outputs(smaller, model, inputs)
    deploy.save_shrunk(smaller, "small.safetensors")
    assert_same_outputs(deploy.load_shrunk("small.safetensors", st.bake(model)), model, inputs)


def test_a_unit_with_only_a_bias_or_no_reader_goes_too():
    model = with_biases(models.gpt((12,), 64, layers=1, features=8))
    model.blocks[0].up.weight.data[:10] = 0
    model.blocks[0].down.weight.data[:, 8:15] = 0
    smaller = deploy.shrink(model, tokens())
    assert smaller.blocks[0].down.in_features == 32 - 15
    assert_same_outputs(smaller, model, tokens(1))


class Normed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 4))


def test_what_cannot_go_is_named():
    model, method = with_biases(timm_vit()), st.methods.magnitude(0.5, "uniform", pattern="channel")
    st.sparsify(model, None, method, include="blocks.0", example=IMAGES)
    with pytest.warns(
        UserWarning,
        match=r"blocks.0.attn.qkv \(24\), blocks.0.attn.proj \(8\), blocks.0.mlp.fc2 \(8\)\.",
    ):
        assert_same_outputs(deploy.shrink(model, IMAGES), model, IMAGES)
    normed = Normed()
    normed[0].weight.data[:3] = normed[0].bias.data[:3] = 0
    with pytest.warns(UserWarning, match=r"0 \(3\)"):
        assert deploy.shrink(normed, torch.randn(2, 5, 4))[0].out_features == 8
