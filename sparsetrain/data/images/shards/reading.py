"""A dataset of tar files in WebDataset's layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sparsetrain.base.files import checksum
from sparsetrain.data.dataset import Dataset, Normalisation, Split
from sparsetrain.data.holding_out import hold_out_test, serves_as_test
from sparsetrain.data.images.caching import image_cache
from sparsetrain.data.images.decoding import WhiteLevels
from sparsetrain.data.images.folders import IMAGENET_MEAN, IMAGENET_STD
from sparsetrain.data.images.shards.class_files import ClassFile, ClassFiles, class_files
from sparsetrain.data.images.shards.clues import Outputs, check_one_numbering, wordnet_ids
from sparsetrain.data.images.shards.finding import ShardFiles, find_shards
from sparsetrain.data.images.shards.indexing import (
    DIGEST,
    KEY,
    LABEL,
    OFFSET,
    SIZE,
    Keys,
    ShardIndex,
    indexed,
)
from sparsetrain.data.images.shards.labels import NO_LABEL, as_number
from sparsetrain.data.images.shards.members import PackedImage
from sparsetrain.data.images.shards.numbering import (
    Labels,
    Numbering,
    numbering,
    renumbered_by_name,
)
from sparsetrain.data.images.streaming import Cropping, FileSplit
from sparsetrain.errors import UsageError, check_at_least

_TEST_SHARE = 0.1
_Indexes = Mapping[str, Sequence[ShardIndex]]
"""The index of each shard, by the role of its split."""


def shards(
    root: str | None = None,
    train: str | Sequence[str] | None = None,
    test: str | Sequence[str] | None = None,
    labels: str | None = None,
    classes: int | None = None,
    image_key: str | None = None,
    label_key: str | None = None,
    skip_unlabelled: bool = False,
    size: int = 224,
    min_area: float = 0.08,
    max_aspect: float = 4 / 3,
    flip: bool = True,
    workers: int | None = None,
    cache: str | None = None,
) -> Dataset:
    """Load images from tar files in WebDataset's layout, such as those of `timm/imagenet-1k-wds`.

    A sample is an image and a label with the same name, as in `17.jpg` and `17.cls`. Each shard
    is read through once, to note where its images lie. They are then read in any order, and are
    cropped as for `imagenet`. Nothing is downloaded, and nothing is written beside the shards.
    EXIF rotation is applied, unless the classes are ImageNet's. A run is identified by the images,
    labels and class names, however the samples are divided into shards.

    Class names are read from `_info.json`, `classes.txt` or `classnames.txt`. A text file has one
    name on each line, with or without its number. A split may have its own file, in its folder or
    named like `val_classes.txt`. Its labels are then matched to the training classes by name.

    Labels become the model's outputs as follows:

    - Numbers from 0 are the outputs' numbers. If all of 1 to N occur, label 1 is output 0.
    - Names go in the order of the file of class names, or else in sorted order.
    - ImageNet's classes get their usual 1,000 numbers. They are recognised by WordNet ids in the
      keys or class names, or by `imagenet1k` in the shards' names. A renumbered subset keeps its
      own numbers for training, and is matched by WordNet id if a 1,000-class model is only scored.

    Test shards without any labels are ignored if there are validation shards.

    Args:
        root: The folder that holds the shards, or a pattern for them with braces or wildcards.
            The name of a shard, or of its folder, says `train`, `val`, `validation` or `test`.
        train: The training shards, if they are not all those of that name: one or more files,
            folders or patterns, relative to `root`.
        test: The same for the test shards.
        labels: A file with the name of each class, if it is not beside the shards.
        classes: The number of classes, if these shards lack some.
        image_key: The ending of a sample's image, such as `jpg`, if it has several images.
        label_key: The ending of a sample's label, or the field of its `.json` that holds it. By
            default `.cls`, then a field such as `label`, then `.txt`.
        skip_unlabelled: Whether to leave out the samples that have no label, or the label -1.
        size: The side of the square that the model is given, in pixels.
        min_area: The smallest share of an image that a training crop covers.
        max_aspect: The largest ratio of a training crop's long side to its short one.
        flip: Whether to mirror training images at random.
        workers: The number of processes that index and decode. By default, this rank's share of
            the cores, up to 16.
        cache: The folder for the index. By default `~/.cache/sparsetrain/images`.

    Examples:
        ```sh
        python -m sparsetrain.run +exp=train data=shards data.root=imagenet-1k-wds model=resnet50
        ```
    """
    cropping = Cropping(size, min_area, max_aspect, flip)
    if classes is not None:
        check_at_least("data.classes", classes, 2)
    check_at_least("data.workers", workers or 0, 0)
    found = find_shards(root, train, test)
    named_classes = class_files(found, labels)
    indexes = {
        role: indexed(
            paths,
            Keys(image_key, label_key or _own_label(found, role)),
            image_cache(cache),
            workers,
        )
        for role, paths in found.by_role.items()
    }
    for role, split_indexes in indexes.items():
        _check_counts(found, role, split_indexes)
        _check_for_copies(split_indexes)
    indexes, notes = _labelled(indexes, skip_unlabelled, named_classes.main)
    stated = found.manifest and found.manifest.classes
    count = stated if classes is None and isinstance(stated, int) else classes
    numbers, outputs = _numbered(indexes, found, named_classes, count)
    check_one_numbering(indexes, outputs, numbers.names, named_classes)
    # ImageNet is always taken as its pixels are stored, and other photos as they are shown.
    cropping = replace(cropping, upright=not numbers.is_imagenet)
    normalisation, whites = Normalisation(IMAGENET_MEAN, IMAGENET_STD), WhiteLevels()
    splits: dict[str, Split] = {
        role: FileSplit(
            _joined(own, outputs, numbers.names, whites), cropping, normalisation, workers
        ).checked()
        for role, own in indexes.items()
    }
    notes = [_origin(indexes), *notes, *filter(None, [numbers.note])]
    for role, split in splits.items():
        if lacking := len(numbers.names) - len(split.labels.unique()):
            notes.append(f"The {role} shards have no example of {lacking:,} of the classes.")
    if splits.keys() == {"train"}:
        held = max(1, round(_TEST_SHARE * len(splits["train"])))
        splits["train"], splits["test"] = hold_out_test(splits["train"], _TEST_SHARE, held)
        notes.append("There are no validation or test shards, so about a tenth is held out.")
    elif splits.keys() == {"train", "val"}:
        notes.append(serves_as_test(f"in {indexes['val'][0].shard.name} and its like"))
    scored = splits.pop("test" if "test" in splits else "val")
    return Dataset(
        _name_of(found),
        len(numbers.names),
        splits.get("train"),
        scored,
        splits.get("val"),
        "\n".join(notes),
        numbers.names,
    )


@dataclass(frozen=True, eq=False)
class ShardImages:
    """A split's images and labels, in a few tensors that forked workers share."""

    shards: Sequence[Path]
    places: Tensor
    """For each image, the number of its shard, its offset and its size."""
    digests: Tensor
    labels: Tensor
    class_names: Sequence[str]
    whites: WhiteLevels

    def path(self, index: int) -> PackedImage:
        shard, offset, size = self.places[index].tolist()
        return PackedImage(self.shards[shard], offset, size, int(self.digests[index]))

    def sample(self, count: int) -> list[PackedImage]:
        size = len(self.labels)
        return [self.path(index) for index in range(0, size, max(1, size // count))]

    def subset(self, indices: Tensor) -> "ShardImages":
        places, digests, labels = self.places[indices], self.digests[indices], self.labels[indices]
        return replace(self, places=places, digests=digests, labels=labels)

    def fingerprint(self) -> str:
        """It follows from the samples in order, however they are cut into shards."""
        return checksum([self.digests, self.labels, "\n".join(self.class_names)])

    @property
    def contents_checksum(self) -> str:
        return checksum([self.digests])


def _joined(
    indexes: Sequence[ShardIndex], outputs: Outputs, names: Sequence[str], whites: WhiteLevels
) -> ShardImages:
    rows, shard_numbers = _rows_of(indexes)
    tables = ([outputs[i.shard].get(label, -1) for label in i.labels] for i in indexes)
    labels = [
        np.array(table, np.int64)[index.rows[:, LABEL]]
        for table, index in zip(tables, indexes, strict=True)
    ]
    return ShardImages(
        [index.shard for index in indexes],
        torch.stack([shard_numbers, rows[:, OFFSET], rows[:, SIZE]], 1),
        rows[:, DIGEST].clone(),
        torch.from_numpy(np.concatenate(labels)),
        names,
        whites,
    )


def _rows_of(indexes: Sequence[ShardIndex]) -> tuple[Tensor, Tensor]:
    """The rows of all these shards, and the number of each row's shard."""
    lengths = torch.tensor([len(index.rows) for index in indexes])
    rows = torch.from_numpy(np.concatenate([index.rows for index in indexes]))
    return rows, torch.repeat_interleave(lengths)


def _image_at(shard: Path, row: Sequence[int]) -> PackedImage:
    return PackedImage(shard, row[OFFSET], row[SIZE], row[DIGEST])


def _own_label(found: ShardFiles, role: str) -> str | None:
    split = found.manifest.splits.get(role) if found.manifest else None
    return (split and split.alt_label) or None


def _check_counts(found: ShardFiles, role: str, indexes: Sequence[ShardIndex]) -> None:
    if not (total := sum(len(index.rows) for index in indexes)):
        raise UsageError(f"{indexes[0].shard} holds no images, nor does any other {role} shard.")
    if (manifest := found.manifest) is None:
        return
    stated = {path: n for split in manifest.splits for path, n in manifest.shards(split).items()}
    for index in indexes:
        if (length := stated.get(index.shard)) not in (None, len(index.rows)):
            raise UsageError(
                f"{index.shard} has {len(index.rows):,} samples, but {manifest.path} says "
                f"{length:,}. Download or write the shard again, or correct that file."
            )
    split = manifest.splits.get(role) if role in found.whole else None
    if split is not None and split.num_samples not in (None, total):
        raise UsageError(
            f"The {role} shards have {total:,} samples, but {manifest.path} says "
            f"{split.num_samples:,}. See that the shards are all there, or correct that file."
        )


def _check_for_copies(indexes: Sequence[ShardIndex]) -> None:
    """Refuse a sample that is in two shards. A key alone may recur: some writers count anew."""
    rows, shard_numbers = _rows_of(indexes)
    in_order, places = (rows[:, KEY] ^ rows[:, DIGEST]).sort(stable=True)
    if len(copies := (in_order[1:] == in_order[:-1]).nonzero().flatten()):
        pair = places[copies[0] : copies[0] + 2]
        first, second = (indexes[number].shard for number in shard_numbers[pair].tolist())
        image = _image_at(first, rows[pair[0]].tolist())
        raise UsageError(
            f"{image} is in {second} too, with the same key and "
            f"content. {len(copies):,} of the {len(rows):,} samples are such copies. Remove a "
            "shard that was copied, or give each sample that is meant to recur a key of its own."
        )


def _labelled(
    indexes: _Indexes, skips: bool, file: ClassFile | None
) -> tuple[dict[str, list[ShardIndex]], list[str]]:
    """Leave out the samples without a label, or refuse them. Returns what is left, and notes."""
    written = {label for split in indexes.values() for index in split for label in index.labels}
    absent = {label for label in written if label == NO_LABEL or as_number(label) == -1}
    trained = {label for index in indexes.get("train", ()) for label in index.labels}
    if {as_number(label) for label in trained or written} == {-1, 1}:  # Those are two classes.
        absent = {NO_LABEL}
    absent -= set(file.names if file else ())
    kept, notes = {}, []
    for role, split in indexes.items():
        masks = [np.array([k in absent for k in i.labels], bool)[i.rows[:, LABEL]] for i in split]
        count, total = sum(int(mask.sum()) for mask in masks), sum(map(len, masks))
        if count == total and role == "test" and "val" in indexes:
            notes.append("The test shards are passed over, since their images have no labels.")
            continue
        if count == total or (count and not skips):
            index, mask = next(pair for pair in zip(split, masks, strict=True) if pair[1].any())
            raise _unlabelled(index, index.rows[mask][0].tolist(), f"{role} samples", count, total)
        if count:
            notes.append(f"Left out {count:,} {role} samples that have no label.")
        kept[role] = [
            replace(index, rows=index.rows[~mask]) if count else index
            for index, mask in zip(split, masks, strict=True)
        ]
    return kept, notes


def _unlabelled(index: ShardIndex, row: list[int], noun: str, count: int, total: int) -> UsageError:
    label = list(index.labels)[row[LABEL]]
    fact = f"has the label {label}, which stands for none" if label else "has no label"
    where = f" in {index.label_source}" if index.label_source and not label else ""
    remedy = "To leave them out, set data.skip_unlabelled=true."
    if count == total:
        remedy = (
            "A label is a .cls, .json or .txt with the name of its image; data.label_key names "
            "another ending or field, and data.train and data.test other shards. If the classes "
            "are folders, unpack them and use data=folder."
        )
    return UsageError(
        f"{_image_at(index.shard, row)} {fact}{where}. That is so for {count:,} of the {total:,} "
        f"{noun}. {remedy}"
    )


def _numbered(
    indexes: _Indexes, found: ShardFiles, files: ClassFiles, count: int | None
) -> tuple[Numbering, Outputs]:
    def labels_under(file: ClassFile | None) -> Labels:
        chosen = {
            role: [index for index in split if files.others.get(index.shard) == file]
            for role, split in indexes.items()
        }
        return _labels_of(chosen, found)

    main = numbering(labels_under(None), files.main, count)
    by_file = {
        path: renumbered_by_name(labels_under(file), file, main, files.main.path)
        for path, file in {file.path: file for file in files.others.values()}.items()
        if files.main
    }
    outputs = {index.shard: main.numbers for split in indexes.values() for index in split}
    return main, outputs | {shard: by_file[file.path] for shard, file in files.others.items()}


def _labels_of(indexes: _Indexes, found: ShardFiles) -> Labels:
    places, trained, samples = dict[str, str](), set[str](), 0
    for role, split in indexes.items():
        for index in split:
            used, shard = index.used_labels, str(index.shard)
            samples += len(index.rows)
            for label in used:
                places.setdefault(label, shard)
            trained.update(used if role == "train" else ())
    title = " ".join([_name_of(found), *(paths[0].name for paths in found.by_role.values())])
    return Labels(places, frozenset(trained), wordnet_ids(indexes), samples, title)


def _origin(indexes: _Indexes) -> str:
    counts = ", ".join(f"{len(split):,} {role}" for role, split in indexes.items())
    sources = {i.label_source for split in indexes.values() for i in split if i.label_source}
    return f"Shards: {counts}. Labels are from {' and '.join(sorted(sources))}."


def _name_of(found: ShardFiles) -> str:
    stated = found.manifest and found.manifest.content.get("name")
    return stated if stated and isinstance(stated, str) else found.folder.absolute().name
