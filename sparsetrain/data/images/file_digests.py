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
    memo = cache / f"files-{digest(str(folder.resolve())) % 2**64:016x}.safetensors"
    known = torch.empty(0, 3, dtype=torch.long)  # The digests of a file's name, stamp and bytes.
    with suppress(OSError, files.DamagedFileError):  # It only saves time.
        known = files.load_tensors(memo)[0]["files"]
    prefix = str(folder)
    names = digests(path.removeprefix(prefix).lstrip("/") for path in paths)
    try:
        stamps = digests(map(_stamp, paths)) ^ names
        if not (is_known := torch.isin(stamps, known[:, 1])).all():
            new = (~is_known).nonzero().flatten()
            if len(new) >= _WORTH_A_MESSAGE:
                logger.info("Reading %s files in %s, once.", f"{len(new):,}", folder)
            read = torch.tensor(_read([paths[index] for index in new.tolist()]))
            unchanged = known[~torch.isin(known[:, 0], names[new])]
            known = torch.cat([unchanged, torch.stack([names[new], stamps[new], read], 1)])
            with suppress(OSError):
                files.remove_leftovers(cache, memo.name.__eq__)
                files.save_tensors(memo, {"files": known}, {"format": 1})
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from None
    in_order, rows = known[:, 1].sort()
    return known[rows[torch.searchsorted(in_order, stamps)], 2]


def _stamp(path: str) -> str:
    stat = os.stat(path)  # noqa: PTH116 (A million Paths take seconds to make.)
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _read(paths: list[str]) -> list[int]:
    def read_from(start: int) -> list[int]:
        some = paths[start : start + _FILES_PER_TASK]
        return digests(Path(path).read_bytes() for path in some).tolist()

    with ThreadPoolExecutor(_READERS) as pool:
        parts = pool.map(read_from, range(0, len(paths), _FILES_PER_TASK))
        return [value for part in parts for value in part]
