"""Other people's models give the same outputs and gradients on both backends, in train mode."""

import copy

import pytest
import timm
import torch
import transformers
from torch.nn.utils import parameters_to_vector
from torchvision import models
from torchvision.models.convnext import CNBlockConfig

import sparsetrain as st

pytestmark = pytest.mark.slow

TORCHVISION = {
    "resnet": lambda: models.ResNet(models.resnet.BasicBlock, [1] * 4),
    "resnext": lambda: models.ResNet(models.resnet.Bottleneck, [1] * 4, 10, False, 8, 2),
    "densenet": lambda: models.DenseNet(8, (2, 2, 2), 16, drop_rate=0.2),
    "squeezenet": models.squeezenet1_1,
    "shufflenet": models.shufflenet_v2_x0_5,
    "mobilenet_v2": lambda: models.mobilenet_v2(width_mult=0.25, num_classes=10),
    "mobilenet_v3": lambda: models.mobilenet_v3_small(num_classes=10),
    "mnasnet": lambda: models.MNASNet(0.25, 10),
    "convnext": lambda: models.ConvNeXt(
        [CNBlockConfig(16, 32, 2), CNBlockConfig(32, None, 1)], 0.3
    ),
    "swin": lambda: models.SwinTransformer([4, 4], 16, [2, 1], [2, 2], [4, 4], dropout=0.1),
    "vit": lambda: models.VisionTransformer(64, 16, 2, 2, 32, 64, dropout=0.1),
}
TIMM = [
    "test_resnet",
    "test_efficientnet",
    "test_efficientnet_gn",
    "test_efficientnet_evos",
    "test_convnext",
    "test_nfnet",
    "test_byobnet",
    "test_mambaout",
    "ghostnet_050",
    "mobilevit_xxs",
    "dla46_c",
    "tf_mobilenetv3_small_minimal_100",
]


def pass_through(model, backend, call):
    model = copy.deepcopy(model)
    sparsifier = st.sparsify(
        model, None, st.methods.static(0.5, "uniform"), backend=backend, seed=0
    )
    torch.manual_seed(1)
    outputs = call(model)
    (outputs * torch.randn(outputs.shape)).sum().backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    buffers = [buffer.float().flatten() for buffer in model.buffers()]
    kernels = [layer.kernel for layer in sparsifier.report().layers]
    return (outputs, parameters_to_vector(gradients), parameters_to_vector(buffers)), kernels


def assert_backends_agree(model, call):
    with torch.no_grad():  # A head or a block's scale that starts at zero would hide the rest.
        for parameter in model.parameters():
            if not parameter.any():
                parameter.normal_(0, 0.1)
    (masked, _), (sparse, kernels) = (pass_through(model, b, call) for b in ("masked", "sparse"))
    assert "sparse" in kernels
    # Rounding moves a few values across a ReLU's corner, which only the gradients feel.
    for found, expected, tolerance in zip(sparse, masked, (5e-4, 3e-2, 1e-4), strict=True):
        assert (found - expected).norm() <= tolerance * expected.norm()
    assert sparse[0].stride() == masked[0].stride()


@pytest.mark.parametrize("name", [*TORCHVISION, *TIMM])
def test_an_image_model(name, always_sparse):
    if name in TORCHVISION:
        model = TORCHVISION[name]()
    else:
        model = timm.create_model(name, num_classes=10, drop_rate=0.1)
    images = torch.randn(16, 3, 64, 64)
    assert_backends_agree(model.train(), lambda model: model(images))


@pytest.mark.filterwarnings("ignore:.*weights stay dense")  # GPT-2's table of positions
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_language_model(kind, checkpointing, always_sparse):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(kind, **sizes, intermediate_size=48)
    model, tokens = transformers.AutoModelForCausalLM.from_config(config), torch.randint(50, (3, 9))
    if checkpointing:
        model.gradient_checkpointing_enable()
    assert_backends_agree(model.train(), lambda model: model(tokens).logits)
