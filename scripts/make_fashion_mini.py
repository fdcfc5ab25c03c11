"""Rebuild the embedded dataset from the full Fashion-MNIST.

python scripts/make_fashion_mini.py FOLDER
"""

import argparse
import gzip

from sparsetrain.data import TensorSplit, fashion_mnist
from sparsetrain.data.images.idx import idx_bytes
from sparsetrain.data.images.mnist_family import EMBEDDED, FILES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="holds the four Fashion-MNIST files, or receives them")
    full = fashion_mnist(parser.parse_args().folder)
    arrays = []
    for split, count in ((full.train, 10_000), (full.test, 2_000)):
        assert isinstance(split, TensorSplit)
        arrays += [split.images[:count, 0], split.labels[:count].byte()]
    for name, array in zip(FILES, arrays, strict=True):
        (EMBEDDED / f"{name}.gz").write_bytes(gzip.compress(idx_bytes(array), mtime=0))


if __name__ == "__main__":
    main()
