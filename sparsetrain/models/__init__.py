"""Architectures, which know nothing of sparsity.

Each function takes the shape of one input and the number of classes. `width` scales every hidden
layer, and `init` names one of the schemes of `common.Init`.
"""

from sparsetrain.models.attention_nets import gpt, vit
from sparsetrain.models.hf_models import hf
from sparsetrain.models.plain_nets import conv, lenet5, lenet_300_100, vgg
from sparsetrain.models.residual_nets import resnet, resnet18_cifar, wide_resnet
from sparsetrain.models.shallow_convnet import shallow_net
from sparsetrain.models.timm_models import timm
from sparsetrain.models.zoo import torchvision

#: These read their description from a hub or a folder, so a file cannot rebuild one by itself.
FROM_ELSEWHERE = (hf, timm)

__all__ = [
    "conv",
    "gpt",
    "hf",
    "lenet5",
    "lenet_300_100",
    "resnet",
    "resnet18_cifar",
    "shallow_net",
    "timm",
    "torchvision",
    "vgg",
    "vit",
    "wide_resnet",
]
