"""Digests of files' bytes, which are remembered so that a large dataset is read for them once."""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from sparsetrain.base import files
from sparsetrain.data.digests import digest, digests
from sparsetrain.errors import UsageError

_READERS, _FILES_PER_TASK = 16, 256
_WORTH_A_MESSAGE = 10_000
logger = logging.getLogger(__name__)


def file_digests(paths: Sequence[str], folder: Path, cache: Path | None = None) -> Tensor:
    """Digest each of these files in `folder`. One is read unless its size and times are known."""
    cache = files.cache_folder() / "images" if cache is None else cache
    memo = cache / f"digests-{digest(str(folder.resolve())) % 2**64:016x}.safetensors"
    known: dict[int, int] = {}
    with suppress(OSError, files.DamagedFileError):  # It only saves time.
        known = dict(files.load_tensors(memo)[0]["digests"].tolist())
    try:
        stamps = [_stamp(path) for path in paths]
        new = {stamp: path for stamp, path in zip(stamps, paths, strict=True) if stamp not in known}
        if len(new) >= _WORTH_A_MESSAGE:
            logger.info("Reading %s files in %s once, to tell them apart.", f"{len(new):,}", folder)
        known.update(zip(new, _read(list(new.values())), strict=True))
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from None
    if new:
        with suppress(OSError):
            files.remove_leftovers(cache, memo.name.__eq__)
            files.save_tensors(memo, {"digests": torch.tensor(list(known.items()))}, {"format": 1})
    return torch.tensor([known[stamp] for stamp in stamps], dtype=torch.long)


def _stamp(path: str) -> int:
    stat = os.stat(path)  # noqa: PTH116 (A million Paths take seconds to make.)
    return digest(f"{path} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")


def _read(paths: list[str]) -> list[int]:
    def read_from(start: int) -> list[int]:
        some = paths[start : start + _FILES_PER_TASK]
        return digests(Path(path).read_bytes() for path in some).tolist()

    with ThreadPoolExecutor(_READERS) as pool:
        parts = pool.map(read_from, range(0, len(paths), _FILES_PER_TASK))
        return [value for part in parts for value in part]
