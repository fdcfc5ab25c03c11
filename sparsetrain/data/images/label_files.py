"""The label files that go with ImageNet's flat validation folder."""

import re
from collections.abc import Sequence
from pathlib import Path

from sparsetrain.base.files import DamagedFileError, read_text
from sparsetrain.data.images.decoding import image_extensions
from sparsetrain.data.images.listing import ClassFiles
from sparsetrain.errors import UsageError

_KNOWN_NAMES = (
    "LOC_val_solution.csv",
    "imagenet_2012_validation_synset_labels.txt",
    "val_map.txt",
    "val.txt",
    "ILSVRC2012_validation_ground_truth.txt",
    "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt",
)


def find_label_file(split: Path) -> Path:
    split = split.absolute()
    # Kaggle keeps its file three levels above the folder that holds the splits.
    above = split.parents[3:4] if split.parent.name == "CLS-LOC" else ()
    for folder in (split, split.parent, *above):
        for name in _KNOWN_NAMES:
            if (folder / name).is_file():
                return folder / name
    raise UsageError(
        f"{split} holds images without class folders, so it needs a label file. Set data.labels, "
        f"or put one of these beside the folder: {', '.join(_KNOWN_NAMES[:5])}."
    )


def files_by_class(label_file: Path, images: Sequence[str], classes: Sequence[str]) -> ClassFiles:
    """Sort `images`, which are in name order, by a label file.

    A line is `IMAGE CLASS` or `CLASS IMAGE`, where the class is a name or a 0-based index into
    `classes`; or one class name for each image in order; or one number in the devkit's numbering.
    """
    if not label_file.is_file():
        raise UsageError(f"The label file {label_file} does not exist.")
    lines = [line for line in read_text(label_file).split("\n") if not line.startswith("#")]
    rows = [fields for line in lines if (fields := re.findall(r"""[^\s,;"']+""", line))]
    if rows and all(len(row) == 1 for row in rows):
        labels = _labels_in_order(label_file, [_whole(row[0]) for row in rows], len(images))
    else:
        labels = _labels_by_name(label_file, rows, images)
    known, files = set(classes), ClassFiles()
    for image, label in zip(images, labels, strict=True):
        if label not in known and label.isdecimal() and int(label) < len(classes):
            label = classes[int(label)]
        if label not in known:
            raise UsageError(
                f"{label_file} gives {image} the label {label!r}, which is neither a class name "
                f"nor an index from 0 to {len(classes) - 1}."
            )
        files.setdefault(label, []).append(image)
    return files


def _labels_by_name(label_file: Path, rows: list[list[str]], images: Sequence[str]) -> list[str]:
    """Look each image up in the rows. Any row that names none, such as a header, is ignored."""
    labels: dict[str, str] = {}
    wanted = set(map(_stem, images))
    # The images are in the column that names most of them. The class follows, or else precedes.
    named = [{_stem(row[n]) for row in rows if len(row) > n} & wanted for n in range(3)]
    column = max(range(3), key=lambda n: len(named[n]))
    for row in (row for row in rows if len(row) > max(column, 1)):
        name, label = row[column], _whole(row[column + 1 if len(row) > column + 1 else column - 1])
        if _stem(name) in wanted and labels.setdefault(_stem(name), label) != label:
            raise UsageError(f"{label_file} gives {name} two different labels.")
    for image in images:
        if _stem(image) not in labels:
            raise UsageError(f"{label_file} has no line of the form 'IMAGE CLASS' for {image}.")
    return [labels[_stem(image)] for image in images]


def _whole(label: str) -> str:
    """Spell a whole number plainly, where pandas or NumPy has written 3.0 or 3.000e+00."""
    if re.fullmatch(r"\d{1,9}\.\d*(e\+0\d)?", label) and float(label).is_integer():
        return str(int(float(label)))
    return label


def _labels_in_order(label_file: Path, labels: list[str], count: int) -> list[str]:
    """Take one label for each image. Numbers are the devkit's, and its meta.mat names them."""
    if len(labels) != count:
        raise UsageError(f"{label_file} has {len(labels):,} labels for {count:,} images.")
    if not all(label.isdecimal() for label in labels):
        return labels
    meta = label_file.with_name("meta.mat")
    if not meta.is_file():
        raise UsageError(
            f"{label_file} holds bare numbers. The devkit's numbering is not the order of the "
            "class names, so put its meta.mat beside the file, or give lines of 'IMAGE CLASS'."
        )
    from scipy.io import loadmat, matlab  # Slow to import.

    try:
        synsets = loadmat(meta, squeeze_me=True)["synsets"].reshape(-1)
        wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        return [wnids[int(label)] for label in labels]
    except (matlab.MatReadError, OSError, ValueError, KeyError, IndexError) as error:
        raise DamagedFileError(
            f"{meta} is corrupt or does not fit {label_file}: {error!r}."
        ) from None


def _stem(name: str) -> str:
    base = name.replace("\\", "/").rpartition("/")[2].lower()
    return base.rpartition(".")[0] if base.endswith(image_extensions()) else base
