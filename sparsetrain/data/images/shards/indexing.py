"""Where each image lies in its shard. Each shard is read for that once, and its index is cached."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt
import torch

from sparsetrain.data.digests import digest
from sparsetrain.data.images.caching import cache_file, one_at_a_time, recalled, remember, stamp
from sparsetrain.data.images.decoding import image_size
from sparsetrain.data.images.shards.labels import NO_LABEL, clues_to_class, label_reader
from sparsetrain.data.images.shards.members import (
    Member,
    Sample,
    is_image,
    members_in,
    samples_of,
    unreadable,
)
from sparsetrain.data.loading import loaded_batches
from sparsetrain.errors import UsageError, warn

#: The columns of an index. A key is kept as its digest, and a label as its place in `labels`.
OFFSET, SIZE, DIGEST, KEY, LABEL = range(5)
_FORMAT = 3
_BYTES_WORTH_WORKERS = 100_000_000
_DOCUMENTS = re.compile(r"readme|licen[cs]e|class(es|_?names)|labels|_?info|metadata", re.I)
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Keys:
    """Which members of a sample are its image and its label. With None, the usual ones."""

    image: str | None = None
    label: str | None = None


@dataclass(frozen=True, eq=False)
class ShardIndex:
    shard: Path
    rows: npt.NDArray[np.int64]
    """One for each sample, in the order of the images."""
    labels: dict[str, dict[str, list[str]]]
    """Each label as it is written, with its samples' first two clues of each kind to the class."""
    label_source: str | None

    @property
    def used_labels(self) -> list[str]:
        written = list(self.labels)
        return [written[place] for place in np.unique(self.rows[:, LABEL]).tolist()]


@dataclass(frozen=True)
class _ReadImage:
    place: str
    content: bytes

    def read_bytes(self) -> bytes:
        return self.content

    def __str__(self) -> str:
        return self.place


def indexed(
    shards: Sequence[Path], keys: Keys, cache: Path, workers: int | None
) -> list[ShardIndex]:
    """Return the index of each shard. One process makes those that are missing, and others wait."""
    found = {shard: _cached(shard, keys, cache) for shard in shards}
    if None in found.values():
        folder = shards[0].parent
        lock = cache_file(cache, "shards", str(folder.resolve()))
        with one_at_a_time(lock, f"indexing the shards in {folder}"):
            found = {shard: index or _cached(shard, keys, cache) for shard, index in found.items()}
            missing = [shard for shard, index in found.items() if index is None]
            found |= {index.shard: index for index in _made(missing, keys, cache, workers)}
        if not os.access(cache, os.W_OK):
            warn(f"{cache} cannot be written, so every run indexes the shards. Set data.cache.")
    return [index for index in found.values() if index is not None]


def _made(shards: list[Path], keys: Keys, cache: Path, workers: int | None) -> Iterator[ShardIndex]:
    size = sum(shard.stat().st_size for shard in shards)
    is_slow = size >= _BYTES_WORTH_WORKERS
    if is_slow:
        logger.info("Indexing %s shards of %.1f GB, once.", f"{len(shards):,}", size / 1e9)
    make = partial(_make_and_cache, shards, keys, cache)
    numbers = list(torch.arange(len(shards)).unsqueeze(1))
    made = loaded_batches(make, numbers, workers if is_slow else 0, torch.device("cpu"))
    for done, index in enumerate(made, 1):
        if is_slow and done % 100 == 0:
            logger.info("Indexed %s of %s shards.", f"{done:,}", f"{len(shards):,}")
        yield index


def _cache_file(shard: Path, keys: Keys, cache: Path) -> Path:
    return cache_file(cache, "shard", [str(_FORMAT), str(shard.resolve()), repr(keys)])


def _cached(shard: Path, keys: Keys, cache: Path) -> ShardIndex | None:
    if (stored := recalled(_cache_file(shard, keys, cache))) is None:
        return None
    tensors, header = stored
    if header["stamp"] != stamp(shard):
        return None
    return ShardIndex(shard, tensors["rows"].numpy(), header["labels"], header["label_source"])


def _make_and_cache(shards: list[Path], keys: Keys, cache: Path, chosen: list[int]) -> ShardIndex:
    shard = shards[chosen[0]]
    try:
        before = stamp(shard)
        with shard.open("rb") as file:
            index = _index_of(file, shard, keys)
        if stamp(shard) != before:
            raise UsageError(f"{shard} is still being written. Start again once it is complete.")
    except OSError as error:
        raise unreadable(shard, error) from None
    header: dict[str, Any] = {"labels": index.labels, "label_source": index.label_source}
    rows = torch.from_numpy(index.rows)
    remember(_cache_file(shard, keys, cache), {"rows": rows}, header | {"stamp": before})
    return index


def _index_of(file: BinaryIO, shard: Path, keys: Keys) -> ShardIndex:
    """Read every image and label, so that a fault in any of them shows before training."""

    def read(member: Member) -> bytes:
        file.seek(member.offset)
        return file.read(member.size)

    samples = samples_of(members_in(file, shard))
    images = {key: _image_of(sample, shard, keys.image) for key, sample in samples.items()}
    with_images = [sample for key, sample in samples.items() if images[key]]
    reader = label_reader(with_images, read, str(shard), keys.label)
    rows, places = [], dict[str, int]()
    clues: dict[str, dict[str, list[str]]] = {}
    for key, sample in samples.items():
        if (image := images[key]) is None:
            is_document = _DOCUMENTS.fullmatch(key.rpartition("/")[2])
            if not is_document and (reader is None or reader.label_of(sample) != NO_LABEL):
                raise _no_image(key, sample, shard, keys.image)
            continue
        label = NO_LABEL if reader is None else reader.label_of(sample)
        content = read(image)
        image_size(_ReadImage(f"{image.name} in {shard}", content))
        place = places.setdefault(label, len(places))
        rows.append((image.offset, image.size, digest(content), digest(key), place))
        by_kind = clues.setdefault(label, {})
        for kind, clue in clues_to_class(key, sample, read):
            by_kind[kind] = list(dict.fromkeys([*by_kind.get(kind, ()), clue]))[:2]
    table = np.array(rows, np.int64).reshape(-1, 5)
    table = table[table[:, OFFSET].argsort(kind="stable")]
    return ShardIndex(shard, table, clues, None if reader is None else str(reader))


def _image_of(sample: Sample, shard: Path, image_key: str | None) -> Member | None:
    if image_key is not None:
        return sample.get(image_key.lower().lstrip("."))
    suffixes = [suffix for suffix in sample if is_image(suffix)]
    if len(suffixes) > 1:
        first, second = (sample[suffix].name for suffix in suffixes[:2])
        raise UsageError(
            f"{first} and {second} in {shard} are two images of one sample, since a key ends at "
            f"its first dot. Choose one, as in data.image_key={suffixes[0]}. If they are two "
            "samples, give each a label of the same name."
        )
    return sample[suffixes[0]] if suffixes else None


def _no_image(key: str, sample: Sample, shard: Path, image_key: str | None) -> UsageError:
    wanted = "image" if image_key is None else f".{image_key.lstrip('.')} image"
    if any(suffix.endswith("tar") for suffix in sample):
        return UsageError(f"{shard} holds tar files, and no images. Unpack it first.")
    return UsageError(
        f"The sample {key} in {shard} has no {wanted}, but only "
        f"{', '.join(f'.{suffix}' for suffix in sample)}. If one of those is an image file, name "
        "it in data.image_key. Otherwise write the shard again, with each sample whole."
    )
