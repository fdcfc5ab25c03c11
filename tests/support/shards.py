"""Writing small tar files in WebDataset's layout."""

import io
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image


def picture(number, kind="png", **options):
    """The bytes of an image that differs for each number."""
    pixels = np.random.default_rng(number).integers(0, 256, (10, 12, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write_tar(path, members, tar_format=tarfile.PAX_FORMAT, mode="w"):
    """`members` are pairs of a name and its bytes or text, or ready-made entries without any."""
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=tar_format) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
                continue
            name, content = member
            content = content if isinstance(content, bytes) else str(content).encode()
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def samples(first, labels, ending="cls"):
    """The members of one sample for each label, with the pictures from number `first` on."""
    return [
        member
        for number, label in enumerate(labels, first)
        for member in ((f"{number}.{ending}", label), (f"{number}.png", picture(number)))
    ]


def write_shards(train=("train-0.tar", "train-1.tar"), val=("val-0.tar",), root="root"):
    """Each shard has one sample of each of the classes 0, 1 and 2."""
    for number, name in enumerate((*train, *val)):
        write_tar(Path(root, name), samples(3 * number, range(3)))
    return root


def write_labelled(train, val, ending="cls", stem=""):
    """One shard for each split, with these labels. Without any, the split is left out."""
    for split, first, labels in (("train", 0, train), ("val", 5000, val)):
        if labels:
            write_tar(f"root/{stem}{split}-0.tar", samples(first, labels, ending))
    return "root"
