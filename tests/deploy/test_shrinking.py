import pickle

import pytest
import torch
from torch import nn

import sparsetrain as st
from sparsetrain import deploy, models
from sparsetrain.deploy.output_check import check_same_outputs
from tests.support.language_models import tokens
from tests.support.random_networks import random_network

IMAGES = torch.linspace(-1, 1, 4 * 3 * 8 * 8).view(4, 3, 8, 8).mul(99).sin()


def with_biases(model):
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


class Branching(nn.Module):
    """It has a depthwise layer, a norm without tensors, and a head that runs only in train mode."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8)
        self.depthwise, self.dropout = nn.Conv2d(8, 8, 3, groups=8), nn.Dropout()
        self.batch_norm = nn.BatchNorm2d(8)
        self.head, self.side = nn.Conv2d(8, 2, 1), nn.Conv2d(8, 2, 1)
        self.last = nn.Conv2d(2, 2, 1)

    def forward(self, images):
        features = self.dropout(self.batch_norm(self.depthwise(self.norm(self.stem(images)))))
        output = self.last(self.head(features))
        return (output, self.side(features)) if self.training else output


@pytest.mark.filterwarnings("error")
def test_the_result_is_an_ordinary_model_of_its_own():
    model = with_biases(Branching()).train()
    model.stem.requires_grad_(False)
    model.head.weight.data[:, :4] = model.side.weight.data[:, 1:6] = 0
    before, generator = pickle.dumps(model.state_dict()), torch.get_rng_state()
    smaller = deploy.shrink(model, IMAGES)
    assert torch.equal(generator, torch.get_rng_state())
    assert (model.training, smaller.training) == (True, False)
    assert b"sparsetrain" not in pickle.dumps(smaller)
    deploy.save_shrunk(smaller, "small")
    for result in (smaller, deploy.load_shrunk("small", model)):
        sizes = result.depthwise.groups, result.depthwise.in_channels, result.norm.num_features
        assert sizes == (5, 5, 5)
        assert [p.requires_grad for p in result.parameters()][:3] == [False, False, True]
        assert result.batch_norm.num_batches_tracked == 0
        torch.testing.assert_close(result(IMAGES), model.eval()(IMAGES))
        sum(output.square().sum() for output in result.train()(IMAGES)).backward()
        torch.optim.SGD(result.parameters(), lr=1).step()
    torch.testing.assert_close(model.state_dict(), pickle.loads(before), rtol=0, atol=0)


def test_a_unit_with_only_a_bias_or_no_reader_goes_too():
    model = with_biases(models.gpt((12,), 64, layers=1, features=8))
    model.blocks[0].up.weight.data[:10] = 0
    model.blocks[0].down.weight.data[:, 8:15] = 0
    smaller = deploy.shrink(model, tokens())
    assert smaller.blocks[0].down.in_features == 32 - 15
    torch.testing.assert_close(smaller(tokens(1)), model(tokens(1)))


@pytest.mark.parametrize(("padding", "kept"), [(0, 2), (1, 3)])
@pytest.mark.filterwarnings("ignore:These keep pruned channels")
def test_a_constant_channel_stays_before_padding_unless_it_is_zero(padding, kept):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 2, 3, padding=padding))
    model[0].weight.data[:2], model[0].bias.data[:2] = 0, torch.tensor([-1.0, 1.0])
    smaller = deploy.shrink(model, IMAGES[:1])
    assert smaller[0].out_channels == kept
    torch.testing.assert_close(smaller(IMAGES), model(IMAGES))


def test_a_unit_that_only_the_example_leaves_silent_stays():
    model = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2))
    model[0].weight.data[0], model[0].bias.data[:] = 0, -9
    assert deploy.shrink(model, torch.zeros(1, 4))[0].out_features == 2


def test_what_cannot_go_is_named_with_its_reason():
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 4))
    model[0].weight.data[:3] = model[0].bias.data[:3] = 0
    with pytest.warns(UserWarning, match=r"0 \(3\), since layer_norm in '2' counts them"):
        assert deploy.shrink(model, torch.randn(2, 5, 4))[0].out_features == 8


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_the_check_notices_a_fault_in_either_mode(dtype):
    model = with_biases(Branching()).to(dtype)
    for layer, mode in (("head", "eval"), ("side", "train")):
        wrong = st.bake(model)
        wrong.get_submodule(layer).weight.data[:, :2] *= -1 if dtype == torch.bfloat16 else 1.01
        with pytest.raises(st.UsageError, match=f"differs in {mode} mode"):
            check_same_outputs(wrong, model, IMAGES)


def test_a_file_of_another_architecture_is_refused():
    deploy.save_shrunk(nn.Linear(4, 8), "small")
    for other, fault in ((nn.Linear(4, 6), "has the shape"), (nn.Conv1d(4, 8, 1), "see 'weight'")):
        with pytest.raises(st.UsageError, match=f"another architecture.*{fault}"):
            deploy.load_shrunk("small", other)


class Deciding(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))

    def forward(self, tokens):
        return tokens + self.mlp(tokens) if tokens.detach().numpy().any() else tokens


def test_the_mlps_of_a_model_that_branches_on_its_data_get_narrower():
    model, inputs = nn.Sequential(Deciding(), Deciding()), torch.randn(2, 5, 4)
    model[1].mlp[0].weight.data[:3] = 0
    smaller = deploy.shrink(model, inputs[:1])
    assert [block.mlp[2].in_features for block in smaller] == [8, 5]
    torch.testing.assert_close(smaller(inputs), model(inputs))


@pytest.mark.parametrize("seed", [36, 37, 38])
@pytest.mark.filterwarnings("ignore:These keep pruned channels")
def test_a_random_network_with_dead_rows_and_columns_keeps_its_outputs(seed):
    model = random_network(seed)
    example, other = torch.randn(3, 3, 4, 4).split([1, 2])
    for weight in (parameter.data for parameter in model.parameters() if parameter.dim() > 1):
        weight[torch.rand(len(weight)) < 0.4] = 0
        weight[:, torch.rand(weight.shape[1]) < 0.2] = 0
    deploy.save_shrunk(deploy.shrink(model, example), "small")
    loaded = deploy.load_shrunk("small", model)
    assert loaded.head.in_channels < model.head.in_channels
    torch.testing.assert_close(loaded(other), model(other))
