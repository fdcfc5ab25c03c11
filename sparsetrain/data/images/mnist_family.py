"""MNIST, Fashion-MNIST, and the subset of the latter that ships with the package."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sparsetrain.base.files import DamagedFileError
from sparsetrain.data.dataset import Dataset, Normalisation
from sparsetrain.data.download import data_root, fetch
from sparsetrain.data.images import class_names
from sparsetrain.data.images.idx import read_idx
from sparsetrain.data.images.in_memory import TensorSplit
from sparsetrain.errors import UsageError

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
EMBEDDED = Path(__file__).with_name("fashion_mini")
#: A mean or a deviation of pixels in [0, 1]. None stands for that of the training images.


@dataclass(frozen=True)
class _Source:
    name: str
    torchvision_name: str
    normalisation: Normalisation
    first_labels: list[int]
    """The two datasets share their file names, so these tell them apart."""
    class_names: Sequence[str]

    def scaled(self, mean: float | None, std: float | None) -> "_Source":
        if std is not None and std <= 0:
            raise UsageError(f"data.std must be above 0, not {std}.")
        usual = self.normalisation
        normalisation = Normalisation(
            usual.mean if mean is None else [mean], usual.std if std is None else [std]
        )
        return replace(self, normalisation=normalisation)


_MNIST = _Source(
    "mnist",
    "MNIST",
    Normalisation([0.1307], [0.3081]),
    [5, 0, 4, 1, 9, 2, 1, 3],
    tuple("0123456789"),
)
_FASHION = _Source(
    "fashion_mnist",
    "FashionMNIST",
    Normalisation([0.2860], [0.3530]),
    [9, 0, 0, 3, 0, 2, 7, 2],
    class_names.FASHION_MNIST,
)


def mnist(
    root: str | None = None,
    download: bool = True,
    url: str | None = None,
    mean: float | None = None,
    std: float | None = None,
) -> Dataset:
    """Load MNIST: 60,000 training and 10,000 test images of digits, grey and of 28×28 pixels.

    The four IDX files are read, gzipped or not, from a flat folder or torchvision's layout. The
    images are held on the device, and are not augmented.

    Args:
        root: The folder that holds the files, or one a little above it. By default
            `~/.cache/sparsetrain/data`.
        download: Whether to download missing files into `root`. Their MD5 sums are checked.
        url: A mirror to download from, in place of the official address.
        mean: What is subtracted from the pixels, which are from 0 to 1. By default, the mean of the
            training images.
        std: What they are then divided by. By default, the training images' standard deviation.
            `mean=0, std=1` leaves the pixels from 0 to 1.

    Raises:
        UsageError: If the files are damaged, or missing and not downloaded.

    Reference:
        LeCun et al. 1998, [Gradient-Based Learning Applied to Document
        Recognition](https://doi.org/10.1109/5.726791). The data is by LeCun, Cortes and Burges.

    Examples:
        ```sh
        python -m sparsetrain.run +exp=lottery data=mnist model=lenet_300_100
        ```
    """
    return _load(_MNIST.scaled(mean, std), data_root(root), download, url)


def fashion_mnist(
    root: str | None = None,
    download: bool = True,
    url: str | None = None,
    mean: float | None = None,
    std: float | None = None,
) -> Dataset:
    """Load Fashion-MNIST: images of 10 kinds of clothing, in MNIST's numbers and format.

    The four IDX files are read, gzipped or not, from a flat folder or torchvision's layout. The
    images are held on the device, and are not augmented.

    Args:
        root: The folder that holds the files, or one a little above it. By default
            `~/.cache/sparsetrain/data`.
        download: Whether to download missing files into `root`. Their MD5 sums are checked.
        url: A mirror to download from, in place of the official address.
        mean: What is subtracted from the pixels, which are from 0 to 1. By default, the mean of the
            training images.
        std: What they are then divided by. By default, the training images' standard deviation.
            `mean=0, std=1` leaves the pixels from 0 to 1.

    Raises:
        UsageError: If the files are damaged, or missing and not downloaded.

    Reference:
        Xiao, Rasul and Vollgraf 2017, [Fashion-MNIST](https://arxiv.org/abs/1708.07747). The data
        is by Zalando SE, under the MIT licence.

    Examples:
        ```sh
        python -m sparsetrain.run +exp=train data=fashion_mnist model=lenet5 method=gmp
        ```
    """
    return _load(_FASHION.scaled(mean, std), data_root(root), download, url)


def fashion_mini() -> Dataset:
    """Load the first 10,000 training and 2,000 test images of Fashion-MNIST.

    They ship with the package, so nothing is downloaded. They are normalised as the full set is.

    Reference:
        Xiao, Rasul and Vollgraf 2017, [Fashion-MNIST](https://arxiv.org/abs/1708.07747). The data
        is by Zalando SE, under the MIT licence.

    Examples:
        >>> from sparsetrain import data
        >>> fashion = data.fashion_mini()
        >>> len(fashion.train), fashion.test.input_shape, fashion.class_names[1]
        (10000, (1, 28, 28), 'Trouser')
    """
    return replace(
        _load(_FASHION, EMBEDDED, download=False, url=None),
        name="fashion_mini",
        note="This is the embedded subset. For full data, add data=fashion_mnist or data=mnist.",
    )


def _load(source: _Source, root: Path, download: bool, url: str | None) -> Dataset:
    found = _locate(source, root)
    if missing := [name for name in FILES if name not in found]:
        # We complete only our own download. If a folder of the user's lacks files, we say so.
        target = root / source.torchvision_name / "raw"
        if found and next(iter(found.values())).parent != target:
            raise UsageError(f"{next(iter(found.values())).parent} lacks {', '.join(missing)}.")
        if not download or root.is_file():
            raise UsageError(f"{root} holds no {source.name} files, such as {FILES[0]}.gz.")
        _download(source, missing, target, url)
        found = _files_in(target)
    train_images, train_labels, test_images, test_labels = (found[name] for name in FILES)
    train = _split(source, train_images, train_labels)
    test = _split(source, test_images, test_labels)
    if train.input_shape != test.input_shape:
        raise DamagedFileError(f"{train_images} and {test_images} differ in image size.")
    other = _FASHION if source.name == _MNIST.name else _MNIST
    if train.labels[:8].tolist() == other.first_labels:
        raise UsageError(
            f"{train_labels.parent} holds {other.name}, not {source.name}. Use "
            f"data={other.name}, or another data.root."
        )
    return Dataset(source.name, 10, train, test, class_names=source.class_names)


def _locate(source: _Source, root: Path) -> dict[str, Path]:
    """The files in `root`, or in a folder named for the dataset up to two levels below it."""
    named = [
        folder
        for folder in sorted([*root.glob("*"), *root.glob("*/*")])
        if re.sub(r"[-_ ]", "", folder.name.lower()) == source.torchvision_name.lower()
    ]
    places = [place for folder in (*named, root) for place in (folder / "raw", folder)]
    return max(map(_files_in, places), key=len)


def _files_in(folder: Path) -> dict[str, Path]:
    present = {
        path.name.lower().removesuffix(".gz").replace(".idx", "-idx"): path
        for path in sorted(folder.glob("*"), reverse=True)  # The unpacked file wins.
        if path.is_file()
    }
    return {name: present[name] for name in FILES if name in present}


def _download(source: _Source, names: list[str], target: Path, url: str | None) -> None:
    from torchvision import datasets  # Slow to import, and only needed for its addresses.

    official = getattr(datasets, source.torchvision_name)
    for name in names:
        md5 = dict(official.resources)[f"{name}.gz"]
        fetch([url] if url else official.mirrors, f"{name}.gz", md5, target)


def _split(source: _Source, image_file: Path, label_file: Path) -> TensorSplit:
    images, labels = read_idx(image_file, 3), read_idx(label_file, 1).long()
    if len(images) != len(labels):
        raise DamagedFileError(
            f"{image_file} has {len(images):,} images, but {label_file} has {len(labels):,} labels."
        )
    if labels.max() > 9:
        raise DamagedFileError(f"{label_file} has the label {int(labels.max())}; 9 is the highest.")
    return TensorSplit(images[:, None], labels, source.normalisation)
