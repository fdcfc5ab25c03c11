"""CIFAR-10 and CIFAR-100 (Krizhevsky), in the official Python and binary layouts."""

import codecs
import io
import pickle
import tarfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsetrain.base.files import DamagedFileError
from sparsetrain.data.dataset import Dataset, Normalisation
from sparsetrain.data.download import data_root, fetch
from sparsetrain.data.images import class_names
from sparsetrain.data.images.in_memory import Augmentation, TensorSplit
from sparsetrain.errors import UsageError

_PIXELS = 3 * 32 * 32
_LARGEST_MEMBER = 1 << 30


@dataclass(frozen=True)
class _Source:
    classes: int
    files: tuple[str, ...]
    """The training files, then the test file. The binary layout adds `.bin`."""
    label_key: str
    label_bytes: int


_CIFAR10 = _Source(10, (*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"), "labels", 1)
_CIFAR100 = _Source(100, ("train", "test"), "fine_labels", 2)


def cifar10(
    root: str | None = None,
    download: bool = True,
    url: str | None = None,
    crop_padding: int = 4,
    reflect: bool = False,
    flip: bool = True,
    mean: Sequence[float] = (0.4914, 0.4822, 0.4465),
    std: Sequence[float] = (0.2470, 0.2435, 0.2616),
) -> Dataset:
    """Load CIFAR-10: 50,000 training and 10,000 test images of 32×32 pixels, in 10 classes.

    The official Python and binary files are read, unpacked or still in their archive. No code in a
    pickle is run. The images are held on the device, where each training image gets a random crop
    and mirror.

    Args:
        root: The folder that holds the files, or one a little above it. By default
            `~/.cache/sparsetrain/data`.
        download: Whether to download missing files into `root`. Their MD5 sums are checked.
        url: A mirror to download from, in place of the official address.
        crop_padding: The pixels that are added on each side before the crop. 0 turns it off.
        reflect: Whether to pad with a mirror image instead of black.
        flip: Whether to mirror training images at random.
        mean: What is subtracted from each channel, whose pixels are from 0 to 1.
        std: What each channel is then divided by.

    Raises:
        UsageError: If the files are damaged, or missing and not downloaded.

    Reference:
        Krizhevsky 2009, [Learning Multiple Layers of Features from Tiny
        Images](https://www.cs.toronto.edu/~kriz/learning-features-2009-TR.pdf).

    Examples:
        ```sh
        python -m sparsetrain.run +exp=train data=cifar10 model=resnet20 method=rigl
        ```
    """
    contents = _contents(_CIFAR10, data_root(root), download, url)
    augmentation = Augmentation(crop_padding, flip, reflect)
    return _dataset(_CIFAR10, contents, Normalisation(mean, std), augmentation)


def cifar100(
    root: str | None = None,
    download: bool = True,
    url: str | None = None,
    crop_padding: int = 4,
    reflect: bool = False,
    flip: bool = True,
    mean: Sequence[float] = (0.5071, 0.4865, 0.4409),
    std: Sequence[float] = (0.2673, 0.2564, 0.2762),
) -> Dataset:
    """Load CIFAR-100: 50,000 training and 10,000 test images of 32×32 pixels, in 100 classes.

    The official Python and binary files are read, unpacked or still in their archive. No code in a
    pickle is run. The images are held on the device, where each training image gets a random crop
    and mirror.

    Args:
        root: The folder that holds the files, or one a little above it. By default
            `~/.cache/sparsetrain/data`.
        download: Whether to download missing files into `root`. Their MD5 sums are checked.
        url: A mirror to download from, in place of the official address.
        crop_padding: The pixels that are added on each side before the crop. 0 turns it off.
        reflect: Whether to pad with a mirror image instead of black.
        flip: Whether to mirror training images at random.
        mean: What is subtracted from each channel, whose pixels are from 0 to 1.
        std: What each channel is then divided by.

    Raises:
        UsageError: If the files are damaged, or missing and not downloaded.

    Reference:
        Krizhevsky 2009, [Learning Multiple Layers of Features from Tiny
        Images](https://www.cs.toronto.edu/~kriz/learning-features-2009-TR.pdf).

    Examples:
        ```sh
        python -m sparsetrain.run +exp=train data=cifar100 model=resnet32 method=rigl
        ```
    """
    contents = _contents(_CIFAR100, data_root(root), download, url)
    augmentation = Augmentation(crop_padding, flip, reflect)
    return _dataset(_CIFAR100, contents, Normalisation(mean, std), augmentation)


def _dataset(
    source: _Source,
    contents: list[tuple[Path, bytes]],
    normalisation: Normalisation,
    augmentation: Augmentation,
) -> Dataset:
    *train, test = (_parse(source, path, content) for path, content in contents)
    images, labels = (torch.cat(column) for column in zip(*train, strict=True))
    return Dataset(
        f"cifar{source.classes}",
        source.classes,
        TensorSplit(images, labels, normalisation, augmentation),
        TensorSplit(*test, normalisation),
        class_names=class_names.CIFAR[source.classes],
    )


def _contents(
    source: _Source, root: Path, download: bool, url: str | None
) -> list[tuple[Path, bytes]]:
    """Each file's path and bytes, from a folder or an archive at or below `root`."""
    nearby = [root, *sorted(root.glob("*")), *sorted(root.glob("*/*cifar*"))]
    for folder in filter(Path.is_dir, nearby):
        found = {_role(path.name): path for path in folder.iterdir() if path.is_file()}
        if missing := [name for name in source.files if name not in found]:
            if source.files[0] in found:
                raise UsageError(f"{folder} lacks {', '.join(missing)}. Unpack the archive again.")
            continue
        return [(found[name], found[name].read_bytes()) for name in source.files]
    for path in nearby:
        name = path.name.lower()
        is_archive = name.endswith((".tar.gz", ".tgz", ".tar"))
        if is_archive and name.startswith(f"cifar-{source.classes}-"):
            return _archive_contents(source, path)
    if any((folder / "train").is_dir() for folder in nearby if "cifar" in folder.name.lower()):
        raise UsageError(f"{root} holds image folders, not CIFAR's own files. Use data=folder.")
    if not download or root.is_file():
        raise UsageError(
            f"{root} holds no CIFAR-{source.classes} files, such as {source.files[0]}."
        )
    from torchvision import datasets  # Slow to import, and only needed for its addresses.

    official = getattr(datasets, f"CIFAR{source.classes}")
    fetch([url or official.url.rpartition("/")[0]], official.filename, official.tgz_md5, root)
    return _archive_contents(source, root / official.filename)


def _role(file_name: str) -> str:
    return file_name.lower().removesuffix(".bin")


def _archive_contents(source: _Source, archive: Path) -> list[tuple[Path, bytes]]:
    """Read the files straight from the archive, so that a read-only folder will do."""
    found = {}
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                role = _role(Path(member.name).name)
                if role in source.files and member.isfile() and member.size <= _LARGEST_MEMBER:
                    file = tar.extractfile(member)
                    assert file is not None
                    found[role] = archive / member.name.lstrip("/"), file.read()
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        raise DamagedFileError(f"{archive} is truncated or corrupt: {error}.") from None
    if missing := [name for name in source.files if name not in found]:
        raise DamagedFileError(f"{archive} lacks {', '.join(missing)}.")
    return [found[name] for name in source.files]


def _parse(source: _Source, path: Path, content: bytes) -> tuple[Tensor, Tensor]:
    try:
        if path.suffix.lower() == ".bin":
            records = np.frombuffer(content, np.uint8).reshape(-1, source.label_bytes + _PIXELS)
            pixels, labels = records[:, -_PIXELS:], records[:, source.label_bytes - 1]
        else:
            batch = _DataOnlyUnpickler(io.BytesIO(content), encoding="bytes").load()
            batch = {k.decode() if isinstance(k, bytes) else k: v for k, v in batch.items()}
            pixels, labels = batch["data"].value, batch[source.label_key]
            labels = np.array(getattr(labels, "value", labels), dtype=np.int64)
        if pixels.dtype != np.uint8 or pixels.shape != (len(labels), _PIXELS):
            raise ValueError(f"it has {len(labels)} labels for pixels of shape {pixels.shape}")
        if not 0 <= labels.min() <= labels.max() < source.classes:
            raise ValueError(f"its labels run from {labels.min()} to {labels.max()}")
    except Exception as error:  # Unpickling arbitrary bytes can raise nearly anything.
        raise DamagedFileError(f"{path} is truncated, corrupt or no CIFAR file: {error}.") from None
    return torch.tensor(pixels).view(-1, 3, 32, 32), torch.tensor(labels, dtype=torch.long)


class _Dtype:
    """Stands in for a pickled NumPy dtype, and accepts only integers."""

    def __init__(self, code: str | bytes, *_: object) -> None:
        self.value = np.dtype(code.decode() if isinstance(code, bytes) else code)
        if self.value.kind not in "iu":
            raise ValueError(f"it holds an array of {self.value}")

    def __setstate__(self, _state: object) -> None:
        pass


class _Array:
    """Stands in for a pickled NumPy array, so that no NumPy code sees the file's state."""

    def __init__(self, *_: object) -> None:
        self.value = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, buffer = state
        self.value = _from_buffer(buffer, dtype, shape, "F" if fortran else "C").value


def _from_buffer(buffer: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> _Array:
    array = _Array()
    array.value = np.frombuffer(buffer, dtype.value).reshape(shape, order=order)
    return array


class _DataOnlyUnpickler(pickle.Unpickler):
    """Builds containers, numbers, strings and integer arrays, and imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        arrays = {"_reconstruct": _Array, "ndarray": _Array, "dtype": _Dtype}
        if module.partition(".")[0] == "numpy" and name in (*arrays, "_frombuffer"):
            return arrays.get(name, _from_buffer)
        if (module, name) == ("_codecs", "encode"):  # How protocol 2 writes Python 3's bytes.
            return lambda text, _encoding: codecs.encode(text, "latin1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which was refused")
