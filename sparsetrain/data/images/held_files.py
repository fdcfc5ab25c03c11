"""Small image files, which are decoded once, cached, and held on the device."""

import hashlib
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from sparsetrain.base import files
from sparsetrain.base.preprocessing import Preprocessing
from sparsetrain.data.dataset import Normalisation, Split
from sparsetrain.data.images.decoding import WhiteLevels, image_size
from sparsetrain.data.images.in_memory import TensorSplit
from sparsetrain.data.images.listing import Listing
from sparsetrain.data.images.streaming import Cropping, FileSplit
from sparsetrain.errors import UsageError, refuse_in_new_runs, warn

LARGEST_HELD = 96
_CACHE_FORMAT = 3
logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class HeldFiles(TensorSplit):
    """Squares that were cut from files, to which it returns if weights expect another crop."""

    listing: Listing = field(kw_only=True)
    cache: Path = field(kw_only=True)
    workers: int | None = field(kw_only=True)
    crop_padding: int | None = field(kw_only=True)
    """As the user gave it. With None it follows the size."""

    def subset(self, indices: Tensor) -> TensorSplit:
        changes = {"listing": self.listing.subset(indices.cpu())}
        return replace(super().subset(indices), **changes)  # type: ignore[arg-type]

    def preprocessed(self, preprocessing: Preprocessing) -> Split:
        size, device = preprocessing.size, self.images.device
        if len(preprocessing.mean) != 3 or (preprocessing.resize == size and self._are_whole()):
            return super().preprocessed(preprocessing)
        cropping = Cropping(size, flip=self.augmentation.flip, upright=True)
        cropping = cropping.for_weights(preprocessing)
        normalisation = Normalisation(preprocessing.mean, preprocessing.std)
        padding = padding_for(size, self.crop_padding)
        if size > LARGEST_HELD:
            return FileSplit(
                self.listing, cropping, normalisation, self.workers, device, self.transform
            )
        return replace(
            self,
            images=decoded_once(self.listing, cropping, self.cache).to(device),
            normalisation=normalisation,
            augmentation=replace(self.augmentation, crop_padding=padding),
        )

    def _are_whole(self) -> bool:
        """Whether every file is held as it is, neither cut nor scaled."""
        paths = map(self.listing.path, range(len(self)))
        return all(image_size(path) == self.images.shape[2:] for path in paths)


def padding_for(size: int, crop_padding: int | None) -> int:
    if crop_padding is not None and size > LARGEST_HELD:
        raise UsageError(f"data.crop_padding is for sizes up to {LARGEST_HELD}, not {size}.")
    return size // 8 if crop_padding is None else crop_padding


def check_for_black_images(listing: Listing, images: Tensor) -> None:
    """A few black images may be real. If most have no pixel above 1, then 1 was meant as white."""
    if not (black := (images.flatten(1).amax(1) <= 1).nonzero().flatten().tolist()):
        return
    fact = (
        f"{len(black):,} of the {len(images):,} images in {listing.folder} are solid black, such "
        f"as {listing.path(black[0])}."
    )
    if 2 * len(black) > len(images) and images[black].any():
        refuse_in_new_runs(f"{fact} Their values are 0 and 1, so save them with 255 as white.")
    else:
        warn(fact)


def decoded_once(listing: Listing, cropping: Cropping, cache: Path) -> Tensor:
    """Decode the images, or read them from a cache that is keyed by paths, sizes and times."""
    paths = [listing.path(index) for index in range(len(listing.labels))]
    stats = (Path(path).stat() for path in paths)
    stamps = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    folder, geometry = listing.folder.resolve(), replace(cropping, flip=False)
    described = (_CACHE_FORMAT, geometry, folder, listing.fingerprint(), stamps)
    cached = cache / f"{hashlib.sha256(repr(described).encode()).hexdigest()[:24]}.safetensors"
    images, whites = _cached(cached) or _decoded(paths, cropping, cached, listing.folder)
    for kind, first_paths in whites.first_paths.items():
        for white, path in first_paths.items():
            listing.whites.record(kind, white, path)
    return images


def _cached(path: Path) -> tuple[Tensor, WhiteLevels] | None:
    if path.exists():
        try:
            tensors, header = files.load_tensors(path)
            return tensors["images"], WhiteLevels(header["whites"])
        except files.DamagedFileError as error:
            warn(f"{error} Decoding the images again.")
    return None


def _decoded(
    paths: list[str], cropping: Cropping, cached: Path, folder: Path
) -> tuple[Tensor, WhiteLevels]:
    logger.info("Decoding %s images from %s, once.", f"{len(paths):,}", folder)
    images = torch.empty(len(paths), 3, cropping.size, cropping.size, dtype=torch.uint8)
    whites = WhiteLevels()
    for index, path in enumerate(paths):
        images[index] = cropping.read(path, None, whites)
    try:
        files.remove_leftovers(cached.parent, cached.name.__eq__)
        header = {"format": _CACHE_FORMAT, "whites": whites.first_paths}
        files.save_tensors(cached, {"images": images}, header)
    except OSError as error:
        warn(f"The decoded images were not cached ({error}). Set data.cache.")
    return images, whites
