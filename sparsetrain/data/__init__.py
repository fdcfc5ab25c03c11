"""Datasets, augmentation and batching. Knows nothing of sparsity."""

from sparsetrain.data.dataset import Dataset, Split
from sparsetrain.data.images.cifar import cifar10, cifar100
from sparsetrain.data.images.folders import folder, imagenet
from sparsetrain.data.images.in_memory import TensorSplit
from sparsetrain.data.images.mnist_family import fashion_mini, fashion_mnist, mnist
from sparsetrain.data.images.shards.reading import shards
from sparsetrain.data.texts.sentences import labelled_text
from sparsetrain.data.texts.windows import text, tiny_shakespeare
from sparsetrain.data.torch_datasets import from_torch

__all__ = [
    "Dataset",
    "Split",
    "TensorSplit",
    "cifar10",
    "cifar100",
    "fashion_mini",
    "fashion_mnist",
    "folder",
    "from_torch",
    "imagenet",
    "labelled_text",
    "mnist",
    "shards",
    "text",
    "tiny_shakespeare",
]
