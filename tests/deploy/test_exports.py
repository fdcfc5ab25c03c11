import re
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
import torchvision
from safetensors.torch import load_file
from torch import nn

import sparsetrain as st
from sparsetrain import deploy, export, models
from sparsetrain.deploy import measured_formats
from tests.support import TOY, TOY_CONVNET, run
from tests.support.comparisons import assert_same_tensors
from tests.support.networks import Tutorial, two_of_four
from tests.support.run_files import tensors

pytestmark = pytest.mark.filterwarnings("default:These keep pruned channels")
CHANNELS = ("method.pattern=channel", "masks.exclude=[last]")


def channel_pruned(model, inputs, **selection):
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.bias, norm.running_mean):
            nn.init.normal_(tensor, std=0.3)
    method = st.methods.magnitude(0.5, "uniform", pattern="channel")
    st.sparsify(model, None, method, example=inputs, **{"exclude": ["last"], **selection})
    return model.eval()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "largest_share"),
    [
        (models.resnet, 0.51),
        (lambda: models.wide_resnet(depth=10), 0.8),
        (lambda: models.vgg(width=0.25), 0.26),
        (lambda: models.lenet5((3, 32, 32)), 0.26),
        (torchvision.models.resnet18, 0.5),
        (torchvision.models.mobilenet_v2, 0.99),
        (lambda: nn.Sequential(nn.AvgPool2d(2), Tutorial()), 0.9),
    ],
)
def test_a_shrunk_network_gives_the_masked_outputs(make, largest_share):
    inputs = torch.randn(4, 3, 32, 32)
    model = channel_pruned(make(), inputs)
    smaller = deploy.shrink(model, inputs[:1])
    torch.testing.assert_close(smaller(inputs), model(inputs), rtol=0, atol=1e-4)
    sizes = [sum(parameter.numel() for parameter in each.parameters()) for each in (smaller, model)]
    assert sizes[0] < largest_share * sizes[1]
    deploy.save_shrunk(smaller, "shrunk")
    assert torch.equal(deploy.load_shrunk("shrunk", make())(inputs), smaller(inputs))


def test_a_residual_channel_goes_only_if_every_branch_drops_it():
    model = models.resnet(depth=8)
    for layer, dead in (("conv1", [0, 1]), ("layer1.0.conv2", [1, 2])):
        model.get_submodule(layer).weight.data[dead] = 0
    smaller = deploy.shrink(model, torch.ones(1, 3, 8, 8))
    assert torch.equal(smaller.conv1.weight, model.conv1.weight[[0, *range(2, 16)]])
    assert smaller.layer2[0].downsample[0].in_channels == 15
    model.bn1.bias.data[1] = 0.5  # The channel now carries a constant.
    assert deploy.shrink(model, torch.ones(1, 3, 8, 8)).conv1.out_channels == 16


def test_the_two_of_four_pattern_is_validated_on_the_cpu():
    obstacles = deploy.semi_structured_layers(two_of_four())
    assert obstacles["0"] is None
    assert "512 groups of 4 keep more than 2" in obstacles["1"]
    assert "no multiple of 32×64" in obstacles["2"]
    with pytest.raises(st.UsageError, match="No linear layer"):
        deploy.to_semi_structured(nn.Linear(64, 64))


@pytest.mark.slow
def test_the_command_writes_every_format_that_applies(capsys):
    run("+exp=train", *TOY_CONVNET, *CHANNELS, "method=gmp", "method.sparsity=0.5")
    capsys.readouterr()
    assert export.main(["out", "--batch-size", "8"]) == 0
    shown, folder = capsys.readouterr().out, Path("out/exports/train")
    assert "Skipped semi_structured" in shown
    assert [line.split()[0] for line in shown.splitlines() if " ms " in line] == [
        "dense",
        "state_dict",
        "packed",
        "shrunk",
        "dense",
        "onnx",
    ]
    stock, inputs = models.resnet((4, 8, 8), 4, depth=8, width=0.25).eval(), torch.randn(5, 4, 8, 8)
    stock.load_state_dict(load_file(folder / "state_dict.safetensors"), strict=True)
    assert_same_tensors(stock.state_dict(), tensors("out"))
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    for found in (
        deploy.load_packed(folder / "packed.safetensors")(inputs),
        deploy.load_shrunk(folder / "shrunk.safetensors")(inputs),
        torch.from_numpy(session.run(None, {"input": inputs.numpy()})[0]),
    ):
        torch.testing.assert_close(found, stock(inputs))


