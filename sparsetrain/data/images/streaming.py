"""Large images, decoded by worker processes and sent to the device as uint8."""

import math
import os
import random
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from PIL import Image
from torch import Tensor
from torch.utils import data as torch_data

from sparsetrain.data.dataset import Batch, Normalisation, Split
from sparsetrain.data.images.decoding import as_tensor, centre_crop, read_rgb
from sparsetrain.data.images.listing import Listing
from sparsetrain.errors import UsageError
from sparsetrain.files import checksum
from sparsetrain.seeds import derive_seed

_CPU = torch.device("cpu")
_MOST_DEFAULT_WORKERS = 16


@dataclass(frozen=True)
class Cropping:
    """A random crop and mirror for training, and the centre for evaluation."""

    size: int
    min_area: float = 0.08
    max_aspect: float = 4 / 3
    flip: bool = True
    upright: bool = False

    def __post_init__(self) -> None:
        if self.size < 1 or not 0 < self.min_area <= 1 or self.max_aspect < 1:
            raise UsageError("data needs size ≥ 1, min_area in (0, 1] and max_aspect ≥ 1.")

    def read(self, path: str, seed: int | None) -> Tensor:
        image = read_rgb(path, self.upright)
        if seed is None:
            return as_tensor(centre_crop(image, round(self.size * 256 / 224), self.size))
        draw = random.Random(seed)
        crop = image.crop(self._box(*image.size, draw))
        crop = crop.resize((self.size, self.size), Image.Resampling.BILINEAR)
        if self.flip and draw.random() < 0.5:
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return as_tensor(crop)

    def _box(self, width: int, height: int, draw: random.Random) -> tuple[int, int, int, int]:
        for _ in range(10):
            area = width * height * draw.uniform(self.min_area, 1)
            aspect = self.max_aspect ** draw.uniform(-1, 1)
            w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < w <= width and 0 < h <= height:
                left, top = draw.randint(0, width - w), draw.randint(0, height - h)
                return left, top, left + w, top + h
        w, h = (
            min(width, round(height * self.max_aspect)),
            min(height, round(width * self.max_aspect)),
        )
        left, top = (width - w) // 2, (height - h) // 2
        return left, top, left + w, top + h


@dataclass(frozen=True, eq=False)
class FileSplit(Split):
    listing: Listing
    cropping: Cropping
    normalisation: Normalisation
    workers: int | None = None
    device: torch.device = _CPU

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", self.listing.labels)
        self.normalisation.on(3, _CPU)
        if self.workers is not None and self.workers < 0:
            raise UsageError(f"data.workers must be at least 0, not {self.workers}.")

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return 3, self.cropping.size, self.cropping.size

    def fingerprint(self) -> str:
        return checksum([self.listing.fingerprint(), self.listing.contents_checksum])

    def fingerprint_by_name(self) -> str:
        return self.listing.fingerprint()

    def subset(self, indices: Tensor) -> "FileSplit":
        return replace(self, listing=self.listing.subset(indices))

    def to(self, device: torch.device) -> "FileSplit":
        return replace(self, device=device)

    def batches(self, indices: Sequence[Tensor], seed: int | None = None) -> Iterator[Batch]:
        scale, shift = self.normalisation.on(3, self.device)
        workers = _default_workers() if self.workers is None else self.workers
        loader = torch_data.DataLoader(
            _BatchReader(self.listing, self.cropping, seed),
            batch_size=None,
            sampler=[batch.tolist() for batch in indices],
            num_workers=min(workers, len(indices)) if len(indices) > 1 else 0,
            pin_memory=self.device.type == "cuda",
            worker_init_fn=_leave_signals_to_the_trainer,
            generator=torch.Generator(),  # Otherwise the loader draws from the global one.
        )
        for loaded in loader:
            if isinstance(loaded, UsageError):
                raise loaded
            pixels, labels = (each.to(self.device, non_blocking=True) for each in loaded)
            yield pixels.float().mul_(scale).add_(shift), labels


@dataclass(frozen=True, eq=False)
class _BatchReader(torch_data.Dataset[Batch | UsageError]):
    listing: Listing
    cropping: Cropping
    seed: int | None

    def __getitem__(self, indices: list[int]) -> Batch | UsageError:
        seeds = [None if self.seed is None else derive_seed(self.seed, i) for i in indices]
        try:
            images = list(map(self.cropping.read, map(self.listing.path, indices), seeds))
        except UsageError as error:
            return error  # Raised here, it would reach the user wrapped in a traceback.
        return torch.stack(images), self.listing.labels[indices]


def _default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Set by torchrun, and by a sweep that runs several jobs at once.
    ranks, jobs = (
        int(os.environ.get(name, 1)) for name in ("LOCAL_WORLD_SIZE", "SPARSETRAIN_JOBS")
    )
    share = (cores or 1) // (ranks * jobs)
    return max(1, min(share, _MOST_DEFAULT_WORKERS))


def _leave_signals_to_the_trainer(_worker: int) -> None:
    """Terminals and job schedulers signal every process, and a dead worker aborts the trainer."""
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
