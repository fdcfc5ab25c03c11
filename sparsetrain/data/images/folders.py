"""Datasets that are folders of images: ImageNet, and the user's own."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sparsetrain.data.dataset import Dataset, Normalisation, Split
from sparsetrain.data.holding_out import serves_as_test
from sparsetrain.data.images.caching import image_cache
from sparsetrain.data.images.class_names import imagenet_classes
from sparsetrain.data.images.decoding import WhiteLevels, image_size
from sparsetrain.data.images.held_files import (
    LARGEST_HELD,
    HeldFiles,
    check_for_black_images,
    decoded_once,
    padding_for,
)
from sparsetrain.data.images.in_memory import Augmentation, TensorSplit
from sparsetrain.data.images.label_files import files_by_class, find_label_file
from sparsetrain.data.images.listing import ClassFiles, Listing, check_class_names, make_listing
from sparsetrain.data.images.scanning import SplitFiles, find_splits, layout_advice, scan_split
from sparsetrain.data.images.streaming import Cropping, FileSplit
from sparsetrain.errors import UsageError, check_at_least

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def imagenet(
    root: str | None = None,
    labels: str | None = None,
    size: int = 224,
    min_area: float = 0.08,
    max_aspect: float = 4 / 3,
    workers: int | None = None,
) -> Dataset:
    """Load ImageNet-1k, or a subset of it, from `train/WNID/` and `val/WNID/`.

    Nothing is downloaded. `val` serves as the test split, and may also be a flat folder with a
    label file. Without `train`, a run can only evaluate, and the classes keep their usual 1,000
    numbers. Worker processes decode the images. A training image gets a random resized crop and
    mirror. For evaluation, the short side is scaled to 256/224 of `size` and the centre is cut out.

    The label file of a flat `val` folder is one of these:

    - A table of each image and its class name or 0-based number, in either order, such as
      `LOC_val_solution.csv`, `val.txt` or `val_map.txt`. If several columns hold numbers, give the
      right one the heading `label`.
    - `imagenet_2012_validation_synset_labels.txt`, with a WNID for each image in name order.
    - `ILSVRC2012_validation_ground_truth.txt`, with the devkit's `meta.mat` in the same folder.

    If `train` has none of the classes in `val`, it can still be used for calibration.

    Args:
        root: The folder that holds `train` and `val`. It must be given.
        labels: The label file of a flat `val` folder, if it is not beside that folder.
        size: The side of the square that the model is given, in pixels.
        min_area: The smallest share of an image that a training crop covers.
        max_aspect: The largest ratio of a training crop's long side to its short one.
        workers: The number of processes that decode. By default, this rank's share of the cores, up
            to 16.

    Reference:
        Russakovsky et al. 2015, [ImageNet Large Scale Visual Recognition
        Challenge](https://arxiv.org/abs/1409.0575).

    Examples:
        ```sh
        python -m sparsetrain.run +exp=train data=imagenet data.root=imagenet model=resnet50
        ```
    """
    folders = find_splits(root)
    held_out = folders.get("val") or folders.get("test")
    if held_out is None:
        raise _no_test_split(folders)
    scans = {
        path: scan_split(path, image_cache()) for path in (folders.get("train"), held_out) if path
    }
    train = _classes_in(folders["train"], scans) if "train" in folders else None
    wnids = imagenet_classes()
    test, flat = scans[held_out].by_class, scans[held_out].loose
    if len(flat) > sum(map(len, test.values())):
        label_file = find_label_file(held_out) if labels is None else Path(labels).expanduser()
        test = files_by_class(label_file, flat, sorted(train or wnids))
        in_folders = sum(map(len, scans[held_out].by_class.values()))
        others = scans[held_out].passed_over + Counter({"images in folders": in_folders})
        scans[held_out] = SplitFiles(test, passed_over=others)
    elif labels is not None:
        raise UsageError(f"data.labels is for a flat folder, but {held_out} has class folders.")
    test = _classes_in(held_out, scans)
    # Without a training split of the same classes, a pretrained model's 1,000 outputs decide the
    # labels. One of other classes can still serve for calibration.
    is_imagenet = {*test, *(train or ())} <= set(wnids)
    if is_imagenet and test.keys().isdisjoint(train or ()):
        classes = sorted(wnids)
    else:
        classes = sorted(train or test)
        check_class_names(classes, folders.get("train", held_out))
    numbers = {name: number for number, name in enumerate(classes)}
    whites = WhiteLevels()

    def split(folder: Path, found: ClassFiles) -> Split:
        listing = make_listing(folder, found, numbers, whites)
        cropping = Cropping(size, min_area, max_aspect)
        return FileSplit(
            listing, cropping, Normalisation(IMAGENET_MEAN, IMAGENET_STD), workers
        ).checked()

    training = None if train is None else split(folders["train"], train)
    return Dataset(
        "imagenet",
        len(classes),
        training,
        split(held_out, test),
        note="\n".join(_passed_over(scans, classes)) or None,
        class_names=classes,
    )


def folder(
    root: str | None = None,
    size: int | None = None,
    crop_padding: int | None = None,
    flip: bool = True,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    workers: int | None = None,
    cache: str | None = None,
    fit_to_weights: bool = True,
) -> Dataset:
    """Load your own images from `train/CLASS/`, and `val/CLASS/` or `test/CLASS/`.

    With both, `val` is the validation split. Labels go by sorted class name, and every image
    becomes RGB. Up to a size of 96 pixels, the images are decoded once, cached, and held on the
    device. Larger ones are streamed and cropped as for `imagenet`.

    The test split may lack some classes. A `test` folder without class folders, as on Kaggle, is
    ignored if there is a `val`. If a model with ImageNet's 1,000 outputs is only evaluated, folders
    that are named by WordNet id are matched to those outputs.

    Any format that Pillow reads is used, and other files are counted and ignored. EXIF rotation is
    applied. Transparent pixels become white, or black if the image would otherwise be one colour.
    In a float or 16-bit image, the largest value decides whether white is 1, 255 or 65,535. Other
    ranges, such as 12 bits, are refused, and all images must agree on the range.

    Args:
        root: The folder that holds the splits. It must be given.
        size: The side of the square that the model is given. By default the images' usual short
            side if that is at most 96 pixels, and otherwise 224.
        crop_padding: For sizes up to 96, the pixels that are added on each side before a random
            crop. By default an eighth of the size.
        flip: Whether to mirror training images at random.
        mean: What is subtracted from each channel, whose pixels are from 0 to 1.
        std: What each channel is then divided by.
        workers: The number of processes that decode streamed images. By default, this rank's share
            of the cores, up to 16.
        cache: The folder for decoded images, file lists and digests, which is safe to delete. By
            default `~/.cache/sparsetrain/images`.
        fit_to_weights: Whether small images are scaled and cut from their files as pretrained
            weights expect. Otherwise the central square of each is scaled to the weights' size.

    Examples:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> from sparsetrain import data
        >>> for place in ("train/red", "train/blue", "test/red", "test/blue"):
        ...     (path := Path("photos", place)).mkdir(parents=True)
        ...     Image.new("RGB", (16, 16), path.name).save(path / "1.png")
        >>> photos = data.folder("photos", cache="decoded")
        >>> photos.class_names, photos.test.input_shape
        (['blue', 'red'], (3, 16, 16))
    """
    folders = find_splits(root)
    if not folders.keys() & {"val", "test"}:
        raise _no_test_split(folders)
    cache_folder = image_cache(cache)
    scans = {path: scan_split(path, cache_folder) for path in folders.values()}
    notes = []
    if (
        folders.keys() >= {"val", "test"}
        and (held := scans[folders["test"]]).loose
        and not held.by_class
    ):
        del scans[unlabelled := folders.pop("test")]
        notes.append(f"{unlabelled} is passed over, since its images are in no class folders.")
    found = {role: _classes_in(path, scans) for role, path in folders.items()}
    classes = sorted(found.get("train") or {name for names in found.values() for name in names})
    check_class_names(classes, folders.get("train", root))
    if len(classes) < 2:
        raise UsageError(f"{root} has only the class {classes[0]!r}; at least two are needed.")
    numbers = {name: number for number, name in enumerate(classes)}
    whites = WhiteLevels()
    listings = {role: make_listing(folders[role], found[role], numbers, whites) for role in folders}
    side = (
        _usual_size(listings.get("train") or next(iter(listings.values())))
        if size is None
        else size
    )
    check_at_least("data.size", side, 1)
    augmentation = Augmentation(padding_for(side, crop_padding), flip)
    normalisation = Normalisation(mean, std)

    def split(listing: Listing) -> Split:
        listing = replace(listing, cache=cache_folder)
        cropping = Cropping(side, flip=flip, upright=True)
        if side > LARGEST_HELD:
            return FileSplit(listing, cropping, normalisation, workers).checked()
        images = decoded_once(listing, replace(cropping, resize=side), cache_folder)
        check_for_black_images(listing, images)
        held = (images, listing.labels, normalisation, augmentation)
        if not fit_to_weights:
            return TensorSplit(*held, digests=listing.digests)
        return HeldFiles(
            *held,
            digests=listing.digests,
            listing=listing,
            cache=cache_folder,
            workers=workers,
            crop_padding=crop_padding,
        )

    splits = {role: split(listing) for role, listing in listings.items()}
    notes += _passed_over(scans, classes)
    if splits.keys() == {"train", "val"}:
        notes.append(serves_as_test(str(folders["val"])))
    test = splits.pop("test" if "test" in splits else "val")
    name = next(iter(folders.values())).absolute().parent.name
    return Dataset(
        name,
        len(classes),
        splits.get("train"),
        test,
        splits.get("val"),
        "\n".join(notes) or None,
        classes,
    )


def _classes_in(split: Path, scans: Mapping[Path, SplitFiles]) -> ClassFiles:
    if found := scans[split].by_class:
        return found
    if scans[split].loose:
        raise UsageError(
            f"{split} has no class folders, so its images have no labels. Put each in the folder "
            f"of its class, as in {split / 'CLASS' / scans[split].loose[0]}. Or move {split} away, "
            "and make a val folder of labelled images that are not in train."
        )
    raise UsageError(f"{split} has no class folders with images. {layout_advice(split)}")


def _passed_over(scans: Mapping[Path, SplitFiles], classes: Sequence[str]) -> list[str]:
    """Write the dataset's note: which splits hold files that are not used, or lack a class."""
    lines = []
    for split, found in scans.items():
        others = found.passed_over + Counter({"images outside class folders": len(found.loose)})
        if others:
            counts = ", ".join(f"{what} ({count:,})" for what, count in others.most_common(8))
            lines.append(f"Passed over {others.total():,} in {split}: {counts}.")
        if lacking := [name for name in classes if name not in found.by_class]:
            lines.append(f"{split} lacks {len(lacking):,} of the classes, such as {lacking[0]!r}.")
    return lines


def _no_test_split(folders: dict[str, Path]) -> UsageError:
    root = folders["train"].parent
    return UsageError(f"{root} has no val or test folder. {layout_advice(root)}")


def _usual_size(listing: Listing) -> int:
    usual = statistics.median_low(min(image_size(path)) for path in listing.sample(64))
    return usual if usual <= LARGEST_HELD else 224
