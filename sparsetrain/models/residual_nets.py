"""Residual networks for small images."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from sparsetrain.errors import UsageError, check_fraction
from sparsetrain.models.common import Init, Shape, initialised, scaled

Layers = OrderedDict[str, nn.Module]


def resnet(
    input_shape: Shape = (3, 32, 32),
    classes: int = 10,
    *,
    depth: int = 20,
    width: float = 1.0,
    init: Init = "kaiming",
) -> nn.Sequential:
    """Build a CIFAR ResNet, such as ResNet-20 or ResNet-56.

    It has three stages of 16, 32 and 64 channels. A shortcut that changes shape is a 1×1
    convolution with BatchNorm.

    Args:
        input_shape: The channels, height and width of one image.
        classes: The number of outputs.
        depth: 6n + 2, for n blocks in each stage.
        width: A factor on the units or channels of every hidden layer.
        init: How the weights are drawn: `kaiming` (normal, with variance 2 / fan-in), `open_lth`
            (the same, with any BatchNorm scales uniform from 0 to 1), `glorot` (Xavier normal, with
            zero biases) or `pytorch` (each module's default).

    Reference:
        He et al. 2016, [Deep Residual Learning for Image
        Recognition](https://arxiv.org/abs/1512.03385).

    Examples:
        >>> from sparsetrain import models
        >>> sum(tensor.numel() for tensor in models.resnet(depth=20).parameters())
        272474
    """
    if depth < 8 or (depth - 2) % 6:
        raise UsageError(f"A CIFAR ResNet's depth is 6n + 2, such as 20 or 56, not {depth}.")
    widths = [scaled(units, width) for units in (16, 32, 64)]
    return initialised(_post_activation(input_shape[0], widths, (depth - 2) // 6, classes), init)


def resnet18_cifar(
    input_shape: Shape = (3, 32, 32),
    classes: int = 10,
    *,
    width: float = 1.0,
    init: Init = "kaiming",
) -> nn.Sequential:
    """Build ResNet-18 for images of 32 pixels: its stem is 3×3, with no stride and no pooling.

    It has four stages of two blocks, with 64, 128, 256 and 512 channels.

    Args:
        input_shape: The channels, height and width of one image.
        classes: The number of outputs.
        width: A factor on the units or channels of every hidden layer.
        init: How the weights are drawn: `kaiming` (normal, with variance 2 / fan-in), `open_lth`
            (the same, with any BatchNorm scales uniform from 0 to 1), `glorot` (Xavier normal, with
            zero biases) or `pytorch` (each module's default).

    Reference:
        He et al. 2016, [Deep Residual Learning for Image
        Recognition](https://arxiv.org/abs/1512.03385).

    Examples:
        >>> from sparsetrain import models
        >>> models.resnet18_cifar(classes=100, width=0.25).fc
        Linear(in_features=128, out_features=100, bias=True)
    """
    widths = [scaled(units, width) for units in (64, 128, 256, 512)]
    return initialised(_post_activation(input_shape[0], widths, 2, classes), init)


def wide_resnet(
    input_shape: Shape = (3, 32, 32),
    classes: int = 10,
    *,
    depth: int = 22,
    widen: int = 2,
    dropout: float = 0.3,
    width: float = 1.0,
    init: Init = "kaiming",
) -> nn.Sequential:
    """Build the wide residual network WRN-`depth`-`widen`, of pre-activation blocks.

    Args:
        input_shape: The channels, height and width of one image.
        classes: The number of outputs.
        depth: 6n + 4, for n blocks in each of the three stages.
        widen: A factor on the stages' 16, 32 and 64 channels. The stem keeps its 16.
        dropout: The probability of dropout between the two convolutions of a block.
        width: A further factor on the channels, which scales the stem too.
        init: How the weights are drawn: `kaiming` (normal, with variance 2 / fan-in), `open_lth`
            (the same, with any BatchNorm scales uniform from 0 to 1), `glorot` (Xavier normal, with
            zero biases) or `pytorch` (each module's default).

    Reference:
        Zagoruyko and Komodakis 2016, [Wide Residual Networks](https://arxiv.org/abs/1605.07146).

    Examples:
        >>> from sparsetrain import models
        >>> sum(tensor.numel() for tensor in models.wide_resnet(depth=22, widen=2).parameters())
        1079642
    """
    if depth < 10 or (depth - 4) % 6:
        raise UsageError(f"A wide ResNet's depth is 6n + 4, such as 22 or 28, not {depth}.")
    check_fraction("model.dropout", dropout)
    stem, widths = scaled(16, width), [scaled(units, widen * width) for units in (16, 32, 64)]
    layers = Layers(conv1=_conv3x3(input_shape[0], stem))
    layers |= _stages(partial(PreActivationBlock, dropout=dropout), stem, widths, (depth - 4) // 6)
    layers |= Layers(bn=nn.BatchNorm2d(widths[-1]), relu=nn.ReLU(inplace=True))
    return initialised(nn.Sequential(layers | _head(widths[-1], classes)), init)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = _conv3x3(inputs, outputs, stride)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _conv3x3(outputs, outputs)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride != 1 or inputs != outputs:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample.extend([projection, nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(functional.relu(self.bn1(self.conv1(x)), inplace=True)))
        return functional.relu(branch + self.downsample(x), inplace=True)


class PreActivationBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = _conv3x3(inputs, outputs, stride)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.dropout = nn.Dropout(dropout)
        self.conv2 = _conv3x3(outputs, outputs)
        reshapes = stride != 1 or inputs != outputs
        self.downsample = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if reshapes else None

    def forward(self, x: Tensor) -> Tensor:
        activated = functional.relu(self.bn1(x), inplace=True)
        branch = functional.relu(self.bn2(self.conv1(activated)), inplace=True)
        shortcut = x if self.downsample is None else self.downsample(activated)
        output: Tensor = self.conv2(self.dropout(branch)) + shortcut
        return output


def _post_activation(
    channels: int, widths: Sequence[int], blocks: int, classes: int
) -> nn.Sequential:
    stem = Layers(
        conv1=_conv3x3(channels, widths[0]),
        bn1=nn.BatchNorm2d(widths[0]),
        relu=nn.ReLU(inplace=True),
    )
    stages = _stages(BasicBlock, widths[0], widths, blocks)
    return nn.Sequential(stem | stages | _head(widths[-1], classes))


def _stages(
    block: Callable[[int, int, int], nn.Module], inputs: int, widths: Sequence[int], blocks: int
) -> Layers:
    stages = Layers()
    for index, outputs in enumerate(widths, 1):
        first = block(inputs, outputs, 1 if index == 1 else 2)
        rest = [block(outputs, outputs, 1) for _ in range(blocks - 1)]
        stages[f"layer{index}"], inputs = nn.Sequential(first, *rest), outputs
    return stages


def _head(features: int, classes: int) -> Layers:
    return Layers(
        average=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(features, classes)
    )


def _conv3x3(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
