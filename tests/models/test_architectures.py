import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from sparsetrain import UsageError, data, models
from sparsetrain.config.binding import bind_target
from sparsetrain.config.composing import compose_config


def build(name, shape, classes=10):
    section = compose_config([f"model={name}"])["model"]
    supplied = {"input_shape": shape, "classes": classes}
    own = ("weights", "new_classifier", "match_classes", "match_inputs", "probe")
    return bind_target("model", section, own, supplied)(**supplied)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape", "parameters", "weights", "multiply_adds"),
    [
        ("lenet_300_100", (1, 28, 28), 266_610, 266_200, 266_200),
        ("lenet5", (1, 28, 28), 431_080, 430_500, None),
        ("conv2", (3, 32, 32), None, 4_300_992, None),
        ("conv4", (3, 32, 32), None, 2_425_024, None),
        ("conv6", (3, 32, 32), None, 2_261_184, None),
        ("resnet20", (3, 32, 32), 272_474, 270_896, 40_813_184),
        # Each further six layers add 2 × (16² + 32² + 64²) × 9 weights and 448 norm parameters.
        ("resnet32", (3, 32, 32), 272_474 + 2 * 97_216, None, None),
        ("resnet56", (3, 32, 32), 272_474 + 6 * 97_216, None, None),
        ("resnet110", (3, 32, 32), 272_474 + 15 * 97_216, None, None),
        # torchvision's 11,689,512, with a 3×3 stem and 10 classes.
        ("resnet18_cifar", (3, 32, 32), 11_689_512 - 64 * 3 * 40 - 990 * 513, None, None),
        ("vgg16", (3, 32, 32), 14_728_266, 14_715_584, 313_201_664),
        ("vgg19", (3, 32, 32), None, 14_715_584 + 9 * (256**2 + 2 * 512**2), None),
        ("wrn_22_2", (3, 32, 32), 1_079_642, 1_076_912, 157_730_048),
        ("wrn_28_10", (3, 32, 32), 36_479_194, None, None),
        # 9 × (24×64 + 64² + 64×192 + 192² + 192×256 + 256²) + 256×10, and 2 × 1,024 in its norms.
        ("shallow_net", (3, 32, 32), 1_527_808 + 2_048, 1_527_808, None),
        ("resnet50", (3, 224, 224), 25_557_032, 25_502_912, 4_089_184_256),
    ],
)
def test_sizes(name, shape, parameters, weights, multiply_adds):
    classes = 1000 if name == "resnet50" else 10
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = build(name, shape, classes).eval()
        assert model(torch.ones(1, *shape)).shape == (1, classes)
    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    assert parameters in (None, sum(each.numel() for each in model.parameters()))
    assert weights in (None, sum(layer.weight.numel() for layer in layers))
    assert multiply_adds in (None, counter.get_total_flops() // 2)


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "googlenet"])
def test_any_torchvision_classifier_by_name(name):
    assert build(name, (3, 64, 64), 7).train()(torch.ones(2, 3, 64, 64)).shape == (2, 7)


def test_width_and_initialisation():
    model = models.resnet(width=2, init="open_lth")
    weight, scale = model.layer3[1].conv1.weight, model.layer3[1].bn1.weight
    assert weight.shape == (128, 128, 3, 3)
    assert weight.std().item() == pytest.approx((2 / (128 * 9)) ** 0.5, rel=0.02)
    assert 0 <= scale.min() < 0.1 < 0.9 < scale.max() < 1
    glorot = models.lenet_300_100(init="glorot").fc1
    assert glorot.weight.std().item() == pytest.approx((2 / 1084) ** 0.5, rel=0.02)


def test_the_shallow_nets_filter_bank_whitens_real_patches():
    images = data.fashion_mini().test.images[:200].float() / 80
    features = models.shallow_net((1, 28, 28)).whitening(images)
    positive, negative = features.transpose(0, 1).flatten(1).chunk(2)
    assert torch.equal(positive, -negative)
    torch.testing.assert_close(positive.cov(), torch.eye(4), rtol=0, atol=0.05)


def test_a_vgg_of_another_depth_is_refused():
    with pytest.raises(UsageError, match="16 or 19"):
        models.vgg(depth=11)