def test_a_narrowed_network_exports():
    run("+exp=train", *TOY, "method=small_dense")
    assert export.main(["out", "--format", "packed", "--out", "here"]) == 0
    assert_same_tensors(
        st.bake(deploy.load_packed("here/packed.safetensors")).state_dict(), tensors("out")
    )


@pytest.mark.slow
def test_the_command_names_what_is_wrong(capsys):
    own_model = ("model._target_=tests.support.toy_convnet", "~model.width", "~model.init")
    run("+exp=lottery", *TOY, *own_model, "lottery.rounds=1")
    for arguments, message in (
        (["."], "Did you mean out?"),
        (["out", "--stage", "round_02"], "no finished stage 'round_02'"),
        (["out"], "--allow-import"),
        (["out", "--allow-import", "--format", "shrunk"], "No channel is always zero"),
    ):
        assert export.main(arguments) == 1
        assert message in capsys.readouterr().err
    assert export.main(["out", "--allow-import", "--format", "state_dict"]) == 0
    assert_same_tensors(
        load_file("out/exports/round_01/state_dict.safetensors"), tensors("out", "round_01")
    )


@pytest.mark.slow
def test_each_ratio_is_within_one_runtime_and_the_onnx_file_is_of_the_shrunk_model(
    monkeypatch, capsys
):
    run("+exp=train", *TOY_CONVNET, *CHANNELS, "method=gmp", "method.sparsity=0.5")
    capsys.readouterr()

    def latencies(exports, inputs):
        """Here onnxruntime is four times as fast as PyTorch, and shrinking saves a fifth."""
        dense = max(made.flops for made in exports)
        return [
            (0.004 if isinstance(made.predict, nn.Module) else 0.001)
            * (1 if made.flops == dense else 0.8)
            for made in exports
        ]

    monkeypatch.setattr(measured_formats, "latencies", latencies)
    assert export.main(["out", "--format", "onnx", "shrunk", "--batch-size", "8"]) == 0
    assert re.findall(r"(\w+) .* ([\d.]+) ms +([\d.]+)× +(\w+)", capsys.readouterr().out) == [
        ("dense", "4.000", "1.00", "PyTorch"),
        ("shrunk", "3.200", "0.80", "PyTorch"),
        ("dense", "1.000", "1.00", "onnxruntime"),
        ("onnx", "0.800", "0.80", "onnxruntime"),
    ]
    smaller = deploy.load_shrunk("out/exports/train/shrunk.safetensors")
    graph = onnx.load("out/exports/train/model.onnx").graph
    assert {tuple(each.dims) for each in graph.initializer if len(each.dims) == 4} >= {
        tuple(each.shape) for each in smaller.parameters() if each.dim() == 4
    }
    deploy.save_onnx(nn.Linear(2, 2), "out/exports/train/model.onnx", torch.ones(1, 2))
    assert len(onnx.load("out/exports/train/model.onnx").graph.node) == 1  # Ours is replaced.


def test_what_a_gpu_would_abort_on_is_not_made_semi_structured(monkeypatch):
    block = nn.TransformerEncoderLayer(64, 2, 64)
    st.sparsify(block, None, st.methods.magnitude(0.5, pattern="2:4"))
    assert all("fused kernel" in why for why in deploy.semi_structured_layers(block).values())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    with pytest.raises(st.UsageError, match=r"this GPU has 7\.5"):
        deploy.to_semi_structured(two_of_four())


@pytest.mark.slow
def test_the_shallow_net_exports_with_its_fixed_filters():
    images = ("data=fashion_mini", "model=shallow_net", "model.width=0.1", "train.steps=2")
    run(*images, "train.backend=masked", "method=magnitude", *CHANNELS)
    assert export.main(["out", "--format", "packed", "shrunk", "--batch-size", "2"]) == 0
    stock, inputs = models.shallow_net((1, 28, 28), width=0.1).eval(), torch.randn(3, 1, 28, 28)
    stock.load_state_dict(tensors("out"))
    for name, load in (("packed", deploy.load_packed), ("shrunk", deploy.load_shrunk)):
        loaded = load(f"out/exports/train/{name}.safetensors")
        torch.testing.assert_close(loaded(inputs), stock(inputs))
