import os
from pathlib import Path

import pytest
import torch
import torchvision
from safetensors.torch import save_file

import sparsetrain as st
from sparsetrain import deploy, models
from sparsetrain.base import files
from tests.support import ROOT
from tests.support.comparisons import assert_same_tensors
from tests.support.small_models import convnet


def packed(sparsity, path="packed"):
    model = models.lenet_300_100()
    sparsifier = st.sparsify(model, None, st.methods.magnitude(sparsity, "uniform"))
    deploy.save_packed(model, path)
    return model, sparsifier


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No weight is left")
def test_resnet50_is_six_times_smaller_and_round_trips():
    model = torchvision.models.resnet50()
    masks = st.sparsify(model, None, st.methods.magnitude(0.9)).masks
    deploy.save_packed(model, "packed")
    deploy.save_state_dict(model, "dense")
    assert Path("dense").stat().st_size > 6 * Path("packed").stat().st_size
    loaded = deploy.load_packed("packed", torchvision.models.resnet50())
    assert_same_tensors(st.bake(loaded).state_dict(), st.bake(model).state_dict())
    assert torch.equal(loaded.fc.parametrizations.weight[0].mask, masks["fc.weight"])


@pytest.mark.parametrize("sparsity", [0, 0.5, 0.9, 0.999, 1])
@pytest.mark.filterwarnings("ignore:No weight is left")
def test_size_follows_density_and_the_kernels_give_the_same_outputs(sparsity):
    model, inputs = packed(sparsity)[0], torch.randn(256, 1, 28, 28)
    assert (
        Path("packed").stat().st_size
        < 266_200 * (4 * (1 - sparsity) + min(1 / 8, 4 * (1 - sparsity))) + 4000
    )
    loaded = deploy.load_packed("packed", models.lenet_300_100())
    torch.testing.assert_close(loaded(inputs), model(inputs))
    if sparsity >= 0.9:
        assert loaded.fc1.parametrizations.weight[0].kernel.choice() == "sparse"


@pytest.mark.filterwarnings("ignore:No weight is left")
def test_a_baked_model_packs_by_its_zeros():
    model = convnet()
    st.sparsify(model, None, st.methods.magnitude(0.9))
    deploy.save_packed(st.bake(model), "packed")
    assert "4.weight:values" in files.load_tensors(Path("packed"))[0]
    assert_same_tensors(
        st.bake(deploy.load_packed("packed", convnet(1))).state_dict(), st.bake(model).state_dict()
    )


@pytest.mark.parametrize(
    ("sparsity", "part", "spoil", "message"),
    [
        (0.99, "indices", lambda t: t + 235_200 - t[-1], "indices outside"),
        (0.99, "indices", lambda t: t - t[0] - 1, "indices outside"),
        (0.99, "indices", lambda t: t.flip(0), "out of order"),
        (0.99, "indices", lambda t: t[1:], "one int32 index for each"),
        (0.5, "bits", lambda t: t[1:], "one bit for each"),
        (0.5, "values", lambda t: t[1:], "117,599 values for 117,600 places"),
    ],
)
def test_wrong_indices_are_refused_even_under_a_valid_checksum(sparsity, part, spoil, message):
    packed(sparsity)
    tensors, header = files.load_tensors(Path("packed"))
    tensors[f"fc1.weight:{part}"] = spoil(tensors[f"fc1.weight:{part}"])
    files.save_tensors(Path("packed"), tensors, header)
    with pytest.raises(st.UsageError, match=f"'fc1.weight' .*{message}"):
        deploy.load_packed("packed", models.lenet_300_100())


def rewritten(**changes):
    tensors, header = files.load_tensors(Path("packed"))
    files.save_tensors(Path("packed"), tensors, header | changes)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: os.truncate("packed", 9000), "damaged"),
        (lambda: Path("packed").write_bytes(Path("packed").read_bytes()[:-2] + b"xy"), "checksum"),
        (lambda: save_file({"a": torch.ones(1)}, "packed"), "did not write it"),
        (lambda: deploy.save_state_dict(convnet(), "packed"), "no packed export"),
        (lambda: deploy.save_packed(convnet(), "packed"), "another architecture"),
        (lambda: rewritten(format=2), "Upgrade"),
        (lambda: rewritten(shapes={"fc1.weight": [2**40, 2**40]}), "has shape"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused_with_the_reason(spoil, message):
    packed(0.9)
    spoil()
    with pytest.raises(st.UsageError, match=message):
        deploy.load_packed("packed", models.lenet_300_100())


def test_a_file_cannot_name_code_to_run():
    packed(0.9)
    rewritten(architecture={"name": "__import__", "arguments": {"name": "this"}})
    with pytest.raises(st.UsageError, match="Pass model="):
        deploy.load_packed("packed")


@pytest.mark.parametrize("kind", ["packed", "shrunk"])
def test_exports_of_format_1_load(kind):
    """Three inputs and two classes. The first hidden unit alone passes on the sum of the inputs."""
    model = getattr(deploy, f"load_{kind}")(ROOT / f"tests/samples/{kind}_format_1.safetensors")
    assert model(torch.tensor([[1.0, 2, 4]])).tolist() == [[7, -14]]
