"""Networks without shortcuts."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Literal

from torch import nn

from sparsetrain.errors import UsageError
from sparsetrain.models.common import Init, Shape, initialised, scaled

Layers = OrderedDict[str, nn.Module]


def lenet_300_100(
    input_shape: Shape = (1, 28, 28),
    classes: int = 10,
    *,
    width: float = 1.0,
    init: Init = "kaiming",
) -> nn.Sequential:
    """Build LeNet-300-100: two hidden linear layers with ReLU, and an output layer.

    The layers are named `fc1`, `fc2` and `fc3`.

    Args:
        input_shape: The shape of one input, which is flattened.
        classes: The number of outputs.
        width: A factor on the units or channels of every hidden layer.
        init: How the weights are drawn: `kaiming` (normal, with variance 2 / fan-in), `open_lth`
            (the same, with any BatchNorm scales uniform from 0 to 1), `glorot` (Xavier normal, with
            zero biases) or `pytorch` (each module's default).

    Reference:
        LeCun et al. 1998, [Gradient-Based Learning Applied to Document
        Recognition](https://doi.org/10.1109/5.726791).

    Examples:
        >>> from sparsetrain import models
        >>> sum(tensor.numel() for tensor in models.lenet_300_100().parameters())
        266610
    """
    layers = _classifier(math.prod(input_shape), [300, 100], classes, width)
    return initialised(nn.Sequential(layers), init)


def lenet5(
    input_shape: Shape = (1, 28, 28),
    classes: int = 10,
    *,
    width: float = 1.0,
    init: Init = "kaiming",
) -> nn.Sequential:
    """Build the Caffe form of LeNet-5, which the pruning literature uses.

    Two 5×5 convolutions of 20 and 50 channels, each with ReLU and max pooling, lead to a linear
    layer of 500 units and the output layer.

    Args:
        input_shape: The channels, height and width of one image.
        classes: The number of outputs.
        width: A factor on the units or channels of every hidden layer.
        init: How the weights are drawn: `kaiming` (normal, with variance 2 / fan-in), `open_lth`
            (the same, with any BatchNorm scales uniform from 0 to 1), `glorot` (Xavier normal, with
            zero biases) or `pytorch` (each module's default).

    Reference:
        LeCun et al. 1998, [Gradient-Based Learning Applied to Document
        Recognition](https://doi.org/10.1109/5.726791).

    Examples:
        >>> from sparsetrain import models
        >>> sum(tensor.numel() for tensor in models.lenet5().parameters())
        431080
    """
    channels, *sides = input_shape
    layers = Layers()
    for index, units in enumerate((20, 50), 1):
        inputs, channels = channels, scaled(units, width)
        layers[f"conv{index}"] = nn.Conv2d(inputs, channels, 5)
        layers[f"conv{index}_relu"] = nn.ReLU()
        layers[f"pool{index}"] = nn.MaxPool2d(2)
        sides = [(side - 4) // 2 for side in sides]
    layers |= _classifier(_features(channels, sides, input_shape), [500], classes, width)
    return initialised(nn.Sequential(layers), init)


def conv(
    input_shape: Shape = (3, 32, 32),
    classes: int = 10,
    *,
    depth: Literal[2, 4, 6] = 2,
    width: float = 1.0,
    init: Init = "kaiming",
) -> nn.Sequential:
    """Build Conv-2, Conv-4 or Conv-6, the small convnets of the lottery ticket paper.

    Each pair of 3×3 convolutions ends in max pooling. The pairs have 64, 128 and 256 channels. Two
    linear layers of 256 units and the output layer follow.

    Args:
        input_shape: The channels, height and width of one image.
        classes: The number of outputs.
        depth: The number of convolutions.
        width: A factor on the units or channels of every hidden layer.
        init: How the weights are drawn: `kaiming` (normal, with variance 2 / fan-in), `open_lth`
            (the same, with any BatchNorm scales uniform from 0 to 1), `glorot` (Xavier normal, with
            zero biases) or `pytorch` (each module's default).

    Reference:
        Frankle and Carbin 2019, [The Lottery Ticket Hypothesis](https://arxiv.org/abs/1803.03635).

    Examples:
        >>> from sparsetrain import models
        >>> [m.out_channels for m in models.conv(depth=4) if isinstance(m, nn.Conv2d)]
        [64, 64, 128, 128]
    """
    channels, *sides = input_shape
    layers = Layers()
    for index in range(1, depth + 1):
        pair = (index - 1) // 2
        inputs, channels = channels, scaled(64 * 2**pair, width)
        layers[f"conv{index}"] = nn.Conv2d(inputs, channels, 3, padding=1)
        layers[f"conv{index}_relu"] = nn.ReLU()
        if index % 2 == 0:
            layers[f"pool{index // 2}"] = nn.MaxPool2d(2)
            sides = [side // 2 for side in sides]
    layers |= _classifier(_features(channels, sides, input_shape), [256, 256], classes, width)
    return initialised(nn.Sequential(layers), init)


def vgg(
    input_shape: Shape = (3, 32, 32),
    classes: int = 10,
    *,
    depth: Literal[16, 19] = 16,
    width: float = 1.0,
    init: Init = "kaiming",
) -> nn.Sequential:
    """Build VGG for small images, with BatchNorm and one linear layer.

    Five stages of 3×3 convolutions have max pooling between them, and global average pooling after
    the last. An image needs at least 16 pixels a side.

    Args:
        input_shape: The channels, height and width of one image.
        classes: The number of outputs.
        depth: 16 for 13 convolutions, or 19 for 16, as in the networks of those names.
        width: A factor on the units or channels of every hidden layer.
        init: How the weights are drawn: `kaiming` (normal, with variance 2 / fan-in), `open_lth`
            (the same, with any BatchNorm scales uniform from 0 to 1), `glorot` (Xavier normal, with
            zero biases) or `pytorch` (each module's default).

    Reference:
        Simonyan and Zisserman 2015, [Very Deep Convolutional Networks for Large-Scale Image
        Recognition](https://arxiv.org/abs/1409.1556).

    Examples:
        >>> from sparsetrain import models
        >>> sum(isinstance(m, nn.Conv2d) for m in models.vgg(depth=19, width=0.125))
        16
    """
    if depth not in (16, 19):
        raise UsageError(f"model.depth must be 16 or 19 for VGG, not {depth}.")
    deep = 3 if depth == 16 else 4
    channels, layers, index = input_shape[0], Layers(), 0
    stages = [(64, 2), (128, 2), (256, deep), (512, deep), (512, deep)]
    for stage, (units, count) in enumerate(stages):
        if stage:
            layers[f"pool{stage}"] = nn.MaxPool2d(2)
        for _ in range(count):
            index += 1
            inputs, channels = channels, scaled(units, width)
            layers[f"conv{index}"] = nn.Conv2d(inputs, channels, 3, padding=1)
            layers[f"bn{index}"] = nn.BatchNorm2d(channels)
            layers[f"relu{index}"] = nn.ReLU(inplace=True)
    layers |= Layers(average=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    layers["fc"] = nn.Linear(channels, classes)
    return initialised(nn.Sequential(layers), init)


def _classifier(features: int, hidden: Sequence[int], classes: int, width: float) -> Layers:
    layers = Layers(flatten=nn.Flatten())
    for index, units in enumerate(hidden, 1):
        inputs, features = features, scaled(units, width)
        layers[f"fc{index}"] = nn.Linear(inputs, features)
        layers[f"relu{index}"] = nn.ReLU()
    layers[f"fc{len(hidden) + 1}"] = nn.Linear(features, classes)
    return layers


def _features(channels: int, sides: Sequence[int], input_shape: Shape) -> int:
    if min(sides) < 1:
        raise UsageError(f"Images of shape {input_shape} are too small for this model.")
    return channels * math.prod(sides)
