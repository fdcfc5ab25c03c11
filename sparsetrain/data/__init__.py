"""Datasets, augmentation and batching. Knows nothing of sparsity."""

from sparsetrain.data.dataset import Dataset, Split
from sparsetrain.data.images.cifar import cifar10, cifar100
from sparsetrain.data.images.folders import folder, imagenet
from sparsetrain.data.images.in_memory import TensorSplit
from sparsetrain.data.images.mnist_family import fashion_mini, fashion_mnist, mnist

__all__ = [
    "Dataset",
    "Split",
    "TensorSplit",
    "cifar10",
    "cifar100",
    "fashion_mini",
    "fashion_mnist",
    "folder",
    "imagenet",
    "mnist",
]
