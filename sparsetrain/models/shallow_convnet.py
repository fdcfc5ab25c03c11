"""A wide, shallow convnet that learns small images in a few epochs.

Its ideas are those of Page's ResNet-9 (2018) and Jordan's airbench (2024, arXiv:2404.00498):
whitened patches as input, pooling straight after a convolution, convolutions that start as the
identity, and logits that are scaled down.
"""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsetrain.errors import UsageError
from sparsetrain.models.common import Shape, scaled

_STAGE_WIDTHS = (64, 192, 256)
#: The weights move so fast that statistics which are averaged over ten batches would be stale.
_BATCH_NORM_MOMENTUM = 0.4


def shallow_net(
    input_shape: Shape = (3, 32, 32), classes: int = 10, *, width: float = 1.0
) -> nn.Sequential:
    """Build a wide, shallow convnet that learns small images in a few epochs.

    Six convolutions in three stages, of 64, 192 and 256 channels, follow a fixed filter bank that
    whitens 2×2 patches and has no weights to prune. The convolutions start near the identity, so
    there is no `init` to choose. An image needs at least 9 pixels a side.

    Args:
        input_shape: The channels, height and width of one image.
        classes: The number of outputs.
        width: A factor on the channels of the six convolutions.

    Reference:
        It takes its ideas from Page's ResNet-9 and from
        [airbench](https://arxiv.org/abs/2404.00498) (Jordan 2024).

    Examples:
        >>> from sparsetrain import models
        >>> sum(tensor.numel() for tensor in models.shallow_net().parameters())
        1529856
    """
    colours, *sides = input_shape
    last_sides = [(side - 1) // 8 for side in sides]
    if min(last_sides) < 1:
        raise UsageError(f"Images of shape {input_shape} are too small for this model.")
    whitening = PatchWhitening(colours)
    layers = OrderedDict[str, nn.Module](whitening=whitening, gelu0=nn.GELU())
    channels = whitening.channels
    for index in range(1, 7):
        units = scaled(_STAGE_WIDTHS[(index - 1) // 2], width)
        layers[f"conv{index}"] = _nearly_identity(channels, units)
        if index % 2:
            layers[f"pool{index}"] = nn.MaxPool2d(2)
        layers[f"bn{index}"] = nn.BatchNorm2d(units, momentum=_BATCH_NORM_MOMENTUM)
        layers[f"gelu{index}"] = nn.GELU()
        channels = units
    layers["largest"] = nn.MaxPool2d((last_sides[0], last_sides[1]))
    layers["flatten"] = nn.Flatten()
    layers["scale"] = Scale(1 / 9)
    layers["fc"] = nn.Linear(channels, classes, bias=False)
    return nn.Sequential(layers)


class PatchWhitening(nn.Module):
    """Turns each 2×2 patch into nearly uncorrelated features of equal variance, with both signs.

    The principal components of natural patches are close to cosines over rows, columns and colours.
    So fixed filters can decorrelate them, and only their variances have to come from the data.
    """

    filters: Tensor

    def __init__(self, colours: int) -> None:
        super().__init__()
        basis = torch.kron(_cosines(colours), torch.kron(_cosines(2), _cosines(2)))
        self.register_buffer("filters", basis.view(-1, colours, 2, 2), persistent=False)
        # The large epsilon keeps the faintest components, which are mostly noise, from growing.
        self.norm = nn.BatchNorm2d(len(basis), eps=5e-4, affine=False)
        self.channels = 2 * len(basis)

    def forward(self, images: Tensor) -> Tensor:
        features = self.norm(functional.conv2d(images, self.filters))
        return torch.cat([features, -features], 1)


class Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, features: Tensor) -> Tensor:
        return features * self.factor


def _cosines(size: int) -> Tensor:
    """The orthonormal basis of the discrete cosine transform, with one vector in each row."""
    steps = torch.arange(size)
    return functional.normalize(torch.cos(torch.outer(steps, steps + 0.5) * math.pi / size))


def _nearly_identity(inputs: int, outputs: int) -> nn.Conv2d:
    """Make a convolution whose first filters mostly pass the inputs on. The rest are random.

    The first keep some noise, since a sparse mask would leave nothing of an exact identity.
    """
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    first = conv.weight.detach()[:inputs]
    first.mul_(0.25).add_(nn.init.dirac_(torch.empty_like(first)))
    return conv
